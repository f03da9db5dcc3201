"""Measures `jetray.client` against three nodes of each broker, which sync before they ack."""

import asyncio
import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager

import click
import nats

from jetray.client import Event, Stream
from loadtest.brokers import JetrayUp, NatsServer, scratch_directory

DATA = bytes(128)


@contextmanager
def _timed(what: str, count: int) -> Iterator[None]:
    started_s = time.perf_counter()
    yield
    print(f"  {what}: {count / (time.perf_counter() - started_s):,.0f} a second", flush=True)


async def _measure(stream: Stream, messages: int) -> None:
    orders = itertools.count()

    async def append(count: int, size: int = 3) -> None:
        for order in itertools.islice(orders, count):
            events = [Event(f"s.{order}.e{number % 3}", DATA) for number in range(size)]
            await stream.append(events, aggregate=f"s.{order}.*", expected_version=0)

    async def read(subject: str, expected: int) -> None:
        if (count := sum([1 async for _ in stream.read(subject)])) != expected:
            raise SystemExit(f"{subject} gave {count} messages, not {expected}")

    await append(100, size=50)
    with _timed("appends of 3 events, from 1 task", 1000):
        await append(1000)
    with _timed("appends of 3 events, from 32 tasks", 3200):
        await asyncio.gather(*(append(100) for _ in range(32)))
    with _timed("reads of 3 events", 500):
        for order in range(100, 600):
            await read(f"s.{order}.*", 3)
    with _timed("reads of 50 events", 100):
        for order in range(100):
            await read(f"s.{order}.*", 50)
    with _timed("messages ingested", messages):
        await stream.ingest(Event(f"s.bulk.{number % 1000}", DATA) for number in range(messages))
    with _timed("messages read", messages):
        await read("s.bulk.*", messages)


async def _run(url: str, messages: int) -> None:
    async with await nats.connect(url) as client:
        await client.jetstream(timeout=60).add_stream(
            name="S", subjects=["s.*.*"], num_replicas=3, allow_atomic=True, allow_batched=True
        )
        await _measure(Stream(client, "S"), messages)


@click.command()
@click.option("--messages", default=1_000_000, help="To ingest and to read.")
def main(messages: int) -> None:
    """Append, read and ingest with the Python client, on jetray and on nats-server."""
    with scratch_directory() as home:
        jetray, other = JetrayUp(home / "a", 3), NatsServer(home / "b", 3, sync_always=True)
        for name, broker in ("jetray", jetray), ("nats-server", other):
            print(name, flush=True)
            with broker:
                asyncio.run(_run(broker.urls[0], messages))
