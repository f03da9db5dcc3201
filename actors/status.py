"""The status of actors, nodes and the cluster, as `jetray status` shows it.

The encoded field names are the JSON of `jetray status --json`, and do not change.
"""

from collections.abc import Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from jetray.gateway.settings import GatewayStatus
from jetray.link.directory import ActorKind
from jetray.meta.catalog.catalog import Asset, Catalog, NodeState
from jetray.replica.replica import ReplicaStatus
from jetray.replica.resources import Full, Resources
from jetray.wire.envelope import META_GROUP
from jetray.wire.histogram import Histogram

MAX_CURRENT_LAG = 100  # a replica under load is always a few behind


class ActorStatus(Struct, tag_field="type", tag="actor", omit_defaults=True):
    """One actor's kind, process, replicas and timings."""

    id: str
    kind: ActorKind
    pid: int
    replicas: list[ReplicaStatus] = []
    gateway: GatewayStatus | None = None
    timings: dict[str, Histogram] = {}
    monitor_url: str = ""
    auth_revision: int = field(name="logins_revision", default=0)  # as a gateway has applied it
    unresponsive: bool = field(name="silent", default=False)  # it did not answer in time


class NodeStatus(Struct, tag_field="type", tag="node"):
    """One node's state and actors."""

    id: str
    name: str
    host: str
    tags: tuple[str, ...] = ()
    state: NodeState | None = None  # None until meta lists it
    up: bool = False
    ready: bool = False  # its gateways listen, and its replicas run
    spares_ready: bool = field(name="warm", default=False)  # its spares have started
    at_capacity: bool = field(name="spent", default=False)  # see `ActorPool.at_capacity`
    incarnation: int = field(name="life", default=0)  # how often its node actor has started
    url: str = ""
    auth_revision: int = field(name="logins_revision", default=0)
    # The node, or one of its gateways, has not applied the latest auth config.
    auth_behind: bool = field(name="logins_behind", default=False)
    limits: Resources | None = None  # None if it does not answer
    used: Resources = Resources()  # by its streams
    full: Full = Full()  # the kinds of stream that it has no room for
    actors: list[ActorStatus] = []
    version: str = ""  # of the code that its node actor runs; empty if it does not answer

    def compared_with(self, latest: int) -> "NodeStatus":
        """Return a copy with `auth_behind` set, given the cluster's latest auth revision."""
        applied = [actor.auth_revision for actor in self.actors if actor.gateway]
        return replace(self, auth_behind=self.up and min([self.auth_revision, *applied]) < latest)


class PeerStatus(Struct):
    """One replica of a Raft group, as the cluster's status shows it."""

    node: str
    running: bool
    lag: int | None  # entries behind the leader
    log_intact: bool = field(name="whole")  # it has lost nothing that it once acknowledged
    problem: str | None


class RaftGroupStatus(Struct):
    """The leader and replicas of meta, of a stream or of a consumer."""

    name: str
    id: str
    account: str
    leader: str | None
    desired_replicas: int = field(name="wanted")
    replicas: list[PeerStatus]
    membership_stable: bool = field(name="settled")  # no change of peers is under way
    consumers: "list[RaftGroupStatus]" = []
    memory: bool = False  # its replicas are kept in memory, and not on disk

    @property
    def current_nodes(self) -> list[str]:
        """The nodes whose replica has an intact log, and keeps up with a leader."""
        intact = (peer for peer in self.replicas if peer.log_intact)
        return [p.node for p in intact if p.lag is not None and p.lag <= MAX_CURRENT_LAG]

    def has_copy_outside(self, node: str) -> bool:
        """Whether another node than this one has a current replica.

        It is false during a membership change, when that replica may not count yet.
        """
        return self.membership_stable and any(other != node for other in self.current_nodes)

    @property
    def healthy(self) -> bool:
        all_well = all(peer.running and not peer.problem for peer in self.replicas)
        return self.leader is not None and all_well


class ClusterStatus(Struct, tag_field="type", tag="cluster"):
    """Every node, with meta and every stream."""

    nodes: list[NodeStatus]
    meta: RaftGroupStatus | None
    streams: list[RaftGroupStatus]

    @property
    def raft_groups(self) -> list[RaftGroupStatus]:
        consumers = [consumer for stream in self.streams for consumer in stream.consumers]
        return [*filter(None, [self.meta]), *self.streams, *consumers]

    @property
    def ready(self) -> bool:
        """Whether every node serves, and meta has a leader."""
        return bool(self.meta and self.meta.leader) and all(node.ready for node in self.nodes)


def summarize(catalog: Catalog, nodes: Sequence[NodeStatus]) -> ClusterStatus:
    """Join what the catalog wants with what the nodes say that they run."""
    names = {node.id: node.name for node in nodes}
    running: dict[str, dict[str, ReplicaStatus]] = {}
    latest = max((node.auth_revision for node in nodes), default=0)
    for node in nodes:
        for actor in node.actors:
            for replica in actor.replicas:
                running.setdefault(replica.raft_group, {})[node.id] = replica

    def peer(node: str, replica: ReplicaStatus | None, leader: ReplicaStatus | None) -> PeerStatus:
        name = names.get(node) or catalog.name_of(node)
        if replica is None:
            return PeerStatus(name, running=False, lag=None, log_intact=False, problem=None)
        lag = max(0, leader.applied_index - replica.applied_index) if leader else None
        return PeerStatus(name, True, lag, replica.log_intact, replica.problem)

    def group(asset: Asset) -> RaftGroupStatus:
        replicas = running.get(asset.raft_group, {})
        leaders = [(each.term, node) for node, each in replicas.items() if each.is_leader]
        leader = max(leaders)[1] if leaders else None
        leading = replicas[leader] if leader else None
        peers = [peer(node, replicas.get(node), leading) for node in asset.all_peers]
        return RaftGroupStatus(
            asset.name or asset.raft_group,
            asset.raft_group,
            asset.account,
            leader and names[leader],
            asset.replicas,
            sorted(peers, key=lambda each: each.node),
            asset.assignment.converged,
            sorted(map(group, catalog.consumers(asset.raft_group)), key=lambda each: each.name),
            asset.assignment.in_memory,
        )

    meta = catalog.assets.get(META_GROUP)
    streams = [group(each) for each in catalog.assets.values() if each.assignment.kind == "stream"]
    nodes = [node.compared_with(latest) for node in nodes]
    return ClusterStatus(
        sorted(nodes, key=lambda node: (len(node.name), node.name)),
        group(meta) if meta else None,
        sorted(streams, key=lambda each: (each.account, each.name)),
    )
