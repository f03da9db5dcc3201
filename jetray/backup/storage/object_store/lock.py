"""Locks a directory in a bucket, with an object that is written only by conditional requests.

The holder rewrites the object every few seconds. Another command takes the lock only after it has
itself seen no change for `LOCK_EXPIRY_S`, so no two clocks are compared. The holder writes only
while its last renewal is well within that time.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING

from jetray.backup.format.compression import BadBackup
from jetray.backup.format.limits import CLEANUP_TIMEOUT_S
from jetray.backup.storage.location import StoreFailed
from jetray.backup.storage.object_store import limits
from jetray.backup.storage.object_store.bucket import Bucket
from jetray.backup.storage.object_store.errors import Conflict

if TYPE_CHECKING:
    from obstore import PutMode, UpdateVersion

_MARK = b"jetray backup "
_ATTEMPTS = 4  # at a conditional write, which also fails when its retry meets its own first try


@asynccontextmanager
async def locked(bucket: Bucket, key: str) -> AsyncIterator[None]:
    """Hold the lock that is kept in the object `key`. Raises `BadBackup` if it is in use."""
    lock = _Lock(bucket, key)
    await lock.acquire()
    renewing = asyncio.create_task(lock.keep())
    bucket.locks.append(lock)
    try:
        yield
    finally:
        bucket.locks.remove(lock)
        renewing.cancel()
        await asyncio.wait([renewing])
        await lock.release()


class _Lock:
    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket, self._key = bucket, key
        self._directory = bucket.url(key).rpartition("/")[0]
        self._owner = _MARK + secrets.token_hex(16).encode()
        self._writes = 0  # in the content, so that each write changes the ETag
        self._renewed_s = 0.0  # by the wall clock, which goes on while the machine sleeps
        self._renewing = asyncio.Lock()
        self._is_lost = False

    async def acquire(self) -> None:
        """Take the lock. If it exists but is not being renewed, wait for it to expire."""
        await self._write(self._mode_to_acquire, first="create")

    async def keep(self) -> None:
        while not self._is_lost:
            await asyncio.sleep(limits.LOCK_RENEW_S)
            with suppress(StoreFailed, FileNotFoundError):  # the next write reports it, if it lasts
                await self._renew()

    async def refresh(self) -> None:
        if abs(time.time() - self._renewed_s) > limits.LOCK_FRESH_S:
            await self._renew()

    def check(self) -> None:
        if self._is_lost:
            raise self._lost()
        if abs(time.time() - self._renewed_s) > limits.LOCK_TRUSTED_S:
            raise StoreFailed(
                f"{self._directory}: the store has not renewed its lock for"
                f" {limits.LOCK_TRUSTED_S:g} s, so another command may take it"
            )

    async def release(self) -> None:
        try:
            async with asyncio.timeout(CLEANUP_TIMEOUT_S):
                await self.refresh()
                self.check()
                await self._bucket.delete(self._key)
        except (StoreFailed, FileNotFoundError, TimeoutError):
            if not self._is_lost:
                self._bucket.warn(
                    f"could not delete {self._bucket.url(self._key)}, so the next command that"
                    f" writes there will wait {limits.LOCK_EXPIRY_S:g} s"
                )

    async def _renew(self) -> None:
        async with self._renewing:
            await self._write(self._mode_to_renew)

    async def _write(
        self, find_mode: Callable[[], Awaitable["PutMode"]], first: "PutMode | None" = None
    ) -> None:
        """Write the lock, on a condition that `find_mode` gives anew for each attempt."""
        for attempt in range(1, _ATTEMPTS + 1):
            mode, first = first or await find_mode(), None
            self._writes += 1
            start_s = time.time()
            try:
                await self._bucket.put(self._key, b"%b %d\n" % (self._owner, self._writes), mode)
            except Conflict:
                if attempt == _ATTEMPTS:
                    raise
            else:
                self._renewed_s = start_s
                return

    async def _mode_to_acquire(self) -> "PutMode":
        seen, seen_s = None, 0.0
        while found := await self._read():
            content, version = found
            if content.startswith(self._owner):  # the answer to the write was lost
                return version
            if not content.startswith(_MARK):
                raise BadBackup(f"{self._bucket.url(self._key)} is not jetray's: write elsewhere")
            if seen is None:
                seen, seen_s = content, time.monotonic()
                self._bucket.warn(
                    f"{self._directory} is locked: waiting up to {limits.LOCK_EXPIRY_S:g} s to see"
                    " whether the command that locked it is still running"
                )
            elif content != seen:
                raise BadBackup(f"{self._directory} is in use by another jetray")
            elif time.monotonic() - seen_s >= limits.LOCK_EXPIRY_S:
                return version
            await asyncio.sleep(limits.LOCK_RENEW_S / 3)
        return "create"

    async def _mode_to_renew(self) -> "PutMode":
        found = await self._read()
        if found is None or not found[0].startswith(self._owner):
            self._is_lost = True
            raise self._lost()
        return found[1]

    async def _read(self) -> "tuple[bytes, UpdateVersion] | None":
        try:
            return await self._bucket.get(self._key)
        except FileNotFoundError:
            return None

    def _lost(self) -> StoreFailed:
        return StoreFailed(f"{self._directory}: another command has taken over its lock")
