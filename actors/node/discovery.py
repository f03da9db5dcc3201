"""Finds the other nodes, and keeps the directory of actors and mailboxes up to date.

Only a node's own node actor says which actors and mailboxes that node has. It sends its whole part
on each new link and the changes after that, and passes all that it learns on to its own actors.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from jetray.actors import control
from jetray.actors.task_scope import TaskScope
from jetray.link.directory import ActorRecord, DirectoryUpdate, Endpoint, NodeRecord
from jetray.link.transport import LinkTransport
from jetray.wire.envelope import Address


class Discovery:
    """Dials the other node actors, and exchanges directory updates with them."""

    def __init__(
        self,
        transport: LinkTransport,
        scope: TaskScope,
        own: NodeRecord,
        seeds: Sequence[Endpoint],
        actors: Callable[[], list[Address]],
        on_peer_linked: Callable[[Address], None],
    ) -> None:
        self.peers: dict[str, Address] = {}  # the node actors that have our whole part, by node
        self.removed: set[str] = set()
        self._transport = transport
        self._scope = scope
        self._own = own
        self._seeds = seeds
        self._actors = actors
        self._on_peer_linked = on_peer_linked
        self._changes = DirectoryUpdate(own, complete=True)
        self._published = False
        self._dialling: dict[Endpoint, asyncio.Task[None]] = {}

    @property
    def searching(self) -> bool:
        """Whether a node that is not linked may yet answer a dial."""
        return not self._published or bool(self._dialling)

    def set_actor(self, actor: str, record: ActorRecord | None) -> None:
        self._changes.actors[actor] = record

    def set_box(self, mailbox: str, actor: str | None) -> None:
        self._changes.mailboxes[mailbox] = actor

    def publish(self) -> None:
        """Send the changes to this node's part. The first call replaces all that others knew of it."""
        changes = self._changes
        if changes.actors or changes.mailboxes:
            self._changes, self._published = DirectoryUpdate(self._own), True
            self._apply(changes)
            control.send(self._transport, changes, *self.peers.values())
        if changes.complete:
            self.dial_missing()

    def send_directory(self, actor: Address) -> None:
        """Send the whole directory to one of this node's actors."""
        directory = self._transport.directory
        for node in directory.nodes:
            control.send(self._transport, directory.full_update(node), actor)

    def on_update(self, update: DirectoryUpdate, sender: Address) -> None:
        """Apply another node actor's update to its own part of the directory."""
        if sender.node != self._own.id:
            self._apply(update)
            self._add_peer(sender)

    def add_nodes(self, nodes: Iterable[NodeRecord]) -> None:
        """Add the nodes that a peer or the catalog names. Their own updates will replace these."""
        known = self._transport.directory.nodes
        news = [
            NodeRecord(node.id, node.name, 0, node.tags, node.endpoint)
            for node in nodes
            if node.id not in known and node.id != self._own.id and node.id not in self.removed
        ]
        for node in news:
            self._apply(DirectoryUpdate(node))
        if news:
            self.dial_missing()

    def link_changed(self, actor: Address, up: bool) -> None:
        record = self._transport.directory.actor(actor)
        if not up and self.peers.get(actor.node) == actor:
            del self.peers[actor.node]
        elif up and actor.node != self._own.id and record and record.kind == "node":
            self._add_peer(actor)

    def dial_missing(self) -> None:
        """Dial every node that is not linked, and forget those that have been removed."""
        if not self._published:
            return
        nodes = self._transport.directory.nodes
        for node in self.removed - self.peers.keys() - {self._own.id}:
            if node in nodes:
                self._transport.remove_node(node)
                control.send(self._transport, control.ForgetNode(node), *self._actors())
        linked = {nodes[node].endpoint for node in self.peers if node in nodes}
        wanted = {*self._seeds, *(node.endpoint for node in nodes.values())}
        for endpoint in wanted - linked - self._dialling.keys() - {self._own.endpoint, Endpoint()}:
            self._dialling[endpoint] = self._scope.spawn(self._dial(endpoint))

    async def _dial(self, endpoint: Endpoint) -> None:
        with suppress(OSError):
            actor = await self._transport.connect(endpoint)
            if actor.node != self._own.id and self._transport.is_up(actor):
                self._add_peer(actor)
        del self._dialling[endpoint]

    def _add_peer(self, actor: Address) -> None:
        """Send a newly linked node actor this node's whole part, and the list of known nodes."""
        if self._published and self.peers.get(actor.node) != actor:
            self.peers[actor.node] = actor
            directory = self._transport.directory
            control.send(self._transport, directory.full_update(self._own.id), actor)
            control.send(self._transport, control.NodeList(list(directory.nodes.values())), actor)
            self._on_peer_linked(actor)

    def _apply(self, update: DirectoryUpdate) -> None:
        self._transport.update_directory(update)
        control.send(self._transport, update, *self._actors())
