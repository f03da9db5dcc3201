"""The one set of rules that decides whether a stream stores a message.

Publishes, batches, sources, mirrors and replays all pass through here. A write is judged against
the stream as it will be once the pending writes apply. One that is refused, or put off with
`RetryLater`, has changed nothing.

`admit` has the rules in order: headers, duplicates, expectations, rollups, counters, discard-new.
"""

from contextlib import suppress
from typing import Final

from jetray.protocol import publish_headers as hdr
from jetray.protocol.api import errors
from jetray.protocol.api.errors import ApiError
from jetray.protocol.transforms import Transform
from jetray.stream.context import StreamContext
from jetray.stream.jobs import RetryLater
from jetray.stream.state import dedupe
from jetray.stream.state.contents import Columns
from jetray.stream.state.subjects.filters import SubjectFilter
from jetray.stream.stored_subjects import own_transform
from jetray.stream.write import schedules
from jetray.stream.write.counters import Counters
from jetray.stream.write.discard_new import DiscardNew
from jetray.stream.write.header_rules import AFTER_DEDUPE, BEFORE_DEDUPE, HeaderRules
from jetray.stream.write.incoming import Write, single_write
from jetray.stream.write.write_meta import copied_rollups
from jetray.stream.write.writer import StreamWriter

DUPLICATE: Final = b',"duplicate":true'

_CHECKED_BEFORE: Final = {name for names, _ in BEFORE_DEDUPE for name in names}
_CHECKED_AFTER: Final = {name for names, _ in AFTER_DEDUPE for name in names}
# A message with none of these headers needs no parsing to be admitted.
JUDGED: Final = _CHECKED_BEFORE | _CHECKED_AFTER | {hdr.MESSAGE_ID, hdr.ROLLUP}

Offsets = dict[bytes, int]  # a message id, or a subject to roll up: the offset of its message


class Admission:
    """Judges writes by the stream's config and their headers, and stages those that pass."""

    def __init__(self, stream: StreamContext, writer: StreamWriter) -> None:
        self._replica, self._state, self._contents = stream.replica, stream.state, stream.contents
        self._pending = writer.pending
        self._rules = HeaderRules(stream, writer.pending, self.transformed)
        self._transform: Transform | None = None
        self.writer = writer
        self.last_seqs = self._rules.last_seqs
        self.discard_new = DiscardNew(stream.contents, writer.pending)
        self._counters = Counters(stream.contents, self.last_seqs)

    def on_configured(self) -> None:
        self._transform = own_transform(self._contents.config, self._replica.random)

    def transformed(self, subjects: list[bytes]) -> list[bytes]:
        """Apply the stream's `subject_transform`, once, to subjects that come from outside it."""
        transform = self._transform
        return [transform.apply(each) or each for each in subjects] if transform else subjects

    def check_message(self, header: bytes, payload: bytes) -> None:
        """Refuse a message if the stream is sealed, a node is full, or the message is too large.

        Every message is checked as it arrives, even in a batch.
        """
        config = self._contents.config
        if config.sealed:
            raise errors.STREAM_SEALED()
        if self._replica.refuses_messages:
            raise errors.INSUFFICIENT_RESOURCES(
                "the disk is full" if self._replica.disk_full else "at the memory or storage limit"
            )
        if 0 <= config.max_msg_size < len(header) + len(payload):
            raise errors.MESSAGE_TOO_LARGE()
        if len(header) > hdr.MAX_HEADER_BYTES:
            raise errors.HEADERS_TOO_LARGE()

    def all_pass_check(self, headers: list[bytes], payloads: list[bytes]) -> bool:
        """Whether the largest header and payload together pass `check_message`, so that all do."""
        header = _longest(headers)
        payload = _longest(payloads) if self._contents.config.max_msg_size >= 0 else b""
        try:
            self.check_message(header, payload)
        except ApiError:
            return False
        return True

    def all_fit(self, messages: Columns) -> bool:
        """Whether copied messages, taken as one write, pass `check_message` and discard-new now."""
        try:
            if self._contents.config.discard == "new":
                self.discard_new.check(messages)
        except (ApiError, RetryLater):
            return False
        return self.all_pass_check(messages.headers, messages.payloads)

    @property
    def may_drop(self) -> bool:
        """Whether `check_kept` can refuse anything."""
        config = self._contents.config
        return config.retention == "interest" or config.max_bytes > 0

    def check_kept(self, subject: bytes, header: bytes, payload: bytes) -> None:
        """Refuse a message that would be removed at once. A dead letter has no other copy."""
        config, alone = self._contents.config, Write([subject], [header], [payload], {})
        if config.retention == "interest" and not self._state.registry.has_consumer(subject):
            raise errors.STORE_FAILED(
                f"stream {config.name} has interest retention and no consumer for"
                f" {subject.decode(errors='replace')}, so it would drop the message"
            )
        if 0 < config.max_bytes < self._contents.size_of_new(alone):
            reason = f"the message is larger than the max_bytes of stream {config.name}"
            raise errors.STORE_FAILED(reason)

    def admit(self, write: Write) -> tuple[int, bytes]:
        """Judge and stage a published write. Return its last sequence, and any extra ack fields."""
        ids: Offsets = {}
        for offset, hdrs in write.parsed.items():
            if not _CHECKED_BEFORE.isdisjoint(hdrs):
                self._rules.check(BEFORE_DEDUPE, write, offset)
            if hdr.MESSAGE_ID in hdrs and ids.setdefault(hdrs[hdr.MESSAGE_ID], offset) != offset:
                raise errors.ATOMIC_DUPLICATE()
        if ids and (seq := self._duplicate_of(write, ids)):
            return seq, DUPLICATE
        rollups: Offsets = {}
        for offset, hdrs in write.parsed.items():
            if not _CHECKED_AFTER.isdisjoint(hdrs):
                self._rules.check(AFTER_DEDUPE, write, offset)
            if hdr.ROLLUP in hdrs:
                rollups[self._rules.rollup_subject(write, offset)] = offset
        return self._count_and_stage(write, ids, rollups)

    def admit_plain(self, span: Write, ids: Offsets) -> int:
        """Stage messages with no judged header but unseen `ids`, and return the first sequence.

        This avoids judging each message alone. Unless `admit` would surely store each one, it
        changes nothing and returns 0.
        """
        config = self._contents.config
        if (
            config.allow_msg_counter
            or not self.all_pass_check(span.headers, span.payloads)
            or (config.discard == "new" and not self.discard_new.each_surely_fits(span))
            or (self.evicts_by_size and self._over_limit(self._contents.size_of_new(span)))
        ):
            return 0
        first_seq = self.writer.stage(span)
        if ids:
            self.writer.add_ids(span, ids)
        return first_seq

    def has_seen(self, message_id: bytes) -> bool:
        """Whether there is a record of the id, however old."""
        return message_id in self._pending.ids or self._state.ids.get(message_id) is not None

    @property
    def evicts_by_size(self) -> bool:
        """Whether a message that replaces another on its subject can change what is evicted."""
        config = self._contents.config
        return config.max_bytes > 0 and config.max_msgs_per_subject > 0 and config.discard == "old"

    def needs_own_entry(self, write: Write) -> bool:
        """Whether a write may free room, which would undo evictions that the draft calls for.

        A stream's limits are enforced once for each entry, after its rollups and replacements.
        """
        contents, config = self._contents, self._contents.config
        if config.discard == "new" or not self._over_limit(0):
            return False
        for hdrs in write.parsed.values():
            if hdr.ROLLUP in hdrs or hdr.SCHEDULE_NEXT in hdrs:
                return True
        if not self.evicts_by_size:
            return False
        subject, limit = write.subjects[0], config.max_msgs_per_subject
        return (
            write.atomic or contents.table.count(subject) + self._pending.count_of(subject) >= limit
        )

    def admit_copy(self, write: Write) -> None:
        """Stage a sourced message unless it is a duplicate. Only limits and counters refuse one."""
        if not self.is_duplicate_copy(write):
            hdrs = write.parsed[0]
            ids = {hdrs[hdr.MESSAGE_ID]: 0} if hdr.MESSAGE_ID in hdrs else {}
            self._raise_ttl(write)
            rollups = copied_rollups(self._contents.config, write.subjects[0], hdrs)
            self._count_and_stage(write, ids, rollups)

    def is_duplicate_copy(self, write: Write) -> bool:
        message_id = write.parsed[0].get(hdr.MESSAGE_ID)
        return message_id is not None and self._duplicate_of(write, {message_id: 0}) > 0

    def stage_scheduled(self, target: bytes, header: bytes, payload: bytes) -> None:
        """Stage what a schedule publishes. Its target is transformed like a published subject."""
        write = single_write(self.transformed([target])[0], header, payload)
        self._raise_ttl(write)
        self._stage(write, {}, {write.subjects[0]: 0} if hdr.ROLLUP in write.parsed[0] else {})

    def _raise_ttl(self, write: Write) -> None:
        """Raise a TTL to that of delete markers. One that a publish could not have is ignored."""
        if hdr.TTL in write.parsed[0]:
            with suppress(ApiError):
                self._rules.check_ttl(write, 0)

    def _over_limit(self, more_bytes: int) -> bool:
        """Whether the pending writes may take the stream past `max_msgs` or `max_bytes`."""
        contents, pending, config = self._contents, self._pending, self._contents.config
        return (
            0 < config.max_msgs < contents.count + len(pending.subjects)
            or 0 < config.max_bytes < contents.size_bytes + pending.size_bytes + more_bytes
        )

    def _duplicate_of(self, write: Write, ids: Offsets) -> int:
        """Return the last sequence of the earlier write that this one repeats, or 0."""
        state, pending_ids = self._state, self._pending.ids
        window_ns = self._contents.config.duplicate_window
        since_ns = max(state.clock_changes.now_ns(self._replica) - window_ns, state.ids_from_ns)
        seen: list[tuple[int, tuple[int, ...], int]] = []
        for message_id, offset in ids.items():
            if record := pending_ids.get(message_id) or state.ids.get(message_id):
                seq, time_ns = dedupe.seq_and_time(record)
                if state.clock_changes.id_time_ns(seq, time_ns) > since_ns:
                    seen.append((seq - offset, dedupe.batch_shape(record), offset))
        if not seen:
            return 0
        first_seq, count = seen[0][0], len(write.subjects)
        # An atomic batch is a duplicate only if all of it was stored before, as one batch.
        if write.atomic and seen != [(first_seq, (at, count, len(ids)), at) for at in ids.values()]:
            raise errors.ATOMIC_DUPLICATE()
        return first_seq + count - 1

    def _count_and_stage(self, write: Write, ids: Offsets, rollups: Offsets) -> tuple[int, bytes]:
        """Apply the last rules, which published and sourced messages share, and stage the write."""
        config = self._contents.config
        wildcards = [text for text in rollups if not SubjectFilter(text).literal] if rollups else []
        if wildcards and self._pending.subjects:
            raise RetryLater  # a wildcard finds only the messages that have applied
        totals = None
        if config.allow_msg_counter:
            totals = self._counters.add_increments(write)
            for header, total in zip(write.headers, totals, strict=True):
                self.check_message(header, total.payload)
        if config.discard == "new":
            self.discard_new.check(write, rollups)
        for text in wildcards:
            self.writer.add_wildcard_rollup(self._pending.last_seq + 1 + rollups[text], text)
        if not totals:
            return self._stage(write, ids, rollups), b""
        write.payloads = [total.payload for total in totals]
        last_seq = self._stage(write, ids, rollups)
        self._counters.on_staged(write.subjects, last_seq, totals)
        return last_seq, b',"val":"%d"' % totals[-1].value

    def _stage(self, write: Write, ids: Offsets, rollups: Offsets) -> int:
        """Add the write and its metadata to the draft, and return its last sequence."""
        writer, config = self.writer, self._contents.config
        first_seq = writer.stage(write)
        if ids:
            writer.add_ids(write, ids)
        for subject, offset in rollups.items():
            writer.add_rollup(first_seq + offset, subject)
        if config.allow_msg_ttl or config.allow_msg_schedules:
            for offset, hdrs in write.parsed.items():
                if hdr.TTL in hdrs or hdr.SCHEDULE in hdrs:
                    writer.add_timers(first_seq + offset, hdrs)
                if config.allow_msg_schedules and hdrs.get(hdr.SCHEDULE_NEXT) == schedules.PURGE:
                    writer.end_schedule(first_seq + offset, hdrs[hdr.SCHEDULER])
        return self._pending.last_seq


def _longest(column: list[bytes]) -> bytes:
    longest = b""
    for value in column:
        if len(value) > len(longest):
            longest = value
    return longest
