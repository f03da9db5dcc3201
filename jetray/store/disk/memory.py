"""A disk that lives in memory and ends with its process.

Syncs and jobs complete later on the loop and in order, never within the call that starts them.
"""

import errno
import os
import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


class MemoryDisk:
    """A `Disk` for memory streams, whose files are byte arrays.

    `defer` must run callbacks later on the loop, in the order given. Jobs run there too.
    """

    def __init__(self, defer: Callable[[Callable[[], None]], None]) -> None:
        self._defer = defer
        self._files: dict[str, bytearray] = {}

    @property
    def size_bytes(self) -> int:
        """The size of all its files."""
        return sum(map(len, self._files.values()))

    def names(self) -> list[str]:
        return sorted(self._files)

    def size(self, name: str) -> int:
        return len(self._file(name))

    def read(self, name: str, offset: int, size_bytes: int) -> bytes:
        with memoryview(self._file(name)) as view:
            return bytes(view[offset : offset + size_bytes])

    def write(self, name: str, offset: int, data: bytes) -> None:
        file = self._files.setdefault(name, bytearray())
        if offset > len(file):
            file += bytes(offset - len(file))
        file[offset : offset + len(data)] = data

    def truncate(self, name: str, size_bytes: int) -> None:
        file = self._file(name)
        del file[size_bytes:]
        file += bytes(size_bytes - len(file))

    def rename(self, old: str, new: str) -> None:
        file = self._file(old)
        del self._files[old]
        self._files[new] = file

    def remove(self, name: str) -> None:
        self._file(name)
        del self._files[name]

    def free_bytes(self) -> int:
        return sys.maxsize

    def sync(
        self, names: Sequence[str], directory: bool, done: Callable[[OSError | None], None]
    ) -> None:
        self._defer(lambda: done(None))

    def run(self, job: Callable[[], T], done: Callable[[T | OSError], None]) -> None:
        def work() -> None:
            try:
                result = job()
            except OSError as error:
                done(error)
            else:
                done(result)

        self._defer(work)

    def _file(self, name: str) -> bytearray:
        try:
            return self._files[name]
        except KeyError:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name) from None
