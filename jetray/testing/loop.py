"""An event loop in a thread of its own, which can tell when it has nothing to do.

All of a test broker's actors run on it, and talk through sockets that it polls. So once it is idle,
they have done all that their clients have sent, and all that has come due.
"""

import asyncio
import selectors
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")

IDLE_S = 0.002  # with no event and no timer, since loopback may deliver a little after a send


class _Selector(selectors.DefaultSelector):
    """Runs the callbacks in `on_idle` once the loop has waited `IDLE_S` in vain."""

    def __init__(self) -> None:
        super().__init__()
        self.on_idle: list[Callable[[], None]] = []

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if not self.on_idle or (timeout is not None and timeout <= IDLE_S):
            return super().select(timeout)
        if not (events := super().select(IDLE_S)):
            callbacks, self.on_idle = self.on_idle, []
            for callback in callbacks:
                callback()
        return events


class LoopThread:
    """Runs coroutines for other threads, until it is closed."""

    def __init__(self) -> None:
        self._selector = _Selector()
        self._loop = asyncio.SelectorEventLoop(self._selector)
        self._closing = asyncio.Event()
        self._thread = Thread(target=self._serve, name="jetray-broker", daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine in the thread, and await it from another thread's event loop."""
        return await asyncio.wrap_future(self.submit(work))

    async def idle(self, then: Callable[[], None] = lambda: None) -> None:
        """Wait, from another thread's loop, until this one is idle. `then` runs at that moment."""
        for _ in range(3):
            await asyncio.sleep(0)  # nats-py sends what it has buffered in a later loop turn
        await self.run(self._wait_until_idle(then))

    def close(self) -> None:
        """Cancel the remaining tasks, and end the thread."""
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    async def _wait_until_idle(self, then: Callable[[], None]) -> None:
        idle = self._loop.create_future()

        def on_idle() -> None:
            if not idle.cancelled():
                then()
                idle.set_result(None)

        self._selector.on_idle.append(on_idle)
        await idle

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())
