"""Runs a leader's work that may take several loop turns. A job is a generator that yields `Wait`.

The jobs of a `JobQueue` never interleave, so no message is stored between two steps of another job.
But messages may go meanwhile: they expire, and the removal of acked ones is not a job.
"""

from collections import deque
from collections.abc import Callable, Generator
from enum import Enum
from typing import TypeVar

from jetray.replica.machine import ReplicaContext
from jetray.stream.limits import Limits
from jetray.wire.envelope import Address
from jetray.wire.gateway import ApiRequest, Gets, Publishes

T = TypeVar("T")

_ENVELOPE_BYTES = 4096  # what a queued envelope counts for, beside its contents


class Wait(Enum):
    """What a job waits for when it yields."""

    NEXT_TURN = 1  # until the next loop turn
    APPLIED = 2  # until all that was proposed has applied, and the leadership is confirmed


Sliced = Generator[Wait, None, T]
"""Work that may take several loop turns: a generator that yields each `Wait`, and returns a `T`."""
Job = Sliced[None]
ClientTraffic = tuple[Address, Publishes | Gets | ApiRequest]
ClientRead = tuple[Address, Gets | ApiRequest]


def wait_until_applied() -> Job:
    """Wait until all that was proposed has applied."""
    yield Wait.APPLIED


class RetryLater(Exception):
    """Raised when a message cannot be judged yet. The caller runs `job`, and tries again.

    Nothing has changed when it is raised.
    """

    def __init__(self, job: Job | None = None) -> None:
        self.job = job or wait_until_applied()


def retrying(attempt: Callable[[], T], before_waiting: Callable[[], Job]) -> Sliced[T]:
    """Call `attempt` until it no longer raises `RetryLater`, and return its result."""
    while True:
        try:
            return attempt()
        except RetryLater as later:
            yield from before_waiting()
            yield from later.job


class JobQueue:
    """Runs jobs one at a time, in order. Most finish at once; the others make later jobs queue."""

    def __init__(self, replica: ReplicaContext, limits: Limits) -> None:
        self._replica = replica
        self._limits = limits
        self._current: Job | None = None
        self._paused = False
        self._queued: deque[tuple[Job, ClientTraffic | None, int]] = deque()
        self._queued_bytes = 0

    @property
    def overloaded(self) -> bool:
        return self._queued_bytes > self._limits.max_queued_bytes

    @property
    def is_idle(self) -> bool:
        return self._current is None

    def submit(self, job: Job, traffic: ClientTraffic | None = None) -> None:
        """Run the job now, or queue it. `traffic` is the client request that the job handles."""
        if self._current is None:
            self._before(traffic)
            wait = next(job, None)
            if wait is not None:
                self._current = job
                self._replica.hold_flow_acks(True)
                self._wait(wait)
        else:
            size_bytes = _ENVELOPE_BYTES + (_size_of(traffic[1]) if traffic else 0)
            self._queued_bytes += size_bytes
            self._queued.append((job, traffic, size_bytes))

    def tick(self) -> None:
        if self._paused:
            self._paused = False
            self._resume()

    def unstarted(self) -> list[ClientTraffic]:
        """Return the client traffic of the jobs that have not begun."""
        return [traffic for _, traffic, _ in self._queued if traffic]

    def _resume(self) -> None:
        assert self._current is not None
        begun_bytes = 0
        while (wait := next(self._current, None)) is None:
            if not self._queued:
                self._current = None
                self._replica.hold_flow_acks(False)
                return
            if begun_bytes > self._limits.entry_bytes:
                wait = Wait.NEXT_TURN
                break
            self._current, traffic, size_bytes = self._queued.popleft()
            self._before(traffic)
            self._queued_bytes -= size_bytes
            begun_bytes += size_bytes
        self._wait(wait)

    def _before(self, traffic: ClientTraffic | None) -> None:
        """Have the open draft proposed before a job begins, unless the job adds publishes to it."""
        if traffic is None or not isinstance(traffic[1], Publishes):
            self._replica.release_draft()

    def _wait(self, wait: Wait) -> None:
        if wait is Wait.APPLIED:
            self._replica.read_index(self._resume)
        else:
            self._paused = True
            self._replica.schedule_tick(self._replica.now.mono_s)


class BackgroundReads:
    """Runs long reads by turns, beside the `JobQueue`. They may yield only `Wait.NEXT_TURN`."""

    def __init__(self, replica: ReplicaContext, limits: Limits) -> None:
        self._replica = replica
        self._limits = limits
        self._jobs: deque[tuple[Job, ClientRead]] = deque()

    @property
    def is_idle(self) -> bool:
        return not self._jobs

    def submit(self, job: Job, traffic: ClientRead) -> bool:
        """Run the job's next step. False if it has more steps, and too many reads are running."""
        if next(job, None) is not None:
            if len(self._jobs) >= self._limits.max_background_reads:
                job.close()
                return False
            self._jobs.append((job, traffic))
            self._replica.schedule_tick(self._replica.now.mono_s)
        return True

    def tick(self) -> None:
        if self._jobs:
            self.submit(*self._jobs.popleft())
        if self._jobs:
            self._replica.schedule_tick(self._replica.now.mono_s)

    def cancel_all(self) -> list[ClientRead]:
        """Stop every read, and return their client traffic."""
        jobs, self._jobs = self._jobs, deque()
        for job, _ in jobs:
            job.close()
        return [traffic for _, traffic in jobs]


def _size_of(message: Publishes | Gets | ApiRequest) -> int:
    if isinstance(message, Gets):
        return sum(map(len, message.subjects))
    if isinstance(message, ApiRequest):
        return len(message.body)
    columns = (message.subjects, message.replies, message.headers, message.payloads)
    return sum(sum(map(len, column)) for column in columns)
