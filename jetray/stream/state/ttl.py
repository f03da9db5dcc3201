"""Per-message TTLs and delete markers (ADR-43): parsing, checking and building their headers."""

from jetray.protocol import headers
from jetray.protocol import publish_headers as m
from jetray.protocol.api import errors
from jetray.protocol.api.stream_api import StreamConfig
from jetray.protocol.durations import parse_duration
from jetray.stream.write.incoming import Write

SECOND_NS = 10**9
NEVER = -1
LATEST_NS = 2**63 - 1


def duration_ns(text: bytes) -> int:
    """Parse a positive duration as Go writes it, such as `1h30m`. Anything else gives 0."""
    total_ns = parse_duration(text.decode(errors="replace")) or 0
    return total_ns if 0 < total_ns <= LATEST_NS else 0


def ttl_s(text: bytes) -> int:
    """Parse a TTL into whole seconds or `NEVER`. An invalid value gives 0."""
    if text.lower() == b"never":
        return NEVER
    return m.parse_number(text) if m.parse_number(text) >= 0 else duration_ns(text) // SECOND_NS


def check_ttl(config: StreamConfig, write: Write, offset: int) -> None:
    """Refuse an invalid TTL, and raise a short one to the TTL of delete markers.

    Otherwise an older message of the subject could outlive the marker.
    """
    hdrs = write.parsed[offset]
    if not config.allow_msg_ttl:
        raise errors.MESSAGE_TTL_DISABLED()
    seconds, least = ttl_s(hdrs[m.TTL]), config.subject_delete_marker_ttl // SECOND_NS
    if not seconds:
        raise errors.MESSAGE_TTL_INVALID()
    if 0 < seconds < least and config.max_msgs_per_subject != 1:
        write.set_header(offset, m.TTL, b"%d" % least)


def delete_marker_header(config: StreamConfig) -> bytes:
    """Return the header block of the message that replaces a subject's last, when that expires."""
    minutes, seconds = divmod(config.subject_delete_marker_ttl // SECOND_NS, 60)
    hours, minutes = divmod(minutes, 60)
    ttl = b"%dh" % hours * (hours > 0) + b"%dm" % minutes * (hours + minutes > 0) + b"%ds" % seconds
    return headers.build([(m.MARKER_REASON, b"MaxAge"), (m.TTL, ttl), (m.ROLLUP, b"sub")])


def is_delete_marker(header: bytes) -> bool:
    purged = headers.lookup(header, b"KV-Operation") == b"PURGE"
    return purged or bool(headers.lookup(header, m.MARKER_REASON))
