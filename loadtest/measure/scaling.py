"""Measures the control plane: creating streams and consumers, and changing replica counts."""

import asyncio
import statistics
import time
from itertools import pairwise

import click
import nats
import nats.errors
from nats.aio.client import Client

from loadtest.brokers import Broker, JetrayUp, NatsServer, scratch_directory
from loadtest.client import RETRY_S, TIMEOUT_S, api
from loadtest.measure.costs import idle


async def create(client: Client) -> None:
    """Create streams one after another, so that most find no spare actor ready."""
    times_ms = []
    for number in range(20):
        start_s = time.monotonic()
        await api(client, f"STREAM.CREATE.C{number}", {"name": f"C{number}", "num_replicas": 3})
        times_ms.append((time.monotonic() - start_s) * 1e3)
    print(
        f"create a stream: first {times_ms[0]:.0f} ms, median {statistics.median(times_ms):.0f} ms,"
        f" slowest {max(times_ms):.0f} ms"
    )
    for number in range(20):
        await api(client, f"STREAM.DELETE.C{number}")


async def scale(client: Client, backlog: int) -> None:
    """One publisher waits for each ack while the stream and its consumer are scaled."""
    await api(client, "STREAM.CREATE.S", {"name": "S"})
    await api(client, "CONSUMER.CREATE.S.C", {"stream_name": "S", "config": {"durable_name": "C"}})
    for _ in range(backlog):
        await client.publish("S", bytes(128))
    acked_s: list[float] = []

    async def publish() -> None:
        while True:
            headers = {"Nats-Msg-Id": str(len(acked_s))}
            try:
                reply = await client.request("S", bytes(128), 1, headers=headers)
            except (nats.errors.NoRespondersError, TimeoutError):
                await asyncio.sleep(RETRY_S)
                continue
            if b'"error"' not in reply.data:
                acked_s.append(time.monotonic())

    async def converged(subject: str, count: int) -> bool:
        cluster = (await api(client, subject))["cluster"]
        return "desired" not in cluster and len(cluster.get("replicas", ())) == count - 1

    publisher = asyncio.create_task(publish())
    while not acked_s:
        await asyncio.sleep(RETRY_S)
    for count in (3, 1, 3, 2, 3):
        first, start_s = len(acked_s) - 1, time.monotonic()
        await api(client, "STREAM.UPDATE.S", {"name": "S", "num_replicas": count})
        for subject in ("STREAM.INFO.S", "CONSUMER.INFO.S.C"):
            while not await converged(subject, count):
                await asyncio.sleep(0.02)
        times_s = [*acked_s[first:], time.monotonic()]
        pause_s = max(later - earlier for earlier, later in pairwise(times_s))
        print(
            f"scale to {count}: {times_s[-1] - start_s:.2f} s, longest pause {pause_s * 1e3:.0f} ms"
        )
    publisher.cancel()
    stored = (await api(client, "STREAM.INFO.S"))["state"]["messages"] - backlog
    print(f"acknowledged {len(acked_s)}, stored {stored}")
    await api(client, "STREAM.DELETE.S")


async def consumers(client: Client, broker: Broker, count: int, creators: int) -> None:
    """Many three-replica consumers on one stream, each with a pull waiting."""
    await api(client, "STREAM.CREATE.M", {"name": "M", "num_replicas": 3})
    names = [f"C{number}" for number in range(count)]
    queue, start_s = list(names), time.monotonic()

    async def creator() -> None:
        while queue:
            config = {"durable_name": queue.pop(), "ack_policy": "explicit"}
            body = {"stream_name": "M", "config": config}
            await api(client, f"CONSUMER.CREATE.M.{config['durable_name']}", body)

    await asyncio.gather(*(creator() for _ in range(creators)))
    print(f"create {len(names)} consumers: {time.monotonic() - start_s:.1f} s")

    inbox = await client.subscribe("inbox.*")
    for name in names:
        await client.publish(f"$JS.API.CONSUMER.MSG.NEXT.M.{name}", b"1", f"inbox.{name}")
    print("idle:", await asyncio.to_thread(idle, broker))

    start_s = time.monotonic()
    await client.request("M", b"hello", TIMEOUT_S)
    for _ in names:
        assert (await inbox.next_msg(TIMEOUT_S)).data == b"hello"
    print(f"one publish reaches them all: {time.monotonic() - start_s:.2f} s")


@click.command()
@click.argument(
    "workloads", nargs=-1, required=True, type=click.Choice(["create", "scale", "consumers"])
)
@click.option("--nats", "nats_server", is_flag=True, help="Measure nats-server, always syncing.")
@click.option("--consumers", "count", default=1000)
@click.option("--creators", default=16, help="Consumer creations in flight.")
@click.option("--backlog", default=100_000, help="Messages in the stream before it is scaled.")
def main(workloads: list[str], nats_server: bool, count: int, creators: int, backlog: int) -> None:
    """Measure creating streams, changing their replicas, and a stream with many consumers."""

    async def measure(broker: Broker) -> None:
        async with await nats.connect(broker.urls[0]) as client:
            for name in workloads:
                if name == "create":
                    await create(client)
                elif name == "scale":
                    await scale(client, backlog)
                else:
                    await consumers(client, broker, count, creators)

    with (
        scratch_directory() as path,
        NatsServer(path, 3, sync_always=True) if nats_server else JetrayUp(path, 3) as broker,
    ):
        asyncio.run(measure(broker))
