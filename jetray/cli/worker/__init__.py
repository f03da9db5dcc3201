"""`jetray worker`: run a handler as an elastic pool of workers, in a terminal or deployed."""

import click

from jetray.cli.worker import deployed, run

worker = click.Group(
    "worker",
    [run.run, deployed.deploy, deployed.list_pools, deployed.logs, deployed.stop],
    help="Run handlers for message groups and pull consumers.",
)
