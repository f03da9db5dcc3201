"""The fast path for publishes: a whole frame is checked and staged by column.

It takes only frames that `Admission` would accept entirely, with the same result, and leaves any
other frame untouched.
"""

import re

from jetray.protocol import publish_headers as m
from jetray.protocol.api import dead_letters
from jetray.stream.limits import BATCH_ID_BYTES
from jetray.stream.publish.atomic import AtomicBatches, batch_fields
from jetray.stream.publish.fast_ingest import SUFFIX
from jetray.stream.state.dedupe import single_record
from jetray.stream.state.state import StreamState
from jetray.stream.write.admission import Admission
from jetray.stream.write.pending import PendingWrites
from jetray.stream.write.writer import StreamWriter
from jetray.wire.gateway import Publishes

_SCAN_RATIO = 64  # subjects in flight that are worth scanning, for each message of a frame


_FIRST = re.compile(
    rb"(NATS/1\.0\r\n%b: ([!-~]{1,%d})\r\n%b: )1\r\n\r\n"
    % (m.BATCH_ID, BATCH_ID_BYTES, m.BATCH_SEQ)
)
_NUMERALS = [b"%d" % number for number in range(1, 1001)]


class FastPath:
    """Stages a frame of plain messages, or one whole atomic batch, with no Python per message."""

    def __init__(
        self,
        state: StreamState,
        pending: PendingWrites,
        admission: Admission,
        atomic: AtomicBatches,
        writer: StreamWriter,
    ) -> None:
        self._state = state
        self._contents = state.contents
        self._pending = pending
        self._admission = admission
        self._atomic = atomic
        self._writer = writer

    def try_stage(self, frame: Publishes) -> bool:
        """Stage the whole frame and its acks, or change nothing and return False."""
        config = self._contents.config
        if config.allow_atomic and (first := _FIRST.fullmatch(frame.headers[0])):
            return self._try_stage_batch(frame, first[1], first[2])
        ids, replies = m.only_message_ids(frame.headers), b" ".join(frame.replies)
        if (
            ids is None
            or config.allow_msg_counter
            or SUFFIX in replies
            or (self._admission.may_drop and dead_letters.REPLY_PREFIX in replies)
            or not self._admission.all_pass_check(frame.headers, frame.payloads)
            or (ids and not (config.duplicate_window and self._all_new(ids)))
            or (config.discard == "new" and not self._all_fit(frame))
        ):
            return False
        first_seq = self._writer.stage(frame.subjects, frame.headers, frame.payloads)
        self._writer.ack_each(frame.replies, first_seq)
        if ids:
            self._record(ids, first_seq)
        return True

    def _try_stage_batch(self, frame: Publishes, stem: bytes, batch_id: bytes) -> bool:
        """Stage a frame that is exactly one atomic batch, and has no other `Nats-*` headers."""
        config, headers, count = self._contents.config, frame.headers, len(frame.headers)
        ending = {m.BATCH_ID: batch_id, m.BATCH_SEQ: b"%d" % count, m.BATCH_COMMIT: b"1"}
        # No header that passes has a zero byte, so the two sides must also be cut alike.
        expected = (b"\r\n\r\n\0" + stem).join(_NUMERALS[: count - 1])
        if (
            b"\0".join(headers[:-1]) != b"%b%b\r\n\r\n" % (stem, expected)
            or count > len(_NUMERALS)
            or m.parse_nats_headers(headers[-1]) != ending
            or not headers[-1].startswith(b"NATS/1.0\r\n")
            or any(frame.replies[:-1])
            or frame.replies[-1].endswith(SUFFIX)
            or config.allow_msg_counter
            or not self._atomic.may_begin(batch_id, count)
            or not self._admission.all_pass_check(headers, frame.payloads)
            or (config.discard == "new" and not self._all_fit(frame))
        ):
            return False
        first_seq = self._writer.stage(frame.subjects, headers, frame.payloads)
        self._writer.ack(frame.replies[-1], first_seq + count - 1, batch_fields(batch_id, count))
        return True

    def _all_new(self, ids: list[bytes]) -> bool:
        return (
            len(set(ids)) == len(ids)
            and self._pending.ids.keys().isdisjoint(ids)
            and not any(map(self._state.ids.get, ids))
        )

    def _all_fit(self, frame: Publishes) -> bool:
        contents, pending, config = self._contents, self._pending, self._contents.config
        subjects = frame.subjects
        if 0 < config.max_msgs < contents.count + len(pending.subjects) + len(subjects):
            return False
        if config.max_bytes > 0:
            size_bytes = contents.size_of_new(subjects, frame.headers, frame.payloads)
            if config.max_bytes < contents.size_bytes + pending.size_bytes + size_bytes:
                return False
        if not config.discard_new_per_subject:
            return True
        distinct = set(subjects)
        return (
            len(distinct) == len(subjects)
            and len(pending.subjects) <= _SCAN_RATIO * len(subjects)
            and distinct.isdisjoint(pending.subjects)
            and max(map(contents.table.count, subjects)) < config.max_msgs_per_subject
        )

    def _record(self, ids: list[bytes], first_seq: int) -> None:
        pending = self._pending
        seqs = range(first_seq, pending.last_seq + 1)
        times = range(pending.last_time_ns - len(ids) + 1, pending.last_time_ns + 1)
        records = dict(zip(ids, map(single_record, seqs, times), strict=True))
        self._writer.meta.ids |= records
        pending.ids |= records
        pending.last_id = ids[-1]
