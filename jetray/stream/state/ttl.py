"""Per-message TTLs and delete markers (ADR-43): parsing and building their headers.

The parsers never raise: an invalid value gives 0.
"""

from functools import lru_cache
from typing import Final

from jetray.protocol import headers
from jetray.protocol import publish_headers as hdr
from jetray.protocol.durations import parse_duration

SECOND_NS = 10**9
NEVER = -1
LATEST_NS = 2**63 - 1
NO_DEADLINE_NS: Final = 2**64  # not `inf`: compiled, a float would round the real deadlines

_DURATION_BYTES: Final = 512  # no valid duration is longer


def duration_ns(text: bytes) -> int:
    """Parse a positive duration as Go writes it, such as `1h30m`. Anything else gives 0."""
    return _cached_duration_ns(text) if len(text) <= _DURATION_BYTES else 0


@lru_cache(maxsize=256)
def _cached_duration_ns(text: bytes) -> int:
    total_ns = parse_duration(text.decode(errors="replace")) or 0
    return total_ns if 0 < total_ns <= LATEST_NS else 0


def ttl_s(text: bytes) -> int:
    """Parse a TTL into whole seconds or `NEVER`. An invalid value gives 0."""
    if text.lower() == b"never":
        return NEVER
    seconds = hdr.parse_number(text)
    return seconds if seconds >= 0 else duration_ns(text) // SECOND_NS


def delete_marker_header(seconds: int) -> bytes:
    """Return the header block of the message that replaces a subject's last, when that expires."""
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    ttl = b"%dh" % hours * (hours > 0) + b"%dm" % minutes * (hours + minutes > 0) + b"%ds" % seconds
    return headers.build([(hdr.MARKER_REASON, b"MaxAge"), (hdr.TTL, ttl), (hdr.ROLLUP, b"sub")])


def is_delete_marker(header: bytes) -> bool:
    purged = headers.lookup(header, b"KV-Operation") == b"PURGE"
    return purged or bool(headers.lookup(header, hdr.MARKER_REASON))
