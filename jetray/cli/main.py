"""The `jetray` command."""

import pkgutil
from collections import UserDict
from typing import Any

import click

from jetray.cli.failures import RootCommand

# Where each command is defined, within `jetray.cli`.
COMMANDS = {
    "up": "deploy.up:up",
    "down": "deploy.down:down",
    "upgrade": "deploy.upgrade:upgrade",
    "host": "deploy.host:host",
    "deploy": "deploy.existing_ray:deploy",
    "undeploy": "deploy.existing_ray:undeploy",
    "doctor": "doctor.command:doctor",
    "status": "cluster.status:status",
    "env": "cluster.env:env",
    "wait": "cluster.env:wait",
    "config": "configuration:config",
    "node": "cluster.nodes:node",
    "rebalance": "cluster.rebalance:rebalance",
    "recover": "cluster.recover:recover",
    "restart": "cluster.restart:restart",
    "backup": "backup:backup",
    "export": "export_import:export",
    "import": "export_import:import_",
    "group": "group:group",
    "worker": "worker:worker",
}


class _LazyCommands(UserDict[str, Any]):
    """Imports a command when it is looked up, so that none pays for the libraries of the others."""

    def __getitem__(self, name: str) -> Any:
        entry = self.data[name]
        return pkgutil.resolve_name(f"jetray.cli.{entry}") if isinstance(entry, str) else entry


@click.group(
    cls=RootCommand,
    commands=_LazyCommands(COMMANDS),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="jetray")
def main() -> None:
    """A message broker that speaks NATS and JetStream and runs on Ray."""
