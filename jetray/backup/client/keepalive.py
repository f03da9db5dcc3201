"""Keeps a server from ending a restore while the backup's storage stalls.

A restore has no heartbeat, and an empty chunk ends it. But a chunk may be as small as one byte.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator

from jetray.backup.format import limits


async def without_pauses(chunks: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
    """Yield the same bytes. Hold a few back, and yield one for each `KEEPALIVE_S` of a pause."""
    held = b""
    while True:
        read = asyncio.ensure_future(anext(chunks, None))
        try:
            while held and not (await asyncio.wait([read], timeout=limits.KEEPALIVE_S))[0]:
                yield held[:1]
                held = held[1:]
            chunk = await read
        finally:
            if not read.cancel() and not read.cancelled():
                read.exception()  # or it would be logged
        if chunk is None:
            break
        held += chunk
        if ready := held[: -limits.KEEPALIVE_BYTES]:
            held = held[len(ready) :]
            yield ready
    yield held
