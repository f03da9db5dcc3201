"""The wall time that a replica's state machine is given: one that a majority of its group backs.

A leader compares its voters' clocks, and followers take the result from its pulses. The time moves
forward only when a majority's clocks are ahead of it, and back only when a majority's are behind.
"""

from collections.abc import Callable, Mapping
from math import inf

from jetray.protocol.letters import Address
from jetray.raft.peer import Peer
from jetray.replica.limits import CLOCK_DRIFT_S, CLOCK_STEP_S, CLOCK_TOLERANCE_S
from jetray.replica.machine import ClockStep, Now
from jetray.replica.site import Site
from jetray.replica.steady_clock import at_offset


class GroupTime:
    def __init__(self, site: Site, group: str, raft: Peer, changed: Callable[[], None]) -> None:
        self.known = False
        self.is_own = True  # it agrees with this actor's clock, which is then used as it is
        self.step: ClockStep | None = None
        self._site = site
        self._group = group
        self._raft = raft
        self._changed = changed
        self._offset_s = site.clock.offset_s
        self._doubt_s = 0.0
        self._peers_s: dict[int, float] = {}  # each one's last offset; kept after it has died
        self._wait_until_s = inf

    def now(self) -> Now:
        return at_offset(self._site.now.mono_s, self._offset_s, self._doubt_s)

    def clocks_ahead(self) -> dict[int, bool]:
        """Whether each peer's clock is far ahead of the group's time, if it has been measured."""
        offsets_s = self._peers_s | {self._raft.id: self._site.clock.offset_s}
        latest_s = self._offset_s + self._site.limits.clock_ahead_s
        return {peer: offset_s > latest_s for peer, offset_s in offsets_s.items()}

    def update(self, actors: Mapping[int, Address | None]) -> None:
        """`actors` are those of a leader's peers, or of a follower's leader."""
        raft, pulses, now_s = self._raft, self._site.pulses, self._site.now.mono_s
        located = {peer: actor for peer, actor in actors.items() if actor is not None}
        for peer, actor in located.items():
            if (offset_s := pulses.clock(actor).offset_s) is not None:
                if raft.leader is not None and peer not in self._peers_s:
                    self._changed()  # the removal of a voter may be waiting for it
                self._peers_s[peer] = offset_s
        if raft.leader is not None:
            self._compare_voters()
        else:
            self._wait_until_s = inf
            self._follow(located)
        if raft.leader is None or (self.known and self.is_own):
            pulses.drop_time(self._group, now_s)
        else:
            offset = (self._offset_s, self._doubt_s) if self.known else None
            pulses.set_time(self._group, offset, now_s)
        if not self.known:
            for actor in located.values():
                pulses.ask_time(actor, now_s)

    def _follow(self, leaders: Mapping[int, Address]) -> None:
        pulses = self._site.pulses
        for peer, actor in leaders.items():
            # The others' offsets would grow stale, since followers exchange no pulses.
            self._peers_s = {peer: self._peers_s[peer]} if peer in self._peers_s else {}
            leads = pulses.leads(actor, self._group, self._raft.term)
            if leads and (given := pulses.clock(actor).group_offset(self._group)):
                self._set(*given)
                return
        if self.known:
            self._set(self._offset_s, self._doubt_s)

    def _compare_voters(self) -> None:
        site, members = self._site, self._raft.members
        heard_s = [offset_s for peer, offset_s in self._peers_s.items() if peer in members.voters]
        offsets_s = sorted([site.clock.offset_s, *heard_s])
        if len(offsets_s) < members.quorum:
            if self.known:
                self._set(self._offset_s, self._doubt_s)
            return
        # A majority has reached the first, and a majority has not passed the second.
        reached_s, latest_s = offsets_s[-members.quorum], offsets_s[members.quorum - 1]
        if self.known and not self._doubt_s:
            self._set(max(reached_s, min(self._offset_s, latest_s)), 0.0)
        elif latest_s - reached_s <= CLOCK_TOLERANCE_S:
            self._set(reached_s, 0.0)
        else:
            # A voter that is yet to answer may settle it.
            now_s = site.now.mono_s
            self._wait_until_s = min(self._wait_until_s, now_s + site.limits.raft.silence_s)
            if self.known or len(offsets_s) == len(members.voters) or now_s >= self._wait_until_s:
                self._set(reached_s, latest_s - reached_s)

    def _set(self, offset_s: float, doubt_s: float) -> None:
        own_s = self._site.clock.offset_s
        self.is_own = not doubt_s and abs(offset_s - own_s) <= CLOCK_TOLERANCE_S
        if self.is_own:
            offset_s = own_s
        moved_s = abs(offset_s - self._offset_s)
        if self.known and moved_s > CLOCK_STEP_S:
            self.step = self._step_to(offset_s)
        if not self.known or moved_s + abs(doubt_s - self._doubt_s) > CLOCK_DRIFT_S:
            self._changed()
        self.known, self._offset_s, self._doubt_s = True, offset_s, doubt_s

    def _step_to(self, offset_s: float) -> ClockStep:
        limits, now_s = self._site.limits, self._site.now.mono_s
        since_s = now_s - limits.clock_hold_s - 2 * limits.raft.silence_s
        jumped_s, followed_s = self._site.clock.last_hold_s
        if followed_s >= since_s:
            since_s = min(since_s, jumped_s)
        return ClockStep(
            now_s,
            since_ns=at_offset(since_s, self._offset_s).wall_ns,
            from_ns=self.now().wall_ns,
            to_ns=at_offset(now_s, offset_s).wall_ns,
        )
