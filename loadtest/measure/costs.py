"""Measures what a broker costs in memory and CPU, when idle and for each message."""

import time
from collections import defaultdict

import click

from loadtest.bench.case import Case, Sample, start_jetray
from loadtest.bench.workloads import WORKLOADS, measure
from loadtest.brokers import Broker, NatsServer, scratch_directory
from loadtest.processes import cpu_s, processes

IDLE_S = 5
MEASURED = ("service", "sync", "async", "consume", "core")


def idle(broker: Broker) -> str:
    time.sleep(IDLE_S)
    running = processes(broker)
    before_s = sum(map(cpu_s, running))
    time.sleep(IDLE_S)
    share = (sum(map(cpu_s, running)) - before_s) / IDLE_S
    size_bytes = sum(each.memory_full_info().pss for each in running)
    return f"{size_bytes / 1e6:,.0f} MB (PSS) in {len(running)} processes, {share:.0%} of a core"


def by_actor(sample: Sample) -> str:
    """Report each actor's CPU time per message."""
    costs_us = defaultdict(list)
    for kind, cost_us in sample.cpu_us:
        if kind in ("gateway", "stream", "consumer"):
            costs_us[kind].append(cost_us)
    listed = (
        f"{kind} {' '.join(f'{cost:.2f}' for cost in sorted(costs, reverse=True))}"
        for kind, costs in sorted(costs_us.items())
    )
    return f"{sample.per_s:,.0f}/s; µs a message: {', '.join(listed)}"


@click.command()
def main() -> None:
    """Measure both brokers' idle memory and CPU, and each jetray actor's CPU per message."""
    with scratch_directory() as home:
        with NatsServer(home / "nats", 3) as nats_server:
            print("nats-server, idle:", idle(nats_server))
        with start_jetray(home / "jetray", 3) as broker:
            print("jetray, idle:", idle(broker))
            for name in MEASURED:
                case = Case.usual(name, WORKLOADS[name].messages)
                if not (samples := measure({"jetray": broker}, case, 1)["jetray"]):
                    raise SystemExit("a run failed: see above")
                print(f"{name}:", by_actor(samples[0]))
