"""Per-message TTLs and delete markers (ADR-43), and the durations in which headers give them."""

from jetray.protocol import errors, headers
from jetray.protocol.durations import parse_duration
from jetray.protocol.stream_api import StreamConfig
from jetray.stream import marks as m

SECOND_NS = 10**9
NEVER = -1
LATEST_NS = 2**63 - 1


def duration_ns(text: bytes) -> int:
    """A duration as Go writes it, such as `1h30m`. 0 if it is none."""
    total_ns = parse_duration(text.decode(errors="replace")) or 0
    return total_ns if 0 < total_ns <= LATEST_NS else 0


def ttl_s(text: bytes) -> int:
    """Whole seconds, `NEVER`, or 0 if the value is no TTL."""
    if text.lower() == b"never":
        return NEVER
    return m.number(text) if m.number(text) >= 0 else duration_ns(text) // SECOND_NS


def check_ttl(config: StreamConfig, write: m.Write, place: int) -> None:
    """A TTL is raised to the markers', lest an older message of the subject outlive the marker."""
    marks = write.marked[place]
    if not config.allow_msg_ttl:
        raise errors.MESSAGE_TTL_DISABLED()
    seconds, least = ttl_s(marks[m.TTL]), config.subject_delete_marker_ttl // SECOND_NS
    if not seconds:
        raise errors.MESSAGE_TTL_INVALID()
    if 0 < seconds < least and config.max_msgs_per_subject != 1:
        write.mark(place, m.TTL, b"%d" % least)


def marker(config: StreamConfig) -> bytes:
    """The header of the message that takes the place of a subject's last, when that expires."""
    minutes, seconds = divmod(config.subject_delete_marker_ttl // SECOND_NS, 60)
    hours, minutes = divmod(minutes, 60)
    ttl = b"%dh" % hours * (hours > 0) + b"%dm" % minutes * (hours + minutes > 0) + b"%ds" % seconds
    return headers.build([(m.MARKER_REASON, b"MaxAge"), (m.TTL, ttl), (m.ROLLUP, b"sub")])


def is_marker(header: bytes) -> bool:
    purged = headers.lookup(header, b"KV-Operation") == b"PURGE"
    return purged or bool(headers.lookup(header, m.MARKER_REASON))
