"""Measures how long `jetray up` takes to start, and how much memory it then holds."""

import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import click
import psutil

from jetray import compiled
from loadtest.brokers import POLL_S, START_TIMEOUT_S, JetrayUp, scratch_directory
from loadtest.processes import MB, actor_kind, processes


class Start(NamedTuple):
    """The figures of one start."""

    ready_s: float
    ready_again_s: float  # on the same directory
    cpu_s: float  # until the spares had started
    sizes_mb: dict[str, list[float]]  # the PSS of each process, by kind

    @property
    def total_mb(self) -> float:
        return sum(map(sum, self.sizes_mb.values()))


def start(directory: Path, nodes: int, idle_s: float) -> Start:
    """Start a cluster, wait for its spares, leave it idle, stop it, and start it again."""
    broker = JetrayUp(directory, nodes)
    broker.waits_for_spares = False
    began_s = time.monotonic()
    with broker:
        ready_s = time.monotonic() - began_s
        broker.waits_for_spares = True
        while not broker.is_ready():
            if time.monotonic() > began_s + START_TIMEOUT_S:
                raise click.ClickException(f"the spares have not started in {START_TIMEOUT_S} s")
            time.sleep(10 * POLL_S)
        cpu_s = sum(sum(each.cpu_times()[:4]) for each in processes(broker))
        time.sleep(idle_s)
        sizes_mb = defaultdict(list)
        for process in processes(broker):
            sizes_mb[_kind(process)].append(process.memory_full_info().pss / MB)
    began_s = time.monotonic()
    with broker:
        return Start(ready_s, time.monotonic() - began_s, cpu_s, sizes_mb)


def _kind(process: psutil.Process) -> str:
    return actor_kind(process) or process.name()


@click.command()
@click.option("--nodes", default=[1, 3], multiple=True, help="The size of a cluster to start.")
@click.option("--runs", default=3, help="How many starts each median is taken from.")
@click.option("--idle-s", default=10.0, help="How long a cluster idles before it is measured.")
def main(nodes: tuple[int, ...], runs: int, idle_s: float) -> None:
    """Start new clusters, and report the time until each is ready and its memory when idle."""
    print("The hot path is", "compiled." if compiled.in_use() else "not compiled.")
    if any(each.info["name"] == "raylet" for each in psutil.process_iter(["name"])):
        print("Another Ray is running and shares its libraries, so the memory figures are too low.")
    for count in nodes:
        with scratch_directory() as home:
            starts = [start(home / str(run), count, idle_s) for run in range(runs)]
        times_s = [each.ready_s for each in starts]
        median = sorted(starts, key=lambda each: each.total_mb)[runs // 2]
        print(
            f"--nodes {count}: ready in {statistics.median(times_s):.1f} s"
            f" ({min(times_s):.1f} to {max(times_s):.1f}),"
            f" again in {statistics.median(each.ready_again_s for each in starts):.1f} s,"
            f" {statistics.median(each.cpu_s for each in starts):.1f} s of CPU,"
            f" {median.total_mb:,.0f} MB (PSS)"
            f" in {sum(map(len, median.sizes_mb.values()))} processes"
        )
        for kind, sizes_mb in median.sizes_mb.items():
            print(f"  {kind}: {' + '.join(f'{size:.0f}' for size in sizes_mb)} MB")
