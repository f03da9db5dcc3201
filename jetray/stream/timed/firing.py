"""Fires the schedules that are due (ADR-51), a slice at a time.

A slice is read as one batch, and proposed as one entry together with the schedules' next times.
"""

from contextlib import suppress
from functools import partial

from jetray.protocol import publish_headers as hdr
from jetray.protocol.api.errors import ApiError
from jetray.store.errors import Damaged
from jetray.stream.context import StreamContext
from jetray.stream.jobs import Job, RetryLater, Wait, retrying
from jetray.stream.limits import DAMAGE_RETRY_NS, ENTRIES_AHEAD
from jetray.stream.state.ttl import NO_DEADLINE_NS
from jetray.stream.write import schedules
from jetray.stream.write.admission import Admission

_READ_SHARE = 4  # a slice of schedules is this much smaller than others, since they must be read


class ScheduleFiring:
    """Publishes the message of each schedule that is due, and logs when it is next due."""

    def __init__(self, stream: StreamContext, admission: Admission) -> None:
        self._replica, self._contents = stream.replica, stream.contents
        self._delays, self._repeats = stream.state.delays, stream.state.repeats
        self._admission, self._writer = admission, admission.writer
        self._entry_bytes = stream.limits.entry_bytes
        self._slice_size = stream.contents.slice_size // _READ_SHARE + 1
        self._paused_until_ns = 0  # while schedules cannot be read, or their messages stored
        self._full_entries = 0
        self._rewind()

    def due_ns(self) -> int:
        """Return when a schedule may next fire."""
        config = self._contents.config
        if not config.allow_msg_schedules or config.sealed:
            return NO_DEADLINE_NS
        soonest_ns = min(self._delays.soonest_ns, self._repeats.timers.soonest_ns)
        return max(soonest_ns, self._paused_until_ns)

    def fire_due(self, most: int) -> Job:
        """Fire about `most` of the due schedules. The last call's entries must have applied."""
        wall_ns = self._replica.now.wall_ns
        if self._replica.refuses_messages:
            self._paused_until_ns = wall_ns + DAMAGE_RETRY_NS
        taken: set[tuple[int, int]] = set()  # a timer may come again, until its firing applies
        try:
            while self.due_ns() <= wall_ns and most > 0:
                due = self._pop_slice(wall_ns).items() - taken
                taken |= due
                most -= max(len(due), 1)
                yield from self._fire_slice(dict(due), wall_ns)
                yield from self._writer.propose_draft()
                if self.due_ns() <= wall_ns:
                    yield Wait.NEXT_TURN
        except Damaged:
            self._paused_until_ns = wall_ns + DAMAGE_RETRY_NS
            self._rewind()
        yield from self._writer.propose_draft()

    def retime(self) -> Job:
        """Bring forward the repeating schedules that a step back of the clock left too far off."""
        for count, (seq, due_ns) in enumerate(self._repeats.timers.items(), 1):
            with suppress(ApiError, Damaged):
                if seq in self._repeats.seqs:
                    hdrs = hdr.parse_nats_headers(self._contents.messages.read_one(seq)[1])
                    wall_ns = self._replica.now.wall_ns
                    next_ns = schedules.next_due_ns(hdrs, wall_ns, wall_ns)
                    self._writer.set_next_firing(seq, min(due_ns, next_ns))
            if count % self._slice_size == 0:
                yield from self._writer.propose_draft()
                yield Wait.NEXT_TURN
        yield from self._writer.propose_draft()
        yield Wait.APPLIED
        self._paused_until_ns = 0

    def _rewind(self) -> None:
        self._delays.rewind()
        self._repeats.timers.rewind()

    def _pop_slice(self, wall_ns: int) -> dict[int, int]:
        """Take due schedules of the kind that has waited longer, with when each was due."""
        timers = self._repeats.timers
        if self._delays.soonest_ns <= timers.soonest_ns:
            timers = self._delays
        return timers.pop_due(wall_ns, self._contents.live, self._slice_size)

    def _fire_slice(self, due: dict[int, int], wall_ns: int) -> Job:
        writer, seqs = self._writer, sorted(due)
        while seqs:
            batch = self._contents.messages.read(seqs, self._entry_bytes)
            if not batch.seqs:
                return
            seqs = seqs[seqs.index(batch.seqs[-1]) + 1 :]
            for at, seq in enumerate(batch.seqs):
                schedule = batch.subjects[at], batch.headers[at], batch.payloads[at]
                try:
                    self._fire(seq, schedule, due[seq], wall_ns)
                except RetryLater:
                    fire = partial(self._fire, seq, schedule, due[seq], wall_ns)
                    yield from retrying(fire, writer.propose_draft)
                if writer.room_bytes <= 0:
                    yield from self._propose_full_draft()
            if seqs:
                yield from self._propose_full_draft()

    def _propose_full_draft(self) -> Job:
        """Propose a draft of large messages, and keep few such entries ahead of the commit."""
        yield from self._writer.propose_draft()
        self._full_entries += 1
        yield Wait.NEXT_TURN if self._full_entries % ENTRIES_AHEAD else Wait.APPLIED

    def _fire(
        self, seq: int, schedule: tuple[bytes, bytes, bytes], due_ns: int, wall_ns: int
    ) -> None:
        """Stage a schedule's message and its next time. `schedule` is subject, header and payload.

        Only the last message of its subject counts as a schedule.
        """
        subject, header, payload = schedule
        next_ns = None
        if self._admission.last_seqs.last_of(subject) == seq:
            next_ns = self._stage(subject, header, payload, due_ns, wall_ns)
        if seq in self._repeats.seqs:
            self._writer.set_next_firing(seq, next_ns)

    def _stage(
        self, subject: bytes, header: bytes, payload: bytes, due_ns: int, wall_ns: int
    ) -> int | None:
        """Stage what a schedule publishes, and return when it is next due, if ever."""
        hdrs, next_ns = hdr.parse_nats_headers(header), None
        if schedules.repeats(hdrs):
            try:
                next_ns = schedules.next_due_ns(hdrs, due_ns, wall_ns)
            except ApiError:
                return None  # it has no more times, or this machine lacks its time zone
        if hdr.SCHEDULE_SOURCE in hdrs and (
            sampled := self._admission.last_seqs.last_of(hdrs[hdr.SCHEDULE_SOURCE])
        ):
            if sampled > self._contents.last_seq:
                raise RetryLater
            _, header, payload = self._contents.messages.read_one(sampled)
        header = schedules.fired_header(subject, hdrs, header, next_ns)
        self._admission.stage_scheduled(hdrs[hdr.SCHEDULE_TARGET], header, payload)
        return next_ns
