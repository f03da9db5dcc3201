"""What each `Nats-*` header of a publish requires, as two tables at the end of this file.

To add a header, write a rule and give it a row. A rule may refuse the write, raise `RetryLater`, or
set a header on it, and must be safe to run again. It never stages anything. No fast path needs to
know: they leave every message that has a header from these tables to `Admission.admit`.

Only headers whose names begin with `Nats-` are parsed, so only those can have a rule.
"""

from collections.abc import Callable

from jetray.protocol import publish_headers as hdr
from jetray.protocol.api import errors
from jetray.stream.context import StreamContext
from jetray.stream.jobs import RetryLater
from jetray.stream.limits import REPEATING_SCHEDULES, WILDCARD_ROLLUP_SUBJECTS
from jetray.stream.state import dedupe
from jetray.stream.state.subjects.filters import SubjectFilter
from jetray.stream.state.ttl import SECOND_NS, ttl_s
from jetray.stream.write import schedules
from jetray.stream.write.counters import check_increment
from jetray.stream.write.expected_seq import LastSeqLookup
from jetray.stream.write.incoming import Write
from jetray.stream.write.pending import PendingWrites

Rules = list[tuple[set[bytes], Callable[["HeaderRules", Write, int], None]]]


class HeaderRules:
    """Checks the headers of the message at one offset of a write, against the pending state."""

    def __init__(
        self,
        stream: StreamContext,
        pending: PendingWrites,
        transformed: Callable[[list[bytes]], list[bytes]],
    ) -> None:
        self.last_seqs = LastSeqLookup(stream.contents, pending)
        self._stream, self._contents = stream, stream.contents
        self._pending = pending
        self._transformed = transformed

    def check(self, rules: Rules, write: Write, offset: int) -> None:
        """Run, in order, each of the rules that one of the message's headers calls for."""
        hdrs = write.parsed[offset]
        for names, rule in rules:
            if not names.isdisjoint(hdrs):
                rule(self, write, offset)

    def check_ttl(self, write: Write, offset: int) -> None:
        """Refuse an invalid TTL, and raise a short one to the TTL of delete markers.

        Otherwise an older message of the subject could outlive the marker.
        """
        config, seconds = self._contents.config, ttl_s(write.parsed[offset][hdr.TTL])
        if not config.allow_msg_ttl:
            raise errors.MESSAGE_TTL_DISABLED()
        if not seconds:
            raise errors.MESSAGE_TTL_INVALID()
        least = config.subject_delete_marker_ttl // SECOND_NS
        if 0 < seconds < least and config.max_msgs_per_subject != 1:
            write.set_header(offset, hdr.TTL, b"%d" % least)

    def rollup_subject(self, write: Write, offset: int) -> bytes:
        """Check a `Nats-Rollup`, and return the subject that it replaces, or `b""` for all."""
        if not self._contents.config.allow_rollup_hdrs:
            raise errors.ROLLUP_FAILED("rollup not permitted")
        kind = write.parsed[offset][hdr.ROLLUP].lower().decode(errors="replace")
        if kind not in ("sub", "all"):
            raise errors.ROLLUP_FAILED(f'rollup value invalid: "{kind}"')
        subjects, wanted = write.subjects, SubjectFilter(write.subjects[offset])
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

    def _check_increment(self, write: Write, offset: int) -> None:
        allowed = self._contents.config.allow_msg_counter
        check_increment(write.parsed[offset], write.payloads[offset], allowed)

    def _check_stream_name(self, write: Write, offset: int) -> None:
        if write.parsed[offset][hdr.EXPECTED_STREAM] != self._contents.config.name.encode():
            raise errors.WRONG_STREAM()

    def _refuse_source_header(self, write: Write, offset: int) -> None:
        raise errors.SOURCE_HEADER_NOT_ALLOWED()

    def _check_scheduling(self, write: Write, offset: int) -> None:
        hdrs, subject = write.parsed[offset], write.subjects[offset]
        schedules.check(self._contents.config, write, offset, self._stream.replica.now.wall_ns)
        if hdr.SCHEDULE in hdrs and subject in self._transformed([hdrs[hdr.SCHEDULE_TARGET]]):
            raise errors.SCHEDULE_TARGET_INVALID()  # its first message would replace it

    def _check_cancels_a_schedule(self, write: Write, offset: int) -> None:
        """Refuse to cancel anything but a schedule, since cancelling purges the subject."""
        subject = write.parsed[offset][hdr.SCHEDULER]
        if earlier := [at for at in range(offset) if write.subjects[at] == subject]:
            header = write.headers[earlier[-1]]
        elif not (seq := self.last_seqs.last_of(subject)):
            return
        elif seq > self._contents.last_seq:
            raise RetryLater
        else:
            header, _ = self.last_seqs.read(seq)
        if hdr.SCHEDULE not in hdr.parse_nats_headers(header):
            raise errors.SCHEDULER_INVALID()

    def _check_schedule_count(self, write: Write, offset: int) -> None:
        repeats = self._stream.state.repeats.seqs
        full = schedules.repeats(write.parsed[offset]) and len(repeats) >= REPEATING_SCHEDULES
        if full and self._contents.table.last(write.subjects[offset]) not in repeats:
            raise errors.STORE_FAILED(f"maximum of {REPEATING_SCHEDULES} repeating schedules")

    def _check_expectations(self, write: Write, offset: int) -> None:
        """Check the `Nats-Expected-Last-*` headers, in the order in which nats-server does."""
        hdrs, last_id = write.parsed[offset], self._pending.last_id
        if offset and hdr.EXPECTED_LAST_ID in hdrs:
            raise errors.ATOMIC_UNSUPPORTED_HEADER(hdr.EXPECTED_LAST_ID.decode())
        if write.atomic and hdr.EXPECTED_LAST_SEQ in hdrs:
            self._check_last_seq(hdrs[hdr.EXPECTED_LAST_SEQ], offset)
        if hdr.EXPECTED_SUBJECT_SEQ in hdrs:
            text = hdrs.get(hdr.EXPECTED_SUBJECT, write.subjects[offset])
            last_seq = self.last_seqs.last_matching(text)
            if hdr.parse_number(hdrs[hdr.EXPECTED_SUBJECT_SEQ]) != last_seq:
                raise errors.WRONG_LAST_SEQUENCE(last_seq)
        elif hdr.EXPECTED_SUBJECT in hdrs:
            raise errors.GUARD_WITHOUT_SEQUENCE()
        if not write.atomic and hdr.EXPECTED_LAST_SEQ in hdrs:
            self._check_last_seq(hdrs[hdr.EXPECTED_LAST_SEQ], offset)
        expected_id = hdrs.get(hdr.EXPECTED_LAST_ID, last_id)
        if expected_id != last_id and dedupe.digest(expected_id) != last_id:
            shown = b"(erased)" if dedupe.is_digest(last_id) else last_id
            raise errors.WRONG_LAST_MESSAGE_ID(shown.decode(errors="replace"))

    def _check_last_seq(self, expected: bytes, offset: int) -> None:
        last_seq = self._pending.last_seq + offset
        if hdr.parse_number(expected) != last_seq:
            raise errors.WRONG_LAST_SEQUENCE(last_seq)
        if offset:
            raise errors.WRONG_LAST_SEQUENCE_IN_BATCH()


# These run first, so they refuse even a duplicate. Of two that fail, the earlier is reported.
BEFORE_DEDUPE: Rules = [
    ({hdr.INCREMENT}, HeaderRules._check_increment),
    ({hdr.EXPECTED_STREAM}, HeaderRules._check_stream_name),
    ({hdr.TTL}, HeaderRules.check_ttl),
    ({hdr.STREAM_SOURCE}, HeaderRules._refuse_source_header),
    ({hdr.SCHEDULE, hdr.SCHEDULE_NEXT, hdr.SCHEDULER}, HeaderRules._check_scheduling),
    ({hdr.SCHEDULER}, HeaderRules._check_cancels_a_schedule),
    ({hdr.SCHEDULE}, HeaderRules._check_schedule_count),
]
# These are skipped for a duplicate, whose first copy has changed the state that they look at.
AFTER_DEDUPE: Rules = [({*hdr.EXPECTED_LAST}, HeaderRules._check_expectations)]
