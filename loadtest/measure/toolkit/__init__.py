"""Measures the parts of the Python toolkit that use no Ray."""

import click

from loadtest.measure.toolkit import client, files, start

main = click.Group(
    commands={"client": client.main, "files": files.main, "start": start.main},
    help="Measure the Python client, export and import, or the start of a test's broker.",
)
