"""`jetray backup inspect`, `verify` and `cat`.

These commands need no server, and change no backup.
"""

import base64
import sys
from collections.abc import Sequence
from typing import Any

import click
from msgspec import Struct, json

from jetray.backup.format.archive import ArchiveHead
from jetray.backup.format.compression import BadBackup
from jetray.backup.restore.outline import StreamOutline
from jetray.backup.storage.directory import BackupChain, BackupDirectory, state_json
from jetray.backup.storage.location import Location
from jetray.backup.storage.sets import BackupSet, is_set, open_member
from jetray.cli.backup import options
from jetray.cli.backup.output import FAILURES, describe_error, failure, progress_bar, run, say, warn
from jetray.cli.tables import counted, print_json
from jetray.protocol import headers
from jetray.protocol.api.api_json import format_time
from jetray.terminal import plain_json
from jetray.wire.batch import StoredBatch


class BackupContents(Struct):
    """What reading a whole backup found: its count of messages, and the time of the newest."""

    messages: int = 0
    newest_ns: int = 0


@click.command()
@click.argument("directory", type=options.Directory(exists=True))
def inspect(directory: Location) -> None:
    """Show a backup's config, state and consumers, as JSON; or those of each in a set."""

    async def work() -> None:
        if not await is_set(directory):
            return print_json(await _inspected(directory))
        found = await BackupSet.open(directory)
        streams = {str(each): await _inspected(directory / each) for each in found.members}
        print_json({"streams": streams, "missing": list(map(str, found.missing))})

    run(work())


@click.command()
@options.sources
@click.option("--all", "every", is_flag=True, help="It must be a set; otherwise it may be.")
def verify(directories: tuple[Location, ...], every: bool) -> None:
    """Read all of a backup, or of a set of them, and check it."""

    async def verdict(backup: BackupChain) -> str:
        messages = counted((await check(backup)).messages, "message")
        consumers = counted(len(backup.head.consumers), "consumer")
        return f"sound: {', '.join([messages, consumers, *keyed_counts(backup.head)])}"

    async def work() -> None:
        if not (every or await is_set(directories[-1])):
            return say(await verdict(await BackupChain.open(directories)))
        found = await open_set(directories[-1])
        faults = [f"{each}: it could not be saved" for each in found.missing]
        for member in found.members:
            try:
                say(f"{member}: {await verdict(await open_member(directories, member))}")
            except FAILURES as error:
                faults.append(f"{member}: {describe_error(error)}")
        if faults:
            raise failure(
                f"the set has no sound backup of {counted(len(faults), 'stream')}", faults
            )
        say(f"sound: {counted(len(found.members), 'stream')}")

    run(work())


@click.command()
@options.sources
@options.selecting
def cat(directories: tuple[Location, ...], **selection: Any) -> None:
    """Print a backup's messages, one JSON object a line."""
    wanted = options.edit_of(selection)

    async def work() -> None:
        backup, count = await open_one(directories), 0
        async for batch in backup.batches(lambda size: None):
            batch = wanted.select(batch)
            lines = json.Encoder().encode_lines(map(_shown, *batch.columns))
            if not lines.isascii() or b"\x7f" in lines:  # JSON escapes the other control codes
                lines = plain_json(lines.decode()).encode()
            sys.stdout.buffer.write(lines)
            count += len(batch.seqs)
        if not count:
            warn(f"selected none of {counted(backup.head.state.messages, 'message')}")

    run(work())


async def open_one(paths: Sequence[Location], otherwise: str = "") -> BackupChain:
    """Open one stream's backup, and refuse a set. `otherwise` ends the advice in that refusal."""
    for path in paths:
        if await is_set(path):
            raise BadBackup(
                f"{path} is a set of backups: name one, as in {path / 'STREAM'}{otherwise}"
            )
    return await BackupChain.open(paths)


async def open_set(root: Location) -> BackupSet:
    """Opens a set, and tells the user of each backup in its directory that it leaves out."""
    found = await BackupSet.open(root)
    for each in found.unlisted:
        warn(
            f"{root / each} is not part of the set, since the last `create --all` did not find it"
            " in the cluster: restore it by itself, or delete it"
        )
    return found


async def check(backup: BackupChain, skipped_groups: tuple[str, ...] = ()) -> BackupContents:
    """Read and check all of a backup. Raises `BadBackup`."""
    StreamOutline.of(backup.config)
    found = BackupContents()
    with progress_bar(f"Checking {backup.directories[-1].path}", backup.size_bytes) as show:
        async for part in backup.parts(lambda size: show(advance=size), skipped_groups):
            if isinstance(part, StoredBatch):
                found.messages += len(part.seqs)
                found.newest_ns = max(found.newest_ns, *part.times)
    return found


def keyed_counts(head: ArchiveHead) -> list[str]:
    """Count a backup's values and waiting outputs in words, if it has a group with state."""
    states = head.keyed_states.values()
    values, outputs = sum(each.values for each in states), sum(each.output_count for each in states)
    return [counted(values, "value"), counted(outputs, "waiting output")] if states else []


async def _inspected(path: Location) -> dict[str, Any]:
    directory = await BackupDirectory.open(path)
    head, summary = await directory.head(), directory.summary
    shown: dict[str, Any] = {
        "config": summary.config,
        "state": state_json(head.state),
        "consumers": head.consumers,
    }
    if summary.account:
        shown["account"] = summary.account
    if places := head.state.jetray_source_cursors:
        shown["source_seqs"] = {key: place.seq for key, place in places.items()}
    if summary.increment:
        shown["increment_after_seq"] = summary.increment.after_seq
    return shown


def _shown(seq: int, time_ns: int, subject: bytes, block: bytes, payload: bytes) -> dict[str, Any]:
    shown: dict[str, Any] = {"seq": seq, "time": format_time(time_ns), **_text("subject", subject)}
    try:
        fields: dict[str, list[str]] = {}
        for name, value in headers.parse(block) if block else ():
            fields.setdefault(name.decode(), []).append(value.decode())
        shown |= {"headers": fields} if fields else {}
    except UnicodeDecodeError:
        shown |= _text("headers", block)
    return shown | _text("payload", payload)


def _text(name: str, value: bytes) -> dict[str, str]:
    try:
        return {name: value.decode()}
    except UnicodeDecodeError:
        return {f"{name}_base64": base64.b64encode(value).decode()}
