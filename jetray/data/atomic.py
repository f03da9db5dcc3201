"""Publishes a round as one atomic batch (ADR-50).

When a leader is lost, a plain round can keep its end and lose its middle. A batch cannot, so rows
that are sent again never land after later ones.
"""

import secrets

import pyarrow as pa

from jetray.data.columns import BINARY, Column, compute, count_from, join
from jetray.data.connection import Connection
from jetray.data.publishing import Ack, frames, is_unanswered, parse_ack
from jetray.protocol.framing import MessageBatch
from jetray.protocol.headers import VERSION
from jetray.protocol.publish_headers import BATCH_COMMIT, BATCH_ID, BATCH_SEQ


def as_batch(messages: pa.RecordBatch) -> pa.RecordBatch:
    """Add the headers of a new batch to messages whose first header is their id.

    Only the first message keeps its id, which stands for all.
    """
    count = len(messages)
    lines = compute.split_pattern(messages["header"], "\r\n", max_splits=2)
    header = join(
        VERSION + b"\r\n",
        _only_at(0, count, lines[0][1].as_py() + b"\r\n"),
        b"%b: %b\r\n%b: " % (BATCH_ID, secrets.token_urlsafe(12).encode(), BATCH_SEQ),
        count_from(1, count),
        b"\r\n",
        _only_at(count - 1, count, BATCH_COMMIT + b": 1\r\n"),
        compute.list_element(lines, 2),
    )
    return messages.set_column(1, "header", header)


async def publish_batch(connection: Connection, batch: pa.RecordBatch) -> Ack | None:
    """Send a batch, and return the ack of its commit. Without one, it may have been stored."""
    count, found = len(batch), None

    def is_complete(received: MessageBatch) -> bool:
        nonlocal found
        found = next(filter(None, map(parse_ack, received.payloads)), None)
        return found is not None or any(map(is_unanswered, received.headers))

    await connection.exchange(
        lambda inbox: frames(batch, _only_at(count - 1, count, inbox + b"0 ")), is_complete
    )
    return found


def _only_at(offset: int, count: int, value: bytes) -> Column:
    is_there = compute.equal(count_from(0, count), offset)
    return compute.if_else(is_there, pa.scalar(value, BINARY), pa.scalar(b"", BINARY))
