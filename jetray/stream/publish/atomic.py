"""Atomic batches (ADR-50), staged in the leader's memory until their commit.

Nothing of an open batch is in the log, so one that is abandoned leaves no trace.
"""

from math import inf
from typing import Final

from msgspec import json

from jetray.protocol import publish_headers as hdr
from jetray.protocol.api import errors
from jetray.protocol.api.api_json import api_level_met
from jetray.protocol.api.errors import ApiError
from jetray.protocol.headers import extend
from jetray.stream.context import StreamContext
from jetray.stream.limits import BATCH_ID_BYTES
from jetray.stream.publish.batch_usage import BatchUsage, Usage
from jetray.stream.state.contents import total_size
from jetray.stream.write.admission import JUDGED, Admission
from jetray.stream.write.incoming import Write
from jetray.wire.envelope import Address
from jetray.wire.gateway import Publishes

_SEQ_LINE: Final = b"\r\n" + hdr.BATCH_SEQ + b": %d\r\n"


def batch_fields(batch_id: bytes, count: int) -> bytes:
    """Return the JSON fields that the ack of a batch has beyond those of a message."""
    return b',"batch":%s,"count":%d' % (json.encode(batch_id.decode(errors="replace")), count)


class _OpenBatch:
    """The messages of a batch that has begun and is not committed."""

    def __init__(self, batch_id: bytes) -> None:
        self.write = Write([], [], [], {}, batch_id)
        self.size_bytes = 0
        self.deadline_s = inf


class AtomicBatches:
    """Collects the messages of each open batch, until it is committed or abandoned."""

    def __init__(self, stream: StreamContext, admission: Admission, usage: BatchUsage) -> None:
        self._stream, self._replica, self._limits = stream, stream.replica, stream.limits
        self._admission = admission
        self._usage = usage
        self._open: dict[bytes, _OpenBatch] = {}
        self._staged_bytes = 0
        self._owed_replies: list[bytes] = []

    def add(self, frame: Publishes, at: int, hdrs: hdr.NatsHeaders) -> tuple[int, Write | None]:
        """Add the message at `at` to its batch, with any that follow and differ only in sequence.

        Returns the offset of the next message to handle, and the whole batch if this message
        commits it.
        """
        batch, commit = self._batch_for(hdrs), hdrs.get(hdr.BATCH_COMMIT)
        write, stop = batch.write, at + 1
        if commit == b"eob":
            write.headers[-1] = extend(write.headers[-1], [(hdr.BATCH_COMMIT, b"1")])
        else:
            if hdr.REQUIRED_LEVEL in hdrs:
                frame.headers[at] = hdr.without_level(frame.headers[at])
            if not JUDGED.isdisjoint(hdrs):
                write.parsed[len(write.subjects)] = hdrs
            elif not commit:
                stop = self._end_of_similar(frame, at, len(write.subjects) + 1)
            self._append(batch, frame, at, stop)
        if commit:
            self._close(batch)
            return stop, write
        self._owed_replies += [reply for reply in frame.replies[at:stop] if reply]
        batch.deadline_s = self._replica.now.mono_s + self._limits.batch_idle_s
        self._replica.schedule_tick(batch.deadline_s)
        return stop, None

    def send_owed_replies(self, gateway: Address) -> None:
        """Send an empty reply, which promises nothing, to each added message that wants one."""
        if self._owed_replies:
            self._stream.answer_publishes(gateway, self._owed_replies, b"")
            self._owed_replies = []

    def tick(self) -> None:
        for batch in list(self._open.values()):
            if batch.deadline_s <= self._replica.now.mono_s:
                self._abandon(batch, "timeout")
            else:
                self._replica.schedule_tick(batch.deadline_s)

    @property
    def any_open(self) -> bool:
        return bool(self._open)

    def abandon_all(self) -> None:
        for batch in list(self._open.values()):
            self._abandon(batch, "incomplete")

    def _batch_for(self, hdrs: hdr.NatsHeaders) -> _OpenBatch:
        """Return the open batch that a message continues, or a new one, or else refuse it."""
        batch_id, seq = hdrs[hdr.BATCH_ID], hdr.parse_number(hdrs.get(hdr.BATCH_SEQ, b""))
        commit, most = hdrs.get(hdr.BATCH_COMMIT), self._limits.batch_messages
        if not self._stream.contents.config.allow_atomic:
            raise errors.ATOMIC_DISABLED()
        if len(batch_id) > BATCH_ID_BYTES:
            raise errors.ATOMIC_ID_INVALID()
        if seq < 0:
            raise errors.ATOMIC_SEQUENCE_MISSING()
        count = seq - (commit == b"eob")
        batch = self._open.get(batch_id)
        if batch is None:
            if seq != 1:
                raise errors.ATOMIC_TOO_LARGE(most) if count > most else errors.ATOMIC_INCOMPLETE()
            batch = self._begin(batch_id)
        if commit not in (None, b"1", b"eob"):
            self._close(batch)
            raise errors.ATOMIC_COMMIT_INVALID()
        if not api_level_met(hdrs.get(hdr.REQUIRED_LEVEL)):
            raise self._refuse(batch, "unsupported", errors.REQUIRED_API_LEVEL())
        if seq != len(batch.write.subjects) + 1 or not count:
            raise self._refuse(batch, "incomplete", errors.ATOMIC_INCOMPLETE())
        if count > most:
            raise self._refuse(batch, "large", errors.ATOMIC_TOO_LARGE(most))
        return batch

    def _begin(self, batch_id: bytes) -> _OpenBatch:
        node_full = self._usage.total(Usage.BATCHES) >= self._limits.batches_per_node
        if node_full or len(self._open) >= self._limits.batches_per_stream:
            raise errors.ATOMIC_TOO_MANY()
        self._usage.add(Usage.BATCHES, 1)
        batch = self._open[batch_id] = _OpenBatch(batch_id)
        return batch

    def _end_of_similar(self, frame: Publishes, at: int, seq: int) -> int:
        """Return where the run of messages ends whose headers differ only in the batch sequence.

        Comparing with a template avoids parsing each.
        """
        headers, line = frame.headers, _SEQ_LINE % seq
        if at + 1 == len(headers) or len(headers[at + 1]) > len(headers[at]) + 1:
            return at + 1
        if headers[at].count(hdr.BATCH_SEQ) != 1 or line not in headers[at]:
            return at + 1
        template = headers[at].replace(b"%", b"%%").replace(line, _SEQ_LINE)
        stop, end = at + 1, min(len(headers), at + 1 + self._limits.batch_messages - seq)
        offset = seq - at
        while stop < end and headers[stop] == template % (stop + offset):
            stop += 1
        if stop > at + 1 and (
            not self._admission.all_pass_check(headers[at:stop], frame.payloads[at:stop])
            or any(reply.endswith(b".$FI") for reply in filter(None, frame.replies[at:stop]))
        ):
            return at + 1
        return stop

    def _append(self, batch: _OpenBatch, frame: Publishes, start: int, stop: int) -> None:
        limits, write = self._limits, batch.write
        subjects, headers = frame.subjects[start:stop], frame.headers[start:stop]
        payloads = frame.payloads[start:stop]
        size_bytes = total_size(subjects) + total_size(headers) + total_size(payloads)
        stream_room = limits.staged_bytes_per_stream - self._staged_bytes
        node_room = limits.staged_bytes_per_node - self._usage.total(Usage.STAGED_BYTES)
        if size_bytes > min(stream_room, node_room):
            most = min(limits.staged_bytes_per_stream, limits.staged_bytes_per_node)
            alone = batch.size_bytes + size_bytes > most
            error = errors.ATOMIC_TOO_LARGE(f"{most} bytes") if alone else errors.ATOMIC_TOO_MANY()
            raise self._refuse(batch, "large", error)
        write.subjects += subjects
        write.headers += headers
        write.payloads += payloads
        batch.size_bytes += size_bytes
        self._staged_bytes += size_bytes
        self._usage.add(Usage.STAGED_BYTES, size_bytes)

    def _refuse(self, batch: _OpenBatch, reason: str, error: ApiError) -> ApiError:
        self._abandon(batch, reason)
        return error

    def _abandon(self, batch: _OpenBatch, reason: str) -> None:
        self._close(batch)
        subject = f"STREAM.BATCH_ABANDONED.{self._stream.contents.config.name}"
        fields = {"batch": batch.write.batch_id.decode(errors="replace"), "reason": reason}
        self._stream.send_advisory(subject, "stream_batch_abandoned", fields)

    def _close(self, batch: _OpenBatch) -> None:
        del self._open[batch.write.batch_id]
        self._staged_bytes -= batch.size_bytes
        self._usage.add(Usage.STAGED_BYTES, -batch.size_bytes)
        self._usage.add(Usage.BATCHES, -1)
