"""One actor's lifetime. Any exception in its work ends it, since its state is then unknown."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from jetray.link.post import Listener
from jetray.protocol.letters import Address, Letter


class Life:
    """Owns an actor's tasks, and stands between its post and its listener."""

    def __init__(self, listener: Listener) -> None:
        self.over = False
        self.on_failure: Callable[[BaseException], None] = lambda _: None  # before any tidying up
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[None] = self._loop.create_future()
        self._tasks: set[asyncio.Task[Any]] = set()

    async def wait(self) -> None:
        """Returns after `end`, or raises what ended it."""
        await self._ended

    def end(self, error: BaseException | None = None) -> None:
        self.over = True
        for task in self._tasks:
            task.cancel()
        if self._ended.done():
            return
        if error is None:
            self._ended.set_result(None)
        else:
            self.on_failure(error)
            self._ended.set_exception(error)

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        if self.over:
            task.cancel()
        return task

    def call(self, function: Callable[..., None], *arguments: Any) -> None:
        if not self.over:
            try:
                function(*arguments)
            except Exception as error:
                self.end(error)

    def later(
        self, delay_s: float, function: Callable[..., None], *arguments: Any
    ) -> asyncio.TimerHandle:
        return self._loop.call_later(delay_s, self.call, function, *arguments)

    def deliver(self, letter: Letter) -> None:
        if not self.over:
            try:
                self._listener.deliver(letter)
            except Exception as error:
                self.end(error)

    def flush(self) -> None:
        if not self.over:
            try:
                self._listener.flush()
            except Exception as error:
                self.end(error)

    def link_changed(self, actor: Address, up: bool) -> None:
        self.call(self._listener.link_changed, actor, up)

    def directory_changed(self) -> None:
        self.call(self._listener.directory_changed)

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception() is not None:
            self.end(task.exception())
