"""Runs the Ray Data script against each broker, and prints its rates and memory."""

import os
import subprocess
import sys

import click

from jetray.actors.ray import ray_settings
from loadtest.brokers import ROOT, Broker, JetrayUp, NatsServer, scratch_directory

BROKERS = {"jetray": JetrayUp, "nats-server": NatsServer}


def measure(broker: Broker, *numbers: int) -> None:
    arguments = ",".join(broker.urls), *numbers, *(each.pid for each in broker.processes)
    command = [sys.executable, "-m", "loadtest.measure.data.script", *map(str, arguments)]
    env = os.environ | ray_settings.LOCAL
    done = subprocess.run(command, cwd=ROOT, env=env, stderr=subprocess.PIPE, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)


@click.command()
@click.option("--rows", default=1_000_000)
@click.option("--size", default=128, help="Of a payload, in bytes.")
@click.option("--replicas", multiple=True, type=int, default=(1, 3), help="And as many nodes.")
@click.option("--broker", "names", multiple=True, type=click.Choice(BROKERS), default=[*BROKERS])
@click.option("--concurrency", default=1, help="Of the write.")
@click.option("--dir", "parent", default=".", help="Where to keep data meanwhile.")
def main(
    rows: int, size: int, replicas: list[int], names: list[str], concurrency: int, parent: str
) -> None:
    """Write a dataset to a stream and read it back, in a program with a Ray of its own."""
    for name in names:
        for count in replicas:
            print(f"{name}, {count} replicas, {rows:,} rows of {size} bytes", flush=True)
            with scratch_directory(parent) as home, BROKERS[name](home / name, count) as broker:
                measure(broker, count, rows, size, concurrency)
