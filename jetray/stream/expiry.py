"""Which of a stream's messages are past `max_age` or their TTL, and not removed yet.

Every read leaves these out, so it is right however far removal lags. None of this is replicated:
each replica works it out from the replicated state and its group's time.
"""

from itertools import compress, count
from math import inf
from sys import maxsize

from pyroaring import BitMap64

from jetray.protocol.headers import lookup
from jetray.replica.machine import Port
from jetray.store.messages import Batch
from jetray.stream.bitmaps import between
from jetray.stream.entries import ClockChange
from jetray.stream.lifetimes import LATEST_NS, SECOND_NS, ttl_s
from jetray.stream.limits import CLOCK_STEP_NS
from jetray.stream.marks import TTL
from jetray.stream.state import State


class Expiry:
    def __init__(self, port: Port, state: State) -> None:
        self._port = port
        self._state = state
        self._contents = state.contents
        self._expired = BitMap64()
        self._aged_ns = inf  # when `max_age` next ends a message
        self._aged_upto: float = -1  # that holds while the last sequence is not above this
        self._step = port.clock_step
        # On a follower that has yet to hear of a step back: its size, and until when to assume it.
        self._unheard: tuple[int, float] | None = None

    def now_ns(self) -> int:
        port = self._port
        now_ns = self._state.clock_changes.now_ns(port)
        if self._unheard and port.now.mono_s < self._unheard[1] and not port.leading:
            return now_ns - self._unheard[0]
        return now_ns

    def seqs(self) -> BitMap64:
        """The expired messages. The caller may keep the bitmap, and must not change it."""
        if (next_ns := self.next_ns()) != inf and next_ns <= self.now_ns():
            self._look()
        return self._expired

    def next_ns(self) -> float:
        """When `seqs` may next grow. It is quick, for it is asked in every loop turn."""
        if self._port.clock_step is not self._step:
            self._step, self._unheard = self._port.clock_step, None
            self.reset()
        if self._contents.last_seq > self._aged_upto:
            self._look()
        return min(self._state.lifetimes.soonest_ns, self._aged_ns)

    def due_ns(self) -> float:
        """When there may next be something to remove."""
        next_ns = self.next_ns()
        return 0 if self._expired else next_ns

    def deadlines_s(self, batch: Batch) -> list[float]:
        """When each message expires, by the monotonic clock. Empty if none of them does."""
        state, max_age_ns = self._state, self._contents.config.max_age
        by_ttl = self._ttl_deadlines_ns(batch) if state.lifetimes else {}
        if not batch.seqs or not (max_age_ns or by_ttl):
            return []
        zero_ns = self.now_ns() - round(self._port.now.mono_s * 1e9)
        if max_age_ns:
            ends_ns = [ns + max_age_ns for ns in state.clock_changes.age_from_ns(batch)]
            if by_ttl or state.immortal:
                pairs = zip(batch.seqs, ends_ns, strict=True)
                ends_ns = [
                    LATEST_NS if seq in state.immortal else min(ns, by_ttl.get(seq, ns))
                    for seq, ns in pairs
                ]
        else:
            ends_ns = [by_ttl.get(seq, LATEST_NS) for seq in batch.seqs]
        return [(ns - zero_ns) / 1e9 for ns in ends_ns]

    def removed(self, seqs: BitMap64) -> None:
        if self._expired:
            self._expired = self._expired - seqs

    def clock_changed(self, change: ClockChange) -> None:
        """A change has applied, perhaps before a pulse has brought this follower the new time."""
        port, now = self._port, self._port.now
        old_ns = max(self._contents.last_time_ns - CLOCK_STEP_NS, change.time_ns + CLOCK_STEP_NS)
        self._step, self._unheard = port.clock_step, None
        if change.since_ns == change.time_ns and now.wall_ns > old_ns:
            self._unheard = now.wall_ns - change.time_ns, now.mono_s + port.clock_hold_s
        self.reset()

    def reset(self) -> None:
        """Judge every message anew, after a change of the config or of the clock."""
        self._expired, self._aged_ns, self._aged_upto = BitMap64(), inf, -1
        self._state.lifetimes.rewind()

    def _ttl_deadlines_ns(self, batch: Batch) -> dict[int, int]:
        places = dict(zip(batch.seqs, count(), strict=False))

        def stated_ns(seq: int) -> int:
            """A correction of the clocks may have made the real deadline later."""
            at = places[seq]
            return batch.times[at] + ttl_s(lookup(batch.headers[at], TTL) or b"") * SECOND_NS

        return self._state.lifetimes.look_up(compress(batch.seqs, batch.headers), stated_ns)

    def _look(self) -> None:
        contents = self._contents
        if not self._port.time_known or contents.spec.staged:
            return
        now_ns = self.now_ns()
        found = self._state.lifetimes.take_due(now_ns, contents.live, maxsize)
        self._aged_ns, self._aged_upto = inf, inf
        if contents.config.max_age:
            found |= self._too_old(now_ns)
        if found:
            self._expired = self._expired | found

    def _too_old(self, now_ns: int) -> BitMap64:
        """Also notes when the next message will be."""
        contents, immortal = self._contents, self._state.immortal
        messages, max_age_ns = contents.messages, contents.config.max_age
        old, limit_ns, kept_ns = BitMap64(), now_ns - max_age_ns, inf
        mortal = contents.live - immortal if immortal else contents.live
        for start, stop, earliest_ns in self._state.clock_changes.spans(messages):
            if mortal and earliest_ns <= limit_ns:
                young = messages.seq_at_time_within(limit_ns + 1, start, stop)
                old |= between(mortal, max(start, mortal.min()) - 1, young - 1)
                start = young
            seq = next(mortal.iter_equal_or_larger(start), stop)
            kept_ns = max(messages.time_of(seq), earliest_ns) if seq < stop else inf
            self._aged_ns = min(self._aged_ns, kept_ns + max_age_ns)
        if kept_ns > now_ns:  # so the next message to come may be the first to go
            self._aged_upto = contents.last_seq
        return old
