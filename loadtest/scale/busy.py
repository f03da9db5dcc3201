"""A machine whose cores are busy with other work: starts, restarts and changes of streams.

The load is processes that spin. `--times` multiplies the streams and messages, and not the load.
"""

import asyncio
import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import cycle, islice
from math import ceil
from pathlib import Path

from loadtest.brokers import Broker, JetrayUp
from loadtest.scale.harness import Run, case, usual_broker

SLOW_START_S = 1800
SPREAD_TIMEOUT_S = 600
AT_ONCE = 25
PROBE_S = 5


@contextmanager
def spinning(count: int) -> Iterator[None]:
    """Keep this many processes spinning. They also end with this process."""
    with ExitStack() as spinners:
        for _ in range(count):
            spinner = subprocess.Popen(["sh", "-c", "while kill -0 $PPID; do :; done"])
            spinners.callback(spinner.wait)
            spinners.callback(spinner.kill)
        yield


def load_average(load: int) -> AbstractContextManager[None]:
    """Keep the cores as busy as two are at this load average."""
    return spinning(load * (os.cpu_count() or 2) // 2)


async def create_streams(run: Run, count: int, replicas: int) -> None:
    """Create streams, `AT_ONCE` at a time. Any error fails the case."""
    names, errors = iter(range(count)), []

    async def create_some() -> None:
        for number in names:
            try:
                await run.create(f"S{number}", f"s{number}", num_replicas=replicas)
            except RuntimeError as error:
                errors.append(error)

    await asyncio.gather(*(create_some() for _ in range(AT_ONCE)))
    run.figures["creates that failed"] = len(errors)
    if errors:
        raise errors[0]


async def start_again(run: Run) -> None:
    """Start a stopped broker, and record how long it takes to be ready."""
    run.broker.start_timeout_s, start_s = SLOW_START_S, time.perf_counter()
    await run.start()
    run.figures["start, s"] = time.perf_counter() - start_s
    run.figures["start, CPU s"] = run.cpu_s()


def misplaced_share(broker: JetrayUp) -> float:
    """Return the share of stream replicas that are guests, or over 60% of a node's in one actor."""
    status, misplaced, total = broker.status(), 0.0, 0
    for node in status.nodes if status else ():
        if any(actor.unresponsive for actor in node.actors):
            return 1.0
        loads = [sum(each.kind == "stream" for each in actor.replicas) for actor in node.actors]
        most = ceil(0.6 * sum(loads))
        for actor, load in zip(node.actors, loads, strict=True):
            misplaced += max(0, load - most) if actor.kind == "stream" else load
        total += sum(loads)
    return misplaced / total if total else 1.0


async def spreading(run: Run) -> None:
    """Wait until jetray's streams have spread over its actors. nats-server has one process."""
    if isinstance(broker := run.broker, JetrayUp):
        share = await asyncio.to_thread(misplaced_share, broker)
        run.figures["replicas that must move, %"] = 100 * share
        with run.timed("spreading"):
            async with asyncio.timeout(SPREAD_TIMEOUT_S):
                while await asyncio.to_thread(misplaced_share, broker):
                    await asyncio.sleep(2)


def without_spares(kind: str, directory: Path, nodes: int) -> Broker:
    if kind != "jetray":
        return usual_broker(kind, directory, nodes)
    config = directory / "jetray.yaml"
    config.write_text("actors: {spares: 0, spare_wait: 5s}")
    return JetrayUp(directory, nodes, "--config", str(config))


@case(nodes=3)
async def busy_first_consumer(run: Run) -> None:
    """On a new cluster at load 9, two streams and then a durable consumer."""
    with load_average(9), run.timed("two streams and a consumer"):
        for name in "AB":
            await run.create(name, name, num_replicas=3)
        config = {"durable_name": "C", "ack_policy": "explicit"}
        await run.api("CONSUMER.CREATE.A.C", {"stream_name": "A", "config": config})


@case(nodes=3)
async def busy_creates(run: Run) -> None:
    """100 creates of three-replica streams, 25 at a time, at load 50."""
    with load_average(50), run.timed("creates"):
        await create_streams(run, run.size(100), replicas=3)


@case(nodes=3)
async def busy_start(run: Run) -> None:
    """The start of a new cluster at load 40, and then its first stream."""
    await run.stop()
    shutil.rmtree(run.broker.directory)
    with load_average(40):
        await start_again(run)
        with run.timed("first stream"):
            await run.create("S", "s", num_replicas=3)


@case()
async def busy_purge(run: Run) -> None:
    """A purge by filter of a million messages on 200,000 subjects, at load 50."""
    count, subjects = run.size(1_000_000), run.size(200_000)
    await run.create("S", "s.>")
    await run.fill(islice(cycle(b"s.%d.x" % each for each in range(subjects)), count))
    with load_average(50), run.timed("purge"):
        purged = (await run.api("STREAM.PURGE.S", {"filter": "s.*.x"}))["purged"]
    if purged != count:
        raise RuntimeError(f"{purged} messages were purged, not {count}")


@case()
async def busy_restart(run: Run) -> None:
    """A restart of 1,000 streams at load 10, until they are spread over the node's actors."""
    await create_streams(run, run.size(1000), replicas=1)
    await run.stop()
    with load_average(10):
        await start_again(run)
        await spreading(run)


@case(nodes=3, make_broker=without_spares)
async def busy_spread(run: Run) -> None:
    """Publishes while 100 new streams, which found no spare actor, spread out at load 5."""
    count = run.size(100)
    with load_average(5):
        await create_streams(run, count, replicas=3)
        async with run.probing("longest publish", *(f"s{each}" for each in range(min(count, 4)))):
            await asyncio.gather(spreading(run), asyncio.sleep(PROBE_S))
