"""The live sequences of each subject, in subject order.

Subjects lie in small dicts, each for one range of the order. So nothing ever resizes for long, a
wildcard search jumps over what cannot match, and the garbage collector, which would walk lists,
has nothing to walk. A subject's sequences are packed into bytes while they are few, and move to a
bitmap when they are many.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from struct import Struct
from typing import Final

from pyroaring import BitMap64

from jetray.stream.limits import PACKED_SEQS, SUBJECT_CHUNK
from jetray.stream.state.filters import SubjectFilter

Seqs = bytes | BitMap64
Matches = list[tuple[bytes, Seqs]]

_SEQ: Final = Struct("Q")
_pack: Final = _SEQ.pack
_unpack_from: Final = _SEQ.unpack_from
_WIDTH: Final = 8
_PROBE_SUBJECTS = 12  # subjects looked at between attempts to jump
_FREED_CHUNKS: Final = 128
_FEW_CHUNKS: Final = 2


def unpacked(seqs: Seqs) -> memoryview | BitMap64:
    """Return an ascending, indexable view of the sequences. It is valid until the table changes."""
    return memoryview(seqs).cast("Q") if isinstance(seqs, bytes) else seqs


def last_upto(seqs: Seqs, bound: int) -> int:
    """The highest sequence that is not above `bound`, or 0."""
    count = _rank(seqs, bound)
    return unpacked(seqs)[count - 1] if count else 0


def last_kept(seqs: Seqs, bound: int, skipped: BitMap64) -> int:
    """Like `last_upto`, for the sequences that are not among `skipped`."""
    last = last_upto(seqs, bound)
    return last_upto(without(seqs, skipped), bound) if last in skipped else last


def without(seqs: Seqs, skipped: BitMap64) -> BitMap64:
    return (BitMap64(array("Q", seqs)) if isinstance(seqs, bytes) else seqs) - skipped


def first_from(seqs: Seqs, bound: int) -> int:
    """The lowest sequence that is not below `bound`, or 0."""
    view, count = unpacked(seqs), _rank(seqs, max(bound - 1, 0))
    return view[count] if count < len(view) else 0


def union(found: Matches) -> BitMap64:
    packed = b"".join([seqs for _, seqs in found if isinstance(seqs, bytes)])
    merged = BitMap64(array("Q", packed))
    for _, seqs in found:
        if not isinstance(seqs, bytes):
            merged |= seqs
    return merged


def _packed_by_subject(
    subjects: Sequence[bytes], seqs: Iterable[int]
) -> Iterable[tuple[bytes, bytes]]:
    """Pair subjects with packed sequences. A subject may repeat, where grouping would not pay."""
    packed = map(_pack, seqs)
    if 2 * len(set(subjects)) > len(subjects):
        return zip(subjects, packed, strict=True)
    gathered: defaultdict[bytes, list[bytes]] = defaultdict(list)
    deque(map(list.append, map(gathered.__getitem__, subjects), packed), maxlen=0)
    return zip(gathered, map(b"".join, gathered.values()), strict=True)


def _last(seqs: Seqs) -> int:
    if not isinstance(seqs, bytes):
        return seqs.max()
    return _unpack_from(seqs, -_WIDTH)[0] if seqs else 0


def _rank(seqs: Seqs, bound: int) -> int:
    if isinstance(seqs, bytes):
        return bisect_right(memoryview(seqs).cast("Q"), bound)
    return seqs.rank(bound)


class SubjectTable:
    """Maps each subject to its ascending sequences, and scans subjects by filter."""

    def __init__(self) -> None:
        self._chunks: list[dict[bytes, Seqs]] = [{}]
        self._bounds: list[bytes] = []  # where each chunk but the first begins
        self._bitmaps: dict[bytes, BitMap64] = {}  # a short cut to the subjects that have one
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def get(self, subject: bytes) -> Seqs:
        return self._chunks[bisect_right(self._bounds, subject)].get(subject, b"")

    def count(self, subject: bytes) -> int:
        seqs = self.get(subject)
        return len(seqs) // _WIDTH if isinstance(seqs, bytes) else len(seqs)

    def last(self, subject: bytes) -> int:
        return _last(self.get(subject))

    def last_except(self, subject: bytes, skipped: BitMap64) -> int:
        """Return the subject's last sequence that is not among `skipped`, or 0."""
        last = self.last(subject)
        return last_kept(self.get(subject), last, skipped) if last in skipped else last

    def last_of_few(self, wanted: SubjectFilter) -> int | None:
        """Return the last sequence that matches, or None if many subjects have the filter's prefix.

        This avoids the sorting that `scan` does.
        """
        prefix = wanted.prefix
        first = bisect_right(self._bounds, prefix)
        stop = bisect_left(self._bounds, prefix[:-1] + b"/") + 1 if prefix else len(self._chunks)
        if stop - first > _FEW_CHUNKS:
            return None
        last = 0
        for chunk in self._chunks[first:stop]:
            for subject in chunk:
                if subject.startswith(prefix) and wanted.matches(subject):
                    last = max(last, _last(chunk[subject]))
        return last

    def add(self, subjects: Sequence[bytes], seqs: Iterable[int]) -> None:
        """Add ascending sequences. Where subjects repeat, no Python runs per message."""
        try:
            bitmaps = list(map(self._bitmaps.__getitem__, subjects))
        except KeyError:
            for subject, packed in _packed_by_subject(subjects, seqs):
                self._append(subject, packed)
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
        """Remove each sequence from its subject. Every pair must be in the table."""
        for subject, seq in zip(subjects, seqs, strict=True):
            bitmap = self._bitmaps.get(subject)
            if bitmap is not None:
                bitmap.discard(seq)
                if not bitmap:
                    self._drop(bisect_right(self._bounds, subject), subject)
                continue
            at = bisect_right(self._bounds, subject)
            packed = self._chunks[at][subject]
            assert isinstance(packed, bytes)
            if len(packed) == _WIDTH:
                self._drop(at, subject)
            else:
                end = _rank(packed, seq) * _WIDTH
                self._chunks[at][subject] = packed[: end - _WIDTH] + packed[end:]

    def subtract(self, gone: BitMap64) -> None:
        """Remove sequences whose subjects are not known, by visiting every subject."""
        for subject, seqs in [pair for chunk in self._chunks for pair in chunk.items()]:
            at = bisect_right(self._bounds, subject)
            if isinstance(seqs, bytes):
                kept = BitMap64(array("Q", seqs)) - gone
                seqs = self._chunks[at][subject] = array("Q", kept).tobytes()
            else:
                seqs -= gone
            if not seqs:
                self._drop(at, subject)

    def count_under(self, prefix: bytes) -> int:
        """Return an upper bound on the subjects under a prefix that is empty or ends with a dot."""
        if not prefix:
            return self._count
        first = bisect_right(self._bounds, prefix)
        last = bisect_left(self._bounds, prefix[:-1] + b"/")
        return min((last - first + 1) * SUBJECT_CHUNK, self._count)

    def scan(self, wanted: SubjectFilter, effort: int) -> Iterator[tuple[Matches, bool]]:
        """Yield the matches in order, about `effort` subjects at a time, and whether more follow.

        The table may change between slices.
        """
        if wanted.literal:
            seqs = self.get(wanted.prefix)
            yield [(wanted.prefix, seqs)] if seqs else [], False
            return
        cursor: bytes | None = wanted.prefix
        found: Matches = []
        spent, matches = 0, wanted.matches
        while cursor is not None:
            if spent >= effort:
                yield found, True
                found, spent = [], 0
            at = bisect_right(self._bounds, cursor)
            chunk = self._chunks[at]
            subjects = sorted(chunk)
            while cursor is not None and (start := bisect_left(subjects, cursor)) < len(subjects):
                glanced = subjects[start : start + _PROBE_SUBJECTS]
                found += [(subject, chunk[subject]) for subject in filter(matches, glanced)]
                cursor = wanted.after(glanced[-1])
            if cursor is not None:
                cursor = max(cursor, self._bounds[at]) if at < len(self._bounds) else None
            spent += len(subjects)
        yield found, False

    def free_some(self) -> bool:
        """Free a little of a table that is no longer used. False once nothing is left."""
        del self._chunks[-_FREED_CHUNKS:]
        return bool(self._chunks)

    def _append(self, subject: bytes, packed: bytes) -> None:
        at = bisect_right(self._bounds, subject)
        chunk = self._chunks[at]
        seqs = chunk.get(subject, b"")
        if not isinstance(seqs, bytes):
            seqs.update(array("Q", packed))
            return
        if len(seqs) + len(packed) > PACKED_SEQS * _WIDTH:
            chunk[subject] = self._bitmaps[subject] = BitMap64(array("Q", seqs + packed))
        else:
            chunk[subject] = seqs + packed
        if not seqs:
            self._count += 1
            if len(chunk) > SUBJECT_CHUNK:
                pairs, half = sorted(chunk.items(), key=itemgetter(0)), len(chunk) // 2
                self._chunks[at : at + 1] = dict(pairs[:half]), dict(pairs[half:])
                self._bounds.insert(at, pairs[half][0])

    def _drop(self, at: int, subject: bytes) -> None:
        chunk = self._chunks[at]
        del chunk[subject]
        self._bitmaps.pop(subject, None)
        self._count -= 1
        if not chunk and self._bounds:
            del self._chunks[at], self._bounds[max(at - 1, 0)]
        elif len(chunk) == SUBJECT_CHUNK // 8:
            self._chunks[at] = dict(chunk.items())  # a dict never shrinks by itself
