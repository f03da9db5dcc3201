"""Starts and stops a pool's workers as its group's keys come and go.

A worker's leases are ended early only once its process is known to have exited.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, Protocol

from msgspec import Struct

from jetray.terminal import plain
from jetray.workers.gate import wait_at_most
from jetray.workers.group_client import GroupClient, GroupUnavailable
from jetray.workers.pools.limits import MAX_RETRY_S
from jetray.workers.pools.sizing import PoolSizer
from jetray.workers.settings import WorkerError

POLL_S = 0.25
FAILED_STARTS = 5  # in a row, before the pool gives up
EVICT_ATTEMPTS = 20
NAME_CHARACTERS = 100  # of the group's name, in a member's
OUTAGE_S = 5.0  # for which a group may not answer before that is reported; an election is shorter

_RESOURCE_NAMES = {"CPU": "a CPU", "GPU": "a GPU", "memory": "memory"}

_log = logging.getLogger(__name__)


class WorkerExit(NamedTuple):
    """How a worker ended."""

    exited: bool  # its own machine saw it end, so no handler of it can still be running
    error: str | None = None
    fatal: bool = False  # the handler is unusable, so no other worker would do better


class WorkerHandle(Protocol):
    """A pool's handle on one worker."""

    @property
    def started(self) -> bool:
        """Whether the worker has joined its group."""

    @property
    def waiting_for(self) -> str | None:
        """The resource that Ray has none of for this worker, if any."""

    def stop(self) -> None:
        """Ask the worker to finish the work in hand, and then to exit."""

    async def ended(self) -> WorkerExit: ...


class WorkerCounts(Struct):
    """A pool's workers, by state."""

    running: int = 0
    starting: int = 0
    waiting: int = 0
    stopping: int = 0
    waiting_for: str = ""

    @classmethod
    def total(cls, parts: Iterable["WorkerCounts"]) -> "WorkerCounts":
        total = cls()
        for part in parts:
            total.running += part.running
            total.starting += part.starting
            total.waiting += part.waiting
            total.stopping += part.stopping
            total.waiting_for = part.waiting_for or total.waiting_for
        return total

    def __str__(self) -> str:
        resource = _RESOURCE_NAMES.get(self.waiting_for, f"the resource {self.waiting_for}")
        others = {
            "starting": self.starting,
            f"waiting for {resource}": self.waiting,
            "stopping": self.stopping,
        }
        states = {"running": self.running} | {state: n for state, n in others.items() if n}
        return ", ".join(f"{count} {state}" for state, count in states.items())


class PoolSupervisor:
    """Polls the group's load, resizes the pool, and evicts workers that have exited.

    With `trial`, it wants a worker even if there is no work, until one has started. A
    `persistent` one never gives up on workers that fail to start, so those that run can go on.
    """

    def __init__(
        self,
        group: GroupClient,
        launch: Callable[[str], WorkerHandle],
        trial: bool = False,
        persistent: bool = False,
    ) -> None:
        self.most_workers: int | None = None  # a limit below the settings'
        self.label = "workers"  # what the log calls them
        self.outage = ""  # why the group has not answered for a while
        self._group = group
        self._launch = launch
        self._trial = trial
        self._persistent = persistent
        self._sizer = PoolSizer(group.settings)
        self._workers: dict[str, WorkerHandle] = {}  # those not yet told to stop
        self._stopping: dict[str, WorkerHandle] = {}
        self._has_started = False
        self._failed_starts = 0
        self._start_error = ""
        self._start_s = 0.0  # no worker is started before this, after a failed start
        self._answered_s = time.monotonic()
        self._fatal_error = ""
        self._logged = str(WorkerCounts())

    @property
    def has_started_a_worker(self) -> bool:
        self._has_started = self._has_started or self.counts.running > 0
        return self._has_started

    @property
    def start_error(self) -> str:
        """Why the last worker did not start, if none runs."""
        return "" if self.counts.running else self._start_error

    @property
    def members(self) -> list[str]:
        return [*self._workers, *self._stopping]

    @property
    def counts(self) -> WorkerCounts:
        running = sum(each.started for each in self._workers.values())
        waiting = [each.waiting_for for each in self._workers.values() if each.waiting_for]
        starting = len(self._workers) - running - len(waiting)
        stopping = sum(each.started for each in self._stopping.values())
        return WorkerCounts(running, starting, len(waiting), stopping, min(waiting, default=""))

    async def run(self, stop: asyncio.Event) -> None:
        """Supervise until `stop` is set and every worker has finished."""
        await self._group.load()  # at the start, a group that does not answer is an error
        settings = self._group.settings
        _log.info("serving %s > %s; workers start as work comes", settings.stream, settings.group)
        async with asyncio.TaskGroup() as watchers:
            while not (stop.is_set() or self._fatal_error):
                await self._follow_load(watchers)
                self._log_counts()
                await wait_at_most(stop, POLL_S)
            self._resize(0, watchers)
            self._log_counts()
        if self._fatal_error:
            raise WorkerError(self._fatal_error)

    async def _follow_load(self, watchers: asyncio.TaskGroup) -> None:
        try:
            load = await self._group.load()
        except GroupUnavailable as error:
            if not self.outage and time.monotonic() - self._answered_s > OUTAGE_S:
                self.outage = str(error)
                _log.warning("%s", error)
            return
        except WorkerError as error:
            self._fatal_error = self._fatal_error or str(error)
            return
        if self.outage:
            _log.info("the group answers again")
        self.outage, self._answered_s = "", time.monotonic()
        keys = load.keys_to_serve(self._group.settings.keys_per_worker)
        if (self._trial and not self.has_started_a_worker) or (
            self._persistent and self.start_error
        ):
            keys = max(keys, 1)
        wanted = self._sizer.desired_workers(keys, time.monotonic())
        if self.most_workers is not None:
            wanted = min(wanted, self.most_workers)
        self._resize(0 if self._fatal_error else wanted, watchers)

    def _resize(self, wanted: int, watchers: asyncio.TaskGroup) -> None:
        workers = self._workers
        while len(workers) < wanted and time.monotonic() >= self._start_s:
            name = f"{self._group.settings.group[:NAME_CHARACTERS]}-{secrets.token_hex(6)}"
            workers[name] = self._launch(name)
            watchers.create_task(self._watch(name, workers[name]))
        # The oldest stay, so that the machines that were added last empty first.
        ranks = {name: (not each.started, bool(each.waiting_for)) for name, each in workers.items()}
        for name in sorted(workers, key=ranks.__getitem__)[wanted:]:
            self._stopping[name] = workers.pop(name)
            self._stopping[name].stop()

    def _log_counts(self) -> None:
        if (counts := str(self.counts)) != self._logged:
            self._logged = counts
            _log.info("%s: %s", self.label, plain(counts))

    async def _watch(self, name: str, worker: WorkerHandle) -> None:
        end = await worker.ended()
        unexpected = self._workers.pop(name, None) is not None
        self._stopping.pop(name, None)
        if worker.started:
            self._has_started, self._failed_starts, self._start_error = True, 0, ""
        error = "\n".join(map(plain, str(end.error).splitlines()))
        if end.fatal:
            self._fatal_error = error
        elif unexpected or (worker.started and end.error):
            _log.error("the worker %s has ended: %s", plain(name), plain(error))
            if not worker.started:
                self._on_failed_start(error)
        if end.exited:
            await evict(self._group, name)

    def _on_failed_start(self, error: str) -> None:
        self._start_error = error
        if time.monotonic() >= self._start_s:
            self._failed_starts += 1
            pause_s = min(POLL_S * 2 ** min(self._failed_starts, 16), MAX_RETRY_S)
            self._start_s = time.monotonic() + pause_s
        if self._failed_starts >= FAILED_STARTS and not self._persistent:
            self._fatal_error = self._fatal_error or f"workers cannot start: {error}"


async def evict(group: GroupClient, member: str) -> None:
    """End the leases of a worker that has exited. If that fails, they time out instead."""
    with suppress(WorkerError):
        for _ in range(EVICT_ATTEMPTS):
            with suppress(GroupUnavailable):
                return await group.evict(member)
            await asyncio.sleep(POLL_S)
