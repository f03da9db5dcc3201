"""Heartbeats, merged: one pulse between two actors stands for every group that they share.

A pulse says that the actor is alive, and which groups it leads, in which terms. The list is sent
only until the other side has it, so a thousand idle groups cost what one does. It also tells
the time, so that each group can find the time of its majority.
"""

import logging
from collections.abc import Callable, Iterable
from itertools import count
from math import inf

from msgspec import Struct, msgpack

from jetray.protocol.letters import Address, Channel, Letter, Post
from jetray.replica.limits import CLOCK_STEP_S, CLOCK_TOLERANCE_S, Limits
from jetray.replica.peer_clock import ClockReading, GroupOffset, PeerClock
from jetray.replica.steady_clock import SteadyClock

log = logging.getLogger(__name__)


class Pulse(Struct, array_like=True):
    serial: int
    needed: bool  # the sender wants pulses back
    version: int
    leads: dict[str, int] | None  # group: term
    held: int  # the version of the receiver's list that the sender has
    clock: ClockReading
    answer: bool  # the sender wants a pulse back at once, to compare clocks


_decode = msgpack.Decoder(Pulse).decode


class _Neighbour:
    def __init__(self, version: int, now_s: float) -> None:
        self.groups: dict[str, None] = {}  # ours that have a peer there
        self.alive = True
        self.heard_s = now_s
        self.serial = 0
        self.needs_us = False
        self.our_leads: dict[str, int] = {}
        self.our_version = version
        self.version_they_hold = 0
        self.their_leads: dict[str, int] = {}
        self.their_version = 0
        self.clock = PeerClock()
        self.asked_time = False
        self.skewed = False


class Pulses:
    def __init__(
        self,
        actor: Address,
        post: Post,
        clock: SteadyClock,
        changed: Callable[[str], None],
        limits: Limits,
    ) -> None:
        """`changed` gets each group for which `alive`, `leads` or `clock` may have changed."""
        self.deadline_s = inf
        self._actor = actor
        self._post = post
        self._clock = clock
        self._times: dict[str, GroupOffset | None] = {}
        self._changed = changed
        self._limits = limits
        self._neighbours: dict[Address, _Neighbour] = {}
        self._ties: dict[str, list[Address]] = {}
        self._serials = count(1)

    def tie(self, group: str, actors: Iterable[Address], term: int | None, now_s: float) -> None:
        """Set the actors that a group depends on, and the term in which it leads them, if any."""
        wanted = list(dict.fromkeys(actors))
        for actor in self._ties.pop(group, ()):
            if actor not in wanted:
                del self._neighbours[actor].groups[group]
                self._set_lead(self._neighbours[actor], group, None, now_s)
        for actor in wanted:
            neighbour = self._meet(actor, now_s)
            neighbour.groups[group] = None
            self._set_lead(neighbour, group, term, now_s)
        if wanted:
            self._ties[group] = wanted

    def alive(self, actor: Address) -> bool:
        return self._neighbours[actor].alive

    def heard_s(self, actor: Address) -> float:
        return self._neighbours[actor].heard_s

    def leads(self, actor: Address, group: str, term: int) -> bool:
        neighbour = self._neighbours[actor]
        return neighbour.alive and neighbour.their_leads.get(group) == term

    def clock(self, actor: Address) -> PeerClock:
        return self._neighbours[actor].clock

    def ask_time(self, actor: Address, now_s: float) -> None:
        """Exchange pulses at once with an actor whose clock has not been measured yet."""
        neighbour = self._neighbours[actor]
        if neighbour.clock.offset_s is None and not neighbour.asked_time:
            neighbour.asked_time = True
            self._send(actor, neighbour, now_s, answer=True)

    def set_time(self, group: str, offset: GroupOffset | None, now_s: float) -> None:
        """Tell followers that a group is led by another time than this actor's, or by none yet."""
        if self._times.get(group, ()) != offset:
            self._times[group] = offset
            self._hurry(now_s)

    def drop_time(self, group: str, now_s: float) -> None:
        if group in self._times:
            del self._times[group]
            self._hurry(now_s)

    def receive(self, letter: Letter, now_s: float) -> None:
        pulse = _decode(letter.data)
        neighbour = self._meet(letter.sender, now_s)
        if pulse.serial < neighbour.serial:
            return
        neighbour.serial = pulse.serial
        neighbour.heard_s = now_s
        neighbour.needs_us = pulse.needed
        neighbour.version_they_hold = pulse.held
        if pulse.leads is not None:
            before, neighbour.their_leads = neighbour.their_leads, pulse.leads
            neighbour.their_version = pulse.version
            for group in neighbour.groups:
                if before.get(group) != pulse.leads.get(group):
                    self._changed(group)
        self._set_alive(neighbour, True)
        if neighbour.clock.take(pulse.clock, now_s, self._clock.offset_s):
            for group in neighbour.groups:
                self._changed(group)
        self._log_skew(letter.sender, neighbour)
        if pulse.answer:
            self._send(letter.sender, neighbour, now_s)

    def link_changed(self, actor: Address, up: bool, now_s: float) -> None:
        neighbour = self._neighbours.get(actor)
        if neighbour is None:
            return
        if up:
            self._hurry(now_s)
        else:
            self._set_alive(neighbour, False)

    def tick(self, now_s: float) -> None:
        """Call at `deadline_s`."""
        # While this actor was stalled it could not have heard anyone.
        stalled_s = now_s - self.deadline_s
        for actor, neighbour in list(self._neighbours.items()):
            neighbour.heard_s = min(now_s, neighbour.heard_s + stalled_s)
            if now_s - neighbour.heard_s >= self._limits.raft.silence_s:
                neighbour.needs_us = False
                self._set_alive(neighbour, False)
            if neighbour.groups or neighbour.needs_us:
                self._send(actor, neighbour, now_s)
            else:
                del self._neighbours[actor]
        for group, offset in self._times.items():
            if offset is None:  # its leader waits for its voters' clocks, but not for ever
                self._changed(group)
        self.deadline_s = now_s + self._limits.pulse_s if self._neighbours else inf

    def _meet(self, actor: Address, now_s: float) -> _Neighbour:
        neighbour = self._neighbours.get(actor)
        if neighbour is None:
            neighbour = self._neighbours[actor] = _Neighbour(next(self._serials), now_s)
            self._hurry(now_s)
        return neighbour

    def _hurry(self, now_s: float) -> None:
        self.deadline_s = min(self.deadline_s, now_s + self._limits.pulse_soon_s)

    def _set_lead(self, neighbour: _Neighbour, group: str, term: int | None, now_s: float) -> None:
        if neighbour.our_leads.get(group) == term:
            return
        neighbour.our_version = next(self._serials)
        if term is None:
            del neighbour.our_leads[group]
            self._hurry(now_s)
        else:
            neighbour.our_leads[group] = term

    def _set_alive(self, neighbour: _Neighbour, alive: bool) -> None:
        if neighbour.alive != alive:
            neighbour.alive = alive
            for group in neighbour.groups:
                self._changed(group)

    def _log_skew(self, actor: Address, neighbour: _Neighbour) -> None:
        """Log once for a node when its clock parts from this one's, and when they agree again."""
        if (offset_s := neighbour.clock.offset_s) is None:
            return
        skew_s = offset_s - self._clock.offset_s
        skewed = abs(skew_s) > (CLOCK_TOLERANCE_S if neighbour.skewed else CLOCK_STEP_S)
        if skewed == neighbour.skewed:
            return
        neighbour.skewed = skewed
        others = (each for at, each in self._neighbours.items() if at.node == actor.node)
        if any(each.skewed and each.alive and each is not neighbour for each in others):
            return
        name = self._post.name_of(actor.node)
        if skewed:
            side = "ahead of" if skew_s > 0 else "behind"
            log.warning("the clock of %s is %.1f s %s this host's", name, abs(skew_s), side)
        else:
            log.warning("the clock of %s agrees with this host's again", name)

    def _send(
        self, actor: Address, neighbour: _Neighbour, now_s: float, answer: bool = False
    ) -> None:
        version = neighbour.our_version
        times = {group: time for group, time in self._times.items() if group in neighbour.our_leads}
        pulse = Pulse(
            next(self._serials),
            bool(neighbour.groups),
            version,
            None if neighbour.version_they_hold == version else neighbour.our_leads,
            neighbour.their_version,
            ClockReading(now_s, self._clock.offset_s, neighbour.clock.echo_s, times),
            answer,
        )
        letter = Letter(actor, self._actor, Channel.PULSE, msgpack.encode(pulse))
        self._post.send(letter, urgent=True)
