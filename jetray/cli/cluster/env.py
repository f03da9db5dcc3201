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
from jetray.actors.hosts.head_state import HeadState, HostReport
from jetray.actors.hosts.host_dir import HostDir
from jetray.actors.status import ClusterStatus
from jetray.cli.cluster import status
from jetray.cli.target import Duration, Target, data_directories, data_option, with_target
from jetray.terminal import plain

POLL_S = 0.5
SLOW_NODES_WAIT_S = 30.0  # for the rest of the nodes, once the cluster works without them


@click.command()
@with_target
def env(target: Target) -> None:
    """Print NATS_URL, NATS_TOKEN and JETRAY_MONITOR_URL for a shell to evaluate."""
    cluster = asyncio.run(status.fetch(target))
    urls = ",".join(f"nats://{node.url}" for node in cluster.nodes if node.url)
    click.echo(f"export NATS_URL={shlex.quote(urls)}")
    if target.token:
        click.echo(f"export NATS_TOKEN={shlex.quote(target.token)}")
    actors = (actor for node in cluster.nodes for actor in node.actors)
    if pages := ",".join(actor.monitor_url for actor in actors if actor.monitor_url):
        click.echo(f"export JETRAY_MONITOR_URL={shlex.quote(pages)}")


@click.command()
@data_option
@click.option(
    "--timeout", type=Duration(), default="15m", show_default=True, help="How long to wait."
)
def wait(data: Path | None, timeout: float) -> None:
    """Wait until a cluster that is starting is ready, and show it.

    On the head of `ray up` it also waits until each host is set up, and fails if one could not be.
    """
    directories = data_directories(data)
    head = HostDir(directories[-1])
    deadline_s, usable_s = time.monotonic() + timeout, None
    new_lines = _follow(head.log)
    while True:
        click.echo(next(new_lines), nl=False, err=True)
        now_s, hosts = time.monotonic(), _hosts(head)
        states = {"pending"} if hosts is None else {host.state for host in hosts}
        if "failed" in states and "pending" not in states:
            raise click.ClickException(_with_problems("a host could not be set up", hosts))
        cluster = None if states & {"pending", "waiting"} else _fetch_status(directories)
        if cluster and cluster.meta and cluster.meta.leader:
            usable_s = usable_s or now_s
            if cluster.ready or now_s >= min(deadline_s, usable_s + SLOW_NODES_WAIT_S):
                break
        if now_s >= deadline_s:
            failure = f"the cluster is not ready after {timeout:g} s; see the logs in {head.data}"
            raise click.ClickException(_with_problems(failure, hosts))
        time.sleep(POLL_S)
    status.show(cluster, consumers=False)
    if remarks := _with_problems("", hosts):
        click.echo(remarks)


def _hosts(head: HostDir) -> list[HostReport] | None:
    """Return the hosts' progress since the last `ray up`, or None if it is not yet known."""
    state = HeadState(head)
    launch = state.launch()
    return state.report(launch) if launch and launch.cluster else []


def _with_problems(heading: str, hosts: list[HostReport] | None) -> str:
    lines = (plain(f"{host.address}: {host.problem}") for host in hosts or () if host.problem)
    return "\n".join([heading, *lines])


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
