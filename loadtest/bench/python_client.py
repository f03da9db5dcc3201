"""The workloads of loadtest/clients/load that also run on nats-py, in this process."""

import asyncio
import json
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack

import nats
from nats.aio.client import Client

from loadtest.bench.case import Case, RunError, Sample
from loadtest.client import TIMEOUT_S

STREAM = "LOAD"
CONSUMER = "C"
SUBJECTS = 100
EVENTS = 3  # messages in a batch of `events`
WINDOW = 1000
PULL_BATCH = 500


class Run:
    """One run of a case: its connections, its clock and its latencies. A method is a workload."""

    def __init__(
        self, urls: Sequence[str], case: Case, before_start: Callable[[], Awaitable[None]]
    ) -> None:
        self.connections = AsyncExitStack()
        self.began_s = 0.0
        self.latencies_s: list[float] = []
        self._urls = urls
        self._case = case
        self._before_start = before_start
        self._payload = b"x" * case.size_bytes

    async def service(self) -> None:
        contexts = [each.jetstream(timeout=TIMEOUT_S) for each in await self._connect_many()]

        async def publish(worker: int, n: int) -> None:
            headers = self._headers({"Nats-Msg-Id": str(n)})
            await contexts[worker].publish(f"{STREAM}.order.{n}", self._payload, headers=headers)

        await self._time_with_consumer(publish, self._case.messages)

    async def events(self) -> None:
        clients = await self._connect_many()
        last_seq = [0] * len(clients)

        async def commit(worker: int, n: int) -> None:
            client, prefix, payload = clients[worker], f"{STREAM}.{worker}.", self._payload
            first, second, third = (
                {"Nats-Batch-Id": f"b{n}", "Nats-Batch-Sequence": str(position + 1)}
                for position in range(EVENTS)
            )
            first["Nats-Expected-Last-Subject-Sequence"] = str(last_seq[worker])
            first["Nats-Expected-Last-Subject-Sequence-Subject"] = prefix + "*"
            third["Nats-Batch-Commit"] = "1"
            answer = await client.request(
                prefix + "1", payload, TIMEOUT_S, headers=self._headers(first)
            )
            if answer.data:
                raise RunError(f"a batch was refused: {answer.data!r}")
            await client.publish(prefix + "2", payload, headers=self._headers(second))
            answer = await client.request(
                prefix + "3", payload, TIMEOUT_S, headers=self._headers(third)
            )
            if (ack := json.loads(answer.data)).get("count") != EVENTS:
                raise RunError(f"a batch was refused: {ack}")
            last_seq[worker] = ack["seq"]

        await self._time_with_consumer(commit, EVENTS * self._case.messages)

    async def queue(self) -> None:
        consumers = [
            await client.jetstream().pull_subscribe_bind(CONSUMER, STREAM)
            for client in await self._connect_many()
        ]

        async def work(worker: int, _: int) -> None:
            [job] = await consumers[worker].fetch(1, TIMEOUT_S)
            self._check_payload(job.data)
            await job.ack_sync(TIMEOUT_S)

        await self._time_each(len(consumers), work)

    async def streams(self) -> None:
        js = (await self._connect(0)).jetstream()

        async def publish(_: int, n: int) -> None:
            subject = f"{STREAM}{n % SUBJECTS}.a"
            await (await js.publish_async(subject, self._payload, headers=self._headers({})))

        await self._time_each(WINDOW, publish)

    async def sync(self) -> None:
        js = (await self._connect(0)).jetstream(timeout=TIMEOUT_S)

        async def publish(_: int, n: int) -> None:
            await js.publish(f"{STREAM}.{n % SUBJECTS}", self._payload, headers=self._headers({}))

        await self._time_each(1, publish)

    async def get(self) -> None:
        js = (await self._connect(0)).jetstream(timeout=TIMEOUT_S)

        async def read(_: int, n: int) -> None:
            message = await js.get_last_msg(STREAM, f"{STREAM}.{n % SUBJECTS}", direct=True)
            self._check_payload(message.data)

        await self._time_each(1, read)

    async def _connect(self, node: int) -> Client:
        client = await nats.connect(self._urls[node % len(self._urls)], allow_reconnect=False)
        return await self.connections.enter_async_context(client)

    async def _connect_many(self) -> list[Client]:
        return [await self._connect(1 + n) for n in range(self._case.clients)]

    def _headers(self, headers: dict[str, str]) -> dict[str, str] | None:
        if self._case.trace_header:
            trace, span = random.getrandbits(128), random.getrandbits(64)
            headers["traceparent"] = f"00-{trace:032x}-{span:016x}-01"
        return headers or None

    def _check_payload(self, data: bytes | None) -> None:
        if data != self._payload:
            raise RunError(f"expected the payload, and got {data!r:.200}")

    async def _time_each(
        self,
        workers: int,
        operation: Callable[[int, int], Awaitable[None]],
        *others: Callable[[], Awaitable[None]],
    ) -> None:
        """Start the clock, and deal the operations out to the workers. `others` run meanwhile."""

        async def work(worker: int) -> None:
            for n in range(worker, self._case.messages, workers):
                start_s = time.perf_counter()
                await operation(worker, n)
                self.latencies_s.append(time.perf_counter() - start_s)

        await self._before_start()
        self.began_s = time.perf_counter()
        await asyncio.gather(*(other() for other in others), *map(work, range(workers)))

    async def _time_with_consumer(
        self, operation: Callable[[int, int], Awaitable[None]], total: int
    ) -> None:
        consumer = await (await self._connect(0)).jetstream().pull_subscribe_bind(CONSUMER, STREAM)

        async def consume() -> None:
            left = total
            while left:
                for message in await consumer.fetch(min(left, PULL_BATCH), TIMEOUT_S):
                    self._check_payload(message.data)
                    left -= 1
                    await (message.ack() if left else message.ack_sync(TIMEOUT_S))

        await self._time_each(self._case.clients, operation, consume)


WORKLOADS = {
    "service": Run.service,
    "events": Run.events,
    "queue": Run.queue,
    "streams": Run.streams,
    "sync": Run.sync,
    "get": Run.get,
    "get-local": Run.get,
}


async def run(
    urls: Sequence[str], case: Case, before_start: Callable[[], Awaitable[None]]
) -> Sample:
    """Connect, await `before_start`, and time the case's workload."""
    this = Run(urls, case, before_start)
    async with this.connections:
        await WORKLOADS[case.workload](this)
        per_s = case.messages / (time.perf_counter() - this.began_s)
    ordered, count = sorted(this.latencies_s), len(this.latencies_s)
    return Sample(per_s, ordered[count // 2] * 1e6, ordered[count * 99 // 100] * 1e6)
