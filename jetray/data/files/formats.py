"""The file formats, by extension. A format's module is imported only when it is used."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Protocol, cast

if TYPE_CHECKING:
    import pyarrow as pa

    from jetray.data.files.file_rows import FileRows, ReadOptions

MODULES = {
    ".parquet": "parquet",
    ".jsonl": "json_lines",
    ".ndjson": "json_lines",
    ".csv": "csv_table",
}


class Format(Protocol):
    """What a format's module provides."""

    def writer(self, file: BinaryIO) -> "AbstractContextManager[Callable[[pa.RecordBatch], None]]":
        """Yield a function that writes a batch of `rows.MESSAGES`."""

    def read(self, file: BinaryIO, options: "ReadOptions") -> "Iterator[FileRows]":
        """Yield the file's rows from its start. Raises `BadFile`."""


def format_of(path: Path) -> Format:
    return cast(Format, import_module(f"jetray.data.files.{MODULES[path.suffix.lower()]}"))
