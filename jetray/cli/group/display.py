"""Shows what clients wrote: as harmless text, or exactly where no terminal reads it."""

import sys

import click

from jetray.terminal import plain

_CELL_CHARACTERS = 80

raw_option = click.option(
    "--raw", is_flag=True, help="Write only the exact bytes, to a file or a pipe."
)


def as_text(data: bytes) -> str:
    r"""Decode UTF-8. A byte that is no part of it becomes an escape such as `\xff`."""
    return data.decode(errors="backslashreplace")


def shortened(text: str) -> str:
    """Cut a text to fit a table's cell."""
    return text if len(text) <= _CELL_CHARACTERS else f"{text[: _CELL_CHARACTERS - 3]}..."


def print_payload(data: bytes, raw: bool) -> None:
    """Print bytes on one line with escapes or, if `raw`, exactly."""
    if not raw:
        click.echo(plain(as_text(data)))
    elif sys.stdout.isatty():
        raise click.UsageError("A terminal may obey raw bytes. Send them to a file or a pipe.")
    else:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def to_the_second(time: str) -> str:
    """Drop the fraction of a second from a time in RFC 3339 and UTC, which may be empty."""
    return time and f"{time[:19]}Z"
