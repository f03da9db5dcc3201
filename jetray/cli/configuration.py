"""`jetray config`."""

from pathlib import Path

import click

from jetray import config as config_file


@click.group()
def config() -> None:
    """Work with configuration files."""


@config.command()
@click.argument("file", type=click.Path(path_type=Path))
def check(file: Path) -> None:
    """Check a file without running anything."""
    config_file.load(file)
    click.echo(f"{file} is valid")


@config.command()
@click.argument("file", type=click.Path(path_type=Path), required=False)
def show(file: Path | None) -> None:
    """Print every key with its value: from FILE, or else the default. Secrets are left out."""
    click.echo(config_file.dump(config_file.load(file) if file else config_file.Config()), nl=False)
