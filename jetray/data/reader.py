"""Reads a fixed range of a stream, in order, through reconnections and changes of leader.

Only the stream's leader can say that the range has no more messages, since a replica may be behind.
A message that is removed before it is reached is left out.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing

import pyarrow as pa

from jetray.data import pages
from jetray.data.columns import compute, matching
from jetray.data.connection import Connection, retrying
from jetray.data.ranges import StreamRange
from jetray.data.rows import to_rows
from jetray.data.stream_info import Config, get_message, stream_info
from jetray.protocol.api.errors import ApiError


async def read_rows(connection: Connection, wanted: StreamRange) -> AsyncGenerator[pa.RecordBatch]:
    """Yield a range as batches of `rows.SCHEMA`. Close the generator, with `aclosing`."""
    async with aclosing(read_messages(connection, wanted)) as batches:
        async for messages in batches:
            yield to_rows(messages)


async def read_messages(
    connection: Connection, wanted: StreamRange
) -> AsyncGenerator[pa.RecordBatch]:
    """Yield a range as batches of `rows.MESSAGES`, each of at most about `PAGE_BYTES`."""
    reader = _Reader(connection, wanted)
    try:
        while reader.start <= wanted.last:
            page = await retrying(wanted.stream, reader.next_page)
            page = page.filter(compute.less_equal(page["sequence"], wanted.last))
            if wanted.filters:
                page = page.filter(matching(page["subject"], wanted.filters))
            if len(page):
                yield page
    finally:
        await reader.close()


class _Reader:
    def __init__(self, connection: Connection, wanted: StreamRange) -> None:
        self._connection, self._wanted = connection, wanted
        self._pages: pages.Pages | None = None
        self.start = wanted.first

    async def next_page(self) -> pa.RecordBatch:
        """Fetch the messages from `start` on, and move `start` past them."""
        connection, wanted = self._connection, self._wanted
        if self._pages is None:
            info = await stream_info(connection, wanted.stream, wanted.created)
            self._pages = _quickest(info.config)(connection, wanted)
        try:
            page = await self._pages.fetch(self.start)
        except ApiError:
            if not isinstance(self._pages, pages.ConsumerPages):
                raise
            # The stream's limits allow no such consumer.
            await self._pages.close()
            self._pages = pages.GetPages(connection, wanted)
            page = pages.EMPTY
        if not len(page):
            found = await get_message(
                connection, wanted.stream, seq=self.start, next_by_subj=wanted.common_filter
            )
            if found and found.seq <= wanted.last:
                page = await pages.page_of(connection, wanted.stream, [found])
        await stream_info(connection, wanted.stream, wanted.created)  # the page is of this stream
        self.start = (page["sequence"][-1].as_py() if len(page) else wanted.last) + 1
        return page

    async def close(self) -> None:
        if self._pages is not None:
            await self._pages.close()


def _quickest(config: Config) -> type[pages.Pages]:
    """Choose how to read. A consumer would remove messages of a WorkQueue or Interest stream."""
    if config.allow_direct:
        return pages.DirectGetPages
    return pages.ConsumerPages if config.retention == "limits" else pages.GetPages
