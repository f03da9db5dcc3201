"""The broker that a test starts: a cluster in one thread, with a clock that the test can advance.

It differs from `jetray up` only where that would slow a test, or disturb the test's process.
"""

import asyncio
import os
import resource
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from functools import partial
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from msgspec.structs import replace

from jetray.actors.actor import Actor
from jetray.actors.data_dir.bootstrap import LOCAL_NODES, LOOPBACK
from jetray.actors.replica.syncer import Done
from jetray.config import config_file
from jetray.config.schema import Config
from jetray.login import Login
from jetray.testing import draining
from jetray.testing.draining import DrainResult
from jetray.testing.loop import LoopThread
from jetray.testing.nodes import TaskCluster
from jetray.workers.effects import Duration, nanoseconds
from jetray.workers.message import Handler
from jetray.workers.settings import Settings

MAX_NODES = 5  # a stream has no more replicas
MAX_AHEAD = timedelta(days=50 * 365)  # further on, float seconds are too coarse for timers
IDLE_TIMEOUT_S = 30.0
OPEN_FILES = 8192  # the least that the process's limit is raised to, as far as the system allows
_NEVER_S = 2 * MAX_AHEAD.total_seconds()


class Broker:
    """A jetray cluster in this process, on free loopback ports, with temporary data.

    Use it in a `with` block. It runs in a thread of its own, so blocking clients, subprocesses and
    any event loop can use it. `config` is a configuration file's path, or its YAML as a `str`.
    """

    def __init__(self, *, nodes: int = LOCAL_NODES, config: str | os.PathLike[str] = "") -> None:
        if not 1 <= nodes <= MAX_NODES:
            raise ValueError(f"nodes must be from 1 to {MAX_NODES}, not {nodes}")
        self._config = _for_tests(_read(config))
        self._nodes = nodes
        self._ahead_ns = 0
        self._resources = ExitStack()
        self._started: tuple[LoopThread, TaskCluster] | None = None

    def __enter__(self) -> Self:
        if self._started:
            raise RuntimeError("the broker is running already")
        self._ahead_ns = 0
        _raise_open_file_limit()
        with ExitStack() as resources:
            directory = resources.enter_context(TemporaryDirectory(prefix="jetray-test-"))
            resources.callback((thread := LoopThread()).close)
            cluster = TaskCluster(Path(directory), self._config, _SkippingSyncer(), self._on_launch)
            resources.callback(cluster.raise_failure)
            resources.callback(lambda: thread.submit(cluster.close()).result())
            thread.submit(cluster.start(self._nodes, version=metadata.version("jetray"))).result()
            self._started, self._resources = (thread, cluster), resources.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        """Stop the broker, and delete its data. Raises any exception that ended an actor."""
        self._started = None
        self._resources.close()

    @property
    def url(self) -> str:
        """The first node's URL, for any NATS client."""
        return self.urls[0]

    @property
    def urls(self) -> list[str]:
        """Every node's URL."""
        return [f"nats://{LOOPBACK}:{each.spec.client_port}" for each in self._running[1].launchers]

    @property
    def now(self) -> datetime:
        """The time by the broker's clock."""
        return datetime.now(UTC) + timedelta(microseconds=self._ahead_ns // 1000)

    async def advance(self, duration: Duration) -> None:
        """Move the broker's clock forward by some seconds or a `timedelta`, in one jump.

        What clients have sent is handled first. When this returns, what came due has been done.
        """
        step_ns, thread = nanoseconds(duration, "the duration", zero_allowed=True), self._running[0]
        if (self._ahead_ns + step_ns) / 1e9 > MAX_AHEAD.total_seconds():
            raise ValueError("a broker's clock can be at most 50 years ahead of the real one")
        try:
            async with asyncio.timeout(IDLE_TIMEOUT_S):
                await thread.idle(then=partial(self._jump, step_ns))
                await thread.idle()
        except TimeoutError:
            raise TimeoutError(
                f"the broker was busy for {IDLE_TIMEOUT_S:g} s: pause its clients to advance it"
            ) from None

    async def drain(
        self,
        handler: Handler | str,
        *,
        stream: str,
        group: str,
        batch: int = 0,
        concurrency: int | None = None,
        login: Login | None = None,
        raise_errors: bool = True,
        timeout_s: float | None = 30.0,
    ) -> DrainResult:
        """Run a worker's handler on the caller's event loop, until its group is drained.

        Its acks, values, outputs and dead letters have then taken effect. An error of the handler
        is raised here, unless `raise_errors` is false: the message is then retried at once.
        """
        settings = Settings(
            stream=stream,
            group=group,
            servers=[self.url],
            login=login or Login(token=self._config.token or None),
            batch=batch,
            concurrency=concurrency,
            retry_s=0,
        )
        return await draining.drain(self._running[0], handler, settings, raise_errors, timeout_s)

    @property
    def _running(self) -> tuple[LoopThread, TaskCluster]:
        if self._started is None:
            raise RuntimeError("the broker is not running: use it in `with Broker() as broker:`")
        return self._started

    def _on_launch(self, actor: Actor) -> None:
        actor.replicas.set_clock_ahead(self._ahead_ns)
        actor.replicas.host.on_discard = None  # the sweeper would steer the test's own collector

    def _jump(self, step_ns: int) -> None:
        self._ahead_ns += step_ns
        for launcher in self._running[1].launchers:
            for actor in launcher.actors.values():
                actor.replicas.set_clock_ahead(self._ahead_ns)


class _SkippingSyncer:
    """A `Syncer` that does not wait for the disk, since the files end with the broker."""

    def sync(self, descriptor: int, done: Done) -> None:
        asyncio.get_running_loop().call_soon(done, None)

    def close(self) -> None:
        """Do nothing: it holds nothing."""


def _raise_open_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _read(config: str | os.PathLike[str]) -> Config:
    if not isinstance(config, str):
        return config_file.load(Path(config))
    if config.endswith((".yaml", ".yml")) and ":" not in config:
        raise config_file.ConfigError(f"a str is read as YAML: pass {config} as a pathlib.Path")
    return config_file.parse(config)


def _for_tests(config: Config) -> Config:
    """Return the config with few actors, no monitoring, and no node that a jump makes silent."""
    return replace(
        config,
        monitor_port_offset=0,
        actors=replace(config.actors, gateways=1, stream_actors=1, consumer_actors=1, spares=2),
        meta=replace(config.meta, offline_s=_NEVER_S, node_grace_s=_NEVER_S),
    )
