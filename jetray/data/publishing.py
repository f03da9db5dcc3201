"""Publishes a batch of messages once, all at a time, and collects their acks."""

import pyarrow as pa
from msgspec import DecodeError, Struct, json

from jetray.data.columns import BINARY, compute, contents, count_from, join
from jetray.data.connection import Connection
from jetray.protocol.api.errors import ErrorBody
from jetray.protocol.framing import MessageBatch

_NO_RESPONDERS = b"NATS/1.0 503"


class Ack(Struct, frozen=True, gc=False):
    """A stream's answer to one publish."""

    stream: str = ""
    seq: int = 0
    duplicate: bool = False
    error: ErrorBody | None = None


_decode_ack = json.Decoder(Ack).decode


async def publish_once(connection: Connection, messages: pa.RecordBatch) -> list[Ack | None]:
    """Send the checked `subject`, `header` and `data` columns, and return each message's ack.

    A message whose ack is None may have been stored, or may yet be. The caller bounds the batch.
    Raises `Interrupted` only if nothing was sent.
    """
    acks: list[Ack | None] = [None] * len(messages)
    unanswered, seen = len(messages), 0

    def is_complete(received: MessageBatch) -> bool:
        nonlocal unanswered, seen
        for at in range(seen, len(received.payloads)):
            if received.headers[at].startswith(_NO_RESPONDERS):
                unanswered -= 1
                continue
            try:
                ack = _decode_ack(received.payloads[at])
            except DecodeError:
                continue  # a subscriber to the subject has answered too
            offset = int(received.subjects[at].rpartition(b".")[2])
            if (ack.seq or ack.error) and acks[offset] is None:
                acks[offset] = ack
                unanswered -= 1
        seen = len(received.payloads)
        return unanswered <= 0

    if acks:
        await connection.exchange(lambda inbox: _frames(messages, inbox), is_complete)
    return acks


def _frames(messages: pa.RecordBatch, inbox: bytes) -> bytes:
    header, data = messages["header"], messages["data"]
    header_bytes = compute.binary_length(header)
    has_header = compute.greater(header_bytes, 0)
    nothing = pa.scalar(b"", BINARY)
    return contents(
        join(
            compute.if_else(has_header, pa.scalar(b"HPUB ", BINARY), pa.scalar(b"PUB ", BINARY)),
            messages["subject"],
            b" " + inbox,
            count_from(0, len(messages)),
            b" ",
            compute.if_else(has_header, join(header_bytes, b" "), nothing),
            compute.add(header_bytes, compute.binary_length(data)),
            b"\r\n",
            header,
            data,
            b"\r\n",
        )
    )
