"""Publishes rows to a stream so that each is stored once, whatever fails in between.

Each message has an id made of the write's id and the row's number. Messages go in *rounds*, and a
round is acknowledged whole before the next begins. So only one round is ever in doubt. While the
stream surely remembers its ids, it is sent again. After that, the stream is searched for them.

Where the stream allows it, a round is an atomic batch, and the order holds through any failure.
"""

import asyncio
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import aclosing

import pyarrow as pa

from jetray.data import limits
from jetray.data.atomic import as_batch, publish_batch
from jetray.data.columns import Column, compute, count_from, first_false, first_true, join, matching
from jetray.data.connection import TEMPORARY_ERRORS, Connection, retrying
from jetray.data.errors import Interrupted, StreamError
from jetray.data.outgoing import shown, to_messages
from jetray.data.publishing import Ack, publish
from jetray.data.ranges import StreamRange
from jetray.data.reader import read_messages
from jetray.data.stream_info import Config, StreamInfo, stream_info
from jetray.protocol.api import errors
from jetray.protocol.headers import VERSION
from jetray.protocol.publish_headers import MAX_HEADER_BYTES, MESSAGE_ID

_ID_IN_PROCESS = 10158  # nats-server's, while the message that has the id is not yet committed
_TRY_AGAIN = TEMPORARY_ERRORS | {
    _ID_IN_PROCESS,
    errors.ATOMIC_INCOMPLETE.err_code,
    errors.ATOMIC_TOO_MANY.err_code,
}
_WENT_BACK = "has been deleted and created again, or has lost messages"


class Round:
    """Messages that are sent together, and what is known of each one's fate."""

    def __init__(self, first_row: int, messages: pa.RecordBatch, after_sequence: int) -> None:
        self.first_row, self.messages = first_row, messages
        self.after_sequence = after_sequence  # each that is stored has a higher sequence
        self.sequences = [0] * len(messages)  # 0 until the message is known to be stored
        # By `time.monotonic`, the first and the last sending of those whose fate is unknown.
        self.sent_s: tuple[float, float] | None = None

    @property
    def unstored(self) -> list[int]:
        return [offset for offset, sequence in enumerate(self.sequences) if not sequence]

    def note_sending(self, now_s: float) -> None:
        self.sent_s = self.sent_s[0] if self.sent_s else now_s, now_s

    def note_batch(self, first_sequence: int) -> None:
        self.sequences = [*range(first_sequence, first_sequence + len(self.messages))]


class StreamWriter:
    """Writes rows to one stream, in order. `open` makes one."""

    def __init__(self, connection: Connection, info: StreamInfo, write_id: str) -> None:
        self._connection, self._info, self._stream = connection, info, info.config.name
        self._id_prefix = b"%b\r\n%b: %b." % (VERSION, MESSAGE_ID, write_id.encode())
        self.created = info.created
        self.is_atomic = info.config.allow_atomic  # a retry must send as the first attempt did
        self.next_row = 0  # all before it are stored
        self.last_sequence = info.state.last_seq
        self.overtaken = 0  # rows that were stored after a later row, when a leader was lost

    @classmethod
    async def open(
        cls, connection: Connection, stream: str, write_id: str = "", created: str = ""
    ) -> "StreamWriter":
        """Check that a stream can be written safely. Without `write_id`, the write is a new one."""
        info = await writable_info(connection, stream, created)
        return cls(connection, info, write_id or new_write_id())

    async def write(self, rows: pa.RecordBatch, subject: str | None = None) -> None:
        """Store the rows, as `to_messages` encodes them. If one is bad, none of them is sent."""
        for each in self.rounds(to_messages(rows, subject)):
            await self.store(each)

    def rounds(self, messages: pa.RecordBatch) -> Iterator[Round]:
        """Check the next messages, and cut them into rounds. Each must be stored in its turn."""
        messages = self._prepare(messages)
        ends = compute.cumulative_sum(_sizes(messages))
        start, most = 0, limits.BATCH_MESSAGES if self.is_atomic else limits.ROUND_MESSAGES
        while start < len(messages):
            room_bytes = limits.ROUND_BYTES + (ends[start - 1].as_py() if start else 0)
            fits = compute.less_equal(ends[start : start + most], room_bytes)
            count = max(fits.true_count, 1)
            yield Round(self.next_row, messages.slice(start, count), self.last_sequence)
            start += count

    def _prepare(self, messages: pa.RecordBatch) -> pa.RecordBatch:
        """Give the next messages their ids, and raise `StreamError` unless the stream takes all."""
        own = compute.binary_replace_slice(messages["header"], 0, len(VERSION), "")
        rest = compute.if_else(compute.equal(own, b""), pa.scalar(b"\r\n\r\n", own.type), own)
        header = join(self._id_prefix, count_from(self.next_row, len(messages)), rest)
        messages = pa.record_batch(
            {"subject": messages["subject"], "header": header, "data": messages["data"]}
        )
        check_messages(self._info.config, self._connection.client.max_payload, messages)
        return messages

    async def store(self, round_: Round) -> None:
        """Return once every message of the round is stored. Raises `StreamError`."""
        await retrying(self._stream, lambda: self._try_to_store(round_))
        if round_.sequences != sorted(round_.sequences):
            lowest_later = compute.cumulative_min(round_.sequences[::-1])
            self.overtaken += compute.greater(round_.sequences[::-1], lowest_later).true_count
        self.next_row = round_.first_row + len(round_.sequences)
        self.last_sequence = max(self.last_sequence, max(round_.sequences))

    async def _try_to_store(self, round_: Round) -> None:
        if round_.sent_s is not None:
            await self._make_resending_safe(round_)
        if not all(round_.sequences):
            await (self._send_batch if self.is_atomic else self._send_each)(round_)
        if not all(round_.sequences):
            raise Interrupted("a publish was not acknowledged")

    async def _send_each(self, round_: Round) -> None:
        messages, sequences, sent_s = round_.messages, round_.sequences, time.monotonic()
        offsets: Sequence[int] = range(len(messages))
        if any(sequences):
            offsets = round_.unstored
            messages = messages.take(pa.array(offsets, pa.int64()))
        acks = await publish(self._connection, self._stream, messages)
        round_.note_sending(sent_s)
        places, stored_at = acks.plain()
        if stored_at and min(stored_at) <= round_.after_sequence:
            raise StreamError(f"stream {self._stream} {_WENT_BACK}")
        for place, sequence in zip(places, stored_at, strict=True):
            sequences[offsets[place]] = sequence
        for place, ack in acks.others.items():
            sequences[offsets[place]] = self._sequence_in(ack, round_, offsets[place])

    async def _send_batch(self, round_: Round) -> None:
        batch, sent_s = as_batch(round_.messages), time.monotonic()
        check_messages(self._info.config, self._connection.client.max_payload, batch)
        ack = await publish_batch(self._connection, batch)
        round_.note_sending(sent_s)
        if ack and ack.error and ack.error.err_code == errors.ATOMIC_DUPLICATE.err_code:
            round_.note_batch(round_.after_sequence + 1)  # nats-server does not say where it is
        elif ack and (last := self._sequence_in(ack, round_, len(batch) - 1)):
            round_.note_batch(last + 1 - len(batch))

    def _sequence_in(self, ack: Ack, round_: Round, offset: int) -> int:
        """Return the ack's sequence, or 0 if it is worth trying again. Raises `StreamError`."""
        if ack.error is None and ack.stream == self._stream and ack.seq > round_.after_sequence:
            return ack.seq
        if ack.error is not None and ack.error.err_code in _TRY_AGAIN:
            return 0
        subject = shown(round_.messages["subject"][offset])
        if ack.error is not None:
            refusal = f"refused a message on {subject}: {ack.error.description}"
        elif ack.stream != self._stream:
            refusal = f"did not get a message on {subject}: stream {ack.stream} stored it"
        else:
            refusal = _WENT_BACK
        raise StreamError(f"stream {self._stream} {refusal}")

    async def _make_resending_safe(self, round_: Round) -> None:
        """Find out which messages are stored, unless the stream would know them for duplicates."""
        assert round_.sent_s is not None
        first_sent_s, last_sent_s = round_.sent_s
        info = await writable_info(self._connection, self._stream, self.created)
        window_s = info.config.duplicate_window / 1e9
        if time.monotonic() - first_sent_s + limits.TRANSIT_S < window_s / 2:
            return
        await asyncio.sleep(last_sent_s + limits.TRANSIT_S - time.monotonic())
        await self._search(round_)
        round_.sent_s = None

    async def _search(self, round_: Round) -> None:
        """Record the sequences of the round's messages that are in the stream."""
        info = await stream_info(self._connection, self._stream, self.created)
        first, last = round_.after_sequence + 1, info.state.last_seq
        since = StreamRange(self._stream, info.created, first, last, (), 0, 0)
        acked = set(round_.sequences) - {0}
        removed = last + 1 - first - len(acked)  # and not known to be one of the round's
        async with aclosing(read_messages(self._connection, since)) as pages:
            async for page in pages:
                is_acked = compute.is_in(page["sequence"], pa.array(acked, pa.int64()))
                removed -= is_acked.false_count
                ours: Column = page.filter(compute.starts_with(page["header"], self._id_prefix))
                for sequence, header in zip(ours["sequence"], ours["header"], strict=True):
                    row = int(header.as_py()[len(self._id_prefix) :].partition(b"\r")[0])
                    if 0 <= row - round_.first_row < len(round_.sequences):
                        round_.sequences[row - round_.first_row] = sequence.as_py()
        if self.is_atomic and round_.sequences[0]:
            round_.note_batch(round_.sequences[0])
        if removed and round_.unstored:
            raise StreamError(
                f"cannot tell whether {len(round_.unstored)} rows were stored before a failure:"
                f" stream {self._stream} has removed messages since then, and its duplicate_window"
                f" of {info.config.duplicate_window / 1e9:g} s is too short to send them again"
            )


def check_messages(config: Config, max_payload: int, messages: pa.RecordBatch) -> None:
    """Raise `StreamError` if a message is too large, or its subject is not the stream's."""
    subjects = messages["subject"].unique()
    if (at := first_false(matching(subjects, config.subjects))) is not None:
        raise StreamError(
            f"stream {config.name} does not take the subject {shown(subjects[at])}:"
            f" its subjects are {', '.join(config.subjects)}"
        )
    sizes = _sizes(messages)
    for measured, what, name, most_bytes in (
        (sizes, "with its headers", "server's max_payload", max_payload),
        (sizes, "with its headers", "stream's max_msg_size", config.max_msg_size),
        (compute.binary_length(messages["header"]), "of headers", "limit", MAX_HEADER_BYTES),
    ):
        at = first_true(compute.greater(measured, most_bytes))
        if at is not None and most_bytes > 0:
            raise StreamError(
                f"a message on {shown(messages['subject'][at])} has {measured[at]} bytes {what},"
                f" and the {name} is {most_bytes}"
            )


def new_write_id() -> str:
    return secrets.token_urlsafe(12)


async def writable_info(connection: Connection, stream: str, created: str = "") -> StreamInfo:
    """Return a stream's info. Raises `StreamError` if its config allows no safe write."""
    info = await retrying(stream, lambda: stream_info(connection, stream, created))
    if not info.config.subjects:
        raise StreamError(f"stream {stream} has no subjects, so nothing can be published to it")
    if info.config.no_ack:
        raise StreamError(f"stream {stream} has no_ack, so it would not say what it has stored")
    if not info.config.duplicate_window:
        raise StreamError(
            f"stream {stream} has a duplicate_window of 0, so a retry could store a row twice:"
            " give it one, such as 2 minutes"
        )
    return info


def _sizes(messages: pa.RecordBatch) -> Column:
    header_bytes, data_bytes = (
        compute.binary_length(messages[name]) for name in ("header", "data")
    )
    return compute.add(header_bytes, data_bytes)
