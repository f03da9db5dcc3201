"""Writes and reads Parquet. An export has the columns of `rows.SCHEMA`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from jetray.data import limits
from jetray.data.columns import BINARY, Column, compute, first_false, first_true
from jetray.data.errors import StreamError
from jetray.data.files.file_rows import BadFile, FileRows, ReadOptions, convert
from jetray.data.files.layout import Layout, find_layout
from jetray.data.files.text_parts import from_base64
from jetray.data.outgoing import as_json
from jetray.data.rows import SCHEMA, to_rows

ROW_GROUP_BYTES = 16 << 20  # before compression; a row group closes once it has this much
# How many rows are decoded at once. It is small because a file's metadata does not bound the size
# of a value: a dictionary may repeat a large one.
DECODED_ROWS = 64
_PAGE_BYTES = 1 << 20

_concatenate = pa.concat_batches  # type: ignore[attr-defined]


@contextmanager
def writer(file: BinaryIO) -> Iterator[Callable[[pa.RecordBatch], None]]:
    group: list[pa.RecordBatch] = []
    group_bytes = 0

    def write(messages: pa.RecordBatch) -> None:
        nonlocal group_bytes
        try:
            group.append(to_rows(messages))
        except StreamError as error:
            raise StreamError(f"{error}. JSON Lines and CSV can hold any message") from None
        group_bytes += group[-1].nbytes
        if group_bytes >= ROW_GROUP_BYTES:
            flush()

    def flush() -> None:
        nonlocal group_bytes
        if group:
            parquet.write_table(pa.Table.from_batches(group))
        group.clear()
        group_bytes = 0

    settings: dict[str, Any] = {
        "compression": "zstd",
        "use_dictionary": ["subject"],
        "write_statistics": ["sequence", "time", "subject"],
        "write_page_checksum": True,
    }
    with pq.ParquetWriter(file, SCHEMA, **settings) as parquet:
        yield write
        flush()


def read(file: BinaryIO, options: ReadOptions) -> Iterator[FileRows]:
    done = 0
    try:
        # These settings have it read a page at a time, and not a whole row group.
        parquet = pq.ParquetFile(
            file, buffer_size=_PAGE_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        layout = find_layout(parquet.schema_arrow.names, options, 0)
        for rows in _batches(parquet):
            places = range(done + 1, done + 1 + len(rows))
            table = _table(rows, layout, places)
            done += len(rows)
            yield FileRows(places, table, layout.data is None, done / parquet.metadata.num_rows)
    except (pa.ArrowException, OSError) as error:
        where = f" beyond row {done:,}" if done else ""
        raise BadFile(0, f"it cannot be read as Parquet{where}: {error}") from None


def _batches(parquet: pq.ParquetFile) -> Iterator[pa.RecordBatch]:
    """Yield the rows in batches that fit a round of publishes."""
    metadata = parquet.metadata
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    row_bytes = max((each.total_byte_size // max(each.num_rows, 1) for each in groups), default=0)
    step = max(min(DECODED_ROWS, limits.ROUND_BYTES // (row_bytes + 1)), 1)
    parts: list[pa.RecordBatch] = []
    count = size_bytes = 0
    for part in parquet.iter_batches(step, use_threads=False):
        part_bytes = part.get_total_buffer_size()
        is_full = count + len(part) > limits.ROUND_MESSAGES
        if parts and (is_full or size_bytes + part_bytes > limits.ROUND_BYTES):
            yield _concatenate(parts)
            parts, count, size_bytes = [], 0, 0
        if part_bytes > limits.ROUND_BYTES:
            fit = max(len(part) * limits.ROUND_BYTES // part_bytes, 1)
            yield from (part.slice(start, fit) for start in range(0, len(part), fit))
        else:
            parts.append(part)
            count, size_bytes = count + len(part), size_bytes + part_bytes
    if parts:
        yield _concatenate(parts)


def _table(rows: pa.RecordBatch, layout: Layout, places: range) -> pa.RecordBatch:
    values = [_bytes(rows, layout, at, places).to_pylist() for at in layout.subject_columns]
    columns: dict[str, Any] = {"subject": pa.array(layout.subjects(values, places), BINARY)}
    if layout.headers in layout.base64_columns:
        columns["block"] = _bytes(rows, layout, layout.headers, places)
    elif layout.headers is not None:
        columns["headers"] = rows.column(layout.headers)
    if layout.data is not None:
        columns["data"] = _bytes(rows, layout, layout.data, places)
        return pa.record_batch(columns)
    for name, column in zip(layout.names, rows.columns, strict=True):
        if loss := _lost_in_json(column):
            row = next(at for at in range(len(column)) if _lost_in_json(column.slice(at, 1)))
            raise BadFile(places[row], f"its {name} has {loss}: replace that, or make it text")
    try:
        return pa.record_batch(columns | {"data": as_json(rows)})
    except StreamError as error:
        raise BadFile(0, str(error)) from None
    except OverflowError:
        raise BadFile(0, "it has a date outside the years 1 to 9999: make that text") from None


def _lost_in_json(column: Column) -> str:
    """Name a value, at any depth, that `as_json` would change. Return "" if there is none."""
    kind = column.type
    if isinstance(kind, pa.BaseExtensionType):
        return _lost_in_json(column.storage)
    if pa.types.is_map(kind):
        column = column.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
    if pa.types.is_nested(kind):
        parts = column.flatten() if pa.types.is_struct(kind) else [column.flatten()]
        return next(filter(None, map(_lost_in_json, parts)), "")
    if pa.types.is_floating(kind):
        if first_false(compute.is_finite(column.drop_null().cast(pa.float64()))) is not None:
            return "NaN or infinity, which JSON lacks"
    elif kind == pa.time64("ns"):
        cut = column.cast(pa.time64("us"), safe=False).cast(kind)
        return "" if cut.equals(column) else "a time of day in nanoseconds, which would be cut"
    return ""


def _bytes(rows: pa.RecordBatch, layout: Layout, at: int, places: range) -> Column:
    """Return a column as bytes. Numbers and dates become text."""
    column: Column = rows.column(at)
    name = layout.names[at]
    if (row := first_true(column.is_null(nan_is_null=True))) is not None:
        raise BadFile(places[row], f"its {name} is null")
    try:
        column = column.cast(BINARY)
    except pa.ArrowNotImplementedError:
        if pa.types.is_nested(column.type):
            raise BadFile(
                0,
                f"its column {name} holds {column.type}, not text or bytes"
                + ": pass --as-json to store each whole row as JSON" * (at == layout.data),
            ) from None
        column = column.cast(pa.large_string()).cast(BINARY)
    if at in layout.base64_columns:
        return pa.array(convert(partial(from_base64, name), column.to_pylist(), places), BINARY)
    return column
