"""Keeps an import's checked batches in a temporary file, so that it need not parse them again."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
from msgspec import Struct, msgpack

from jetray.data.files.input_file import Batch

SPOOL_BYTES = 1 << 30  # beyond this, or on a full disk, the spool gives up and frees its space

_PREFIX_BYTES = 8  # the length of an entry


class _Entry(Struct, array_like=True):
    start: int
    places: list[int]
    messages: memoryview
    hashes: list[bytes]
    is_json: bool
    progress: float


class Spool:
    """A file without a name, which holds all the batches that were added unless it has given up."""

    def __init__(self, directory: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        self._schema: Any = None

    @property
    def is_whole(self) -> bool:
        return not self._file.closed

    def add(self, batch: Batch) -> None:
        if not self.is_whole:
            return
        self._schema = batch.messages.schema
        messages = memoryview(batch.messages.serialize())
        entry = msgpack.encode(
            _Entry(
                batch.start, [*batch.places], messages, batch.hashes, batch.is_json, batch.progress
            )
        )
        with suppress(OSError):
            if self._file.tell() + len(entry) <= SPOOL_BYTES:
                self._file.writelines([len(entry).to_bytes(_PREFIX_BYTES), entry])
                self._file.flush()
                return
        self.close()

    def batches(self) -> Iterator[Batch]:
        self._file.seek(0)
        while prefix := self._file.read(_PREFIX_BYTES):
            entry = msgpack.decode(self._file.read(int.from_bytes(prefix)), type=_Entry)
            aligned = pa.py_buffer(bytes(entry.messages))
            messages = pa.ipc.read_record_batch(aligned, self._schema)
            yield Batch(
                entry.start, entry.places, messages, entry.hashes, entry.is_json, entry.progress
            )

    def close(self) -> None:
        with suppress(OSError):  # on a full disk, closing flushes again
            self._file.close()
