"""The catalog: all that meta has decided. Meta's replicas, nodes and gateways each keep a copy.

A catalog changes only by updates, which are also the entries of meta's log, so two catalogs at one
revision are equal. A node deletes a replica only when a tombstone names its peer id.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct, field, msgpack
from msgspec.structs import replace
from sortedcontainers import SortedDict

from jetray.meta.limits import ASSET_BYTES, CATALOG_BYTES
from jetray.protocol.api.stream_api import Placement
from jetray.replica.assignment import Assignment
from jetray.wire.envelope import META_GROUP
from jetray.wire.placement import ConsumerSpec, PlacementVersion
from jetray.wire.stream_spec import StreamSpec, decode_spec

FORMAT = 1
# Why a Raft group that has reached its assignment still has peers that are not in its target.
HELD_BACK = "waiting for its consumers to move, or for a repair"

NodeState = Literal["active", "draining", "removed"]


class NodeInfo(Struct, frozen=True):
    """A node's identity, tags, zone and address, as the node reports them."""

    id: str = field(name="id")
    name: str = field(name="name")
    tags: tuple[str, ...] = field(name="tags", default=())
    zone: str = field(name="zone", default="")
    contact: bytes = field(name="contact", default=b"")  # how to reach it; only nodes read this


class CatalogNode(Struct, frozen=True):
    """A node in the catalog, and whether an operator has drained or removed it."""

    info: NodeInfo = field(name="info")
    state: NodeState = field(name="state", default="active")


class MoveOrigin(Struct, frozen=True):
    """Where a stream was before the move or scaling that is under way, so that it can be undone."""

    nodes: tuple[str, ...] = field(name="nodes")
    replicas: int = field(name="replicas")
    placement: Placement | None = field(name="placement")


class Asset(Struct, frozen=True, omit_defaults=True):
    """A stream, a consumer or meta itself: its Raft group's assignment, and its target nodes."""

    assignment: Assignment = field(name="assignment")
    next_peer: int = field(name="next_peer")  # the peer id for the next replica; none is reused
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
    moved_from: MoveOrigin | None = field(name="origin", default=None)
    # When it was last where it should be; 0 if it is.
    unconverged_since_ns: int = field(name="since_ns", default=0)
    blocked: str = field(name="blocked", default="")  # why the target is not what it should be

    @classmethod
    def new(cls, assignment: Assignment) -> "Asset":
        """Build the asset of a new Raft group, whose peers are its target and its voters."""
        nodes = tuple(assignment.peers)
        return cls(assignment, len(nodes) + 1, len(nodes), nodes, nodes)

    def with_assignment(self, **changes: Any) -> "Asset":
        return replace(self, assignment=replace(self.assignment, **changes))

    @property
    def raft_group(self) -> str:
        return self.assignment.raft_group

    @property
    def is_stream(self) -> bool:
        return self.assignment.kind == "stream"

    @property
    def spec(self) -> StreamSpec:
        """A stream's spec, which holds its config."""
        return decode_spec(self.assignment.spec)

    @property
    def placement(self) -> Placement | None:
        return self.spec.config.placement if self.is_stream else None

    @property
    def converged(self) -> bool:
        """Whether the Raft group has reached its assignment, and that assignment is the target."""
        return self.assignment.converged and self.assignment.peers.keys() == set(self.target)

    @property
    def size_bytes(self) -> int:
        """The asset's share of `CATALOG_BYTES`."""
        spec = b"" if self.raft_group == META_GROUP else self.assignment.spec
        return ASSET_BYTES + len(spec) + len(self.account) + len(self.name)

    @property
    def all_peers(self) -> dict[str, int]:
        """Every replica that should be running, as node: peer id."""
        return self.assignment.peers | self.leaving


class Tombstone(Struct, frozen=True, array_like=True):
    """Tells a node to delete one replica. It is kept until the node reports the deletion."""

    node: str
    raft_group: str = field(name="group")
    peer: int
    revision: int


class CatalogUpdate(Struct, frozen=True, tag="Update", omit_defaults=True):
    """The changes that take a catalog from `base` to `revision`. With no base, a whole catalog."""

    format: int = field(name="format")
    base: int | None = field(name="base")
    revision: int = field(name="revision")
    nodes: list[CatalogNode] = field(name="nodes", default_factory=list)
    assets: list[Asset] = field(name="assets", default_factory=list)
    dropped: list[str] = field(name="dropped", default_factory=list)
    tombstones: list[Tombstone] = field(name="orders", default_factory=list)
    # By node: the revision up to which it has carried out its tombstones.
    deleted_through: dict[str, int] = field(name="cleared", default_factory=dict)
    # By stream: how much of its log the catalog's consumers reflect.
    placement_versions: dict[str, PlacementVersion] = field(name="rosters", default_factory=dict)


encode_catalog_update: Callable[[CatalogUpdate], bytes] = msgpack.Encoder().encode
decode_catalog_update: Callable[[bytes], CatalogUpdate] = msgpack.Decoder(CatalogUpdate).decode


def founding_update(founders: Sequence[str]) -> CatalogUpdate:
    """The first catalog of the nodes that found a cluster. All must list them in one order."""
    peers = {node: peer for peer, node in enumerate(founders, 1)}
    assignment = Assignment(META_GROUP, "meta", 0, peers, peers, b"", converged=True)
    return CatalogUpdate(FORMAT, None, 0, assets=[Asset.new(assignment)])


class Catalog:
    """The nodes, assets and tombstones at one revision, indexed by name, stream and node."""

    def __init__(self, full_update: CatalogUpdate | None = None) -> None:
        self._reset()
        if full_update is not None:
            self.apply(full_update)

    def _reset(self) -> None:
        self.revision = -1
        self.free_bytes = CATALOG_BYTES
        self.nodes: dict[str, CatalogNode] = {}
        self.assets: dict[str, Asset] = {}
        self.placement_versions: dict[str, PlacementVersion] = {}
        self._tombstones: dict[str, list[Tombstone]] = {}
        self._streams: dict[str, SortedDict[str, str]] = {}
        self._consumers: dict[str, dict[str, None]] = {}
        self._replicas_on: dict[str, dict[str, int]] = {}
        self._target_load: Counter[str] = Counter()
        self._consumer_nodes: dict[str, Counter[str]] = {}

    def apply(self, update: CatalogUpdate) -> list[str] | None:
        """Apply an update. Return the Raft groups that may have changed, streams before consumers.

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
        for node, revision in update.deleted_through.items():
            self.clear_tombstones(node, revision)
        for tombstone in update.tombstones:
            self.add_tombstone(tombstone)
        self.placement_versions.update(update.placement_versions)
        changed = sorted(update.assets, key=lambda asset: bool(asset.stream))
        return list(dict.fromkeys([*(asset.raft_group for asset in changed), *gone]))

    def full_update(self) -> CatalogUpdate:
        """The update that brings any older catalog to this one."""
        nodes, assets = list(self.nodes.values()), list(self.assets.values())
        update = CatalogUpdate(FORMAT, None, self.revision, nodes, assets)
        tombstones = [each for node in sorted(self._tombstones) for each in self._tombstones[node]]
        return replace(
            update, tombstones=tombstones, placement_versions={**self.placement_versions}
        )

    # Reading.

    def assignment(self, group: str) -> Assignment | None:
        asset = self.assets.get(group)
        return asset.assignment if asset else None

    def replicas_on(self, node: str) -> dict[str, int]:
        """The replicas that a node should run, as group: peer id. Not a copy."""
        return self._replicas_on.get(node, {})

    def assets_on(self, node: str) -> list[Asset]:
        return [self.assets[group] for group in self.replicas_on(node)]

    def is_removed(self, node: str) -> bool:
        return node in self.nodes and self.nodes[node].state == "removed"

    def target_load(self, node: str) -> int:
        """How many replicas a node will have when every move has ended."""
        return self._target_load[node]

    def consumer_nodes(self, stream: str) -> Mapping[str, int]:
        """How many replicas of a stream's consumers each node holds."""
        return +self._consumer_nodes.get(stream, Counter())

    def tombstones(self, node: str) -> Sequence[Tombstone]:
        """The replicas that a node must delete, if it has them, oldest first."""
        return self._tombstones.get(node, ())

    def nodes_of(self, group: str) -> list[str]:
        asset = self.assets.get(group)
        return list(asset.all_peers) if asset else []

    def name_of(self, node: str) -> str:
        record = self.nodes.get(node)
        return record.info.name if record else node

    def title(self, asset: Asset) -> str:
        """Name an asset for an operator, as in "consumer ORDERS > billing"."""
        if asset.stream:
            return f"consumer {self.assets[asset.stream].name} > {asset.name}"
        return f"stream {asset.name}" if asset.name else "meta"

    def stream(self, account: str, name: str) -> Asset | None:
        group = self._streams[account].get(name) if account in self._streams else None
        return self.assets[group] if group else None

    def accounts(self) -> list[str]:
        """Return the accounts that have streams."""
        return [account for account, streams in self._streams.items() if streams]

    def stream_count(self, account: str) -> int:
        return len(self._streams.get(account, ()))

    def streams(self, account: str, start: int = 0, stop: int | None = None) -> Iterable[Asset]:
        """An account's streams, in the order of their names."""
        groups = self._streams.get(account) or SortedDict()
        return (self.assets[groups[name]] for name in groups.islice(start, stop))

    def consumers(self, stream: str) -> list[Asset]:
        return [self.assets[group] for group in self._consumers.get(stream, ())]

    def groups_with_state(self, stream: Asset) -> list[Asset]:
        return [
            each
            for each in self.consumers(stream.raft_group)
            if msgpack.decode(each.assignment.spec, type=ConsumerSpec).has_state
        ]

    def is_deleted(self, stream: str) -> bool:
        """Whether a stream's Raft group has been deleted, and is not just too new to be here."""
        return stream not in self.assets and int(stream[1:].partition("-")[0]) <= self.revision

    def is_stray(self, node: str, peer: int, known: Assignment) -> bool:
        """Whether a node's replica is not in this catalog, and its Raft group cannot need it.

        With no tombstone, it is one that only a lost majority of meta had heard of. It may have a
        vote until its group has converged without it, or has been recovered by force. `known` is
        the last assignment that it was given.
        """
        asset = self.assets.get(known.raft_group)
        if asset is None or asset.all_peers.get(node) == peer or peer >= asset.next_peer:
            return False
        recovery = asset.assignment.recovery
        return asset.assignment.converged or bool(recovery and recovery.revision > known.revision)

    # The steps of an update, which `ProposedCatalog` also takes on the leader's own copy.

    def set_revision(self, revision: int) -> None:
        self.revision = revision

    def put_node(self, record: CatalogNode) -> None:
        self.nodes[record.info.id] = record

    def put_placement_version(self, stream: str, version: PlacementVersion) -> None:
        self.placement_versions[stream] = version

    def put(self, asset: Asset) -> None:
        group = asset.raft_group
        if before := self.assets.get(group):
            self._uncount(before)
            if before.account != asset.account:
                self._release_name(before)
        self.assets[group] = asset
        self.free_bytes -= asset.size_bytes
        self._target_load.update(asset.target)
        for node, peer in asset.all_peers.items():
            self._replicas_on.setdefault(node, {})[group] = peer
        if asset.stream:
            self._consumers.setdefault(asset.stream, {})[group] = None
            self._consumer_nodes.setdefault(asset.stream, Counter()).update(asset.all_peers.keys())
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
        self._consumer_nodes.pop(group, None)
        self.placement_versions.pop(group, None)
        self._release_name(asset)

    def add_tombstone(self, tombstone: Tombstone) -> None:
        self._tombstones.setdefault(tombstone.node, []).append(tombstone)

    def clear_tombstones(self, node: str, revision: int) -> None:
        self._tombstones[node] = [old for old in self.tombstones(node) if old.revision > revision]

    def _release_name(self, stream: Asset) -> None:
        names = self._streams[stream.account]
        # The same update may have given the name to a new stream.
        if names.get(stream.name) == stream.raft_group:
            del names[stream.name]

    def _uncount(self, asset: Asset) -> None:
        self.free_bytes += asset.size_bytes
        self._target_load.subtract(asset.target)
        for node in asset.all_peers:
            del self._replicas_on[node][asset.raft_group]
        if asset.stream in self._consumer_nodes:
            self._consumer_nodes[asset.stream].subtract(asset.all_peers.keys())
