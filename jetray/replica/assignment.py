"""What meta wants of a group, and what the group reports back."""

from typing import Literal

from msgspec import Struct

GroupKind = Literal["meta", "stream", "consumer"]


class Recovery(Struct, frozen=True):
    """An operator's order that one peer go on alone, with whatever it has, under a new epoch."""

    revision: int  # of the assignment that first carried it
    survivor: int
    first_new_peer: int  # the survivor shuns every lower id, and all its fellows get new ones


class Assignment(Struct, frozen=True):
    """A group's desired state. Its leader gets there one safe step at a time."""

    group: str  # never reused
    kind: GroupKind
    revision: int  # rises with every change
    peers: dict[str, int]  # node: peer id. A node keeps its id until that replica is deleted.
    founders: dict[str, int]  # the first `peers`; the first of them stands for election at once
    spec: bytes  # for the state machine: account, names, config
    volatile: bool = False  # keep the log in memory
    settled: bool = False  # meta has heard that this revision was reached, so needs no reports
    recovery: Recovery | None = None  # the last one, kept for good


class Step(Struct, frozen=True):
    """What stands between a group and its assignment, in the words of `cluster.desired`."""

    type: Literal["meta", "membership", "quorum", "blocked", "snapshot", "catchup", "unavailable"]
    description: str


class Report(Struct, frozen=True, tag=True):
    """From a leader to every meta replica, repeated until the assignment is settled."""

    group: str
    revision: int  # committed: no leader will act on an older assignment again
    term: int
    voters: dict[str, int]  # committed membership
    learners: dict[str, int]
    step: Step | None  # None once that revision's peers are the only members


class Broken(Struct, frozen=True, tag=True):
    """From a replica that has stopped for good, to every meta replica, repeatedly."""

    group: str
    peer: int
    reason: str
