"""The threads in which plain handlers run."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")
_Job = tuple[Callable[[], Any], asyncio.Future[Any]]


class HandlerThreads:
    """Runs each job in a thread, never behind another. Its caller bounds how many run at once.

    This avoids what `run_in_executor` costs, which is many times a short handler's own work: a
    second future, three locks, and a wake-up of the loop and of a thread for every job. One thread
    is woken at a time, and wakes the next only if jobs are left. So quick jobs share a thread, and
    a job that blocks holds up no other.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._submitted: list[_Job] = []  # in this loop turn
        self._jobs: deque[_Job] = deque()
        self._wake_ups: SimpleQueue[bool] = SimpleQueue()  # False ends the thread that takes it
        self._waking = False  # a thread has been woken, and has yet to look for a job
        self._ended: deque[tuple[asyncio.Future[Any], Any, BaseException | None]] = deque()
        self._collection_due = False
        self._threads = 0
        self._unfinished = 0

    def submit(self, job: Callable[[], T], before_start: Callable[[], None]) -> asyncio.Future[T]:
        """Start a job in the next loop turn. It must not raise `StopIteration`.

        One call of `before_start` serves all the jobs of a turn.
        """
        if self._unfinished == self._threads:
            name = f"jetray-handler-{self._threads}"
            Thread(target=self._work, name=name, daemon=True).start()
            self._threads += 1
        self._unfinished += 1
        future: asyncio.Future[T] = self._loop.create_future()
        if not self._submitted:
            self._loop.call_soon(self._start_submitted, before_start)
        self._submitted.append((job, future))
        return future

    def close(self) -> None:
        """Let each thread end once it is idle."""
        for _ in range(self._threads):
            self._wake_ups.put(False)

    def _start_submitted(self, before_start: Callable[[], None]) -> None:
        submitted, self._submitted = self._submitted, []
        try:
            before_start()
        except Exception as error:
            self._ended += [(future, None, error) for _, future in submitted]
            self._collect()
        else:
            self._jobs += submitted
            self._wake_one()

    def _wake_one(self) -> None:
        if not self._waking:
            self._waking = True
            self._wake_ups.put(True)

    def _work(self) -> None:
        while self._wake_ups.get():
            self._waking = False  # first, so that a job which comes later wakes another
            while self._run_next():
                pass

    def _run_next(self) -> bool:
        """Run the job that has waited longest. Returns False if there is none."""
        try:
            job, future = self._jobs.popleft()
        except IndexError:
            return False
        if self._jobs:
            self._wake_one()
        try:
            self._ended.append((future, job(), None))
        except BaseException as error:
            self._ended.append((future, None, error))
        if not self._collection_due:
            self._collection_due = True
            with suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon_threadsafe(self._collect)
        return True

    def _collect(self) -> None:
        self._collection_due = False  # first, so that a job which ends later asks again
        while self._ended:
            future, result, error = self._ended.popleft()
            self._unfinished -= 1
            if future.cancelled():
                continue
            if error is None:
                future.set_result(result)
            else:
                future.set_exception(error)
