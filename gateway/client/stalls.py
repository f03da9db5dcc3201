"""Stalls publishers whose subscriber is behind, so that a burst does not get it cut off.

After each write to such a subscriber, the publisher is not read until the subscriber has caught up,
or for as long as those bytes take at `STALL_BYTES_PER_S`. So a subscriber that reads faster than
that gets everything, and a slower one still falls behind until it is cut off.
"""

from collections.abc import Hashable

from jetray.gateway.client.read_gate import ReadGate
from jetray.gateway.client.writer import ClientWriter
from jetray.gateway.limits import STALL_BYTES_PER_S, STALL_POLL_S
from jetray.gateway.routing.sinks import Stallable
from jetray.gateway.runtime import Scheduler
from jetray.wire.pending_requests import Timer


class PublisherStalls:
    """Pauses one publisher's stream, with a timer for each subscriber that it waits for."""

    def __init__(self, reading: ReadGate, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._reading = reading
        self._timers: dict[Hashable, Timer] = {}

    @property
    def active(self) -> bool:
        return bool(self._timers)

    def stall(self, subscriber: Hashable, seconds: float) -> None:
        """Pause for this long, replacing any earlier stall for this subscriber. 0 ends it."""
        if subscriber in self._timers:
            self._timers[subscriber].cancel()
        elif seconds:
            self._reading.pause()
        else:
            return
        self._timers[subscriber] = self._scheduler.call_later(seconds, self._end, subscriber)

    def _end(self, subscriber: Hashable) -> None:
        del self._timers[subscriber]
        self._reading.resume()


class SubscriberStalls:
    """Stalls the publishers of one subscriber while that subscriber is behind."""

    def __init__(self, subscriber: int, writer: ClientWriter, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._subscriber = subscriber
        self._writer = writer
        self._max_stall_s = writer.limits.max_stall_s
        self._until_s = 0.0  # when all that was written would have been read, at the lowest rate
        self._stalled: dict[Stallable, None] = {}

    def on_write(self, size_bytes: int, publisher: Stallable) -> None:
        """Stall the publisher of bytes that were just written to a subscriber that is behind."""
        if not self._is_catching_up():
            return
        now_s = self._scheduler.time()
        seconds = max(self._until_s - now_s, 0) + size_bytes / STALL_BYTES_PER_S
        seconds = min(seconds, self._max_stall_s)
        self._until_s = now_s + seconds
        if seconds < STALL_POLL_S:
            return
        if not self._stalled:
            self._scheduler.call_later(STALL_POLL_S, self._poll)
        self._stalled[publisher] = None
        publisher.stall(self._subscriber, seconds)

    def _is_catching_up(self) -> bool:
        return self._writer.is_behind and self._writer.unread_for_s < self._max_stall_s

    def _poll(self) -> None:
        """End the stalls once the subscriber has caught up, or has stopped reading.

        This polls because a stream reports only one low-water mark, which the write deadline
        uses.
        """
        if self._is_catching_up() and self._scheduler.time() < self._until_s:
            self._scheduler.call_later(STALL_POLL_S, self._poll)
            return
        self._until_s = 0.0
        while self._stalled:
            self._stalled.popitem()[0].stall(self._subscriber, 0)
