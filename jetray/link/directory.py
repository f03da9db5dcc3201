"""Who is where: the nodes, their actors, and which actor holds each box.

Only a node's own node actor writes that node's part. Everyone else holds a copy, kept up by
updates, and goes on using it when the updates stop.
"""

from typing import Literal

from msgspec import Struct, field

from jetray.protocol.letters import Address

ActorKind = Literal["node", "gateway", "meta", "stream", "consumer", "spare"]


class Endpoint(Struct, frozen=True, array_like=True):
    """Where an actor takes links: TCP for other nodes, a Unix socket for its own."""

    host: str = ""
    port: int = 0
    path: str = ""


class ActorRecord(Struct, frozen=True):
    id: str  # names one process lifetime
    kind: ActorKind
    pid: int
    endpoint: Endpoint
    url: str = ""  # of a gateway: the `host:port` that clients dial


class NodeRecord(Struct, frozen=True):
    id: str
    name: str
    life: int = 0  # how often its node actor has started
    tags: tuple[str, ...] = ()
    endpoint: Endpoint = Endpoint()  # its node actor's, which outlasts restarts


class Update(Struct, tag="Update"):
    """A change to one node's part. None removes. If `complete`, the node has nothing else."""

    node: NodeRecord
    actors: dict[str, ActorRecord | None] = field(default_factory=dict)
    boxes: dict[str, str | None] = field(default_factory=dict)  # box: actor id
    complete: bool = False


class Directory:
    def __init__(self) -> None:
        self.nodes: dict[str, NodeRecord] = {}
        self.gateways: list[Address] = []
        self._actors: dict[str, dict[str, ActorRecord]] = {}
        self._boxes: dict[str, dict[str, str]] = {}
        self._holders: dict[str, list[str]] = {}

    def actor(self, address: Address) -> ActorRecord | None:
        return self._actors.get(address.node, {}).get(address.box)

    def locate(self, address: Address) -> Address | None:
        actors = self._actors.get(address.node)
        if actors is None:
            return None
        box = address.box.partition("/")[0]
        holder = self._boxes[address.node].get(box, box)
        return Address(address.node, holder) if holder in actors else None

    def nodes_of(self, box: str) -> list[str]:
        return self._holders.get(box, [])

    def part(self, node: str) -> Update:
        """All that is known of a node."""
        return Update(self.nodes[node], {**self._actors[node]}, {**self._boxes[node]}, True)

    def apply(self, update: Update) -> list[Address]:
        """Returns the actors that have ended. An update from an earlier life changes nothing."""
        node = update.node.id
        if node in self.nodes and update.node.life < self.nodes[node].life:
            return []
        self.nodes[node] = update.node
        actors, boxes = self._actors.setdefault(node, {}), self._boxes.setdefault(node, {})
        new_actors, new_boxes = update.actors, update.boxes
        if update.complete:
            new_actors = dict.fromkeys(actors) | new_actors
            new_boxes = dict.fromkeys(boxes) | new_boxes
        for box, holder in new_boxes.items():
            self._move(node, box, holder)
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

    def forget(self, node: str) -> list[Address]:
        """Drop a node that has left the cluster. Returns its actors."""
        if node not in self.nodes:
            return []
        ended = self.apply(Update(self.nodes[node], complete=True))
        del self.nodes[node], self._actors[node], self._boxes[node]
        return ended

    def _move(self, node: str, box: str, holder: str | None) -> None:
        boxes = self._boxes[node]
        if holder is not None:
            if box not in boxes:
                self._holders[box] = sorted([*self.nodes_of(box), node])
            boxes[box] = holder
        elif boxes.pop(box, None):
            self._holders[box] = [each for each in self._holders[box] if each != node]
            if not self._holders[box]:
                del self._holders[box]
