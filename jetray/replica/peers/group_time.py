"""The wall time that a state machine is given: one that a majority of its Raft group backs.

A leader compares its voters' clocks, and followers take the result from its heartbeats. The time
moves forward only when a majority's clocks are ahead of it, and back only when a majority's are
behind.
"""

from collections.abc import Callable, Mapping
from math import inf

from jetray.replica.hosting.steady_clock import at_offset
from jetray.replica.limits import CLOCK_DRIFT_S, CLOCK_STEP_S, CLOCK_TOLERANCE_S
from jetray.replica.local_peer import LocalPeer
from jetray.replica.machine import ClockStep, Now
from jetray.wire.envelope import Address


class GroupTime:
    """Keeps a Raft group's time as an offset from this actor's monotonic clock."""

    def __init__(self, local: LocalPeer, on_changed: Callable[[], None]) -> None:
        self.known = False
        self.matches_local_clock = True  # this actor's clock is then used as it is
        self.step: ClockStep | None = None
        self._local = local
        self._raft = local.raft
        self._clock = local.host_context.clock
        self._heartbeats = local.host_context.heartbeats
        self._on_changed = on_changed
        self._offset_s = self._clock.offset_s
        self._uncertainty_s = 0.0
        self._peer_offsets_s: dict[int, float] = {}  # each peer's last, kept after it has died
        self._wait_until_s = inf

    def now(self) -> Now:
        return at_offset(self._local.now_s, self._offset_s, self._uncertainty_s)

    def clocks_ahead(self) -> dict[int, bool]:
        """Return, for each measured peer, whether its clock is far ahead of the group's time."""
        offsets_s = self._peer_offsets_s | {self._raft.id: self._clock.offset_s}
        latest_s = self._offset_s + self._local.limits.clock_ahead_s
        return {peer: offset_s > latest_s for peer, offset_s in offsets_s.items()}

    def update(self, actors: Mapping[int, Address | None]) -> None:
        """Recompute the time. `actors` are those of a leader's peers, or of a follower's leader."""
        raft, heartbeats, now_s = self._raft, self._heartbeats, self._local.now_s
        located = {peer: actor for peer, actor in actors.items() if actor is not None}
        for peer, actor in located.items():
            if (offset_s := heartbeats.clock(actor).offset_s) is not None:
                if raft.leader is not None and peer not in self._peer_offsets_s:
                    self._on_changed()  # the removal of a voter may be waiting for it
                self._peer_offsets_s[peer] = offset_s
        if raft.leader is not None:
            self._compare_voters()
        else:
            self._wait_until_s = inf
            self._copy_from_leader(located)
        if raft.leader is None or (self.known and self.matches_local_clock):
            heartbeats.clear_group_offset(self._local.raft_group, now_s)
        else:
            offset = (self._offset_s, self._uncertainty_s) if self.known else None
            heartbeats.set_group_offset(self._local.raft_group, offset, now_s)
        if not self.known:
            for actor in located.values():
                heartbeats.request_clock(actor, now_s)

    def _copy_from_leader(self, leaders: Mapping[int, Address]) -> None:
        heartbeats, group = self._heartbeats, self._local.raft_group
        for peer, actor in leaders.items():
            # The others' offsets would grow stale, since followers exchange no heartbeats.
            offsets_s = self._peer_offsets_s
            self._peer_offsets_s = {peer: offsets_s[peer]} if peer in offsets_s else {}
            leads = heartbeats.leads(actor, group, self._raft.term)
            if leads and (given := heartbeats.clock(actor).group_offset(group)):
                self._set(*given)
                return
        if self.known:
            self._set(self._offset_s, self._uncertainty_s)

    def _compare_voters(self) -> None:
        members, measured_s = self._raft.members, self._peer_offsets_s
        others_s = [measured_s[peer] for peer in members.voters if peer in measured_s]
        offsets_s = sorted([self._clock.offset_s, *others_s])
        if len(offsets_s) < members.quorum:
            if self.known:
                self._set(self._offset_s, self._uncertainty_s)
            return
        # A majority has reached the first, and a majority has not passed the second.
        reached_s, latest_s = offsets_s[-members.quorum], offsets_s[members.quorum - 1]
        if self.known and not self._uncertainty_s:
            self._set(max(reached_s, min(self._offset_s, latest_s)), 0.0)
        elif latest_s - reached_s <= CLOCK_TOLERANCE_S:
            self._set(reached_s, 0.0)
        else:
            # A voter that is yet to answer may break the tie.
            now_s, timeout_s = self._local.now_s, self._local.limits.raft.election_timeout_s
            self._wait_until_s = min(self._wait_until_s, now_s + timeout_s)
            if self.known or len(offsets_s) == len(members.voters) or now_s >= self._wait_until_s:
                self._set(reached_s, latest_s - reached_s)

    def _set(self, offset_s: float, uncertainty_s: float) -> None:
        own_s = self._clock.offset_s
        self.matches_local_clock = not uncertainty_s and abs(offset_s - own_s) <= CLOCK_TOLERANCE_S
        if self.matches_local_clock:
            offset_s = own_s
        moved_s = abs(offset_s - self._offset_s)
        if self.known and moved_s > CLOCK_STEP_S:
            self.step = self._step_to(offset_s)
        if not self.known or moved_s + abs(uncertainty_s - self._uncertainty_s) > CLOCK_DRIFT_S:
            self._on_changed()
        self.known, self._offset_s, self._uncertainty_s = True, offset_s, uncertainty_s

    def _step_to(self, offset_s: float) -> ClockStep:
        limits, now_s = self._local.limits, self._local.now_s
        since_s = now_s - limits.clock_hold_s - 2 * limits.raft.election_timeout_s
        jumped_s, followed_s = self._clock.last_hold_s
        if followed_s >= since_s:
            since_s = min(since_s, jumped_s)
        return ClockStep(
            now_s,
            since_ns=at_offset(since_s, self._offset_s).wall_ns,
            from_ns=self.now().wall_ns,
            to_ns=at_offset(now_s, offset_s).wall_ns,
        )
