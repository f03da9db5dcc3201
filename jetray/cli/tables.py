"""Prints tables and JSON for the terminal, with control codes escaped."""

import sys
from collections.abc import Iterable, Sequence

import click
from msgspec import json
from rich.console import Console
from rich.table import Table
from rich.text import Text

from jetray.terminal import plain, plain_json, unescaped

_UNWRAPPED = 10_000  # columns, for output that is not a terminal


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 node" or "1,200 keys"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def print_json(value: object) -> None:
    click.echo(plain_json(json.format(json.encode(value)).decode()))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], wrap: bool = True) -> None:
    """Print a table. Without `wrap`, a narrow terminal gets long lines, and whole cells."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    width = None if wrap and sys.stdout.isatty() else _UNWRAPPED
    console = Console(file=unescaped(sys.stdout), width=width)
    console.print()
    console.print(table)
