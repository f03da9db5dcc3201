"""Follows an origin's schedules in its mirror, so that they go on if the mirror is promoted.

A mirror fires none itself. It notes when each is due, and learns from the messages that they
publish which have ended. Ending one removes its message, so the mirror must allow rollups.
"""

from contextlib import suppress

from msgspec.structs import replace

from jetray.protocol.api_json import parse_time
from jetray.protocol.errors import ApiError
from jetray.protocol.stream_api import StreamConfig
from jetray.store.messages import Batch
from jetray.stream import marks as m
from jetray.stream.entries import Note
from jetray.stream.lifetimes import LATEST_NS
from jetray.stream.notes import note_timers
from jetray.stream.schedules import PURGE
from jetray.stream.state import State


def note_schedules(note: Note, state: State, batch: Batch, wall_ns: int) -> None:
    """Add to the note of a mirrored batch the schedules that it begins, advances and ends."""
    contents = state.contents
    if not _is_exact(contents.config):
        return
    scheduling = replace(contents.config, allow_msg_schedules=True, allow_msg_ttl=False)
    begun: dict[bytes, int] = {}
    for seq, time_ns, subject, block in zip(
        batch.seqs, batch.times, batch.subjects, batch.headers, strict=True
    ):
        marks = m.read_marks(block)
        if m.STREAM_SOURCE in marks:
            continue  # it belongs to a stream that the origin sources
        if m.SCHEDULE in marks:
            note_timers(note, scheduling, marks, seq, time_ns, wall_ns)
            begun[subject] = seq
        scheduler, when = marks.get(m.SCHEDULER), marks.get(m.SCHEDULE_NEXT)
        if scheduler and when == PURGE:
            note.rollups.append((seq, scheduler))
        elif scheduler and when:
            schedule = begun.get(scheduler) or contents.table.last(scheduler)
            if schedule in note.repeats or schedule in state.repeats:
                with suppress(ApiError):
                    due_ns = parse_time(when.decode(errors="replace"))
                    note.repeats[schedule] = max(0, min(due_ns, LATEST_NS))


def _is_exact(config: StreamConfig) -> bool:
    """Whether the mirror gets every message under its own subject, and may remove a schedule."""
    mirror = config.mirror
    assert mirror is not None
    changed = mirror.filters or mirror.subject_transforms or config.subject_transform
    return config.allow_rollup_hdrs and not changed
