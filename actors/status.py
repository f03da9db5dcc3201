"""What `jetray status` shows. These field names are its JSON."""

from collections.abc import Sequence

from msgspec import Struct

from jetray.gateway.settings import GatewayStatus
from jetray.link.directory import ActorKind
from jetray.meta.catalog import Asset, Catalog, NodeState
from jetray.protocol.histogram import Histogram
from jetray.protocol.letters import META_GROUP
from jetray.replica.host import ReplicaStatus

CURRENT_ENTRIES = 100  # a replica under load is always a few behind


class ActorStatus(Struct, tag_field="type", tag="actor", omit_defaults=True):
    id: str
    kind: ActorKind
    pid: int
    replicas: list[ReplicaStatus] = []
    gateway: GatewayStatus | None = None
    timings: dict[str, Histogram] = {}
    monitor_url: str = ""
    logins_revision: int = 0  # that a gateway has applied
    silent: bool = False  # it did not answer in time


class NodeStatus(Struct, tag_field="type", tag="node"):
    id: str
    name: str
    host: str
    tags: tuple[str, ...] = ()
    state: NodeState | None = None  # None until meta has taken it in
    up: bool = False
    ready: bool = False  # its gateways listen, and its replicas run
    warm: bool = False  # its spares have started
    spent: bool = False  # its actors hold as many replicas as they should
    life: int = 0  # how often its node actor has started
    url: str = ""
    logins_revision: int = 0
    logins_behind: bool = False  # it, or a gateway of it, has not applied the latest logins
    actors: list[ActorStatus] = []


class PeerStatus(Struct):
    node: str
    running: bool
    lag: int | None  # entries behind the leader
    whole: bool  # it has lost nothing that it once acknowledged
    problem: str | None


class GroupStatus(Struct):
    name: str
    id: str
    account: str
    leader: str | None
    wanted: int  # replicas
    replicas: list[PeerStatus]
    settled: bool  # no change of peers is under way
    consumers: "list[GroupStatus]" = []
    memory: bool = False  # its replicas are kept in memory, and not on disk

    @property
    def current(self) -> list[str]:
        """The nodes whose replica has lost nothing, and keeps up with a leader."""
        return [
            peer.node
            for peer in self.replicas
            if peer.whole and peer.lag is not None and peer.lag <= CURRENT_ENTRIES
        ]

    def has_copy_beside(self, node: str) -> bool:
        """While its peers change, another replica may be one that does not count yet."""
        return self.settled and any(other != node for other in self.current)

    @property
    def healthy(self) -> bool:
        return self.leader is not None and all(
            peer.running and not peer.problem for peer in self.replicas
        )


class ClusterStatus(Struct, tag_field="type", tag="cluster"):
    nodes: list[NodeStatus]
    meta: GroupStatus | None
    streams: list[GroupStatus]

    @property
    def groups(self) -> list[GroupStatus]:
        consumers = [consumer for stream in self.streams for consumer in stream.consumers]
        return [*filter(None, [self.meta]), *self.streams, *consumers]

    @property
    def ready(self) -> bool:
        """Whether every node serves, and meta has a leader."""
        return bool(self.meta and self.meta.leader) and all(node.ready for node in self.nodes)


def summarize(catalog: Catalog, nodes: Sequence[NodeStatus]) -> ClusterStatus:
    """Joins what meta wants with what the nodes say that they have."""
    names = {node.id: node.name for node in nodes}
    running: dict[str, dict[str, ReplicaStatus]] = {}
    latest = max((node.logins_revision for node in nodes), default=0)
    for node in nodes:
        applied = [actor.logins_revision for actor in node.actors if actor.gateway]
        node.logins_behind = node.up and min([node.logins_revision, *applied]) < latest
        for actor in node.actors:
            for replica in actor.replicas:
                running.setdefault(replica.group, {})[node.id] = replica

    def group(asset: Asset) -> GroupStatus:
        replicas = running.get(asset.group, {})
        leaders = [(each.term, node) for node, each in replicas.items() if each.leading]
        leader = max(leaders)[1] if leaders else None
        peers = [
            PeerStatus(
                names.get(node) or catalog.name_of(node),
                node in replicas,
                max(0, replicas[leader].applied - replicas[node].applied)
                if leader and node in replicas
                else None,
                node in replicas and replicas[node].whole,
                replicas[node].problem if node in replicas else None,
            )
            for node in asset.held
        ]
        return GroupStatus(
            asset.name or asset.group,
            asset.group,
            asset.account,
            leader and names[leader],
            asset.replicas,
            sorted(peers, key=lambda peer: peer.node),
            asset.assignment.settled,
            sorted(map(group, catalog.consumers(asset.group)), key=lambda each: each.name),
            asset.assignment.volatile,
        )

    meta = catalog.assets.get(META_GROUP)
    streams = [
        group(asset) for asset in catalog.assets.values() if asset.assignment.kind == "stream"
    ]
    return ClusterStatus(
        sorted(nodes, key=lambda node: (len(node.name), node.name)),
        group(meta) if meta else None,
        sorted(streams, key=lambda each: (each.account, each.name)),
    )
