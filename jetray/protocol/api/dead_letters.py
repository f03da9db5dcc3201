"""The headers of a dead letter, and of one that is replayed or published anew.

A dead letter carries no header that the stream that stores it would obey in the original's place.
Anyone may publish to a dead-letter subject, so its headers are checked whenever they are read.
"""

import re
from urllib.parse import unquote_to_bytes

from msgspec import DecodeError, Struct, json

from jetray.protocol import headers
from jetray.protocol.api.api_json import parse_time
from jetray.protocol.api.errors import ApiError, ErrorBody
from jetray.protocol.subjects import is_valid_filter

SUBJECT = b"Jetray-Subject"
REPLAY = b"Jetray-Replay"
ERROR = b"Jetray-Error"
# Begins a dead letter's reply subject, and that of no other message to a stream.
REPLY_PREFIX = b"$JS.ACK."
NO_ANSWER = "no stream has acknowledged it"
MAX_HOPS = 8  # times that a message is copied as a dead letter, with no replay between

_HOPS = b"Jetray-Hops"
_ID = b"Nats-Msg-Id"
_FIRST_ID = b"Jetray-Msg-Id"
# Left out of a dead letter: instructions to the original's stream, and earlier dead-letter headers.
_LEFT_OUT = re.compile(
    rb"Nats-(Expected-.*|Batch-.*|Msg-Id|Rollup|Stream-Source)"
    rb"|Jetray-(Stream|Consumer|Subject|Sequence|Time|Deliveries|Reason|Error|Key|Hops|Replay)"
)
# Instructions that the dead-letter stream would refuse or obey. They get the prefix `Jetray-Was-`.
_SET_ASIDE = re.compile(rb"(?<=\n)(?=Nats-(TTL|Incr|Schedule[^:\r\n]*):)")
_WAS = b"Jetray-Was-"
_REPUBLISHED = b"again:"
_SEQUENCE = re.compile(rb"[1-9][0-9]{0,18}")
_DELIVERIES = re.compile(rb"[1-9][0-9]{0,8}")

DeadLetterRef = tuple[int, int]  # a dead letter's sequence and time in the stream that holds it


class OriginalMessage(Struct, frozen=True):
    """What a dead letter's headers say of the original message."""

    subject: bytes
    seq: int
    time_ns: int
    deliveries: int
    key: bytes


class _PublishAck(Struct):
    seq: int = 0
    error: ErrorBody | None = None


def dead_letter_headers(original: bytes, message_id: bytes, fields: list[headers.Field]) -> bytes:
    """Build a dead letter's headers from those of the original message."""
    first_id = headers.lookup(original, _ID)
    ours = headers.lookup(original, SUBJECT) or (first_id or b"").startswith(_REPUBLISHED)
    kept_id = [(_FIRST_ID, first_id)] if first_id and not ours else []
    block = _SET_ASIDE.sub(_WAS, _plain(original))
    count = (_HOPS, b"%d" % (hops(original) + 1))
    return headers.extend(block, [(_ID, message_id), *fields, count, *kept_id])


def hops(block: bytes) -> int:
    """How often the message has been copied as a dead letter. In a loop, it keeps rising."""
    count = headers.lookup(block, _HOPS) or b""
    return int(count) if len(count) == 1 and count.isdigit() else 0


def original_of(block: bytes) -> OriginalMessage | None:
    """Read the original's details from a dead letter's headers.

    Returns None unless they are well formed: anyone may publish to a dead-letter subject.
    """
    names = b"Subject", b"Sequence", b"Time", b"Deliveries", b"Key"
    subject, seq, time, deliveries, key = (
        headers.lookup(block, b"Jetray-" + name) or b"" for name in names
    )
    try:
        time_ns = parse_time(time.decode(errors="replace"))
    except ApiError:
        return None
    numbers = _SEQUENCE.fullmatch(seq) and _DELIVERIES.fullmatch(deliveries)
    if not (numbers and is_valid_filter(subject) and 0 <= time_ns < 2**63):
        return None
    return OriginalMessage(subject, int(seq), time_ns, int(deliveries), unquote_to_bytes(key))


def replay_headers(block: bytes) -> bytes:
    """Rebuild the headers that the original message had, and add `Jetray-Replay`."""
    block = _plain(block).replace(b"\n%bNats-" % _WAS, b"\nNats-")
    block = block.replace(b"\n%b:" % _FIRST_ID, b"\n%b:" % _ID)
    return headers.extend(block, [(REPLAY, b"true")])


def without_replay_header(blocks: list[bytes]) -> list[bytes]:
    """Remove any `Jetray-Replay` that a publisher has set or passed on."""
    if not any(blocks) or b"".join(blocks).find(REPLAY) < 0:  # quicker than `in`
        return blocks
    return [headers.without(each, REPLAY.__eq__) if REPLAY in each else each for each in blocks]


def republish_headers(block: bytes) -> bytes:
    """Build the headers for publishing a dead letter as a new message.

    The message id follows from the dead letter's, so that publishing it twice stores it once.
    """
    message_id = headers.lookup(block, _ID)
    block = block.replace(b"\n%bNats-TTL:" % _WAS, b"\nNats-TTL:")
    return headers.extend(_plain(block), [(_ID, _REPUBLISHED + message_id)] if message_id else [])


def is_from(block: bytes, stream: str, consumer: str, key: str) -> bool:
    """Whether a dead letter came from this stream, consumer and key. An empty `key` means any."""
    wanted = {b"Jetray-Stream": stream, b"Jetray-Consumer": consumer, b"Jetray-Key": key}
    return all(
        headers.lookup(block, name) == text.encode() for name, text in wanted.items() if text
    )


def publish_error(answer: bytes) -> str:
    """Return why a publish's reply does not show the message stored, or `""` if it does."""
    try:
        ack = json.decode(answer, type=_PublishAck)
    except (DecodeError, UnicodeError, RecursionError):
        return NO_ANSWER  # a 503, or some subscriber's own reply
    if ack.error is not None:
        return ack.error.description or NO_ANSWER
    return "" if ack.seq else NO_ANSWER


def _plain(block: bytes) -> bytes:
    return headers.without(block, lambda name: _LEFT_OUT.fullmatch(name) is not None)
