"""What a stored message's headers ask a stream to remember."""

from contextlib import suppress

from jetray.protocol.errors import ApiError
from jetray.protocol.stream_api import StreamConfig
from jetray.stream import lifetimes, schedules
from jetray.stream import marks as m
from jetray.stream.dedupe import single_record
from jetray.stream.entries import Note, Place
from jetray.stream.lifetimes import LATEST_NS, NEVER, SECOND_NS


def note_timers(
    note: Note, config: StreamConfig, marks: m.Marks, seq: int, time_ns: int, wall_ns: int
) -> None:
    """When the message expires, and when it is due. A copy's invalid values mean nothing."""
    if config.allow_msg_ttl and m.TTL in marks:
        ttl_s = lifetimes.ttl_s(marks[m.TTL])
        if ttl_s == NEVER:
            note.immortal.append(seq)
        elif ttl_s:
            note.lifetimes.append((seq, min(time_ns + ttl_s * SECOND_NS, LATEST_NS)))
    if config.allow_msg_schedules and m.SCHEDULE in marks and m.SCHEDULE_TARGET in marks:
        with suppress(ApiError):
            due_ns = schedules.next_due_ns(marks, wall_ns, wall_ns)
            if schedules.repeats(marks):
                note.repeats[seq] = due_ns
            else:
                note.delays.append((seq, due_ns))


def note_stored(
    note: Note, config: StreamConfig, marks: m.Marks, seq: int, time_ns: int, wall_ns: int
) -> None:
    """For a message that keeps the sequence and time that it had elsewhere: its id and timers."""
    if m.MESSAGE_ID in marks and config.duplicate_window > max(wall_ns - time_ns, 0):
        note.ids[marks[m.MESSAGE_ID]] = single_record(seq, time_ns)
    note_timers(note, config, marks, seq, time_ns, wall_ns)


def note_place(note: Note, marks: m.Marks) -> None:
    """Take a source's place from a message of it, when a backup is restored."""
    fields = marks.get(m.STREAM_SOURCE, b"").decode(errors="replace").split(" ")
    if len(fields) >= 5 and (seq := m.number(fields[1].encode())) > 0:
        note.places[" ".join([fields[0], *fields[2:4]])] = Place(min(seq, 2**62), "", 0)
