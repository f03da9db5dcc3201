"""The command `make bench`. It runs the brokers in turns through the same cases."""

import itertools
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import click

from loadtest.bench import load, python_client, report
from loadtest.bench.case import Case, start_jetray
from loadtest.bench.workloads import NODES, WORKLOADS, default_messages, measure
from loadtest.brokers import Broker, BrokerError, NatsServer, scratch_directory

BASELINES = ("always", "default")
MANY_CLIENTS = {"service", "events", "queue", "fanout"}
COUNT = click.IntRange(min=1)


def applicable(case: Case, messages: int | None) -> Case:
    """Reset each parameter that the case's workload does not have, and set its message count."""
    name, usual = case.workload, Case.usual(case.workload, 0)
    size_bytes = usual.size_bytes if name == "large" else case.size_bytes
    return replace(
        case,
        size_bytes=size_bytes,
        messages=messages or default_messages(name, size_bytes),
        clients=case.clients if name in MANY_CLIENTS else usual.clients,
        batch=case.batch if name == "atomic" else usual.batch,
        client=case.client if name in load.LOADS else usual.client,
        trace_header=case.trace_header and name in load.LOADS,
    )


@click.command(context_settings={"show_default": True})
@click.argument("workloads", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option(
    "--client",
    multiple=True,
    type=click.Choice(load.CLIENTS),
    default=["wire"],
    help=f"Repeatable. nats.py runs only {', '.join(python_client.WORKLOADS)}.",
)
@click.option(
    "--clients",
    multiple=True,
    type=COUNT,
    default=[Case.clients],
    help=f"Connections of {', '.join(sorted(MANY_CLIENTS))}; repeatable.",
)
@click.option("--trace-header", is_flag=True, help="Add a new `traceparent` to every publish.")
@click.option("--replicas", multiple=True, type=click.IntRange(1, NODES), help="Repeatable.")
@click.option("--size", multiple=True, type=COUNT, default=[128], help="Bytes; repeatable.")
@click.option("--batch", multiple=True, type=COUNT, default=[100], help="Of atomic; repeatable.")
@click.option("--messages", type=click.IntRange(min=5), help="In a run. [default: by workload]")
@click.option("--rounds", type=COUNT, default=7, help="Of workqueue; 70 tries the disk.")
@click.option("--runs", type=COUNT, default=3, help="How many runs each median is taken from.")
@click.option(
    "--against",
    multiple=True,
    type=click.Choice([*BASELINES, "none"]),
    default=BASELINES,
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
    client: Sequence[str],
    clients: Sequence[int],
    trace_header: bool,
    replicas: Sequence[int],
    size: Sequence[int],
    batch: Sequence[int],
    messages: int | None,
    rounds: int,
    runs: int,
    against: Sequence[str],
    parent: str,
) -> None:
    """Measure jetray beside nats-server, three nodes each, and print a Markdown table.

    Without WORKLOADS, it runs those from service to fanout. The others have their own clients, and
    ignore --client and --trace-header.

    A machine's speed drifts, so all clusters stay up and take turns, one run each. While one runs,
    the others hold no streams, and idle at about a tenth of a core together.

    Exits with 1 if jetray fails a run or breaks a promise in one.
    """
    asked = [
        applicable(
            Case(name, copies, size_bytes, 0, many, length, rounds, each, trace_header), messages
        )
        for each in client
        for name in workloads or load.LOADS
        for copies, size_bytes, many, length in itertools.product(
            replicas or WORKLOADS[name].replicas, size, clients, batch
        )
    ]
    cases = []
    for case in dict.fromkeys(asked):
        if case.client != "nats.py" or case.workload in python_client.WORKLOADS:
            cases.append(case)
        elif workloads:
            raise click.UsageError(f"{case.workload} needs --client wire or nats.go")

    with scratch_directory(parent) as home, ExitStack() as running:
        try:
            brokers: dict[str, Broker] = {}
            brokers[report.JETRAY] = running.enter_context(start_jetray(home / "jetray", NODES))
            for mode in filter(against.__contains__, BASELINES):
                server = NatsServer(home / mode, NODES, sync_always=mode == "always")
                brokers[mode] = running.enter_context(server)
        except BrokerError as error:
            raise click.ClickException(str(error)) from None
        results = {case: measure(brokers, case, runs) for case in cases}

    click.echo("\n".join(report.lines(results)))
    click.echo(
        f"\nMedians of {runs}, on {os.cpu_count()} cores. A ratio above 1 means that jetray is "
        "faster. A figure in ms is a median latency. p99 and the broker's CPU time per operation "
        f"are for {' / '.join(brokers)}."
    )
    ours = [by_broker[report.JETRAY] for by_broker in results.values()]
    if not all(ours) or any(sample.faults for samples in ours for sample in samples):
        sys.exit("jetray failed a run or broke a promise: see above.")


if __name__ == "__main__":
    main()
