"""The table of the benchmark's workloads, and how one is run."""

from collections.abc import Callable
from typing import NamedTuple

import click

from loadtest.bench import backups, cli_workloads, groups, publishers, report, work_queue
from loadtest.bench.case import Case, RunError, Sample, delete_streams
from loadtest.brokers import Broker

NODES = 3


# Runs of large messages get fewer of them.
RUN_BYTES = 256 << 20


class Workload(NamedTuple):
    """A function that runs one case, with its default message count and replica counts."""

    run: Callable[[Broker, Case], Sample]
    messages: int
    replicas: tuple[int, ...] = (3,)


WORKLOADS = {
    "async": Workload(cli_workloads.publish_async, 200_000),
    "sync": Workload(cli_workloads.publish_sync, 3_000),
    "atomic": Workload(cli_workloads.publish_atomic, 100_000),
    "connections": Workload(publishers.connections, 60_000),
    "streams": Workload(publishers.streams, 100_000),
    "half-load": Workload(publishers.half_load, 200_000),
    "consume": Workload(cli_workloads.consume, 200_000),
    "core": Workload(cli_workloads.core, 1_000_000),
    "workqueue": Workload(work_queue.work_queue, 100_000, replicas=(1, 3)),
    "group": Workload(groups.keyed, 200_000),
    "poison": Workload(groups.poisoned, 4_000),
    "backup": Workload(backups.backup, 200_000),
    "restore": Workload(backups.restore, 200_000),
    "kv-put": Workload(cli_workloads.kv_put, 3_000),
    "kv-get": Workload(cli_workloads.kv_get, 3_000),
}


def measure(broker: Broker, case: Case, runs: int) -> list[Sample]:
    """Run a case `runs` times. Return no samples if any run fails."""
    samples = []
    try:
        for _ in range(runs):
            delete_streams(broker)
            sample = WORKLOADS[case.workload].run(broker, case)
            samples.append(sample)
            remarks = "".join(f"; {remark}" for remark in [sample.note, *sample.faults] if remark)
            click.echo(f"  {report.label(case)}: {sample.per_s:,.0f}/s{remarks}", err=True)
    except RunError as error:
        click.echo(f"  {report.label(case)} failed: {error}", err=True)
        return []
    return samples
