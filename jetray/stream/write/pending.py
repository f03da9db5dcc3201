"""The writes that a leader has admitted and that have not applied yet.

Admission judges a message against the stream's state and these together. Only `StreamWriter`
changes them.
"""

from pyroaring import BitMap64

from jetray.stream.state.filters import SubjectFilter
from jetray.stream.state.state import StreamState
from jetray.stream.state.subject_table import SubjectTable, last_upto


class PendingWrites:
    """The stream's last sequence, time and id as they will be, and the messages in between."""

    def __init__(self, state: StreamState) -> None:
        self.last_seq = state.contents.last_seq
        self.last_time_ns = state.last_time_ns
        self.last_id = state.last_id
        self.ids: dict[bytes, bytes] = {}
        self.subjects: list[bytes] = []  # of the sequences that end with `last_seq`
        self.size_bytes = 0  # counted only if the stream has `max_bytes`
        self.removed_below_seq = 0  # every sequence below this is gone, or is about to be
        self.pending_removal = BitMap64()  # others that are gone, or are about to be
        self._contents = state.contents
        self._table = SubjectTable()
        self._indexed = 0  # of `subjects`. The table is filled only when it is asked.

    def reload(self, state: StreamState) -> None:
        """Take the last sequence, time and id from the state. No write may be pending."""
        self.last_seq, self.last_id = state.contents.last_seq, state.last_id
        self.last_time_ns = state.last_time_ns

    def count_of(self, subject: bytes) -> int:
        return self._indexed_table().count(subject) if self.subjects else 0

    def last_of(self, subject: bytes) -> int:
        return self._indexed_table().last(subject) if self.subjects else 0

    def last_matching(self, wanted: SubjectFilter) -> int:
        slices = self._indexed_table().scan(wanted, len(self.subjects) + 1)
        lasts = (last_upto(seqs, self.last_seq) for found, _ in slices for _, seqs in found)
        return max(lasts, default=0)

    def mark_for_removal(self, seqs: BitMap64) -> None:
        """Record that a proposed entry removes these messages."""
        unapplied = self.pending_removal.iter_equal_or_larger(self._contents.last_seq + 1)
        self.pending_removal = (
            BitMap64(unapplied) | (self.pending_removal & self._contents.live) | seqs
        )

    def on_applied(self, count: int, size_bytes: int, ids: dict[bytes, bytes]) -> None:
        """Forget the oldest `count` pending messages, which have applied."""
        if self._indexed:
            tabled = min(count, self._indexed)
            first = self.last_seq - len(self.subjects) + 1
            self._table.remove(self.subjects[:tabled], range(first, first + tabled))
            self._indexed -= tabled
        del self.subjects[:count]
        self.size_bytes -= size_bytes
        for message_id, record in ids.items():
            if self.ids.get(message_id) == record:
                del self.ids[message_id]

    def _indexed_table(self) -> SubjectTable:
        if self._indexed < len(self.subjects):
            fresh = self.subjects[self._indexed :]
            self._table.add(fresh, range(self.last_seq - len(fresh) + 1, self.last_seq + 1))
            self._indexed = len(self.subjects)
        return self._table
