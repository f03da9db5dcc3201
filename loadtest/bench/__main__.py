"""Runs each broker in turn, alone, through the same cases."""

import itertools
import os
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import click
from rich.console import Console

from loadtest.bench import backups, cli_workloads, groups, publishers, report, work_queue
from loadtest.bench.case import Case, RunError, Sample, delete_streams
from loadtest.brokers import Broker, BrokerError, JetrayUp, NatsServer, scratch_directory

NODES = 3
# Runs of large messages get fewer of them.
RUN_BYTES = 256 << 20


class Workload(NamedTuple):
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
RIVALS = {"always": "nats-server, sync always", "default": "nats-server, default"}
COUNT = click.IntRange(min=1)


def measure(broker: Broker, case: Case, runs: int) -> list[Sample]:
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


@click.command(context_settings={"show_default": True})
@click.argument("workloads", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--replicas", multiple=True, type=click.IntRange(1, NODES), help="Repeatable.")
@click.option("--size", multiple=True, type=COUNT, default=[128], help="Bytes; repeatable.")
@click.option("--batch", multiple=True, type=COUNT, default=[100], help="Of atomic; repeatable.")
@click.option("--messages", type=click.IntRange(min=5), help="In a run. [default: by workload]")
@click.option("--clients", type=COUNT, default=1, help="Connections of `nats bench`.")
@click.option("--rounds", type=COUNT, default=7, help="Of workqueue; 70 tries the disk.")
@click.option("--runs", type=COUNT, default=3, help="How many runs each median is taken from.")
@click.option(
    "--against",
    multiple=True,
    type=click.Choice([*RIVALS, "none"]),
    default=list(RIVALS),
    help="nats-server's sync_interval; repeatable.",
)
@click.option(
    "--dir",
    "parent",
    type=click.Path(exists=True, file_okay=False),
    default=".",
    help="Where to keep data meanwhile, which chooses the disk.",
)
def main(
    workloads: Sequence[str],
    replicas: Sequence[int],
    size: Sequence[int],
    batch: Sequence[int],
    messages: int | None,
    clients: int,
    rounds: int,
    runs: int,
    against: Sequence[str],
    parent: str,
) -> None:
    """Measure jetray beside nats-server, three nodes each, on WORKLOADS or on all.

    Exits with 1 if jetray fails a run or breaks a promise in one.
    """
    cases = []
    for name in workloads or WORKLOADS:
        workload = WORKLOADS[name]
        batches = batch if name == "atomic" else batch[:1]
        for copies, size_bytes, length in itertools.product(
            replicas or workload.replicas, size, batches
        ):
            count = messages or min(workload.messages, RUN_BYTES // size_bytes)
            cases.append(Case(name, copies, size_bytes, count, clients, length, rounds))

    results = {}
    with scratch_directory(parent) as home:
        brokers: dict[str, Broker] = {report.JETRAY: JetrayUp(home / "jetray", NODES)}
        for mode in filter(RIVALS.__contains__, against):
            brokers[RIVALS[mode]] = NatsServer(home / mode, NODES, sync_always=mode == "always")
        for name, broker in brokers.items():
            click.echo(name, err=True)
            try:
                with broker:
                    results[name] = {case: measure(broker, case, runs) for case in cases}
            except BrokerError as error:
                raise click.ClickException(f"{name}: {error}") from None

    Console(width=200).print(report.table(results))
    click.echo(f"Medians of {runs}, on {os.cpu_count()} cores. A ratio is jetray over nats-server.")
    ours = results[report.JETRAY].values()
    if not all(ours) or any(sample.faults for samples in ours for sample in samples):
        sys.exit("jetray failed a run or broke a promise: see above.")


if __name__ == "__main__":
    main()
