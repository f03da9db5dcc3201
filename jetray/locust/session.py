"""One nats-py connection, from its start until it is lost or closed."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import nats.errors
from nats.aio.client import Client

from jetray.client import Stream
from jetray.locust import event_loop
from jetray.locust.pulls import Pulls
from jetray.login import Login

T = TypeVar("T")

# The whole operation has a timeout. One of nats-py's would race with it, and cost a timer.
NO_TIMEOUT: Any = None
# A host that loses power closes no socket. A ping goes out once per operation timeout.
_MISSED_PINGS = 3
_CLOSE_TIMEOUT_S = 2
_CACHED_STREAMS = 128

_closing: set[asyncio.Task[None]] = set()  # asyncio does not keep a task alive


class _Client(Client):
    """A client that does not reconnect. It would hide the outage, and send old messages late."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._more_options: dict[str, Any] = options | {
            "allow_reconnect": False,
            "max_outstanding_pings": _MISSED_PINGS,
        }

    async def connect(self, *arguments: Any, **options: Any) -> None:
        await super().connect(*arguments, **options | self._more_options)


class Session:
    """Runs operations on one connection, and fails them at once if it is lost."""

    def __init__(self, timeout_s: float, tls_hostname: str | None) -> None:
        self.client = _Client(
            closed_cb=self._on_closed,
            connect_timeout=timeout_s,
            ping_interval=timeout_s,
            tls_hostname=tls_hostname,
        )
        self.jetstream = self.client.jetstream(timeout=NO_TIMEOUT)
        self.pulls = Pulls(self.client)
        # It sends a batch again after a quarter of its timeout, which would add to an overload.
        self.stream = functools.lru_cache(_CACHED_STREAMS)(
            functools.partial(Stream, self.client, timeout_s=4 * timeout_s)
        )
        self._is_open = False
        self._failures: dict[asyncio.Task[Any], Exception | None] = {}  # of each running operation

    def open(self, login: Login, url: str, timeout_s: float) -> None:
        try:
            self.run(
                lambda client: login.connect(client, [url], "locust", self._on_error), timeout_s
            )
        except BaseException:
            self.close()
            raise
        self._is_open = True

    def run(self, operation: Callable[[Client], Awaitable[T]], timeout_s: float) -> T:
        async def run() -> T:
            return await operation(self.client)

        task = event_loop.start(run())
        self._failures[task] = None
        try:
            is_done = event_loop.wait(task, timeout_s)
        finally:
            failure = self._failures.pop(task)
        if failure:  # whatever the task says: Python 3.11's `wait_for` can swallow a cancellation
            raise failure from (None if not is_done or task.cancelled() else task.exception())
        if not is_done:
            raise TimeoutError(f"no answer in {timeout_s:g} s")
        try:
            return task.result()
        except (asyncio.CancelledError, KeyboardInterrupt):
            raise nats.errors.ConnectionClosedError from None

    def close(self) -> None:
        """Start to close the connection. It does not block, so gevent's hub may call it."""
        task = event_loop.start(self._close())
        _closing.add(task)
        task.add_done_callback(_closing.discard)

    async def _close(self) -> None:
        with suppress(OSError):  # of a connection that is already broken, or a timeout
            await asyncio.wait_for(self.client.close(), _CLOSE_TIMEOUT_S)

    def _on_error(self, error: Exception) -> None:
        """Fail operations on a permissions violation, which a server sends in place of a reply."""
        if "permissions violation" in str(error):
            self._fail_all(error)

    async def _on_closed(self) -> None:
        if self._is_open:
            why = self.client.last_error or "closed"
            self._fail_all(ConnectionError(f"lost the connection: {why}"))

    def _fail_all(self, error: Exception) -> None:
        for task in self._failures:
            if task.cancel():
                self._failures[task] = error
