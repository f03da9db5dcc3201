"""Deadlines of single messages, at 16 bytes each. A deadline counts while its message is live.

They lie in buckets that are each sorted, so a checkpoint writes only the buckets that changed.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable

from msgspec import msgpack
from pyroaring import BitMap64
from xxhash import xxh3_64_hexdigest

from jetray.stream.state.ttl import LATEST_NS, NO_DEADLINE_NS

_MERGED = 3  # buckets, at one tidying


class _Bucket:
    def __init__(self, deadlines: Iterable[int] = (), seqs: Iterable[int] = ()) -> None:
        self.deadlines = array("q", deadlines)
        self.seqs = array("Q", seqs)
        self.members = BitMap64(self.seqs)
        self.digest = ""
        self.popped = 0  # by this replica as leader; not replicated

    def encode(self) -> bytes:
        return msgpack.encode((self.deadlines.tolist(), self.seqs.tolist()))

    def look_up(self, seqs: BitMap64, guess_ns: Callable[[int], int]) -> Iterable[tuple[int, int]]:
        """Pair each of these members with its deadline. Equal TTLs lie side by side."""
        start = self.members.rank(seqs.min()) - 1
        part = slice(start, start + len(seqs))
        if self.seqs[part] == seqs.to_array():
            return zip(self.seqs[part], self.deadlines[part], strict=True)
        last = len(self.seqs) - 1
        offsets = [bisect_left(self.deadlines, guess_ns(seq), hi=last) for seq in seqs]
        if [self.seqs[at] for at in offsets] != list(seqs):
            offsets = [at for at, seq in enumerate(self.seqs) if seq in seqs]
        return [(self.seqs[at], self.deadlines[at]) for at in offsets]


class MessageTimers:
    """A set of per-message deadlines: TTLs, or schedules that fire once."""

    def __init__(self, name: str, bucket_size: int) -> None:
        self.soonest_ns = NO_DEADLINE_NS  # no deadline that is yet to be taken is earlier
        self._name = name
        self._bucket_size = bucket_size
        self._buckets: list[_Bucket] = []

    def __len__(self) -> int:
        return sum(len(bucket.seqs) for bucket in self._buckets)

    def __bool__(self) -> bool:
        return bool(self._buckets)

    def add(self, timers: Iterable[tuple[int, int]], live: BitMap64) -> None:
        """Add pairs of a sequence and its deadline."""
        for seq, deadline_ns in timers:
            if self._buckets and len(self._buckets[-1].seqs) >= self._bucket_size:
                self.compact(live)
            if not self._buckets or len(self._buckets[-1].seqs) >= self._bucket_size:
                self._buckets.append(_Bucket())
            bucket = self._buckets[-1]
            at = bisect_right(bucket.deadlines, deadline_ns)
            bucket.deadlines.insert(at, deadline_ns)
            bucket.seqs.insert(at, seq)
            bucket.members.add(seq)
            bucket.digest, bucket.popped = "", min(bucket.popped, at)
            self.soonest_ns = min(self.soonest_ns, deadline_ns)

    def compact(self, live: BitMap64) -> None:
        """Drop the buckets whose messages are gone, and merge a few that are mostly dead."""
        kept: list[_Bucket] = []
        merged: list[_Bucket] = []
        for bucket in self._buckets:
            alive = bucket.members.intersection_cardinality(live)
            sparse = alive * 4 < max(len(bucket.seqs), self._bucket_size)
            if alive:
                (merged if sparse and len(merged) < _MERGED else kept).append(bucket)
        if len(merged) > 1:
            pairs = (
                pair for each in merged for pair in zip(each.deadlines, each.seqs, strict=True)
            )
            deadlines, seqs = zip(*sorted(pair for pair in pairs if pair[1] in live), strict=True)
            merged = [_Bucket(deadlines, seqs)]
        self._buckets = kept + merged

    def postpone(self, seqs: BitMap64, delay_ns: Callable[[int], int]) -> None:
        """Make the deadline of each of `seqs` later, by what `delay_ns` gives for it."""
        for at, bucket in enumerate(self._buckets):
            if bucket.members.intersect(seqs):
                pairs = sorted(
                    (min(due_ns + delay_ns(seq), LATEST_NS) if seq in seqs else due_ns, seq)
                    for due_ns, seq in zip(bucket.deadlines, bucket.seqs, strict=True)
                )
                self._buckets[at] = _Bucket(*zip(*pairs, strict=True))

    def look_up(self, seqs: Iterable[int], guess_ns: Callable[[int], int]) -> dict[int, int]:
        """Return the deadline of each of `seqs` that has one. A right `guess_ns` saves a search."""
        found: dict[int, int] = {}
        wanted = BitMap64(seqs)
        for bucket in reversed(self._buckets):
            if not wanted:
                break
            if here := bucket.members & wanted:
                wanted -= here
                found.update(bucket.look_up(here, guess_ns))
        return found

    def rewind(self) -> None:
        """Make every deadline that `pop_due` has returned due again."""
        for bucket in self._buckets:
            bucket.popped = 0
        self._find_soonest()

    def pop_due(self, wall_ns: int, live: BitMap64, most: int) -> BitMap64:
        """Pop up to `most` deadlines that have passed, and return those whose messages are live."""
        due = BitMap64()
        if self.soonest_ns <= wall_ns:
            for bucket in self._buckets:
                stop = min(bisect_right(bucket.deadlines, wall_ns), bucket.popped + most)
                if stop > bucket.popped:
                    due.update(bucket.seqs[bucket.popped : stop])
                    most, bucket.popped = most - (stop - bucket.popped), stop
            self._find_soonest()
        return due & live

    def parts(self) -> dict[str, Callable[[], bytes]]:
        """Return the checkpoint parts, each named by a hash of its contents."""
        for bucket in self._buckets:
            if not bucket.digest:
                bucket.digest = xxh3_64_hexdigest(
                    bucket.deadlines.tobytes() + bucket.seqs.tobytes()
                )
        return {f"{self._name}-{each.digest}": each.encode for each in self._buckets}

    def load(self, part: bytes) -> None:
        self._buckets.append(_Bucket(*msgpack.decode(part, type=tuple[list[int], list[int]])))
        self.soonest_ns = min(self.soonest_ns, self._buckets[-1].deadlines[0])

    def _find_soonest(self) -> None:
        waiting = (each for each in self._buckets if each.popped < len(each.seqs))
        self.soonest_ns = min(
            (each.deadlines[each.popped] for each in waiting), default=NO_DEADLINE_NS
        )
