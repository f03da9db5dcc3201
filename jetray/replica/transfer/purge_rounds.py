"""Decides when a replica rewrites the files that hold purged or expired messages.

A round copies all that is live in those files, however little has left them. So rounds come soon
after a rare removal, and seldom on a stream that removes messages all the time.
"""

from math import inf

from jetray.replica.limits import EXPIRY_PAUSE_MAX_S, PURGE_BURST_S, PURGE_PAUSE_MAX_S
from jetray.replica.local_peer import LocalPeer


class PurgeRounds:
    """Schedules rounds of rewriting, with a growing delay and a budget of bytes."""

    def __init__(self, local: LocalPeer) -> None:
        self.due_s = inf
        self._limits = local.limits
        self._raft = local.raft
        self._store = local.store
        self._delay_s = local.limits.purge_s
        self._delay_ends_s = inf  # when the delay of the next round ends
        self._waited_for_follower = False
        self._last_round_s = -inf
        self._rate_limit_ends_s = -inf  # until then, another round would exceed `purge_bytes_per_s`
        self._next_expiry_s = -inf  # the same for `purge_steady_bytes_per_s`
        self._budget_used_s = -inf  # until when all rounds so far have used up the steady rate

    def run(self, now_s: float) -> bool:
        """Begin a round if one is due. Return whether one began."""
        limits, marks = self._limits, self._store.messages.marks
        if not marks.purged:
            self._reset()
            return False
        if self._delay_ends_s == inf:
            again = now_s - self._last_round_s < limits.purge_max_s
            self._delay_s = min(2 * self._delay_s, limits.purge_max_s) if again else limits.purge_s
            self._delay_ends_s = now_s + self._delay_s
        next_purge_s = self._budget_used_s - PURGE_BURST_S
        allowed_s = self._next_expiry_s if marks.only_expired else next_purge_s
        self.due_s = max(self._delay_ends_s, self._rate_limit_ends_s, allowed_s)
        if now_s < self.due_s:
            return False
        if not self._waited_for_follower and self._has_inactive_follower(now_s):
            # A rewrite shortens the log, so a follower that is restarting would need a snapshot.
            self._waited_for_follower = True
            self.due_s = self._delay_ends_s = now_s + limits.purge_max_s
            return False
        self._charge(self._store.erase_purged(), now_s)
        self._reset()
        return True

    def _charge(self, copied_bytes: int, now_s: float) -> None:
        pause_s = copied_bytes / self._limits.purge_steady_bytes_per_s
        self._last_round_s = now_s
        self._rate_limit_ends_s = now_s + copied_bytes / self._limits.purge_bytes_per_s
        self._next_expiry_s = now_s + min(pause_s, EXPIRY_PAUSE_MAX_S)
        self._budget_used_s = max(self._budget_used_s, now_s) + min(pause_s, PURGE_PAUSE_MAX_S)

    def _has_inactive_follower(self, now_s: float) -> bool:
        leader = self._raft.leader
        return leader is not None and not all(leader.is_active(p, now_s) for p in leader.progress)

    def _reset(self) -> None:
        self.due_s = self._delay_ends_s = inf
        self._waited_for_follower = False
