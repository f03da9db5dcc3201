"""What every format's reader takes and yields, and the lines of a text file."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, BinaryIO, TypeVar

import pyarrow as pa
from msgspec import Struct

from jetray.data.columns import BINARY
from jetray.data.rows import HEADER

LINE_CHARACTERS = 128 << 20  # in one line or one cell: a message of 64 MiB fits, in base64

T = TypeVar("T")
U = TypeVar("U")
Fields = Sequence[tuple[str, str]]


class BadFile(Exception):
    """A file cannot be imported. `place` is the line or row at fault, or 0 for the whole file."""

    def __init__(self, place: int, cause: str) -> None:
        super().__init__(cause)
        self.place = place


class ReadOptions(Struct, frozen=True, kw_only=True):
    """How to make messages of a file's rows. The options of `jetray import` set these."""

    subject: str | None = None
    as_json: bool = False
    delimiter: str | None = None
    encoding: str | None = None
    keep_ids: bool = True


class FileRows(Struct):
    """Some rows of a file, as unchecked messages.

    The table has the columns `subject` and `data`. It may have `headers`, as in `rows.SCHEMA`, and
    `block`, which has a whole header block in their place, or null.
    """

    places: Sequence[int]  # each row's line, or its number in a file without lines
    table: pa.RecordBatch
    is_json: bool  # whether each payload is a whole row
    progress: float  # how much of the file has been read, from 0 to 1


def text_rows(
    file: BinaryIO,
    places: Sequence[int],
    subjects: Sequence[bytes],
    headers: Sequence[Fields | bytes],
    payloads: Sequence[bytes],
    is_json: bool,
) -> FileRows:
    """Make rows of what was just read from a text file. Headers are fields, or a whole block."""
    columns: dict[str, Any] = {
        "subject": pa.array(subjects, BINARY),
        "data": pa.array(payloads, BINARY),
    }
    if any(headers):
        blocks = [each if isinstance(each, bytes) else None for each in headers]
        fields = [None if isinstance(each, bytes) else each for each in headers]
        columns["headers"] = pa.array(fields, pa.list_(HEADER))
        columns["block"] = pa.array(blocks, BINARY)
    progress = os.lseek(file.fileno(), 0, os.SEEK_CUR) / max(os.fstat(file.fileno()).st_size, 1)
    return FileRows(places, pa.record_batch(columns), is_json, progress)


def convert(function: Callable[[T], U], values: Iterable[T], places: Sequence[int]) -> list[U]:
    """Apply a function to each row's value. Its `ValueError` becomes a `BadFile` at that row."""
    results: list[U] = []
    try:
        for value in values:
            results.append(function(value))
    except ValueError as error:
        raise BadFile(places[len(results)], str(error)) from None
    return results


def text_lines(file: BinaryIO, encoding: str | None) -> Iterator[str]:
    """Yield a file's lines with their endings, and without a byte order mark."""
    raw = io.FileIO(file.fileno(), closefd=False)  # a text file closes what it wraps
    raw.seek(0)
    number = 0
    with io.TextIOWrapper(io.BufferedReader(raw), encoding or "utf-8", newline="") as text:
        try:
            for number, line in enumerate(iter(partial(text.readline, LINE_CHARACTERS), ""), 1):
                if len(line) == LINE_CHARACTERS:
                    raise BadFile(number, f"it is longer than {LINE_CHARACTERS:,} characters")
                yield line if number > 1 else line.removeprefix("\ufeff")
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                number += error.object.count(b"\n", 0, error.start)
            raise BadFile(
                number + 1,
                f"it is not {encoding or 'UTF-8'} text: save the file as UTF-8, or name its"
                " encoding, as in --encoding cp1252 or --encoding utf-16",
            ) from None
