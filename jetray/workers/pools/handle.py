"""A pool's handle on each worker actor: it starts the actor, polls it, and tells how it ended."""

import asyncio
import logging
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from msgspec import msgpack
from ray.exceptions import ActorDiedError, RayError, RayTaskError, RuntimeEnvSetupError

from jetray.actors.existing_ray.encryption import KeyPair
from jetray.actors.ray import compat
from jetray.actors.ray.fork_client import NO_FORK_VARIABLE
from jetray.workers.message import Handler
from jetray.workers.pools import limits
from jetray.workers.pools.actor import Command, Placement, Report, Setup, Worker, bound_ray_logs
from jetray.workers.pools.environment import Redactor
from jetray.workers.pools.metrics import PoolMetrics
from jetray.workers.pools.output import STDERR, Line, LineReader, take_last_output
from jetray.workers.pools.resources import FreeResources
from jetray.workers.pools.supervisor import WorkerExit

_Worker: Any = ray.remote(Worker)

_TRACEBACK = re.compile(r"Traceback \(most recent call last\):\n(  .*\n)+")  # of Ray's own code

_log = logging.getLogger(__name__)


def _last_output_task(pool: str, directory: str, offsets: dict[int, int]) -> dict[int, bytes]:
    bound_ray_logs(pool)  # the task has a process, and so log files, of its own
    return take_last_output(directory, offsets)


_take_last_output: Any = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(_last_output_task)


@dataclass
class PoolContext:
    """What the handles of one pool share."""

    pool: str  # tells it from the Ray's other pools
    tasks: asyncio.TaskGroup  # for work that outlasts a worker
    metrics: PoolMetrics
    redactor: Redactor
    on_line: Callable[[Line], None]
    resources: FreeResources = field(default_factory=FreeResources)
    keys: KeyPair = field(default_factory=KeyPair)


@dataclass(frozen=True)
class Launch:
    """What a worker is started from."""

    handler: Handler | str
    setup: Setup
    code: bytes  # a `Code`, in MessagePack
    runtime_env: dict[str, Any]
    options: dict[str, Any] = field(default_factory=dict)  # any others of the Ray actor


class RayWorkerHandle:
    """The `WorkerHandle` of a `Worker` actor.

    Given an actor in place of a `Launch`, it takes that over in order to stop it.
    """

    def __init__(self, context: PoolContext, name: str, origin: Launch | Any) -> None:
        self.started = False
        self.waiting_for: str | None = None
        self._context = context
        self._name = name
        self._launch = origin if isinstance(origin, Launch) else None
        self._actor: Any = None if self._launch else origin
        self._placement: Placement | None = None
        self._stopping = self._launch is None
        self._killed = False
        self._lines: dict[int, LineReader] = defaultdict(lambda: LineReader(context.redactor))
        self._offsets: dict[int, int] = {}

    def stop(self) -> None:
        self._stopping = True
        if not self.started:
            self._kill()

    async def ended(self) -> WorkerExit:
        report = None
        try:
            await (self._start(self._launch) if self._launch else self._take_over())
            if not self._killed:
                report = await self._poll_until_ended()
        except (RayError, TimeoutError, ValueError, TypeError) as error:
            end = await self._exit_for(error)
        else:
            # After any other error, its handlers' threads may outlast the kill for a moment.
            error_text, unusable = (report.error, report.unusable) if report else (None, False)
            end = WorkerExit(unusable or not error_text, error_text, fatal=unusable)
        finally:
            self._kill()
        crashed = self.started and bool(end.error) and not end.fatal
        self._context.metrics.worker_ended(self._name, crashed)
        self._context.tasks.create_task(self._finish_output(is_complete=report is not None))
        return end._replace(error=end.error and self._context.redactor.redact(end.error))

    async def _start(self, launch: Launch) -> None:
        needed = launch.setup.settings.resources
        self.waiting_for = await self._context.resources.claim(needed)
        if self._killed:
            return
        others = dict(needed)
        self._actor = _Worker.options(
            num_cpus=others.pop("CPU", 0),
            num_gpus=others.pop("GPU", 0),
            memory=others.pop("memory", None) or None,
            resources=others,
            runtime_env=_with_new_interpreter(launch.runtime_env),
            **launch.options,
        ).remote(self._name, self._context.pool)
        placement = await self._await_placement(launch)
        keys = self._context.keys
        for offset in range(0, len(launch.code), limits.CHUNK_BYTES):
            chunk = launch.code[offset : offset + limits.CHUNK_BYTES]
            await self._actor.receive.remote(keys.encode(chunk, placement.key))
        setup = msgpack.encode(launch.setup)
        await self._actor.prepare.remote(keys.encode(setup, placement.key))
        await self._actor.start.remote(launch.handler)

    async def _await_placement(self, launch: Launch) -> Placement:
        """Wait for the actor's process, and keep `waiting_for` up to date meanwhile.

        Ray counts a worker's own resources as taken while it starts. So one that had room is not
        taken to be waiting until that would have been done.
        """
        installs = launch.runtime_env.keys() - {"env_vars"}
        usual_s = limits.PLACEMENT_WITH_INSTALL_S if installs else limits.PLACEMENT_S
        due_s = time.monotonic() + (0 if self.waiting_for else usual_s)
        placing = asyncio.ensure_future(self._actor.place.remote())
        try:
            while not (await asyncio.wait([placing], timeout=limits.RESOURCES_FRESH_S))[0]:
                if time.monotonic() > due_s:
                    needed = launch.setup.settings.resources
                    self.waiting_for = await self._context.resources.lacking(needed)
        finally:
            placing.cancel()
            self.waiting_for = None
        self._placement = msgpack.decode(placing.result(), type=Placement)
        return self._placement

    async def _take_over(self) -> None:
        async with asyncio.timeout(limits.INHERITED_ANSWER_S):
            self._placement = msgpack.decode(await self._actor.place.remote(), type=Placement)

    async def _poll_until_ended(self) -> Report:
        keys = self._context.keys
        while True:
            command: Command = "stop" if self._stopping else "go" if self.started else "wait"
            answer = await self._actor.poll.remote(command, keys.public)
            report = msgpack.decode(keys.decode(answer)[0], type=Report)
            self.started |= report.joined and not self._killed
            if report.stats and self._launch:
                self._context.metrics.worker_reported(self._name, report.stats)
            for output in report.output:
                self._offsets[output.stream] = output.offset
                self._show(output.stream, self._lines[output.stream].feed(output.data))
            if report.ended:
                return report

    async def _exit_for(self, error: Exception) -> WorkerExit:
        if isinstance(error, RayTaskError):
            return WorkerExit(not self.started, repr(error.cause))
        if isinstance(error, RuntimeEnvSetupError):
            detail = _TRACEBACK.sub("", str(error))
            return WorkerExit(True, f"its runtime environment cannot be set up: {detail}")
        if isinstance(error, ActorDiedError):
            detail = " ".join(str(error).split())
            if "connection error code" in detail:  # followed by a paragraph of Ray's guesses
                detail = "its process crashed, was killed, or ran out of memory"
            return WorkerExit(await asyncio.to_thread(self._node_is_alive), detail)
        if isinstance(error, ValueError | TypeError) and self._actor is None:
            return WorkerExit(True, f"Ray refuses its options: {error}", fatal=True)
        return WorkerExit(False, str(error) or repr(error))  # out of reach, and perhaps at work

    async def _finish_output(self, is_complete: bool) -> None:
        """Show the worker's last lines, and delete its files."""
        if self._placement and not is_complete:
            try:
                for stream, data in (await self._last_output(self._placement)).items():
                    self._show(stream, self._lines[stream].feed(data))
            except (RayError, TimeoutError):
                _log.warning("the last output of %s is out of reach", self._name)
        for stream, lines in self._lines.items():
            self._show(stream, lines.finish())

    async def _last_output(self, placement: Placement) -> dict[int, bytes]:
        if not compat.is_client() and placement.node == ray.get_runtime_context().get_node_id():
            return await asyncio.to_thread(take_last_output, placement.directory, self._offsets)
        if not await asyncio.to_thread(self._node_is_alive):
            raise TimeoutError
        task = _take_last_output.options(label_selector={"ray.io/node-id": placement.node})
        result = task.remote(self._context.pool, placement.directory, self._offsets)
        try:
            found: dict[int, bytes] = await asyncio.wait_for(result, limits.LAST_OUTPUT_TIMEOUT_S)
            return found
        finally:
            ray.cancel(result)

    def _show(self, stream: int, texts: Iterable[str]) -> None:
        pid = self._placement.pid if self._placement else 0
        for text in texts:
            self._context.on_line(Line(self._name, pid, stream == STDERR, text))

    def _kill(self) -> None:
        self._killed = True
        if self._actor is not None:
            with suppress(RayError):
                ray.kill(self._actor)

    def _node_is_alive(self) -> bool:
        """Whether the worker's node is alive. Ray also calls an actor dead if its node is lost."""
        own = self._placement and self._placement.node
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        return any(node["NodeID"] == own and node["Alive"] for node in nodes)


def _with_new_interpreter(runtime_env: dict[str, Any]) -> dict[str, Any] | None:
    """Keep a worker that has a `runtime_env` from being forked, which would not apply it."""
    variables = runtime_env.get("env_vars", {}) | {NO_FORK_VARIABLE: "1"}
    return runtime_env | {"env_vars": variables} if runtime_env else None
