"""jetray's own requests about the cluster, on `$JETRAY.>` subjects, and their answers."""

from typing import Literal

from msgspec import Struct

from jetray.protocol.api.api_json import Strict


class NodeRequest(Strict, frozen=True):
    node: str = ""  # its name or its id


class RemoveNodeRequest(NodeRequest, frozen=True):
    force: bool = False  # even if a stream, a consumer or meta depends on it


class MoveMemoryRequest(NodeRequest, frozen=True):
    dry_run: bool = False


class RebalanceRequest(Strict, frozen=True):
    dry_run: bool = False


class RecoverRequest(Strict, frozen=True):
    confirm: str = ""  # the id of the plan to carry out; without it, nothing is done


class NodeView(Struct, frozen=True):
    id: str
    name: str
    state: Literal["active", "draining", "drained", "removed"]
    health: Literal["online", "offline", "lost"]
    tags: tuple[str, ...]
    zone: str
    replicas: int  # on its disk, as far as meta knows
    last_copy_in_memory: bool = False  # it is silent, and may have that of a stream or consumer


class Move(Struct, frozen=True):
    """An asset that is not yet where it should be. Nodes are given by name."""

    asset: str
    off: list[str]
    onto: list[str]
    status: str = ""
    blocked: bool = False


class ClusterView(Struct, frozen=True):
    leader: str
    meta: list[str]
    nodes: list[NodeView]
    moving: int
    moves: list[Move]  # the first of them
    wanted_nodes: list[tuple[str, ...]]  # the tags of each kind of node that is needed


class RebalanceResponse(Struct, frozen=True):
    moving: int  # before this request; nothing more is started until that is 0
    moves: list[Move]
    leaders: list[Move] = []


class LossReport(Struct, frozen=True):
    """One group of a forced recovery."""

    asset: str
    survivor: str
    abandoned: list[str]
    may_lose: str


class RecoveryPlan(Struct, frozen=True):
    id: str
    groups: list[LossReport]
    done: bool = False
