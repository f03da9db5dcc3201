"""The log as Raft sees it. The store implements it.

Every entry up to `base_index` is committed, so only later ones can conflict with a leader's.
"""

from bisect import bisect_right
from typing import Protocol

from jetray.raft.entry import Entry


class RaftLog(Protocol):
    """The entries that a peer holds, of which those up to `synced_index` are on disk."""

    @property
    def base_index(self) -> int:
        """The index before the first entry that can be read. All up to it are committed."""

    @property
    def last_index(self) -> int: ...

    @property
    def synced_index(self) -> int: ...

    @property
    def full(self) -> bool:
        """Whether the disk is so full that the group should only remove data."""

    def term_at(self, index: int) -> int:
        """Return the term of any index from `base_index` to `last_index`."""

    def entries(self, start: int, stop: int, max_bytes: int) -> list[Entry]:
        """Return at least one entry, from `start` up to but not including `stop`."""

    def append(self, entries: list[Entry]) -> None:
        """Append entries. With no room, append nothing and raise `OSError` with `ENOSPC`."""

    def truncate(self, from_index: int) -> None: ...


def find_conflict_by_term(log: RaftLog, index: int, term: int) -> int:
    """Return the highest index up to `index` whose term is at most `term`, or else the base.

    Two logs cannot agree above that index, so a probe skips a whole conflicting term at once.
    """
    later = range(log.base_index + 1, min(index, log.last_index) + 1)
    return log.base_index + bisect_right(later, term, key=log.term_at)
