"""Puts each lasting correction of the Raft group's clocks into the Raft log.

A correction takes effect through a `ClockChange` entry, so all replicas follow it alike.
"""

import logging
from math import inf

from jetray.replica.machine import ClockStep
from jetray.stream.context import StreamContext
from jetray.stream.jobs import Sliced
from jetray.stream.limits import CLOCK_STEP_NS, TIME_BREAKS
from jetray.stream.state.entries import ClockChange
from jetray.stream.state.ttl import LATEST_NS
from jetray.stream.write.writer import StreamWriter

log = logging.getLogger(__name__)


class ClockWatch:
    """Proposes a `ClockChange` when the clock steps forward, or message times are ahead of it."""

    def __init__(self, stream: StreamContext, writer: StreamWriter) -> None:
        self._replica, self._state = stream.replica, stream.state
        self._writer, self._pending = writer, writer.pending
        self._rewind_s = inf  # when message times go back, if they are still ahead of the clock
        self._rewinds = 0
        self._step: ClockStep | None = None  # the last step back that was acted on
        self._ahead: tuple[int, int] | None = None  # the last sequence and time, when first ahead
        self._uncertainty_ns = 0  # as last seen
        self.due_s()

    def due_s(self) -> float:
        """Return when there is next a change to log."""
        replica, now, state = self._replica, self._replica.now, self._state
        if replica.clock_step and state.clock_changes.unlogged_step(replica):
            return now.mono_s
        more_certain = now.uncertainty_ns < self._uncertainty_ns - CLOCK_STEP_NS
        self._uncertainty_ns = now.uncertainty_ns
        latest_ns = max(
            self._pending.last_time_ns, max(state.ids_from_ns, state.clock_changes.last_ns)
        )
        if latest_ns <= now.wall_ns + now.uncertainty_ns + CLOCK_STEP_NS:
            self._rewind_s = inf
        elif self._rewind_s == inf:
            self._plan_rewind(latest_ns, more_certain)
        return self._rewind_s

    def run(self) -> Sliced[bool]:
        """Log the change that is due. Returns whether the time has gone back."""
        replica, state = self._replica, self._state
        now_ns = replica.now.wall_ns + replica.now.uncertainty_ns
        if step := state.clock_changes.unlogged_step(replica):
            change = self._forward(step, now_ns)
        else:
            change = ClockChange(now_ns, now_ns, LATEST_NS, 0)
            self._rewind_s, self._rewinds = inf, self._rewinds + 1
            log.warning(
                "the times in stream %s are ahead of the clock; new messages get the clock's time",
                state.contents.config.name,
            )
        yield from self._writer.propose_and_reload(change)
        return step is None

    def _plan_rewind(self, latest_ns: int, more_certain: bool) -> None:
        """Set when message times go back: now if the clock has just stepped back, otherwise later.

        The wait is because it may be the clock that is wrong. It doubles each time, since a
        mirror's origin may keep sending later times. Messages are stamped with the latest time that
        it may be, so `more_certain` is a step back too.
        """
        replica, step = self._replica, self._replica.clock_step
        if len(self._state.contents.live_time_breaks()) >= TIME_BREAKS:
            return
        self._ahead = self._pending.last_seq, latest_ns
        self._rewind_s = replica.now.mono_s
        stepped_back = step is not None and step is not self._step and step.to_ns <= step.from_ns
        if not (stepped_back or more_certain):
            self._rewind_s += replica.clock_hold_s * 2**self._rewinds
        self._step = step

    def _forward(self, step: ClockStep, now_ns: int) -> ClockChange:
        ahead, self._ahead = self._ahead, None
        if ahead and step.from_ns < ahead[1] <= step.to_ns + CLOCK_STEP_NS:
            # The clock was behind the stream's own messages, so all stored since bear a wrong time.
            return ClockChange(now_ns, 0, ahead[1] + CLOCK_STEP_NS, ahead[0])
        return ClockChange(now_ns, step.since_ns, step.from_ns + CLOCK_STEP_NS, 0)
