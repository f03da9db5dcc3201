"""The `Nats-*` headers by which a publisher instructs a stream, and how to parse them.

Their names are case-sensitive. What a stream does with each is in `jetray/stream/write`.
"""

import re

from jetray.protocol import headers

NatsHeaders = dict[bytes, bytes]

MAX_HEADER_BYTES = 65_535  # of one message's header block

MESSAGE_ID = b"Nats-Msg-Id"
EXPECTED_STREAM = b"Nats-Expected-Stream"
EXPECTED_LAST_SEQ = b"Nats-Expected-Last-Sequence"
EXPECTED_LAST_ID = b"Nats-Expected-Last-Msg-Id"
EXPECTED_SUBJECT_SEQ = b"Nats-Expected-Last-Subject-Sequence"
EXPECTED_SUBJECT = b"Nats-Expected-Last-Subject-Sequence-Subject"
ROLLUP = b"Nats-Rollup"
INCREMENT = b"Nats-Incr"
COUNTER_SOURCES = b"Nats-Counter-Sources"
TTL = b"Nats-TTL"
SCHEDULE = b"Nats-Schedule"
MARKER_REASON = b"Nats-Marker-Reason"
SCHEDULE_TARGET = b"Nats-Schedule-Target"
SCHEDULE_SOURCE = b"Nats-Schedule-Source"
SCHEDULE_TTL = b"Nats-Schedule-TTL"
SCHEDULE_ROLLUP = b"Nats-Schedule-Rollup"
SCHEDULE_ZONE = b"Nats-Schedule-Time-Zone"
SCHEDULE_NEXT = b"Nats-Schedule-Next"
SCHEDULER = b"Nats-Scheduler"
STREAM_SOURCE = b"Nats-Stream-Source"
REQUIRED_LEVEL = b"Nats-Required-Api-Level"
BATCH_ID = b"Nats-Batch-Id"
BATCH_SEQ = b"Nats-Batch-Sequence"
BATCH_COMMIT = b"Nats-Batch-Commit"

EXPECTED_LAST = (EXPECTED_LAST_SEQ, EXPECTED_LAST_ID, EXPECTED_SUBJECT_SEQ, EXPECTED_SUBJECT)

_NATS_HEADER = re.compile(rb"\n(Nats-[^:\r\n]+): *+([^\r]+)")
_ID = re.compile(rb"\n%b: *+([^\r]+)" % MESSAGE_ID)
_STATUS = re.compile(rb"\ANATS/1\.0 [^\r]*")


def parse_nats_headers(header: bytes) -> NatsHeaders:
    """Return the first value of each `Nats-*` header in a block. An empty value counts as none."""
    return dict(reversed(_NATS_HEADER.findall(header)))


def message_id(header: bytes) -> bytes:
    """Return a block's `Nats-Msg-Id`, or `b""` if it has none."""
    return parse_nats_headers(header).get(MESSAGE_ID, b"")


def sole_message_id(header: bytes) -> bytes | None:
    """Return a block's `Nats-Msg-Id`, or `b""`, if it has no status and no other `Nats-*` header.

    Otherwise the result is None. This avoids building a dict of the headers.
    """
    if header.startswith(b"NATS/1.0 "):
        return None
    at = header.find(b"\nNats-")
    if at < 0:
        return b""
    found = _ID.match(header, at)
    return found[1] if found and header.find(b"\nNats-", at + 1) < 0 else None


def parse_number(value: bytes) -> int:
    """Parse an unsigned integer. Anything else gives -1, which equals no sequence."""
    return int(value) if value.isdigit() and len(value) <= 20 else -1


def without_status(header: bytes) -> bytes:
    """Strip a block's status line. Clients would take a stored one for the server's own."""
    if not header.startswith(b"NATS/1.0 "):
        return header
    stripped = _STATUS.sub(headers.VERSION, header)
    return stripped if headers.parse(stripped) else b""


def without_level(header: bytes) -> bytes:
    return headers.without(header, REQUIRED_LEVEL.__eq__)
