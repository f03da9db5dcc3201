"""The scope that owns an actor's tasks, timers and callbacks.

An exception in any of them ends the whole actor, since its state is then unknown. Nothing runs in a
scope that has ended.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from jetray.link.transport import TransportListener
from jetray.wire.envelope import Address, Envelope

OnFailure = Callable[[BaseException], None]


class TaskScope(TransportListener):
    """Runs an actor's tasks and callbacks, and ends them all at the first exception.

    It also stands between the transport and the actor's listener, to guard those calls too.
    """

    def __init__(self, listener: TransportListener, on_failure: OnFailure | None = None) -> None:
        """`on_failure` gets the exception that ends the scope, before `wait` raises it."""
        self.ended = False
        self._on_failure = on_failure
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._outcome: asyncio.Future[None] = self._loop.create_future()
        self._tasks: set[asyncio.Task[Any]] = set()

    async def wait(self) -> None:
        """Return once the scope has ended, or raise the exception that ended it."""
        await self._outcome

    def end(self, error: BaseException | None = None) -> None:
        """Cancel every task and run no more callbacks. `wait` then raises any `error`."""
        self.ended = True
        for task in self._tasks:
            task.cancel()
        if self._outcome.done():
            return
        if error is None:
            self._outcome.set_result(None)
        else:
            if self._on_failure:
                self._on_failure(error)
            self._outcome.set_exception(error)

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        if self.ended:
            task.cancel()
        return task

    def call(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call a function now, unless the scope has ended. An exception from it ends the scope."""
        if not self.ended:
            try:
                function(*arguments)
            except Exception as error:
                self.end(error)

    def call_later(
        self, delay_s: float, function: Callable[..., None], *arguments: Any
    ) -> asyncio.TimerHandle:
        return self._loop.call_later(delay_s, self.call, function, *arguments)

    # `deliver` and `flush` are on the hot path, so they do without the extra call to `call`.

    def deliver(self, envelope: Envelope) -> None:
        if not self.ended:
            try:
                self._listener.deliver(envelope)
            except Exception as error:
                self.end(error)

    def flush(self) -> None:
        if not self.ended:
            try:
                self._listener.flush()
            except Exception as error:
                self.end(error)

    def on_link_changed(self, actor: Address, up: bool) -> None:
        self.call(self._listener.on_link_changed, actor, up)

    def on_directory_changed(self) -> None:
        self.call(self._listener.on_directory_changed)

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception() is not None:
            self.end(task.exception())
