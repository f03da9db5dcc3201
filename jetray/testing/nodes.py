"""A cluster whose actors are asyncio tasks in this process, with real sockets and files.

The actors are the ones that Ray runs. Only their launcher differs.
"""

import asyncio
import logging
import shutil
import tempfile
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from jetray.actors.actor import Actor
from jetray.actors.data_dir import bootstrap
from jetray.actors.node.node import Node, run_node
from jetray.actors.ports import reserve_port
from jetray.actors.replica.syncer import Syncer
from jetray.actors.spec import ActorSpec, NodeSpec
from jetray.config.schema import Config

POLL_S = 0.002
START_TIMEOUT_S = 60

OnLaunch = Callable[[Actor], None]  # gets each actor before it runs

_log = logging.getLogger(__name__)


class TaskLauncher:
    """The `Launcher` of one node, which runs its actors as tasks."""

    def __init__(
        self,
        spec: NodeSpec,
        syncer: Syncer,
        failures: list[BaseException],
        on_launch: OnLaunch = lambda actor: None,
    ) -> None:
        """Each exception that ends an actor is added to `failures`."""
        self.spec = spec
        self.node: Node | None = None
        self.actors: dict[str, Actor] = {}
        self.tasks: dict[str, asyncio.Task[bool | None]] = {}  # by actor id, or "node"
        self._syncer = syncer
        self._failures = failures
        self._on_launch = on_launch

    def boot(self, version: str = "") -> None:
        """Start the node actor, which launches the others. By default it finds its version."""
        self.node = None
        self._run("node", run_node(self.spec, self, partial(setattr, self, "node"), version))

    def launch(self, spec: ActorSpec) -> None:
        actor = self.actors[spec.id] = Actor(spec, self._syncer)
        self._on_launch(actor)
        self._run(spec.id, actor.run())

    def has_idle_core(self) -> bool:
        return True

    async def kill(self, names: list[str]) -> None:
        """End these actors at once, as a crash would."""
        tasks = [self.tasks[name] for name in names]
        for actor in [self.node if name == "node" else self.actors[name] for name in names]:
            if actor is not None:
                actor.scope.ended = True  # so that no actor reacts to another's death
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks)

    def _run(self, name: str, work: Coroutine[Any, Any, bool | None]) -> None:
        def ended(task: asyncio.Task[bool | None]) -> None:
            del self.tasks[name]
            self.actors.pop(name, None)
            if name == "node":
                self.node = None
            if task.cancelled():
                return
            if error := task.exception():
                _log.error("an actor of %s failed", self.spec.name, exc_info=error)
                self._failures.append(error)
            elif task.result():  # a node actor that asks to start again
                self.boot()

        self.tasks[name] = asyncio.create_task(work)
        self.tasks[name].add_done_callback(ended)


class TaskCluster:
    """Starts and ends the nodes of a cluster on loopback, with their data in `directory`."""

    def __init__(
        self,
        directory: Path,
        config: Config,
        syncer: Syncer,
        on_launch: OnLaunch = lambda actor: None,
    ) -> None:
        self.launchers: list[TaskLauncher] = []
        self._failures: list[BaseException] = []
        self._syncer = syncer
        self._on_launch = on_launch
        self._directory = directory
        self._config = config
        self._resources = ExitStack()
        self._resources.callback(syncer.close)
        self._run_dir = Path(
            tempfile.mkdtemp(prefix="jetray-", dir=bootstrap.short_temp_directory())
        )
        self._resources.callback(shutil.rmtree, self._run_dir)
        self._link_ports: list[int] = []

    @property
    def running(self) -> list[TaskLauncher]:
        return [launcher for launcher in self.launchers if "node" in launcher.tasks]

    async def start(self, nodes: int, first_port: int = 0, version: str = "") -> None:
        """Start the nodes, and wait until they are ready. With no port, each takes a free one."""
        self._identity = bootstrap.load_or_create_cluster(self._directory, nodes)
        for index in range(nodes):
            self.add_node(first_port and first_port + index).boot(version)
        await self.ready()

    def add_node(self, port: int) -> TaskLauncher:
        """Prepare one more node, which `boot` then starts."""
        port = self.reserve_port(port)
        self._link_ports.append(self.reserve_port(0))
        index, data, run = len(self.launchers), self._directory, self._run_dir
        spec = bootstrap.local_spec(
            index, data, run, self._identity, self._config, port, self._link_ports
        )
        self.launchers.append(TaskLauncher(spec, self._syncer, self._failures, self._on_launch))
        return self.launchers[-1]

    def reserve_port(self, port: int) -> int:
        """Reserve a port, or any free one if it is 0, until the cluster closes."""
        return reserve_port(bootstrap.LOOPBACK, port, self._resources)

    async def ready(self) -> None:
        await self.until(lambda: all(map(self._is_ready, self.running)), "ready")

    async def until(self, condition: Callable[[], bool], what: str) -> None:
        """Wait for a condition, or raise the failure of an actor."""
        try:
            async with asyncio.timeout(START_TIMEOUT_S):
                while not condition():
                    self.raise_failure()
                    await asyncio.sleep(POLL_S)
        except TimeoutError:
            raise TimeoutError(f"the nodes are not {what} after {START_TIMEOUT_S} s") from None

    async def crash(self, launchers: list[TaskLauncher]) -> None:
        """End every actor of these nodes at once."""
        while any(each.tasks for each in launchers):
            await asyncio.gather(*(each.kill(list(each.tasks)) for each in launchers))

    async def close(self) -> None:
        await self.crash(self.launchers)
        self._resources.close()

    def raise_failure(self) -> None:
        """Raise the first exception that has ended an actor since the last call, if any."""
        if self._failures:
            first = self._failures[0]
            self._failures.clear()
            raise first

    def _is_ready(self, launcher: TaskLauncher) -> bool:
        """Whether a node has joined, and its gateways know meta's leader and one another."""
        if not (launcher.node and launcher.node.ready and launcher.node.pool.spares_ready):
            return False
        gateways = [each.gateway.status() for each in launcher.actors.values() if each.gateway]
        others = len(self.running) * self._config.actors.gateways - 1
        return bool(gateways) and all(each.routes and each.peers >= others for each in gateways)
