"""The entry point that users run: a pool of worker actors for one handler and one group.

Importing this module does not import Ray.
"""

import asyncio
import inspect
import logging
import signal
import sys
import sysconfig
import threading
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import msgpack

from jetray.workers import group_client
from jetray.workers.handler import check_handler
from jetray.workers.message import Handler
from jetray.workers.pools.code import Code, copy_sources
from jetray.workers.pools.environment import make_environment
from jetray.workers.pools.output import Line
from jetray.workers.pools.saved_settings import SavedSettings
from jetray.workers.pools.supervisor import PoolSupervisor
from jetray.workers.settings import Settings, WorkerError

_log = logging.getLogger(__name__)


class Pool:
    """Runs `handler` on a group's messages, in Ray actors that end with this process.

    The handler is a plain or async function of one `Message`, or a class with such a `__call__`,
    of which each worker makes one instance. It may also be named as `"module:name"`, and then only
    the workers import it. Returning acks the message, raising `Reject` gives it up, and raising
    anything else retries it. Call `ray.init` first.

    Workers get the variables of `env`, and Ray's `runtime_env`. `metrics` is a `[HOST:]PORT` at
    which to serve Prometheus metrics. `on_output` is called with each line that a worker prints;
    without it, Ray forwards the output. `cwd` is a directory for the workers to run in.
    """

    def __init__(
        self,
        handler: Handler | str,
        settings: Settings,
        *,
        env: Mapping[str, str] | None = None,
        runtime_env: Mapping[str, Any] | None = None,
        metrics: str | None = None,
        on_output: Callable[[Line], None] | None = None,
        cwd: str | Path | None = None,
    ) -> None:
        check_handler(handler)
        self._handler = handler
        self._settings = settings
        self._environment = make_environment(env or {}, runtime_env or {})
        self._metrics_address = metrics
        self._on_output = on_output
        self._cwd = str(cwd or "")

    def run(self) -> None:
        """Serve until SIGINT or SIGTERM, then finish the work in hand. A second one ends it."""
        asyncio.run(self._serve_until_signalled())

    async def serve(self, stop: asyncio.Event) -> None:
        """Serve until `stop` is set, then finish the work in hand."""
        # Left to itself, Ray would start a head that looks for a cloud's metadata service.
        if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
            raise WorkerError("call ray.init() before running a pool")
        try:
            async with asyncio.TaskGroup() as tasks:
                failure = await self._serve(stop, tasks)
        except* WorkerError as errors:
            raise errors.exceptions[0] from None
        if failure:
            raise failure

    async def _serve(self, stop: asyncio.Event, tasks: asyncio.TaskGroup) -> WorkerError | None:
        """Returns its error, which if raised would cancel the fetching of workers' last lines."""
        from jetray.workers.pools.actor import Capture, Setup, ray_redactor
        from jetray.workers.pools.handle import Launch, PoolContext, RayWorkerHandle
        from jetray.workers.pools.metrics import MetricsServer, PoolMetrics, parse_address

        settings, environment = self._settings, self._environment
        pool = f"{settings.stream}.{settings.group}"
        metrics, redactor = PoolMetrics(pool), ray_redactor()
        redactor.add_pool(settings, environment)
        context = PoolContext(pool, tasks, metrics, redactor, self._on_output or (lambda _: None))
        capture: Capture | None = "separate" if self._on_output else None
        setup = Setup(SavedSettings.of(settings), environment.variables, capture, cwd=self._cwd)
        code = msgpack.encode(await asyncio.to_thread(self._copy_code))
        launch = Launch(self._handler, setup, code, environment.runtime_env)
        async with AsyncExitStack() as stack:
            if self._metrics_address:
                stack.push_async_callback((server := MetricsServer(metrics)).close)
                await server.listen(*parse_address(self._metrics_address))
                _log.info("metrics are at %s", server.url)
            connecting = group_client.connect(settings, f"{settings.group}-pool")
            supervisor = PoolSupervisor(
                await stack.enter_async_context(connecting),
                lambda name: RayWorkerHandle(context, name, launch),
                trial=isinstance(self._handler, str),  # nothing else would check it
            )
            metrics.supervisors.append(supervisor)
            try:
                await supervisor.run(stop)
            except WorkerError as error:
                return error
        return None

    def _copy_code(self) -> Code:
        """Copy the sources around the handler, unless Ray has a copy for the workers."""
        of_job = sys.modules["ray"].get_runtime_context().runtime_env
        root = _source_root(self._handler)
        if root is None or "working_dir" in {*of_job, *self._environment.runtime_env}:
            return Code()
        code = copy_sources(root)
        if not code.is_complete:
            _log.warning("%s is too large to copy, so new workers may run later edits", root)
        return code

    async def _serve_until_signalled(self) -> None:
        stop = asyncio.Event()
        serving = asyncio.create_task(self.serve(stop))

        def signalled() -> None:
            if stop.is_set():
                serving.cancel()
            stop.set()

        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, signalled)
        await asyncio.wait([serving])
        if not serving.cancelled():
            serving.result()


def _source_root(handler: Handler | str) -> Path | None:
    """Return the directory that a handler is imported from, unless it is installed."""
    if isinstance(handler, str):
        return Path.cwd()
    while isinstance(handler, partial):
        handler = handler.func
    module = inspect.getmodule(handler)
    if not (module and (file := getattr(module, "__file__", None))):
        return None
    depth = len(module.__package__.split(".")) if module.__package__ else 0
    root = Path(file).absolute().parents[depth]
    installed = map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))
    return None if any(map(root.is_relative_to, installed)) else root
