"""The messages that a consumer has yet to deliver, and the order in which it will.

First deliveries go by lowest sequence; a message group has `groups.lines` in its place. The backlog
knows every waiting sequence, and holds the bodies of the first few.
"""

from itertools import compress, islice

from msgspec.structs import astuple
from pyroaring import BitMap64

from jetray.store.messages import Batch
from jetray.stream.feed_letters import Form


class Backlog:
    form: Form = "bodies"

    def __init__(self) -> None:
        self.seqs = BitMap64()
        self._read = Batch([], [], [], [], [])  # the lowest of `seqs`

    @property
    def all_read(self) -> bool:
        read = self._read.seqs
        return read[-1] == self.seqs.max() if read else not self.seqs

    def hunger(self, appetite: int, room_bytes: int) -> int:
        """How many more to read now, to have about `appetite` in hand."""
        read = self._read
        if 2 * len(read.seqs) >= appetite:
            return 0
        held_bytes = sum(map(len, read.payloads)) + sum(map(len, read.headers))
        return appetite - len(read.seqs) if held_bytes < room_bytes else 0

    def add(self, seqs: BitMap64) -> None:
        """They are above all that came before."""
        self.seqs |= seqs

    def discard(self, gone: BitMap64) -> None:
        gone = gone & self.seqs
        self.seqs -= gone
        if gone and self._read.seqs and gone.min() <= self._read.seqs[-1]:
            self._read = self._still_waiting(self._read)

    def unread(self, count: int) -> list[int]:
        """The next sequences whose bodies are needed."""
        first = self._read.seqs[-1] + 1 if self._read.seqs else 0
        if first and count > 0 and self.seqs.range_cardinality(first, first + count) == count:
            return list(range(first, first + count))
        return list(islice(self.seqs.iter_equal_or_larger(first), count))

    def stock(self, batch: Batch) -> None:
        """Keep bodies that were read in order, if they follow on from the ones held."""
        if batch.seqs != self.unread(len(batch.seqs)):
            batch = self._still_waiting(batch)
            if batch.seqs != self.unread(len(batch.seqs)):
                return
        for held, more in zip(astuple(self._read), astuple(batch), strict=True):
            held += more

    def let_go(self) -> None:
        self._read = Batch([], [], [], [], [])

    def peek(self, count: int) -> Batch:
        return Batch(*[column[:count] for column in astuple(self._read)])

    def take(self, count: int) -> BitMap64:
        """The first `count` of what `peek` showed have been delivered."""
        seqs = self._read.seqs
        first, last = seqs[0], seqs[count - 1]
        taken = BitMap64(range(first, last + 1) if last - first < count else seqs[:count])
        self.seqs.remove_range(first, last + 1)
        for column in astuple(self._read):
            del column[:count]
        return taken

    def _still_waiting(self, batch: Batch) -> Batch:
        kept = list(map(self.seqs.__contains__, batch.seqs))
        return Batch(*[list(compress(column, kept)) for column in astuple(batch)])
