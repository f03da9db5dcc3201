"""The corrections of its Raft group's clocks that a stream remembers. This is replicated state.

A correction is followed only once it has lasted, and the messages stored until then bear the old
time. So that they do not expire early, their age is counted from when it was followed.
"""

from collections.abc import Iterator
from itertools import pairwise

from msgspec import Struct

from jetray.replica.machine import ClockStep, ReplicaContext
from jetray.store.messages.live import LiveMessages
from jetray.stream.limits import CLOCK_CHANGES
from jetray.stream.state.entries import ClockChange
from jetray.wire.batch import StoredBatch


class LoggedChange(Struct, array_like=True):
    """A clock correction, and the messages that it affected when it applied."""

    change: ClockChange
    last_seq: int  # the stream's, when it applied
    last_time_ns: int
    first_renewed: int  # the messages whose age counts from the change; none if 0
    last_renewed: int


class ClockChanges:
    """The latest clock corrections, and the times from which they make ages count."""

    def __init__(self, logged: list[LoggedChange]) -> None:
        self.logged = logged  # oldest first

    @property
    def last_ns(self) -> int:
        """The time just after the last change."""
        return self.logged[-1].change.time_ns if self.logged else 0

    def add(self, logged: LoggedChange) -> None:
        for earlier in self.logged:
            earlier.change.time_ns = min(earlier.change.time_ns, logged.change.time_ns)
        self.logged.append(logged)
        del self.logged[:-CLOCK_CHANGES]

    def id_time_ns(self, seq: int, time_ns: int) -> int:
        """The time from which the duplicate window counts, for a message stored at `time_ns`."""
        for each in reversed(self.logged):
            change = each.change
            if change.after_seq < seq <= each.last_seq and change.covers(time_ns):
                return change.time_ns
        return time_ns

    def age_from_ns(self, batch: StoredBatch) -> list[int]:
        """The time from which each message's age counts."""
        times = batch.times
        for each in self.logged:
            first, last, least_ns = each.first_renewed, each.last_renewed, each.change.time_ns
            if first and first <= max(batch.seqs) and min(batch.seqs) <= last:
                pairs = zip(batch.seqs, times, strict=True)
                times = [max(ns, least_ns) if first <= seq <= last else ns for seq, ns in pairs]
        return times

    def spans(self, messages: LiveMessages) -> Iterator[tuple[int, int, int]]:
        """Yield the ranges that age in order: start and stop sequence, least time to age from."""
        renewals = [each for each in self.logged if each.first_renewed]
        cuts = {0, *messages.time_breaks, messages.last_seq + 1}
        for each in renewals:
            cuts |= {each.first_renewed, each.last_renewed + 1}
        for start, stop in pairwise(sorted(cuts)):
            covering = (e for e in renewals if e.first_renewed <= start <= e.last_renewed)
            yield start, stop, max((each.change.time_ns for each in covering), default=0)

    def unlogged_step(self, replica: ReplicaContext) -> ClockStep | None:
        """Return the forward step of the Raft group's time that is not in the log yet, if any."""
        step = replica.clock_step
        return step if step and self.last_ns <= step.from_ns < step.to_ns else None

    def now_ns(self, replica: ReplicaContext) -> int:
        """Return the time by which ages are judged. It steps forward only once the step is logged.

        A follower does not wait for ever, since its leader may have started after the step.
        """
        now, step = replica.now, self.unlogged_step(replica)
        if step and (replica.is_leader or now.mono_s < step.mono_s + replica.clock_hold_s):
            return now.wall_ns - (step.to_ns - step.from_ns)
        return now.wall_ns
