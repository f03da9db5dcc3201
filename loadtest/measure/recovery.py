"""Measures how long streams take to recover when their actors are killed."""

import asyncio
import time
from contextlib import suppress
from itertools import pairwise

import click
import nats
import nats.errors
import psutil
from nats.aio.client import Client

from loadtest.brokers import JetrayUp, scratch_directory
from loadtest.client import RETRY_S, api, cluster_of
from loadtest.processes import actors_of

MILLION = 1_000_000
CHUNK = b"".join(b"PUB long.%d ack 128\r\n%s\r\n" % (n % 100, bytes(128)) for n in range(500))


async def failover(client: Client, broker: JetrayUp) -> None:
    """Kill every actor of the leader's node, under a publisher that retries."""
    await api(client, "STREAM.CREATE.F", {"name": "F", "num_replicas": 3})
    acked_s: list[float] = []

    async def publish() -> None:
        while True:
            with suppress(nats.errors.Error):
                headers = {"Nats-Msg-Id": str(len(acked_s))}
                if b'"error"' not in (await client.request("F", b"x", 0.5, headers=headers)).data:
                    acked_s.append(time.monotonic())
                    continue
            await asyncio.sleep(RETRY_S)

    publisher = asyncio.create_task(publish())
    for _ in range(3):
        leader = (await cluster_of(client, "F"))["leader"]
        actors = await asyncio.to_thread(actors_of, broker, leader)
        first, killed_s = len(acked_s) - 1, time.monotonic()
        for actor in actors:
            psutil.Process(actor["pid"]).kill()
        while len(acked_s) < first + 100:
            await asyncio.sleep(0.02)
        await cluster_of(client, "F")
        pause_s = max(later - earlier for earlier, later in pairwise(acked_s[first:]))
        back_s = time.monotonic() - killed_s
        print(f"kill {leader}: publishes pause {pause_s:.2f} s; it is current after {back_s:.1f} s")
    publisher.cancel()
    stored = (await api(client, "STREAM.INFO.F"))["state"]["messages"]
    print(f"acknowledged {len(acked_s)}, stored {stored}")
    await api(client, "STREAM.DELETE.F")


async def publish_million(port: int) -> float:
    """Publish a million messages, 1,000 in flight, on a bare socket. Return their rate."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b'CONNECT {"verbose":false}\r\nSUB ack 1\r\n')
    start_s, sent, acked = time.monotonic(), 0, 0
    while acked < MILLION:
        while sent < MILLION and sent - acked <= 500:
            writer.write(CHUNK)
            sent += 500
        data = await asyncio.wait_for(reader.read(1 << 20), 30)
        if not data or b"error" in data:
            raise RuntimeError(f"publishing failed: {data[:200]!r}")
        acked += data.count(b"}")
    writer.close()
    return MILLION / (time.monotonic() - start_s)


async def long(client: Client, broker: JetrayUp) -> None:
    """Store ten million messages on 100 subjects, kill every stream actor, and time the restart."""
    await api(client, "STREAM.CREATE.L", {"name": "L", "subjects": ["long.*"], "num_replicas": 3})
    rates = [await publish_million(broker.ports[0]) for _ in range(10)]
    print("each million, in thousands a second:", *(f"{rate / 1e3:.0f}" for rate in rates))

    def stream_actors() -> list[psutil.Process]:
        actors = [actor for node in ("n1", "n2", "n3") for actor in actors_of(broker, node)]
        return [psutil.Process(actor["pid"]) for actor in actors if actor["kind"] == "stream"]

    def sizes(processes: list[psutil.Process]) -> str:
        return ", ".join(f"{each.memory_info().rss / 1e6:.0f}" for each in processes)

    processes = stream_actors()
    print(f"stream actors: {sizes(processes)} MB resident")
    killed_s = time.monotonic()
    for process in processes:
        process.kill()
    await asyncio.sleep(0.05)
    await cluster_of(client, "L")
    back_s = time.monotonic() - killed_s
    stored = (await api(client, "STREAM.INFO.L"))["state"]["messages"]
    print(
        f"all three restart in {back_s:.2f} s with {stored} messages: {sizes(stream_actors())} MB"
    )
    await api(client, "STREAM.DELETE.L")


WORKLOADS = {"failover": failover, "long": long}


async def measure(broker: JetrayUp, workloads: list[str]) -> None:
    async def ignore(error: Exception) -> None:
        """A client of a killed node reconnects."""

    client = await nats.connect(broker.urls, reconnect_time_wait=0.1, error_cb=ignore)
    async with client:
        for name in workloads:
            await WORKLOADS[name](client, broker)


@click.command()
@click.argument("workloads", nargs=-1, required=True, type=click.Choice(list(WORKLOADS)))
def main(workloads: list[str]) -> None:
    """Measure the pause at a failover, and the restart of a stream of ten million messages."""
    with scratch_directory() as home:
        start_s = time.monotonic()
        with JetrayUp(home, 3) as broker:
            print(f"jetray up is ready in {time.monotonic() - start_s:.1f} s")
            asyncio.run(measure(broker, workloads))
