"""The command `python -m loadtest.scale.soak`, which finds leaks under mixed load and churn.

It fails unless memory, open files and disk end where they were after the warm-up. Under load they
rise and fall as segments fill and are compacted, some over many minutes. So the two samples that it
compares are taken after a rest.
"""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import click
import nats
import psutil

from loadtest.brokers import Broker, JetrayUp, NatsServer, scratch_directory
from loadtest.processes import MB, actor_kind, processes
from loadtest.scale.harness import Run
from loadtest.scale.soak_load import Load, Round

REPORT_S = 60
REST_S = 45  # for the last messages to expire, files to be compacted, and heaps to be trimmed
# With one actor of each kind, none ever empties and starts afresh, which would hide a leak.
SETTINGS = "actors: {stream_actors: 1, consumer_actors: 1, spares: 1, spare_wait: 1s}"


class Usage(NamedTuple):
    """What all of a broker's processes hold."""

    memory_mb: float
    open_files: float
    disk_mb: float

    def __str__(self) -> str:
        return "{:,.0f} MB of memory, {:,.0f} open files, {:,.1f} MB on disk".format(*self)


ALLOWED_GROWTH = Usage(memory_mb=0.03, open_files=0.05, disk_mb=0.10)  # as shares


def leaks(before: Usage, after: Usage) -> list[str]:
    """Name each figure that has grown by more than is allowed."""
    figures = zip(Usage._fields, before, after, ALLOWED_GROWTH, strict=True)
    return [
        f"{name} grew from {first:,.1f} to {last:,.1f}"
        for name, first, last, share in figures
        if last > first * (1 + share)
    ]


class Soak:
    """Repeats each round of the load, and samples the broker."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._load = Load(run)
        self._rounds: Counter[str] = Counter()
        self._start_s = time.monotonic()

    async def measure(self, warm_up_s: float, total_s: float) -> tuple[Usage, Usage]:
        """Return the usage at rest after the warm-up, and at the end."""
        await self._load.set_up()
        before = await self._work_and_rest(warm_up_s)
        after = await self._work_and_rest(total_s - warm_up_s)
        click.echo("rounds: " + ", ".join(f"{n:,} of {name}" for name, n in self._rounds.items()))
        return before, after

    async def _work_and_rest(self, duration_s: float) -> Usage:
        end_s = time.monotonic() + duration_s
        async with asyncio.TaskGroup() as tasks:
            for name, (work, pause_s) in self._load.rounds.items():
                tasks.create_task(self._repeat(name, work, pause_s, end_s))
            while (left_s := end_s - time.monotonic()) > 0:
                await asyncio.sleep(min(left_s, REPORT_S))
                await asyncio.to_thread(self._sample, "under load")
        await asyncio.sleep(REST_S)
        return await asyncio.to_thread(self._sample, "at rest")

    async def _repeat(self, name: str, work: Round, pause_s: float, end_s: float) -> None:
        while time.monotonic() < end_s:
            await work(self._rounds[name])
            self._rounds[name] += 1
            await asyncio.sleep(pause_s)

    def _sample(self, state: str) -> Usage:
        """Print and return the usage. Mapped files are left out, since the system evicts them."""
        memory_mb: dict[str, float] = {}
        open_files = 0
        for process in processes(self._run.broker):
            with suppress(psutil.NoSuchProcess):
                info, kind = process.memory_info(), actor_kind(process) or "other"
                own_mb = (info.rss - getattr(info, "shared", 0)) / MB
                memory_mb[kind] = memory_mb.get(kind, 0) + own_mb
                open_files += process.num_fds()
        usage = Usage(sum(memory_mb.values()), open_files, self._run.disk_mb())
        kinds = ", ".join(f"{kind} {mb:.0f}" for kind, mb in sorted(memory_mb.items()))
        minutes = (time.monotonic() - self._start_s) / 60
        click.echo(f"{minutes:4.1f} min, {state}: {usage} (MB of memory: {kinds})")
        return usage


async def soak(broker: Broker, warm_up_s: float, total_s: float) -> tuple[Usage, Usage]:
    client = await nats.connect(broker.urls[0])
    try:
        return await Soak(Run(broker, client, 1)).measure(warm_up_s, total_s)
    finally:
        await client.close()


@click.command(context_settings={"show_default": True})
@click.option("--minutes", type=click.FloatRange(0, min_open=True), default=30.0)
@click.option(
    "--warm-up",
    type=click.FloatRange(0, min_open=True),
    default=5.0,
    help="The first minutes, after which nothing may grow.",
)
@click.option("--nodes", type=click.IntRange(1), default=3)
@click.option("--broker", "kind", type=click.Choice(["jetray", "nats-server"]), default="jetray")
def main(minutes: float, warm_up: float, nodes: int, kind: str) -> None:
    """Run mixed load and churn, and fail if memory, open files or disk grow after the warm-up."""
    if minutes <= warm_up:
        raise click.UsageError("--minutes must be more than --warm-up")
    with scratch_directory() as home:
        broker: Broker = NatsServer(home, nodes)
        if kind == "jetray":
            (home / "jetray.yaml").write_text(SETTINGS)
            broker = JetrayUp(home, nodes, "--config", str(home / "jetray.yaml"))
        with broker:
            before, after = asyncio.run(soak(broker, warm_up * 60, minutes * 60))
    click.echo(f"after the warm-up: {before}\nat the end:        {after}")
    if found := leaks(before, after):
        raise click.ClickException("; ".join(found))


if __name__ == "__main__":
    main()
