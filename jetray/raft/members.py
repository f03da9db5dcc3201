"""The voters and learners of a Raft group, and their history in the log.

A membership holds from the moment its entry is in the log, committed or not.
"""

from collections.abc import Iterable

from msgspec import Struct, field, msgpack

from jetray.raft.entry import Entry, EntryKind


class Members(Struct, frozen=True):
    """The voters and learners of a Raft group: etcd's `ConfState`."""

    voters: dict[int, str] = field(name="voters")  # peer id: node
    learners: dict[int, str] = field(name="learners", default_factory=dict)
    # Of the assignment that asked for it; older ones are no longer acted on.
    revision: int = field(name="revision", default=0)

    @property
    def quorum(self) -> int:
        return len(self.voters) // 2 + 1

    @property
    def peers(self) -> dict[int, str]:
        return self.voters | self.learners


class Membership(Struct, frozen=True):
    """Members, and the position of the entry that introduced them."""

    term: int = field(name="term")
    index: int = field(name="index")
    members: Members = field(name="members")

    @property
    def position(self) -> tuple[int, int]:
        return self.term, self.index


class MembershipHistory:
    """The memberships in a log, from the checkpoint's on."""

    def __init__(self, first: Membership) -> None:
        self._memberships = [first]

    @property
    def latest(self) -> Membership:
        return self._memberships[-1]

    def at(self, index: int) -> Membership:
        """Return the membership that holds at an index."""
        return next(each for each in reversed(self._memberships) if each.index <= index)

    def extend(self, entries: Iterable[Entry]) -> None:
        """Record the memberships among newly appended entries."""
        for entry in entries:
            if entry.kind == EntryKind.MEMBERS:
                members = msgpack.decode(entry.data, type=Members)
                self._memberships.append(Membership(entry.term, entry.index, members))

    def truncate(self, from_index: int) -> None:
        self._memberships = [each for each in self._memberships if each.index < from_index]

    def compact(self, index: int) -> None:
        """Drop the memberships that no longer hold at or after `index`."""
        del self._memberships[: self._memberships.index(self.at(index))]
