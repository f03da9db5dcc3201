"""A backup's directory: reading one with its increments, and writing one whole or not at all."""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import compress
from pathlib import Path
from typing import Any, TypeVar

import aiofiles
from aiofiles.threadpool.binary import AsyncBufferedIOBase
from google_crc32c import value as crc32c
from msgspec import DecodeError, Struct, field, json, to_builtins
from msgspec.structs import replace
from pyroaring import BitMap64

from jetray.backup.archive import ArchiveReader, BadBackup, Head, StreamState
from jetray.backup.limits import FILE_CHUNK_BYTES, HEAD_BYTES
from jetray.store.messages import Batch

# An increment has names of its own, so that no other tool takes it for a whole backup.
_FULL = ("backup.json", "stream.arc.s2")
_EARLIER_NAME = "stream.tar.s2"  # earlier `nats` CLIs gave the data this name, whatever its format
_INCREMENT = ("increment.json", "increment.s2")
_SET = "streams.json"  # no stream's name has a dot
_PARTIAL = ".partial"
_FORMAT = 1

T = TypeVar("T")
Progress = Callable[[int], None]


class Increment(Struct):
    format: int = field(name="format")
    base: str = field(name="base")  # the id of the backup before it
    after_seq: int = field(name="after_seq")
    # A bitmap of the sequences up to `after_seq` that were still live.
    kept: bytes = field(name="kept")
    checksum: int = field(name="checksum")  # of that bitmap


class Summary(Struct, omit_defaults=True):
    config: dict[str, Any] = field(name="config")
    state: dict[str, Any] = field(name="state")
    increment: Increment | None = field(name="increment", default=None)
    # When the stream was, if an increment can build on this backup.
    created: str = field(name="created", default="")


class Layer(Struct):
    """One directory."""

    path: Path
    data: Path
    summary: Summary
    id: str

    @classmethod
    async def open(cls, path: Path) -> "Layer":
        summary_name, data_name = _INCREMENT if (path / _INCREMENT[0]).exists() else _FULL
        if not (path / summary_name).is_file():
            raise BadBackup(f"{path} is not a backup: it has no {summary_name}")
        if not (path / data_name).exists() and (path / _EARLIER_NAME).exists():
            data_name = _EARLIER_NAME
        summary = await _read_json(path / summary_name, Summary)
        if summary.increment and summary.increment.format != _FORMAT:
            raise BadBackup(f"{path} has format {summary.increment.format}, from a newer jetray")
        identity = json.encode([summary.state, summary.increment], order="sorted")
        return cls(path, path / data_name, summary, hashlib.sha256(identity).hexdigest())

    async def chunks(self, progress: Progress) -> AsyncIterator[bytes]:
        async with aiofiles.open(self.data, "rb") as file:
            while chunk := await file.read(FILE_CHUNK_BYTES):
                yield chunk
                progress(len(chunk))

    async def head(self) -> Head:
        reader = ArchiveReader()
        async for _ in self.batches(lambda size_bytes: None, reader):
            break
        assert reader.head is not None
        return reader.head

    async def batches(self, progress: Progress, reader: ArchiveReader) -> AsyncIterator[Batch]:
        try:
            async for chunk in self.chunks(progress):
                for batch in reader.feed(chunk):
                    yield batch
            reader.finish(len(self.kept()))
        except BadBackup as error:
            raise BadBackup(f"{self.data}: {error}") from None

    def increment_after(self, kept: BitMap64, after_seq: int) -> Increment:
        kept.run_optimize()
        bitmap = kept.serialize()
        return Increment(_FORMAT, self.id, after_seq, bitmap, crc32c(bitmap))

    def kept(self) -> BitMap64:
        """The sequences that it leaves to the backups before it."""
        if (increment := self.summary.increment) is None:
            return BitMap64()
        if crc32c(increment.kept) == increment.checksum:
            with suppress(ValueError, IndexError):
                return BitMap64.deserialize(increment.kept)
        raise BadBackup(f"{self.path / _INCREMENT[0]} is damaged")


class Backup(Struct):
    """A full backup and any increments on top of it, as the stream was at the last of them."""

    layers: list[Layer]
    head: Head

    @classmethod
    async def open(cls, paths: Sequence[Path]) -> "Backup":
        layers = [await Layer.open(path) for path in paths]
        for before, layer in zip([None, *layers], layers, strict=False):
            increment = layer.summary.increment
            if before is None and increment is not None:
                raise BadBackup(f"{layer.path} is an increment: name the backups before it first")
            if before is not None and (increment is None or increment.base != before.id):
                raise BadBackup(f"{layer.path} is not an increment of {before.path}")
        return cls(layers, await layers[-1].head())

    @property
    def config(self) -> dict[str, Any]:
        return self.layers[-1].summary.config

    @property
    def size_bytes(self) -> int:
        return sum(layer.data.stat().st_size for layer in self.layers)

    async def batches(self, progress: Progress) -> AsyncIterator[Batch]:
        """Raises `BadBackup`, perhaps only after the last."""
        *earlier, last = self.layers
        missing = last.kept()
        for layer in earlier:
            async for batch in layer.batches(progress, ArchiveReader()):
                batch = select(batch, list(map(missing.__contains__, batch.seqs)))
                if batch.seqs:
                    missing -= BitMap64(batch.seqs)
                    yield batch
        if missing:
            raise BadBackup(f"{last.path} needs sequence {missing.min()}, which its base lacks")
        async for batch in last.batches(progress, ArchiveReader()):
            if batch.seqs:
                yield batch


def select(batch: Batch, wanted: list[bool]) -> Batch:
    columns = batch.seqs, batch.times, batch.subjects, batch.headers, batch.payloads
    kept: list[list[Any]] = [list(compress(column, wanted)) for column in columns]
    return Batch(*kept)


class Draft:
    """A backup being written. Set `summary` before the end."""

    def __init__(self, file: AsyncBufferedIOBase) -> None:
        self.file = file
        self.summary = Summary({}, {})


def state_json(state: StreamState) -> dict[str, Any]:
    """Without `jetray_exact`, which nats-server would refuse."""
    fields: dict[str, Any] = to_builtins(replace(state, jetray_exact=False))
    return {"messages": 0, "bytes": 0, "first_seq": 0, "last_seq": 0, "consumer_count": 0} | fields


@asynccontextmanager
async def writing(
    path: Path, overwrite: bool, sources: Sequence[Path] = ()
) -> AsyncIterator[Draft]:
    """The summary is what makes a directory a backup, and it is put there last."""
    if path.exists() and any(map(path.samefile, sources)):
        raise BadBackup(f"{path} is being read: write to another directory")
    old = [path / name for name in (*_FULL, *_INCREMENT, _EARLIER_NAME) if (path / name).exists()]
    if old and not overwrite:
        raise BadBackup(f"{path} already holds a backup: pass --force to replace it")
    is_new = not path.exists()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    data, summary = (path / f"{name}.{os.getpid()}{_PARTIAL}" for name in ("data", "summary"))
    try:
        async with aiofiles.open(data, "wb") as file:
            draft = Draft(file)
            yield draft
        async with aiofiles.open(summary, "wb") as file:
            await file.write(json.format(json.encode(draft.summary)) + b"\n")
        names = _INCREMENT if draft.summary.increment else _FULL
        await asyncio.to_thread(_publish, path, old, {data: names[1], summary: names[0]})
    finally:
        data.unlink(missing_ok=True)
        summary.unlink(missing_ok=True)
        if is_new and not any(path.iterdir()):
            path.rmdir()


class _Set(Struct):
    streams: list[str] | None = field(name="streams")  # None until all have been saved


@asynccontextmanager
async def writing_set(
    root: Path, streams: list[str], overwrite: bool, source: Path | None
) -> AsyncIterator[None]:
    """Around the backups of many streams, each in the directory of its name."""
    if source and root.exists() and root.samefile(source):
        raise BadBackup(f"{root} is being read: write to another directory")
    if not overwrite and any((root / name).exists() for name in (_SET, *streams)):
        raise BadBackup(f"{root} already holds backups: pass --force to replace them")
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    await _write_set(root, _Set(None))
    yield
    await _write_set(root, _Set(streams))


async def members_of_set(root: Path) -> list[Path]:
    """Without a list of its streams, as when `nats` has made it, each directory is one."""
    found = sorted(filter(Path.is_dir, root.iterdir()))
    if not (root / _SET).exists():
        return found
    streams = (await _read_json(root / _SET, _Set)).streams
    if streams is None:
        raise BadBackup(f"the backup into {root} was not finished: restore its streams one by one")
    if missing := set(streams) - {path.name for path in found}:
        raise BadBackup(f"{root} lacks {min(missing)!r}, which was backed up into it")
    return list(filter(lambda path: path.name in streams, found))


async def _write_set(root: Path, listed: _Set) -> None:
    partial = root / f"{_SET}.{os.getpid()}{_PARTIAL}"
    async with aiofiles.open(partial, "wb") as file:
        await file.write(json.encode(listed) + b"\n")
    await asyncio.to_thread(_publish, root, [], {partial: _SET})


async def _read_json(path: Path, kind: type[T]) -> T:
    if path.stat().st_size > HEAD_BYTES:
        raise BadBackup(f"{path} has over {HEAD_BYTES} bytes")
    try:
        async with aiofiles.open(path, encoding="utf-8-sig") as file:
            return json.decode(await file.read(), type=kind)
    except UnicodeError:
        raise BadBackup(f"{path} is not UTF-8 text") from None
    except (DecodeError, RecursionError) as error:
        raise BadBackup(f"{path}: {error}") from None


def _publish(path: Path, old: list[Path], new: dict[Path, str]) -> None:
    for partial in new:
        _sync(partial)
    for file in old:
        file.unlink()
    for partial, name in new.items():
        _sync(path)
        partial.replace(path / name)
    _sync(path)
    _sync(path.absolute().parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
