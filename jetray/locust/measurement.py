"""Times a block of code, and fires Locust's `request` event for it."""

import time
from typing import Self

import gevent
from locust import User
from locust.exception import (
    CatchResponseError,
    InterruptTaskSet,
    RescheduleTask,
    RescheduleTaskImmediately,
    StopTest,
    StopUser,
)

from jetray.locust.rows import ROWS
from jetray.login import CannotConnect

# Without it, users with no wait time would spend a whole core on a server that is down.
CONNECT_PAUSE_S = 0.1

_FOR_LOCUST = InterruptTaskSet, RescheduleTask, RescheduleTaskImmediately, StopTest, StopUser


class Measurement:
    """Reports a `with` block, which may change `name`, `size_bytes` and `is_timed`.

    A block that Locust interrupts, to stop its user, is not reported.
    """

    def __init__(self, user: User, kind: str, name: str, size_bytes: int) -> None:
        self.name = name
        self.size_bytes = size_bytes
        self.is_timed = True
        self._user = user
        self._kind = kind

    def __enter__(self) -> Self:
        self._start_s = time.perf_counter()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        seconds = time.perf_counter() - self._start_s
        if not isinstance(error, Exception | None) or isinstance(error, _FOR_LOCUST):
            return False
        report(
            self._user,
            self._kind,
            self.name,
            seconds if self.is_timed else None,
            self.size_bytes,
            error,
        )
        if isinstance(error, CannotConnect):
            gevent.sleep(CONNECT_PAUSE_S)
        return True


def report(
    user: User,
    kind: str,
    name: str,
    seconds: float | None,
    size_bytes: int,
    error: Exception | None,
) -> None:
    """Fire the `request` event. Its `exception` has the original error as its `__cause__`."""
    failure = None
    if error is not None:
        failure = CatchResponseError(ROWS.error(error))  # which Locust prints as its text alone
        failure.__cause__ = error
    if isinstance(error, CannotConnect):
        seconds = None  # a quick refusal would make the server look faster
    user.environment.events.request.fire(
        request_type=kind,
        name=name,
        response_time=None if seconds is None else seconds * 1000,
        response_length=size_bytes,
        exception=failure,
        context=user.context(),
        start_time=time.time() - (seconds or 0),
    )
