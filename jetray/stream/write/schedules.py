"""Message schedules (ADR-51): what makes one valid, when it is due, and what it then publishes.

A subject holds one schedule, since each replaces the last. What a schedule publishes has no
`Nats-Schedule` header, so it is never a schedule itself.
"""

from datetime import UTC, datetime
from functools import lru_cache
from typing import Final
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from jetray.protocol import headers
from jetray.protocol import publish_headers as hdr
from jetray.protocol.api import errors
from jetray.protocol.api.api_json import format_time, parse_time
from jetray.protocol.api.errors import ApiError
from jetray.protocol.api.stream_api import StreamConfig
from jetray.protocol.publish_headers import NatsHeaders
from jetray.protocol.subjects import is_valid_literal, matches
from jetray.stream.state.ttl import LATEST_NS, SECOND_NS, duration_ns, ttl_s
from jetray.stream.write.incoming import Write

PURGE: Final = b"purge"

_PATTERN_BYTES: Final = 1024
_NAMED = {
    "@yearly": "0 0 0 1 1 *",
    "@annually": "0 0 0 1 1 *",
    "@monthly": "0 0 0 1 * *",
    "@weekly": "0 0 0 * * 0",
    "@daily": "0 0 0 * * *",
    "@midnight": "0 0 0 * * *",
    "@hourly": "0 0 * * * *",
}
# The headers that a schedule does not pass on to what it publishes.
_DROPPED_PREFIXES: Final = (b"Nats-Schedule", b"Nats-Expected-", b"Nats-Batch-")
_DROPPED_NAMES: Final = frozenset((hdr.MESSAGE_ID, hdr.TTL, hdr.ROLLUP))


def repeats(hdrs: NatsHeaders) -> bool:
    return not hdrs[hdr.SCHEDULE].startswith(b"@at ")


def next_due_ns(hdrs: NatsHeaders, last_ns: int, wall_ns: int) -> int:
    """Return when a schedule next fires after `last_ns`. Missed times are skipped, except one."""
    pattern = hdrs[hdr.SCHEDULE]
    zone = _zone(hdrs[hdr.SCHEDULE_ZONE]) if hdr.SCHEDULE_ZONE in hdrs else None
    if len(pattern) > _PATTERN_BYTES or (zone and pattern.startswith((b"@at ", b"@every "))):
        raise errors.SCHEDULE_PATTERN_INVALID()
    if pattern.startswith(b"@every "):
        every_ns = duration_ns(pattern.removeprefix(b"@every "))
        if every_ns < SECOND_NS:
            raise errors.SCHEDULE_PATTERN_INVALID()
        due_ns = _rounded(last_ns) + every_ns
        return min(due_ns if due_ns >= wall_ns else _rounded(wall_ns) + every_ns, LATEST_NS)
    text = pattern.decode(errors="replace")
    try:
        if not repeats(hdrs):
            return max(0, min(parse_time(text.removeprefix("@at ")), LATEST_NS))
        return _next_cron_s(text, zone, max(last_ns, wall_ns) // SECOND_NS) * SECOND_NS
    except (ApiError, CronSimError, StopIteration):
        raise errors.SCHEDULE_PATTERN_INVALID() from None


@lru_cache(maxsize=256)
def _next_cron_s(text: str, zone: ZoneInfo | None, after_s: int) -> int:
    """Return a cron pattern's next time. Schedules that are due together mostly share it."""
    fields = _NAMED.get(text, text).replace("?", "*")
    if len(fields.split()) != 6:
        raise errors.SCHEDULE_PATTERN_INVALID()
    return int(next(CronSim(fields, datetime.fromtimestamp(after_s, zone or UTC))).timestamp())


def check(config: StreamConfig, write: Write, offset: int, wall_ns: int) -> None:
    """Refuse invalid schedule headers, and make a schedule replace the last on its subject."""
    hdrs, subject = write.parsed[offset], write.subjects[offset]
    if hdr.SCHEDULE in hdrs:
        _check_schedule(config, hdrs, subject, wall_ns)
        if hdr.ROLLUP not in hdrs:
            write.set_header(offset, hdr.ROLLUP, b"sub")
    if hdr.SCHEDULE_NEXT in hdrs or hdr.SCHEDULER in hdrs:
        scheduler = hdrs.get(hdr.SCHEDULER, b"")
        if hdrs.get(hdr.SCHEDULE_NEXT) != PURGE or not _is_other(scheduler, subject):
            raise errors.SCHEDULER_INVALID()
        if not config.allow_msg_schedules:
            raise errors.SCHEDULES_DISABLED()


def fired_header(subject: bytes, hdrs: NatsHeaders, header: bytes, next_ns: int | None) -> bytes:
    """Return the header block of what a schedule publishes, from its own block or its source's."""
    kept = headers.without(header, _is_dropped)
    fields = [
        (hdr.SCHEDULER, subject),
        (hdr.SCHEDULE_NEXT, PURGE if next_ns is None else format_time(next_ns).encode()),
        (hdr.TTL, hdrs.get(hdr.SCHEDULE_TTL, b"")),
        (hdr.ROLLUP, hdrs.get(hdr.SCHEDULE_ROLLUP, b"")),
    ]
    return headers.extend(kept, [field for field in fields if field[1]])


def _is_dropped(name: bytes) -> bool:
    return name.startswith(_DROPPED_PREFIXES) or name in _DROPPED_NAMES


def _check_schedule(config: StreamConfig, hdrs: NatsHeaders, subject: bytes, wall_ns: int) -> None:
    if not config.allow_msg_schedules:
        raise errors.SCHEDULES_DISABLED()
    next_due_ns(hdrs, wall_ns, wall_ns)
    if hdr.SCHEDULE_TTL in hdrs and not ttl_s(hdrs[hdr.SCHEDULE_TTL]):
        raise errors.SCHEDULE_TTL_INVALID()
    if hdrs.get(hdr.SCHEDULE_ROLLUP, b"sub") != b"sub":
        raise errors.SCHEDULE_ROLLUP_INVALID()
    if hdr.SCHEDULE_TTL in hdrs and not config.allow_msg_ttl:
        raise errors.MESSAGE_TTL_DISABLED()
    target, source = hdrs.get(hdr.SCHEDULE_TARGET, b""), hdrs.get(hdr.SCHEDULE_SOURCE)
    if not (_is_other(target, subject) and _is_stored(config, target)):
        raise errors.SCHEDULE_TARGET_INVALID()
    if source and not (_is_other(source, subject, target) and _is_stored(config, source)):
        raise errors.SCHEDULE_SOURCE_INVALID()
    if hdrs.get(hdr.ROLLUP, b"sub").lower() != b"sub":
        raise errors.SCHEDULE_ROLLUP_INVALID()


def _is_other(subject: bytes, *taken: bytes) -> bool:
    return is_valid_literal(subject) and subject not in taken


def _is_stored(config: StreamConfig, subject: bytes) -> bool:
    return any(matches(text.encode(), subject) for text in config.subjects)


def _rounded(wall_ns: int) -> int:
    return (wall_ns + SECOND_NS // 2) // SECOND_NS * SECOND_NS


def _zone(name: bytes) -> ZoneInfo:
    try:
        return ZoneInfo(name.decode())
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise errors.SCHEDULE_ZONE_INVALID() from None
