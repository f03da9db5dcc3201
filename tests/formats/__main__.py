"""Records the formats that this checkout writes."""

import asyncio
import tempfile
from pathlib import Path

import click

from tests.formats import fixture, schemas


@click.group(help=__doc__)
def main():
    pass


@main.command("schemas")
def write_schemas():
    """Rewrite the snapshot of the schemas."""
    schemas.SNAPSHOT.write_text(schemas.render())
    schemas.API_SNAPSHOT.write_text(schemas.render_api())


@main.command("fixture")
def add_fixture():
    """Add a fixture. One that a release wrote is never changed."""
    archive = Path(__file__).with_name(f"{len(fixture.KEPT) + 1:02}.tar.xz")
    with tempfile.TemporaryDirectory() as root:
        asyncio.run(fixture.pack(Path(root), archive))
    click.echo(f"wrote {archive}")


main()
