"""jetray's own requests about the cluster, on `$JETRAY.>` subjects, and their answers."""

from typing import Literal

from msgspec import Struct

from jetray.protocol.api.api_json import Strict


class NodeRequest(Strict, frozen=True):
    """The body of `NODE.DRAIN` and `NODE.RESUME`."""

    node: str = ""  # its name or its id


class RemoveNodeRequest(NodeRequest, frozen=True):
    """The body of `NODE.REMOVE`."""

    force: bool = False  # even if a stream, a consumer or meta depends on it


class MoveMemoryRequest(NodeRequest, frozen=True):
    """The body of `NODE.MOVE_MEMORY`."""

    dry_run: bool = False


class RebalanceRequest(Strict, frozen=True):
    """The body of `CLUSTER.REBALANCE`."""

    dry_run: bool = False


class RecoverRequest(Strict, frozen=True):
    """The body of `STREAM.RECOVER` and `META.RECOVER`."""

    confirm: str = ""  # the id of the plan to carry out; without it, nothing is done


class NodeView(Struct, frozen=True):
    """One node, as meta sees it."""

    id: str
    name: str
    state: Literal["active", "draining", "drained", "removed"]
    health: Literal["online", "offline", "lost"]
    tags: tuple[str, ...]
    zone: str
    replicas: int  # on its disk, as far as meta knows
    last_copy_in_memory: bool = False  # it is not online, and may hold an asset's only copy


class Move(Struct, frozen=True):
    """A stream or consumer that is not yet where it should be. Nodes are given by name."""

    asset: str
    off: list[str]
    onto: list[str]
    status: str = ""
    blocked: bool = False


class ClusterView(Struct, frozen=True):
    """The response to `CLUSTER.INFO`."""

    leader: str
    meta: list[str]
    nodes: list[NodeView]
    moving: int
    moves: list[Move]  # the first few of those that are moving
    wanted_nodes: list[tuple[str, ...]]  # the tags of each kind of node that is needed


class RebalanceResponse(Struct, frozen=True):
    """The response to `CLUSTER.REBALANCE`."""

    moving: int  # moves under way before this request; no more start until that is 0
    moves: list[Move]
    leaders: list[Move] = []


class LossReport(Struct, frozen=True):
    """What the forced recovery of one Raft group keeps, and what it may lose."""

    asset: str
    survivor: str
    abandoned: list[str]
    may_lose: str


class RecoveryPlan(Struct, frozen=True):
    """The response to a recovery request. Sending its `id` back as `confirm` carries it out."""

    id: str
    groups: list[LossReport]
    done: bool = False
