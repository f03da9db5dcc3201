"""A user's Ray Data program, timed: `script URLS REPLICAS ROWS SIZE CONCURRENCY BROKER_PID...`.

Its start is all that comes before Ray Data can run a task at once: the imports, Ray, its workers
and Ray Data's own actors. Making the dataset to write is in no figure.
"""

import asyncio
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import pyarrow as pa
import ray.data

from jetray.actors.data_dir.bootstrap import LOOPBACK
from jetray.actors.ray import compat
from jetray.data import Login, read_stream, write_stream
from jetray.data.connection import connect, retrying
from loadtest.processes import MemoryGrowth

BLOCK_ROWS = 125_000
SUBJECTS = 100


def make_rows(batch: Any, size: int) -> Any:
    subjects = [f"rows.{number % SUBJECTS}" for number in batch["id"].to_pylist()]
    return pa.table({"subject": subjects, "data": [os.urandom(size) for _ in subjects]})


def cpu_of_all_s(broker_pids: Sequence[int]) -> list[float]:
    """Return the CPU time of this program with its Ray, and that of the broker."""
    totals = [0.0, 0.0]
    for pid in os.getpid(), *broker_pids:
        root = psutil.Process(pid)
        for process in root, *root.children(recursive=True):
            with suppress(psutil.Error):
                totals[pid != os.getpid()] += sum(process.cpu_times()[:4])
    return totals


def configure(urls: str, action: str, name: str, replicas: int, **options: bool) -> None:
    async def request() -> None:
        config = {"name": name, "subjects": ["rows.*"], "num_replicas": replicas} | options
        async with connect(urls.split(","), Login()) as connection:
            body = None if action == "DELETE" else config
            await retrying(name, lambda: connection.request(f"STREAM.{action}.{name}", dict, body))

    asyncio.run(request())


def run(urls: str, replicas: int, rows: int, size: int, concurrency: int, *broker: int) -> None:
    cores = int(ray.cluster_resources()["CPU"])
    ray.data.range(cores, override_num_blocks=cores).materialize()
    start_s = time.time() - psutil.Process().create_time()
    print(f"  starting: {start_s:.1f} s", flush=True)
    numbers = ray.data.range(rows, override_num_blocks=-(-rows // BLOCK_ROWS))
    dataset = numbers.map_batches(partial(make_rows, size=size), batch_format="pyarrow")
    dataset = dataset.materialize()

    def write(stream: str) -> int:
        return write_stream(dataset, stream, servers=urls, concurrency=concurrency)

    def read(stream: str) -> int:
        found = read_stream(stream, servers=urls)
        batches: Any = found.iter_batches(batch_size=None, batch_format="pyarrow")
        return sum(map(len, batches))

    def timed(label: str, move: Callable[[str], int], stream: str) -> None:
        with MemoryGrowth(broker[0]) as growth:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    if process.name().startswith("ray::IDLE"):
                        growth.follow(process.pid, "worker, in all")
            began_s, before_s = time.perf_counter(), cpu_of_all_s(broker)
            psutil.cpu_percent()
            moved = move(stream)
            busy = psutil.cpu_percent() / 100
            took_s, after_s = time.perf_counter() - began_s, cpu_of_all_s(broker)
        if moved != rows:
            raise SystemExit(f"{label} moved {moved:,} rows, not {rows:,}")
        own_us, broker_us = ((after_s[at] - before_s[at]) / rows * 1e6 for at in (0, 1))
        own = (own_us + broker_us) * rows / 1e6 / took_s / (os.cpu_count() or 1)
        grown = {kind: mb for kind, mb in growth.by_kind_mb().items() if mb >= 10}
        print(
            f"  {label}: {rows / took_s:,.0f} rows/s, or {rows / (took_s + start_s):,.0f} with"
            f" starting; CPU per row {own_us:.1f} µs, and {broker_us:.1f} in the broker;"
            f" cores idle {1 - busy:.0%}, taken by other programs {max(busy - own, 0):.0%};"
            f" MB grown: {grown}",
            flush=True,
        )

    configure(urls, "CREATE", "PLAIN", replicas)
    timed("write", write, "PLAIN")
    timed("read", read, "PLAIN")
    configure(urls, "UPDATE", "PLAIN", replicas, allow_direct=True)
    timed("read, with allow_direct", read, "PLAIN")
    configure(urls, "DELETE", "PLAIN", replicas)
    configure(urls, "CREATE", "ATOMIC", replicas, allow_atomic=True)
    timed("write, with allow_atomic", write, "ATOMIC")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # Ray's socket paths must be short
        # A Ray of the default size, which looks for no cloud's metadata service.
        compat.init_local(Path(home), LOOPBACK, True, None)
        try:
            run(sys.argv[1], *map(int, sys.argv[2:]))
        finally:
            ray.shutdown()
