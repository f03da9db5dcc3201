"""The table of the benchmark's workloads, and how one is run."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

import click

from loadtest.bench import backups, cli_workloads, groups, half_load, load, report, work_queue
from loadtest.bench.case import (
    Case,
    RunError,
    Sample,
    delete_streams,
    on_connection,
    wait_for_spares,
)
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
    **{name: Workload(load.run, each.messages) for name, each in load.LOADS.items()},
    "workqueue": Workload(work_queue.work_queue, 100_000, replicas=(1, 3)),
    "group": Workload(groups.keyed, 200_000),
    "poison": Workload(groups.poisoned, 4_000),
    "backup": Workload(backups.backup, 200_000),
    "restore": Workload(backups.restore, 200_000),
    "kv-put": Workload(cli_workloads.kv_put, 3_000),
    "half-load": Workload(half_load.half_load, 200_000),
}


def default_messages(workload: str, size_bytes: int) -> int:
    return min(WORKLOADS[workload].messages, RUN_BYTES // size_bytes)


def measure(brokers: Mapping[str, Broker], case: Case, runs: int) -> dict[str, list[Sample]]:
    """Run a case `runs` times on each broker, in turns. A broker that fails gets no samples."""
    samples: dict[str, list[Sample]] = {name: [] for name in brokers}
    working = dict(brokers)
    for _ in range(runs):
        for name, broker in list(working.items()):
            try:
                samples[name].append(_run_once(broker, case))
                outcome = report.describe(samples[name][-1])
            except RunError as error:
                samples[name], outcome = [], f"failed: {error}"
                del working[name]
            click.echo(f"{report.label(case)} on {name}: {outcome}", err=True)
    return samples


def _run_once(broker: Broker, case: Case) -> Sample:
    """Run a case, and leave the broker with nothing to do while the next one has its turn."""
    try:
        sample = WORKLOADS[case.workload].run(broker, case)
    except RunError:
        with suppress(RunError):  # the run's own error says more
            delete_streams(broker)
        raise
    delete_streams(broker)
    on_connection(broker, lambda admin: wait_for_spares(admin, broker))
    return sample
