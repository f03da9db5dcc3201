"""The table of requests that an actor has sent and that still await a response.

Each request leaves the table exactly once: its owner pops it, or it times out. So a late or
repeated response finds nothing, and no timer outlives its request.
"""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Generic, Protocol, TypeVar

T = TypeVar("T")


class Timer(Protocol):
    """A scheduled call, such as an `asyncio.TimerHandle`."""

    def cancel(self) -> None: ...


class PendingRequests(Generic[T]):
    """Gives each request an id and a timeout, and holds what its sender needs for the response.

    `call_later(delay_s, function, argument)` starts a timer, as an event loop's method of that
    name does. `on_timeout` gets a request that has timed out, once it has left the table. It is
    given its time once more whenever `may_wait` says so.
    """

    def __init__(
        self,
        call_later: Callable[..., Timer],
        on_timeout: Callable[[T], None],
        may_wait: Callable[[T], bool] = lambda _: False,
    ) -> None:
        self._call_later = call_later
        self._on_timeout = on_timeout
        self._may_wait = may_wait
        self._ids = count(1)
        self._pending: dict[int, tuple[T, Timer]] = {}

    def add(self, request: T, timeout_s: float) -> int:
        """Start a request's timer, and return the id to send with it. Ids are never reused."""
        id_ = next(self._ids)
        self._start_timer(id_, request, timeout_s)
        return id_

    def get(self, id_: int) -> T | None:
        """Return a request and leave it pending, for a request that needs several responses."""
        entry = self._pending.get(id_)
        return entry[0] if entry else None

    def pop(self, id_: int) -> T | None:
        """Remove a request and cancel its timer. Returns None if it is no longer pending."""
        entry = self._pending.pop(id_, None)
        if entry is None:
            return None
        entry[1].cancel()
        return entry[0]

    def pop_all(self, condition: Callable[[T], bool] = lambda _: True) -> list[T]:
        """Remove the requests that meet a condition, such as those sent over a broken link."""
        chosen = {id_: request for id_, (request, _) in self._pending.items() if condition(request)}
        for id_ in chosen:
            self.pop(id_)
        return list(chosen.values())

    def __iter__(self) -> Iterator[T]:
        return (request for request, _ in self._pending.values())

    def _start_timer(self, id_: int, request: T, timeout_s: float) -> None:
        self._pending[id_] = request, self._call_later(timeout_s, self._time_out, (id_, timeout_s))

    def _time_out(self, due: tuple[int, float]) -> None:
        id_, timeout_s = due
        request = self._pending.pop(id_)[0]
        if self._may_wait(request):
            self._start_timer(id_, request, timeout_s)
        else:
            self._on_timeout(request)
