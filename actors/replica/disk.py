"""The real implementation of the store's `Disk`: a locked directory.

A directory stays locked until its last job and sync have ended, so two replicas never write to it
at once. A disk's syncs finish in the order in which they were asked for.
"""

import asyncio
import errno
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from math import inf
from pathlib import Path
from typing import Any, TypeVar

from jetray.actors.data_dir.replica_locks import ReplicaLock
from jetray.actors.limits import FREE_BYTES_AGE_S, JOB_THREADS
from jetray.actors.replica.file_cache import CachedFile, FileCache, open_files_allowed
from jetray.actors.replica.syncer import Done, Syncer
from jetray.actors.reserve import DiskReserve
from jetray.store.disk.interface import Disk
from jetray.store.errors import NO_DESCRIPTOR

T = TypeVar("T")
Runner = Callable[[Callable[[Any], None], Any], None]


class DiskPool:
    """What the disks of one actor share: open files, job threads and the node's reserve."""

    def __init__(
        self,
        node_directory: Path,
        syncer: Syncer,
        run: Runner,
        reserve_bytes: int = 0,
        open_files: int | None = None,
    ) -> None:
        """Every `done` is called as `run(done, outcome)`. `reserve_bytes` is its full size."""
        self.run = run
        self.loop = asyncio.get_running_loop()
        self.threads = ThreadPoolExecutor(JOB_THREADS, "jetray-job")
        self.files = FileCache(node_directory, syncer, open_files or open_files_allowed())
        self._node_directory = node_directory
        self._reserve = DiskReserve(node_directory)
        self._reserve_bytes = reserve_bytes
        self._disks: dict[RealDisk, None] = {}
        self._free: tuple[float, int] = (-inf, 0)

    def open(self, path: Path) -> "RealDisk":
        """Lock an existing directory as a disk. Raises `DirectoryLocked` if it is in use."""
        relative = os.path.relpath(path, self._node_directory)
        os.stat(relative, dir_fd=self.files.root)
        lock = self.files.making_room(partial(ReplicaLock, self._node_directory, path.name))
        disk = RealDisk(self, relative, lock)
        self._disks[disk] = None
        return disk

    def close(self) -> None:
        """Abandon every disk. Once this returns, nothing more is written and every lock is free."""
        self.threads.shutdown(cancel_futures=True)
        for disk in list(self._disks):
            disk.abandon()
        self.files.close()

    def on_disk_abandoned(self, disk: "RealDisk") -> None:
        del self._disks[disk]

    def check_descriptors(self) -> None:
        """Log it and close files if no descriptor is free, which the loop's `accept` never says."""
        try:
            os.close(os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            if error.errno in NO_DESCRIPTOR:
                self.files.shrink(error)

    def free_bytes(self) -> int:
        """Return the free space less what the reserve lacks, at most `FREE_BYTES_AGE_S` ago."""
        now_s, (read_s, free_bytes) = time.monotonic(), self._free
        if now_s - read_s > FREE_BYTES_AGE_S:
            stats = os.fstatvfs(self.files.root)
            lacking_bytes = max(0, self._reserve_bytes - self._reserve.size_bytes)
            free_bytes = stats.f_bavail * stats.f_frsize - lacking_bytes
            self._free = now_s, free_bytes
        return free_bytes

    def spend_reserve_on(self, write: Callable[[], None], size_bytes: int) -> None:
        """Repeat a write that has met a full disk, with space from the reserve."""
        try:
            self._reserve.spend_on(write, size_bytes)
        finally:
            self._free = -inf, 0

    def on_space_freed(self) -> None:
        """Refill the reserve, before whatever filled the disk takes this space too."""
        self._reserve.refill(self._reserve_bytes)


class _Sync:
    """One call of `Disk.sync`: its files are synced together, and then any directory."""

    def __init__(self, files: list[CachedFile], directory: bool, done: Done) -> None:
        self.files = files
        self.directory = directory
        self.done = done
        self.error: OSError | None = None
        self.remaining = 0  # of the syncs that have been started for it


class RealDisk(Disk):
    """One replica's directory. `jetray.store.disk` states what each method promises."""

    def __init__(self, pool: DiskPool, path: str, lock: ReplicaLock) -> None:
        """`path` is relative to the node's directory."""
        self._pool = pool
        self._cache = pool.files
        self._lock: ReplicaLock | None = lock
        self._directory = CachedFile(f"{path}/", os.O_RDONLY | os.O_DIRECTORY)
        self._files: dict[str, CachedFile] = {}
        self._syncs: list[_Sync] = []  # the first is under way
        self._jobs = 0
        self._closed = False
        self._released: Callable[[], None] | None = None

    def names(self) -> list[str]:
        return sorted(self._cache.making_room(self._list))

    def size(self, name: str) -> int:
        return os.stat(self._path(name), dir_fd=self._cache.root).st_size

    def read(self, name: str, offset: int, size_bytes: int) -> bytes:
        file = self._files.get(name) or self._file(name)
        descriptor = file.descriptor or self._cache.open(file)
        data = os.pread(descriptor.number, size_bytes, offset)
        while len(data) < size_bytes:
            more = os.pread(descriptor.number, size_bytes - len(data), offset + len(data))
            if not more:
                break
            data += more
        return data

    def write(self, name: str, offset: int, data: bytes) -> None:
        try:
            self._write(name, offset, data)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            self._pool.spend_reserve_on(partial(self._write, name, offset, data), len(data))

    def truncate(self, name: str, size_bytes: int) -> None:
        file = self._file(name)
        descriptor = self._cache.open(file)
        os.ftruncate(descriptor.number, size_bytes)
        file.on_changed(descriptor)

    def rename(self, old: str, new: str) -> None:
        try:
            self._rename(old, new)
        except OSError as error:
            if error.errno != errno.ENOSPC:  # the directory may have to grow
                raise
            self._pool.spend_reserve_on(partial(self._rename, old, new), 0)

    def remove(self, name: str) -> None:
        file = self._file(name)
        with self._cache.lock:
            self._cache.open(file)  # so that its blocks are freed by the close, outside the lock
            os.unlink(self._path(name), dir_fd=self._cache.root)
            self._cache.forget(self._files.pop(name))
        del file
        self._pool.on_space_freed()

    def free_bytes(self) -> int:
        return self._pool.free_bytes()

    def sync(self, names: Sequence[str], directory: bool, done: Done) -> None:
        sync = _Sync([self._files.get(name) or self._file(name) for name in names], directory, done)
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
        files, self._files = self._files, {}
        for file in [self._directory, *files.values()]:
            self._cache.forget(file)
            file.descriptor = None
        lock, self._lock = self._lock, None
        if lock is not None:
            self._pool.on_disk_abandoned(self)
            lock.release()

    def _path(self, name: str) -> str:
        if self._lock is None:
            raise OSError(errno.EBADF, "the disk is closed")
        return self._directory.path + name

    def _list(self) -> list[str]:
        directory = os.open(self._path(""), self._directory.flags, dir_fd=self._cache.root)
        try:
            return os.listdir(directory)
        finally:
            os.close(directory)

    def _file(self, name: str) -> CachedFile:
        return self._files.setdefault(name, CachedFile(self._path(name)))

    def _write(self, name: str, offset: int, data: bytes) -> None:
        file = self._files.get(name) or self._file(name)
        descriptor = file.descriptor or self._cache.open(file, True)
        written = os.pwrite(descriptor.number, data, offset)
        while written < len(data):
            written += os.pwrite(descriptor.number, memoryview(data)[written:], offset + written)
        file.on_changed(descriptor)

    def _rename(self, old: str, new: str) -> None:
        path, root = self._path(new), self._cache.root
        with self._cache.lock:
            os.rename(self._path(old), path, src_dir_fd=root, dst_dir_fd=root)
            replaced, moved = self._files.pop(new, None), self._files.pop(old, None)
            if moved is not None:
                moved.path, self._files[new] = path, moved
            if replaced is not None:
                self._cache.forget(replaced)
        del replaced  # a file's last close frees its blocks, which is slow: not under the lock

    def _start(self, sync: _Sync) -> None:
        if sync.files:
            sync.remaining = len(sync.files)
            for file in sync.files:
                self._cache.sync(file, self._on_synced)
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
            self._cache.sync(self._directory, self._on_synced)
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
