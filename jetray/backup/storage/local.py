"""Keeps backups in local directories, readable only by their owner.

Only the reads and writes of a file's content use a thread. The other steps block, since an
interrupt would leave a thread running.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Hashable, Iterable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path, PurePath
from stat import S_ISREG
from typing import Self

import aiofiles
from aiofiles.threadpool.binary import AsyncBufferedIOBase

from jetray import files
from jetray.backup.format.limits import FILE_CHUNK_BYTES
from jetray.backup.storage.location import Entry, Location, NewFile

_STAGED = "summary.partial"
_LEFTOVERS = ("data*.partial", "summary*.partial")  # of a command that was killed

_private = partial(os.open, mode=0o600)


class LocalPath(Location):
    """A path on this machine."""

    can_rename = True

    def __init__(self, path: Path) -> None:
        self._path = path

    def __str__(self) -> str:
        return str(self._path)

    def __truediv__(self, relative: str | PurePath) -> Self:
        return type(self)(self._path / relative)

    @property
    def parent(self) -> Self:
        return type(self)(self._path.parent)

    @property
    def name(self) -> str:
        return self._path.name

    def resolved(self) -> Self:
        return type(self)(self._path.resolve())

    def allows(self, name: str) -> bool:
        return "\0" not in name

    def identity(self) -> Hashable | None:
        if not self._path.exists():
            return None
        status = self._path.stat()
        return status.st_dev, status.st_ino

    async def is_file(self) -> bool:
        return self._path.is_file()

    async def entries(self, names: Iterable[str]) -> dict[str, Entry]:
        paths = {name: self._path / name for name in names}
        found = {name: path.stat() for name, path in paths.items() if path.exists()}
        return {
            name: Entry(S_ISREG(status.st_mode), status.st_size, str(status.st_mtime_ns))
            for name, status in found.items()
        }

    async def subdirectories(self) -> list[str]:
        return sorted(path.name for path in filter(os.path.isdir, self._path.iterdir()))

    async def chunks(self, entry: Entry) -> AsyncIterator[bytes]:
        async with aiofiles.open(self._path, "rb") as file:
            while chunk := await file.read(FILE_CHUNK_BYTES):
                yield chunk

    @asynccontextmanager
    async def lock(self) -> AsyncIterator[None]:
        """A directory that is new, and stays empty, is removed again."""
        path, is_new = self._path, not self._path.exists()
        files.make_directory(path.absolute())
        lock = files.lock_directory(path)
        try:
            yield
        finally:
            if is_new and not any(path.iterdir()):
                path.rmdir()
            os.close(lock)

    @asynccontextmanager
    async def create(self) -> AsyncIterator[NewFile]:
        async with aiofiles.open(self._path, "wb", opener=_private) as file:
            yield _LocalFile(file)
            await file.flush()
            await asyncio.to_thread(files.sync_now, file.fileno())
        files.sync_directory(self._path.parent)

    async def write(self, data: bytes) -> None:
        staged = self.parent / _STAGED
        async with staged.create() as file:
            await file.write(data)
        await staged.move(self)

    async def move(self, to: Self) -> None:
        files.make_directory(to._path.parent)
        self._path.replace(to._path)
        for directory in dict.fromkeys([to._path.parent, self._path.parent]):
            files.sync_directory(directory)

    async def delete(self, names: Iterable[str]) -> None:
        if found := await self.entries(names):
            for name in found:
                (self._path / name).unlink()
            files.sync_directory(self._path)

    async def delete_leftovers(self) -> None:
        await self.delete(
            [each.name for pattern in _LEFTOVERS for each in self._path.glob(pattern)]
        )


class _LocalFile(NewFile):
    can_rewind = True

    def __init__(self, file: AsyncBufferedIOBase) -> None:
        self._file = file

    async def write(self, data: bytes) -> None:
        await self._file.write(data)

    async def drain(self, timeout_s: float) -> None:
        """Return at once, since `write` has waited for the operating system."""

    def expect(self, size_bytes: int) -> None:
        """Do nothing, since a local file has no parts to size."""

    async def rewind(self) -> None:
        await self._file.seek(0)
