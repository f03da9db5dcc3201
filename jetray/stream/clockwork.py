"""One slice of what time brings about in a stream: expiry, delete markers and scheduled messages.

Its caller waits for all that one slice proposes to apply before it runs the next.
"""

from collections import Counter
from math import inf

from pyroaring import BitMap64

from jetray.protocol.errors import ApiError
from jetray.replica.machine import Port
from jetray.store.damage import Damaged
from jetray.stream import lifetimes, retention, schedules
from jetray.stream import marks as m
from jetray.stream.admission import Admission
from jetray.stream.bitmaps import oldest
from jetray.stream.entries import Forget, removal
from jetray.stream.jobs import Job, Later
from jetray.stream.limits import DAMAGE_RETRY_NS
from jetray.stream.pending import Pending
from jetray.stream.state import State
from jetray.stream.writer import Writer

_READ_SHARE = 8  # a slice whose messages must be read is this much smaller


class Clockwork:
    def __init__(
        self, port: Port, state: State, pending: Pending, admission: Admission, writer: Writer
    ) -> None:
        self._port = port
        self._state = state
        self._contents = state.contents
        self._pending = pending
        self._admission = admission
        self._writer = writer
        self._read_size = state.contents.slice_size // _READ_SHARE + 1
        self._paused_until_ns = 0  # schedules, while they cannot be read or their messages stored
        self._aged_ns = inf  # kept once it is known, as no later message is too old sooner
        state.lifetimes.rewind()
        state.delays.rewind()

    def due_ns(self) -> float:
        """When there may next be work. It is quick, for it is asked in every loop turn."""
        state, config = self._state, self._contents.config
        if config.max_age and self._aged_ns == inf:
            self._aged_ns = self._next_aged_ns()
        due_ns = min(state.lifetimes.soonest_ns, self._aged_ns)
        if (bucket_ns := state.ids.oldest_bucket_ns) is not None:
            due_ns = min(due_ns, bucket_ns + config.duplicate_window)
        if config.allow_msg_schedules and not config.sealed:
            scheduled_ns = min(state.delays.soonest_ns, state.next_repeat_ns)
            due_ns = min(due_ns, max(scheduled_ns, self._paused_until_ns))
        return due_ns

    def look_again(self) -> None:
        self._aged_ns = inf

    def run(self) -> Job:
        config, wall_ns = self._contents.config, self._port.now.wall_ns
        if self._port.full:
            self._paused_until_ns = wall_ns + DAMAGE_RETRY_NS
        if config.allow_msg_schedules and not config.sealed and wall_ns >= self._paused_until_ns:
            try:
                yield from self._fire_due(wall_ns)
            except Damaged:
                self._paused_until_ns = wall_ns + DAMAGE_RETRY_NS
                self._state.delays.rewind()
        expired = self._expired(wall_ns)
        if expired and config.subject_delete_marker_ttl and not config.sealed:
            self._leave_markers(expired)
        yield from self._writer.send(None)
        if expired:
            self._pending.doom(expired)
            self._writer.command(removal(expired))
        upto_ns, bucket_ns = wall_ns - config.duplicate_window, self._state.ids.oldest_bucket_ns
        if bucket_ns is not None and bucket_ns <= upto_ns:
            self._writer.command(Forget(upto_ns))

    def _next_aged_ns(self) -> float:
        """When the oldest message that `max_age` does not spare is too old."""
        contents, immortal = self._contents, self._state.immortal
        mortal = contents.live - immortal if immortal else contents.live
        return contents.messages.time_of(mortal.min()) + contents.config.max_age if mortal else inf

    def _expired(self, wall_ns: int) -> BitMap64:
        contents, config = self._contents, self._contents.config
        most = self._read_size if config.subject_delete_marker_ttl else contents.slice_size
        expired = self._state.lifetimes.take_due(wall_ns, contents.live, most)
        if config.max_age and (old := retention.too_old(contents, wall_ns) - self._state.immortal):
            plain = not expired and not config.subject_delete_marker_ttl
            expired |= next(contents.slices(old)) if plain else oldest(old, most)
        return expired

    def _leave_markers(self, expired: BitMap64) -> None:
        contents, header = self._contents, lifetimes.marker(self._contents.config)
        for subject, count in Counter(contents.messages.facts(expired).subjects).items():
            if count == contents.table.count(subject) and not self._pending.count_of(subject):
                last_seq = contents.table.last(subject)
                if last_seq >= self._pending.cut_seq and not self._is_marker(last_seq):
                    self._admission.store(subject, header, b"")

    def _is_marker(self, seq: int) -> bool:
        messages = self._contents.messages
        try:
            return messages.facts_of(seq)[2] and lifetimes.is_marker(messages.read_one(seq)[1])
        except Damaged:
            return False

    def _fire_due(self, wall_ns: int) -> Job:
        state, contents = self._state, self._contents
        due = dict.fromkeys(state.delays.take_due(wall_ns, contents.live, self._read_size), 0)
        if state.next_repeat_ns <= wall_ns:
            repeats = [pair for pair in state.repeats.items() if pair[1] <= wall_ns]
            due.update(sorted(repeats, key=lambda pair: pair[1])[: self._read_size])
        for seq, due_ns in sorted(due.items()):
            while True:
                try:
                    next_ns = self._fire(seq, due_ns, wall_ns)
                    break
                except Later as later:
                    yield from self._writer.send(None)
                    yield from later.job
            if seq in state.repeats:
                self._writer.note.repeats[seq] = next_ns

    def _fire(self, seq: int, due_ns: int, wall_ns: int) -> int | None:
        """Returns when it is next due. Only a subject's last message is a schedule."""
        contents, guards = self._contents, self._admission.guards
        if seq not in contents.live:
            return None
        subject = contents.messages.subject_of(seq)
        if guards.last_of(subject) != seq:
            return None
        _, header, payload = contents.messages.read_one(seq)
        marks, next_ns = m.read_marks(header), None
        if schedules.repeats(marks):
            try:
                next_ns = schedules.next_due_ns(marks, due_ns, wall_ns)
            except ApiError:
                return None  # it has no more times, or this machine lacks its time zone
        if m.SCHEDULE_SOURCE in marks and (sampled := guards.last_of(marks[m.SCHEDULE_SOURCE])):
            if sampled > contents.last_seq:
                raise Later
            _, header, payload = contents.messages.read_one(sampled)
        header = schedules.fired(subject, marks, header, next_ns)
        self._admission.store_scheduled(marks[m.SCHEDULE_TARGET], header, payload)
        return next_ns
