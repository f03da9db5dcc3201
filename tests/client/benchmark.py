"""Measures `jetray.client` against a running server: python -m tests.client.benchmark URL."""

import argparse
import asyncio
import itertools
import resource
import time
from contextlib import contextmanager

import nats

from jetray.client import Event, Stream

STREAM, DATA = "CLIENT_BENCHMARK", bytes(128)


@contextmanager
def timed(what, count):
    started_s, cpu_s = time.perf_counter(), time.process_time()
    yield
    rate = count / (time.perf_counter() - started_s)
    cpu_us = (time.process_time() - cpu_s) / count * 1e6
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{what}: {rate:,.0f} a second, {cpu_us:.0f} µs of CPU each, peak {peak_mib} MiB")


async def measure(stream, messages):
    orders = itertools.count()

    async def append(count, size=3):
        for order in itertools.islice(orders, count):
            events = [Event(f"cb.{order}.e{n % 3}", DATA) for n in range(size)]
            await stream.append(events, aggregate=f"cb.{order}.*", expected_version=0)

    async def count(subject):
        return sum([1 async for _ in stream.read(subject)])

    await append(100, size=50)
    with timed("appends of 3 events, 1 task", 1000):
        await append(1000)
    with timed("appends of 3 events, 32 tasks", 3200):
        await asyncio.gather(*(append(100) for _ in range(32)))
    with timed("reads of 3 events", 500):
        assert {await count(f"cb.{order}.*") for order in range(100, 600)} == {3}
    with timed("reads of 50 events", 100):
        assert {await count(f"cb.{order}.*") for order in range(100)} == {50}
    with timed("messages ingested", messages):
        await stream.ingest(Event(f"cb.bulk.{n % 1000}", DATA) for n in range(messages))
    with timed("messages read", messages):
        assert await count("cb.bulk.*") == messages


async def main(options):
    async with await nats.connect(options.url) as client:
        js = client.jetstream(timeout=60)
        config = {"num_replicas": options.replicas, "allow_atomic": True, "allow_batched": True}
        await js.add_stream(name=STREAM, subjects=["cb.*.*"], **config)
        try:
            await measure(Stream(client, STREAM), options.messages)
        finally:
            await js.delete_stream(STREAM)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--replicas", type=int, default=3)
    parser.add_argument("--messages", type=int, default=1_000_000)
    asyncio.run(main(parser.parse_args()))
