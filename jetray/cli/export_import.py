"""`jetray export` and `jetray import`: copy messages between a stream and a file."""

import asyncio
import gc
import io
import os
import re
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import replace

from jetray import extras
from jetray.actors.hosts.host_dir import run_root
from jetray.cli.backup import options
from jetray.cli.backup.output import describe_error, failure, progress_bar, say, warn
from jetray.cli.tables import counted
from jetray.cli.target import Target, with_target
from jetray.data.errors import StreamError
from jetray.data.files.formats import MODULES
from jetray.login import CannotConnect
from jetray.protocol.api.api_json import is_valid_name
from jetray.protocol.subjects import is_valid_literal

if TYPE_CHECKING:
    from jetray.data.connection import Connection
    from jetray.data.files.importing import FileImport


class _Interrupted(Exception):
    """The user pressed Ctrl-C, or the process was asked to end."""


_FAILURES = (_Interrupted, CannotConnect, OSError, StreamError)
# Between collections. It is more than a batch of rows has, which saves a quarter of the time.
_YOUNG_OBJECTS = 100_000


def _stream(context: click.Context, option: click.Parameter, name: str) -> str:
    if not is_valid_name(name):
        raise click.BadParameter(f"{name!r} is not a stream's name. The stream comes first")
    return name


def _file(context: click.Context, option: click.Parameter, text: str) -> Path:
    if "://" in text:  # it is not repeated, since it may hold a password
        raise click.BadParameter("it must be a file on this machine, and not a URL")
    path = Path(text)
    if path.suffix.lower() not in MODULES:
        raise click.BadParameter(f"its extension names its format: one of {', '.join(MODULES)}")
    return path


def _subject(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    filled = re.sub(r"\{[^{}]+\}", "x", text or "")
    is_valid = filled.isprintable() and is_valid_literal(filled.encode())
    if text is not None and (not is_valid or "{" in filled or "}" in filled):
        raise click.BadParameter(f"{text!r} is not a subject, such as orders or 'orders.{{id}}'")
    return text


def _delimiter(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    text = "\t" if text in ("tab", r"\t") else text
    if text is not None and (len(text) != 1 or text in '"\r\n'):
        raise click.BadParameter("it is one character, such as ';', or the word tab")
    return text


def _encoding(context: click.Context, option: click.Parameter, name: str | None) -> str | None:
    try:
        io.TextIOWrapper(io.BytesIO(), "utf-8" if name is None else name)
    except LookupError:
        raise click.BadParameter(f"{name!r} is not an encoding, such as cp1252") from None
    return name


@click.command()
@click.argument("stream", callback=_stream)
@click.argument("path", metavar="FILE", callback=_file)
@options.selecting
@click.option("--allow-empty", is_flag=True, help="Write it even if no message is selected.")
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
@with_target
def export(
    target: Target, stream: str, path: Path, allow_empty: bool, force: bool, **selection: Any
) -> None:
    """Write a stream's messages to a .parquet, .jsonl or .csv file."""
    extras.require("data", "jetray export", "pyarrow")
    from jetray.data.files.exporting import export_stream

    wanted = options.edit_of(selection)

    async def work(connection: "Connection") -> None:
        with progress_bar(f"Exporting {stream}", 1) as show:
            count = await export_stream(
                connection,
                stream,
                path,
                wanted,
                overwrite=force,
                allow_empty=allow_empty,
                progress=lambda fraction: show(completed=fraction),
            )
        say(f"{path}: {counted(count, 'message')} of {stream}")

    try:
        _run(target, work)
    except BrokenPipeError:
        raise
    except _FAILURES as error:
        raise failure(describe_error(error), ["Nothing was written."]) from None


@click.command("import")
@click.argument("stream", callback=_stream)
@click.argument("path", metavar="FILE", callback=_file)
@click.option("--subject", callback=_subject, help="Such as orders, or 'orders.{id}' by column.")
@click.option("--as-json", is_flag=True, help="Store whole rows, even with a column named data.")
@click.option("--delimiter", callback=_delimiter, help="A CSV's, if its first row is unclear.")
@click.option("--encoding", callback=_encoding, help="A text file's, if it is not UTF-8.")
@click.option("--rename-ids", is_flag=True, help="Keep the stream from dropping a repeated id.")
@click.option("--resume", is_flag=True, help="Store only the rows that no earlier import has.")
@click.option("--again", is_flag=True, help="Store every row, even if it was imported before.")
@click.option("--skip", type=click.IntRange(0), metavar="N", help="Store all but the first N rows.")
@with_target
def import_(
    target: Target,
    stream: str,
    path: Path,
    rename_ids: bool,
    resume: bool,
    again: bool,
    skip: int | None,
    **reading: Any,
) -> None:
    """Store the rows of a .parquet, .jsonl or .csv file in a stream.

    An export's rows become its messages again. Any other row becomes a JSON object. The whole file
    is checked before the first row is stored.
    """
    if resume + again + (skip is not None) > 1:
        raise click.UsageError("pass only one of --resume, --again and --skip")
    extras.require("data", "jetray import", "pyarrow")
    from jetray.data.files.file_rows import BadFile, ReadOptions
    from jetray.data.files.importing import FileImport

    if not os.path.isfile(path):
        cause = "is not a regular file" if os.path.exists(path) else "does not exist"
        raise failure(f"{path} {cause}")
    chosen = ReadOptions(**reading, keep_ids=not rename_ids)
    job = FileImport(stream, path, chosen, run_root() / "imports")

    async def work(connection: "Connection") -> None:
        with progress_bar("Checking", 1) as show:
            await job.run(
                connection,
                "resume" if resume else 0 if again else skip,
                # A bar that has reached its total no longer estimates the time.
                lambda name, fraction: show(description=name, completed=min(fraction, 0.999)),
            )

    try:
        _run(target, work)
    except BadFile as error:
        unit = "row" if path.suffix.lower() == ".parquet" else "line"
        place = f"{path}, {unit} {error.place}" if error.place else path
        raise failure(f"{place}: {error}", _after_failure(job)) from None
    except _FAILURES as error:
        cause = f"{path}: {error}" if isinstance(error, StreamError) else describe_error(error)
        raise failure(cause, _after_failure(job)) from None
    assert job.record is not None
    stored = job.record.file_rows - job.left_out - job.duplicates
    how = ", each a whole row as JSON" if job.is_json else ""
    say(f"{stream}: stored {counted(stored, 'message')} from {path}{how}")
    if job.left_out:
        why = "as --skip asked" if skip else "that an earlier import has stored or skipped"
        say(f"Left out {counted(job.left_out, 'row')} {why}.")
    for line in _notes(job):
        warn(line)
    if job.held is not None and job.held < stored:
        warn(f"{stream} now has only {job.held:,}: its limits or retention removed the others.")


def _after_failure(job: "FileImport") -> list[str]:
    from jetray.data.files.importing import describe

    if job.record is None:
        return ["This run stored nothing."]
    lines = [describe(job.record), *_notes(job)]
    if job.record.reach and job.record.done < job.record.file_rows:
        lines.append("To store the rest without doubles, run it with --resume.")
    return lines


def _notes(job: "FileImport") -> list[str]:
    notes = []
    if job.duplicates:
        rows = counted(job.duplicates, "row")
        notes.append(f"Left out {rows} whose Nats-Msg-Id a message of the stream has already.")
    if job.overtaken:
        notes.append(f"Stored {counted(job.overtaken, 'row')} after a later row, on a second try.")
    return notes


def _run(target: Target, work: Callable[["Connection"], Awaitable[None]]) -> None:
    """Run `work` on a connection. A signal cancels it, and then `_Interrupted` is raised."""
    from jetray.data.connection import connect

    async def run() -> None:
        task = asyncio.current_task()
        assert task is not None
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            if signal.getsignal(number) != signal.SIG_IGN:
                with suppress(RuntimeError):  # only the main thread gets signals
                    asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        async with connect(target.urls, replace(target.login, token=target.token)) as connection:
            await work(connection)

    thresholds = gc.get_threshold()
    gc.set_threshold(_YOUNG_OBJECTS)
    try:
        asyncio.run(run())
    except asyncio.CancelledError:
        raise _Interrupted("interrupted") from None
    finally:
        gc.set_threshold(*thresholds)
