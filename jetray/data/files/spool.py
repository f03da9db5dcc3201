"""Keeps an import's checked batches in a temporary file, so that it need not parse them again."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
from msgspec import msgpack

from jetray.data.files.input_file import Batch

SPOOL_BYTES = 1 << 30  # beyond this, or on a full disk, the spool gives up and frees its space

_PREFIX_BYTES = 8  # the length of an entry
_Entry = tuple[int, list[int], memoryview, list[bytes], bool, float]  # the fields of a `Batch`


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
            (batch.start, [*batch.places], messages, batch.hashes, batch.is_json, batch.progress)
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
            start, places, serialized, hashes, is_json, progress = entry
            aligned = pa.py_buffer(bytes(serialized))
            messages = pa.ipc.read_record_batch(aligned, self._schema)
            yield Batch(start, places, messages, hashes, is_json, progress)

    def close(self) -> None:
        with suppress(OSError):  # on a full disk, closing flushes again
            self._file.close()
