"""Records on this machine how far each import has come, so that none stores a row twice.

An import adds no header, so the stream cannot tell a repeated row from a new one. A record knows a
row by a hash of its message, and a file by the hash of its rows. It is on disk before the rows that
it calls unconfirmed are sent.
"""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
from msgspec import DecodeError, Struct, json
from xxhash import xxh3_64_digest, xxh3_128_hexdigest

from jetray import files
from jetray.data.columns import compute, join
from jetray.data.errors import StreamError
from jetray.data.outgoing import rename_nats_headers
from jetray.data.stream_info import StreamInfo

KEPT_RECORDS = 1000  # of all streams; the oldest go first
CONTENT_BYTES = 8  # a row's hash begins with that of its headers and payload


class Record(Struct, kw_only=True):
    """What one import of a file into a stream has stored."""

    path: str
    file_digest: str
    file_rows: int
    first_hash: bytes
    time_ns: int = 0  # of the last sending
    # The first `done` rows are stored, but for the first `skipped`. `digest` is their hash.
    done: int = 0
    skipped: int = 0
    digest: str = xxh3_128_hexdigest(b"")
    # The rows after those, up to row `sent`, are each stored, unconfirmed or not stored.
    sent: int = 0
    stored: list[bytes] = []
    unconfirmed: list[bytes] = []
    # The stream has reached `after_sequence`. An unconfirmed row's sequence is above that, and not
    # among `sequences`.
    after_sequence: int = 0
    sequences: list[int] = []

    @property
    def reach(self) -> int:
        """How many rows are stored, or may be."""
        return self.done - self.skipped + len(self.stored) + len(self.unconfirmed)


def row_hashes(messages: pa.RecordBatch) -> list[bytes]:
    """Hash each message. The result does not depend on which `Nats-*` headers were renamed."""
    blocks = rename_nats_headers(messages["header"])
    contents = join(compute.binary_length(blocks), b" ", blocks, messages["data"])
    return [
        xxh3_64_digest(content) + xxh3_64_digest(subject or b"")
        for content, subject in zip(
            contents.to_pylist(), messages["subject"].to_pylist(), strict=True
        )
    ]


class Journal:
    """The records of one stream. A stream that is deleted and created again has none."""

    def __init__(self, directory: Path, info: StreamInfo) -> None:
        self._directory = directory
        self._prefix = xxh3_64_digest(f"{info.config.name} {info.created}".encode()).hex()

    def records(self) -> list[Record]:
        """Return the records, the newest first."""
        found = filter(None, map(self._read, self._directory.glob(f"{self._prefix}-*.json")))
        return sorted(found, key=lambda record: record.time_ns, reverse=True)

    def find(self, file_digest: str) -> Record | None:
        return self._read(self._path(file_digest))

    def is_running(self, record: Record) -> bool:
        return files.is_locked(self._path(record.file_digest).with_suffix(".lock"))

    def save(self, record: Record) -> None:
        files.replace_file(self._path(record.file_digest), json.encode(record))

    @contextmanager
    def locked(self, file_digest: str) -> Iterator[None]:
        """Keep out other imports of the same rows. Raises `StreamError` if one is running."""
        with open(
            self._path(file_digest).with_suffix(".lock"), "w", opener=files.open_private
        ) as f:
            try:
                fcntl.flock(f, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StreamError("another import of the same rows is running") from None
            self._remove_oldest()
            yield

    def _path(self, file_digest: str) -> Path:
        return self._directory / f"{self._prefix}-{file_digest}.json"

    def _read(self, path: Path) -> Record | None:
        try:
            return json.decode(path.read_bytes(), type=Record)
        except FileNotFoundError:
            return None
        except DecodeError:
            raise StreamError(
                f"{path}, an earlier import's record, is damaged: delete it"
            ) from None

    def _remove_oldest(self) -> None:
        with suppress(FileNotFoundError):  # another import is removing them
            locks = sorted(self._directory.glob("*.lock"), key=lambda each: each.stat().st_mtime_ns)
            for lock in locks[:-KEPT_RECORDS]:
                lock.with_suffix(".json").unlink(missing_ok=True)
                lock.unlink()
