"""What meta wants of a group, and what the group reports back."""

from typing import Literal

from msgspec import Struct

GroupKind = Literal["meta", "stream", "consumer"]


class Assignment(Struct, frozen=True):
    """A group's desired state. Its leader gets there one safe step at a time."""

    group: str  # never reused
    kind: GroupKind
    revision: int  # rises with every change
    peers: dict[str, int]  # node: peer id. A node that leaves and comes back gets a new id.
    founders: dict[str, int]  # the first `peers`; the first of them stands for election at once
    spec: bytes  # for the state machine: account, names, config
    volatile: bool = False  # keep the log in memory
    settled: bool = False  # meta has heard that this revision was reached, so needs no reports


class Step(Struct, frozen=True):
    """What stands between a group and its assignment, in the words of `cluster.desired`."""

    type: Literal["meta", "membership", "quorum", "blocked", "snapshot", "catchup", "unavailable"]
    description: str


class Report(Struct, frozen=True, tag=True):
    """From a leader to every meta replica, repeated until the assignment is settled."""

    group: str
    revision: int  # the newest assignment it knows
    term: int
    voters: dict[str, int]  # committed membership
    learners: dict[str, int]
    step: Step | None  # None once that revision's peers are the only members


class Broken(Struct, frozen=True, tag=True):
    """From a replica that has stopped for good, to every meta replica, repeatedly."""

    group: str
    peer: int
    reason: str
