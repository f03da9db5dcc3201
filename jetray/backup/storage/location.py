"""The operations that backups need of a local directory or an object store.

Everything else in this package is written on `Location`, so both have the same layout and rules.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Hashable, Iterable
from contextlib import AbstractAsyncContextManager
from pathlib import PurePath
from typing import ClassVar, Self

from msgspec import Struct


class StoreFailed(Exception):
    """An object store could not do what was asked. The text has the URL and the cause.

    Unlike `BadBackup`, it says nothing about the backup, and a write may have taken effect.
    """


class StoreDenied(StoreFailed, PermissionError):
    """An object store refused a request for lack of permission."""


class Entry(Struct, frozen=True):
    """A file or a subdirectory, as it was when it was looked up."""

    is_file: bool
    size_bytes: int = 0
    e_tag: str | None = None  # changes with the content; of a local file, its modification time


class NewFile(ABC):
    """A file that is being written."""

    can_rewind: ClassVar[bool] = False
    checksum: int | None = None  # the CRC-32C of all that was written to an object

    @abstractmethod
    async def write(self, data: bytes) -> None:
        """Add data. Waits only if the buffer is full."""

    @abstractmethod
    async def drain(self, timeout_s: float) -> None:
        """Wait until most of the buffer is free, or the time is over."""

    @abstractmethod
    def expect(self, size_bytes: int) -> None:
        """Say about how large the file will be, before the first write."""

    async def rewind(self) -> None:
        """Go back to the start, to write over it. Only if `can_rewind`."""
        raise NotImplementedError


class Location(ABC):
    """The path or URL of a file or a directory, which need not exist. `str` gives it as text."""

    can_rename: ClassVar[bool]  # if not, `move` copies the file and then deletes it

    @abstractmethod
    def __truediv__(self, relative: str | PurePath) -> Self: ...

    @property
    @abstractmethod
    def parent(self) -> Self:
        """The directory above. The root of a file system or a bucket is its own parent."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def resolved(self) -> Self:
        """The same location as an absolute one, without symbolic links."""

    @abstractmethod
    def allows(self, name: str) -> bool:
        """Whether an entry can have this name, which has no slash."""

    @abstractmethod
    def identity(self) -> Hashable | None:
        """A value that is equal for all names of one directory. None for a missing local one."""

    def is_same(self, other: "Location") -> bool:
        return self.identity() is not None and self.identity() == other.identity()

    @abstractmethod
    async def is_file(self) -> bool: ...

    @abstractmethod
    async def entries(self, names: Iterable[str]) -> dict[str, Entry]:
        """Those of these names that exist in this directory."""

    @abstractmethod
    async def subdirectories(self) -> list[str]:
        """The names of the directories in this one, sorted."""

    @abstractmethod
    def chunks(self, entry: Entry) -> AsyncIterator[bytes]:
        """Read this file. An object store raises `StoreFailed` if it is no longer `entry`."""

    @abstractmethod
    def lock(self) -> AbstractAsyncContextManager[None]:
        """Keep other commands from writing to this directory, which is created if need be."""

    @abstractmethod
    def create(self) -> AbstractAsyncContextManager[NewFile]:
        """Write this file, which is durable once the block ends.

        After an error, a part of the file may be left only if `can_rename`.
        """

    @abstractmethod
    async def write(self, data: bytes) -> None:
        """Write this small file durably: whole, or not at all."""

    @abstractmethod
    async def move(self, to: Self) -> None:
        """Give this file another name durably, replacing any file of that name."""

    @abstractmethod
    async def delete(self, names: Iterable[str]) -> None:
        """Delete those of these files in this directory that exist, durably and in order."""

    @abstractmethod
    async def delete_leftovers(self) -> None:
        """Delete the files in this directory that an unfinished backup was being written to."""
