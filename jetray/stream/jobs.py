"""A leader's work that may take more than one loop turn, written as generators."""

from collections import deque
from collections.abc import Generator
from enum import Enum
from typing import TypeVar

from jetray.protocol.letters import Address
from jetray.protocol.traffic import Publishes, Request
from jetray.replica.machine import Port
from jetray.stream.limits import Limits

T = TypeVar("T")

_LETTER_BYTES = 4096  # what a held letter counts for, beside its contents


class Wait(Enum):
    TURN = 1  # until the next loop turn
    SETTLE = 2  # until all that was proposed has applied, and the leadership is confirmed


Sliced = Generator[Wait, None, T]
Job = Sliced[None]
Traffic = tuple[Address, Publishes | Request]


def settle() -> Job:
    yield Wait.SETTLE


class Later(Exception):
    """A message cannot be judged yet. Nothing has changed: run the job, and try it again."""

    def __init__(self, job: Job | None = None) -> None:
        self.job = job or settle()


class Intake:
    """Runs jobs one at a time, in order. Most finish at once; what comes meanwhile is held."""

    def __init__(self, port: Port, limits: Limits) -> None:
        self._port = port
        self._limits = limits
        self._current: Job | None = None
        self._paused = False
        self._held: deque[tuple[Job, Traffic | None, int]] = deque()
        self._held_bytes = 0

    @property
    def overloaded(self) -> bool:
        return self._held_bytes > self._limits.held_bytes

    def submit(self, job: Job, traffic: Traffic | None = None) -> None:
        if self._current is None:
            wait = next(job, None)
            if wait is not None:
                self._current = job
                self._port.hold_receipts(True)
                self._wait(wait)
        else:
            size_bytes = _LETTER_BYTES + (_size_of(traffic[1]) if traffic else 0)
            self._held_bytes += size_bytes
            self._held.append((job, traffic, size_bytes))

    def tick(self) -> None:
        if self._paused:
            self._paused = False
            self._resume()

    def untouched(self) -> list[Traffic]:
        return [traffic for _, traffic, _ in self._held if traffic]

    def _resume(self) -> None:
        assert self._current is not None
        begun_bytes = 0
        while (wait := next(self._current, None)) is None:
            if not self._held:
                self._current = None
                self._port.hold_receipts(False)
                return
            if begun_bytes > self._limits.entry_bytes:
                wait = Wait.TURN
                break
            self._current, _, size_bytes = self._held.popleft()
            self._held_bytes -= size_bytes
            begun_bytes += size_bytes
        self._wait(wait)

    def _wait(self, wait: Wait) -> None:
        if wait is Wait.SETTLE:
            self._port.read(self._resume)
        else:
            self._paused = True
            self._port.wake(self._port.now.mono_s)


class Background:
    """Long reads, which take turns and hold nothing up. They never wait to settle."""

    def __init__(self, port: Port, limits: Limits) -> None:
        self._port = port
        self._limits = limits
        self._jobs: deque[tuple[Job, Traffic]] = deque()

    def submit(self, job: Job, traffic: Traffic) -> bool:
        """False if the job is long and there are too many such already."""
        if next(job, None) is not None:
            if len(self._jobs) >= self._limits.long_reads:
                job.close()
                return False
            self._jobs.append((job, traffic))
            self._port.wake(self._port.now.mono_s)
        return True

    def tick(self) -> None:
        if self._jobs:
            self.submit(*self._jobs.popleft())
        if self._jobs:
            self._port.wake(self._port.now.mono_s)

    def abandon(self) -> list[Traffic]:
        for job, _ in self._jobs:
            job.close()
        return [traffic for _, traffic in self._jobs]


def _size_of(message: Publishes | Request) -> int:
    if isinstance(message, Request):
        return len(message.body)
    columns = (message.subjects, message.replies, message.headers, message.payloads)
    return sum(sum(map(len, column)) for column in columns)
