"""The last sequence of a subject or a filter, as it will be once the pending writes apply.

Where a pending eviction could change the answer, `RetryLater` is raised instead of a guess. An
expired message counts as removed.
"""

from jetray.protocol.api import errors
from jetray.store.errors import Damaged
from jetray.stream.jobs import Job, RetryLater, Sliced
from jetray.stream.state.contents import StreamContents
from jetray.stream.state.search import last_match
from jetray.stream.state.subjects.filters import SubjectFilter
from jetray.stream.write.pending import PendingWrites

_REMEMBERED = 4096


class LastSeqLookup:
    """Looks up a subject's last sequence, for expectations, counters and schedules."""

    def __init__(self, contents: StreamContents, pending: PendingWrites) -> None:
        self._contents = contents
        self._pending = pending
        self._searched: dict[bytes, tuple[int, int]] = {}  # filter: the answer, and as of when

    def last_of(self, subject: bytes) -> int:
        contents, pending_seq = self._contents, self._pending.last_of(subject)
        return self._surviving(
            pending_seq or contents.table.last_except(subject, contents.expired())
        )

    def last_matching(self, text: bytes) -> int:
        if b"*" not in text and b">" not in text:
            return self.last_of(text)
        wanted = SubjectFilter(text)
        if wanted.literal:
            return self.last_of(text)
        return self._surviving(self._pending.last_matching(wanted) or self._search(text, wanted))

    def read(self, seq: int) -> tuple[bytes, bytes]:
        """Return the header block and payload of a last message that has applied."""
        try:
            return self._contents.messages.read_one(seq)[1:]
        except Damaged:
            raise errors.CLUSTER_UNAVAILABLE() from None

    def _search(self, text: bytes, wanted: SubjectFilter) -> int:
        last_seq = self._contents.table.last_of_few(wanted)
        if last_seq is not None and last_seq not in self._contents.expired():
            return last_seq
        seq, as_of = self._searched.get(text, (0, -1))
        if as_of == self._pending.last_seq and (not seq or self._contents.has(seq)):
            return seq
        search = last_match(self._contents, wanted)
        try:
            next(search)
        except StopIteration as done:
            return int(done.value)
        raise RetryLater(self._finish(text, search))

    def _finish(self, text: bytes, search: Sliced[int]) -> Job:
        seq = yield from search
        if len(self._searched) >= _REMEMBERED:
            del self._searched[next(iter(self._searched))]
        self._searched.pop(text, None)
        self._searched[text] = seq, self._pending.last_seq

    def _surviving(self, seq: int) -> int:
        """Return `seq`, or 0 if a pending rollup removes it. If unsure, raise `RetryLater`."""
        pending = self._pending
        if seq < pending.removed_below_seq:
            return 0
        if seq and (seq in pending.removals or (pending.subjects and self._may_be_evicted(seq))):
            raise RetryLater
        return seq

    def _may_be_evicted(self, seq: int) -> bool:
        contents, pending, config = self._contents, self._pending, self._contents.config
        if config.retention == "interest" and seq > contents.last_seq:
            return True  # it goes at once if no consumer wants it
        if config.discard == "new":
            return False
        evictions = 0  # at most
        if config.max_msgs > 0:
            evictions = contents.count + len(pending.subjects) - config.max_msgs
        if config.max_bytes > 0:
            excess_bytes = contents.size_bytes + pending.size_bytes - config.max_bytes
            evictions = max(evictions, -(-excess_bytes // contents.size_of_one(b"", 0, False)))
        if evictions <= 0:
            return False
        # Older messages may go first for other reasons, which only lessens the evictions.
        return contents.live.rank(seq) + max(seq - contents.last_seq, 0) <= evictions
