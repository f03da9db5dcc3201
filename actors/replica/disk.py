"""The real implementation of the store's `Disk`: a locked directory.

A directory stays locked until its last job and sync have ended, so two replicas never write to it
at once. A disk's syncs finish in the order in which they were asked for.
"""

import asyncio
import errno
import fcntl
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from math import inf
from pathlib import Path
from typing import Any, TypeVar

from jetray.actors.limits import FREE_BYTES_AGE_S, JOB_THREADS, MAX_OPEN_FILES
from jetray.actors.replica.syncer import Done, Syncer
from jetray.files import lock_directory
from jetray.store.disk.interface import Disk

T = TypeVar("T")
Runner = Callable[[Callable[[Any], None], Any], None]


class _File:
    """A descriptor that stays open while anything refers to it.

    So evicting the file from the cache cannot close it under a job or a sync.
    """

    __slots__ = ("descriptor",)

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.descriptor)


class DiskPool:
    """What the disks of one actor share: a cache of open files, job threads and a syncer."""

    def __init__(self, syncer: Syncer, run: Runner, open_files: int = MAX_OPEN_FILES) -> None:
        """Every `done` is called as `run(done, outcome)`."""
        self.syncer = syncer
        self.run = run
        self.loop = asyncio.get_running_loop()
        self.threads = ThreadPoolExecutor(JOB_THREADS, "jetray-job")
        self.lock = threading.Lock()  # held to open, rename or remove a file, as jobs do too
        self._open_files: dict[tuple[RealDisk, str], None] = {}  # oldest first
        self._max_open_files = open_files
        self._disks: dict[RealDisk, None] = {}
        self._free: tuple[float, int] = (-inf, 0)

    def open(self, path: Path) -> "RealDisk":
        """Lock an existing directory as a disk. Raises `DirectoryLocked` if it is in use."""
        disk = RealDisk(self, path)
        self._disks[disk] = None
        return disk

    def close(self) -> None:
        """Abandon every disk. Once this returns, nothing more is written and every lock is free."""
        self.threads.shutdown(cancel_futures=True)
        for disk in list(self._disks):
            disk.abandon()

    def on_disk_abandoned(self, disk: "RealDisk") -> None:
        del self._disks[disk]

    # The next three are called with `lock` held.

    def make_room(self) -> None:
        """Evict the file that was opened longest ago, if no more may be open."""
        if len(self._open_files) >= self._max_open_files:
            disk, name = next(iter(self._open_files))
            disk.evict(name)

    def on_file_opened(self, disk: "RealDisk", name: str) -> None:
        self._open_files[disk, name] = None

    def on_file_evicted(self, disk: "RealDisk", name: str) -> None:
        self._open_files.pop((disk, name), None)

    def free_bytes(self, directory: int) -> int:
        """Return the file system's free space, from a reading at most `FREE_BYTES_AGE_S` old."""
        now_s = time.monotonic()
        if now_s - self._free[0] > FREE_BYTES_AGE_S:
            stats = os.fstatvfs(directory)
            self._free = now_s, stats.f_bavail * stats.f_frsize
        return self._free[1]


class _Sync:
    """One call of `Disk.sync`: its files are synced together, and then any directory."""

    def __init__(self, directory: bool, done: Done) -> None:
        self.files: list[_File] = []
        self.directory = directory
        self.done = done
        self.error: OSError | None = None
        self.remaining = 0  # of the syncs that have been started for it


class RealDisk(Disk):
    """One replica's directory. `jetray.store.disk` states what each method promises."""

    def __init__(self, pool: DiskPool, path: Path) -> None:
        self._pool = pool
        self._directory = lock_directory(path)
        self._files: dict[str, _File] = {}
        self._syncs: list[_Sync] = []  # the first is under way
        self._jobs = 0
        self._closed = False
        self._released: Callable[[], None] | None = None

    def names(self) -> list[str]:
        with self._pool.lock:  # listings of one descriptor share its position
            return sorted(os.listdir(self._directory))

    def size(self, name: str) -> int:
        return os.stat(name, dir_fd=self._directory).st_size

    def read(self, name: str, offset: int, size_bytes: int) -> bytes:
        file = self._files.get(name) or self._open(name, 0)
        data = os.pread(file.descriptor, size_bytes, offset)
        while len(data) < size_bytes:
            more = os.pread(file.descriptor, size_bytes - len(data), offset + len(data))
            if not more:
                break
            data += more
        return data

    def write(self, name: str, offset: int, data: bytes) -> None:
        file = self._files.get(name) or self._open(name, os.O_CREAT)
        written = os.pwrite(file.descriptor, data, offset)
        while written < len(data):
            written += os.pwrite(file.descriptor, memoryview(data)[written:], offset + written)

    def truncate(self, name: str, size_bytes: int) -> None:
        file = self._files.get(name) or self._open(name, 0)
        os.ftruncate(file.descriptor, size_bytes)

    def rename(self, old: str, new: str) -> None:
        with self._pool.lock:
            os.rename(old, new, src_dir_fd=self._directory, dst_dir_fd=self._directory)
            files = self.evict(old), self.evict(new)
        del files  # the last close of a file frees its blocks, which is slow: not under the lock

    def remove(self, name: str) -> None:
        file = self._files.get(name) or self._open(name, 0)
        with self._pool.lock:
            os.unlink(name, dir_fd=self._directory)
            self.evict(name)
        del file

    def free_bytes(self) -> int:
        return self._pool.free_bytes(self._directory)

    def sync(self, names: Sequence[str], directory: bool, done: Done) -> None:
        sync = _Sync(directory, done)
        try:
            sync.files = [self._files.get(name) or self._open(name, 0) for name in names]
        except OSError as error:
            sync.error = error
        self._syncs.append(sync)
        if len(self._syncs) == 1:
            self._start(sync)

    def run(self, job: Callable[[], T], done: Callable[[T | OSError], None]) -> None:
        def report(future: Future[T]) -> None:
            self._pool.loop.call_soon_threadsafe(self._on_job_ended, future, done)

        self._jobs += 1
        self._pool.threads.submit(job).add_done_callback(report)

    def close(self, released: Callable[[], None]) -> None:
        """Stop calling `done` callbacks, and unlock once the last job and sync have ended.

        `released` is called after that.
        """
        self._closed, self._released = True, released
        self._release_if_idle()

    def abandon(self) -> None:
        """Close every file and unlock at once, as the death of the process would."""
        self._closed, self._released = True, None
        with self._pool.lock:
            for name in list(self._files):
                self.evict(name)
        if self._directory >= 0:
            self._pool.on_disk_abandoned(self)
            fcntl.flock(self._directory, fcntl.LOCK_UN)  # a sync under way would keep it
            os.close(self._directory)
            self._directory = -1

    def _open(self, name: str, flags: int) -> _File:
        with self._pool.lock:
            if self._directory < 0:
                raise OSError(errno.EBADF, "the disk is closed")
            if name not in self._files:
                self._pool.make_room()
                descriptor = os.open(name, os.O_RDWR | flags, 0o600, dir_fd=self._directory)
                self._files[name] = _File(descriptor)
                self._pool.on_file_opened(self, name)
            return self._files[name]

    def evict(self, name: str) -> _File | None:
        """Drop a file from the cache, with the pool's lock held. Its last user closes it."""
        self._pool.on_file_evicted(self, name)
        return self._files.pop(name, None)

    def _start(self, sync: _Sync) -> None:
        if sync.files:
            sync.remaining = len(sync.files)
            for file in sync.files:
                self._pool.syncer.sync(file.descriptor, self._on_synced)
        else:
            sync.remaining = 1
            self._pool.loop.call_soon(self._on_synced, None)

    def _on_synced(self, error: OSError | None) -> None:
        sync = self._syncs[0]
        sync.error = sync.error or error
        sync.remaining -= 1
        if sync.remaining:
            return
        if self._closed:
            self._syncs.clear()
            self._release_if_idle()
        elif sync.directory and sync.error is None:
            sync.directory, sync.remaining = False, 1
            self._pool.syncer.sync(self._directory, self._on_synced)
        else:
            self._syncs.pop(0)
            if self._syncs:
                self._start(self._syncs[0])
            self._pool.run(sync.done, sync.error)

    def _on_job_ended(self, future: Future[T], done: Callable[[T | OSError], None]) -> None:
        def finish(_: None) -> None:
            error = future.exception()
            done(error if isinstance(error, OSError) else future.result())

        self._jobs -= 1
        if self._closed:
            self._release_if_idle()
        else:
            self._pool.run(finish, None)

    def _release_if_idle(self) -> None:
        released = self._released
        if released is not None and not self._jobs and not self._syncs:
            self.abandon()
            released()
