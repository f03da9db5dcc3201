"""A user's Ray Data program, timed: `script write|read URLS ROWS SIZE CONCURRENCY BROKER_PID...`.

Its start is all that comes before Ray Data can run a task at once: the imports, Ray, its workers
and Ray Data's own actors. Making the dataset to write is in no figure.
"""

import os
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import pyarrow as pa
import ray.data

from jetray.actors.data_dir.bootstrap import LOOPBACK
from jetray.actors.ray import compat
from jetray.data import read_stream, write_stream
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


def run(action: str, urls: str, rows: int, size: int, concurrency: int, *broker_pids: int) -> None:
    cores = int(ray.cluster_resources()["CPU"])
    ray.data.range(cores, override_num_blocks=cores).materialize()
    start_s = time.time() - psutil.Process().create_time()
    if action == "write":
        numbers = ray.data.range(rows, override_num_blocks=-(-rows // BLOCK_ROWS))
        dataset = numbers.map_batches(partial(make_rows, size=size), batch_format="pyarrow")
        dataset = dataset.materialize()
    with MemoryGrowth(os.getpid()) as growth:
        for process in psutil.Process().children(recursive=True):
            if process.name().startswith("ray::IDLE"):
                growth.follow(process.pid, "worker")
        began_s, cpu_before_s = time.perf_counter(), cpu_of_all_s(broker_pids)
        if action == "write":
            moved = write_stream(dataset, "ROWS", servers=urls, concurrency=concurrency)
        else:
            batches: Any = read_stream("ROWS", servers=urls).iter_batches(
                batch_size=None, batch_format="pyarrow"
            )
            moved = sum(map(len, batches))
        took_s, cpu_after_s = time.perf_counter() - began_s, cpu_of_all_s(broker_pids)
    own_us, broker_us = ((cpu_after_s[at] - cpu_before_s[at]) / rows * 1e6 for at in (0, 1))
    if moved != rows:
        raise SystemExit(f"{moved:,} rows were moved, not {rows:,}")
    print(
        f"{rows / took_s:,.0f} rows/s in {took_s:.1f} s;"
        f" {rows / (took_s + start_s):,.0f} rows/s with the {start_s:.1f} s of starting;"
        f" CPU per row {own_us:.1f} µs, and {broker_us:.1f} in the broker;"
        f" largest worker {growth.by_kind_mb().get('worker')} MB"
    )


if __name__ == "__main__":
    action, urls, *numbers = sys.argv[1:]
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # Ray's socket paths must be short
        # A Ray of the default size, which looks for no cloud's metadata service.
        compat.init_local(Path(home), LOOPBACK, True, None)
        try:
            run(action, urls, *map(int, numbers))
        finally:
            ray.shutdown()
