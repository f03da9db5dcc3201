"""Makes a deployed pool's workers match its directory.

A candidate runs beside the current version until one of its workers has started. Only then are the
old workers told to stop, and each finishes its messages first. Both versions are members of the
group meanwhile, so its leases keep each key's order.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from jetray.actors.data_dir.identity import DataDirError
from jetray.workers.pools import limits
from jetray.workers.pools.deployed.directory import PoolDirectory, Status, Version
from jetray.workers.pools.deployed.running_version import Launcher, RunningVersion, log_lines
from jetray.workers.pools.environment import Redactor
from jetray.workers.pools.metrics import LOOPBACK, MetricsServer, PoolMetrics, parse_address
from jetray.workers.settings import WorkerError

_log = logging.getLogger(__name__)


class Controller:
    """Polls a pool's directory, and starts, promotes and stops its versions.

    `launcher` is given a version and its code. `fits` tells whether any of Ray's nodes, when idle,
    has room for one of a version's workers.
    """

    def __init__(
        self,
        directory: PoolDirectory,
        launcher: Callable[[Version, bytes], Launcher],
        fits: Callable[[Version], bool],
        metrics: PoolMetrics,
        redactor: Redactor,
    ) -> None:
        self._directory = directory
        self._launcher = launcher
        self._fits = fits
        self._metrics = metrics
        self._redactor = redactor
        self._server = MetricsServer(metrics)
        self._metrics_address: str | None = None
        self._status = directory.status()
        self._tasks = asyncio.TaskGroup()
        self._versions: list[RunningVersion] = []  # with those that are stopping
        self._current: RunningVersion | None = None
        self._candidate: RunningVersion | None = None
        self._placed_s = 0.0  # when the candidate's worker was last not waiting
        self._freed = (
            0.0  # of the resource that it lacks, by stopping the current version's workers
        )
        self._lost_members: Sequence[str] = ()
        self._problem = ""

    async def run(self, lost_members: Sequence[str] = ()) -> None:
        """Run until no version is wanted, and all workers have finished.

        `lost_members` are an earlier controller's workers that Ray no longer has.
        """
        self._lost_members = lost_members
        try:
            async with self._tasks:
                while await self._step():
                    await asyncio.sleep(limits.STEP_S)
        finally:
            await self._server.close()

    async def _step(self) -> bool:
        """Take one look at the directory. Returns whether there is anything left to do."""
        self._problem = ""
        try:
            self._follow_current()
            await self._follow_candidate()
            await self._serve_metrics(self._current)
        except (OSError, WorkerError, DataDirError) as error:
            self._problem = str(error)
            if self._redactor.redact(self._problem) != self._status.problem:
                _log.error("%s", error)
        self._versions = [each for each in self._versions if not each.has_ended]
        self._write_status()
        is_suspended = self._directory.is_requested("suspend")
        return bool(self._versions or (self._directory.is_deployed and not is_suspended))

    def _follow_current(self) -> None:
        wanted = None if self._directory.is_requested("suspend") else self._directory.current()
        if self._current and (wanted is None or wanted.id != self._current.version.id):
            _log.info("stopping version %d", self._current.version.number)
            self._current.stop()
            self._current = None
        if self._current:
            self._current.follow_cluster()
        elif wanted:
            _log.info("resuming version %d, %s", wanted.number, wanted.handler)
            self._current = self._start(wanted, is_candidate=False)

    async def _follow_candidate(self) -> None:
        wanted = self._directory.candidate()
        if self._candidate and (wanted is None or wanted.id != self._candidate.version.id):
            _log.info("version %d was withdrawn", self._candidate.version.number)
            self._drop_candidate()
        if wanted is None:
            return
        try:
            if self._directory.is_requested("suspend"):
                raise WorkerError("the cluster is stopping")
            if self._candidate is None:
                _log.info("trying version %d, %s", wanted.number, wanted.handler)
                if wanted.metrics:
                    self._server.check(*parse_address(wanted.metrics))
                self._candidate = self._start(wanted, is_candidate=True)
                self._placed_s, self._freed = time.monotonic(), 0.0
            if self._may_promote(self._candidate):
                await self._serve_metrics(self._candidate)
                self._write_status()  # `deploy` reads the URL as soon as it sees the promotion
                self._promote(self._candidate)
        except (OSError, WorkerError) as error:
            log_lines(logging.ERROR, f"version {wanted.number} cannot start: {error}")
            self._directory.refuse(wanted, self._redactor.redact(str(error)))
            self._drop_candidate()

    def _may_promote(self, candidate: RunningVersion) -> bool:
        """Whether the candidate has proved itself. Raises `WorkerError` if it never will."""
        if candidate.has_started_a_worker:
            return True
        if candidate.problem:
            raise WorkerError(candidate.problem)
        counts, now_s = candidate.counts, time.monotonic()
        self._placed_s = self._placed_s if counts.waiting else now_s
        if now_s - self._placed_s < limits.UNPLACED_S:
            return False
        if self._current is None:  # there is nothing to lose, and the pool may as well wait
            return True
        self._placed_s, resource = now_s, counts.waiting_for
        needed = candidate.version.settings.resources[resource]
        if self._fits(candidate.version):
            self._make_room(self._current, resource, needed)
        elif not candidate.version.ray:  # no autoscaler will bring another machine
            raise WorkerError(f"this machine does not have {resource}={needed:g} for a worker")
        return False

    def _make_room(self, current: RunningVersion, resource: str, needed: float) -> None:
        """Stop one of the current version's workers, until they have freed what a new one needs."""
        counts, held = current.counts, current.version.settings.resources.get(resource, 0)
        if held and (workers := counts.running + counts.starting) and self._freed < needed:
            _log.info("stopping a worker, so that the new version can have its %s", resource)
            current.limit_workers(workers - 1)
            self._freed += held

    def _promote(self, candidate: RunningVersion) -> None:
        if self._directory.promote(candidate.version):
            _log.info("version %d is deployed", candidate.version.number)
            if self._current:
                self._current.stop()
            candidate.promote()
            self._current, self._candidate = candidate, None

    def _drop_candidate(self) -> None:
        if self._candidate:
            self._candidate.stop()
        if self._current:
            self._current.limit_workers(None)
        self._candidate = None

    def _start(self, version: Version, is_candidate: bool) -> RunningVersion:
        self._redactor.add_pool(version.settings.load(), version.environment)
        launch = self._launcher(version, self._directory.code(version))
        running = RunningVersion(version, launch, self._metrics, is_candidate)
        # Only on one machine is a worker that Ray has lost known to have exited.
        self._tasks.create_task(running.run(() if version.ray else self._lost_members))
        self._versions.append(running)
        self._lost_members = ()
        return running

    async def _serve_metrics(self, running: RunningVersion | None) -> None:
        """Serve at a version's address. A port that was picked for the pool stays its own."""
        address = running.version.metrics if running else self._metrics_address
        if address == self._metrics_address:
            return
        await self._server.close()
        self._metrics_address = None
        if address:
            await self._server.listen(*parse_address(address))
        elif address is not None:
            await self._listen_on_any_port()
        self._metrics_address = address

    async def _listen_on_any_port(self) -> None:
        others = PoolDirectory.all_in(self._directory.path.parent)
        taken = {each.status().metrics_port for each in others if each.is_deployed}
        unused = [port for port in limits.METRICS_PORTS if port not in taken]
        for port in filter(None, [self._status.metrics_port, *unused]):
            with suppress(WorkerError):
                return await self._server.listen(LOOPBACK, port)
        await self._server.listen(LOOPBACK, 0)

    def _write_status(self) -> None:
        total, is_picked = self._metrics.total(), self._metrics_address == ""
        status = Status(
            workers=self._metrics.counts,
            candidate=self._candidate.counts if self._candidate else None,
            problem=self._redactor.redact(
                (self._current.problem if self._current else "") or self._problem
            ),
            handled=total.handled,
            errors=total.errors,
            metrics_url=self._server.url,
            metrics_port=self._server.port if is_picked else self._status.metrics_port,
            members=[name for each in self._versions for name in each.members],
        )
        if status != self._status:
            with suppress(OSError):
                self._directory.write_status(status)
                self._status = status
