"""The `Nats-*` headers by which a publisher instructs a stream, and how to parse them.

Their names are case-sensitive. What a stream does with each is in `jetray/stream/write`.
"""

import re
from typing import Final

from jetray.protocol import headers, speedups

NatsHeaders = dict[bytes, bytes]

MAX_HEADER_BYTES: Final = 65_535  # of one message's header block

MESSAGE_ID: Final = b"Nats-Msg-Id"
EXPECTED_STREAM: Final = b"Nats-Expected-Stream"
EXPECTED_LAST_SEQ: Final = b"Nats-Expected-Last-Sequence"
EXPECTED_LAST_ID: Final = b"Nats-Expected-Last-Msg-Id"
EXPECTED_SUBJECT_SEQ: Final = b"Nats-Expected-Last-Subject-Sequence"
EXPECTED_SUBJECT: Final = b"Nats-Expected-Last-Subject-Sequence-Subject"
ROLLUP: Final = b"Nats-Rollup"
INCREMENT: Final = b"Nats-Incr"
COUNTER_SOURCES: Final = b"Nats-Counter-Sources"
TTL: Final = b"Nats-TTL"
SCHEDULE: Final = b"Nats-Schedule"
MARKER_REASON: Final = b"Nats-Marker-Reason"
SCHEDULE_TARGET: Final = b"Nats-Schedule-Target"
SCHEDULE_SOURCE: Final = b"Nats-Schedule-Source"
SCHEDULE_TTL: Final = b"Nats-Schedule-TTL"
SCHEDULE_ROLLUP: Final = b"Nats-Schedule-Rollup"
SCHEDULE_ZONE: Final = b"Nats-Schedule-Time-Zone"
SCHEDULE_NEXT: Final = b"Nats-Schedule-Next"
SCHEDULER: Final = b"Nats-Scheduler"
STREAM_SOURCE: Final = b"Nats-Stream-Source"
REQUIRED_LEVEL: Final = b"Nats-Required-Api-Level"
BATCH_ID: Final = b"Nats-Batch-Id"
BATCH_SEQ: Final = b"Nats-Batch-Sequence"
BATCH_COMMIT: Final = b"Nats-Batch-Commit"

EXPECTED_LAST: Final = (EXPECTED_LAST_SEQ, EXPECTED_LAST_ID, EXPECTED_SUBJECT_SEQ, EXPECTED_SUBJECT)

_NATS_HEADER: Final = re.compile(rb"\n(Nats-[^:\r\n]+): *+([^\r]+)")
_STATUS: Final = re.compile(rb"\ANATS/1\.0 [^\r]*")


def match_nats_headers(header: bytes) -> NatsHeaders:
    """Return the first value of each `Nats-*` header in a block. An empty value counts as none."""
    return dict(reversed(_NATS_HEADER.findall(header)))


parse_nats_headers: Final = speedups.walk_nats_headers if speedups.COMPILED else match_nats_headers


def message_id(header: bytes) -> bytes:
    """Return a block's `Nats-Msg-Id`, or `b""` if it has none."""
    return parse_nats_headers(header).get(MESSAGE_ID, b"")


def sole_message_id(header: bytes) -> bytes | None:
    """Return a block's `Nats-Msg-Id`, or `b""`, if it has no status and no other `Nats-*` header.

    Otherwise the result is None.
    """
    if header.startswith(b"NATS/1.0 "):
        return None
    found = parse_nats_headers(header)
    found_id = found.pop(MESSAGE_ID, b"")
    return None if found else found_id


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
