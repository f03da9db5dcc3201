"""The messages that a consumer has yet to deliver for the first time.

A backlog knows every such sequence, and has prefetched only the lowest ones, with no gaps.
"""

from itertools import compress, islice

from msgspec.structs import astuple
from pyroaring import BitMap64

from jetray.wire.batch import StoredBatch
from jetray.wire.consumer_feed import BatchForm


class SequenceBacklog:
    """A plain consumer's backlog, which is delivered in order of sequence."""

    form: BatchForm = "bodies"

    def __init__(self) -> None:
        self.seqs = BitMap64()
        self._prefetched = StoredBatch([], [], [], [], [])  # the lowest of `seqs`

    @property
    def all_fetched(self) -> bool:
        read = self._prefetched.seqs
        return read[-1] == self.seqs.max() if read else not self.seqs

    def prefetch_count(self, prefetch_target: int, room_bytes: int) -> int:
        """How many more to read now, to have about `appetite` in hand."""
        read = self._prefetched
        if 2 * len(read.seqs) >= prefetch_target:
            return 0
        held_bytes = sum(map(len, read.payloads)) + sum(map(len, read.headers))
        return prefetch_target - len(read.seqs) if held_bytes < room_bytes else 0

    def add(self, seqs: BitMap64) -> None:
        """They are above all that came before."""
        self.seqs |= seqs

    def discard(self, gone: BitMap64) -> None:
        """Remove the sequences that the stream no longer has."""
        gone = gone & self.seqs
        self.seqs -= gone
        if gone and self._prefetched.seqs and gone.min() <= self._prefetched.seqs[-1]:
            self._prefetched = self._still_waiting(self._prefetched)

    def unfetched(self, count: int) -> list[int]:
        """The next sequences whose bodies are needed."""
        first = self._prefetched.seqs[-1] + 1 if self._prefetched.seqs else 0
        if first and count > 0 and self.seqs.range_cardinality(first, first + count) == count:
            return list(range(first, first + count))
        return list(islice(self.seqs.iter_equal_or_larger(first), count))

    def on_fetched(self, batch: StoredBatch) -> None:
        """Keep the fetched bodies, if they follow on from those already prefetched."""
        if batch.seqs != self.unfetched(len(batch.seqs)):
            batch = self._still_waiting(batch)
            if batch.seqs != self.unfetched(len(batch.seqs)):
                return
        for held, more in zip(astuple(self._prefetched), astuple(batch), strict=True):
            held += more

    def drop_prefetched(self) -> None:
        self._prefetched = StoredBatch([], [], [], [], [])

    def peek(self, count: int) -> StoredBatch:
        """Return the next `count` messages, as far as they are prefetched."""
        return StoredBatch(*[column[:count] for column in astuple(self._prefetched)])

    def pop(self, count: int) -> BitMap64:
        """Remove the first `count` prefetched messages, and return their sequences."""
        seqs = self._prefetched.seqs
        first, last = seqs[0], seqs[count - 1]
        taken = BitMap64(range(first, last + 1) if last - first < count else seqs[:count])
        self.seqs.remove_range(first, last + 1)
        for column in astuple(self._prefetched):
            del column[:count]
        return taken

    def _still_waiting(self, batch: StoredBatch) -> StoredBatch:
        kept = list(map(self.seqs.__contains__, batch.seqs))
        return StoredBatch(*[list(compress(column, kept)) for column in astuple(batch)])
