"""How a worker's tasks wait: for an event, and for their turn to start a message.

Most messages run side by side, but a suspect runs only while nothing else does.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress


async def wait_at_most(event: asyncio.Event, timeout_s: float) -> None:
    """Wait until the event is set or the time is up."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()


class HandlerGate:
    """A first-come, first-served readers-writer lock that can also be paused."""

    def __init__(self, reopened: Callable[[], None]) -> None:
        self._reopened = reopened
        self._running = 0
        self._alone = False  # the one that is running must stay the only one
        self._pauses = 0
        self._waiting: deque[tuple[bool, asyncio.Future[None]]] = deque()

    @property
    def is_open(self) -> bool:
        """Whether an ordinary message could start at once."""
        return not (self._alone or self._pauses or self._waiting)

    async def enter(self, alone: bool) -> None:
        """Wait until a message may start, beside others or `alone`."""
        if self.is_open and not alone:
            self._running += 1
            return
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append((alone, turn))
        self._admit()
        await turn

    def leave(self) -> None:
        self._running -= 1
        if not self.is_open:
            self._alone = False
            self._admit()

    def pause(self) -> None:
        """Let no more messages start until a matching `resume`."""
        self._pauses += 1

    def resume(self) -> None:
        self._pauses -= 1
        self._admit()

    def _admit(self) -> None:
        while self._waiting and not (self._alone or self._pauses):
            alone, turn = self._waiting[0]
            if alone and self._running:
                break
            self._waiting.popleft()
            if not turn.cancelled():
                self._running, self._alone = self._running + 1, alone
                turn.set_result(None)
        if self.is_open:
            self._reopened()
