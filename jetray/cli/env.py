"""`jetray wait` and `jetray env`: when a cluster is ready, and how to connect to it."""

import asyncio
import shlex
import time
from contextlib import suppress
from pathlib import Path

import click

from jetray.actors.console import read_access
from jetray.actors.layout import HOST_DATA, LOCAL_DATA
from jetray.actors.status import ClusterStatus
from jetray.cli import status
from jetray.cli.target import Duration, Target, with_target

POLL_S = 0.5
STRAGGLERS_S = 30.0  # for the rest of the nodes, once the cluster works without them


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
@click.option(
    "--data",
    type=click.Path(path_type=Path),
    envvar="JETRAY_DATA",
    help="The data directory of a cluster run from this machine [env: JETRAY_DATA]",
)
@click.option("--timeout", type=Duration(), default="15m", show_default=True)
def wait(data: Path | None, timeout: float) -> None:
    """Wait until a cluster that is starting is ready, and show it."""
    places = [data] if data else [LOCAL_DATA, HOST_DATA.expanduser()]
    deadline_s, usable = time.monotonic() + timeout, None
    while time.monotonic() < deadline_s:
        cluster = _look(places)
        if cluster and cluster.meta and cluster.meta.leader:
            if usable is None:
                deadline_s = min(deadline_s, time.monotonic() + STRAGGLERS_S)
            usable = cluster
            if cluster.ready:
                break
        time.sleep(POLL_S)
    if usable is None:
        raise click.ClickException(
            f"the cluster is not ready after {timeout:g} s; see the logs in {places[-1]}"
        )
    status.show(usable, consumers=False)


def _look(places: list[Path]) -> ClusterStatus | None:
    for access in filter(None, map(read_access, places)):
        with suppress(click.ClickException):
            return asyncio.run(status.fetch(Target(access.urls, None, 0, access)))
    return None
