"""Syncs files to disk without holding up anything else on the event loop.

A sync's callback always runs later, and on the loop. On Linux the kernel does the waiting: a thread
would need the interpreter lock once to start and once to report, and a busy loop gives that up only
every few milliseconds.
"""

import asyncio
import logging
import os
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from time import monotonic
from typing import Any, Final, Protocol

from jetray.actors.limits import BLOCKING_SYNC_PAUSE, BLOCKING_SYNC_S, MAX_CONCURRENT_SYNCS
from jetray.files import sync_now
from jetray.replica.host import ReplicaHost

_log: Final = logging.getLogger(__name__)
_ERRNO_MASK: Final = 0xFFF

Done = Callable[[OSError | None], None]


class Syncer(Protocol):
    """Runs `fdatasync` in the background."""

    def sync(self, descriptor: int, done: Done) -> None:
        """Make a file's bytes, or a directory's names, durable. `done` runs later, on the loop."""

    def close(self) -> None: ...


def best_syncer() -> Syncer:
    """Return a `KernelSyncer` where the system allows one, and otherwise a `ThreadSyncer`."""
    if sys.platform == "linux":
        try:
            return KernelSyncer()
        except (ImportError, OSError, SystemError) as error:  # a sandbox, or `fs.aio-max-nr`
            _log.info("syncing in threads, as Linux's asynchronous I/O is unavailable: %s", error)
    return ThreadSyncer()


class FollowerSyncer(Syncer):
    """Syncs on the loop itself while the actor has nothing else to do, and the disk is quick.

    That spares a follower a second wake, and the kernel a worker's. Any other sync goes to
    `background`.
    """

    def __init__(self, background: Syncer, host: ReplicaHost) -> None:
        self._background, self._host = background, host
        self._loop = asyncio.get_running_loop()
        self._slow_until_s = 0.0

    def sync(self, descriptor: int, done: Done) -> None:
        if self._host.only_follows and monotonic() >= self._slow_until_s:
            self._loop.call_soon(self._sync_now, descriptor, done)
        else:
            self._background.sync(descriptor, done)

    def close(self) -> None:
        self._background.close()

    def _sync_now(self, descriptor: int, done: Done) -> None:
        began_s, failure = monotonic(), None
        try:
            sync_now(descriptor)
        except OSError as error:
            failure = error
        taken_s = monotonic() - began_s
        if taken_s > BLOCKING_SYNC_S:
            self._slow_until_s = began_s + BLOCKING_SYNC_PAUSE * taken_s
        done(failure)


class KernelSyncer(Syncer):
    """A `Syncer` that uses Linux's asynchronous I/O, and a thread for any sync that it refuses."""

    def __init__(self) -> None:
        # `from caio import linux_aio` would give None where `io_setup` fails, and hide the cause.
        linux_aio = import_module("caio.linux_aio")
        self._fdsync: Any = linux_aio.Operation.fdsync
        self._context: Any = linux_aio.Context(MAX_CONCURRENT_SYNCS)
        self._loop = asyncio.get_running_loop()
        self._fallback = ThreadSyncer()  # which starts no thread until it is used
        self._running = 0
        self._waiting: deque[tuple[int, Done]] = deque()
        self._finished: list[tuple[Done, int]] = []
        self._loop.add_reader(self._context.fileno, self._collect)

    def sync(self, descriptor: int, done: Done) -> None:
        if self._running >= MAX_CONCURRENT_SYNCS:
            self._waiting.append((descriptor, done))
            return
        operation = self._fdsync(descriptor)
        operation.set_callback(lambda result: self._finished.append((done, result)))
        try:
            self._context.submit(operation)
        except (OSError, SystemError, ValueError, OverflowError):  # says nothing about the disk
            self._fallback.sync(descriptor, done)
        else:
            self._running += 1

    def close(self) -> None:
        self._loop.remove_reader(self._context.fileno)
        self._fallback.close()

    def _collect(self) -> None:
        try:
            os.eventfd_read(self._context.fileno)
        except BlockingIOError:
            return
        self._context.process_events(MAX_CONCURRENT_SYNCS)
        finished, self._finished = self._finished, []
        self._running -= len(finished)
        while self._waiting and self._running < MAX_CONCURRENT_SYNCS:
            self.sync(*self._waiting.popleft())
        for done, result in finished:
            code = -result & _ERRNO_MASK  # caio gives -errno as unsigned
            done(OSError(code, os.strerror(code)) if result else None)


class ThreadSyncer(Syncer):
    """A `Syncer` that blocks in a pool of threads."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(MAX_CONCURRENT_SYNCS // 4, "jetray-sync")

    def sync(self, descriptor: int, done: Done) -> None:
        self._threads.submit(self._sync, descriptor, done)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _sync(self, descriptor: int, done: Done) -> None:
        try:
            sync_now(descriptor)
        except OSError as error:
            self._loop.call_soon_threadsafe(done, error)
        else:
            self._loop.call_soon_threadsafe(done, None)
