"""Starts and stops a pool's workers as its group's keys come and go.

A worker's leases are ended early only once its process is known to have exited.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Protocol

from jetray.terminal import plain
from jetray.workers.gate import wait_at_most
from jetray.workers.group_client import GroupClient, GroupUnavailable
from jetray.workers.pools.sizing import PoolSizer
from jetray.workers.settings import WorkerError

POLL_S = 0.25
FAILED_STARTS = 5  # in a row, before the pool gives up
EVICT_ATTEMPTS = 20
NAME_CHARACTERS = 100  # of the group's name, in a member's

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
        """Whether the worker has joined its group, and is past waiting for resources."""

    def stop(self) -> None:
        """Ask the worker to finish the work in hand, and then to exit."""

    async def ended(self) -> WorkerExit: ...


class PoolSupervisor:
    """Polls the group's load, resizes the pool, and evicts workers that have exited."""

    def __init__(self, group: GroupClient, launch: Callable[[str], WorkerHandle]) -> None:
        self._group = group
        self._launch = launch
        self._sizer = PoolSizer(group.settings)
        self._workers: dict[str, WorkerHandle] = {}  # those not yet told to stop
        self._failed_starts = 0
        self._start_s = 0.0  # no worker is started before this, after a failed start
        self._last_error = ""
        self._fatal_error = ""

    async def run(self, stop: asyncio.Event) -> None:
        """Supervise until `stop` is set and every worker has finished."""
        await self._group.load()  # at the start, a group that does not answer is an error
        settings = self._group.settings
        _log.info("serving %s > %s; workers start as work comes", settings.stream, settings.group)
        async with asyncio.TaskGroup() as watchers:
            while not (stop.is_set() or self._fatal_error or self._failed_starts >= FAILED_STARTS):
                try:
                    load = await self._group.load()
                except GroupUnavailable as error:
                    _log.debug("%s", error)
                except WorkerError as error:
                    self._last_error = str(error)
                    break
                else:
                    keys = load.keys_to_serve(self._group.settings.concurrency)
                    self._resize(self._sizer.desired_workers(keys, time.monotonic()), watchers)
                await wait_at_most(stop, POLL_S)
            failed = not stop.is_set()
            self._resize(0, watchers)
        if failed or self._fatal_error:
            raise WorkerError(self._fatal_error or self._last_error)

    def _resize(self, wanted: int, watchers: asyncio.TaskGroup) -> None:
        workers, before = self._workers, len(self._workers)
        while len(workers) < wanted and time.monotonic() >= self._start_s:
            name = f"{self._group.settings.group[:NAME_CHARACTERS]}-{secrets.token_hex(6)}"
            workers[name] = self._launch(name)
            watchers.create_task(self._watch(name, workers[name]))
        # The oldest stay, so that the machines that were added last empty first.
        for name in sorted(workers, key=lambda name: not workers[name].started)[wanted:]:
            workers.pop(name).stop()
        if len(workers) != before:
            _log.info("workers: %d", len(workers))

    async def _watch(self, name: str, worker: WorkerHandle) -> None:
        end = await worker.ended()
        unexpected = self._workers.pop(name, None) is not None
        if worker.started:
            self._failed_starts = 0
        error = plain(str(end.error))
        if end.fatal:
            self._fatal_error = error
        elif unexpected:
            _log.error("the worker %s has ended: %s", plain(name), error)
            if not worker.started and time.monotonic() >= self._start_s:
                self._failed_starts += 1
                self._start_s = time.monotonic() + POLL_S * 2**self._failed_starts
                self._last_error = f"workers cannot start: {error}"
        if end.exited:
            await self._evict(name)

    async def _evict(self, name: str) -> None:
        """End the leases of a worker that has exited. If that fails, they time out instead."""
        with suppress(WorkerError):
            for _ in range(EVICT_ATTEMPTS):
                with suppress(GroupUnavailable):
                    return await self._group.evict(name)
                await asyncio.sleep(POLL_S)
