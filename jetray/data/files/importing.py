"""Imports a file in two passes: the first checks every row, and only the second stores any.

Rows that an earlier import has stored are never stored again, or left out, unless the caller says
which of the two it wants.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import aclosing, closing, suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_128

from jetray import files
from jetray.data import limits
from jetray.data.connection import Connection, retrying
from jetray.data.errors import Interrupted, StreamError
from jetray.data.files.file_rows import ReadOptions
from jetray.data.files.input_file import Batch, InputFile
from jetray.data.files.journal import Journal, Record, row_hashes
from jetray.data.files.spool import Spool
from jetray.data.files.storing import Storer, settle
from jetray.data.ranges import resolve_range
from jetray.data.reader import read_messages
from jetray.data.stream_info import StreamInfo, stream_info
from jetray.protocol.api.api_json import format_time
from jetray.protocol.api.errors import ApiError

Progress = Callable[[str, float], None]  # takes the name of a pass, and its fraction that is done


class AlreadyImported(StreamError):
    """An earlier import has stored some of the rows, or may have. The message says which."""


class _Contents(Struct):
    """What the first pass found."""

    rows: int = 0
    first_hash: bytes = b""
    last_hash: bytes = b""
    digests: dict[int, str] = {}  # of the first so many rows


class FileImport:
    """One run of an import. Its attributes say what was stored, also after `run` has failed."""

    def __init__(self, stream: str, path: Path, options: ReadOptions, records: Path) -> None:
        self._stream, self._path, self._options, self._records = stream, path, options, records
        self.is_json = False
        self.record: Record | None = None  # None until the storing begins
        self.left_out = 0  # rows that were skipped, or stored by an earlier run
        self.duplicates = self.overtaken = 0  # as in `Storer`
        self.held: int | None = None  # how many messages the stream has in the end, if known

    async def run(
        self,
        connection: Connection,
        start: Literal["resume"] | int | None = None,
        progress: Progress = lambda name, fraction: None,
    ) -> None:
        """Store the rows after the first `start`, or with "resume" those that are not stored yet.

        Raises `BadFile`, `StreamError` or `OSError`. If it is cancelled, it first waits a little
        for the acks of the rows in flight.
        """
        info = await self._writable_info(connection)
        journal = Journal(self._records, info)
        records = journal.records()
        path = self._path.resolve().as_uri()  # which is text, whatever bytes the name has
        if any(each.path == path and journal.is_running(each) for each in records):
            raise StreamError("another import of the same file is running")
        files.make_private_directory(self._records)
        with self._path.open("rb") as file, closing(Spool(self._records)) as spool:
            max_payload = connection.client.max_payload
            source = InputFile(file, self._path, self._options, info.config, max_payload)
            lengths = {each.done for each in records} | {start if isinstance(start, int) else 0}
            contents = await self._check(source, spool, lengths, progress)
            digest = contents.digests[contents.rows]
            with journal.locked(digest):
                if journal.find(digest) not in (None, *records):
                    raise StreamError("another import of the same rows has just ended")
                info = await self._writable_info(connection, info.created)
                record = Record(
                    path=path,
                    file_digest=digest,
                    file_rows=contents.rows,
                    first_hash=contents.first_hash,
                    time_ns=time.time_ns(),
                )
                if not isinstance(start, int):
                    record = await self._resumed(connection, info, record, contents, records, start)
                elif start > contents.rows:
                    raise StreamError(f"it has only {contents.rows:,} rows to skip")
                else:
                    record.done = record.skipped = start
                    record.digest = contents.digests[start]
                self.record, self.left_out = record, record.done + len(record.stored)
                if contents.rows:
                    batches = spool.batches() if spool.is_whole else source.batches()
                    await self._store(Storer(connection, info, journal, record), batches, progress)
        with suppress(Interrupted, StreamError, ApiError):  # the rows are stored all the same
            self.held = (await stream_info(connection, self._stream)).state.messages

    async def _writable_info(self, connection: Connection, created: str = "") -> StreamInfo:
        stream = self._stream
        info = await retrying(stream, lambda: stream_info(connection, stream, created))
        if not info.config.subjects:
            raise StreamError(f"stream {stream} has no subjects, so nothing can be published to it")
        if info.config.no_ack:
            raise StreamError(f"stream {stream} has no_ack, so it would not say what it has stored")
        return info

    async def _check(
        self, source: InputFile, spool: Spool, lengths: set[int], progress: Progress
    ) -> _Contents:
        """Read the whole file, and hash its start at each of the lengths and at its end."""
        contents, digest = _Contents(), xxh3_128()
        for batch in source.checked_batches():
            spool.add(batch)
            contents.rows = batch.start + len(batch.hashes)
            for length in (each for each in lengths if batch.start <= each < contents.rows):
                shorter = digest.copy()
                shorter.update(b"".join(batch.hashes[: length - batch.start]))
                contents.digests[length] = shorter.hexdigest()
            digest.update(b"".join(batch.hashes))
            contents.first_hash = contents.first_hash or batch.hashes[0]
            contents.last_hash, self.is_json = batch.hashes[-1], batch.is_json
            progress("Checking", batch.progress)
            await asyncio.sleep(0)  # for the server's pings, and for Ctrl-C
        contents.digests[contents.rows] = digest.hexdigest()
        return contents

    async def _resumed(
        self,
        connection: Connection,
        info: StreamInfo,
        new: Record,
        contents: _Contents,
        records: list[Record],
        resume: Literal["resume"] | None,
    ) -> Record:
        """Return `new` with what earlier imports have stored. Raises `AlreadyImported`."""
        stream = self._stream
        alike = [
            each
            for each in records
            if each.first_hash == new.first_hash and contents.digests.get(each.done) == each.digest
        ]
        old = max(alike, key=lambda r: (r.file_digest == new.file_digest, r.done), default=None)
        last = next((each for each in records if each.path == new.path), None)
        if last and last not in alike and last.done < last.file_rows and last.reach:
            raise AlreadyImported(
                f"an unfinished import of {_when(last)} read other rows from this file, or had"
                f" another --subject. {describe(last)} Pass --skip {last.done} to go on from there,"
                " or --again to store every row"
            )
        if old and old.reach and old.after_sequence > info.state.last_seq:
            raise AlreadyImported(
                f"{stream} has lost messages since an import of {_when(old)}, as a memory stream"
                " does in a restart. Pass --again to store every row"
            )
        newest = next((each for each in records if each.first_hash == new.first_hash), None)
        if old and newest and old.done < min(newest.done, new.file_rows):
            raise AlreadyImported(
                f"an import of {_when(newest)}, of a file that starts like this one, may have"
                f" stored its rows after row {old.done:,}. If not, pass --skip {old.done}"
            )
        shown = old
        if old and (in_flight := old.unconfirmed):
            was_in_order = len(in_flight) == old.sent - old.done and not old.stored
            await settle(connection, info, old)
            if was_in_order and old.stored == in_flight[: len(old.stored)]:
                shown = replace(old, done=old.done + len(old.stored), stored=[])
            if old.unconfirmed:
                raise AlreadyImported(
                    f"an import of {_when(old)} was interrupted. {describe(old)} The stream has"
                    f" removed or renamed messages since, so it cannot tell. Pass --skip {old.done}"
                    f" to risk doubles, or --skip {old.sent} to risk leaving rows out"
                )
        if old and shown and old.reach:
            found = f"an import of {_when(old)} has stored these rows in {stream}"
            if shown.done < new.file_rows or old.skipped:
                found = f"an import of {_when(old)} has stored some of these rows in {stream}."
                found += f" {describe(replace(shown, file_rows=new.file_rows))[:-1]}"
        elif await self._ends_with(connection, info, contents):
            found = f"the last messages of {stream} are these rows"
            old = replace(new, done=new.file_rows, digest=new.file_digest)
        else:
            return new
        if not resume:
            rest = "--resume to store the rest, or " if old.done < new.file_rows else ""
            raise AlreadyImported(f"{found}. Pass {rest}--again to store every row once more")
        old = replace(old, file_digest=new.file_digest, file_rows=new.file_rows, sequences=[])
        return replace(old, path=new.path, time_ns=new.time_ns)

    async def _ends_with(
        self, connection: Connection, info: StreamInfo, contents: _Contents
    ) -> bool:
        """Whether the stream's last messages are the file's rows. This needs no record."""
        last = info.state.last_seq

        async def digest_of_last(count: int) -> str:
            digest = xxh3_128()
            tail = await resolve_range(
                connection, self._stream, start_sequence=last + 1 - count, end_sequence=last
            )
            async with aclosing(read_messages(connection, tail)) as pages:
                async for page in pages:
                    digest.update(b"".join(row_hashes(page)))
            return digest.hexdigest()

        if not 0 < contents.rows <= info.state.messages:
            return False
        with suppress(StreamError):  # a user who may publish need not be allowed to read
            if await digest_of_last(1) == xxh3_128(contents.last_hash).hexdigest():
                return await digest_of_last(contents.rows) == contents.digests[contents.rows]
        return False

    async def _store(self, storer: Storer, batches: Iterator[Batch], progress: Progress) -> None:
        try:
            batch = next(batches, None)
            while batch:
                progress("Storing", batch.progress)
                batch = await _store_and_read_on(storer, batch, batches)
        finally:
            self.duplicates, self.overtaken = storer.duplicates, storer.overtaken
            storer.finish()


async def _store_and_read_on(
    storer: Storer, batch: Batch, batches: Iterator[Batch]
) -> Batch | None:
    """Store a batch, and read the next while the server works."""
    storing = asyncio.create_task(storer.store(batch))
    try:
        await asyncio.sleep(0)
        following = next(batches, None)
        await asyncio.shield(storing)
        return following
    finally:
        try:
            if not storing.done():
                await asyncio.wait([storing], timeout=limits.SILENCE_S)
        finally:
            storing.cancel()
            await asyncio.gather(storing, return_exceptions=True)


def describe(record: Record) -> str:
    """Say in sentences which rows are stored."""
    total = f"of {record.file_rows:,}"
    first = f"Rows {record.skipped + 1:,} to {record.done:,} {total} are stored"
    text = first if record.done > record.skipped else ""
    later = f"of rows {record.done + 1:,} to {max(record.sent, record.done + 1):,}"
    if record.stored:
        count = len(record.stored)
        text = f"{text}, and {count:,} {later}" if text else f"{count:,} {later} are stored"
    if record.unconfirmed:
        unsure = f"{len(record.unconfirmed):,} {later} were sent without an ack, and may be stored"
        text = f"{text}. Another {unsure}" if text else unsure
    return f"{text or 'Nothing was stored'}."


def _when(record: Record) -> str:
    return format_time(record.time_ns // 10**9 * 10**9)
