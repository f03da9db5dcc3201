"""Reads a file to import as batches of messages, each checked against the stream."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
from msgspec import Struct

from jetray.data import outgoing
from jetray.data.columns import BINARY, Column, compute, first_false
from jetray.data.errors import StreamError
from jetray.data.files.file_rows import BadFile, FileRows, ReadOptions
from jetray.data.files.formats import format_of
from jetray.data.files.journal import row_hashes
from jetray.data.stream_info import Config
from jetray.data.writer import check_messages
from jetray.protocol.publish_headers import MESSAGE_ID, message_id


class Batch(Struct):
    """Consecutive rows of a file, ready to publish."""

    start: int  # how many rows come before them
    places: Sequence[int]
    messages: pa.RecordBatch
    hashes: list[bytes]
    is_json: bool
    progress: float


class InputFile:
    """An open file, which gives the same batches each time that it is read."""

    def __init__(
        self, file: BinaryIO, path: Path, options: ReadOptions, config: Config, max_payload: int
    ) -> None:
        self._file, self._options = file, options
        self._format, self._config, self._max_payload = format_of(path), config, max_payload
        self._version = self._current_version()

    def batches(self) -> Iterator[Batch]:
        """Yield all rows. Raises `BadFile`."""
        start = 0
        for rows in self._format.read(self._file, self._options):
            self._check_unchanged()
            messages = self._checked(rows)
            hashes = row_hashes(messages)
            yield Batch(start, rows.places, messages, hashes, rows.is_json, rows.progress)
            start += len(messages)
        self._check_unchanged()

    def checked_batches(self) -> Iterator[Batch]:
        """Like `batches`, but also refuse a row that has the `Nats-Msg-Id` of an earlier one."""
        has_ids = self._options.keep_ids and self._config.duplicate_window
        # A database without a name is a temporary file with a bounded cache.
        with closing(sqlite3.connect("")) as database:
            database.execute("CREATE TABLE ids (id BLOB PRIMARY KEY, place INTEGER) WITHOUT ROWID")
            for batch in self.batches():
                if has_ids:
                    _add_ids(database, batch)
                yield batch

    def _checked(self, rows: FileRows) -> pa.RecordBatch:
        try:
            return self._messages(rows.table)
        except StreamError as error:
            cause = error
        # The error names no row, so find the shortest start of the batch that has one.
        good, bad = 0, len(rows.table)
        while bad - good > 1:
            middle = (good + bad) // 2
            try:
                self._messages(rows.table.slice(good, middle - good))
                good = middle
            except StreamError as error:
                bad, cause = middle, error
        raise BadFile(rows.places[good], str(cause))

    def _messages(self, table: pa.RecordBatch) -> pa.RecordBatch:
        outgoing.check_subjects(table["subject"])
        blocks: Column = pa.repeat(pa.scalar(b"", BINARY), len(table))
        if "headers" in table.column_names:
            blocks = outgoing.header_blocks(table["headers"])
        if "block" in table.column_names:
            blocks = compute.coalesce(table["block"], blocks)
            is_block = compute.match_substring_regex(blocks, r"^$|^NATS/1\.0")
            if first_false(is_block) is not None:
                raise StreamError("its headers in base64 do not start with NATS/1.0")
        blocks = outgoing.rename_nats_headers(blocks, keep_id=self._options.keep_ids)
        messages = pa.record_batch(
            {"subject": table["subject"], "header": blocks, "data": table["data"]}
        )
        check_messages(self._config, self._max_payload, messages)
        return messages

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _check_unchanged(self) -> None:
        if self._current_version() != self._version:
            raise BadFile(0, "it changed while it was being read")


def _add_ids(database: sqlite3.Connection, batch: Batch) -> None:
    blocks: Column = batch.messages["header"]
    if not compute.match_substring(blocks, b"\n" + MESSAGE_ID).true_count:
        return
    pairs = zip(map(message_id, blocks.to_pylist()), batch.places, strict=True)
    ids = [pair for pair in pairs if pair[0]]
    added = database.total_changes
    try:
        database.executemany("INSERT INTO ids VALUES (?, ?)", ids)
    except sqlite3.IntegrityError:
        repeated, place = ids[database.total_changes - added]
        raise BadFile(
            place,
            f"an earlier row has its Nats-Msg-Id, {repeated[:100].decode(errors='replace')!r}, so"
            " the stream would drop it: pass --rename-ids to store both",
        ) from None
    except sqlite3.OperationalError as error:
        raise BadFile(0, f"its ids cannot be checked in the temporary directory: {error}") from None
