"""What a stream holds: its config, its live messages, their subjects and their totals.

The store, the subject table and the totals change together here, and only while an entry applies or
a checkpoint loads.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, compress, pairwise
from typing import Protocol

from pyroaring import BitMap64

from jetray.store.format.run import RunHead
from jetray.store.messages.live import LiveMessages
from jetray.stream.limits import CLOCK_STEP_NS, TIME_BREAKS
from jetray.stream.state.filters import SubjectFilter
from jetray.stream.state.subject_table import SubjectTable, union
from jetray.wire.bitmaps import oldest
from jetray.wire.stream_spec import StreamSpec

# What nats-server counts for a message beside its own bytes, and for having headers.
_OVERHEAD_BYTES = {"file": (30, 4), "memory": (16, 0)}


class Columns(Protocol):
    """Messages that are not stored yet, as parallel lists."""

    subjects: list[bytes]
    headers: list[bytes]
    payloads: list[bytes]


def total_size(column: list[bytes]) -> int:
    size_bytes = 0
    for value in column:
        size_bytes += len(value)
    return size_bytes


class StreamContents:
    """A stream's live messages: the store, a table by subject, and the count and size."""

    def __init__(
        self,
        messages: LiveMessages,
        spec: StreamSpec,
        slice_size: int,
        expired: Callable[[], BitMap64],
        on_removed: Callable[[BitMap64], None],
    ) -> None:
        """`expired` gives the live messages that no read may return. No entry's effect uses it."""
        self.messages = messages
        self.spec, self.config = spec, spec.config
        self.slice_size = slice_size
        self.expired = expired
        self.count = 0
        self.size_bytes = 0
        self.last_seq = 0  # the last that was assigned or skipped, even if its message has gone
        self.last_time_ns = 0  # of the last message that was stored, likewise
        self.skipped = False  # then it has a first sequence, even if it has had no message
        self.discarded: list[SubjectTable] = []  # old subject tables, which are freed gradually
        self._on_removed = on_removed
        self._table = SubjectTable()
        self._unindexed: list[RunHead] = []
        self._unindexed_count = 0
        self._per_message, self._per_header = _OVERHEAD_BYTES[spec.config.storage]

    @property
    def live(self) -> BitMap64:
        return self.messages.live

    @property
    def table(self) -> SubjectTable:
        """The subject table, up to date. Runs are indexed lazily, so no ack waits for that."""
        if self._unindexed:
            self._index_runs()
        return self._table

    @property
    def first_seq(self) -> int:
        return self.live.min() if self.count else self.last_seq + 1

    def has(self, seq: int) -> bool:
        """Whether a read may return the message."""
        return seq in self.live and seq not in self.expired()

    def unexpired(self) -> BitMap64:
        """The messages that a read may return. The caller must not change the bitmap."""
        expired = self.expired()
        return self.live - expired if expired else self.live

    def size_of_one(self, subject: bytes, size_bytes: int, has_headers: int) -> int:
        """Return the bytes that one message counts for against `max_bytes`."""
        return len(subject) + size_bytes + self._per_message + self._per_header * has_headers

    def size_of_new(self, new: Columns) -> int:
        """Return the bytes that messages not stored yet will count for against `max_bytes`."""
        size_bytes = sum(map(len, new.headers)) + sum(map(len, new.payloads))
        return self._size_of(new.subjects, size_bytes, len(new.headers) - new.headers.count(b""))

    def size_of_stored(self, seqs: BitMap64) -> int:
        """Return the bytes that stored messages count for against `max_bytes`."""
        totals = self.messages.totals(seqs)
        overhead = self._per_message * totals.count + self._per_header * totals.with_headers
        return totals.subject_bytes + totals.size_bytes + overhead

    def load(self, last_seq: int, last_time_ns: int, skipped: bool, time_breaks: list[int]) -> None:
        """Take these from a checkpoint, and index the messages that the store was opened with."""
        self.last_seq, self.last_time_ns, self.skipped = last_seq, last_time_ns, skipped
        self.messages.set_time_breaks(time_breaks)
        for subject, seqs in self.messages.by_subject():
            self.table.load(subject, seqs)
        self.count, self.size_bytes = len(self.live), self.size_of_stored(self.live)

    def set_spec(self, spec: StreamSpec) -> None:
        self.spec, self.config = spec, spec.config
        self.messages.set_compression(spec.config.compression == "s2")

    def skip_to(self, last_seq: int, requested: bool = False) -> None:
        """Leave out the sequences up to `last_seq`. `requested` is for a `SkipSequences` entry."""
        self.last_seq = max(self.last_seq, last_seq)
        self.skipped |= requested

    def free_discarded(self) -> None:
        """Free a little of the old subject tables."""
        if self.discarded and not self.discarded[-1].free_some():
            self.discarded.pop()

    def add(self, index: int, head: RunHead) -> None:
        subjects, count = head.subjects, len(head.subjects)
        assert head.first_seq > self.last_seq, "sequences only rise"
        self.messages.add(index, head)
        self._unindexed.append(head)
        self._unindexed_count += count
        if self._unindexed_count > 2 * self.slice_size:
            self._index_runs()
        self.count += count
        self.size_bytes += self._size_of(subjects, sum(head.sizes), head.has_headers.count(1))
        seqs, times = head.seqs, head.times
        if times[0] < self.last_time_ns:
            self._add_time_break(seqs[0])
        if isinstance(times, list) and times != sorted(times):
            for seq, (before_ns, time_ns) in zip(seqs[1:], pairwise(times), strict=True):
                if time_ns < before_ns - CLOCK_STEP_NS:
                    self._add_time_break(seq)
        self.last_seq, self.last_time_ns = seqs[-1], times[-1]

    def live_time_breaks(self) -> list[int]:
        """Return the sequences at which times go back, and which have live messages before them."""
        first_seq = self.first_seq
        return [seq for seq in self.messages.time_breaks if seq > first_seq]

    def remove(self, seqs: BitMap64, erase: bool = False) -> None:
        """Remove the live messages among `seqs`. Any one part from `slices` fits in a loop turn."""
        seqs = seqs & self.live
        count = len(seqs)
        if not count:
            return
        if count <= self.slice_size or not self._quick_in_bulk(count):
            old = self.messages.meta(seqs)
            self.table.remove(old.subjects, old.seqs)
            self.size_bytes -= self._size_of(old.subjects, sum(old.sizes), old.has_headers.count(1))
        elif self.count - count > self.slice_size:
            self.table.subtract(seqs)
            self.size_bytes -= self.size_of_stored(seqs)
        else:
            self._keep_only(self.live - seqs)
        self.count -= count
        if erase:
            for seq in seqs:
                self.messages.erase(seq)
        else:
            self.messages.remove_many(seqs)
        self._on_removed(seqs)

    def slices(self, seqs: BitMap64) -> Iterator[BitMap64]:
        """Split `seqs` into parts, oldest first, each quick to remove after the earlier ones."""
        rest = seqs & self.live
        while rest:
            part = rest if self._quick_in_bulk(len(rest)) else oldest(rest, self.slice_size)
            rest = rest - part
            yield part

    def is_broad(self, filters: Sequence[bytes]) -> bool:
        """Whether `select` over the whole stream may take longer than a loop turn."""
        return self._count_under([SubjectFilter(text) for text in filters]) > self.slice_size

    def select(self, filters: Sequence[bytes], within: BitMap64 | None = None) -> BitMap64:
        """Return the live sequences that match any filter, or all of them if there is no filter.

        It visits the subjects under the filters' prefixes or the messages `within`, whichever are
        fewer.
        """
        if not filters or b">" in filters:
            return self.live.copy() if within is None else within & self.live
        wanted = [SubjectFilter(text) for text in filters]
        if within is not None and len(within) <= self._count_under(wanted):
            return self.matching(wanted, within)
        selected = BitMap64()
        for one in wanted:
            for found, _ in self.table.scan(one, self.slice_size):
                if within is not None:
                    found = [
                        (subject, seqs if isinstance(seqs, bytes) else seqs & within)
                        for subject, seqs in found
                    ]
                selected |= union(found)
        return selected if within is None else selected & within

    def matching(self, wanted: Sequence[SubjectFilter], within: BitMap64) -> BitMap64:
        """Return the sequences `within` that match any filter, by looking at each message."""
        meta = self.messages.meta(within)
        matched = dict.fromkeys(meta.subjects, False)
        for one in wanted:
            matched.update(dict.fromkeys(filter(one.matches, matched), True))
        return BitMap64(list(compress(meta.seqs, map(matched.__getitem__, meta.subjects))))

    def _add_time_break(self, seq: int) -> None:
        if len(breaks := self.live_time_breaks()) < TIME_BREAKS:
            self.messages.set_time_breaks([*breaks, seq])

    def _index_runs(self) -> None:
        heads, self._unindexed, self._unindexed_count = self._unindexed, [], 0
        subjects = list(chain.from_iterable([head.subjects for head in heads]))
        self._table.add(subjects, chain.from_iterable([head.seqs for head in heads]))

    def _count_under(self, wanted: Sequence[SubjectFilter]) -> int:
        return sum(1 if one.literal else self.table.count_under(one.prefix) for one in wanted)

    def _size_of(self, subjects: list[bytes], size_bytes: int, with_headers: int) -> int:
        overhead = self._per_message * len(subjects) + self._per_header * with_headers
        return len(b"".join(subjects)) + size_bytes + overhead

    def _quick_in_bulk(self, count: int) -> bool:
        return min(len(self.table), self.count - count) <= self.slice_size

    def _keep_only(self, seqs: BitMap64) -> None:
        """Start a new subject table for the few messages that stay, and discard the old one."""
        self.size_bytes = self.size_of_stored(seqs)
        self.discarded.append(self.table)
        self._table = SubjectTable()
        kept = self.messages.meta(seqs)
        self.table.add(kept.subjects, kept.seqs)
