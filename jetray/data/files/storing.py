"""Stores a file's batches in a stream, each row once, and keeps the import's record true.

One batch is in flight at a time. A row whose ack was lost is sent again only after a search of the
stream has shown that it is not there.
"""

import asyncio
import time
from collections import Counter
from contextlib import aclosing
from datetime import UTC, datetime, timedelta

import pyarrow as pa
from xxhash import xxh3_128

from jetray.data import limits
from jetray.data.connection import TEMPORARY_ERRORS, Connection, retrying
from jetray.data.errors import StreamError
from jetray.data.files.file_rows import BadFile
from jetray.data.files.input_file import Batch
from jetray.data.files.journal import CONTENT_BYTES, Journal, Record, row_hashes
from jetray.data.publishing import Ack, publish_once
from jetray.data.ranges import resolve_range
from jetray.data.reader import read_messages
from jetray.data.stream_info import StreamInfo, stream_info

SENDS = 5  # of one batch, after which an import stops
# A search covers what was stored this long after the sending. It allows for clocks that differ.
_SEARCHED_TIME = timedelta(hours=1)


class Storer:
    """Stores the rows that a record does not show as stored."""

    def __init__(
        self, connection: Connection, info: StreamInfo, journal: Journal, record: Record
    ) -> None:
        self._connection, self._info, self._stream = connection, info, info.config.name
        self._journal, self._record = journal, record
        self._digest = xxh3_128()
        self._last_sequence = info.state.last_seq
        self.duplicates = 0  # rows whose `Nats-Msg-Id` a message of the stream had already
        self.overtaken = 0  # rows that were first sent in vain, while a later row was stored

    async def store(self, batch: Batch) -> None:
        """Return once each row is stored. Raises `BadFile` for a refused row, or `StreamError`."""
        record, overtaken = self._record, set[int]()
        self._digest.update(b"".join(batch.hashes[: record.done - batch.start]))
        try:
            for _ in range(SENDS):
                if not (unstored := self._advance(batch)):
                    return
                if record.stored:
                    later = {*range(unstored[0], len(batch.hashes))} - {*unstored}
                    last = max(later, default=0)
                    overtaken.update(at for at in unstored if at < last)
                await self._send(batch, unstored)
                if record.unconfirmed:
                    self._journal.save(record)
                    await settle(self._connection, self._info, record)
                    if record.unconfirmed:
                        raise StreamError(f"stream {self._stream} did not confirm every row")
        finally:
            unstored = self._advance(batch)
            self.overtaken += len(overtaken)
        if unstored:
            raise StreamError(f"stream {self._stream} keeps losing the rows that it is sent")

    def finish(self) -> None:
        """Save the record, however the import has ended."""
        record = self._record
        if not record.unconfirmed:
            record.after_sequence = max([record.after_sequence, *record.sequences])
            record.sequences = []
        self._journal.save(record)

    def _advance(self, batch: Batch) -> list[int]:
        """Move `done` past the stored rows that follow it. Return the offsets of the unstored."""
        record, hashes = self._record, batch.hashes
        start = record.done - batch.start
        offsets = range(start, len(hashes))
        if not (offsets and record.stored):
            return list(offsets)
        unstored = []
        if record.stored != hashes[start:]:
            unmatched = Counter(record.stored)
            for at in offsets:
                unmatched[hashes[at]] -= 1
                if unmatched[hashes[at]] < 0:
                    unstored.append(at)
        passed = hashes[start : unstored[0] if unstored else None]
        is_all = passed == record.stored
        record.stored = [] if is_all else [*(Counter(record.stored) - Counter(passed)).elements()]
        self._digest.update(b"".join(passed))
        record.done, record.digest = record.done + len(passed), self._digest.hexdigest()
        return unstored

    async def _send(self, batch: Batch, offsets: list[int]) -> None:
        """Publish some rows once, and record each as stored, unconfirmed or neither."""
        record, messages = self._record, batch.messages
        if len(offsets) < len(messages):
            messages = messages.take(pa.array(offsets, pa.int64()))
        hashes = [batch.hashes[at] for at in offsets]

        async def publish() -> list[Ack | None]:
            record.time_ns = time.time_ns()
            self._journal.save(record)
            return await publish_once(self._connection, messages, self._stream)

        record.unconfirmed, record.sent = hashes, max(record.sent, batch.start + offsets[-1] + 1)
        record.after_sequence = self._last_sequence = max(self._last_sequence, *record.sequences, 0)
        record.sequences = []
        acks = await retrying(self._stream, publish)
        record.unconfirmed = []
        refusal = None
        for at, row_hash, ack in zip(offsets, hashes, acks, strict=True):
            if ack is None or (ack.error and ack.error.err_code in TEMPORARY_ERRORS):
                record.unconfirmed.append(row_hash)
            elif ack.stream == self._stream and not (ack.error or ack.duplicate):
                record.stored.append(row_hash)
                record.sequences.append(ack.seq)
            elif cause := self._cause_of_refusal(ack):
                refusal = refusal or BadFile(batch.places[at], cause)
            else:
                record.stored.append(row_hash)
                self.duplicates += 1
        if refusal:
            raise refusal

    def _cause_of_refusal(self, ack: Ack) -> str:
        """Say why a row is not in the stream. Return "" if a message with its id is there."""
        if ack.error:
            return f"stream {self._stream} refused it: {ack.error.description}"
        if ack.stream != self._stream:
            return f"stream {ack.stream} stored it, and not {self._stream}"
        if ack.seq < self._info.state.first_seq:
            return (
                f"stream {self._stream} dropped it, since it remembers the Nats-Msg-Id from a"
                " message that it has removed. Wait until its duplicate window of"
                f" {self._info.config.duplicate_window / 1e9:g} s has passed, or add --rename-ids"
            )
        return ""


async def settle(connection: Connection, info: StreamInfo, record: Record) -> None:
    """Search the stream for a record's unconfirmed rows, and record which are stored.

    Rows stay unconfirmed only if the stream cannot tell: it has removed messages that may have been
    theirs, or has such messages under other subjects.
    """
    stream = info.config.name
    await retrying(stream, lambda: stream_info(connection, stream, info.created))
    is_sure = await _search(connection, stream, record)
    if record.unconfirmed:
        await asyncio.sleep(limits.TRANSIT_S)  # they may still be on their way
        is_sure = await _search(connection, stream, record)
    if is_sure:
        record.unconfirmed = []


async def _search(connection: Connection, stream: str, record: Record) -> bool:
    """Record the unconfirmed rows that are found. Return whether the others are surely absent."""
    sent = datetime.fromtimestamp(record.time_ns / 1e9, UTC)
    since = await resolve_range(
        connection, stream, start_sequence=record.after_sequence + 1, end_time=sent + _SEARCHED_TIME
    )
    missing, known = Counter(record.unconfirmed), set(record.sequences)
    contents = {row_hash[:CONTENT_BYTES] for row_hash in missing}
    alike = set()
    unseen = since.last - record.after_sequence - sum(each <= since.last for each in known)
    async with aclosing(read_messages(connection, since)) as pages:
        async for page in pages:
            sequences: list[int] = page["sequence"].to_pylist()  # type: ignore[assignment]
            for sequence, row_hash in zip(sequences, row_hashes(page), strict=True):
                if sequence in known:
                    continue
                unseen -= 1
                if missing[row_hash]:
                    missing[row_hash] -= 1
                    record.stored.append(row_hash)
                    record.sequences.append(sequence)
                elif row_hash[:CONTENT_BYTES] in contents:
                    alike.add(row_hash[:CONTENT_BYTES])
            record.unconfirmed = [*missing.elements()]
            if not record.unconfirmed:
                break
    return unseen <= 0 and not any(each[:CONTENT_BYTES] in alike for each in record.unconfirmed)
