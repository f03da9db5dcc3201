"""The arguments and options that several backup commands take."""

import os
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from jetray.backup.edit.editing import Edit
from jetray.backup.edit.times import parse_user_time
from jetray.backup.storage.local import LocalPath
from jetray.backup.storage.location import StoreFailed
from jetray.backup.storage.urls import parse_url
from jetray.cli.backup.output import failure, warn
from jetray.protocol.subjects import is_valid_filter

# A URL, also a mistyped or quoted one, or a path for scp.
_REMOTE = re.compile(r"(?s:.*)://|(?i:s3|gs|az):|[A-Za-z][\w+.-]*:/|[\w.-]+@[\w.-]+:")


class Directory(click.Path):
    """A directory on this machine, or an object store's URL. Only the first is checked to exist."""

    def __init__(self, exists: bool) -> None:
        super().__init__(exists=exists, file_okay=False)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        text = os.fspath(value)
        if _REMOTE.match(text):
            try:
                return parse_url(text, warn)
            except StoreFailed as error:
                raise failure(str(error)) from None
        if text in ("", "-"):
            self.fail(f"a backup is a directory, and {text!r} names none", param, ctx)
        return LocalPath(Path(os.fsdecode(super().convert(os.path.expanduser(text), param, ctx))))


sources = click.argument(
    "directories", nargs=-1, required=True, metavar="DIR [INCREMENT]...", type=Directory(True)
)
force = click.option("--force", is_flag=True, help="Replace a backup that is there already.")


def selecting(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that choose messages. Their values are for `edit_of`."""
    for option in (
        click.option("--to-time", "last_ns", callback=_time, help='Such as "2h ago".'),
        click.option(
            "--from-time", "first_ns", callback=_time, help='Such as "2026-01-31 14:00 UTC".'
        ),
        click.option("--to-seq", "last_seq", type=click.IntRange(0), help="The last sequence."),
        click.option("--from-seq", "first_seq", type=click.IntRange(0), help="The first sequence."),
        click.option("--subject", "subjects", multiple=True, callback=_filters, help="Only these."),
    ):
        command = option(command)
    return command


def edit_of(values: dict[str, Any]) -> Edit:
    wanted = Edit(**{key: value for key, value in values.items() if value is not None})
    if wanted.first_seq > wanted.last_seq or wanted.first_ns > wanted.last_ns:
        raise click.UsageError("a range ends before it begins")
    return wanted


def _time(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    try:
        return None if text is None else parse_user_time(text, time.time_ns())
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _filters(
    context: click.Context, option: click.Parameter, texts: Sequence[str]
) -> tuple[bytes, ...]:
    for text in texts:
        if not (text.isprintable() and is_valid_filter(text.encode())):
            raise click.BadParameter(f"{text!r} is not a subject, such as orders.* or orders.>")
    return tuple(text.encode() for text in texts)
