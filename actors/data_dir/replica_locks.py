"""Locks replicas' directories, so that two processes, or two replicas in one, never share one.

Each lock is one byte of the node's `replicas.lock`, so that any number of them take one descriptor.
Such locks belong to a process and end with it. They would also end if it closed any descriptor of
that file, so each process has only one.
"""

import errno
import fcntl
import os
import threading
from pathlib import Path

from xxhash import xxh3_64_intdigest

from jetray.files import DirectoryLocked

FILE = "replicas.lock"


class _LockFile:
    """A process's descriptor of one node's lock file, and the bytes of it that it has locked."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self.offsets: set[int] = set()


_files: dict[Path, _LockFile] = {}
_mutex = threading.Lock()


class ReplicaLock:
    """The lock of one replica's directory. Creating it raises `DirectoryLocked` if that is held."""

    def __init__(self, node_directory: Path, name: str) -> None:
        self._path = node_directory / FILE
        self._offset = xxh3_64_intdigest(name.encode()) >> 2
        with _mutex:
            file = _files.get(self._path) or _files.setdefault(self._path, _LockFile(self._path))
            try:
                if self._offset in file.offsets or not self._lock(file):
                    raise DirectoryLocked(f"the replica {name} is in use by another jetray")
                file.offsets.add(self._offset)
            finally:
                self._close_if_unused(file)

    def release(self) -> None:
        with _mutex:
            file = _files[self._path]
            fcntl.lockf(file.descriptor, fcntl.LOCK_UN, 1, self._offset)
            file.offsets.remove(self._offset)
            self._close_if_unused(file)

    def _lock(self, file: _LockFile) -> bool:
        try:
            fcntl.lockf(file.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self._offset)
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES):
                raise
            return False
        return True

    def _close_if_unused(self, file: _LockFile) -> None:
        if not file.offsets:
            del _files[self._path]
            os.close(file.descriptor)
