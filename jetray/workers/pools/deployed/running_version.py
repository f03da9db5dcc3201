"""Keeps one version of a deployed pool serving, through whatever would end a pool in a terminal."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from jetray.actors.admin_client import read_access
from jetray.workers import group_client
from jetray.workers.gate import wait_at_most
from jetray.workers.pools.deployed.directory import Version
from jetray.workers.pools.limits import MAX_RETRY_S, RETRY_S
from jetray.workers.pools.metrics import PoolMetrics
from jetray.workers.pools.supervisor import PoolSupervisor, WorkerCounts, WorkerHandle, evict
from jetray.workers.settings import Settings, WorkerError

Launcher = Callable[[str, Settings], WorkerHandle]  # takes the worker's name

_log = logging.getLogger(__name__)


class RunningVersion:
    """Runs a `PoolSupervisor` for a version, and a new one whenever that fails.

    A candidate has one worker at most, and ends at its first failure.
    """

    def __init__(
        self, version: Version, launch: Launcher, metrics: PoolMetrics, is_candidate: bool
    ) -> None:
        self.version = version
        self.has_ended = False
        self._launch = launch
        self._metrics = metrics
        self._is_candidate = is_candidate
        self._most_workers = 1 if is_candidate else None
        self._supervisor: PoolSupervisor | None = None
        self._connected_with: Settings | None = None
        self._has_launched = False
        self._error = ""
        self._stop = asyncio.Event()
        self._stop_supervisor = asyncio.Event()

    @property
    def counts(self) -> WorkerCounts:
        return self._supervisor.counts if self._supervisor else WorkerCounts()

    @property
    def members(self) -> list[str]:
        return self._supervisor.members if self._supervisor else []

    @property
    def has_started_a_worker(self) -> bool:
        return self._supervisor is not None and self._supervisor.has_started_a_worker

    @property
    def problem(self) -> str:
        """Why the version does not serve, if it does not."""
        if self._supervisor is None:
            return self._error
        return self._supervisor.start_error or self._supervisor.outage

    def promote(self) -> None:
        self._is_candidate = False
        self.limit_workers(None)

    def limit_workers(self, most: int | None) -> None:
        self._most_workers = most
        if self._supervisor:
            self._supervisor.most_workers = most

    def stop(self) -> None:
        self._stop.set()
        self._stop_supervisor.set()

    def follow_cluster(self) -> None:
        """Connect anew if the group does not answer, and the URLs or the token have changed."""
        if self._supervisor and self._supervisor.outage and self._connected_with != self.settings():
            self._stop_supervisor.set()

    def settings(self) -> Settings:
        """Return the version's settings, with its cluster's present URLs and token."""
        settings = self.version.settings.load()
        if not self.version.data or not (access := read_access(Path(self.version.data))):
            return settings
        login = structs.replace(settings.login, token=settings.login.token or access.token or None)
        return replace(settings, servers=access.urls, login=login)

    async def run(self, dead_members: Sequence[str] = ()) -> None:
        """Serve until `stop`. First end the leases of `dead_members`, which have exited."""
        pause_s, dead = RETRY_S, list(dead_members)
        while not self._stop.is_set():
            began_s, self._has_launched = time.monotonic(), False
            try:
                await self._supervise(dead)
            except WorkerError as error:
                is_news = self._has_launched or str(error) != self._error
                self._error = str(error)
                if self._is_candidate:
                    break
                # Only starting workers costs enough to be done less and less often.
                is_repeat = self._has_launched and time.monotonic() - began_s < MAX_RETRY_S
                pause_s = min(2 * pause_s, MAX_RETRY_S) if is_repeat else RETRY_S
                if is_news:
                    log_lines(logging.ERROR, f"the pool has failed, and keeps trying: {error}")
                await wait_at_most(self._stop, pause_s)
        self.has_ended = True

    async def _supervise(self, dead_members: list[str]) -> None:
        self._stop_supervisor.clear()
        self._connected_with = settings = self.settings()
        async with group_client.connect(settings, f"{settings.group}-pool") as group:
            await group.load()
            while dead_members:
                await evict(group, dead_members.pop())
            supervisor = PoolSupervisor(
                group, self._launch_worker, self._is_candidate, persistent=True
            )
            self._supervisor, supervisor.most_workers = supervisor, self._most_workers
            supervisor.label = f"workers of version {self.version.number}"
            self._metrics.supervisors.append(supervisor)
            try:
                await supervisor.run(self._stop_supervisor)
            finally:
                self._metrics.supervisors.remove(supervisor)
                self._supervisor = None

    def _launch_worker(self, name: str) -> WorkerHandle:
        self._has_launched = True
        return self._launch(name, self.settings())


def log_lines(level: int, text: str) -> None:
    """Log a text that may hold a traceback, with a record for each line."""
    first, *others = text.splitlines()
    for line in [first, *(f"    {each}" for each in others)]:
        _log.log(level, "%s", line)
