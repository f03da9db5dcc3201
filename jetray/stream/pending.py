"""The writes that a leader has admitted and that have not applied yet.

Admission judges a message against the stream's state and these together.
"""

from pyroaring import BitMap64

from jetray.stream.filters import Filter
from jetray.stream.state import State
from jetray.stream.subject_table import SubjectTable, last_upto


class Pending:
    def __init__(self, state: State) -> None:
        self.last_seq = state.contents.last_seq
        self.last_time_ns = state.last_time_ns
        self.last_id = state.last_id
        self.ids: dict[bytes, bytes] = {}
        self.subjects: list[bytes] = []  # of the sequences that end with `last_seq`
        self.size_bytes = 0  # counted only if the stream has `max_bytes`
        self.cut_seq = 0  # every sequence below this is gone, or is about to be
        self.doomed = BitMap64()  # others that are gone, or are about to be
        self._contents = state.contents
        self._table = SubjectTable()
        self._tabled = 0  # of `subjects`. The table is filled only when it is asked.

    def settled(self, state: State) -> None:
        """Nothing is in flight, and the state may have changed other than by a write."""
        self.last_seq, self.last_id = state.contents.last_seq, state.last_id
        self.last_time_ns = state.last_time_ns

    def count_of(self, subject: bytes) -> int:
        return self._filled().count(subject) if self.subjects else 0

    def last_of(self, subject: bytes) -> int:
        return self._filled().last(subject) if self.subjects else 0

    def last_matching(self, wanted: Filter) -> int:
        slices = self._filled().scan(wanted, len(self.subjects) + 1)
        lasts = (last_upto(seqs, self.last_seq) for found, _ in slices for _, seqs in found)
        return max(lasts, default=0)

    def doom(self, seqs: BitMap64) -> None:
        unapplied = self.doomed.iter_equal_or_larger(self._contents.last_seq + 1)
        self.doomed = BitMap64(unapplied) | (self.doomed & self._contents.live) | seqs

    def retire(self, count: int, size_bytes: int, ids: dict[bytes, bytes]) -> None:
        """The oldest `count` messages have applied."""
        if self._tabled:
            tabled = min(count, self._tabled)
            first = self.last_seq - len(self.subjects) + 1
            self._table.remove(self.subjects[:tabled], range(first, first + tabled))
            self._tabled -= tabled
        del self.subjects[:count]
        self.size_bytes -= size_bytes
        for message_id, record in ids.items():
            if self.ids.get(message_id) == record:
                del self.ids[message_id]

    def _filled(self) -> SubjectTable:
        if self._tabled < len(self.subjects):
            fresh = self.subjects[self._tabled :]
            self._table.add(fresh, range(self.last_seq - len(fresh) + 1, self.last_seq + 1))
            self._tabled = len(self.subjects)
        return self._table
