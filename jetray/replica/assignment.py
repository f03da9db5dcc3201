"""Meta's desired state for a Raft group, and the reports that the group sends back.

Revisions only rise, and once a group has committed one, no leader acts on an older assignment.
"""

from typing import Literal

from msgspec import Struct, field

RaftGroupKind = Literal["meta", "stream", "consumer"]
StepType = Literal["meta", "membership", "quorum", "blocked", "snapshot", "catchup", "unavailable"]


class ForcedRecovery(Struct, frozen=True):
    """An operator's order that one peer continue alone, with what it has, in a new epoch."""

    revision: int = field(name="revision")  # of the assignment that first carried it
    survivor: int = field(name="survivor")
    # The survivor ignores every lower peer id, and all the other replicas get new ids.
    first_new_peer: int = field(name="first_new_peer")


class Assignment(Struct, frozen=True):
    """A Raft group's desired state. Its leader gets there one safe step at a time."""

    raft_group: str = field(name="group")  # never reused
    kind: RaftGroupKind = field(name="kind")
    revision: int = field(name="revision")  # rises with every change
    # Node: peer id. A node keeps its id until that replica is deleted.
    peers: dict[str, int] = field(name="peers")
    # The first `peers`; the first of them campaigns at once.
    initial_peers: dict[str, int] = field(name="founders")
    spec: bytes = field(name="spec")  # for the state machine: account, names, config
    in_memory: bool = field(name="volatile", default=False)  # keep the log in memory
    # Meta knows that this revision was reached, so needs no reports.
    converged: bool = field(name="settled", default=False)
    # The last forced recovery, kept for good.
    recovery: ForcedRecovery | None = field(name="recovery", default=None)
    # Peers that an in-memory group no longer waits for: failed, or on a removed or replaced node.
    abandoned_peers: tuple[int, ...] = field(name="given_up", default=())


class PendingStep(Struct, frozen=True):
    """What a Raft group is waiting for to reach its assignment, as `cluster.desired` shows it."""

    type: StepType
    description: str


class MembershipReport(Struct, frozen=True, tag="Report"):
    """A leader's committed membership, repeated to every meta replica until it has converged."""

    raft_group: str = field(name="group")
    revision: int  # committed: no leader will act on an older assignment again
    term: int
    voters: dict[str, int]  # committed membership
    learners: dict[str, int]
    # None once that revision's peers are the only members.
    pending_step: PendingStep | None = field(name="step")


class FailureReport(Struct, frozen=True, tag="Broken"):
    """Asks meta to replace a replica that has stopped for good. Repeated to every meta replica."""

    raft_group: str = field(name="group")
    peer: int
    reason: str


Report = MembershipReport | FailureReport
