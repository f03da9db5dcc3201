"""The log as Raft sees it. The store implements it."""

from bisect import bisect_right
from typing import Protocol

from jetray.raft.entry import Entry


class RaftLog(Protocol):
    @property
    def base_index(self) -> int:
        """Entries after this one can be read. All up to it are committed."""

    @property
    def last_index(self) -> int: ...

    @property
    def synced_index(self) -> int: ...

    def term_at(self, index: int) -> int:
        """For any index from `base_index` to `last_index`."""

    def entries(self, start: int, stop: int, max_bytes: int) -> list[Entry]:
        """At least one entry, from `start` up to but not including `stop`."""

    def append(self, entries: list[Entry]) -> None:
        """Raises `OSError` with `ENOSPC`, having appended nothing, if there is no room."""

    def truncate(self, from_index: int) -> None: ...


def find_conflict_by_term(log: RaftLog, index: int, term: int) -> int:
    """The highest index up to `index` whose term is at most `term`, or the base if none is.

    Two logs cannot agree above it, so a probe skips a whole conflicting term at once.
    """
    later = range(log.base_index + 1, min(index, log.last_index) + 1)
    return log.base_index + bisect_right(later, term, key=log.term_at)
