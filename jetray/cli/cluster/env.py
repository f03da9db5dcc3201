"""`jetray wait` and `jetray env`: wait for a cluster to be ready, and say how to connect to it."""

import asyncio
import os
import shlex
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import click

from jetray.actors.admin_client import read_access
from jetray.actors.hosts.host_dir import HostDir
from jetray.actors.status import ClusterStatus
from jetray.cli.cluster import status
from jetray.cli.target import Duration, Target, data_directories, data_option, with_target

POLL_S = 0.5
SLOW_NODES_WAIT_S = 30.0  # for the rest of the nodes, once the cluster works without them


@click.command()
@with_target
def env(target: Target) -> None:
    """Print NATS_URL and NATS_TOKEN for a shell to evaluate."""
    cluster = asyncio.run(status.fetch(target))
    urls = ",".join(f"nats://{node.url}" for node in cluster.nodes if node.url)
    click.echo(f"export NATS_URL={shlex.quote(urls)}")
    if target.token:
        click.echo(f"export NATS_TOKEN={shlex.quote(target.token)}")


@click.command()
@data_option
@click.option(
    "--timeout", type=Duration(), default="15m", show_default=True, help="How long to wait."
)
def wait(data: Path | None, timeout: float) -> None:
    """Wait until a cluster that is starting is ready, and show it."""
    directories = data_directories(data)
    deadline_s, usable = time.monotonic() + timeout, None
    new_lines = _follow(HostDir(directories[-1]).log)
    while time.monotonic() < deadline_s:
        click.echo(next(new_lines), nl=False, err=True)
        cluster = _fetch_status(directories)
        if cluster and cluster.meta and cluster.meta.leader:
            if usable is None:
                deadline_s = min(deadline_s, time.monotonic() + SLOW_NODES_WAIT_S)
            usable = cluster
            if cluster.ready:
                break
        time.sleep(POLL_S)
    if usable is None:
        advice = f"see the logs in {directories[-1]}"
        raise click.ClickException(f"the cluster is not ready after {timeout:g} s; {advice}")
    status.show(usable, consumers=False)


def _follow(log: Path) -> Iterator[bytes]:
    """Yield what has been added to the head's host log since the previous time."""
    while not log.exists():
        yield b""
    with log.open("rb") as file:
        file.seek(0, os.SEEK_END)
        while True:
            yield file.read()


def _fetch_status(directories: list[Path]) -> ClusterStatus | None:
    for access in filter(None, map(read_access, directories)):
        with suppress(click.ClickException):
            return asyncio.run(status.fetch(Target(access.urls, None, 0, access)))
    return None
