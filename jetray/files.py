"""Locks directories, and makes files and directories private and durable.

Every function blocks. What one creates is readable by its owner only.
"""

import fcntl
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

HOST_LOCK_FILE = "host.lock"
_HOST_NAME_BYTES = 255


class DirectoryLocked(OSError):
    """Another process, or another replica in this one, has locked the directory."""


def lock_directory(path: Path) -> int:
    """Lock a directory, and return the descriptor that holds the lock until it is closed."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise DirectoryLocked(f"{path} is in use by another jetray") from None
    return descriptor


def lock_across_hosts(directory: Path) -> int:
    """Lock a directory against other hosts too, and return the descriptor that holds the lock.

    On NFS, the lock of a directory is known only to the host that takes it. The lock of a file that
    is open for writing is known to the server.
    """
    descriptor = os.open(directory / HOST_LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        holder = os.fsdecode(os.read(descriptor, _HOST_NAME_BYTES)).strip() or "another host"
        os.close(descriptor)
        raise DirectoryLocked(
            f"{directory} is in use by the jetray on {holder}; each host needs a directory of its"
            " own, on a local disk, which JETRAY_DATA can name"
        ) from None
    with suppress(OSError):  # the name only serves that message, and the disk may be full
        os.pwrite(descriptor, os.fsencode(os.uname().nodename).ljust(_HOST_NAME_BYTES), 0)
    return descriptor


def sync_now(descriptor: int) -> None:
    if sys.platform == "darwin":
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # plain fsync stops at the drive's cache
    else:
        os.fdatasync(descriptor)


def sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        sync_now(descriptor)
    finally:
        os.close(descriptor)


def make_directory(path: Path) -> None:
    """Create a private directory, and any above it, durably."""
    if not path.is_dir():
        make_directory(path.parent)
        path.mkdir(0o700, exist_ok=True)
        sync_directory(path.parent)


def make_private_directory(path: Path) -> None:
    """Create a directory that is jetray's alone, or close an existing one to other users."""
    make_directory(path)
    status = path.stat()
    if status.st_mode & 0o077 and status.st_uid == os.geteuid():
        path.chmod(0o700)


def open_private(path: str | Path, flags: int) -> int:
    """Open a file and make it private to its owner, even if it existed. An `opener` for `open`."""
    descriptor = os.open(path, flags, 0o600)
    status = os.fstat(descriptor)
    if stat.S_ISREG(status.st_mode) and status.st_mode & 0o077 and status.st_uid == os.geteuid():
        os.fchmod(descriptor, 0o600)
    return descriptor


def replace_file(path: Path, data: bytes) -> None:
    """Write a private file durably: whole, or not at all."""
    staged = path.with_name(path.name + ".new")
    with open(staged, "wb", opener=open_private) as file:
        file.write(data)
        file.flush()
        sync_now(file.fileno())
    staged.replace(path)
    sync_directory(path.parent)


def is_locked(path: Path) -> bool:
    """Whether some process holds an exclusive lock on a file. False if there is no such file."""
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False
