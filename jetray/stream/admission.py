"""Judges a write, of one message or an atomic batch, and stages it if it passes.

Every expectation is held against the stream as it will be just before the write. A write that is
refused, or put off with `Later`, has changed nothing.
"""

from contextlib import suppress

from pyroaring import BitMap64

from jetray.protocol import errors
from jetray.protocol.errors import ApiError
from jetray.protocol.transforms import Transform
from jetray.replica.machine import Port
from jetray.store.damage import Damaged
from jetray.stream import dedupe, lifetimes, schedules
from jetray.stream import marks as m
from jetray.stream.counters import Counters, Total, check_increment
from jetray.stream.feed_registry import Registry
from jetray.stream.filters import Filter
from jetray.stream.guards import Guards
from jetray.stream.jobs import Later
from jetray.stream.limits import HEADER_BYTES, REPEATING_SCHEDULES, SWEPT_SUBJECTS
from jetray.stream.marks import Marks, Write
from jetray.stream.notes import note_timers
from jetray.stream.pending import Pending
from jetray.stream.room import check_room
from jetray.stream.state import State
from jetray.stream.writer import Writer

DUPLICATE = b',"duplicate":true'

_SCHEDULING = frozenset((m.SCHEDULE, m.SCHEDULE_NEXT, m.SCHEDULER))
_FORMAL = _SCHEDULING | {m.INCREMENT, m.EXPECTED_STREAM, m.TTL, m.STREAM_SOURCE}
_EXPECTATIONS = frozenset(
    (m.EXPECTED_LAST_SEQ, m.EXPECTED_LAST_ID, m.EXPECTED_SUBJECT_SEQ, m.EXPECTED_SUBJECT)
)
JUDGED = _FORMAL | _EXPECTATIONS | {m.MESSAGE_ID, m.ROLLUP}


class Admission:
    def __init__(
        self, port: Port, state: State, registry: Registry, pending: Pending, writer: Writer
    ) -> None:
        self._port = port
        self._registry = registry
        self._state = state
        self._contents = state.contents
        self._pending = pending
        self._writer = writer
        self.guards = Guards(state.contents, pending)
        self._counters = Counters(state.contents, self.guards)
        self._transform: Transform | None = None

    def configured(self) -> None:
        rule = self._contents.config.subject_transform
        self._transform = (
            Transform(rule.src, rule.dest, self._port.random) if rule and rule.dest else None
        )

    def transformed(self, subjects: list[bytes]) -> list[bytes]:
        """Apply the stream's `subject_transform`, once, to subjects that come from outside it."""
        transform = self._transform
        return [transform.apply(each) or each for each in subjects] if transform else subjects

    def screen(self, header: bytes, payload: bytes) -> None:
        """The checks that a message meets as it arrives, even in a batch."""
        config = self._contents.config
        if config.sealed:
            raise errors.STREAM_SEALED()
        if self._port.full:
            raise errors.INSUFFICIENT_RESOURCES()
        if 0 <= config.max_msg_size < len(header) + len(payload):
            raise errors.MESSAGE_TOO_LARGE()
        if len(header) > HEADER_BYTES:
            raise errors.HEADERS_TOO_LARGE()

    def all_pass_screen(self, headers: list[bytes], payloads: list[bytes]) -> bool:
        """Whole columns at once. False may only mean that each needs a closer look."""
        config = self._contents.config
        if config.sealed or self._port.full:
            return False
        header_bytes = max(map(len, headers)) if any(headers) else 0
        return header_bytes <= HEADER_BYTES and (
            config.max_msg_size < 0 or header_bytes + max(map(len, payloads)) <= config.max_msg_size
        )

    @property
    def may_drop(self) -> bool:
        """Whether the stream could acknowledge a message and remove it at once."""
        config = self._contents.config
        return config.retention == "interest" or config.max_bytes > 0

    def check_kept(self, subject: bytes, header: bytes, payload: bytes) -> None:
        """Refuse a message that would be removed at once. It is for one that has no other copy."""
        config = self._contents.config
        if config.retention == "interest" and not self._registry.has_consumer(subject):
            raise errors.STORE_FAILED(
                f"stream {config.name} has interest retention and no consumer for"
                f" {subject.decode(errors='replace')}, so it would drop the message"
            )
        if 0 < config.max_bytes < self._contents.charge_for([subject], [header], [payload]):
            raise errors.STORE_FAILED(
                f"the message is larger than the max_bytes of stream {config.name}"
            )

    def admit(self, write: Write) -> tuple[int, bytes]:
        """Returns the last sequence, and any further fields of the ack."""
        ids: dict[bytes, int] = {}
        for place, marks in write.marked.items():
            if not _FORMAL.isdisjoint(marks):
                self._check_form(write, place)
            if m.MESSAGE_ID in marks and ids.setdefault(marks[m.MESSAGE_ID], place) != place:
                raise errors.ATOMIC_DUPLICATE()
        if ids and (seq := self._stored_before(write, ids)):
            return seq, DUPLICATE
        rollups: dict[bytes, int] = {}
        for place, marks in write.marked.items():
            if not _EXPECTATIONS.isdisjoint(marks):
                self._check_expectations(marks, write, place)
            if m.ROLLUP in marks:
                rollups[self._rolled_up(marks[m.ROLLUP], write.subjects, place)] = place
        return self._finish(write, ids, rollups)

    def _finish(
        self, write: Write, ids: dict[bytes, int], rollups: dict[bytes, int]
    ) -> tuple[int, bytes]:
        config, totals = self._contents.config, None
        sweeps = [(text, place) for text, place in rollups.items() if not Filter(text).literal]
        if sweeps and self._pending.subjects:
            raise Later  # what it replaces must all have applied, to be doomed
        if config.allow_msg_counter:
            totals = self._counters.count(write)
            for header, total in zip(write.headers, totals, strict=True):
                self.screen(header, total.payload)
        if config.discard == "new":
            size_bytes = 0
            if config.max_bytes > 0:
                size_bytes = self._contents.charge_for(
                    write.subjects, write.headers, write.payloads
                )
            check_room(self._contents, self._pending, write.subjects, size_bytes, rollups)
        for text, place in sweeps:
            self._writer.note.sweeps.append((self._pending.last_seq + 1 + place, text))
            self._pending.doom(self._contents.select([text]))
        return self._stage(write, ids, rollups, totals)

    def store_scheduled(self, target: bytes, header: bytes, payload: bytes) -> None:
        """Stage what a schedule publishes. Its target is transformed like a published subject."""
        marks = m.read_marks(header)
        write = Write(self.transformed([target]), [header], [payload], {0: marks})
        self._raise_ttl(write)
        self._stage(write, {}, {write.subjects[0]: 0} if m.ROLLUP in marks else {}, None)

    def admit_copy(self, write: Write) -> None:
        """Stage a sourced message unless it is a duplicate. Only limits and counters refuse one."""
        if not self.is_duplicate_copy(write):
            marks = write.marked[0]
            ids = {marks[m.MESSAGE_ID]: 0} if m.MESSAGE_ID in marks else {}
            self._raise_ttl(write)
            self._finish(write, ids, self.copied_rollups(write.subjects[0], marks))

    def is_duplicate_copy(self, write: Write) -> bool:
        message_id = write.marked[0].get(m.MESSAGE_ID)
        return message_id is not None and self._stored_before(write, {message_id: 0}) > 0

    def copied_rollups(self, subject: bytes, marks: Marks) -> dict[bytes, int]:
        """What a copied message replaces: its subject, `b""` for all, or nothing.

        A stream that does not allow rollups stores the message, and removes nothing.
        """
        kind = marks.get(m.ROLLUP, b"").lower()
        if kind not in (b"sub", b"all") or not self._contents.config.allow_rollup_hdrs:
            return {}
        return {subject if kind == b"sub" else b"": 0}

    def _raise_ttl(self, write: Write) -> None:
        """Raise a TTL to that of delete markers. One that a publish could not have is ignored."""
        if m.TTL in write.marked[0]:
            with suppress(ApiError):
                lifetimes.check_ttl(self._contents.config, write, 0)

    def _end_schedule(self, subject: bytes, seq: int) -> None:
        self._writer.note.rollups.append((seq, subject))
        last_seq = self._pending.last_of(subject) or self._contents.table.last(subject)
        if last_seq < seq:
            self._pending.doom(BitMap64([last_seq]))

    def _check_form(self, write: Write, place: int) -> None:
        config, marks = self._contents.config, write.marked[place]
        if m.INCREMENT in marks:
            check_increment(marks, write.payloads[place], config.allow_msg_counter)
        if m.EXPECTED_STREAM in marks and marks[m.EXPECTED_STREAM] != config.name.encode():
            raise errors.WRONG_STREAM()
        if m.TTL in marks:
            lifetimes.check_ttl(config, write, place)
        if m.STREAM_SOURCE in marks:
            raise errors.SOURCE_HEADER_NOT_ALLOWED()
        if not _SCHEDULING.isdisjoint(marks):
            schedules.check(config, write, place, self._port.now.wall_ns)
        if m.SCHEDULE in marks and write.subjects[place] in self.transformed(
            [marks[m.SCHEDULE_TARGET]]
        ):
            raise errors.SCHEDULE_TARGET_INVALID()  # its first message would replace it
        if m.SCHEDULER in marks:
            self._check_cancels_a_schedule(marks[m.SCHEDULER], write, place)
        if (
            m.SCHEDULE in marks
            and schedules.repeats(marks)
            and len(self._state.repeats) >= REPEATING_SCHEDULES
            and self._contents.table.last(write.subjects[place]) not in self._state.repeats
        ):
            raise errors.STORE_FAILED(f"maximum of {REPEATING_SCHEDULES} repeating schedules")

    def _check_cancels_a_schedule(self, subject: bytes, write: Write, place: int) -> None:
        """Cancelling purges the subject, so it must not reach any other kind of message."""
        earlier = [at for at in range(place) if write.subjects[at] == subject]
        if earlier:
            header = write.headers[earlier[-1]]
        elif not (seq := self.guards.last_of(subject)):
            return
        elif seq > self._contents.last_seq:
            raise Later
        else:
            try:
                _, header, _ = self._contents.messages.read_one(seq)
            except Damaged:
                raise errors.CLUSTER_UNAVAILABLE() from None
        if m.SCHEDULE not in m.read_marks(header):
            raise errors.SCHEDULER_INVALID()

    def _stored_before(self, write: Write, ids: dict[bytes, int]) -> int:
        """The last sequence of the same write, if it is being sent again, or else 0."""
        state, in_flight = self._state, self._pending.ids
        window_ns = self._contents.config.duplicate_window
        since_ns = max(state.clock_changes.now_ns(self._port) - window_ns, state.ids_from_ns)
        seen: list[tuple[int, int, bytes]] = []
        for message_id, place in ids.items():
            if record := in_flight.get(message_id) or state.ids.get(message_id):
                seq, time_ns = dedupe.seq_and_time(record)
                if state.clock_changes.id_time_ns(seq, time_ns) > since_ns:
                    seen.append((seq - place, place, record))
        if not seen:
            return 0
        first_seq, count = seen[0][0], len(write.subjects)
        if write.atomic and not (
            len(seen) == len(ids)
            and all(
                start == first_seq and dedupe.batch_shape(record) == (place, count, len(ids))
                for start, place, record in seen
            )
        ):
            raise errors.ATOMIC_DUPLICATE()
        return first_seq + count - 1

    def _check_expectations(self, marks: Marks, write: Write, place: int) -> None:
        """Of two that fail, the one reported is the one that nats-server reports."""
        last_id = self._pending.last_id
        if place and m.EXPECTED_LAST_ID in marks:
            raise errors.ATOMIC_UNSUPPORTED_HEADER(m.EXPECTED_LAST_ID.decode())
        if write.atomic:
            self._check_last_seq(marks, place)
        if m.EXPECTED_SUBJECT_SEQ in marks:
            text = marks.get(m.EXPECTED_SUBJECT, write.subjects[place])
            last_seq = self.guards.last_matching(text)
            if m.number(marks[m.EXPECTED_SUBJECT_SEQ]) != last_seq:
                raise errors.WRONG_LAST_SEQUENCE(last_seq)
        elif m.EXPECTED_SUBJECT in marks:
            raise errors.GUARD_WITHOUT_SEQUENCE()
        if not write.atomic:
            self._check_last_seq(marks, place)
        expected_id = marks.get(m.EXPECTED_LAST_ID, last_id)
        if expected_id != last_id and dedupe.digest(expected_id) != last_id:
            shown = b"(erased)" if dedupe.is_digest(last_id) else last_id
            raise errors.WRONG_LAST_MESSAGE_ID(shown.decode(errors="replace"))

    def _check_last_seq(self, marks: Marks, place: int) -> None:
        if m.EXPECTED_LAST_SEQ in marks:
            last_seq = self._pending.last_seq + place
            if m.number(marks[m.EXPECTED_LAST_SEQ]) != last_seq:
                raise errors.WRONG_LAST_SEQUENCE(last_seq)
            if place:
                raise errors.WRONG_LAST_SEQUENCE_IN_BATCH()

    def _rolled_up(self, value: bytes, subjects: list[bytes], place: int) -> bytes:
        """The subject that a rollup replaces, or `b""` for all."""
        if not self._contents.config.allow_rollup_hdrs:
            raise errors.ROLLUP_FAILED("rollup not permitted")
        kind = value.lower().decode(errors="replace")
        if kind not in ("sub", "all"):
            raise errors.ROLLUP_FAILED(f'rollup value invalid: "{kind}"')
        wanted = Filter(subjects[place])
        if wanted.literal:
            repeats = subjects.index(subjects[place]) < place
        else:
            repeats = any(map(wanted.matches, subjects[:place]))
        if repeats or (place and kind == "all"):
            raise errors.ROLLUP_FAILED(f"batch rollup {kind} invalid")
        wild = kind == "sub" and not wanted.literal
        if wild and self._contents.table.breadth(wanted.prefix) > SWEPT_SUBJECTS:
            raise errors.ROLLUP_FAILED("rollup subject has too many matches: use a purge")
        return subjects[place] if kind == "sub" else b""

    def _stage(
        self,
        write: Write,
        ids: dict[bytes, int],
        rollups: dict[bytes, int],
        totals: list[Total] | None,
    ) -> tuple[int, bytes]:
        pending, writer, count = self._pending, self._writer, len(write.subjects)
        payloads = [total.payload for total in totals] if totals else write.payloads
        first_seq = writer.stage(write.subjects, write.headers, payloads)
        first_ns = pending.last_time_ns - count + 1
        for message_id, place in ids.items():
            seq, time_ns = first_seq + place, first_ns + place
            record = (
                dedupe.batched_record(seq, time_ns, place, count, len(ids))
                if write.atomic
                else dedupe.single_record(seq, time_ns)
            )
            if self._contents.config.duplicate_window:
                writer.note.ids[message_id] = pending.ids[message_id] = record
            if place == count - 1:
                pending.last_id = writer.note.last_id = message_id
        for subject, place in rollups.items():
            writer.note.rollups.append((first_seq + place, subject))
            if not subject:
                pending.cut_seq = first_seq
        config = self._contents.config
        if config.allow_msg_ttl or config.allow_msg_schedules:
            for place, marks in write.marked.items():
                seq, wall_ns = first_seq + place, self._port.now.wall_ns
                if m.TTL in marks or m.SCHEDULE in marks:
                    note_timers(writer.note, config, marks, seq, first_ns + place, wall_ns)
                if config.allow_msg_schedules and marks.get(m.SCHEDULE_NEXT) == schedules.PURGE:
                    self._end_schedule(marks[m.SCHEDULER], seq)
        if not totals:
            return pending.last_seq, b""
        for place, total in enumerate(totals):
            self._counters.staged(write.subjects[place], first_seq + place, total)
        return pending.last_seq, b',"val":"%d"' % totals[-1].value
