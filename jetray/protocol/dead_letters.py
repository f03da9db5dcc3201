"""The headers of a dead letter, and of one that is sent back to its stream."""

import re

from msgspec import DecodeError, Struct, json

from jetray.protocol import headers
from jetray.protocol.errors import ErrorBody

SUBJECT = b"Jetray-Subject"
REVIVE = "GROUP.REVIVE"
NO_ANSWER = "no stream has acknowledged it"
MOST_HOPS = 8  # times that a message is copied as a dead letter, with no replay between

_HOPS = b"Jetray-Hops"
_ID = b"Nats-Msg-Id"
_FIRST_ID = b"Jetray-Msg-Id"
# Orders to the stream that a message was published to, and an earlier death's marks.
_LEFT_OUT = re.compile(
    rb"Nats-(Expected-.*|Batch-.*|Msg-Id|Rollup|Stream-Source)"
    rb"|Jetray-(Stream|Consumer|Subject|Sequence|Time|Deliveries|Reason|Key|Hops)"
)
# Orders that another stream would refuse or obey. They are kept under other names.
_SET_ASIDE = re.compile(rb"(?<=\n)(?=Nats-(TTL|Incr|Schedule[^:\r\n]*):)")
_WAS = b"Jetray-Was-"
_REVIVED = b"again:"


class Revival(Struct, array_like=True):
    """The body of a `REVIVE` request, from a gateway to a consumer, in MessagePack."""

    subject: bytes
    headers: bytes
    payload: bytes


class _PublishAck(Struct):
    seq: int = 0
    error: ErrorBody | None = None


def dead(original: bytes, message_id: bytes, marks: list[headers.Field]) -> bytes:
    first_id = headers.lookup(original, _ID)
    ours = headers.lookup(original, SUBJECT) or (first_id or b"").startswith(_REVIVED)
    kept_id = [(_FIRST_ID, first_id)] if first_id and not ours else []
    block = _SET_ASIDE.sub(_WAS, _plain(original))
    count = (_HOPS, b"%d" % (hops(original) + 1))
    return headers.extend(block, [(_ID, message_id), *marks, count, *kept_id])


def hops(block: bytes) -> int:
    """How often the message has been copied as a dead letter. In a loop, it keeps rising."""
    count = headers.lookup(block, _HOPS) or b""
    return int(count) if len(count) == 1 and count.isdigit() else 0


def revived(block: bytes) -> bytes:
    """Its id follows from the dead letter's, so that sending it back twice stores it once."""
    message_id = headers.lookup(block, _ID)
    block = block.replace(b"\n%bNats-TTL:" % _WAS, b"\nNats-TTL:")
    return headers.extend(_plain(block), [(_ID, _REVIVED + message_id)] if message_id else [])


def is_from(block: bytes, stream: str, consumer: str, key: str) -> bool:
    """An empty `key` stands for any."""
    wanted = {b"Jetray-Stream": stream, b"Jetray-Consumer": consumer, b"Jetray-Key": key}
    return all(
        headers.lookup(block, name) == text.encode() for name, text in wanted.items() if text
    )


def refusal(answer: bytes) -> str:
    """Why the answer to a publish does not show it stored, or nothing if it does."""
    try:
        ack = json.decode(answer, type=_PublishAck)
    except (DecodeError, UnicodeError, RecursionError):
        return NO_ANSWER  # a 503, or some subscriber's own reply
    if ack.error is not None:
        return ack.error.description or NO_ANSWER
    return "" if ack.seq else NO_ANSWER


def _plain(block: bytes) -> bytes:
    return headers.without(block, lambda name: _LEFT_OUT.fullmatch(name) is not None)
