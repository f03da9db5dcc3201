"""The `jetray` command."""

import click

from jetray.cli import configuration, status, up
from jetray.cli.failures import Commands


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="jetray")
def main() -> None:
    """A message broker that speaks NATS and JetStream and runs on Ray."""


main.add_command(up.up)
main.add_command(status.status)
main.add_command(configuration.config)
