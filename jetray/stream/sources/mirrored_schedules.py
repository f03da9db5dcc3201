"""Tracks an origin's schedules in its mirror, so that they go on if the mirror is promoted.

A mirror fires none itself. It records when each is due, and learns from the messages that they
publish which have ended. Ending one removes its message, so the mirror must allow rollups.
"""

from contextlib import suppress

from msgspec.structs import replace

from jetray.protocol import publish_headers as m
from jetray.protocol.api.api_json import parse_time
from jetray.protocol.api.errors import ApiError
from jetray.protocol.api.stream_api import StreamConfig
from jetray.stream.state.entries import WriteMeta
from jetray.stream.state.state import StreamState
from jetray.stream.state.ttl import LATEST_NS
from jetray.stream.write.schedules import PURGE
from jetray.stream.write.write_meta import add_timers
from jetray.wire.batch import StoredBatch


def add_mirrored_schedules(
    meta: WriteMeta, state: StreamState, batch: StoredBatch, wall_ns: int
) -> None:
    """Add to a mirrored batch's metadata the schedules that it begins, advances and ends."""
    contents = state.contents
    if not _is_exact(contents.config):
        return
    scheduling = replace(contents.config, allow_msg_schedules=True, allow_msg_ttl=False)
    begun: dict[bytes, int] = {}
    for seq, time_ns, subject, block in zip(
        batch.seqs, batch.times, batch.subjects, batch.headers, strict=True
    ):
        hdrs = m.parse_nats_headers(block)
        if m.STREAM_SOURCE in hdrs:
            continue  # it belongs to a stream that the origin sources
        if m.SCHEDULE in hdrs:
            add_timers(meta, scheduling, hdrs, seq, time_ns, wall_ns)
            begun[subject] = seq
        scheduler, when = hdrs.get(m.SCHEDULER), hdrs.get(m.SCHEDULE_NEXT)
        if scheduler and when == PURGE:
            meta.rollups.append((seq, scheduler))
        elif scheduler and when:
            schedule = begun.get(scheduler) or contents.table.last(scheduler)
            if schedule in meta.repeats or schedule in state.repeats:
                with suppress(ApiError):
                    due_ns = parse_time(when.decode(errors="replace"))
                    meta.repeats[schedule] = max(0, min(due_ns, LATEST_NS))


def _is_exact(config: StreamConfig) -> bool:
    """Whether the mirror gets every message under its own subject, and may remove a schedule."""
    mirror = config.mirror
    assert mirror is not None
    changed = mirror.filters or mirror.subject_transforms or config.subject_transform
    return config.allow_rollup_hdrs and not changed
