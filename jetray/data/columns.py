"""Operations on Arrow's binary columns, which reading and writing share.

Arrow's kernels are looked up by name, and their stubs fit few of their uses. So a column is `Any`.
"""

import re
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute

Column = Any
compute: Any = pyarrow.compute

BINARY: Any = pa.large_binary()


def join(*parts: Column | bytes) -> Column:
    """Concatenate columns and constants, row by row. Numbers are written in decimal."""
    columns = [pa.scalar(part, BINARY) if isinstance(part, bytes) else part for part in parts]
    texts = [
        (each.cast(pa.large_string()) if pa.types.is_integer(each.type) else each).cast(BINARY)
        for each in columns
    ]
    return compute.binary_join_element_wise(*texts, pa.scalar(b"", BINARY))


def contents(column: Column) -> bytes:
    """Return the values of a `BINARY` column end to end."""
    if not len(column):
        return b""
    _, offsets, data = column.buffers()
    ends = memoryview(offsets).cast("B").cast("q")
    return bytes(memoryview(data)[ends[column.offset] : ends[column.offset + len(column)]])


def first_true(mask: Column) -> int | None:
    at: int = compute.index(mask, True).as_py()
    return at if at >= 0 else None


def first_false(mask: Column) -> int | None:
    """Return the first position whose value is false or null."""
    return first_true(compute.invert(mask.fill_null(False)))


def matching(subjects: Column, filters: Iterable[str]) -> Column:
    """Return which of the binary subjects pass any of the filters."""
    wildcards = {"*": "[^.]+", ">": ".+"}
    patterns = (
        r"\.".join(wildcards.get(token) or _literal(token) for token in each.split("."))
        for each in filters
    )
    return compute.match_substring_regex(subjects, f"(?s)^(?:{'|'.join(patterns)})$")


def _literal(token: str) -> str:
    return re.sub(rb"\W", lambda byte: rb"\x%02x" % byte[0][0], token.encode()).decode()


def count_from(start: int, count: int) -> Column:
    return pa.arange(start, start + count)  # type: ignore[attr-defined]


def concat_batches(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    joined: pa.RecordBatch = pa.concat_batches(batches)  # type: ignore[attr-defined]
    return joined
