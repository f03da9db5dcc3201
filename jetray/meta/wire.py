"""What nodes send meta, and what meta sends them, on `Channel.MACHINE`.

Whatever is for meta goes to each of its replicas, and is repeated until it has had its effect.
"""

from collections.abc import Callable, Iterable

from msgspec import Struct, field, msgpack

from jetray.meta.catalog.catalog import CatalogUpdate, NodeInfo
from jetray.replica.replica import ReplicaStatus
from jetray.replica.resources import UNLIMITED, Resources
from jetray.wire.placement import PlacementUpdate

NODE_HEARTBEAT_S = 1.0


class UnhealthyReplica(Struct, frozen=True):
    """The state of a replica that knows of no leader, or has a problem."""

    last_index: int
    problem: str = ""
    last_term: int = 0  # of the entry at `last_index`
    log_intact: bool = field(name="whole", default=True)  # it has lost no entry that it acked
    opening: bool = False  # it is still reading its files, so its log is not yet known


def unhealthy_replicas(statuses: Iterable[ReplicaStatus]) -> dict[str, UnhealthyReplica]:
    return {
        each.raft_group: UnhealthyReplica(
            each.last_index, each.problem or "", each.last_term, each.log_intact, each.opening
        )
        for each in statuses
        if each.leader_node is None or each.problem
    }


class NodeLoad(Struct, frozen=True):
    """What limits a node's room for new replicas, and which of its replicas are unhealthy."""

    disk_full: bool = field(name="full", default=False)  # its disk has no room for new replicas
    at_capacity: bool = field(name="spent", default=False)  # it may start no more actors
    unhealthy: dict[str, UnhealthyReplica] = field(name="troubles", default={})  # by group
    limits: Resources = UNLIMITED
    used: Resources = Resources()
    stream_bytes: dict[str, int] = {}  # what its largest streams use, by group


class NodeHeartbeat(Struct, frozen=True, tag="Hello"):
    """A node's report to each replica of meta.

    It is sent every `NODE_HEARTBEAT_S`, when the node finds a meta replica, and after a gap in the
    node's catalog or the deletion of a replica.
    """

    node: NodeInfo
    revision: int  # of its catalog
    # Up to this revision, its catalog is on disk and its tombstones are carried out.
    deleted_through: int = field(name="cleared")
    load: NodeLoad = NodeLoad()


ToMeta = NodeHeartbeat | PlacementUpdate

decode_to_meta: Callable[[bytes], ToMeta] = msgpack.Decoder(ToMeta).decode
decode_to_node: Callable[[bytes], CatalogUpdate] = msgpack.Decoder(CatalogUpdate).decode
