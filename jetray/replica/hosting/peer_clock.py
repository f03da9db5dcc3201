"""Another actor's clock, measured from the heartbeats that go to it and come from it.

An *offset* is a wall time minus a monotonic time, in seconds. Heartbeats give offsets from the
sender's monotonic clock, and this module turns them into offsets from the receiver's. A network
delay is never taken for clock skew.
"""

from msgspec import Struct

from jetray.replica.limits import CLOCK_DRIFT_S, CLOCK_ROUND_TRIP_S

GroupOffset = tuple[float, float]  # a group's offset, and how much later its time may be


class ClockReading(Struct, array_like=True):
    """The part of a heartbeat that gives the sender's time."""

    mono_s: float
    offset_s: float  # of the sender's steady clock
    echo_s: float | None  # the sender's `PeerClock.echo_s` for the receiver
    # The groups that the sender leads by another time than its own; None while that is unknown.
    groups: dict[str, GroupOffset | None]


class PeerClock:
    """Estimates one other actor's clock, as NTP does, from readings in both directions."""

    def __init__(self) -> None:
        # The monotonic time in its last heartbeat, minus ours when that arrived.
        self.echo_s: float | None = None
        self._mono_skew_s: float | None = None  # its monotonic clock minus ours
        self._offset_s = 0.0
        self._groups: dict[str, GroupOffset | None] = {}
        self._round_trip_s = CLOCK_ROUND_TRIP_S
        self._reported_s: float | None = None

    @property
    def offset_s(self) -> float | None:
        """The other actor's offset, or None until a heartbeat has gone each way."""
        return None if self._mono_skew_s is None else self._mono_skew_s + self._offset_s

    def group_offset(self, group: str) -> GroupOffset | None:
        """Return the offset of a Raft group that the other actor leads, if it is known."""
        given = self._groups.get(group, (self._offset_s, 0.0))
        if given is None or self._mono_skew_s is None:
            return None
        return self._mono_skew_s + given[0], given[1]

    def on_reading(self, reading: ClockReading, now_s: float, own_offset_s: float) -> bool:
        """Record the reading from a heartbeat. Return whether any offset has changed."""
        changed = reading.groups != self._groups
        self._offset_s, self._groups = reading.offset_s, reading.groups
        self.echo_s = reading.mono_s - now_s
        if reading.echo_s is not None:
            self._measure(self.echo_s, -reading.echo_s, own_offset_s - reading.offset_s)
        offset_s, before_s = self.offset_s, self._reported_s
        if offset_s is not None and (before_s is None or abs(offset_s - before_s) > CLOCK_DRIFT_S):
            self._reported_s, changed = offset_s, True
        return changed

    def _measure(self, least_s: float, most_s: float, if_agreed_s: float) -> None:
        """Move the estimate only as far as the bounds demand, so a delay never looks like skew.

        The bounds lie a round trip apart. A slow one is skipped, unless they are all that slow.
        """
        if most_s - least_s > self._round_trip_s:
            self._round_trip_s *= 2
            return
        self._round_trip_s = CLOCK_ROUND_TRIP_S
        skew_s = if_agreed_s if self._mono_skew_s is None else self._mono_skew_s
        self._mono_skew_s = max(least_s, min(skew_s, most_s))
