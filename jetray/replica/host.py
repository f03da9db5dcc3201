"""All the replicas in one actor, and the one loop that serves them.

The shell, or the simulator, calls `advance` before each event, and `flush` at the end of each loop
turn and whenever `deadline_s` comes. An exception from any method is a bug: end the process.
"""

import heapq
from collections import deque
from collections.abc import Callable, Mapping
from itertools import islice
from math import inf
from operator import attrgetter
from random import Random

from jetray.protocol.histogram import Histogram
from jetray.protocol.letters import Address, Channel, Letter, Post
from jetray.replica.assignment import Assignment, GroupKind
from jetray.replica.claims import Claims
from jetray.replica.driver import Driver
from jetray.replica.limits import TURN_PASSES, TURN_REPLICAS, Limits
from jetray.replica.machine import MachineFactory, Now
from jetray.replica.pulses import Pulses
from jetray.replica.replica import Replica, ReplicaStatus
from jetray.replica.site import Site
from jetray.replica.steady_clock import SteadyClock
from jetray.replica.watches import Watches
from jetray.store.disk import Disk
from jetray.store.memory_disk import MemoryDisk

__all__ = ["Host", "ReplicaStatus"]

_DEFAULT_LIMITS = Limits()
_GROUP_ID = attrgetter("group")


class Host:
    def __init__(
        self,
        actor: Address,
        post: Post,
        machines: Mapping[GroupKind, MachineFactory],
        random: Random,
        now: Now,
        limits: Limits = _DEFAULT_LIMITS,
        title_of: Callable[[Assignment], str] = _GROUP_ID,
    ) -> None:
        """`actor` must be new for each process, as its neighbours remember its last pulse."""
        self.replicas: dict[str, Replica] = {}
        self._clock = clock = SteadyClock(now, limits.clock_hold_s)
        self._offset_s = clock.offset_s
        self._site = Site(
            actor.node,
            post,
            machines,
            random,
            limits,
            clock,
            now,
            Pulses(actor, post, clock, self._retie, limits),
            Claims(actor, post, limits.pulse_s),
            Watches(post, self._watched_changed),
            self._spawn,
            self.close,
            title_of,
        )
        self._timers: list[tuple[float, str]] = []
        self._timer_s: dict[str, float] = {}  # the one entry of `_timers` that counts, by group
        self._scrub_s = inf
        self._unscrubbed: deque[str] = deque()

    @property
    def deadline_s(self) -> float:
        site = self._site
        if site.due or site.deferred:
            return site.now.mono_s
        timer_s = self._timers[0][0] if self._timers else inf
        soonest_s = min(timer_s, site.pulses.deadline_s, site.claims.deadline_s, self._scrub_s)
        return max(min(soonest_s, self._clock.deadline_s), site.now.mono_s)

    @property
    def timings(self) -> dict[str, Histogram]:
        return {"sync": self._site.syncs, "commit": self._site.commits}

    def advance(self, now: Now) -> None:
        self._site.now = self._clock.read(now)
        if self._clock.offset_s != self._offset_s:
            self._offset_s = self._clock.offset_s
            for replica in self.replicas.values():
                replica.call(_update_time)

    def open(
        self, assignment: Assignment, peer: int, disk: Disk, fresh: bool, ready: Callable[[], None]
    ) -> None:
        """Start a replica. `fresh` says that this node has never run `peer`.

        `ready` is called once its ballot is on disk. From then on it is not fresh.
        """
        site = self._site
        assert assignment.group not in self.replicas
        self.replicas[assignment.group] = Replica(site, assignment, peer, disk, fresh, ready)
        self._scrub_s = min(self._scrub_s, site.now.mono_s + site.limits.scrub_s)

    def assign(self, assignment: Assignment) -> None:
        self.replicas[assignment.group].assign(assignment)

    def close(self, group: str, removed: bool = True) -> None:
        """Stop a replica: for good, or only until the next start if not `removed`."""
        replica = self.replicas.pop(group, None)
        if replica is not None:
            replica.close(removed)
            self._timer_s.pop(group, None)

    def deliver(self, letter: Letter) -> None:
        if letter.channel == Channel.PULSE:
            self._site.pulses.receive(letter, self._site.now.mono_s)
        elif replica := self.replicas.get(letter.to.box):
            replica.deliver(letter)

    def link_changed(self, actor: Address, up: bool) -> None:
        """Down means that letters to or from the actor may have been lost."""
        site = self._site
        site.pulses.link_changed(actor, up, site.now.mono_s)
        site.claims.link_changed(actor, up, site.now.mono_s)
        site.watches.link_changed(actor, up)

    def directory_changed(self) -> None:
        site = self._site
        unlocated, site.unlocated = site.unlocated, {}
        for group in unlocated:
            self._retie(group)
        site.claims.directory_changed()
        site.watches.directory_changed()

    def hand_over(self) -> None:
        """Start handing over every leadership that another voter can take."""
        for replica in self.replicas.values():
            replica.call(_step_down)

    def status(self) -> list[ReplicaStatus]:
        return [replica.status() for replica in self.replicas.values()]

    def flush(self) -> None:
        site, timers, now_s = self._site, self._timers, self._site.now.mono_s
        if now_s >= site.pulses.deadline_s:
            site.pulses.tick(now_s)
        while timers and timers[0][0] <= now_s:
            at_s, group = heapq.heappop(timers)
            if self._timer_s.get(group) == at_s:
                del self._timer_s[group]
                site.due[group] = None
        if now_s >= self._scrub_s:
            self._scrub(now_s)
        budget = TURN_REPLICAS
        for _ in range(TURN_PASSES):
            if not site.deferred and not site.due:
                break
            for _ in range(len(site.deferred)):
                site.deferred.popleft()()
            for group in list(islice(site.due, budget)):
                budget -= 1
                del site.due[group]
                self._flush_replica(group)
        if now_s >= site.claims.deadline_s:
            site.claims.flush(now_s)

    def _flush_replica(self, group: str) -> None:
        replica = self.replicas.get(group)
        if replica is None:
            return
        replica.flush()
        deadline_s = replica.deadline_s
        if deadline_s < self._timer_s.get(group, inf):
            self._timer_s[group] = deadline_s
            heapq.heappush(self._timers, (deadline_s, group))

    def _scrub(self, now_s: float) -> None:
        if not self._unscrubbed:
            self._unscrubbed.extend(self.replicas)
        self._scrub_s = now_s + self._site.limits.scrub_s if self.replicas else inf
        if self._unscrubbed and (replica := self.replicas.get(self._unscrubbed.popleft())):
            replica.scrub()

    def _call(self, group: str, event: Callable[[Driver], None]) -> None:
        replica = self.replicas.get(group)
        if replica is not None:
            replica.call(event)

    def _retie(self, group: str) -> None:
        self._call(group, _mark_stale)

    def _watched_changed(self, group: str, address: Address, up: bool) -> None:
        self._call(group, lambda driver: driver.link_changed(address, up))

    def _spawn(self, assignment: Assignment) -> None:
        if assignment.group in self.replicas:
            self.assign(assignment)
        else:
            (peer,) = assignment.founders.values()
            self.open(assignment, peer, MemoryDisk(self._site.deferred.append), True, lambda: None)


def _mark_stale(driver: Driver) -> None:
    driver.ties.stale = True


def _update_time(driver: Driver) -> None:
    driver.ties.update_time()


def _step_down(driver: Driver) -> None:
    driver.port.step_down()
