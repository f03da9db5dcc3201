"""Measures consumers and message groups that have a large backlog."""

import asyncio
import json
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count

import click
import nats
import nats.errors
import psutil
from nats.aio.client import Client
from nats.aio.msg import Msg

from loadtest.bench.case import wait_for_spares
from loadtest.brokers import JetrayUp, scratch_directory
from loadtest.processes import actors_of
from loadtest.retrying import STREAM_NOT_FOUND, api

HOUR_NS = 3600 * 10**9
FILL_WINDOW = 1000
FEW, MANY = 20, 20_000
STEPS = 400  # of FEW messages each
PROBES = 101
ANSWER_S = 60
ASK_AGAIN_S = 0.25


class Backlog:
    """The stream B, its consumer C, and one client that fills and reads them."""

    def __init__(self, broker: JetrayUp, client: Client, messages: int) -> None:
        self.client = client
        self.messages = messages
        self._broker = broker
        self._inbox = client.new_inbox()
        self._delivered: asyncio.Queue[Msg] = asyncio.Queue()
        self._new_keys = count()

    async def listen(self) -> None:
        async def on_message(message: Msg) -> None:
            if message.reply:
                self._delivered.put_nowait(message)

        await self.client.subscribe(self._inbox, cb=on_message)

    async def recreate(self, *, keyed: bool) -> None:
        await api(self.client, "STREAM.DELETE.B", tolerated=STREAM_NOT_FOUND)
        stream = {"name": "B", "subjects": ["b.>"], "num_replicas": 3}
        await wait_for_spares(self.client, self._broker)  # so that each replica has its own actor
        await api(self.client, "STREAM.CREATE.B", stream)
        config = {
            "durable_name": "C",
            "ack_policy": "explicit",
            "ack_wait": HOUR_NS,
            "max_ack_pending": -1,
            "max_waiting": 2 * MANY,
            "metadata": {"jetray.group.key": "subject"} if keyed else {},
        }
        await wait_for_spares(self.client, self._broker)
        await api(self.client, "CONSUMER.CREATE.B.C", {"stream_name": "B", "config": config})

    async def fill(self, total: int, key_of: Callable[[int], str]) -> None:
        """Publish `total` messages on a bare socket, since nats-py would be the slowest part."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self._broker.ports[0])
        writer.write(b'CONNECT {"verbose":false}\r\nSUB stored 1\r\n')
        stored, payload = 0, "x" * 128
        for first in range(0, total, FILL_WINDOW):
            numbers = range(first, min(first + FILL_WINDOW, total))
            frames = [f"PUB b.{key_of(n)} stored 128\r\n{payload}\r\n" for n in numbers]
            writer.write("".join(frames).encode())
            while stored < (first if numbers.stop < total else total):
                data = await asyncio.wait_for(reader.read(1 << 20), ANSWER_S)
                if not data or b"error" in data:
                    raise RuntimeError(f"publishing failed: {data[:200]!r}")
                stored += data.count(b"}")
        writer.close()

    async def pull(self, batch: int = 1, expires_ns: int = HOUR_NS) -> None:
        body = json.dumps({"batch": batch, "expires": expires_ns}).encode()
        await self.client.publish("$JS.API.CONSUMER.MSG.NEXT.B.C", body, self._inbox)

    async def receive(self, total: int = 1, timeout_s: float = ANSWER_S) -> list[Msg]:
        async with asyncio.timeout(timeout_s):
            return [await self._delivered.get() for _ in range(total)]

    async def delay(self, total: int) -> None:
        """Nak `total` messages, each with a delay of its own."""
        await self.pull(total)
        for number, message in enumerate(await self.receive(total)):
            await message.nak(3600 + number / 1000)
        await api(self.client, "CONSUMER.INFO.B.C")

    async def indexed(self) -> dict[str, int]:
        """Return the group's info, which it gives once it has read every waiting key."""
        while True:
            reply = await self.client.request("$JETRAY.GROUP.INFO.B.C", b"", ANSWER_S)
            if "error" not in (info := json.loads(reply.data)):
                return dict(info)

    async def publish_new_key(self) -> None:
        await self.client.publish(f"b.new-{next(self._new_keys)}")

    async def leading_actors(self) -> dict[str, psutil.Process]:
        """Return the stream and consumer actors, by kind, on the node where C leads."""
        leader = (await api(self.client, "CONSUMER.INFO.B.C"))["cluster"]["leader"]
        return {
            actor["kind"]: psutil.Process(actor["pid"])
            for actor in await asyncio.to_thread(actors_of, self._broker, leader)
            if actor["kind"] in ("stream", "consumer") and actor.get("replicas")
        }


async def _cost_us(backlog: Backlog, what: str, total: int) -> float:
    await backlog.recreate(keyed=False)
    if what == "pulls":
        for _ in range(total):
            await backlog.pull()
    else:
        await backlog.fill(total, str)
    if what == "timers":
        await backlog.delay(total)
    actor = (await backlog.leading_actors())["consumer"]
    before_s = sum(actor.cpu_times()[:2])
    for _ in range(STEPS):
        for _ in range(FEW):
            await backlog.client.publish("b.step", bytes(128))
            await backlog.pull()
        for message in await backlog.receive(FEW):
            await message.ack()
    return (sum(actor.cpu_times()[:2]) - before_s) / (STEPS * FEW) * 1e6


async def waiting(backlog: Backlog) -> None:
    for what in ("pulls", "timers", "messages"):
        few_us, many_us = [await _cost_us(backlog, what, total) for total in (FEW, MANY)]
        print(
            f"waiting {what}: the consumer's leader takes {few_us:.0f} µs of CPU a message "
            f"with {FEW}, and {many_us:.0f} µs with {MANY:,}"
        )


async def _time_new_keys(backlog: Backlog, setting: str) -> None:
    """Time the delivery of new keys' messages, from before each is published."""
    waits_ms = []
    for _ in range(PROBES):
        await backlog.pull()
        start_s = time.perf_counter()
        await backlog.publish_new_key()
        [message] = await backlog.receive()
        waits_ms.append((time.perf_counter() - start_s) * 1e3)
        assert message.subject.startswith("b.new-"), message
        await message.ack()
    print(
        f"{setting}: a new key is delivered in {statistics.median(waits_ms):.1f} ms; "
        f"the slowest of {PROBES} in {max(waits_ms):.1f} ms"
    )


async def _time_failover(backlog: Backlog) -> None:
    """Kill the group's leader and the stream replica beside it, and time the next delivery."""
    for actor in (await backlog.leading_actors()).values():
        actor.kill()
    killed_s = time.monotonic()
    async with asyncio.timeout(ANSWER_S):
        while True:
            await backlog.publish_new_key()
            await backlog.pull(expires_ns=int(0.8e9 * ASK_AGAIN_S))
            with suppress(TimeoutError):
                await backlog.receive(timeout_s=ASK_AGAIN_S)
                break
    print(f"  delivery resumes {time.monotonic() - killed_s:.1f} s after kill -9 of its leader")


async def stuck(backlog: Backlog) -> None:
    await backlog.recreate(keyed=True)
    await backlog.fill(backlog.messages + 1, lambda _: "stuck")
    await backlog.delay(1)
    behind = (await backlog.indexed())["waiting_messages"]
    await _time_new_keys(backlog, f"{behind:,} messages behind one stuck key")
    await _time_failover(backlog)


async def delayed(backlog: Backlog) -> None:
    total = backlog.messages // 100
    await backlog.recreate(keyed=True)
    await backlog.fill(2 * total, lambda n: str(n % total))
    await backlog.delay(total)
    await _time_new_keys(
        backlog, f"{(await backlog.indexed())['delayed_keys']:,} keys in retry delay"
    )
    await _time_failover(backlog)


async def keys(backlog: Backlog) -> None:
    await backlog.recreate(keyed=True)
    actors = await backlog.leading_actors()
    before = {kind: actor.memory_info().rss for kind, actor in actors.items()}
    await backlog.fill(backlog.messages, "customer-{:09}".format)
    ready = (await backlog.indexed())["ready_keys"]
    grown = {kind: (actors[kind].memory_info().rss - before[kind]) / 1e6 for kind in actors}
    print(
        f"{ready:,} waiting keys: the group's leader grows by {grown['consumer']:.0f} MB, "
        f"and a stream replica, with a subject for each, by {grown['stream']:.0f} MB"
    )
    await _time_failover(backlog)


# In the order that they run. Memory is measured first, in processes that have held nothing else.
WORKLOADS = {"keys": keys, "stuck": stuck, "delayed": delayed, "waiting": waiting}


async def measure(broker: JetrayUp, workload: str, messages: int) -> None:
    async with await nats.connect(broker.urls[0]) as client:
        backlog = Backlog(broker, client, messages)
        await backlog.listen()
        await WORKLOADS[workload](backlog)


@click.command()
@click.argument("workloads", nargs=-1, required=True, type=click.Choice(list(WORKLOADS)))
@click.option("--messages", default=1_000_000, help="In a group's backlog.")
def main(workloads: list[str], messages: int) -> None:
    """Measure a consumer's latency, memory and failover with a large backlog."""
    with scratch_directory() as home, JetrayUp(home) as broker:
        for workload in filter(workloads.__contains__, WORKLOADS):
            asyncio.run(measure(broker, workload, messages))
