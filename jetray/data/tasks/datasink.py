"""The Ray Data datasink of a stream, whose retried tasks store nothing twice and lose nothing.

A task records each round with the `WriteProgress` actor before it sends it. A retry skips the rows
that are stored, and lets the writer settle the round in doubt. That is right only if the retry has
the same rows, so it first compares their digest.
"""

import logging
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Protocol

import pyarrow as pa
import ray
import xxhash
from ray.data import Dataset, Datasink
from ray.data.block import Block, BlockAccessor
from ray.data.datasource import WriteResult
from ray.exceptions import RayActorError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from jetray.data.columns import compute, contents, join
from jetray.data.connection import Connection
from jetray.data.errors import StreamError
from jetray.data.limits import ENCODED_ROWS
from jetray.data.outgoing import to_messages
from jetray.data.rows import SCHEMA
from jetray.data.tasks.access import Access
from jetray.data.tasks.progress import Progress, WriteProgress
from jetray.data.writer import Round, StreamWriter, new_write_id

_log = logging.getLogger(__name__)


class _TaskContext(Protocol):
    task_idx: int  # the same in every attempt of a task


class StreamDatasink(Datasink[int]):
    """One write to a stream. A task returns how many of its rows a later one overtook."""

    def __init__(
        self, access: Access, stream: str, created: str, subject: str | None, progress: Any
    ) -> None:
        self.access, self.stream, self.created = access, stream, created
        self.subject, self.progress = subject, progress
        self.write_id = new_write_id()

    def get_name(self) -> str:
        return f"Stream({self.stream})"

    def write(self, blocks: Iterable[Block], ctx: _TaskContext) -> int:
        attempt = _Attempt(self, ctx.task_idx)
        for block in blocks:
            table = BlockAccessor.for_block(block).to_arrow()
            if len(table):
                self.access.run_in_task(partial(attempt.write, table=table))
        attempt.check_complete()
        return attempt.overtaken

    def on_write_complete(self, write_result: WriteResult[int]) -> None:
        if overtaken := sum(write_result.write_returns):
            _log.warning(
                "stream %s stored %d rows after later ones, since they had to be sent again",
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
        self.overtaken = 0
        self._number, self._earlier, age_s = ray.get(sink.progress.begin.remote(task))
        self._earlier_sent_s = time.monotonic() - age_s

    async def write(self, connection: Connection, table: pa.Table) -> None:
        sink = self._sink
        write_id = f"{sink.write_id}.{self._task}"
        writer = await StreamWriter.open(connection, sink.stream, write_id, sink.created)
        is_recorded = True
        for messages in _encoded(table, sink.subject):
            if self._rows < self._earlier.sent:
                messages = await self._skip_sent(writer, messages)
                is_recorded = self._rows < self._earlier.sent
            writer.next_row = first_row = self._rows
            for round_ in writer.rounds(messages):
                self._add_to_digest(
                    messages.slice(round_.first_row - first_row, len(round_.messages))
                )
                await self._record(round_.first_row, round_.after_sequence)
                await writer.store(round_)
                is_recorded = False
        if not is_recorded:
            await self._record(self._rows, writer.last_sequence)
        self.overtaken += writer.overtaken

    def check_complete(self) -> None:
        if self._rows < self._earlier.sent:
            raise self._other_rows()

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
                writer.next_row = earlier.stored
                prepared = writer.prepare(pa.concat_batches(self._in_doubt))
                round_ = Round(earlier.stored, prepared, earlier.after_sequence)
                round_.sent_s = self._earlier_sent_s, time.monotonic()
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
        if not await self._sink.progress.record.remote(self._task, self._number, progress):
            raise StreamError("the write has ended, or Ray has started this task again")

    def _other_rows(self) -> StreamError:
        return StreamError(
            "a retried task was given other rows than before, or in another order, so going on"
            " would lose some or store some twice. Call materialize() on the dataset first"
        )


def write_dataset(
    dataset: Dataset, access: Access, stream: str, subject: str | None, concurrency: int
) -> int:
    """Write a dataset, and return the number of rows stored."""

    async def check(connection: Connection) -> str:
        writer = await StreamWriter.open(connection, stream)
        if subject is not None:
            writer.prepare(to_messages(pa.record_batch({"data": [b""]}), subject))
        return writer.created

    created = access.run_in_driver(check)
    # On the driver's node, the actor is lost only with the write itself.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
    progress: Any = ray.remote(WriteProgress).options(num_cpus=0, scheduling_strategy=here).remote()
    options = dataset.context.execution_options
    was_ordered = options.preserve_order
    # This also keeps Ray Data from running a finished task again under another index.
    options.preserve_order = True
    try:
        sink = StreamDatasink(access, stream, created, subject, progress)
        dataset.write_datasink(sink, concurrency=concurrency)
        stored: int = ray.get(progress.close.remote())[0]
        return stored
    except BaseException as error:
        cause = error.cause if isinstance(error, RayTaskError) else error
        if isinstance(cause, StreamError):
            raise StreamError(f"{cause}. {_outcome(progress, stream)}") from None
        error.add_note(_outcome(progress, stream))
        raise
    finally:
        options.preserve_order = was_ordered
        ray.kill(progress)


def _outcome(progress: Any, stream: str) -> str:
    try:
        stored, sent = ray.get(progress.close.remote())
    except RayActorError:
        return f"It is not known how many rows this write has stored in {stream}."
    count = f"{stored:,}" if stored == sent else f"between {stored:,} and {sent:,}"
    return f"This write has stored {count} rows in {stream}."


def _encoded(table: pa.Table, subject: str | None) -> Iterator[pa.RecordBatch]:
    others = [name for name in table.column_names if name not in SCHEMA.names]
    if "data" in table.column_names and others:
        raise StreamError(
            f"the column data is the whole payload, so {', '.join(others)} would be lost: drop"
            " them, or rename data to have each row written as JSON"
        )
    for start in range(0, len(table), ENCODED_ROWS):
        for rows in table.slice(start, ENCODED_ROWS).combine_chunks().to_batches():
            yield to_messages(rows, subject)
