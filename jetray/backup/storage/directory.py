"""Reads a backup's directory, and a full backup together with its increments.

An increment is read only on top of the very backup whose id it names.
"""

import errno
import hashlib
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from itertools import compress
from typing import Any, TypeVar

from google_crc32c import extend as extend_crc32c
from google_crc32c import value as crc32c
from msgspec import DecodeError, Struct, field, json, to_builtins

from jetray.backup.format.archive import ArchivedStreamState, ArchiveHead, ArchiveReader
from jetray.backup.format.compression import BadBackup
from jetray.backup.format.group_records import GroupRecords
from jetray.backup.format.limits import HEAD_BYTES
from jetray.backup.storage import names
from jetray.backup.storage.location import Entry, Location
from jetray.roaring import BitMap64
from jetray.wire.batch import StoredBatch

_FORMAT = 1
_READ_FILES = (*names.PENDING_FILES, names.NEW_DATA, *names.ALL_FILES)

T = TypeVar("T")
OnProgress = Callable[[int], None]


class Increment(Struct):
    """What an increment adds to its summary: its base, and which of the base's messages remain."""

    format: int = field(name="format")
    base: str = field(name="base")  # the id of the backup before it
    after_seq: int = field(name="after_seq")
    # A bitmap of the sequences up to `after_seq` that were still live.
    kept: bytes = field(name="kept")
    checksum: int = field(name="checksum")  # of that bitmap


class BackupSummary(Struct, omit_defaults=True):
    """The JSON file beside an archive: the stream's config and state."""

    config: dict[str, Any] = field(name="config")
    state: dict[str, Any] = field(name="state")
    increment: Increment | None = field(name="increment", default=None)
    # When the stream was, if an increment can build on this backup.
    created: str = field(name="created", default="")
    account: str = field(name="account", default="")  # if it was known
    # Of an increment: the ids of the backups that it builds on, as far back as they are known.
    bases: list[str] = field(name="bases", default_factory=list)
    # Of a backup that was written to an object store, where no lock is certain: the data's CRC-32C.
    data_checksum: int | None = field(name="data_checksum", default=None)


class BackupDirectory(Struct):
    """One directory, which holds a full backup or an increment."""

    path: Location
    data: Location
    data_entry: Entry | None  # None if the data is missing
    summary: BackupSummary
    id: str

    @classmethod
    async def open(cls, path: Location, replaced: bool = False) -> "BackupDirectory":
        """Open the backup. With `replaced`, open the one whose place a pending one is taking."""
        entries = await path.entries(names.ALL_FILES if replaced else _READ_FILES)
        if (found := _files_among(entries)) is None:
            raise BadBackup(f"{path} is not a backup: it has no {names.FULL_FILES[0]}")
        summary = await read_json(path / found[0], entries[found[0]], BackupSummary)
        if summary.increment and summary.increment.format != _FORMAT:
            raise BadBackup(f"{path} has format {summary.increment.format}, from a newer jetray")
        identity = json.encode([summary.state, summary.increment], order="sorted")
        data, entry = path / found[1], entries.get(found[1])
        if replaced and entry is None:  # the data moves before the summary
            data = path / names.REPLACED_DIR / found[1]
            entry = (await data.parent.entries([found[1]])).get(found[1])
        digest = hashlib.sha256(identity).hexdigest()
        return cls(path, data, entry, summary, digest)

    @property
    def lineage(self) -> list[str]:
        """The ids of the backups that this one builds on, oldest first, and then its own."""
        increment = self.summary.increment
        return [*(self.summary.bases or ([increment.base] if increment else [])), self.id]

    async def base_in(self, path: Location) -> "BackupDirectory":
        """The backup that this increment follows, which a newer one there may have replaced."""
        places = [(path, False)]
        if await is_backup(path / names.REPLACED_DIR):
            places.append((path / names.REPLACED_DIR, False))
        if len(await path.entries([names.TO_KEEP_FILE, *names.PENDING_FILES])) > 1:
            places.append((path, True))  # it has yet to move
        for each, replaced in places:
            base = await BackupDirectory.open(each, replaced)
            if self.summary.increment and self.summary.increment.base == base.id:
                return base
        raise BadBackup(f"{self.path} is not an increment of {path}")

    def require_data(self) -> Entry:
        if self.data_entry is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self.data))
        return self.data_entry

    async def require_unchanged(self) -> None:
        """Raise `BadBackup` if the data has been replaced since the backup was opened."""
        name = self.data.name
        if await self.data.parent.entries([name]) != {name: self.data_entry}:
            raise BadBackup(f"{self.data} was replaced or deleted while it was being read")

    async def chunks(self, progress: OnProgress) -> AsyncIterator[bytes]:
        async for chunk in self.data.chunks(self.require_data()):
            yield chunk
            progress(len(chunk))

    async def head(self) -> ArchiveHead:
        reader = ArchiveReader()
        async for _ in self.batches(lambda size_bytes: None, reader):
            break
        assert reader.head is not None
        last_seq = reader.head.state.last_seq
        if self.summary.state.get("last_seq", last_seq) != last_seq:
            raise self._mismatch()
        return reader.head

    async def batches(
        self, progress: OnProgress, reader: ArchiveReader
    ) -> AsyncIterator[StoredBatch]:
        async for part in self.parts(progress, reader):
            if isinstance(part, StoredBatch):
                yield part

    async def parts(
        self, progress: OnProgress, reader: ArchiveReader, skipped_groups: tuple[str, ...] = ()
    ) -> AsyncIterator[StoredBatch | GroupRecords]:
        checksum, expected = 0, self.summary.data_checksum
        try:
            async for chunk in self.chunks(progress):
                if expected is not None:
                    checksum = extend_crc32c(checksum, chunk)
                for part in reader.parts(chunk):
                    yield part
            reader.finish(len(self.kept()), skipped_groups)
        except BadBackup as error:
            raise BadBackup(f"{self.data}: {error}") from None
        if expected not in (None, checksum):
            raise self._mismatch()

    def _mismatch(self) -> BadBackup:
        return BadBackup(f"{self.data} and the summary beside it are of different backups")

    def increment_after(self, kept: BitMap64, after_seq: int) -> Increment:
        kept.run_optimize()
        bitmap = kept.serialize()
        return Increment(_FORMAT, self.id, after_seq, bitmap, crc32c(bitmap))

    def kept(self) -> BitMap64:
        """Return the sequences that an increment leaves to the backups before it."""
        if (increment := self.summary.increment) is None:
            return BitMap64()
        if crc32c(increment.kept) == increment.checksum:
            with suppress(ValueError, IndexError):
                return BitMap64.deserialize(increment.kept)
        raise BadBackup(f"{self.path / names.INCREMENT_FILES[0]} is damaged")


class BackupChain(Struct):
    """A full backup and any increments on top of it, as the stream was at the last of them."""

    directories: list[BackupDirectory]
    head: ArchiveHead

    @classmethod
    async def open(cls, paths: Sequence[Location], may_skip_earlier: bool = False) -> "BackupChain":
        """Open a full backup and its increments, oldest first, and check that they form a chain.

        With `may_skip_earlier`, the paths before the last full backup are not read.
        """
        directories = [await BackupDirectory.open(paths[-1])]
        for path in reversed(paths[:-1]):
            if may_skip_earlier and directories[0].summary.increment is None:
                break
            directories.insert(0, await directories[0].base_in(path))
        if directories[0].summary.increment is not None:
            raise BadBackup(
                f"{directories[0].path} is an increment: name the backups before it first"
            )
        return cls(directories, await directories[-1].head())

    @property
    def summary(self) -> BackupSummary:
        return self.directories[-1].summary

    @property
    def config(self) -> dict[str, Any]:
        return self.summary.config

    @property
    def size_bytes(self) -> int:
        return sum(directory.require_data().size_bytes for directory in self.directories)

    async def batches(self, progress: OnProgress) -> AsyncIterator[StoredBatch]:
        """Yield the messages in order. Raises `BadBackup`, perhaps only after the last."""
        async for part in self.parts(progress):
            if isinstance(part, StoredBatch):
                yield part

    async def parts(
        self, progress: OnProgress, skipped_groups: tuple[str, ...] = ()
    ) -> AsyncIterator[StoredBatch | GroupRecords]:
        """Yield the messages, and then the records of the groups with state that are not skipped.

        Every increment has all of those, so they come from the last directory.
        """
        *earlier, last = self.directories
        missing = last.kept()
        for directory in earlier:
            async for batch in directory.batches(progress, ArchiveReader()):
                batch = select(batch, list(map(missing.__contains__, batch.seqs)))
                if batch.seqs:
                    missing -= BitMap64(batch.seqs)
                    yield batch
        if missing:
            raise BadBackup(f"{last.path} needs sequence {missing.min()}, which its base lacks")
        async for part in last.parts(progress, ArchiveReader(), skipped_groups):
            if part.seqs if isinstance(part, StoredBatch) else part.group not in skipped_groups:
                yield part


def select(batch: StoredBatch, wanted: list[bool]) -> StoredBatch:
    """Return the messages of a batch for which `wanted` is true."""
    kept: list[list[Any]] = [list(compress(column, wanted)) for column in batch.columns]
    return StoredBatch(*kept)


def state_json(state: ArchivedStreamState) -> dict[str, Any]:
    """Return a state as JSON fields, without jetray's own, which nats-server would refuse."""
    zeros = {"messages": 0, "bytes": 0, "first_seq": 0, "last_seq": 0, "consumer_count": 0}
    fields = to_builtins(state).items()
    return zeros | {key: value for key, value in fields if not key.startswith("jetray_")}


async def is_backup(path: Location) -> bool:
    return _files_among(await path.entries(_READ_FILES)) is not None


async def read_json(path: Location, entry: Entry, kind: type[T]) -> T:
    if entry.size_bytes > HEAD_BYTES:
        raise BadBackup(f"{path} has over {HEAD_BYTES} bytes")
    data = b"".join([chunk async for chunk in path.chunks(entry)])
    try:
        return json.decode(data.decode("utf-8-sig"), type=kind)
    except UnicodeError:
        raise BadBackup(f"{path} is not UTF-8 text") from None
    except (DecodeError, RecursionError) as error:
        raise BadBackup(f"{path}: {error}") from None


def _files_among(entries: dict[str, Entry]) -> tuple[str, str] | None:
    """The names of a backup's summary and data, also while it takes the place of an older one."""
    files = {name for name, entry in entries.items() if entry.is_file}
    for summary, data in (names.INCREMENT_FILES, names.FULL_FILES):
        if summary + names.PENDING_SUFFIX in files:
            return summary + names.PENDING_SUFFIX, _present(entries, names.NEW_DATA, data)
    for summary, data in (names.INCREMENT_FILES, names.FULL_FILES):
        if summary in files:
            return summary, _present(entries, data, names.EARLIER_DATA)
    return None


def _present(entries: dict[str, Entry], name: str, other: str) -> str:
    return other if name not in entries and other in entries else name
