"""The entry point that users run: a pool of worker actors for one handler and one group.

Importing this module does not import Ray.
"""

import asyncio
import signal
import sys
import threading
from functools import partial

from jetray.workers import group_client
from jetray.workers.handler import check_handler
from jetray.workers.message import Handler
from jetray.workers.pools.supervisor import PoolSupervisor
from jetray.workers.settings import Settings, WorkerError


class Pool:
    """Runs `handler` on a group's messages, in Ray actors that end with this process.

    The handler is a plain or async function of one `Message`, or a class with such a `__call__`,
    of which each worker makes one instance. Returning acks the message, raising `Reject` gives it
    up, and raising anything else retries it. Call `ray.init` first.
    """

    def __init__(self, handler: Handler, settings: Settings) -> None:
        check_handler(handler)
        self._handler = handler
        self._settings = settings

    def run(self) -> None:
        """Serve until SIGINT or SIGTERM, then finish the work in hand. A second one ends it."""
        asyncio.run(self._serve_until_signalled())

    async def serve(self, stop: asyncio.Event) -> None:
        """Serve until `stop` is set, then finish the work in hand."""
        # Left to itself, Ray would start a head that looks for a cloud's metadata service.
        if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
            raise WorkerError("call ray.init() before running a pool")
        from jetray.workers.pools.actor import RayWorkerHandle

        launch = partial(RayWorkerHandle, self._handler, self._settings)
        async with group_client.connect(self._settings, f"{self._settings.group}-pool") as group:
            await PoolSupervisor(group, launch).run(stop)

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
