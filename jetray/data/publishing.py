"""Publishes a batch of messages once, all at a time, and collects their acks."""

import re
from collections.abc import Iterator
from functools import partial

import pyarrow as pa
from msgspec import DecodeError, Struct, json

from jetray.data import limits
from jetray.data.columns import BINARY, Column, compute, contents, count_from, join
from jetray.data.connection import Connection
from jetray.protocol.api.errors import ErrorBody
from jetray.protocol.framing import MessageBatch


class Ack(Struct, frozen=True, gc=False):
    """A stream's answer to one publish."""

    stream: str = ""
    seq: int = 0
    duplicate: bool = False
    error: ErrorBody | None = None


_decode_ack = json.Decoder(Ack).decode


def parse_ack(payload: bytes) -> Ack | None:
    """Return None for any other reply, which a subscriber to the subject may send."""
    try:
        ack = _decode_ack(payload)
    except DecodeError:
        return None
    return ack if ack.seq or ack.error else None


def is_unanswered(header: bytes) -> bool:
    """Whether a reply says that no stream listens."""
    return header.startswith(b"NATS/1.0 503")


class Acks:
    """The acks of one batch of messages, by each message's offset in it.

    A message that has none may have been stored, or may yet be.
    """

    def __init__(self, stream: str, count: int) -> None:
        self.others: dict[int, Ack] = {}  # all that are not `plain`
        self._stream = stream
        self._unanswered = count
        self._seen = 0
        self._runs: list[bytes] = []
        self._unparsed = 0  # acks in `_runs`
        self._offsets: list[int] = []
        self._sequences: list[int] = []
        self._frame_start = b""
        self._match_run = re.compile(
            rb'(?:MSG [^ ]++ \d++ ++\d++\r\n\{"stream":%b,"seq":\d++\}\r\n)*+'
            % re.escape(json.encode(stream))
        ).match

    def plain(self) -> tuple[list[int], list[int]]:
        """Return the offsets and the sequences of the acks that only say "stored in the stream"."""
        self._parse_runs()
        return self._offsets, self._sequences

    def _parse_runs(self) -> None:
        lines = compute.split_pattern(pa.scalar(b"".join(self._runs), BINARY), "\r\n").values
        self._runs, self._unparsed = [], 0
        starts = compute.multiply(count_from(0, len(lines) // 2), 2)
        tails = compute.binary_replace_slice(lines.take(starts), 0, len(self._frame_start), "")
        offsets = compute.list_element(compute.split_pattern(tails, " ", max_splits=1), 0)
        prefix = b'{"stream":%b,"seq":' % json.encode(self._stream)
        sequences = compute.binary_slice(lines.take(compute.add(starts, 1)), len(prefix), -1)
        self._offsets += offsets.cast(pa.int64()).to_pylist()
        self._sequences += sequences.cast(pa.int64()).to_pylist()

    def frames_for(self, messages: pa.RecordBatch, inbox: bytes) -> Iterator[bytes]:
        self._frame_start = b"MSG " + inbox
        for start in range(0, len(messages), limits.PART_MESSAGES):
            part = messages.slice(start, limits.PART_MESSAGES)
            yield frames(part, join(inbox, count_from(start, len(part)), b" "))

    def take_run(self, data: bytes, at: int) -> int:
        """Set a run of plain acks aside. This avoids parsing each one in Python."""
        found = self._match_run(data, at)
        run = found[0] if found else b""
        count = run.count(b"\n") // 2
        if not run or run.count(self._frame_start) != count:  # some are of an earlier exchange
            return at
        self._runs.append(run)
        self._unanswered -= count
        self._unparsed += count
        if self._unparsed >= limits.PART_MESSAGES:  # while the server is busy with the rest
            self._parse_runs()
        return at + len(run)

    def is_complete(self, received: MessageBatch) -> bool:
        for at in range(self._seen, len(received.payloads)):
            if is_unanswered(received.headers[at]):
                self._unanswered -= 1
            elif ack := parse_ack(received.payloads[at]):
                self.others[int(received.subjects[at].rpartition(b".")[2])] = ack
                self._unanswered -= 1
        self._seen = len(received.payloads)
        return self._unanswered <= 0


async def publish(connection: Connection, stream: str, messages: pa.RecordBatch) -> Acks:
    """Send the checked `subject`, `header` and `data` columns, and wait for their acks.

    The caller bounds the batch. Raises `Interrupted` only if nothing was sent.
    """
    acks = Acks(stream, len(messages))
    if len(messages):
        await connection.exchange(
            partial(acks.frames_for, messages), acks.is_complete, acks.take_run
        )
    return acks


async def publish_once(
    connection: Connection, messages: pa.RecordBatch, stream: str = ""
) -> list[Ack | None]:
    """Like `publish`, with one item for each message. Naming the stream makes it faster."""
    acks = await publish(connection, stream, messages)
    found: list[Ack | None] = list(map(acks.others.get, range(len(messages))))
    for offset, sequence in zip(*acks.plain(), strict=True):
        found[offset] = Ack(stream, sequence)
    return found


def frames(messages: pa.RecordBatch, replies: Column) -> bytes:
    """Return the frames that publish messages. A reply subject is empty, or ends in a space."""
    header, data = messages["header"], messages["data"]
    header_bytes = compute.binary_length(header)
    has_header = compute.greater(header_bytes, 0)
    nothing = pa.scalar(b"", BINARY)
    return contents(
        join(
            compute.if_else(has_header, pa.scalar(b"HPUB ", BINARY), pa.scalar(b"PUB ", BINARY)),
            messages["subject"],
            b" ",
            replies,
            compute.if_else(has_header, join(header_bytes, b" "), nothing),
            compute.add(header_bytes, compute.binary_length(data)),
            b"\r\n",
            header,
            data,
            b"\r\n",
        )
    )
