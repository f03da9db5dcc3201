"""Measures the whole commands `jetray export` and `jetray import`, in each format."""

import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path

import click
import nats

from jetray.client import Event, Stream
from loadtest.brokers import JetrayUp, scratch_directory

FORMATS = "parquet", "jsonl", "csv"


async def _create(url: str, replicas: int, rows: int) -> None:
    """Make an empty stream S in place of any other, and store so many rows in it."""
    async with await nats.connect(url) as client:
        js = client.jetstream(timeout=60)
        for each in await js.streams_info():
            await js.delete_stream(str(each.config.name))
        await js.add_stream(name="S", subjects=["s.*"], num_replicas=replicas, allow_batched=True)
        events = (Event(f"s.{n % 1000}", os.urandom(64).hex().encode()) for n in range(rows))
        await Stream(client, "S").ingest(events)


def _time(url: str, home: Path, rows: int, *arguments: str) -> None:
    command = [sys.executable, "-m", "jetray.cli", *arguments, "--server", url]
    env, started_s = os.environ | {"HOME": str(home)}, time.perf_counter()
    with subprocess.Popen(command, cwd=home, env=env, stdout=subprocess.PIPE, text=True) as process:
        _, status, usage = os.wait4(process.pid, 0)
        rate, said = rows / (time.perf_counter() - started_s), process.communicate()[0]
    if status or f"{rows:,} messages" not in said:
        raise SystemExit(f"{' '.join(arguments)} did not move {rows:,} messages: {said}")
    print(f"{' '.join(arguments)}: {rate:,.0f} rows/s, {usage.ru_maxrss >> 10} MiB", flush=True)


@click.command()
@click.option("--rows", default=1_000_000, help="Of 128 bytes of text each.")
@click.option("--replicas", default=3, help="And as many nodes.")
def main(rows: int, replicas: int) -> None:
    """Export a stream to each kind of file, and import those files."""
    with scratch_directory() as home, JetrayUp(home / "broker", replicas) as broker:
        url = broker.urls[0]
        asyncio.run(_create(url, replicas, rows))
        for extension in FORMATS:
            _time(url, home, rows, "export", "S", f"s.{extension}")
        for extension in FORMATS:
            asyncio.run(_create(url, replicas, 0))
            _time(url, home, rows, "import", "S", f"s.{extension}")
