"""`jetray backup edit`: write a filtered or obfuscated copy of a backup, with no server."""

from collections.abc import Sequence
from typing import Any

import click

from jetray.backup.edit import editing
from jetray.backup.format.compression import BadBackup
from jetray.backup.storage.location import Location
from jetray.backup.storage.names import REPLACED_DIR, TO_KEEP_FILE
from jetray.backup.storage.replacing import increment_of
from jetray.backup.storage.writing import writing
from jetray.cli.backup import options
from jetray.cli.backup.output import progress_bar, run, say, warn
from jetray.cli.backup.reading import open_one
from jetray.cli.tables import counted


def _fields(
    context: click.Context, option: click.Parameter, texts: Sequence[str]
) -> tuple[tuple[bytes, bytes], ...]:
    fields = [text.partition(":") for text in texts]
    for name, colon, value in fields:
        if not colon or name.split() != [name] or "\r" in value or "\n" in value:
            raise click.BadParameter('a header is one line, such as "Region: eu"')
    return tuple((name.encode(), value.strip().encode()) for name, _, value in fields)


def _names(
    context: click.Context, option: click.Parameter, texts: Sequence[str]
) -> tuple[bytes, ...]:
    for text in texts:
        if ":" in text or text.split() != [text]:
            raise click.BadParameter(f"{text!r} is not a header's name, such as Region")
    return tuple(text.encode() for text in texts)


@click.command()
@options.sources
@click.argument("destination", metavar="NEW_DIR", type=options.Directory(exists=False))
@options.selecting
@click.option(
    "--set-header", "set_headers", multiple=True, callback=_fields, metavar='"NAME: VALUE"'
)
@click.option("--drop-header", "drop_headers", multiple=True, callback=_names, metavar="NAME")
@click.option("--obfuscate", is_flag=True, help="Replace all that it says, and keep its shape.")
@click.option("--allow-empty", is_flag=True, help="Write it even if no message is selected.")
@options.force
def edit(
    directories: tuple[Location, ...],
    destination: Location,
    obfuscate: bool,
    allow_empty: bool,
    force: bool,
    **selection: Any,
) -> None:
    """Write a new backup from part of another."""
    wanted = options.edit_of(selection)

    async def work() -> None:
        source = await open_one(directories)
        messages = counted(source.head.state.messages, "message")
        # It would be shared along with the result.
        if await destination.entries([REPLACED_DIR, TO_KEEP_FILE]):
            raise BadBackup(f"{destination / REPLACED_DIR} is an unedited backup: write elsewhere")
        async with writing(destination, force, [each.path for each in source.directories]) as draft:
            if draft.old and (dependent := await increment_of(draft.old)):
                raise BadBackup(f"{dependent} builds on {destination}: write to another directory")
            with progress_bar("Editing", source.size_bytes) as show:
                edited = await editing.edit(
                    source, draft, wanted, obfuscate, lambda size: show(advance=size)
                )
            if source.head.state.messages and not edited.messages and not allow_empty:
                raise BadBackup(
                    f"selected none of {messages}: to write it all the same, pass --allow-empty"
                )
        say(f"{destination}: {edited.messages:,} of {messages}")
        for name in edited.absent_headers:
            warn(f"no selected message had the header {name.decode()}")

    run(work())
