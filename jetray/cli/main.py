"""The `jetray` command."""

import click

from jetray.cli import backup, configuration, group, worker
from jetray.cli.cluster import env, nodes, rebalance, recover, restart, status
from jetray.cli.deploy import down, host, up
from jetray.cli.failures import RootCommand

COMMANDS = [
    up.up,
    down.down,
    host.host,
    status.status,
    env.env,
    env.wait,
    configuration.config,
    nodes.node,
    rebalance.rebalance,
    recover.recover,
    restart.restart,
    backup.backup,
    group.group,
    worker.worker,
]


@click.group(
    cls=RootCommand, commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="jetray")
def main() -> None:
    """A message broker that speaks NATS and JetStream and runs on Ray."""
