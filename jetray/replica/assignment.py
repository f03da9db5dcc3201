"""Meta's desired state for a Raft group, and the reports that the group sends back.

Revisions only rise, and once a group has committed one, no leader acts on an older assignment.
"""

from typing import Literal

from msgspec import Struct, field

RaftGroupKind = Literal["meta", "stream", "consumer"]


class ForcedRecovery(Struct, frozen=True):
    """An operator's order that one peer continue alone, with what it has, in a new epoch."""

    revision: int = field(name="revision")  # of the assignment that first carried it
    survivor: int = field(name="survivor")
    # The survivor shuns every lower id, and all its fellows get new ones.
    first_new_peer: int = field(name="first_new_peer")


class Assignment(Struct, frozen=True):
    """A Raft group's desired state. Its leader gets there one safe step at a time."""

    raft_group: str = field(name="group")  # never reused
    kind: RaftGroupKind = field(name="kind")
    revision: int = field(name="revision")  # rises with every change
    # Node: peer id. A node keeps its id until that replica is deleted..
    peers: dict[str, int] = field(name="peers")
    # The first `peers`; the first of them stands for election at once.
    initial_peers: dict[str, int] = field(name="founders")
    spec: bytes = field(name="spec")  # for the state machine: account, names, config
    in_memory: bool = field(name="volatile", default=False)  # keep the log in memory
    # Meta has heard that this revision was reached, so needs no reports.
    converged: bool = field(name="settled", default=False)
    recovery: ForcedRecovery | None = field(
        name="recovery", default=None
    )  # the last one, kept for good
    # Peers whose memory is not waited for: their node was removed or replaced, or they are broken.
    abandoned_peers: tuple[int, ...] = field(name="given_up", default=())


class PendingStep(Struct, frozen=True):
    """What a Raft group is waiting for to reach its assignment, as `cluster.desired` shows it."""

    type: Literal["meta", "membership", "quorum", "blocked", "snapshot", "catchup", "unavailable"]
    description: str


class MembershipReport(Struct, frozen=True, tag="Report"):
    """A leader's committed membership, repeated to every meta replica until it has converged."""

    raft_group: str = field(name="group")
    revision: int  # committed: no leader will act on an older assignment again
    term: int
    voters: dict[str, int]  # committed membership
    learners: dict[str, int]
    pending_step: PendingStep | None = field(
        name="step"
    )  # None once that revision's peers are the only members


class FailureReport(Struct, frozen=True, tag="Broken"):
    """Asks meta to replace a replica that has stopped for good. Repeated to every meta replica."""

    raft_group: str = field(name="group")
    peer: int
    reason: str
