"""Runs the Ray Data script against each broker, and prints its rates and memory."""

import json
import os
import subprocess
import sys

import click

from jetray.actors.ray import ray_settings
from loadtest.bench.case import nats
from loadtest.brokers import ROOT, Broker, JetrayUp, NatsServer, scratch_directory

BROKERS = {"jetray": JetrayUp, "nats-server": NatsServer}


def measure(broker: Broker, replicas: int, rows: int, size: int, concurrency: int) -> None:
    config = {"name": "ROWS", "subjects": ["rows.*"], "num_replicas": replicas}

    def run(action: str, label: str) -> None:
        pids = [each.pid for each in broker.processes]
        arguments = action, ",".join(broker.urls), rows, size, concurrency, *pids
        command = [sys.executable, "-m", "loadtest.measure.data.script", *map(str, arguments)]
        done = subprocess.run(
            command, cwd=ROOT, env=os.environ | ray_settings.LOCAL, capture_output=True, text=True
        )
        if done.returncode:
            raise SystemExit(f"{action} failed:\n{done.stderr}")
        print(f"  {label}: {done.stdout.splitlines()[-1]}", flush=True)

    nats(broker, "request", "$JS.API.STREAM.CREATE.ROWS", json.dumps(config))
    run("write", "write_stream")
    run("read", "read_stream")
    direct = json.dumps(config | {"allow_direct": True})
    nats(broker, "request", "$JS.API.STREAM.UPDATE.ROWS", direct)
    run("read", "read_stream, with allow_direct")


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
    """Write a dataset to a stream and read it back, each in a new program with a Ray of its own."""
    for name in names:
        for count in replicas:
            print(f"{name}, {count} replicas, {rows:,} rows of {size} bytes", flush=True)
            with scratch_directory(parent) as home, BROKERS[name](home / name, count) as broker:
                measure(broker, count, rows, size, concurrency)
