"""The Ray Data datasource of a fixed range of a stream.

A task holds a connection, and perhaps a consumer, only while it fills a block. So there is nothing
to clean up when Ray drops a task that has yielded enough.

Ray drops as many of a retried task's first outputs as it has already taken, and Ray Data cuts
those by size. So a retry that lacks a removed message would skip a stored one. Each block's
*outline*, its number of rows and its last sequence, is therefore compared with the first attempt's.

Ray drops a retry's exception in the same way, and the dataset then ends early with no error. So a
retry that fails ends its worker instead, until Ray has no retries left and fails the read.
"""

import logging
import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

import pyarrow as pa
import ray
from msgspec.structs import replace
from ray.data import DataContext, Dataset, Datasource, ReadTask
from ray.data.block import BlockMetadata
from ray.exceptions import RayError

from jetray.data import limits
from jetray.data.columns import Column, compute, first_true
from jetray.data.connection import Connection
from jetray.data.errors import StreamError
from jetray.data.ranges import StreamRange
from jetray.data.reader import read_messages
from jetray.data.rows import SCHEMA, to_rows
from jetray.data.tasks.access import Access
from jetray.data.tasks.progress import FORGOTTEN, progress_keeper

_log = logging.getLogger(__name__)

_ROW_BYTES = 32  # that a row takes beyond its subject, headers and data
# Ray Data pickles a list column that has been through NumPy, but keeps a map's pairs as they are.
_HEADERS = pa.field("headers", pa.map_(pa.string(), pa.string()))
_HEADERS_AT = SCHEMA.get_field_index("headers")
DATASET_SCHEMA = SCHEMA.set(_HEADERS_AT, _HEADERS)


class StreamDatasource(Datasource):
    """Gives each read task an equal part of the range's sequences."""

    def __init__(self, access: Access, wanted: StreamRange) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._access, self._wanted = access, wanted

    def get_name(self) -> str:
        return f"Stream({self._wanted.stream})"

    def estimate_inmemory_data_size(self) -> int:
        return self._wanted.size_bytes

    def get_read_tasks(
        self,
        parallelism: int,
        per_task_row_limit: int | None = None,
        data_context: DataContext | None = None,
    ) -> list[ReadTask]:
        keeper = progress_keeper()
        read_id = keeper.new_read_id.remote()  # each use of the dataset gets new tasks
        # The number of rows stays unknown, or `count` would give it without reading.
        return [
            ReadTask(
                _read_function(self._access, part, per_task_row_limit, keeper, read_id),
                BlockMetadata(num_rows=None, size_bytes=part.size_bytes, exec_stats=None),
                DATASET_SCHEMA,
                per_task_row_limit,
            )
            for part in self._wanted.split(parallelism)
        ]


def read_range(access: Access, wanted: StreamRange, tasks: int | None) -> Dataset:
    """Return the range as a dataset that keeps its order."""
    if tasks is None:
        # Ray Data would make a task of each megabyte, which costs more to start than to run.
        if not ray.is_initialized():
            ray.init()
        cores = int(ray.cluster_resources().get("CPU", 1))
        tasks = max(
            math.ceil(wanted.size_bytes / limits.READ_TASK_BYTES),
            min(2 * cores, wanted.message_count // limits.MIN_TASK_MESSAGES),
        )
    tasks = len(wanted.split(tasks))
    source = StreamDatasource(access, wanted)
    with warnings.catch_warnings():  # Ray 2.61 has no other way to limit retries
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        # The limit also keeps Ray Data from running the user's functions inside the read tasks.
        dataset: Dataset = ray.data.read_datasource(
            source, override_num_blocks=tasks, ray_remote_args={"max_retries": limits.READ_RETRIES}
        )
    dataset.context.execution_options.preserve_order = True
    return dataset


def _read_function(
    access: Access, part: StreamRange, most_rows: int | None, keeper: Any, read_id: Any
) -> Callable[[], Iterator[pa.Table]]:
    def read_stream() -> Iterator[pa.Table]:
        is_first = keeper.is_unread.remote(read_id, part.first)
        try:
            yield from blocks()
        except Exception as error:
            with suppress(RayError):
                if ray.get(is_first):
                    raise
            _log.error("the retry of a read task has failed, so its worker exits: %s", error)
            os._exit(1)

    def blocks() -> Iterator[pa.Table]:
        rest = part
        if rest.first > rest.last:
            yield DATASET_SCHEMA.empty_table()
        while rest.first <= rest.last:
            block, last = access.run_in_task(partial(_read_block, wanted=rest, most_rows=most_rows))
            outline = len(block), last
            earlier = ray.get(keeper.first_outline.remote(read_id, rest.first, outline))
            if earlier is None:
                raise StreamError(FORGOTTEN)
            if earlier != outline:
                raise StreamError(
                    f"stream {part.stream} has removed messages that a retried task had read, so"
                    " going on could skip others: use the dataset again"
                )
            rest = replace(rest, first=last + 1)
            yield block

    return read_stream


async def _read_block(
    connection: Connection, wanted: StreamRange, most_rows: int | None
) -> tuple[pa.Table, int]:
    """Return the first rows of a range, and the last sequence that they cover.

    Where a block ends depends only on the messages. Ray expects the same blocks of a retried task.
    """
    batches, last = [], wanted.last
    room_bytes, room_rows = limits.BLOCK_BYTES, most_rows or wanted.last + 1 - wanted.first
    async with aclosing(read_messages(connection, wanted)) as pages:
        async for page in pages:
            sizes = pa.scalar(_ROW_BYTES)
            for name in "subject", "header", "data":
                sizes = compute.add(sizes, compute.binary_length(page[name]))
            ends = compute.cumulative_sum(sizes)
            filling = first_true(compute.greater_equal(ends, room_bytes))
            count = min(len(page) if filling is None else filling + 1, room_rows)
            batches.append(_with_header_map(to_rows(page[:count])))
            room_bytes, room_rows = room_bytes - ends[count - 1].as_py(), room_rows - count
            if room_bytes <= 0 or not room_rows:
                last = page["sequence"][count - 1].as_py()
                break
    return pa.Table.from_batches(batches, DATASET_SCHEMA), last


def _with_header_map(rows: pa.RecordBatch) -> pa.RecordBatch:
    lists: Column = rows["headers"]
    headers = pa.MapArray.from_arrays(lists.offsets, *lists.values.flatten())
    return rows.set_column(_HEADERS_AT, _HEADERS, headers)
