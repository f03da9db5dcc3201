"""The Ray classes that wrap a node's actors. No other part of a node calls Ray.

Each runs its loop in one call of `serve` that never returns. That keeps the loop on the main
thread, which Ray would otherwise wake a hundred times a second, for the interpreter lock each time.

A spec holds secrets, so Ray is given only the path of its file. A node actor reads that at each
start, which is how a restart brings in a new configuration.
"""

import asyncio
import gc
import logging
import os
import resource
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import inf
from pathlib import Path
from time import monotonic
from typing import Any, NoReturn

import psutil
import ray
import uvloop

from jetray.actors import actor, limits, logs
from jetray.actors.node import node
from jetray.actors.ray import compat
from jetray.actors.replica.syncer import best_syncer
from jetray.actors.resources.idle_heap import IdleHeap
from jetray.actors.spec import ActorSpec, NodeSpec, load_spec, save_spec
from jetray.link.directory import ActorKind

NAMESPACE = "jetray"

_log = logging.getLogger(__name__)
_OnKindChanged = Callable[[ActorKind], None]


def serve_after_init() -> Any:
    """Have Ray call the current actor's `serve` once its constructor has returned.

    The call needs retries, since Ray drops a call to an actor that it counts as restarting, as it
    does until the constructor returns.
    """
    return ray.get_runtime_context().current_actor.serve.options(max_task_retries=-1).remote()


class RayNodeActor:
    """Runs a node actor in a Ray worker. Ray restarts it whenever it exits."""

    def __init__(self, spec: str) -> None:
        self._spec = load_spec(Path(spec))
        serve_after_init()

    def serve(self) -> None:
        async def run(_: _OnKindChanged) -> None:
            try:
                restart = await node.run_node(self._spec, RayLauncher())
            except Exception:
                _log.exception("the node actor has failed")
                await asyncio.sleep(limits.RESTART_PAUSE_S)
                os._exit(1)
            if not restart:  # Ray would restart it, so whoever stopped it ends it
                await asyncio.Event().wait()

        _serve(self._spec, "node", run)


class RayActor:
    """Runs any other actor in a Ray worker. Its node actor replaces it if it dies."""

    def __init__(self, actor_id: str, node_id: str, spec: str) -> None:
        self._spec = ActorSpec(actor_id, node_id, load_spec(Path(spec)))
        serve_after_init()

    def serve(self) -> None:
        async def run(on_kind_changed: _OnKindChanged) -> None:
            await actor.Actor(self._spec, best_syncer(), on_kind_changed, _die).run()

        _serve(self._spec.node, "spare", run)


_RemoteNodeActor: Any = ray.remote(num_cpus=0, max_restarts=-1)(RayNodeActor)
_RemoteActor: Any = ray.remote(num_cpus=0)(RayActor)  # its node replaces it sooner than Ray could


def start_node(spec: Path, name: str, ray_node: str) -> None:
    """Start a node actor on a Ray node, from the spec in a file."""
    _RemoteNodeActor.options(**_pinned(name, ray_node)).remote(str(spec))


class RayLauncher:
    """The `Launcher` that starts Ray actors.

    It calls Ray from a thread, since a call blocks for as long as the head is away.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "jetray-launch")
        self._ray_node = ray.get_runtime_context().get_node_id()
        self._saved = False
        self._sample = (-inf, 0.0)  # a time, and how long all cores had been idle by then
        self._idle_since_s = inf  # since when a core has been idle in every sample

    def launch(self, spec: ActorSpec) -> None:
        self._thread.submit(self._launch, spec)

    def has_idle_core(self) -> bool:
        now_s, (then_s, idle_then_s) = monotonic(), self._sample
        window_s = now_s - then_s
        if window_s < limits.TICK_S / 2:
            return False
        idle_s = psutil.cpu_times().idle
        self._sample = now_s, idle_s
        was_idle = window_s < 2 * limits.TICK_S and idle_s - idle_then_s >= window_s
        self._idle_since_s = min(self._idle_since_s, then_s) if was_idle else inf
        return now_s - self._idle_since_s >= limits.IDLE_WINDOW_S

    def _launch(self, spec: ActorSpec) -> None:
        try:
            path = Path(spec.node.run_dir, "actors.spec")
            if not self._saved:
                save_spec(path, spec.node)
                self._saved = True
            options = _pinned(f"{spec.node.name}/{spec.id}", self._ray_node)
            _RemoteActor.options(**options).remote(spec.id, spec.node_id, str(path))
        except Exception:
            _log.exception("Ray could not start an actor")


def _pinned(name: str, ray_node: str) -> dict[str, Any]:
    """Return the options of an actor that is named, outlives its creator, and never moves."""
    placement = {"lifetime": "detached", "label_selector": {"ray.io/node-id": ray_node}}
    return {"name": f"{name}@{ray_node}", "namespace": NAMESPACE, **placement}


def _die(error: BaseException) -> NoReturn:
    _log.error("the actor has failed", exc_info=error)
    os._exit(1)


def _serve(
    spec: NodeSpec, kind: ActorKind, run: Callable[[_OnKindChanged], Coroutine[Any, Any, None]]
) -> NoReturn:
    """Set up the process, run an actor's loop, and exit, which needs no help from the head."""

    def on_kind_changed(kind: ActorKind) -> None:
        if kind == "spare" and formatter.actor != kind:
            asyncio.get_running_loop().call_later(limits.TICK_S, gc.collect)  # its old replicas
        formatter.set_actor(kind)
        compat.set_process_title(f"ray::jetray.{kind} {spec.name}")

    async def main() -> None:
        IdleHeap().start()
        await run(on_kind_changed)

    try:
        Path(spec.data_dir).mkdir(0o700, parents=True, exist_ok=True)
        formatter = logs.start(Path(spec.data_dir), spec.config.log, spec.name, kind)
        on_kind_changed(kind)
        _tune_process()
        uvloop.run(main())
    except BaseException as error:
        _die(error)
    os._exit(0)


def _tune_process() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        wanted = limits.OPEN_FILES_WANTED if most == resource.RLIM_INFINITY else most
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))
    with suppress(OSError):  # Ray offers its workers to the out-of-memory killer first
        Path("/proc/self/oom_score_adj").write_text("0")
    gc.freeze()
    gc.set_threshold(*limits.GC_THRESHOLDS)
