"""Service discovery: the nodes, their actors, and which actor holds each mailbox.

Only a node's own node actor writes that node's records. Every other actor holds a copy, kept
current by updates, and goes on using it when the updates stop.
"""

from typing import Literal

from msgspec import Struct, field

from jetray.wire.envelope import Address

ActorKind = Literal["node", "gateway", "meta", "stream", "consumer", "spare"]


class Endpoint(Struct, frozen=True, array_like=True):
    """Where an actor accepts links: TCP for other nodes, a Unix socket for its own."""

    host: str = ""
    port: int = 0
    path: str = ""


class ActorRecord(Struct, frozen=True):
    """One running actor, and how to reach it."""

    id: str  # names one process lifetime
    kind: ActorKind
    pid: int
    endpoint: Endpoint
    url: str = ""  # of a gateway: the `host:port` that clients dial


class NodeRecord(Struct, frozen=True):
    """One node, and how to reach its node actor."""

    id: str
    name: str
    incarnation: int = field(name="life", default=0)  # how often its node actor has started
    tags: tuple[str, ...] = ()
    endpoint: Endpoint = Endpoint()  # its node actor's, which outlasts restarts


class DirectoryUpdate(Struct, tag="Update"):
    """A change to one node's records. None removes. If `complete`, the node has no others."""

    node: NodeRecord
    actors: dict[str, ActorRecord | None] = field(default_factory=dict)
    mailboxes: dict[str, str | None] = field(name="boxes", default_factory=dict)  # to actor ids
    complete: bool = False


class Directory:
    """One actor's copy of the records of every node."""

    def __init__(self) -> None:
        self.nodes: dict[str, NodeRecord] = {}
        self.gateways: list[Address] = []
        self._actors: dict[str, dict[str, ActorRecord]] = {}
        self._mailboxes: dict[str, dict[str, str]] = {}
        self._nodes_by_mailbox: dict[str, list[str]] = {}

    def actor(self, address: Address) -> ActorRecord | None:
        return self._actors.get(address.node, {}).get(address.mailbox)

    def locate(self, address: Address) -> Address | None:
        """Return the actor that holds a mailbox, if it is known."""
        actors = self._actors.get(address.node)
        if actors is None:
            return None
        mailbox = address.mailbox.partition("/")[0]
        owner = self._mailboxes[address.node].get(mailbox, mailbox)
        return Address(address.node, owner) if owner in actors else None

    def nodes_of(self, mailbox: str) -> list[str]:
        return self._nodes_by_mailbox.get(mailbox, [])

    def full_update(self, node: str) -> DirectoryUpdate:
        """Return all that is known of a node, as a complete update."""
        return DirectoryUpdate(
            self.nodes[node], {**self._actors[node]}, {**self._mailboxes[node]}, True
        )

    def apply(self, update: DirectoryUpdate) -> list[Address]:
        """Apply an update, unless an earlier incarnation sent it. Return the actors that ended."""
        node = update.node.id
        if node in self.nodes and update.node.incarnation < self.nodes[node].incarnation:
            return []
        self.nodes[node] = update.node
        actors, mailboxes = self._actors.setdefault(node, {}), self._mailboxes.setdefault(node, {})
        new_actors, new_mailboxes = update.actors, update.mailboxes
        if update.complete:
            new_actors = dict.fromkeys(actors) | new_actors
            new_mailboxes = dict.fromkeys(mailboxes) | new_mailboxes
        for mailbox, owner in new_mailboxes.items():
            self._set_owner(node, mailbox, owner)
        ended = []
        for actor, record in new_actors.items():
            if record is not None:
                actors[actor] = record
            elif actors.pop(actor, None):
                ended.append(Address(node, actor))
        if new_actors:
            self.gateways = sorted(
                Address(each, record.id)
                for each, records in self._actors.items()
                for record in records.values()
                if record.kind == "gateway"
            )
        return ended

    def remove_node(self, node: str) -> list[Address]:
        """Drop a node that has left the cluster, and return its actors."""
        if node not in self.nodes:
            return []
        ended = self.apply(DirectoryUpdate(self.nodes[node], complete=True))
        del self.nodes[node], self._actors[node], self._mailboxes[node]
        return ended

    def _set_owner(self, node: str, mailbox: str, owner: str | None) -> None:
        mailboxes = self._mailboxes[node]
        if owner is not None:
            if mailbox not in mailboxes:
                self._nodes_by_mailbox[mailbox] = sorted([*self.nodes_of(mailbox), node])
            mailboxes[mailbox] = owner
        elif mailboxes.pop(mailbox, None):
            self._nodes_by_mailbox[mailbox] = [
                each for each in self._nodes_by_mailbox[mailbox] if each != node
            ]
            if not self._nodes_by_mailbox[mailbox]:
                del self._nodes_by_mailbox[mailbox]
