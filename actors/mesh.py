"""A node actor's part in the directory: it finds the other nodes, tells them of its own actors and
boxes, and passes everything on to its actors."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from jetray.actors import control
from jetray.actors.life import Life
from jetray.link.directory import ActorRecord, Endpoint, NodeRecord, Update
from jetray.link.post import LinkPost
from jetray.protocol.letters import Address


class Mesh:
    def __init__(
        self,
        post: LinkPost,
        life: Life,
        own: NodeRecord,
        seeds: Sequence[Endpoint],
        actors: Callable[[], list[Address]],
        greeted: Callable[[Address], None],
    ) -> None:
        self.peers: dict[str, Address] = {}  # the node actors that have our whole part, by node
        self.removed: set[str] = set()
        self._post = post
        self._life = life
        self._own = own
        self._seeds = seeds
        self._actors = actors
        self._greeted = greeted
        self._changes = Update(own, complete=True)
        self._published = False
        self._dialling: dict[Endpoint, asyncio.Task[None]] = {}

    @property
    def searching(self) -> bool:
        """Whether a node that is not linked may yet answer a dial."""
        return not self._published or bool(self._dialling)

    def set_actor(self, actor: str, record: ActorRecord | None) -> None:
        self._changes.actors[actor] = record

    def set_box(self, box: str, actor: str | None) -> None:
        self._changes.boxes[box] = actor

    def publish(self) -> None:
        """Send out the changes. The first time, they replace all that was said of this node."""
        changes = self._changes
        if changes.actors or changes.boxes:
            self._changes, self._published = Update(self._own), True
            self._apply(changes)
            control.tell(self._post, changes, *self.peers.values())
        if changes.complete:
            self.seek()

    def brief(self, actor: Address) -> None:
        """Give one of this node's actors the whole directory."""
        directory = self._post.directory
        for node in directory.nodes:
            control.tell(self._post, directory.part(node), actor)

    def hear(self, update: Update, sender: Address) -> None:
        if sender.node != self._own.id:
            self._apply(update)
            self._greet(sender)

    def learn(self, nodes: Iterable[NodeRecord]) -> None:
        """Note nodes that others, or the catalog, speak of. Their own word will replace this."""
        known = self._post.directory.nodes
        news = [
            NodeRecord(node.id, node.name, 0, node.tags, node.endpoint)
            for node in nodes
            if node.id not in known and node.id != self._own.id and node.id not in self.removed
        ]
        for node in news:
            self._apply(Update(node))
        if news:
            self.seek()

    def link_changed(self, actor: Address, up: bool) -> None:
        record = self._post.directory.actor(actor)
        if not up and self.peers.get(actor.node) == actor:
            del self.peers[actor.node]
        elif up and actor.node != self._own.id and record and record.kind == "node":
            self._greet(actor)

    def seek(self) -> None:
        """Dial every node that is not linked, and forget those that have left for good."""
        if not self._published:
            return
        nodes = self._post.directory.nodes
        for node in self.removed - self.peers.keys() - {self._own.id}:
            if node in nodes:
                self._post.forget(node)
                control.tell(self._post, control.Forget(node), *self._actors())
        linked = {nodes[node].endpoint for node in self.peers if node in nodes}
        wanted = {*self._seeds, *(node.endpoint for node in nodes.values())}
        for endpoint in wanted - linked - self._dialling.keys() - {self._own.endpoint, Endpoint()}:
            self._dialling[endpoint] = self._life.spawn(self._dial(endpoint))

    async def _dial(self, endpoint: Endpoint) -> None:
        with suppress(OSError):
            actor = await self._post.meet(endpoint)
            if actor.node != self._own.id and self._post.is_up(actor):
                self._greet(actor)
        del self._dialling[endpoint]

    def _greet(self, actor: Address) -> None:
        if self._published and self.peers.get(actor.node) != actor:
            self.peers[actor.node] = actor
            directory = self._post.directory
            control.tell(self._post, directory.part(self._own.id), actor)
            control.tell(self._post, control.Known(list(directory.nodes.values())), actor)
            self._greeted(actor)

    def _apply(self, update: Update) -> None:
        self._post.update(update)
        control.tell(self._post, update, *self._actors())
