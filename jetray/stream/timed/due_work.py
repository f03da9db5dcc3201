"""The work that comes due with time: expiry, delete markers, schedules and old message ids.

Each `run` does one slice. Its caller waits for that slice to apply before it runs the next.
"""

from contextlib import suppress
from functools import partial

from pyroaring import BitMap64

from jetray.protocol import publish_headers as hdr
from jetray.protocol.api.errors import ApiError
from jetray.store.errors import Damaged
from jetray.stream.context import StreamContext
from jetray.stream.jobs import Job, RetryLater, Wait, retrying
from jetray.stream.limits import DAMAGE_RETRY_NS, MARKER_SLICES
from jetray.stream.state.entries import ForgetIds
from jetray.stream.state.ttl import NO_DEADLINE_NS
from jetray.stream.timed.delete_markers import DeleteMarkers
from jetray.stream.write import schedules
from jetray.stream.write.admission import Admission

_READ_SHARE = 8  # a slice whose messages must be read is this much smaller


class DueWork:
    """Fires due schedules, and proposes the removal of expired messages and old ids."""

    def __init__(self, stream: StreamContext, admission: Admission) -> None:
        self._replica, self._state, self._contents = stream.replica, stream.state, stream.contents
        self._expiry = stream.expiry
        self._admission, self._writer = admission, admission.writer
        self._markers = DeleteMarkers(stream.contents, admission.writer)
        self._read_size = stream.contents.slice_size // _READ_SHARE + 1
        self._paused_until_ns = 0  # schedules, while they cannot be read or their messages stored
        self._left_over = False  # the last run did not get through all that had expired
        stream.state.delays.rewind()

    def due_ns(self) -> int:
        """Return when there may next be work. It is called in every loop turn, so must be quick."""
        return min(self._expiry.due_ns(), self._other_due_ns())

    def is_behind(self, began_ns: int) -> bool:
        """Whether the run that began at `began_ns` has left work that was already due."""
        return self._left_over or self._other_due_ns() <= began_ns

    def run(self) -> Job:
        config, wall_ns = self._contents.config, self._replica.now.wall_ns
        if self._replica.disk_full:
            self._paused_until_ns = wall_ns + DAMAGE_RETRY_NS
        if config.allow_msg_schedules and not config.sealed and wall_ns >= self._paused_until_ns:
            try:
                yield from self._fire_due(wall_ns)
            except Damaged:
                self._paused_until_ns = wall_ns + DAMAGE_RETRY_NS
                self._state.delays.rewind()
        yield from self._remove_expired()
        end = self._state.ids.oldest_bucket_end
        if end and self._forget_ns() <= self._expiry.now_ns():
            self._writer.propose_command(ForgetIds(end[1]))

    def retime_schedules(self) -> Job:
        """Bring forward the repeating schedules that a step back of the clock left too far off."""
        for count, (seq, due_ns) in enumerate(list(self._state.repeats.items()), 1):
            with suppress(ApiError, Damaged):
                if seq in self._contents.live:
                    hdrs = hdr.parse_nats_headers(self._contents.messages.read_one(seq)[1])
                    wall_ns = self._replica.now.wall_ns
                    next_ns = schedules.next_due_ns(hdrs, wall_ns, wall_ns)
                    self._writer.set_next_firing(seq, min(due_ns, next_ns))
            if count % self._read_size == 0:
                yield from self._writer.propose_draft()
                yield Wait.NEXT_TURN
        yield from self._writer.propose_draft()
        yield Wait.APPLIED
        self._paused_until_ns = 0

    def _other_due_ns(self) -> int:
        """When a schedule next fires, or message ids can be forgotten."""
        state, config, due_ns = self._state, self._contents.config, self._forget_ns()
        if config.allow_msg_schedules and not config.sealed:
            scheduled_ns = min(state.delays.soonest_ns, state.next_repeat_ns)
            due_ns = min(due_ns, max(scheduled_ns, self._paused_until_ns))
        return due_ns

    def _forget_ns(self) -> int:
        state = self._state
        if (end := state.ids.oldest_bucket_end) is None:
            return NO_DEADLINE_NS
        return state.clock_changes.id_time_ns(*end) + self._contents.config.duplicate_window

    def _remove_expired(self) -> Job:
        """Propose the draft, which has the scheduled messages, and then a slice of expiry."""
        contents, config, writer = self._contents, self._contents.config, self._writer
        marking = config.subject_delete_marker_ttl and not config.sealed
        rest, going = self._expiry.seqs(), BitMap64()
        yield from writer.propose_draft()
        for number in range(MARKER_SLICES if marking else 1):
            if number and rest:
                yield Wait.NEXT_TURN
            if not (rest := rest & contents.live):
                break
            if marking:
                part = self._markers.next_slice(rest)
                going |= part
                self._markers.stage(part, going)
                yield from writer.propose_draft()
            else:
                part = next(contents.slices(rest))
            rest = rest - part
            writer.propose_expiry(part)
        self._left_over = bool(rest)

    def _fire_due(self, wall_ns: int) -> Job:
        state, contents = self._state, self._contents
        due = dict.fromkeys(state.delays.pop_due(wall_ns, contents.live, self._read_size), 0)
        if state.next_repeat_ns <= wall_ns:
            repeats = [pair for pair in state.repeats.items() if pair[1] <= wall_ns]
            due.update(sorted(repeats, key=lambda pair: pair[1])[: self._read_size])
        for seq, due_ns in sorted(due.items()):
            fire = partial(self._fire, seq, due_ns, wall_ns)
            next_ns = yield from retrying(fire, self._writer.propose_draft)
            if seq in state.repeats:
                self._writer.set_next_firing(seq, next_ns)

    def _fire(self, seq: int, due_ns: int, wall_ns: int) -> int | None:
        """Stage a schedule's message, and return when the schedule is next due, if ever.

        Only the last message of its subject counts as a schedule.
        """
        contents, last_seqs = self._contents, self._admission.last_seqs
        if seq not in contents.live:
            return None
        subject = contents.messages.subject_of(seq)
        if last_seqs.last_of(subject) != seq:
            return None
        _, header, payload = contents.messages.read_one(seq)
        hdrs, next_ns = hdr.parse_nats_headers(header), None
        if schedules.repeats(hdrs):
            try:
                next_ns = schedules.next_due_ns(hdrs, due_ns, wall_ns)
            except ApiError:
                return None  # it has no more times, or this machine lacks its time zone
        if hdr.SCHEDULE_SOURCE in hdrs and (
            sampled := last_seqs.last_of(hdrs[hdr.SCHEDULE_SOURCE])
        ):
            if sampled > contents.last_seq:
                raise RetryLater
            _, header, payload = contents.messages.read_one(sampled)
        header = schedules.fired_header(subject, hdrs, header, next_ns)
        self._admission.stage_scheduled(hdrs[hdr.SCHEDULE_TARGET], header, payload)
        return next_ns
