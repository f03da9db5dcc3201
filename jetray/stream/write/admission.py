"""Judges a write, of one message or an atomic batch, and stages it if it passes.

Every expectation is checked against the stream as it will be just before the write. A write that is
refused, or put off with `RetryLater`, has changed nothing.
"""

from contextlib import suppress

from pyroaring import BitMap64

from jetray.protocol import publish_headers as m
from jetray.protocol.api import errors
from jetray.protocol.api.errors import ApiError
from jetray.protocol.publish_headers import MAX_HEADER_BYTES, NatsHeaders
from jetray.protocol.transforms import Transform
from jetray.replica.machine import ReplicaContext
from jetray.store.errors import Damaged
from jetray.stream.consumers.registry import ConsumerRegistry
from jetray.stream.jobs import RetryLater
from jetray.stream.limits import REPEATING_SCHEDULES, WILDCARD_ROLLUP_SUBJECTS
from jetray.stream.state import dedupe, ttl
from jetray.stream.state.filters import SubjectFilter
from jetray.stream.state.state import StreamState
from jetray.stream.write import schedules
from jetray.stream.write.counters import Counters, CounterTotal, check_increment
from jetray.stream.write.discard_new import check_discard_new
from jetray.stream.write.expected_seq import LastSeqLookup
from jetray.stream.write.incoming import Write
from jetray.stream.write.pending import PendingWrites
from jetray.stream.write.write_meta import add_timers
from jetray.stream.write.writer import StreamWriter

DUPLICATE = b',"duplicate":true'

_SCHEDULING = frozenset((m.SCHEDULE, m.SCHEDULE_NEXT, m.SCHEDULER))
_FORMAL = _SCHEDULING | {m.INCREMENT, m.EXPECTED_STREAM, m.TTL, m.STREAM_SOURCE}
_EXPECTATIONS = frozenset(
    (m.EXPECTED_LAST_SEQ, m.EXPECTED_LAST_ID, m.EXPECTED_SUBJECT_SEQ, m.EXPECTED_SUBJECT)
)
JUDGED = _FORMAL | _EXPECTATIONS | {m.MESSAGE_ID, m.ROLLUP}


class Admission:
    """Applies the stream's config and a write's headers to decide whether the write is stored."""

    def __init__(
        self,
        replica: ReplicaContext,
        state: StreamState,
        registry: ConsumerRegistry,
        pending: PendingWrites,
        writer: StreamWriter,
    ) -> None:
        self._replica = replica
        self._registry = registry
        self._state = state
        self._contents = state.contents
        self._pending = pending
        self._writer = writer
        self.last_seqs = LastSeqLookup(state.contents, pending)
        self._counters = Counters(state.contents, self.last_seqs)
        self._transform: Transform | None = None

    def on_configured(self) -> None:
        rule = self._contents.config.subject_transform
        self._transform = (
            Transform(rule.src, rule.dest, self._replica.random) if rule and rule.dest else None
        )

    def transformed(self, subjects: list[bytes]) -> list[bytes]:
        """Apply the stream's `subject_transform`, once, to subjects that come from outside it."""
        transform = self._transform
        return [transform.apply(each) or each for each in subjects] if transform else subjects

    def check_message(self, header: bytes, payload: bytes) -> None:
        """Refuse a message if the stream is sealed, the disk is full, or the message is too large.

        Every message is checked as it arrives, even in a batch.
        """
        config = self._contents.config
        if config.sealed:
            raise errors.STREAM_SEALED()
        if self._replica.disk_full:
            raise errors.INSUFFICIENT_RESOURCES()
        if 0 <= config.max_msg_size < len(header) + len(payload):
            raise errors.MESSAGE_TOO_LARGE()
        if len(header) > MAX_HEADER_BYTES:
            raise errors.HEADERS_TOO_LARGE()

    def all_pass_check(self, headers: list[bytes], payloads: list[bytes]) -> bool:
        """Whether all the messages surely pass `check_message`. False means: check each one."""
        config = self._contents.config
        if config.sealed or self._replica.disk_full:
            return False
        header_bytes = max(map(len, headers)) if any(headers) else 0
        return header_bytes <= MAX_HEADER_BYTES and (
            config.max_msg_size < 0 or header_bytes + max(map(len, payloads)) <= config.max_msg_size
        )

    @property
    def may_drop(self) -> bool:
        """Whether the stream could acknowledge a message and remove it at once."""
        config = self._contents.config
        return config.retention == "interest" or config.max_bytes > 0

    def check_kept(self, subject: bytes, header: bytes, payload: bytes) -> None:
        """Refuse a message that the stream would remove at once. A dead letter has no other copy."""
        config = self._contents.config
        if config.retention == "interest" and not self._registry.has_consumer(subject):
            raise errors.STORE_FAILED(
                f"stream {config.name} has interest retention and no consumer for"
                f" {subject.decode(errors='replace')}, so it would drop the message"
            )
        if 0 < config.max_bytes < self._contents.size_of_new([subject], [header], [payload]):
            raise errors.STORE_FAILED(
                f"the message is larger than the max_bytes of stream {config.name}"
            )

    def admit(self, write: Write) -> tuple[int, bytes]:
        """Check and stage a published write. Return its last sequence, and any extra ack fields."""
        ids: dict[bytes, int] = {}
        for offset, hdrs in write.parsed.items():
            if not _FORMAL.isdisjoint(hdrs):
                self._check_form(write, offset)
            if m.MESSAGE_ID in hdrs and ids.setdefault(hdrs[m.MESSAGE_ID], offset) != offset:
                raise errors.ATOMIC_DUPLICATE()
        if ids and (seq := self._duplicate_of(write, ids)):
            return seq, DUPLICATE
        rollups: dict[bytes, int] = {}
        for offset, hdrs in write.parsed.items():
            if not _EXPECTATIONS.isdisjoint(hdrs):
                self._check_expectations(hdrs, write, offset)
            if m.ROLLUP in hdrs:
                rollups[self._rollup_subject(hdrs[m.ROLLUP], write.subjects, offset)] = offset
        return self._finish(write, ids, rollups)

    def _finish(
        self, write: Write, ids: dict[bytes, int], rollups: dict[bytes, int]
    ) -> tuple[int, bytes]:
        config, totals = self._contents.config, None
        sweeps = [
            (text, offset) for text, offset in rollups.items() if not SubjectFilter(text).literal
        ]
        if sweeps and self._pending.subjects:
            raise RetryLater  # what it replaces must all have applied, to be doomed
        if config.allow_msg_counter:
            totals = self._counters.add_increments(write)
            for header, total in zip(write.headers, totals, strict=True):
                self.check_message(header, total.payload)
        if config.discard == "new":
            size_bytes = 0
            if config.max_bytes > 0:
                size_bytes = self._contents.size_of_new(
                    write.subjects, write.headers, write.payloads
                )
            check_discard_new(self._contents, self._pending, write.subjects, size_bytes, rollups)
        for text, offset in sweeps:
            self._writer.meta.wildcard_rollups.append((self._pending.last_seq + 1 + offset, text))
            self._pending.mark_for_removal(self._contents.select([text]))
        return self._stage(write, ids, rollups, totals)

    def stage_scheduled(self, target: bytes, header: bytes, payload: bytes) -> None:
        """Stage what a schedule publishes. Its target is transformed like a published subject."""
        hdrs = m.parse_nats_headers(header)
        write = Write(self.transformed([target]), [header], [payload], {0: hdrs})
        self._raise_ttl(write)
        self._stage(write, {}, {write.subjects[0]: 0} if m.ROLLUP in hdrs else {}, None)

    def admit_copy(self, write: Write) -> None:
        """Stage a sourced message unless it is a duplicate. Only limits and counters refuse one."""
        if not self.is_duplicate_copy(write):
            hdrs = write.parsed[0]
            ids = {hdrs[m.MESSAGE_ID]: 0} if m.MESSAGE_ID in hdrs else {}
            self._raise_ttl(write)
            self._finish(write, ids, self.copied_rollups(write.subjects[0], hdrs))

    def is_duplicate_copy(self, write: Write) -> bool:
        message_id = write.parsed[0].get(m.MESSAGE_ID)
        return message_id is not None and self._duplicate_of(write, {message_id: 0}) > 0

    def copied_rollups(self, subject: bytes, hdrs: NatsHeaders) -> dict[bytes, int]:
        """Return what a copied message replaces: its subject, `b""` for all, or nothing.

        A stream that does not allow rollups stores the message, and removes nothing.
        """
        kind = hdrs.get(m.ROLLUP, b"").lower()
        if kind not in (b"sub", b"all") or not self._contents.config.allow_rollup_hdrs:
            return {}
        return {subject if kind == b"sub" else b"": 0}

    def _raise_ttl(self, write: Write) -> None:
        """Raise a TTL to that of delete markers. One that a publish could not have is ignored."""
        if m.TTL in write.parsed[0]:
            with suppress(ApiError):
                ttl.check_ttl(self._contents.config, write, 0)

    def _end_schedule(self, subject: bytes, seq: int) -> None:
        self._writer.meta.rollups.append((seq, subject))
        last_seq = self._pending.last_of(subject) or self._contents.table.last(subject)
        if last_seq < seq:
            self._pending.mark_for_removal(BitMap64([last_seq]))

    def _check_form(self, write: Write, offset: int) -> None:
        config, hdrs = self._contents.config, write.parsed[offset]
        if m.INCREMENT in hdrs:
            check_increment(hdrs, write.payloads[offset], config.allow_msg_counter)
        if m.EXPECTED_STREAM in hdrs and hdrs[m.EXPECTED_STREAM] != config.name.encode():
            raise errors.WRONG_STREAM()
        if m.TTL in hdrs:
            ttl.check_ttl(config, write, offset)
        if m.STREAM_SOURCE in hdrs:
            raise errors.SOURCE_HEADER_NOT_ALLOWED()
        if not _SCHEDULING.isdisjoint(hdrs):
            schedules.check(config, write, offset, self._replica.now.wall_ns)
        if m.SCHEDULE in hdrs and write.subjects[offset] in self.transformed(
            [hdrs[m.SCHEDULE_TARGET]]
        ):
            raise errors.SCHEDULE_TARGET_INVALID()  # its first message would replace it
        if m.SCHEDULER in hdrs:
            self._check_cancels_a_schedule(hdrs[m.SCHEDULER], write, offset)
        if (
            m.SCHEDULE in hdrs
            and schedules.repeats(hdrs)
            and len(self._state.repeats) >= REPEATING_SCHEDULES
            and self._contents.table.last(write.subjects[offset]) not in self._state.repeats
        ):
            raise errors.STORE_FAILED(f"maximum of {REPEATING_SCHEDULES} repeating schedules")

    def _check_cancels_a_schedule(self, subject: bytes, write: Write, offset: int) -> None:
        """Refuse to cancel anything but a schedule, since cancelling purges the subject."""
        earlier = [at for at in range(offset) if write.subjects[at] == subject]
        if earlier:
            header = write.headers[earlier[-1]]
        elif not (seq := self.last_seqs.last_of(subject)):
            return
        elif seq > self._contents.last_seq:
            raise RetryLater
        else:
            try:
                _, header, _ = self._contents.messages.read_one(seq)
            except Damaged:
                raise errors.CLUSTER_UNAVAILABLE() from None
        if m.SCHEDULE not in m.parse_nats_headers(header):
            raise errors.SCHEDULER_INVALID()

    def _duplicate_of(self, write: Write, ids: dict[bytes, int]) -> int:
        """Return the last sequence of the earlier write that this one repeats, or 0."""
        state, in_flight = self._state, self._pending.ids
        window_ns = self._contents.config.duplicate_window
        since_ns = max(state.clock_changes.now_ns(self._replica) - window_ns, state.ids_from_ns)
        seen: list[tuple[int, int, bytes]] = []
        for message_id, offset in ids.items():
            if record := in_flight.get(message_id) or state.ids.get(message_id):
                seq, time_ns = dedupe.seq_and_time(record)
                if state.clock_changes.id_time_ns(seq, time_ns) > since_ns:
                    seen.append((seq - offset, offset, record))
        if not seen:
            return 0
        first_seq, count = seen[0][0], len(write.subjects)
        if write.atomic and not (
            len(seen) == len(ids)
            and all(
                start == first_seq and dedupe.batch_shape(record) == (offset, count, len(ids))
                for start, offset, record in seen
            )
        ):
            raise errors.ATOMIC_DUPLICATE()
        return first_seq + count - 1

    def _check_expectations(self, hdrs: NatsHeaders, write: Write, offset: int) -> None:
        """Check the `Nats-Expected-Last-*` headers, in the order in which nats-server reports them."""
        last_id = self._pending.last_id
        if offset and m.EXPECTED_LAST_ID in hdrs:
            raise errors.ATOMIC_UNSUPPORTED_HEADER(m.EXPECTED_LAST_ID.decode())
        if write.atomic:
            self._check_last_seq(hdrs, offset)
        if m.EXPECTED_SUBJECT_SEQ in hdrs:
            text = hdrs.get(m.EXPECTED_SUBJECT, write.subjects[offset])
            last_seq = self.last_seqs.last_matching(text)
            if m.parse_number(hdrs[m.EXPECTED_SUBJECT_SEQ]) != last_seq:
                raise errors.WRONG_LAST_SEQUENCE(last_seq)
        elif m.EXPECTED_SUBJECT in hdrs:
            raise errors.GUARD_WITHOUT_SEQUENCE()
        if not write.atomic:
            self._check_last_seq(hdrs, offset)
        expected_id = hdrs.get(m.EXPECTED_LAST_ID, last_id)
        if expected_id != last_id and dedupe.digest(expected_id) != last_id:
            shown = b"(erased)" if dedupe.is_digest(last_id) else last_id
            raise errors.WRONG_LAST_MESSAGE_ID(shown.decode(errors="replace"))

    def _check_last_seq(self, hdrs: NatsHeaders, offset: int) -> None:
        if m.EXPECTED_LAST_SEQ in hdrs:
            last_seq = self._pending.last_seq + offset
            if m.parse_number(hdrs[m.EXPECTED_LAST_SEQ]) != last_seq:
                raise errors.WRONG_LAST_SEQUENCE(last_seq)
            if offset:
                raise errors.WRONG_LAST_SEQUENCE_IN_BATCH()

    def _rollup_subject(self, value: bytes, subjects: list[bytes], offset: int) -> bytes:
        """The subject that a rollup replaces, or `b""` for all."""
        if not self._contents.config.allow_rollup_hdrs:
            raise errors.ROLLUP_FAILED("rollup not permitted")
        kind = value.lower().decode(errors="replace")
        if kind not in ("sub", "all"):
            raise errors.ROLLUP_FAILED(f'rollup value invalid: "{kind}"')
        wanted = SubjectFilter(subjects[offset])
        if wanted.literal:
            repeats = subjects.index(subjects[offset]) < offset
        else:
            repeats = any(map(wanted.matches, subjects[:offset]))
        if repeats or (offset and kind == "all"):
            raise errors.ROLLUP_FAILED(f"batch rollup {kind} invalid")
        wild = kind == "sub" and not wanted.literal
        if wild and self._contents.table.count_under(wanted.prefix) > WILDCARD_ROLLUP_SUBJECTS:
            raise errors.ROLLUP_FAILED("rollup subject has too many matches: use a purge")
        return subjects[offset] if kind == "sub" else b""

    def _stage(
        self,
        write: Write,
        ids: dict[bytes, int],
        rollups: dict[bytes, int],
        totals: list[CounterTotal] | None,
    ) -> tuple[int, bytes]:
        pending, writer, count = self._pending, self._writer, len(write.subjects)
        payloads = [total.payload for total in totals] if totals else write.payloads
        first_seq = writer.stage(write.subjects, write.headers, payloads)
        first_ns = pending.last_time_ns - count + 1
        for message_id, offset in ids.items():
            seq, time_ns = first_seq + offset, first_ns + offset
            record = (
                dedupe.batched_record(seq, time_ns, offset, count, len(ids))
                if write.atomic
                else dedupe.single_record(seq, time_ns)
            )
            if self._contents.config.duplicate_window:
                writer.meta.ids[message_id] = pending.ids[message_id] = record
            if offset == count - 1:
                pending.last_id = writer.meta.last_id = message_id
        for subject, offset in rollups.items():
            writer.meta.rollups.append((first_seq + offset, subject))
            if not subject:
                pending.removed_below_seq = first_seq
        config = self._contents.config
        if config.allow_msg_ttl or config.allow_msg_schedules:
            for offset, hdrs in write.parsed.items():
                seq, wall_ns = first_seq + offset, self._replica.now.wall_ns
                if m.TTL in hdrs or m.SCHEDULE in hdrs:
                    add_timers(writer.meta, config, hdrs, seq, first_ns + offset, wall_ns)
                if config.allow_msg_schedules and hdrs.get(m.SCHEDULE_NEXT) == schedules.PURGE:
                    self._end_schedule(hdrs[m.SCHEDULER], seq)
        if not totals:
            return pending.last_seq, b""
        for offset, total in enumerate(totals):
            self._counters.on_staged(write.subjects[offset], first_seq + offset, total)
        return pending.last_seq, b',"val":"%d"' % totals[-1].value
