"""Measures what a broker costs in memory and CPU, when idle and for each message."""

import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import click
import psutil

from loadtest.bench import cli_workloads
from loadtest.bench.case import Case, Sample, delete_streams
from loadtest.brokers import Broker, JetrayUp, NatsServer, scratch_directory
from loadtest.measure.processes import actor_kind, cpu_s, processes

IDLE_S = 5
SAMPLE_S = 0.25
WORKLOADS: dict[str, tuple[Callable[[Broker, Case], Sample], int]] = {
    "sync": (cli_workloads.publish_sync, 3_000),
    "async": (cli_workloads.publish_async, 400_000),
    "consume": (cli_workloads.consume_stored, 400_000),
    "core": (cli_workloads.core, 1_000_000),
}


def idle(broker: Broker) -> str:
    time.sleep(IDLE_S)
    running = processes(broker)
    before_s = sum(map(cpu_s, running))
    time.sleep(IDLE_S)
    share = (sum(map(cpu_s, running)) - before_s) / IDLE_S
    size_bytes = sum(each.memory_full_info().pss for each in running)
    return f"{size_bytes / 1e6:,.0f} MB (PSS) in {len(running)} processes, {share:.0%} of a core"


def by_actor(broker: Broker, name: str) -> str:
    """Run a workload, and report each actor's CPU time per message.

    An actor's kind is sampled during the run, since it is a spare before and may be one after.
    """
    workload, messages = WORKLOADS[name]
    before_s = {process: cpu_s(process) for process in processes(broker)}
    kinds: dict[psutil.Process, str] = {}
    with ThreadPoolExecutor(1) as thread:
        run = thread.submit(workload, broker, Case(name, 3, 128, messages))
        while wait([run], SAMPLE_S).not_done:
            for process in before_s:
                with suppress(psutil.NoSuchProcess):
                    if (kind := actor_kind(process)) in ("gateway", "stream", "consumer"):
                        kinds[process] = kind
    costs_us = defaultdict(list)
    for process, kind in kinds.items():
        costs_us[kind].append((cpu_s(process) - before_s[process]) * 1e6 / messages)
    listed = (
        f"{kind} {' '.join(f'{cost:.2f}' for cost in sorted(costs, reverse=True))}"
        for kind, costs in sorted(costs_us.items())
    )
    return f"{run.result().per_s:,.0f}/s; µs a message: {', '.join(listed)}"


@click.command()
def main() -> None:
    """Measure both brokers' idle memory and CPU, and each jetray actor's CPU per message."""
    with scratch_directory() as home:
        with NatsServer(home / "nats", 3) as nats_server:
            print("nats-server, idle:", idle(nats_server))
        with JetrayUp(home / "jetray", 3) as broker:
            print("jetray, idle:", idle(broker))
            for name in WORKLOADS:
                if name != "consume":  # which reads what `async` has stored
                    delete_streams(broker)
                print(f"{name}:", by_actor(broker, name))
