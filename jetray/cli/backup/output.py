"""How backup commands show progress, results and failures.

Any text may hold names that a client chose, so control characters are escaped before it is shown.
"""

import asyncio
import sys
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import click
import nats.errors
from msgspec import ValidationError
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from jetray.backup.client.client import ServerRefused
from jetray.backup.format.compression import BadBackup
from jetray.backup.storage.location import StoreFailed
from jetray.protocol.api.errors import ApiError
from jetray.terminal import plain, unescaped

# What can go wrong with one stream or one backup, and need not stop the others.
FAILURES = (
    ApiError,
    BadBackup,
    ServerRefused,
    StoreFailed,
    ValidationError,
    nats.errors.Error,
    OSError,
)


def run(work: Coroutine[Any, Any, None]) -> None:
    try:
        asyncio.run(work)
    except BrokenPipeError:
        raise
    except FAILURES as error:
        raise failure(describe_error(error)) from None


def describe_error(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "the server stopped answering"
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def failure(summary: str, details: Sequence[str] = ()) -> click.ClickException:
    return click.ClickException("\n  ".join(map(plain, [summary, *details])))


def say(line: str) -> None:
    click.echo(plain(line))


def warn(line: str) -> None:
    click.echo(plain(line), err=True)


@contextmanager
def progress_bar(title: str, total: int | None) -> Iterator[Callable[..., None]]:
    console = Console(file=unescaped(sys.stderr))
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        yield partial(progress.update, progress.add_task(escape(plain(title)), total=total))
