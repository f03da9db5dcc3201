"""The command `make bench`. It runs each broker in turn, alone, through the same cases."""

import itertools
import os
import sys
from collections.abc import Sequence

import click
from rich.console import Console

from loadtest.bench import report
from loadtest.bench.case import Case
from loadtest.bench.workloads import NODES, RUN_BYTES, WORKLOADS, measure
from loadtest.brokers import Broker, BrokerError, JetrayUp, NatsServer, scratch_directory

BASELINES = {"always": "nats-server, sync always", "default": "nats-server, default"}
COUNT = click.IntRange(min=1)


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
    type=click.Choice([*BASELINES, "none"]),
    default=list(BASELINES),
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
        for mode in filter(BASELINES.__contains__, against):
            brokers[BASELINES[mode]] = NatsServer(home / mode, NODES, sync_always=mode == "always")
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
