"""The worker actor, which runs a user's handler as one member of a message group.

A worker takes no message until the pool knows that it has started, so one that has not started may
simply be killed.
"""

import asyncio
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError, RayTaskError

from jetray.workers.handler import UnusableHandler
from jetray.workers.logs import log_as
from jetray.workers.member import join
from jetray.workers.message import Handler
from jetray.workers.pools.supervisor import WorkerExit
from jetray.workers.settings import Settings


class Worker:
    """The Ray actor: joins the group, waits for `go`, and serves until `stop`."""

    def __init__(self, handler: Handler, settings: Settings, name: str) -> None:
        log_as(name)
        self._membership = join(handler, settings, name)  # nothing runs before it is entered
        self._joined = asyncio.Event()
        self._go = asyncio.Event()
        self._stop = asyncio.Event()

    async def serve(self) -> None:
        async with self._membership as member:
            self._joined.set()
            await self._go.wait()
            await member.run(self._stop)

    async def joined(self) -> str:
        """Wait until the member has joined its group, and return the id of its Ray node."""
        await self._joined.wait()
        node: str = ray.get_runtime_context().get_node_id()
        return node

    async def go(self) -> None:
        self._go.set()

    async def stop(self) -> None:
        self._stop.set()


_Worker: Any = ray.remote(Worker)


class RayWorkerHandle:
    """The `WorkerHandle` that launches a `Worker` actor, and reports how it ended."""

    def __init__(self, handler: Handler, settings: Settings, name: str) -> None:
        resources = dict(settings.resources)
        self._actor = _Worker.options(
            num_cpus=resources.pop("CPU", 0),
            num_gpus=resources.pop("GPU", 0),
            memory=resources.pop("memory", None) or None,
            resources=resources,
        ).remote(handler, settings, name)
        self._node: str | None = None
        self._killed = False

    @property
    def started(self) -> bool:
        return self._node is not None

    def stop(self) -> None:
        if self.started:
            self._actor.stop.remote()
        else:
            self._kill()

    async def ended(self) -> WorkerExit:
        serving = asyncio.ensure_future(self._actor.serve.remote())
        joined = asyncio.ensure_future(self._actor.joined.remote())
        try:
            await asyncio.wait([serving, joined], return_when=asyncio.FIRST_COMPLETED)
            if joined.done() and not joined.exception() and not self._killed:
                self._node = joined.result()
                self._actor.go.remote()
            await serving
        except RayTaskError as error:
            # After any other error, its handlers' threads may outlast the kill for a moment.
            unusable = isinstance(error.cause, UnusableHandler)
            return WorkerExit(unusable, str(error.cause), fatal=unusable)
        except ActorDiedError as error:
            exited = await asyncio.to_thread(self._node_is_alive)
            return WorkerExit(exited, " ".join(str(error).split()))
        except RayError as error:  # out of reach, and perhaps still at work
            return WorkerExit(False, str(error))
        else:
            return WorkerExit(True)
        finally:
            joined.cancel()
            self._kill()

    def _kill(self) -> None:
        self._killed = True
        ray.kill(self._actor)

    def _node_is_alive(self) -> bool:
        """Whether the worker's node is alive. Ray also calls an actor dead if its node is lost."""
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        return any(node["NodeID"] == self._node and node["Alive"] for node in nodes)
