"""A node's reserve: a file that holds disk space for the writes that empty a full disk.

A write that meets a full disk takes only what it needs, and takes it just before it tries again. So
a program that fills whatever is free gets little of the reserve. All of a node's processes share
the file, whose size is all the state there is.
"""

import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from jetray.actors.limits import RESERVE_LEFT_FREE_BYTES, RESERVE_STEP_BYTES
from jetray.files import replace_file

FILE = "reserve"

T = TypeVar("T")


class DiskReserve:
    """The reserve in one node's directory. Every method blocks, briefly."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / FILE

    @classmethod
    def nearest(cls, directory: Path) -> "DiskReserve":
        """Return a directory's own reserve, or else the largest of the nodes just below it."""
        own = cls(directory)
        if own.size_bytes:
            return own
        below = [cls(path.parent) for path in directory.glob(f"*/{FILE}")]
        return max(below, key=lambda reserve: reserve.size_bytes, default=own)

    @property
    def size_bytes(self) -> int:
        try:
            return self._path.stat().st_size
        except OSError:
            return 0

    def spend_on(self, write: Callable[[], T], size_bytes: int = 0) -> T:
        """Call `write`, which must be safe to repeat, and free space for it while the disk is full.

        It needs about `size_bytes`. Its error is raised once the reserve is spent.
        """
        step_bytes = RESERVE_STEP_BYTES
        while True:
            try:
                return write()
            except OSError as error:
                wanted_bytes = max(size_bytes, step_bytes)
                if error.errno != errno.ENOSPC or not self._release(wanted_bytes):
                    raise
            step_bytes = min(2 * step_bytes, RESERVE_LEFT_FREE_BYTES)

    def refill(self, wanted_bytes: int) -> None:
        """Bring the reserve to this size, or as near as the free space allows."""
        if self.size_bytes == wanted_bytes:
            return
        with suppress(OSError), self._locked(os.O_CREAT) as descriptor:
            size_bytes, stats = os.fstat(descriptor).st_size, os.fstatvfs(descriptor)
            room_bytes = stats.f_bavail * stats.f_frsize - RESERVE_LEFT_FREE_BYTES
            if size_bytes > wanted_bytes:
                os.ftruncate(descriptor, wanted_bytes)
            elif (more_bytes := min(wanted_bytes - size_bytes, room_bytes)) > 0:
                _allocate(descriptor, size_bytes, more_bytes)

    def drop_if_sparse(self) -> None:
        """Empty a reserve that holds less than its size says, as a copy of one may."""
        with suppress(OSError), self._locked(0) as descriptor:
            status = os.fstat(descriptor)
            if status.st_blocks * 512 < status.st_size:
                os.ftruncate(descriptor, 0)

    def _release(self, size_bytes: int) -> bool:
        """Free at least this much, or what there is. Return False if there is nothing to free."""
        with suppress(OSError), self._locked(0) as descriptor:
            if held_bytes := os.fstat(descriptor).st_size:
                left_bytes = (held_bytes - size_bytes) // RESERVE_STEP_BYTES * RESERVE_STEP_BYTES
                os.ftruncate(descriptor, max(left_bytes, 0))
                return True
        return False

    @contextmanager
    def _locked(self, flags: int) -> Iterator[int]:
        descriptor = os.open(self._path, os.O_WRONLY | flags, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            os.close(descriptor)


def save_file(path: Path, data: bytes) -> None:
    """Replace a file in a node's directory or in the one above it, even on a full disk."""
    DiskReserve.nearest(path.parent).spend_on(partial(replace_file, path, data), len(data))


def _allocate(descriptor: int, offset: int, size_bytes: int) -> None:
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, offset, size_bytes)
    else:  # macOS
        os.pwrite(descriptor, bytes(size_bytes), offset)
