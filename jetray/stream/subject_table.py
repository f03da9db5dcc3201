"""The live sequences of each subject, in subject order.

Subjects lie in sorted chunks, so nothing ever resizes for long, and a wildcard search jumps over
what cannot match. A subject's sequences are packed into bytes while they are few, which costs no
container per subject, and move to a bitmap when they are many.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from struct import Struct

from pyroaring import BitMap64

from jetray.stream.filters import Filter
from jetray.stream.limits import PACKED_SEQS, SUBJECT_CHUNK

Seqs = bytes | BitMap64
Found = list[tuple[bytes, Seqs]]

_SEQ = Struct("Q")
_pack = _SEQ.pack
_WIDTH = _SEQ.size
_GLANCE = 16  # subjects looked at after a jump


def unpacked(seqs: Seqs) -> memoryview | BitMap64:
    """Ascending, with a length and indexing. Valid until the table changes."""
    return memoryview(seqs).cast("Q") if isinstance(seqs, bytes) else seqs


def last_upto(seqs: Seqs, bound: int) -> int:
    """The highest sequence that is not above `bound`, or 0."""
    count = _rank(seqs, bound)
    return unpacked(seqs)[count - 1] if count else 0


def first_from(seqs: Seqs, bound: int) -> int:
    """The lowest sequence that is not below `bound`, or 0."""
    view, count = unpacked(seqs), _rank(seqs, max(bound - 1, 0))
    return view[count] if count < len(view) else 0


def union(found: Found) -> BitMap64:
    packed = b"".join([seqs for _, seqs in found if isinstance(seqs, bytes)])
    merged = BitMap64(array("Q", packed))
    for _, seqs in found:
        if not isinstance(seqs, bytes):
            merged |= seqs
    return merged


def _rank(seqs: Seqs, bound: int) -> int:
    if isinstance(seqs, bytes):
        return bisect_right(memoryview(seqs).cast("Q"), bound)
    return seqs.rank(bound)


class SubjectTable:
    def __init__(self) -> None:
        self._subjects: list[list[bytes]] = [[]]
        self._seqs: list[list[Seqs]] = [[]]
        self._bounds: list[bytes] = []  # where each chunk but the first begins
        self._bitmaps: dict[bytes, BitMap64] = {}  # a short cut to the subjects that have one
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def get(self, subject: bytes) -> Seqs:
        chunk, at = self._place(subject)
        subjects = self._subjects[chunk]
        return self._seqs[chunk][at] if at < len(subjects) and subjects[at] == subject else b""

    def count(self, subject: bytes) -> int:
        return len(unpacked(self.get(subject)))

    def last(self, subject: bytes) -> int:
        seqs = self.get(subject)
        if not isinstance(seqs, bytes):
            return seqs.max()
        return _SEQ.unpack(seqs[-_WIDTH:])[0] if seqs else 0

    def add(self, subjects: Sequence[bytes], seqs: Iterable[int]) -> None:
        """Add ascending sequences. If every subject has a bitmap, no Python runs per message."""
        try:
            bitmaps = list(map(self._bitmaps.__getitem__, subjects))
        except KeyError:
            for subject, seq in zip(subjects, seqs, strict=True):
                self._append(subject, _pack(seq))
        else:
            deque(map(BitMap64.add, bitmaps, seqs), maxlen=0)

    def load(self, subject: bytes, seqs: int | BitMap64) -> None:
        """Add sequences above those that the subject has."""
        if isinstance(seqs, int):
            self._append(subject, _pack(seqs))
        elif subject in self._bitmaps:
            self._bitmaps[subject] |= seqs
        else:
            self._append(subject, array("Q", seqs).tobytes())

    def remove(self, subjects: Iterable[bytes], seqs: Iterable[int]) -> None:
        """Each pair must be in the table."""
        for subject, seq in zip(subjects, seqs, strict=True):
            bitmap = self._bitmaps.get(subject)
            if bitmap is not None:
                bitmap.discard(seq)
                if not bitmap:
                    self._drop(*self._place(subject))
                continue
            chunk, at = self._place(subject)
            packed = self._seqs[chunk][at]
            assert isinstance(packed, bytes)
            if len(packed) == _WIDTH:
                self._drop(chunk, at)
            else:
                end = _rank(packed, seq) * _WIDTH
                self._seqs[chunk][at] = packed[: end - _WIDTH] + packed[end:]

    def subtract(self, gone: BitMap64) -> None:
        """Remove sequences whose subjects are not known, by visiting every subject."""
        for subject in [subject for chunk in self._subjects for subject in chunk]:
            chunk, at = self._place(subject)
            seqs = self._seqs[chunk][at]
            if isinstance(seqs, bytes):
                kept = BitMap64(array("Q", seqs)) - gone
                seqs = self._seqs[chunk][at] = array("Q", kept).tobytes()
            else:
                seqs -= gone
            if not seqs:
                self._drop(chunk, at)

    def breadth(self, prefix: bytes) -> int:
        """About how many subjects begin with a prefix that is empty or ends with a dot."""
        if not prefix:
            return self._count
        first, start = self._place(prefix)
        last, stop = self._place(prefix[:-1] + b"/")
        if first == last:
            return stop - start
        return len(self._subjects[first]) - start + (last - first - 1) * SUBJECT_CHUNK + stop

    def scan(self, wanted: Filter, effort: int) -> Iterator[tuple[Found, bool]]:
        """The matches in order, about `effort` subjects' work at a time, and whether more follows.

        The table may change between slices.
        """
        if wanted.literal:
            seqs = self.get(wanted.prefix)
            yield [(wanted.prefix, seqs)] if seqs else [], False
            return
        cursor: bytes | None = wanted.prefix
        found: Found = []
        spent, width, matches = 0, _GLANCE, wanted.matches
        while cursor is not None:
            if spent >= effort:
                yield found, True
                found, spent = [], 0
            chunk, at = self._place(cursor)
            subjects = self._subjects[chunk][at : at + width]
            if not subjects:
                cursor = self._bounds[chunk] if chunk < len(self._bounds) else None
                continue
            pairs = zip(subjects, self._seqs[chunk][at : at + width], strict=True)
            found += [pair for pair in pairs if matches(pair[0])]
            spent += len(subjects)
            cursor = wanted.after(subjects[-1])
            width = min(2 * width, effort) if matches(subjects[-1]) else _GLANCE
        yield found, False

    def dismantle(self) -> bool:
        """Free a little of a table that is no longer used. False once nothing is left."""
        del self._subjects[-_GLANCE:], self._seqs[-_GLANCE:]
        return bool(self._subjects)

    def _place(self, subject: bytes) -> tuple[int, int]:
        chunk = bisect_right(self._bounds, subject)
        return chunk, bisect_left(self._subjects[chunk], subject)

    def _append(self, subject: bytes, packed: bytes) -> None:
        chunk = bisect_right(self._bounds, subject)
        subjects, column = self._subjects[chunk], self._seqs[chunk]
        at = bisect_left(subjects, subject)
        if at == len(subjects) or subjects[at] != subject:
            subjects.insert(at, subject)
            column.insert(at, b"")
            self._count += 1
        seqs = column[at]
        if not isinstance(seqs, bytes):
            seqs.update(array("Q", packed))
        elif len(seqs) + len(packed) > PACKED_SEQS * _WIDTH:
            column[at] = self._bitmaps[subject] = BitMap64(array("Q", seqs + packed))
        else:
            column[at] = seqs + packed
        if len(subjects) > SUBJECT_CHUNK:
            half = len(subjects) // 2
            self._subjects[chunk : chunk + 1] = subjects[:half], subjects[half:]
            self._seqs[chunk : chunk + 1] = column[:half], column[half:]
            self._bounds.insert(chunk, subjects[half])

    def _drop(self, chunk: int, at: int) -> None:
        subjects = self._subjects[chunk]
        self._bitmaps.pop(subjects.pop(at), None)
        del self._seqs[chunk][at]
        self._count -= 1
        if not subjects and self._bounds:
            del self._subjects[chunk], self._seqs[chunk], self._bounds[max(chunk - 1, 0)]
