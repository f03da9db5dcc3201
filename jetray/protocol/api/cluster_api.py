"""JetStream's cluster API: the `cluster` member of an info, and requests about peers."""

from collections.abc import Sequence
from typing import Any, Protocol

from jetray.protocol.api.api_json import Strict, format_time

CLUSTER_NAME = "jetray"
_LONGEST_SILENCE_S = 10**9


class _Peer(Protocol):
    @property
    def node(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def voter(self) -> bool: ...
    @property
    def current(self) -> bool: ...
    @property
    def offline(self) -> bool: ...
    @property
    def last_contact_ago_s(self) -> float: ...
    @property
    def lag(self) -> int: ...


class _Step(Protocol):
    @property
    def type(self) -> str: ...
    @property
    def description(self) -> str: ...


class RaftGroupViewLike(Protocol):
    """The members of a replica's `RaftGroupView` that `cluster_info` reads."""

    @property
    def raft_group(self) -> str: ...
    @property
    def leader(self) -> str: ...
    @property
    def leader_since_ns(self) -> int: ...
    @property
    def followers(self) -> Sequence[_Peer]: ...
    @property
    def pending_step(self) -> _Step | None: ...


class PeerRequest(Strict, frozen=True):
    """The body of a request that removes or evacuates a peer. `peer` is a node's name or id."""

    peer: str = ""
    peer_id: str = ""


class MoveRequest(Strict, frozen=True):
    """The body of a request to move a stream off `server`, onto a node with these tags."""

    server: str = ""
    cluster: str = ""
    domain: str = ""
    tags: tuple[str, ...] = ()


class StreamPageRequest(Strict, frozen=True):
    """The body of `STREAM.NAMES` and `STREAM.LIST`."""

    offset: int = 0
    subject: str = ""


def cluster_info(view: RaftGroupViewLike) -> dict[str, Any]:
    """Describe a Raft group as the `cluster` member of an info.

    `desired` is present only until the group has converged. A leader knows only its next step, so
    the gateway adds where the move began and where it ends.
    """
    info: dict[str, Any] = {"name": CLUSTER_NAME, "leader": view.leader}
    if view.followers:
        info["raft_group"] = view.raft_group
        info["leader_since"] = format_time(view.leader_since_ns)
        info["replicas"] = [
            _peer_info(peer) for peer in sorted(view.followers, key=lambda p: p.name)
        ]
    if view.pending_step is not None:
        info["desired"] = {
            "name": CLUSTER_NAME,
            "created": format_time(view.leader_since_ns),
            "status": {
                "description": view.pending_step.description,
                "type": view.pending_step.type,
            },
        }
    return info


def _peer_info(peer: _Peer) -> dict[str, Any]:
    heard = peer.last_contact_ago_s < _LONGEST_SILENCE_S
    always = {
        "name": peer.name,
        "current": peer.current,
        "active": max(round(peer.last_contact_ago_s * 1e9), 0) if heard else 0,
        "peer": peer.node,
    }
    if_set = {"offline": peer.offline, "lag": peer.lag, "pending": not peer.voter}
    return always | {key: value for key, value in if_set.items() if value}
