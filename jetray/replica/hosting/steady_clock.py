"""An actor's wall clock, with its short jumps left out.

A jump is followed only once it has lasted for `hold_s`. Until then the time goes on by the
monotonic clock.
"""

import logging
from math import inf

from jetray.replica.limits import CLOCK_CHECK_S, CLOCK_DRIFT_S, CLOCK_TOLERANCE_S
from jetray.replica.machine import Now

log = logging.getLogger(__name__)


def offset_of(now: Now) -> float:
    """Return the wall clock minus the monotonic clock, which changes when the former is set."""
    return now.wall_ns * 1e-9 - now.mono_s


def at_offset(mono_s: float, offset_s: float, uncertainty_s: float = 0.0) -> Now:
    return Now(mono_s, round((mono_s + offset_s) * 1e9), round(uncertainty_s * 1e9))


class SteadyClock:
    """Follows a jump of the wall clock only once it has lasted for `hold_s`.

    Until then the time goes on from where it was, by the monotonic clock. If the clock jumps again
    meanwhile, the smallest of its distances has lasted, and the rest is held anew.
    """

    def __init__(self, now: Now, hold_s: float) -> None:
        self.offset_s = offset_of(now)
        self.deadline_s = inf  # when a jump must be looked at again
        self.last_hold_s = (-inf, -inf)  # when the last jump that lasted was seen, and followed
        self._hold_s = hold_s
        self._jump_s = 0.0  # the least that the clock has been off by, ever since `_jumped_s`
        self._jumped_s = 0.0
        self._logged = False

    def read(self, now: Now) -> Now:
        """Return `now`, or what it would be without a jump that is too recent to follow."""
        offset_s = now.wall_ns * 1e-9 - now.mono_s
        if abs(offset_s - self.offset_s) <= CLOCK_DRIFT_S and not self._jump_s:
            return now
        jump_s = offset_s - self.offset_s
        if abs(jump_s) <= CLOCK_TOLERANCE_S:
            if self._logged:
                log.warning("this host's clock is back where it was before it jumped")
        elif not self._has_lasted(jump_s, now.mono_s):
            self.deadline_s = now.mono_s + CLOCK_CHECK_S
            return at_offset(now.mono_s, self.offset_s)
        else:
            lasted_s = self._jump_s
            log.warning(
                "this host's clock jump of %+.1f s has lasted, so jetray uses the new time",
                lasted_s,
            )
            self.last_hold_s = self._jumped_s, now.mono_s
            if abs(jump_s - lasted_s) > CLOCK_TOLERANCE_S:
                self.offset_s += lasted_s
                self.deadline_s = now.mono_s + CLOCK_CHECK_S
                self._jump_s, self._logged = 0.0, False
                return at_offset(now.mono_s, self.offset_s)
        self.offset_s, self.deadline_s = offset_s, inf
        self._jump_s, self._logged = 0.0, False
        return now

    def _has_lasted(self, jump_s: float, now_s: float) -> bool:
        if jump_s * self._jump_s <= 0:  # it is new, or to the other side
            self._jump_s, self._jumped_s, self._logged = jump_s, now_s, False
            return False
        self._jump_s = min(self._jump_s, jump_s, key=abs)
        # Not at the first sight: the process may have been stalled between reading the two clocks.
        if not self._logged:
            self._logged = True
            log.warning(
                "this host's clock has jumped by %+.1f s; that is ignored unless it lasts %g s",
                jump_s,
                self._hold_s,
            )
        return now_s - self._jumped_s >= self._hold_s
