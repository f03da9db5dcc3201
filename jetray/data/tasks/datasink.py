"""The Ray Data datasink of a stream, whose retried tasks store nothing twice and lose nothing.

A task records each batch with the `ProgressKeeper` before it sends it. A retry skips the rows
that are stored, and lets the writer settle the batch in doubt. That is right only if the retry has
the same rows, so it first compares their digest.
"""

import logging
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Protocol

import pyarrow as pa
import ray
import xxhash
from ray.data import Dataset, Datasink
from ray.data.block import Block, BlockAccessor
from ray.data.datasource import WriteResult
from ray.exceptions import RayError, RayTaskError

from jetray.data import limits
from jetray.data.columns import compute, concat_batches, contents, join
from jetray.data.connection import Connection
from jetray.data.errors import StreamError
from jetray.data.outgoing import to_messages
from jetray.data.rows import SCHEMA
from jetray.data.stream_info import StreamInfo
from jetray.data.tasks.access import Access
from jetray.data.tasks.progress import FORGOTTEN, Progress, progress_keeper
from jetray.data.writer import StreamWriter, check_messages, new_write_id, writable_info

_log = logging.getLogger(__name__)


class _TaskContext(Protocol):
    task_idx: int  # the same in every attempt of a task


class StreamDatasink(Datasink[int]):
    """One write to a stream. A task returns how many of its rows a later one overtook."""

    def __init__(self, access: Access, info: StreamInfo, subject: str | None) -> None:
        self.access, self.info, self.subject = access, info, subject
        self.stream = info.config.name
        self.write_id = new_write_id()
        self.keeper = progress_keeper()
        self.written = 0  # rows, once the write is complete

    def get_name(self) -> str:
        return f"Stream({self.stream})"

    @property
    def min_bytes_per_write(self) -> int:
        """Have Ray Data join small blocks. It then makes the rows in tasks other than the write's.

        So a retried write task gets the same stored blocks, unless those were lost too.
        """
        return limits.WRITE_TASK_BYTES

    def write(self, blocks: Iterable[Block], ctx: _TaskContext) -> int:
        tables = [BlockAccessor.for_block(block).to_arrow() for block in blocks]
        attempt = _Attempt(self, ctx.task_idx)
        return self.access.run_in_task(partial(attempt.write, tables=tables))

    def on_write_complete(self, write_result: WriteResult[int]) -> None:
        self.written = int(write_result.num_rows)
        if overtaken := sum(write_result.write_returns):
            _log.warning(
                "stream %s stored %d rows after later ones, since they had to be sent again;"
                " a stream with allow_atomic keeps the order",
                self.stream,
                overtaken,
            )


class _Attempt:
    """One attempt of one write task."""

    def __init__(self, sink: StreamDatasink, task: int) -> None:
        self._sink, self._task = sink, task
        self._earlier: Progress
        self._in_doubt: list[pa.RecordBatch] = []
        self._digest = xxhash.xxh3_128()
        self._rows = 0  # in the digest
        begun = ray.get(sink.keeper.begin.remote(sink.write_id, task))
        if begun is None:
            raise StreamError(FORGOTTEN)
        self._number, self._earlier, age_s = begun
        self._earlier_sent_s = time.monotonic() - age_s

    async def write(self, connection: Connection, tables: list[pa.Table]) -> int:
        """Store the rows that earlier attempts have not, and return how many were overtaken."""
        sink = self._sink
        write_id = f"{sink.write_id}.{self._task}"
        writer = await StreamWriter.open(connection, sink.stream, write_id, sink.info.created)
        writer.is_atomic = sink.info.config.allow_atomic
        for messages in _joined(_encoded(tables, sink.subject)):
            if self._rows < self._earlier.sent:
                messages = await self._skip_sent(writer, messages)
            writer.next_row = self._rows
            for round_ in writer.rounds(messages):
                if round_.first_row == self._rows:  # the first, so all have passed the checks
                    self._add_to_digest(messages)
                    await self._record(round_.first_row, round_.after_sequence)
                await writer.store(round_)
            if self._rows >= self._earlier.sent:
                await self._record(self._rows, writer.last_sequence)
        if self._rows < self._earlier.sent:
            raise self._other_rows()
        return writer.overtaken

    async def _skip_sent(self, writer: StreamWriter, messages: pa.RecordBatch) -> pa.RecordBatch:
        """Pass over what earlier attempts sent, and return the other messages."""
        earlier = self._earlier
        sent = messages[: earlier.sent - self._rows]
        if len(in_doubt := sent[max(earlier.stored - self._rows, 0) :]):
            self._in_doubt.append(in_doubt)
        self._add_to_digest(sent)
        if self._rows == earlier.sent:
            if self._digest.digest() != earlier.digest:
                raise self._other_rows()
            if self._in_doubt:
                writer.next_row, ended_s = earlier.stored, time.monotonic()
                for round_ in writer.rounds(concat_batches(self._in_doubt)):  # the same as before
                    round_.after_sequence = earlier.after_sequence
                    round_.sent_s = self._earlier_sent_s, ended_s
                    await writer.store(round_)
        return messages[len(sent) :]

    def _add_to_digest(self, messages: pa.RecordBatch) -> None:
        """Hash messages in a way that does not depend on how they are batched."""
        subject, header, data = messages.columns
        self._digest.update(
            contents(join(subject, b" ", header, compute.binary_length(data), b" ", data))
        )
        self._rows += len(messages)

    async def _record(self, stored: int, after_sequence: int) -> None:
        progress = Progress(stored, self._rows, self._digest.digest(), after_sequence)
        sink = self._sink
        if not await sink.keeper.record.remote(sink.write_id, self._task, self._number, progress):
            raise StreamError(FORGOTTEN)

    def _other_rows(self) -> StreamError:
        return StreamError(
            "a retried task was given other rows than before, or in another order, so going on"
            " would lose some or store some twice"
        )


def write_dataset(
    dataset: Dataset, access: Access, stream: str, subject: str | None, concurrency: int
) -> int:
    """Write a dataset, and return the number of rows stored."""

    async def check(connection: Connection) -> StreamInfo:
        info = await writable_info(connection, stream)
        if subject is not None:
            example = to_messages(pa.record_batch({"data": [b""]}), subject)
            check_messages(info.config, connection.client.max_payload, example)
        return info

    sink = StreamDatasink(access, access.run_in_driver(check), subject)
    ray.get(sink.keeper.open.remote(sink.write_id))
    options = dataset.context.execution_options
    was_ordered = options.preserve_order
    # This also keeps Ray Data from running a finished task again under another index.
    options.preserve_order = True
    try:
        dataset.write_datasink(sink, concurrency=concurrency)
    except BaseException as error:
        cause = error.cause if isinstance(error, RayTaskError) else error
        if isinstance(cause, StreamError):
            raise StreamError(f"{cause}. {_close_failed(sink)}") from None
        error.add_note(_close_failed(sink))
        raise
    finally:
        options.preserve_order = was_ordered
    sink.keeper.close.remote(sink.write_id)
    return sink.written


def _close_failed(sink: StreamDatasink) -> str:
    """Stop the tasks of a write that has failed, and say what it has stored."""
    try:
        totals = ray.get(sink.keeper.close.remote(sink.write_id), timeout=limits.SILENCE_S)
    except RayError:
        totals = None
    if totals is None:
        return f"It is not known how many rows this write has stored in {sink.stream}."
    stored, sent = totals
    count = f"{stored:,}" if stored == sent else f"between {stored:,} and {sent:,}"
    return f"This write has stored {count} rows in {sink.stream}."


def _encoded(tables: list[pa.Table], subject: str | None) -> Iterator[pa.RecordBatch]:
    """Yield the rows as messages, a bounded number at a time."""
    for table in filter(len, tables):
        # A `sequence` or a `time` without the other may be the user's own, and not a stream's.
        is_read = {"sequence", "time"} <= set(table.column_names)
        known = SCHEMA.names if is_read else ["subject", "headers", "data"]
        others = [name for name in table.column_names if name not in known]
        if "data" in table.column_names and others:
            raise StreamError(
                f"the column data is the whole payload, so {', '.join(others)} would be lost: drop"
                " them, or rename data to have each row written as JSON"
            )
        fitting = len(table) * limits.ENCODED_BYTES // max(table.nbytes, 1)
        for rows in table.to_batches(min(max(fitting, 1), limits.ROUND_MESSAGES)):
            yield to_messages(rows, subject)


def _joined(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Join small batches, so that each fills a round."""
    parts: list[pa.RecordBatch] = []
    count = size_bytes = 0
    for batch in batches:
        parts.append(batch)
        count, size_bytes = count + len(batch), size_bytes + batch.nbytes
        if count >= limits.ROUND_MESSAGES or size_bytes >= limits.ROUND_BYTES:
            yield concat_batches(parts)
            parts, count, size_bytes = [], 0, 0
    if parts:
        yield concat_batches(parts)
