"""Uploads an object as it is written, with a bounded buffer. It appears whole, or not at all."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import google_crc32c

from jetray.backup.format.limits import CLEANUP_TIMEOUT_S
from jetray.backup.storage.location import NewFile, StoreFailed
from jetray.backup.storage.object_store import limits
from jetray.backup.storage.object_store.bucket import Bucket


@asynccontextmanager
async def uploading(bucket: Bucket, key: str) -> AsyncIterator[NewFile]:
    """Yield a file, which becomes the object if the block ends without an error."""
    upload = _Upload(bucket, key)
    try:
        yield upload
        await bucket.while_locked(upload.complete)
    except BaseException:
        await upload.abort()
        raise


def part_bytes_for(expected_bytes: int) -> int:
    """The size of parts that leaves room for twice the expected size."""
    needed_bytes = -(-2 * expected_bytes // limits.MAX_PARTS)
    return min(max(needed_bytes, limits.PART_BYTES), limits.LARGEST_PART_BYTES)


class _Upload(NewFile):
    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket, self._key = bucket, key
        self._part_bytes = limits.PART_BYTES
        self._buffer: list[bytes] = []
        self._buffered_bytes = self._size_bytes = 0
        self._task: asyncio.Task[None] | None = None  # the multipart upload, once it has begun
        self._is_complete = self._is_aborted = self._has_warned = False
        self._filled, self._emptied = asyncio.Event(), asyncio.Event()

    def expect(self, size_bytes: int) -> None:
        assert self._task is None
        self._part_bytes = part_bytes_for(size_bytes)

    async def write(self, data: bytes) -> None:
        await self._wait_for_less_than(limits.BUFFER_BYTES)
        self._size_bytes += len(data)
        if self._size_bytes > (most_bytes := limits.MAX_PARTS * self._part_bytes):
            raise StoreFailed(
                f"{self._bucket.url(self._key)} would have over {most_bytes:,} bytes, the most that"
                f" fits in {limits.MAX_PARTS:,} parts: write the backup to a local directory"
            )
        self.checksum = google_crc32c.extend(self.checksum or 0, data)
        self._buffer.append(data)
        self._buffered_bytes += len(data)
        if self._buffered_bytes >= limits.BATCH_BYTES:
            self._filled.set()
            if self._task is None:
                upload = self._bucket.upload(self._key, self._batches(), self._part_bytes)
                self._task = asyncio.create_task(upload)
                self._task.add_done_callback(lambda task: self._emptied.set())
            await asyncio.sleep(0)  # a writer that never waits would keep the batch from leaving

    async def drain(self, timeout_s: float) -> None:
        if self._buffered_bytes >= 2 * limits.BATCH_BYTES:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await self._wait_for_less_than(2 * limits.BATCH_BYTES)
        if self._buffered_bytes > limits.BUFFER_BYTES // 2 and not self._has_warned:
            self._has_warned = True
            self._bucket.warn(
                f"the upload of {self._bucket.url(self._key)} has stalled: if that lasts, the"
                " server will end the backup"
            )

    async def complete(self) -> None:
        """Send the rest, and make the object appear."""
        if self._task is None:
            return await self._bucket.put(self._key, b"".join(self._buffer))
        self._is_complete = True
        self._filled.set()
        await asyncio.shield(self._task)

    async def abort(self) -> None:
        """Have obstore abort the multipart upload, which it would not do if it were cancelled."""
        if self._task is None:
            return
        self._is_aborted = True
        self._filled.set()
        await asyncio.wait([self._task], timeout=CLEANUP_TIMEOUT_S)
        if self._task.cancel():
            self._bucket.warn(
                f"could not abort the upload of {self._bucket.url(self._key)}: its parts may stay"
                " in the bucket"
            )
        elif not self._task.cancelled():
            self._task.exception()  # or it would be logged

    async def _wait_for_less_than(self, size_bytes: int) -> None:
        """Wait for the buffer to shrink. Raises the upload's error, if it has failed."""
        while True:
            if self._task is not None and self._task.done():
                self._task.result()
            if self._buffered_bytes < size_bytes:
                return
            self._emptied.clear()
            await self._emptied.wait()

    async def _batches(self) -> AsyncIterator[bytes]:
        while self._buffer or not self._is_complete:
            if not self._is_complete:
                await self._filled.wait()
                self._filled.clear()
            self._raise_if_aborted()
            batch, self._buffer, self._buffered_bytes = b"".join(self._buffer), [], 0
            self._emptied.set()
            yield batch
        self._raise_if_aborted()

    def _raise_if_aborted(self) -> None:
        if self._is_aborted:
            raise StoreFailed(f"the upload of {self._bucket.url(self._key)} was aborted")
