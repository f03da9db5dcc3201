"""The `jetray` command."""

import click

from jetray.cli import backup, configuration, group, worker
from jetray.cli.cluster import env, nodes, rebalance, recover, restart, status
from jetray.cli.deploy import down, host, up
from jetray.cli.failures import RootCommand

COMMANDS = [
    backup.backup,
    configuration.config,
    down.down,
    env.env,
    env.wait,
    group.group,
    host.host,
    nodes.node,
    rebalance.rebalance,
    recover.recover,
    restart.restart,
    status.status,
    up.up,
    worker.worker,
]


@click.group(
    cls=RootCommand, commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="jetray")
def main() -> None:
    """A message broker that speaks NATS and JetStream and runs on Ray."""
