"""Fast-ingest batches (ADR-50): messages stored as they come, and acknowledged in bulk.

A batch is steered by its reply subjects. Its progress is logged with its messages, so a new leader
goes on from what was stored. Flow acks wait for the commit like any ack.
"""

import re
from math import inf

from msgspec import Struct, json

from jetray.protocol import publish_headers as hdr
from jetray.protocol.api import errors
from jetray.protocol.api.api_json import api_level_met
from jetray.protocol.api.errors import ApiError
from jetray.stream.context import StreamContext
from jetray.stream.limits import BATCH_ID_BYTES, FLOW_MESSAGES
from jetray.stream.publish.atomic import batch_fields
from jetray.stream.publish.batch_usage import BatchUsage, Usage
from jetray.stream.state.entries import FastBatchProgress
from jetray.stream.write.admission import DUPLICATE, Admission
from jetray.stream.write.incoming import Write
from jetray.wire.gateway import Publishes

SUFFIX = b".$FI"

_START, _APPEND, _COMMIT, _END, _PING = range(5)
_CONTROL = re.compile(rb".*\.([^.]*)\.([^.]*)\.(ok|fail)\.(\d{1,19})\.([0-4])\.\$FI", re.DOTALL)
_DEFAULT_EVERY = 10


class _Control(Struct, frozen=True, gc=False):
    """The batch instructions that a reply subject carries."""

    reply: bytes
    batch_id: bytes
    max_ack_every: int  # messages between acks
    gaps_ok: bool
    seq: int
    operation: int


class _FastBatch(Struct, gc=False):
    """The leader's view of one batch. `received` and `acked` are in the batch's own numbering."""

    received: int
    acked: int
    last_seq: int  # in the stream
    ack_every: int
    deadline_s: float


class FastIngest:
    """Stores the messages of each fast-ingest batch, and sends its flow acks and gap reports."""

    def __init__(self, stream: StreamContext, admission: Admission, usage: BatchUsage) -> None:
        self._replica, self._contents, self._limits = stream.replica, stream.contents, stream.limits
        self._admission, self._writer = admission, admission.writer
        self._usage = usage
        self.check_s = inf  # when `expire` may next have work
        self._batches = {
            batch_id: _FastBatch(done.received, done.received, done.last_seq, 1, self._deadline_s())
            for batch_id, done in stream.state.fast_batches.items()
        }
        usage.add(Usage.FAST_BATCHES, len(self._batches))

    def add(self, frame: Publishes, at: int, hdrs: hdr.NatsHeaders) -> int:
        """Handle the message at `at`, and plain ones that follow it. Return the next offset."""
        if not self._contents.config.allow_batched:
            raise errors.FAST_DISABLED()
        control = _read_control(frame.replies[at])
        batch = self._batch_for(control, hdrs)
        if control.operation == _PING:
            self._ping(batch, control)
        elif self._check_sequence(batch, control):
            if control.operation == _END:
                self._finish(batch, control)
            elif stop := self._store_similar(batch, control, frame, at):
                return stop
            else:
                self._store(batch, control, frame, at, hdrs)
        return at + 1

    def expire(self) -> None:
        """End the batches that have been idle for too long. The caller must propose the draft."""
        for batch_id, batch in list(self._batches.items()):
            if batch.deadline_s <= self._replica.now.mono_s:
                self._close(batch_id)
        self.check_s = min((batch.deadline_s for batch in self._batches.values()), default=inf)

    @property
    def any_open(self) -> bool:
        return bool(self._batches)

    def drop_all(self) -> None:
        self._usage.add(Usage.FAST_BATCHES, -len(self._batches))
        self._batches.clear()

    def _deadline_s(self) -> float:
        deadline_s = self._replica.now.mono_s + self._limits.batch_idle_s
        self.check_s = min(self.check_s, deadline_s)
        return deadline_s

    def _batch_for(self, control: _Control, hdrs: hdr.NatsHeaders) -> _FastBatch:
        batch = self._batches.get(control.batch_id)
        fresh = batch is None
        if batch is None:
            if control.seq != 1 or control.operation == _PING:
                raise errors.FAST_ID_UNKNOWN()
            node_full = self._usage.total(Usage.FAST_BATCHES) >= self._limits.fast_batches_per_node
            if node_full or len(self._batches) >= self._limits.fast_batches_per_stream:
                raise errors.FAST_TOO_MANY()
            every = 1 if self._batches else min(control.max_ack_every, FLOW_MESSAGES)
            batch = self._batches[control.batch_id] = _FastBatch(0, 0, 0, every, 0.0)
            self._usage.add(Usage.FAST_BATCHES, 1)
        if not api_level_met(hdrs.get(hdr.REQUIRED_LEVEL)):
            self._close(control.batch_id)
            raise errors.REQUIRED_API_LEVEL()
        batch.deadline_s = self._deadline_s()
        if fresh and control.operation == _START:
            self._ack(batch, control)
        return batch

    def _ping(self, batch: _FastBatch, control: _Control) -> None:
        if control.seq > batch.received:
            self._report_gap(control, batch.received + 1, control.seq + 1)
            if not control.gaps_ok:
                self._finish(batch, control)
                return
            if self._advance(batch, control):
                return
        self._ack(batch, control)

    def _check_sequence(self, batch: _FastBatch, control: _Control) -> bool:
        """Report any gap before this message, and return whether the batch goes on."""
        if control.seq != batch.received + 1:
            self._report_gap(control, batch.received + 1, control.seq)
            if not control.gaps_ok or control.seq <= batch.received:
                self._finish(batch, control)
                return False
            batch.received = control.seq - 1
        return True

    def _store_similar(
        self, batch: _FastBatch, control: _Control, frame: Publishes, start: int
    ) -> int:
        """Store the run of plain messages that continue this batch. Return its end, or else 0.

        Comparing reply subjects with a template avoids parsing each.
        """
        config, replies, headers = self._contents.config, frame.replies, frame.headers
        if config.discard == "new" or config.allow_msg_counter or self._admission.evicts_by_size:
            return 0  # the run could be refused, and so searched for again at every message
        stem = control.reply.rsplit(b".", 3)[0].replace(b"%", b"%%")
        template, offset = stem + b".%d.1.$FI", control.seq - start
        stop, end = start, min(len(replies), start + self._limits.slice_size)
        while stop < end and not headers[stop] and replies[stop] == template % (stop + offset):
            stop += 1
        run = Write(frame.subjects[start:stop], headers[start:stop], frame.payloads[start:stop], {})
        if stop <= start + 1 or not (first_seq := self._admission.admit_plain(run, {})):
            return 0
        # Acks fall where they would for messages stored one by one.
        before, at = batch.received - start + 1, start - 1
        while at < stop - 1:
            at = min(max(batch.acked + batch.ack_every - before, at + 1), stop - 1)
            batch.last_seq = first_seq + at - start
            self._advance(batch, _read_control(replies[at]))
        return stop

    def _store(
        self, batch: _FastBatch, control: _Control, frame: Publishes, at: int, hdrs: hdr.NatsHeaders
    ) -> None:
        header, commit = frame.headers[at], control.operation == _COMMIT
        if hdr.REQUIRED_LEVEL in hdrs:
            header = hdr.without_level(header)
        write = Write([frame.subjects[at]], [header], [frame.payloads[at]], {0: hdrs})
        try:
            seq, fields = self._admission.admit(write)
        except ApiError as error:
            self._fail(batch, control, error)
            return
        if fields != DUPLICATE or (commit and control.seq == 1):
            batch.last_seq = seq
        else:
            fields = b""
        if commit:
            batch.received = control.seq
            self._finish(batch, control, fields)
        else:
            self._advance(batch, control)

    def _fail(self, batch: _FastBatch, control: _Control, error: ApiError) -> None:
        if control.seq == 1 and not control.gaps_ok:
            self._close(control.batch_id)
            raise error
        report = {"type": "err", "seq": control.seq, "error": error.body}
        self._writer.reply(control.reply, json.encode(report))
        if control.gaps_ok and control.operation != _COMMIT:
            self._advance(batch, control)
        else:
            self._finish(batch, control)

    def _advance(self, batch: _FastBatch, control: _Control) -> bool:
        """Count the message as received. Return whether a flow ack was sent for it."""
        batch.received = control.seq
        progress = FastBatchProgress(batch.received, batch.last_seq)
        self._writer.set_fast_batch(control.batch_id, progress)
        if batch.received < batch.acked + batch.ack_every:
            return False
        batch.acked = batch.received - (batch.received - batch.acked) % batch.ack_every
        # Move towards this batch's share of the flow, by at most a factor of two.
        share = max(FLOW_MESSAGES // len(self._batches), 1, batch.ack_every // 2)
        batch.ack_every = min(share, batch.ack_every * 2, control.max_ack_every)
        self._ack(batch, control)
        return True

    def _ack(self, batch: _FastBatch, control: _Control) -> None:
        ack = b'{"type":"ack","seq":%d,"msgs":%d}' % (batch.acked, batch.ack_every)
        self._writer.reply(control.reply, ack)

    def _report_gap(self, control: _Control, expected: int, seq: int) -> None:
        gap = b'{"type":"gap","last_seq":%d,"seq":%d}' % (expected, seq)
        self._writer.reply(control.reply, gap)

    def _finish(self, batch: _FastBatch, control: _Control, fields: bytes = b"") -> None:
        fields += batch_fields(control.batch_id, batch.received)
        self._writer.ack(control.reply, batch.last_seq, fields)
        self._close(control.batch_id)

    def _close(self, batch_id: bytes) -> None:
        del self._batches[batch_id]
        self._usage.add(Usage.FAST_BATCHES, -1)
        self._writer.set_fast_batch(batch_id, None)


def _read_control(reply: bytes) -> _Control:
    parts = _CONTROL.fullmatch(reply)
    if parts is None:
        raise errors.FAST_PATTERN_INVALID()
    batch_id, most = parts[1], hdr.parse_number(parts[2])
    seq, operation = int(parts[4]), int(parts[5])
    first = seq == 1
    if not seq or (operation == _START and not first) or (operation in (_APPEND, _END) and first):
        raise errors.FAST_PATTERN_INVALID()
    if len(batch_id) > BATCH_ID_BYTES:
        raise errors.FAST_ID_INVALID()
    most = most if most > 0 else _DEFAULT_EVERY
    return _Control(reply, batch_id, most, parts[3] == b"ok", seq, operation)
