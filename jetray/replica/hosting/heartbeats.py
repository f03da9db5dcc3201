"""Merged heartbeats: one between two actors stands for every Raft group that they share.

A heartbeat says that the actor is alive, and which groups it leads, in which terms. The list is
sent only until the other side has it, so a thousand idle groups cost what one does. A heartbeat
also carries the time, so that each group can find the time of its majority. And it says whether
the actor's node is full, so that leaders send it no more messages.
"""

import logging
from collections.abc import Callable, Iterable
from itertools import count
from math import inf

from msgspec import Struct, field, msgpack

from jetray.replica.hosting.peer_clock import ClockReading, GroupOffset, PeerClock
from jetray.replica.hosting.steady_clock import SteadyClock
from jetray.replica.limits import CLOCK_STEP_S, CLOCK_TOLERANCE_S, Limits
from jetray.replica.resources import Full
from jetray.wire.envelope import Address, Channel, Envelope, Transport

log = logging.getLogger(__name__)


class ActorHeartbeat(Struct, array_like=True):
    """One actor's heartbeat to another, on `Channel.HEARTBEAT`."""

    serial: int  # rises with each heartbeat, so that a late one is ignored
    wants_heartbeats: bool = field(name="needed")  # the sender has a group that depends on them
    version: int  # of `leaderships`
    # The term of each group that the sender leads. None if the receiver has this version.
    leaderships: dict[str, int] | None = field(name="leads")
    acked_version: int = field(name="held")  # of the receiver's list, as the sender has it
    clock: ClockReading
    wants_response: bool = field(name="answer")  # a heartbeat back at once, to compare clocks
    full: Full = Full()  # the sender's node


_decode = msgpack.Decoder(ActorHeartbeat).decode


class _RemoteActor:
    """What this actor has sent to, and received from, one other actor."""

    def __init__(self, version: int, now_s: float) -> None:
        self.groups: dict[str, None] = {}  # the local Raft groups that have a peer there
        self.alive = True
        self.last_heartbeat_s = now_s
        self.serial = 0
        self.wants_heartbeats = False
        self.our_leaderships: dict[str, int] = {}
        self.our_version = version
        self.acked_version = 0
        self.their_leaderships: dict[str, int] = {}
        self.their_version = 0
        self.clock = PeerClock()
        self.clock_requested = False
        self.skewed = False
        self.full = Full()


class Heartbeats:
    """Exchanges heartbeats with every actor that holds a peer of this actor's replicas."""

    def __init__(
        self,
        actor: Address,
        transport: Transport,
        clock: SteadyClock,
        on_changed: Callable[[str], None],
        limits: Limits,
    ) -> None:
        """`on_changed` gets each group for which what this class reports may differ."""
        self.deadline_s = inf
        self.full = Full()  # this actor's node
        self._actor = actor
        self._transport = transport
        self._clock = clock
        self._group_offsets: dict[str, GroupOffset | None] = {}
        self._on_changed = on_changed
        self._limits = limits
        self._remotes: dict[Address, _RemoteActor] = {}
        self._actors_by_group: dict[str, list[Address]] = {}
        self._serials = count(1)

    def track(self, group: str, actors: Iterable[Address], term: int | None, now_s: float) -> None:
        """Set the actors that a Raft group depends on, and the term in which it leads, if any."""
        wanted = list(dict.fromkeys(actors))
        for actor in self._actors_by_group.pop(group, ()):
            if actor not in wanted:
                del self._remotes[actor].groups[group]
                self._set_leadership(self._remotes[actor], group, None, now_s)
        for actor in wanted:
            remote = self._remote(actor, now_s)
            remote.groups[group] = None
            self._set_leadership(remote, group, term, now_s)
        if wanted:
            self._actors_by_group[group] = wanted

    def is_alive(self, actor: Address) -> bool:
        return self._remotes[actor].alive

    def last_heartbeat_s(self, actor: Address) -> float:
        return self._remotes[actor].last_heartbeat_s

    def leads(self, actor: Address, group: str, term: int) -> bool:
        """Whether an actor is alive, and says that it leads a Raft group in this term."""
        remote = self._remotes[actor]
        return remote.alive and remote.their_leaderships.get(group) == term

    def is_full(self, actor: Address, in_memory: bool) -> bool:
        """Whether an actor is alive, and says that its node has no room for this kind of stream."""
        remote = self._remotes[actor]
        return remote.alive and remote.full.of(in_memory)

    def set_full(self, full: Full, now_s: float) -> None:
        self.full = full
        self._send_soon(now_s)

    def clock(self, actor: Address) -> PeerClock:
        return self._remotes[actor].clock

    def request_clock(self, actor: Address, now_s: float) -> None:
        """Exchange heartbeats at once with an actor whose clock has not been measured yet."""
        remote = self._remotes[actor]
        if remote.clock.offset_s is None and not remote.clock_requested:
            remote.clock_requested = True
            self._send(actor, remote, now_s, wants_response=True)

    def set_group_offset(self, group: str, offset: GroupOffset | None, now_s: float) -> None:
        """Tell followers that a group's time differs from this actor's, or is not known yet."""
        if self._group_offsets.get(group, ()) != offset:
            self._group_offsets[group] = offset
            self._send_soon(now_s)

    def clear_group_offset(self, group: str, now_s: float) -> None:
        if group in self._group_offsets:
            del self._group_offsets[group]
            self._send_soon(now_s)

    def on_heartbeat(self, envelope: Envelope, now_s: float) -> None:
        heartbeat = _decode(envelope.data)
        remote = self._remote(envelope.sender, now_s)
        if heartbeat.serial < remote.serial:
            return
        remote.serial = heartbeat.serial
        remote.last_heartbeat_s = now_s
        remote.wants_heartbeats = heartbeat.wants_heartbeats
        remote.acked_version = heartbeat.acked_version
        if heartbeat.leaderships is not None:
            before, remote.their_leaderships = remote.their_leaderships, heartbeat.leaderships
            remote.their_version = heartbeat.version
            for group in remote.groups:
                if before.get(group) != heartbeat.leaderships.get(group):
                    self._on_changed(group)
        self._set_alive(remote, True)
        was_full, remote.full = remote.full, heartbeat.full
        clock_changed = remote.clock.on_reading(heartbeat.clock, now_s, self._clock.offset_s)
        if clock_changed or remote.full != was_full:
            for group in remote.groups:
                self._on_changed(group)
        self._log_skew(envelope.sender, remote)
        if heartbeat.wants_response:
            self._send(envelope.sender, remote, now_s)

    def on_link_changed(self, actor: Address, up: bool, now_s: float) -> None:
        remote = self._remotes.get(actor)
        if remote is None:
            return
        if up:
            self._send_soon(now_s)
        else:
            self._set_alive(remote, False)

    def tick(self, now_s: float) -> None:
        """Mark the silent actors as dead, and send the heartbeats. Call at `deadline_s`."""
        # While this actor was stalled it could not have received any heartbeat.
        stalled_s = now_s - self.deadline_s
        for actor, remote in list(self._remotes.items()):
            remote.last_heartbeat_s = min(now_s, remote.last_heartbeat_s + stalled_s)
            if now_s - remote.last_heartbeat_s >= self._limits.raft.election_timeout_s:
                remote.wants_heartbeats = False
                self._set_alive(remote, False)
            if remote.groups or remote.wants_heartbeats:
                self._send(actor, remote, now_s)
            else:
                del self._remotes[actor]
        for group, offset in self._group_offsets.items():
            if offset is None:  # its leader waits for its voters' clocks, but not for ever
                self._on_changed(group)
        self.deadline_s = now_s + self._limits.heartbeat_interval_s if self._remotes else inf

    def _remote(self, actor: Address, now_s: float) -> _RemoteActor:
        remote = self._remotes.get(actor)
        if remote is None:
            remote = self._remotes[actor] = _RemoteActor(next(self._serials), now_s)
            self._send_soon(now_s)
        return remote

    def _send_soon(self, now_s: float) -> None:
        self.deadline_s = min(self.deadline_s, now_s + self._limits.heartbeat_fast_interval_s)

    def _set_leadership(
        self, remote: _RemoteActor, group: str, term: int | None, now_s: float
    ) -> None:
        if remote.our_leaderships.get(group) == term:
            return
        remote.our_version = next(self._serials)
        if term is None:
            del remote.our_leaderships[group]
            self._send_soon(now_s)
        else:
            remote.our_leaderships[group] = term

    def _set_alive(self, remote: _RemoteActor, alive: bool) -> None:
        if remote.alive != alive:
            remote.alive = alive
            for group in remote.groups:
                self._on_changed(group)

    def _log_skew(self, actor: Address, remote: _RemoteActor) -> None:
        """Log once for a node when its clock differs from this one's, and when they agree again."""
        if (offset_s := remote.clock.offset_s) is None:
            return
        skew_s = offset_s - self._clock.offset_s
        skewed = abs(skew_s) > (CLOCK_TOLERANCE_S if remote.skewed else CLOCK_STEP_S)
        if skewed == remote.skewed:
            return
        remote.skewed = skewed
        others = (each for at, each in self._remotes.items() if at.node == actor.node)
        if any(each.skewed and each.alive and each is not remote for each in others):
            return
        name = self._transport.node_name(actor.node)
        if skewed:
            side = "ahead of" if skew_s > 0 else "behind"
            log.warning("the clock of %s is %.1f s %s this host's", name, abs(skew_s), side)
        else:
            log.warning("the clock of %s agrees with this host's again", name)

    def _send(
        self, actor: Address, remote: _RemoteActor, now_s: float, wants_response: bool = False
    ) -> None:
        version, leads = remote.our_version, remote.our_leaderships
        offsets = {group: each for group, each in self._group_offsets.items() if group in leads}
        heartbeat = ActorHeartbeat(
            next(self._serials),
            bool(remote.groups),
            version,
            None if remote.acked_version == version else leads,
            remote.their_version,
            ClockReading(now_s, self._clock.offset_s, remote.clock.echo_s, offsets),
            wants_response,
            self.full,
        )
        envelope = Envelope(actor, self._actor, Channel.HEARTBEAT, msgpack.encode(heartbeat))
        self._transport.send(envelope, urgent=True)
