"""`jetray backup`: make and restore backups, and work on them with no server."""

import asyncio
import base64
import sys
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click
import nats.errors
from msgspec import ValidationError, json
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from jetray.backup import editing
from jetray.backup.archive import BadBackup
from jetray.backup.client import Refused, Server
from jetray.backup.directory import Backup, Layer, members_of_set, state_json, writing, writing_set
from jetray.backup.times import parse_moment
from jetray.cli.tables import counted
from jetray.cli.target import Target, with_target
from jetray.protocol import headers
from jetray.protocol.api_json import format_time, is_valid_name
from jetray.protocol.errors import ApiError
from jetray.protocol.subjects import is_valid_filter

_SOURCES = click.argument(
    "directories",
    nargs=-1,
    required=True,
    metavar="DIR [INCREMENT]...",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
)
_FORCE = click.option("--force", is_flag=True, help="Replace a backup that is there already.")


@click.group()
def backup() -> None:
    """Back streams up, restore them, and look into or edit backups."""


@backup.command()
@click.argument("arguments", nargs=-1, required=True, metavar="STREAM DIR")
@click.option("--all", "every", is_flag=True, help="Every stream, each into DIR/STREAM.")
@click.option(
    "--since",
    metavar="EARLIER_DIR",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Only what has changed since that backup or increment.",
)
@click.option("--consumers/--no-consumers", default=True, help="Include consumers.")
@_FORCE
@with_target
def create(
    target: Target,
    arguments: tuple[str, ...],
    every: bool,
    since: Path | None,
    consumers: bool,
    force: bool,
) -> None:
    """Back a stream up, as of one moment, while it goes on serving."""
    if len(arguments) != (1 if every else 2):
        raise click.UsageError("give a STREAM and a DIR, or --all and a DIR")
    root = Path(arguments[-1])

    async def save(server: Server, stream: str, path: Path, earlier: Path | None) -> None:
        base = await Layer.open(earlier) if earlier else None
        async with writing(path, force, [base.path] if base else []) as draft:
            with _bar(f"Backing up {stream}", None) as show:
                await server.back_up(
                    stream, draft, base, consumers, lambda n, of: show(completed=n, total=of)
                )
        state, what = draft.summary.state, "an increment of " if base else ""
        click.echo(
            f"{path}: {what}{stream}, {counted(state['messages'], 'message')},"
            f" up to sequence {state['last_seq']}"
        )

    async def run() -> None:
        async with _server(target) as server:
            streams = await server.stream_names() if every else [arguments[0]]
            for stream in streams:
                if not is_valid_name(stream) or "\0" in stream:
                    raise click.ClickException(f"{stream!r} is not a stream's name")
            if not every:
                return await save(server, streams[0], root, since)
            bases = {path.name: path for path in await members_of_set(since)} if since else {}
            async with writing_set(root, streams, force, since):
                for stream in streams:
                    await save(server, stream, root / stream, bases.get(stream))

    _run(run())


@backup.command()
@_SOURCES
@click.option("--all", "every", is_flag=True, help="Every stream that `create --all` saved.")
@click.option("--name", help="Restore under this name.")
@click.option("--replicas", type=click.IntRange(1, 5), help="Restore with this many replicas.")
@click.option("--subject", "subjects", multiple=True, help="Listen to these subjects instead.")
@with_target
def restore(
    target: Target,
    directories: tuple[Path, ...],
    every: bool,
    name: str | None,
    replicas: int | None,
    subjects: tuple[str, ...],
) -> None:
    """Restore a backup, with its increments in order. The stream appears whole or not at all."""
    if every and (name or subjects):
        raise click.UsageError("--name and --subject are for one stream, not for --all")
    changes = {"name": name, "num_replicas": replicas, "subjects": subjects}

    async def run() -> None:
        sources = [
            await Backup.open(each)
            for each in (await _each_stream(directories) if every else [directories])
        ]
        for source in sources:
            await _verify(source)
        async with _server(target) as server:
            for source in sources:
                config = source.config | {key: value for key, value in changes.items() if value}
                if not is_valid_name(str(config.get("name", ""))):
                    raise click.ClickException(f"{config.get('name')!r} is not a stream's name")
                with _bar(f"Restoring {config['name']}", source.size_bytes) as show:
                    info = await server.restore(source, config, lambda size: show(advance=size))
                messages = counted(info["state"]["messages"], "message")
                click.echo(f"restored {config['name']}: {messages}")

    _run(run())


@backup.command()
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
def inspect(directory: Path) -> None:
    """Show a backup's config, state and consumers, as JSON."""

    async def run() -> None:
        layer = await Layer.open(directory)
        head, increment = await layer.head(), layer.summary.increment
        shown = {
            "config": layer.summary.config,
            "state": state_json(head.state),
            "consumers": head.consumers,
        }
        after = {"increment_after_seq": increment.after_seq} if increment else {}
        click.echo(json.format(json.encode(shown | after)))

    _run(run())


@backup.command()
@_SOURCES
def verify(directories: tuple[Path, ...]) -> None:
    """Read all of a backup, and check it."""

    async def run() -> None:
        source = await Backup.open(directories)
        messages = counted(await _verify(source), "message")
        click.echo(f"sound: {messages}, {counted(len(source.head.consumers), 'consumer')}")

    _run(run())


def _moment(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    try:
        return None if text is None else parse_moment(text, time.time_ns())
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _filters(
    context: click.Context, option: click.Parameter, texts: Sequence[str]
) -> tuple[bytes, ...]:
    for text in texts:
        if not is_valid_filter(text.encode()):
            raise click.BadParameter(f"{text!r} is not a subject, such as orders.* or orders.>")
    return tuple(text.encode() for text in texts)


def _fields(
    context: click.Context, option: click.Parameter, texts: Sequence[str]
) -> tuple[tuple[bytes, bytes], ...]:
    fields = [text.partition(":") for text in texts]
    for name, colon, value in fields:
        if not colon or name.split() != [name] or "\r" in value or "\n" in value:
            raise click.BadParameter('a header is one line, such as "Region: eu"')
    return tuple((name.encode(), value.strip().encode()) for name, _, value in fields)


def _selecting(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--to-time", "last_ns", callback=_moment, help='Such as "2h ago".'),
        click.option(
            "--from-time", "first_ns", callback=_moment, help='Such as "2026-01-31 14:00 UTC".'
        ),
        click.option("--to-seq", "last_seq", type=click.IntRange(0), help="The last sequence."),
        click.option("--from-seq", "first_seq", type=click.IntRange(0), help="The first sequence."),
        click.option("--subject", "subjects", multiple=True, callback=_filters, help="Only these."),
    ):
        command = option(command)
    return command


@backup.command()
@_SOURCES
@_selecting
def cat(directories: tuple[Path, ...], **selection: Any) -> None:
    """Print a backup's messages, one JSON object a line."""
    wanted = _edit(selection)

    async def run() -> None:
        async for batch in (await Backup.open(directories)).batches(lambda size: None):
            batch = wanted.apply(batch)
            columns = batch.seqs, batch.times, batch.subjects, batch.headers, batch.payloads
            sys.stdout.buffer.write(json.Encoder().encode_lines(map(_shown, *columns)))

    _run(run())


@backup.command()
@_SOURCES
@click.argument("destination", metavar="NEW_DIR", type=click.Path(file_okay=False, path_type=Path))
@_selecting
@click.option(
    "--set-header", "set_headers", multiple=True, callback=_fields, metavar='"NAME: VALUE"'
)
@click.option("--drop-header", "dropped", multiple=True, metavar="NAME")
@click.option("--obfuscate", is_flag=True, help="Replace all that it says, and keep its shape.")
@_FORCE
def edit(
    directories: tuple[Path, ...],
    destination: Path,
    dropped: tuple[str, ...],
    obfuscate: bool,
    force: bool,
    **selection: Any,
) -> None:
    """Write a new backup from part of another."""
    wanted = _edit(selection | {"drop_headers": tuple(name.encode() for name in dropped)})

    async def run() -> None:
        source = await Backup.open(directories)
        async with writing(destination, force, directories) as draft:
            with _bar("Editing", source.size_bytes) as show:
                state = await editing.edit(
                    source, draft, wanted, obfuscate, lambda size: show(advance=size)
                )
        messages = counted(source.head.state.messages, "message")
        click.echo(f"{destination}: {state.messages:,} of {messages}")

    _run(run())


def _edit(selection: dict[str, Any]) -> editing.Edit:
    wanted = editing.Edit(**{key: value for key, value in selection.items() if value is not None})
    if wanted.first_seq > wanted.last_seq or wanted.first_ns > wanted.last_ns:
        raise click.UsageError("a range ends before it begins")
    return wanted


def _shown(seq: int, time_ns: int, subject: bytes, block: bytes, payload: bytes) -> dict[str, Any]:
    shown: dict[str, Any] = {
        "seq": seq,
        "time": format_time(time_ns),
        "subject": subject.decode(errors="replace"),
    }
    for name, value in headers.parse(block) if block else ():
        values = shown.setdefault("headers", {}).setdefault(name.decode(errors="replace"), [])
        values.append(value.decode(errors="replace"))
    try:
        return shown | {"payload": payload.decode()}
    except UnicodeDecodeError:
        return shown | {"payload_base64": base64.b64encode(payload).decode()}


async def _verify(source: Backup) -> int:
    count = 0
    with _bar(f"Checking {source.layers[-1].path}", source.size_bytes) as show:
        async for batch in source.batches(lambda size: show(advance=size)):
            count += len(batch.seqs)
    return count


async def _each_stream(roots: Sequence[Path]) -> list[list[Path]]:
    """For each stream in the last, its directories back to a full backup."""
    chains = []
    for last in await members_of_set(roots[-1]):
        chain = [last]
        for root in reversed(roots[:-1]):
            if (await Layer.open(chain[0])).summary.increment is not None:
                chain.insert(0, root / last.name)
        chains.append(chain)
    if not chains:
        raise click.ClickException(f"{roots[-1]} has no directory for any stream")
    return chains


@asynccontextmanager
async def _server(target: Target) -> AsyncIterator[Server]:
    async with target.connect() as session:
        yield Server(session.client, target.timeout_s)


@contextmanager
def _bar(title: str, total: int | None) -> Iterator[Callable[..., None]]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        yield partial(progress.update, progress.add_task(escape(title), total=total))


def _run(work: Coroutine[Any, Any, None]) -> None:
    try:
        asyncio.run(work)
    except TimeoutError:
        raise click.ClickException("the server stopped answering") from None
    except (ApiError, BadBackup, Refused, ValidationError, nats.errors.Error) as error:
        raise click.ClickException(str(error)) from None
