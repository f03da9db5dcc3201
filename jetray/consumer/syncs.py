"""Waits until the consumer has heard of all that its stream had committed when it was asked."""

from collections import deque
from collections.abc import Callable

from jetray.consumer.errands import Errands
from jetray.consumer.limits import SYNC_WAITERS
from jetray.consumer.source import Source
from jetray.replica.machine import Port
from jetray.stream.feed_letters import Position, Sync

Waiter = Callable[[bool], None]  # told whether the wait succeeded


class Syncs:
    """One question to the stream's leader is out at a time, for all who waited before it left."""

    def __init__(self, port: Port, errands: Errands, source: Source, timeout_s: float) -> None:
        self._port = port
        self._errands = errands
        self._source = source
        self._timeout_s = timeout_s
        self._waiters: deque[tuple[float, Waiter]] = deque()
        self._asked_for = 0  # so many of the first waiters
        self._errand = 0
        self._position: Position | None = None

    def add(self, waiter: Waiter) -> None:
        if len(self._waiters) >= SYNC_WAITERS:
            waiter(False)
        else:
            self._waiters.append((self._port.now.mono_s + self._timeout_s, waiter))

    def flush(self) -> None:
        waiters, source = self._waiters, self._source
        if not waiters:
            return
        while self._asked_for and self._position and source.has_reached(self._position):
            self._asked_for -= 1
            waiters.popleft()[1](True)
        while waiters and waiters[0][0] <= self._port.now.mono_s:
            self._asked_for = max(self._asked_for - 1, 0)
            waiters.popleft()[1](False)
        if not self._asked_for:
            self._errands.cancel(self._errand)
            self._position, self._asked_for = None, len(waiters)
            if waiters:
                self._errand = self._errands.send(Sync(), self._heard)
        if waiters:
            self._port.wake(waiters[0][0])

    def _heard(self, position: Position) -> None:
        self._position = position
        self._source.need(position)
