"""`jetray upgrade`: install the checkout on a `ray up` cluster, and restart it node by node."""

import shlex
import subprocess
import sys
from pathlib import Path

import click

from jetray.actors.ray import compat
from jetray.cli.target import Duration


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False), default="cluster.yaml")
@click.option("--wait", type=Duration(), default="10m", help="Time allowed for a node to catch up.")
def upgrade(file: Path, wait: float) -> None:
    """Install this checkout and its settings on a `ray up` cluster, and restart node by node.

    No node is restarted unless the install succeeds on every host that can be reached. It checks
    that each node comes back on the new version, and stops at the first that does not. To go back,
    run it on the earlier checkout.
    """
    ray = [sys.executable, "-m", compat.CLI_MODULE]
    if subprocess.call([*ray, "up", "--yes", "--disable-usage-stats", file]):
        raise click.ClickException("`ray up` failed, for the reason above; no node was restarted")
    restart = shlex.join(["jetray", "restart", f"--wait={wait:f}s"])
    if subprocess.call([*ray, "exec", "--disable-usage-stats", file, restart]):
        raise click.ClickException("the upgrade has stopped, for the reason above")
