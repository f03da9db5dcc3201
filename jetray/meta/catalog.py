"""All that meta has decided. Meta's replicas, every node and every gateway keep a copy.

A catalog changes only by updates, which are also the entries of meta's log, so two catalogs at
one revision are equal. A node deletes a replica only when `orders` names its peer id.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal

from msgspec import Struct, field, msgpack
from sortedcontainers import SortedDict

from jetray.meta.limits import ASSET_BYTES, CATALOG_BYTES
from jetray.protocol.letters import META_GROUP
from jetray.protocol.roster import Version
from jetray.protocol.stream_api import Placement
from jetray.replica.assignment import Assignment

FORMAT = 1
# Why an asset that has settled on its peers still has some that are not in its target.
HELD_BACK = "waiting for its consumers to move, or for a repair"

NodeState = Literal["active", "draining", "removed"]


class NodeInfo(Struct, frozen=True):
    """What a node says of itself."""

    id: str = field(name="id")
    name: str = field(name="name")
    tags: tuple[str, ...] = field(name="tags", default=())
    zone: str = field(name="zone", default="")
    contact: bytes = field(name="contact", default=b"")  # how to reach it; only nodes read this


class NodeRecord(Struct, frozen=True):
    info: NodeInfo = field(name="info")
    state: NodeState = field(name="state", default="active")


class Origin(Struct, frozen=True):
    """Where a stream was before the change that is under way."""

    nodes: tuple[str, ...] = field(name="nodes")
    replicas: int = field(name="replicas")
    placement: Placement | None = field(name="placement")


class Asset(Struct, frozen=True, omit_defaults=True):
    """A stream, a consumer or meta itself."""

    assignment: Assignment = field(name="assignment")
    next_peer: int = field(name="next_peer")
    # How many it should have; 0 for a consumer that has as many as its stream.
    replicas: int = field(name="replicas")
    # The nodes it should end up on; its peers may include others till then.
    target: tuple[str, ...] = field(name="target")
    voters: tuple[str, ...] = field(name="voters")  # as last reported
    account: str = field(name="account", default="")
    name: str = field(name="name", default="")
    stream: str = field(name="stream", default="")  # a consumer's stream, by its group id
    # Peers no longer wanted, which the group may still need.
    leaving: dict[str, int] = field(name="leaving", default_factory=dict)
    origin: Origin | None = field(name="origin", default=None)
    # When it was last where it should be; 0 if it is.
    since_ns: int = field(name="since_ns", default=0)
    blocked: str = field(name="blocked", default="")  # why the target is not what it should be

    @property
    def group(self) -> str:
        return self.assignment.group

    @property
    def converged(self) -> bool:
        return self.assignment.settled and self.assignment.peers.keys() == set(self.target)

    @property
    def size_bytes(self) -> int:
        """What it counts for against `CATALOG_BYTES`."""
        spec = b"" if self.group == META_GROUP else self.assignment.spec
        return ASSET_BYTES + len(spec) + len(self.account) + len(self.name)

    @property
    def held(self) -> dict[str, int]:
        """Every replica that should be running, as node: peer id."""
        return self.assignment.peers | self.leaving


class Order(Struct, frozen=True, array_like=True):
    """Delete this replica."""

    node: str
    group: str
    peer: int
    revision: int


class Update(Struct, frozen=True, tag="Update", omit_defaults=True):
    """Takes a catalog from `base` to `revision`. With no base, it is a whole catalog."""

    format: int = field(name="format")
    base: int | None = field(name="base")
    revision: int = field(name="revision")
    nodes: list[NodeRecord] = field(name="nodes", default_factory=list)
    assets: list[Asset] = field(name="assets", default_factory=list)
    dropped: list[str] = field(name="dropped", default_factory=list)
    orders: list[Order] = field(name="orders", default_factory=list)
    # Node: the revision up to which it has carried out its orders.
    cleared: dict[str, int] = field(name="cleared", default_factory=dict)
    # Stream: how much of its log its consumers reflect.
    rosters: dict[str, Version] = field(name="rosters", default_factory=dict)


encode_update: Callable[[Update], bytes] = msgpack.Encoder().encode
decode_update: Callable[[bytes], Update] = msgpack.Decoder(Update).decode


def founding_update(founders: Sequence[str]) -> Update:
    """The first catalog of the nodes that found a cluster. All must list them in one order."""
    peers = {node: peer for peer, node in enumerate(founders, 1)}
    assignment = Assignment(META_GROUP, "meta", 0, peers, peers, b"", settled=True)
    asset = Asset(assignment, len(peers) + 1, len(peers), tuple(peers), tuple(peers))
    return Update(FORMAT, None, 0, assets=[asset])


def stream_group(revision: int, number: int) -> str:
    """The id of the `number`th stream that one revision creates."""
    return f"S{revision}-{number}"


class Catalog:
    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self.revision = -1
        self.room_bytes = CATALOG_BYTES
        self.nodes: dict[str, NodeRecord] = {}
        self.assets: dict[str, Asset] = {}
        self.rosters: dict[str, Version] = {}
        self._orders: dict[str, list[Order]] = {}
        self._streams: dict[str, SortedDict[str, str]] = {}
        self._consumers: dict[str, dict[str, None]] = {}
        self._held: dict[str, dict[str, int]] = {}
        self._aimed: Counter[str] = Counter()
        self._beside: dict[str, Counter[str]] = {}

    def apply(self, update: Update) -> list[str] | None:
        """Return the groups that may have changed, streams before their consumers.

        None means that the update is old or leaves a gap, and changed nothing.
        """
        if update.format != FORMAT:
            raise ValueError(f"the catalog has format {update.format}, from a newer jetray")
        if update.revision <= self.revision or update.base not in (None, self.revision):
            return None
        gone = list(self.assets) if update.base is None else update.dropped
        if update.base is None:
            self._reset()
        self.revision = update.revision
        self.nodes.update((record.info.id, record) for record in update.nodes)
        for asset in update.assets:
            self.put(asset)
        for group in update.dropped:
            self.drop(group)
        for node, revision in update.cleared.items():
            self.clear(node, revision)
        for order in update.orders:
            self.order(order)
        self.rosters.update(update.rosters)
        changed = sorted(update.assets, key=lambda asset: bool(asset.stream))
        return list(dict.fromkeys([*(asset.group for asset in changed), *gone]))

    def whole(self) -> Update:
        """The update that brings any older catalog to this one."""
        return Update(
            FORMAT,
            None,
            self.revision,
            list(self.nodes.values()),
            list(self.assets.values()),
            orders=[order for orders in self._orders.values() for order in orders],
            rosters=dict(self.rosters),
        )

    # Reading.

    def assignment(self, group: str) -> Assignment | None:
        asset = self.assets.get(group)
        return asset.assignment if asset else None

    def held_by(self, node: str) -> dict[str, int]:
        """The replicas that a node should run, as group: peer id. Not a copy."""
        return self._held.get(node, {})

    def load(self, node: str) -> int:
        """How many replicas a node will have when every move has ended."""
        return self._aimed[node]

    def beside(self, stream: str) -> Mapping[str, int]:
        """How many replicas of a stream's consumers each node holds."""
        return +self._beside.get(stream, Counter())

    def orders(self, node: str) -> Sequence[Order]:
        """The replicas that a node must delete, if it has them, oldest first."""
        return self._orders.get(node, ())

    def nodes_of(self, group: str) -> list[str]:
        asset = self.assets.get(group)
        return list(asset.held) if asset else []

    def name_of(self, node: str) -> str:
        record = self.nodes.get(node)
        return record.info.name if record else node

    def title(self, asset: Asset) -> str:
        """An asset as operators are told of it."""
        if asset.stream:
            return f"consumer {self.assets[asset.stream].name} > {asset.name}"
        return f"stream {asset.name}" if asset.name else "meta"

    def stream(self, account: str, name: str) -> Asset | None:
        group = self._streams[account].get(name) if account in self._streams else None
        return self.assets[group] if group else None

    def accounts(self) -> list[str]:
        """Those that have streams."""
        return [account for account, streams in self._streams.items() if streams]

    def stream_count(self, account: str) -> int:
        return len(self._streams.get(account, ()))

    def streams(self, account: str, start: int = 0, stop: int | None = None) -> Iterable[Asset]:
        """An account's streams, in the order of their names."""
        groups = self._streams.get(account) or SortedDict()
        return (self.assets[groups[name]] for name in groups.islice(start, stop))

    def consumers(self, stream: str) -> list[Asset]:
        return [self.assets[group] for group in self._consumers.get(stream, ())]

    def consumer_count(self, stream: str) -> int:
        return len(self._consumers.get(stream, ()))

    def is_deleted(self, stream: str) -> bool:
        """Whether a stream's group id is of one that is gone, not of one too new to be here."""
        return stream not in self.assets and int(stream[1:].partition("-")[0]) <= self.revision

    # The steps of an update, which meta's leader also takes on its own copy.

    def put(self, asset: Asset) -> None:
        group = asset.group
        if before := self.assets.get(group):
            self._uncount(before)
            if before.account != asset.account:
                self._unname(before)
        self.assets[group] = asset
        self.room_bytes -= asset.size_bytes
        self._aimed.update(asset.target)
        for node, peer in asset.held.items():
            self._held.setdefault(node, {})[group] = peer
        if asset.stream:
            self._consumers.setdefault(asset.stream, {})[group] = None
            self._beside.setdefault(asset.stream, Counter()).update(asset.held.keys())
        elif group != META_GROUP:
            if asset.account not in self._streams:
                self._streams[asset.account] = SortedDict()
            self._streams[asset.account][asset.name] = group

    def drop(self, group: str) -> None:
        asset = self.assets.pop(group, None)
        if asset is None:
            return
        self._uncount(asset)
        if asset.stream:
            self._consumers.get(asset.stream, {}).pop(group, None)
            return
        self._consumers.pop(group, None)
        self._beside.pop(group, None)
        self.rosters.pop(group, None)
        self._unname(asset)

    def order(self, order: Order) -> None:
        self._orders.setdefault(order.node, []).append(order)

    def clear(self, node: str, revision: int) -> None:
        self._orders[node] = [order for order in self.orders(node) if order.revision > revision]

    def _unname(self, stream: Asset) -> None:
        names = self._streams[stream.account]
        if names.get(stream.name) == stream.group:  # one update may give the name to a new stream
            del names[stream.name]

    def _uncount(self, asset: Asset) -> None:
        self.room_bytes += asset.size_bytes
        self._aimed.subtract(asset.target)
        for node in asset.held:
            del self._held[node][asset.group]
        if asset.stream in self._beside:
            self._beside[asset.stream].subtract(asset.held.keys())
