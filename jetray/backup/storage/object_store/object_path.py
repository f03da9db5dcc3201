"""A location in a bucket. A directory is the objects whose keys begin with its key and a slash.

Objects are deleted only by name, never by prefix. Each write is made under this command's locks.
"""

import asyncio
import re
from collections import deque
from collections.abc import AsyncIterator, Hashable, Iterable
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import PurePath
from typing import Self

from jetray.backup.format.limits import FILE_CHUNK_BYTES
from jetray.backup.storage.location import Entry, Location, NewFile
from jetray.backup.storage.names import LOCK_FILE, NEW_DATA
from jetray.backup.storage.object_store import limits
from jetray.backup.storage.object_store.bucket import Bucket
from jetray.backup.storage.object_store.lock import locked
from jetray.backup.storage.object_store.upload import uploading

# Some stores take a backslash for a slash when they write, but not when they list.
_NOT_IN_A_KEY = re.compile(r"[\\\x00-\x1f\x7f\ud800-\udfff]")


class ObjectPath(Location):
    """A bucket, and the parts of a key in it."""

    can_rename = False

    def __init__(self, bucket: Bucket, parts: tuple[str, ...]) -> None:
        self._bucket, self._parts, self._key = bucket, parts, "/".join(parts)

    def __str__(self) -> str:
        return self._bucket.url(self._key)

    def __truediv__(self, relative: str | PurePath) -> Self:
        return type(self)(self._bucket, self._parts + PurePath(relative).parts)

    @property
    def parent(self) -> Self:
        return type(self)(self._bucket, self._parts[:-1])

    @property
    def name(self) -> str:
        return self._key.rpartition("/")[2]

    def resolved(self) -> Self:
        return self

    def allows(self, name: str) -> bool:
        return name not in ("", ".", "..") and not _NOT_IN_A_KEY.search(name)

    def identity(self) -> Hashable:
        return str(self)

    async def is_file(self) -> bool:
        try:
            return (await self._bucket.head(self._key)).is_file
        except FileNotFoundError:
            return False

    async def entries(self, names: Iterable[str]) -> dict[str, Entry]:
        found = await self._bucket.list(self._key)
        return {name: found[name] for name in names if name in found}

    async def subdirectories(self) -> list[str]:
        found = await self._bucket.list(self._key)
        return sorted(name for name, entry in found.items() if not entry.is_file)

    async def chunks(self, entry: Entry) -> AsyncIterator[bytes]:
        """Read ranges ahead, but only after a small first one, which may be all that is wanted."""
        reads: deque[asyncio.Task[bytes]] = deque()
        start, most_reads, range_bytes = 0, 1, FILE_CHUNK_BYTES
        try:
            while reads or start < entry.size_bytes:
                while len(reads) < most_reads and start < entry.size_bytes:
                    end = min(start + range_bytes, entry.size_bytes)
                    read = self._bucket.get_range(self._key, entry.e_tag, start, end)
                    reads.append(asyncio.create_task(read))
                    start = end
                data = await reads.popleft()
                most_reads, range_bytes = limits.RANGES_IN_FLIGHT, limits.RANGE_BYTES
                for at in range(0, len(data), FILE_CHUNK_BYTES):
                    yield data[at : at + FILE_CHUNK_BYTES]
        finally:
            for task in reads:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # or it would be logged

    def lock(self) -> AbstractAsyncContextManager[None]:
        return locked(self._bucket, (self / LOCK_FILE)._key)

    def create(self) -> AbstractAsyncContextManager[NewFile]:
        return uploading(self._bucket, self._key)

    async def write(self, data: bytes) -> None:
        await self._bucket.while_locked(lambda: self._bucket.put(self._key, data))

    async def move(self, to: Self) -> None:
        entry = await self._bucket.head(self._key)
        if self._bucket.can_copy(entry.size_bytes):
            await self._bucket.while_locked(lambda: self._bucket.copy(self._key, to._key))
        else:
            async with to.create() as file:
                file.expect(entry.size_bytes)
                async for chunk in self.chunks(entry):
                    await file.write(chunk)
        await self._delete()

    async def delete(self, names: Iterable[str]) -> None:
        for name, entry in (await self.entries(names)).items():
            if entry.is_file:
                await (self / name)._delete()

    async def delete_leftovers(self) -> None:
        await self.delete([NEW_DATA])

    async def _delete(self) -> None:
        with suppress(FileNotFoundError):  # as when the answer to the first attempt was lost
            await self._bucket.while_locked(lambda: self._bucket.delete(self._key))
