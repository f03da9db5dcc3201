"""One process's share of a Locust run: its connections, its readers and their observations.

nats-py needs asyncio and Locust needs gevent, so one event loop runs in a greenlet of its own, and
users hand it their coroutines.
"""

import asyncio
import functools
import threading
import time
import uuid
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from nats.aio.client import Client

from loadtest.scenarios import traffic
from loadtest.scenarios.audit import Observation, Received
from loadtest.scenarios.traffic import Producer, Reader, Settings

T = TypeVar("T")
# Takes a kind, a name, the seconds that it took, and its error if it failed.
Timing = Callable[[str, str, float, Exception | None], None]


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def call(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine to its end, even if the user that waits for it is stopped."""
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result()


class Session:
    """Opens the users' connections, times their operations, and drains at the end of the run."""

    def __init__(self, settings: Settings, timing: Timing) -> None:
        self.settings = settings
        self._timing = timing
        self._name = uuid.uuid4().hex
        self._observations: list[Observation] = []
        self._clients: list[Client] = []
        self._readers: list[Reader] = []
        self._reading: list[asyncio.Task[None]] = []
        self._in_flight: set[asyncio.Task[Any]] = set()
        self._finishing: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Start this process's readers. It reads its own events, so latency uses one clock."""
        client = await self.connect()
        events = Reader(client, traffic.EVENTS, self._name, self._on_event)
        jobs = Reader(client, traffic.JOBS, traffic.WORKERS, self._on_job)
        keyed = Reader(client, traffic.KEYED, traffic.WORKERS, self._on_keyed)
        await events.create(f"locust.events.{self._name}.*")
        await jobs.create("locust.jobs.>")
        await keyed.create("locust.keyed.>")
        self._readers = [events, jobs, keyed]
        self._reading += [asyncio.create_task(reader.run()) for reader in self._readers]
        await traffic.serve_echoes(client)

    async def connect(self) -> Client:
        client = await traffic.connect(self.settings)
        self._clients.append(client)
        return client

    def event_producer(self, client: Client, *, batched: bool) -> Producer:
        batch_size = self.settings.batch_size if batched else None
        return Producer(client, f"locust.events.{self._name}", self.settings.size_bytes, batch_size)

    def job_producer(self, client: Client) -> Producer:
        return Producer(client, "locust.jobs", self.settings.size_bytes)

    async def add_worker(self, client: Client) -> None:
        worker = Reader(client, traffic.JOBS, traffic.WORKERS, self._on_job)
        self._reading.append(asyncio.create_task(worker.run()))

    def keyed_producer(self, client: Client) -> Producer:
        return Producer(client, "locust.keyed", self.settings.size_bytes)

    async def add_member(self, client: Client) -> None:
        member = Reader(client, traffic.KEYED, traffic.WORKERS, self._on_keyed)
        self._reading.append(asyncio.create_task(member.run()))

    async def timed(
        self, kind: str, name: str, act: Callable[[], Awaitable[Observation | None]]
    ) -> None:
        if self._finishing:
            await asyncio.sleep(traffic.RETRY_PAUSE_S)
            return
        task = asyncio.current_task()
        assert task is not None
        self._in_flight.add(task)
        task.add_done_callback(self._in_flight.discard)
        start, failure = time.perf_counter(), None
        try:
            if observation := await act():
                self._observations.append(observation)
        except Exception as error:
            failure = error
        self._timing(kind, name, time.perf_counter() - start, failure)

    def pop_observations(self) -> list[Observation]:
        observations, self._observations = self._observations, []
        return observations

    async def finish(self) -> None:
        """Sends no more, lets what was sent arrive, and disconnects."""
        self._finishing = self._finishing or asyncio.create_task(self._finish())
        await self._finishing

    async def _finish(self) -> None:
        await asyncio.gather(*self._in_flight)
        await asyncio.gather(*(reader.drain() for reader in self._readers))
        for task in self._reading:
            task.cancel()
        if self._reading:
            await asyncio.wait(self._reading)
        await asyncio.gather(*(client.close() for client in self._clients))
        for task in self._reading:
            if not task.cancelled():
                task.result()

    def _on_event(self, observation: Received, age_s: float) -> None:
        self._observations.append(observation)
        if (observation.number + 1) % observation.batch_size == 0:
            self._timing(
                "publish" if observation.batch_size == 1 else "batch", "delivered", age_s, None
            )

    def _on_job(self, observation: Received, age_s: float) -> None:
        self._observations.append(observation)
        self._timing("job", "delivered", age_s, None)

    def _on_keyed(self, observation: Received, age_s: float) -> None:
        self._observations.append(observation)
        self._timing("keyed", "delivered", age_s, None)
