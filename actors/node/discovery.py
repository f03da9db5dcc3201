"""Finds the other nodes, and keeps the directory of actors and mailboxes up to date.

Only a node's own node actor says which actors and mailboxes that node has. It sends its whole part
on each new link and the changes after that, and passes all that it learns on to its own actors.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress

from msgspec import msgpack

from jetray.actors import control
from jetray.actors.node.context import NodeContext
from jetray.link.directory import ActorRecord, DirectoryUpdate, Endpoint, NodeRecord
from jetray.meta.catalog.catalog import Catalog
from jetray.wire.envelope import Address

_decode_endpoint = msgpack.Decoder(Endpoint).decode


class Discovery:
    """Dials the other node actors, and exchanges directory updates with them."""

    def __init__(
        self,
        context: NodeContext,
        own: NodeRecord,
        local_actors: Callable[[], list[Address]],
        on_peer_linked: Callable[[Address], None],
    ) -> None:
        self.peers: dict[str, Address] = {}  # the node actors that have our whole part, by node
        self._removed: set[str] = set()  # the nodes that meta has removed
        self._context = context
        self._transport = context.transport
        self._own = own
        self._local_actors = local_actors
        self._on_peer_linked = on_peer_linked
        self._changes = DirectoryUpdate(own, complete=True)
        self._published = False
        self._dialling: set[Endpoint] = set()

    @property
    def searching(self) -> bool:
        """Whether a node that is not linked may yet answer a dial."""
        return not self._published or bool(self._dialling)

    def set_actor(self, actor: str, record: ActorRecord | None) -> None:
        self._changes.actors[actor] = record

    def set_mailbox(self, mailbox: str, actor: str | None) -> None:
        self._changes.mailboxes[mailbox] = actor

    def publish(self) -> None:
        """Send the changes to this node's part. The first call replaces the whole part."""
        changes = self._changes
        if changes.actors or changes.mailboxes:
            self._changes, self._published = DirectoryUpdate(self._own), True
            self._apply(changes)
            self._context.send(changes, *self.peers.values())
        if changes.complete:
            self.dial_missing()

    def send_directory(self, actor: Address) -> None:
        """Send the whole directory to one of this node's actors."""
        directory = self._transport.directory
        for node in directory.nodes:
            self._context.send(directory.full_update(node), actor)

    def on_update(self, update: DirectoryUpdate, sender: Address) -> None:
        """Apply another node actor's update to its own part of the directory."""
        if sender.node != self._own.id:
            self._apply(update)
            self._add_peer(sender)

    def on_catalog_changed(self, catalog: Catalog) -> None:
        """Add the nodes that the catalog lists, and note which of them have been removed."""
        self._removed = {id_ for id_, node in catalog.nodes.items() if node.state == "removed"}
        self.add_nodes(
            NodeRecord(each.id, each.name, 0, each.tags, _decode_endpoint(each.contact))
            for each in (node.info for node in catalog.nodes.values())
        )

    def add_nodes(self, nodes: Iterable[NodeRecord]) -> None:
        """Add the nodes that a peer or the catalog names. Their own updates will replace these."""
        known = self._transport.directory.nodes
        unknown = [
            NodeRecord(node.id, node.name, 0, node.tags, node.endpoint)
            for node in nodes
            if node.id not in known and node.id != self._own.id and node.id not in self._removed
        ]
        for node in unknown:
            self._apply(DirectoryUpdate(node))
        if unknown:
            self.dial_missing()

    def on_link_changed(self, actor: Address, up: bool) -> None:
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
        for node in self._removed - self.peers.keys() - {self._own.id}:
            if node in nodes:
                self._transport.remove_node(node)
                self._context.send(control.ForgetNode(node), *self._local_actors())
        linked = {nodes[node].endpoint for node in self.peers if node in nodes}
        wanted = {*self._context.spec.seeds, *(node.endpoint for node in nodes.values())}
        for endpoint in wanted - linked - self._dialling - {self._own.endpoint, Endpoint()}:
            self._dialling.add(endpoint)
            self._context.scope.spawn(self._dial(endpoint))

    async def _dial(self, endpoint: Endpoint) -> None:
        with suppress(OSError):
            actor = await self._transport.connect(endpoint)
            if actor.node != self._own.id and self._transport.is_up(actor):
                self._add_peer(actor)
        self._dialling.remove(endpoint)

    def _add_peer(self, actor: Address) -> None:
        """Send a newly linked node actor this node's whole part, and the list of known nodes."""
        if self._published and self.peers.get(actor.node) != actor:
            self.peers[actor.node] = actor
            directory = self._transport.directory
            self._context.send(directory.full_update(self._own.id), actor)
            self._context.send(control.NodeList(list(directory.nodes.values())), actor)
            self._on_peer_linked(actor)

    def _apply(self, update: DirectoryUpdate) -> None:
        self._transport.update_directory(update)
        self._context.send(update, *self._local_actors())
