"""The Ray actor that runs a pool's `Controller`, on the machine that has its directory.

Ray is given only the directory's path, and restarts the actor whenever it dies. Its workers are
detached too, so they go on with their messages meanwhile. The next controller replaces them.
"""

import asyncio
import hashlib
import logging
import os
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import ray
import uvloop

from jetray.actors.hosts.ray_client import living_raylets
from jetray.actors.ray import compat
from jetray.actors.ray.ray_actors import serve_after_init
from jetray.workers.pools import limits
from jetray.workers.pools.actor import Setup, ray_redactor
from jetray.workers.pools.deployed.controller import Controller
from jetray.workers.pools.deployed.directory import PoolDirectory, Version
from jetray.workers.pools.deployed.log import PoolLog
from jetray.workers.pools.deployed.running_version import Launcher
from jetray.workers.pools.environment import Redactor
from jetray.workers.pools.handle import Launch, PoolContext, RayWorkerHandle
from jetray.workers.pools.metrics import PoolMetrics
from jetray.workers.pools.resources import lacking
from jetray.workers.pools.saved_settings import SavedSettings
from jetray.workers.settings import Settings, WorkerError

NAMESPACE = "jetray-pools"  # apart from the broker's, whose actors no pool may touch

_log = logging.getLogger(__name__)


class PoolController:
    """Runs the `Controller`, and ends itself for good once the pool has stopped."""

    def __init__(self, path: str) -> None:
        self._directory = PoolDirectory(Path(path).parent, Path(path).name)
        serve_after_init()

    def serve(self) -> None:
        redactor = ray_redactor()
        log = PoolLog(self._directory.log, redactor)
        logging.getLogger("jetray").handlers = [log]
        logging.getLogger("jetray").setLevel(logging.INFO)
        compat.set_process_title(f"ray::jetray.pool {self._directory.name}")
        context = ray.get_runtime_context()
        try:
            if self._directory.path.is_dir():
                with self._directory.locked("controller"):
                    if context.was_current_actor_reconstructed:
                        _log.warning("the pool's controller had died, and Ray has restarted it")
                    uvloop.run(_control(self._directory, redactor, log))
                    _log.info("the pool has stopped")
            ray.kill(context.current_actor)
        except BaseException as error:
            _log.exception("the pool's controller has failed, and Ray will restart it")
            if candidate := self._directory.candidate():
                reason = redactor.redact(f"the pool's controller has failed: {error!r}")
                self._directory.refuse(candidate, reason)
        finally:
            time.sleep(limits.RETRY_S)
            os._exit(1)


_PoolController: Any = ray.remote(num_cpus=0, max_restarts=-1)(PoolController)


async def _control(directory: PoolDirectory, redactor: Redactor, log: PoolLog) -> None:
    pool = pool_id(directory)
    metrics, inherited = PoolMetrics(directory.name), _actors(pool, "worker")
    lost = [name for name in directory.status().members if name not in inherited]
    async with asyncio.TaskGroup() as background:
        killing = background.create_task(_kill_on_request(directory, pool))
        async with asyncio.TaskGroup() as tasks:
            context = PoolContext(pool, tasks, metrics, redactor, log.add_output)
            launcher = partial(_launcher, context)
            tasks.create_task(Controller(directory, launcher, _fits, metrics, redactor).run(lost))
            for name, actor in inherited.items():
                tasks.create_task(RayWorkerHandle(context, name, actor).ended())
        killing.cancel()


async def _kill_on_request(directory: PoolDirectory, pool: str) -> None:
    while True:
        await asyncio.sleep(limits.STEP_S)
        if directory.is_requested("kill") and not directory.is_deployed:
            kill_actors(pool, "worker")


def _launcher(context: PoolContext, version: Version, code: bytes) -> Launcher:
    environment = version.environment

    def launch(name: str, settings: Settings) -> RayWorkerHandle:
        context.redactor.add(settings.login.token or "")
        setup = Setup(SavedSettings.of(settings), environment.variables, "merged", unpack=True)
        options = _detached(f"{context.pool}/worker/{name}")
        origin = Launch(version.handler, setup, code, environment.runtime_env, options)
        return RayWorkerHandle(context, name, origin)

    return launch


def _fits(version: Version) -> bool:
    return not lacking(version.settings.resources, [each["Resources"] for each in living_raylets()])


def start(directory: PoolDirectory) -> None:
    """Start a pool's controller on this machine, unless it has one here.

    One that was on this machine's earlier raylet is killed.
    """
    own = ray.get_runtime_context().get_node_id()
    pool = pool_id(directory)
    controllers = _actors(pool, "controller")
    if not controllers and directory.is_locked("controller"):  # machines may share the directory
        for name in _names(f"{_directory_id(directory)}@"):
            if (host := name.partition("/")[0]) != pool.rpartition("@")[2]:
                raise WorkerError(
                    f"the pool {directory.name} was deployed from {host}; run this command there"
                )
    for node, actor in controllers.items():
        if node != own:
            ray.kill(actor)
    _PoolController.options(
        label_selector={"ray.io/node-id": own},
        get_if_exists=True,
        **_detached(f"{pool}/controller/{own}"),
    ).remote(str(directory.path))


def pool_id(directory: PoolDirectory) -> str:
    """Return what the names of a pool's actors begin with.

    It stands for this machine and the directory, since others may use the same name on this Ray.
    """
    own = ray.get_runtime_context().get_node_id()
    hosts = {each["NodeID"]: each["NodeManagerAddress"] for each in living_raylets()}
    return f"{_directory_id(directory)}@{hosts[own]}"


def _directory_id(directory: PoolDirectory) -> str:
    digest = hashlib.sha256(os.fsencode(directory.path.resolve())).hexdigest()
    return f"{directory.name}.{digest[:16]}"


def kill_actors(pool: str, kind: str) -> int:
    """Kill the actors of one kind that have a `pool_id`, and return how many there were."""
    actors = _actors(pool, kind)
    for actor in actors.values():
        ray.kill(actor)
    return len(actors)


def _actors(pool: str, kind: str) -> dict[str, Any]:
    """Return a pool's controllers by their Ray nodes, or its workers by their names."""
    prefix, found = f"{pool}/{kind}/", {}
    for name in _names(prefix):
        with suppress(ValueError):  # it has just ended
            found[name] = ray.get_actor(prefix + name, NAMESPACE)
    return found


def _names(prefix: str) -> list[str]:
    """List what follows a prefix in the names of pools' actors."""
    listed: Any = ray.util.list_named_actors(all_namespaces=True)
    names = [each["name"] for each in listed if each["namespace"] == NAMESPACE]
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def _detached(name: str) -> dict[str, Any]:
    return {"name": name, "namespace": NAMESPACE, "lifetime": "detached"}
