"""The files that hold a node's copy of the catalog, and which replicas it has ever started.

There are two files with the same records, so damage to one loses nothing. Each opens with a
snapshot, and the reader takes whichever gets further. Every method blocks.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from struct import Struct as Layout

from msgspec import Struct, field, msgpack
from xxhash import xxh3_64_intdigest

from jetray.actors.data_dir.identity import DataDirError
from jetray.actors.limits import JOURNAL_SLACK_BYTES
from jetray.actors.reserve import save_file
from jetray.files import sync_now
from jetray.meta.catalog.catalog import CatalogUpdate
from jetray.store.disk.two_copy_file import TwoCopyFile

FORMAT = 1
_FILES = ("catalog.a", "catalog.b")
_HEAD = Layout(">IQ")  # the body's length and checksum


class _Start(Struct, tag="_Start"):
    format: int = field(name="format")
    generation: int = field(name="generation")


class StartedReplicas(Struct, tag="Started"):
    """Replicas whose identities have reached the disk, as a peer id for each Raft group."""

    peers: dict[str, int] = field(name="peers")


JournalRecord = CatalogUpdate | StartedReplicas
_decode = msgpack.Decoder(_Start | CatalogUpdate | StartedReplicas).decode


class CatalogJournal:
    """Appends records to both catalog files, and rewrites the files once they grow long."""

    def __init__(self, directory: Path) -> None:
        self._copies = TwoCopyFile([directory / name for name in _FILES])
        self._generation = 0
        self._size_bytes = 0
        self._rewrite_at_bytes = -1

    @property
    def needs_rewrite(self) -> bool:
        """Whether the next write must be a `rewrite`, and not an `append`.

        It is also true at first, and after a failed write, since a file may then end in a torn
        record.
        """
        return self._size_bytes > self._rewrite_at_bytes

    def read(self) -> list[JournalRecord]:
        """Return the records of the copy with the later generation, or else the longer one."""
        newest = self._copies.read_newest(_read, rank=lambda copy: (copy[0], len(copy[1])))
        self._generation, records = newest or (0, [])
        return records

    def append(self, records: Sequence[JournalRecord]) -> None:
        data = b"".join(map(_seal, records))
        rewrite_at_bytes, self._rewrite_at_bytes = self._rewrite_at_bytes, -1
        for path in self._copies.in_turn():
            with open(os.open(path, os.O_WRONLY | os.O_APPEND), "ab") as file:
                file.write(data)
                file.flush()
                sync_now(file.fileno())
        self._size_bytes += len(data)
        self._rewrite_at_bytes = rewrite_at_bytes

    def rewrite(self, records: Sequence[JournalRecord]) -> None:
        """Replace both files. If one cannot be written, the other still is, and then it raises.

        Each file is replaced whole or not at all, so a failed write puts neither at risk.
        """
        self._generation += 1
        data = b"".join(map(_seal, [_Start(FORMAT, self._generation), *records]))
        errors = []
        for path in self._copies.write_order:
            try:
                save_file(path, data)
            except OSError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        self._size_bytes = len(data)
        self._rewrite_at_bytes = 2 * len(data) + JOURNAL_SLACK_BYTES


def _seal(record: JournalRecord | _Start) -> bytes:
    body = msgpack.encode(record)
    return _HEAD.pack(len(body), xxh3_64_intdigest(body)) + body


def _read(path: Path) -> tuple[int, list[JournalRecord]] | None:
    """Return one copy's generation and its records up to any damage, or None if it has none."""
    bodies = _bodies(path.read_bytes() if path.exists() else b"")
    first = next(bodies, None)
    if first is None:
        return None
    start = _decode(first)
    if start.format != FORMAT:
        problem = f"has format {start.format}, and this jetray reads format {FORMAT}"
        raise DataDirError(f"{path} {problem}")
    records = [_decode(body) for body in bodies]
    return (start.generation, records) if records else None


def _bodies(data: bytes) -> Iterator[bytes]:
    offset = 0
    while offset + _HEAD.size <= len(data):
        length, checksum = _HEAD.unpack_from(data, offset)
        offset += _HEAD.size + length
        body = data[offset - length : offset]
        if xxh3_64_intdigest(body) != checksum:
            return
        yield body
