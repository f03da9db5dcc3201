"""Fast-ingest batches (ADR-50): messages stored as they come, and acknowledged in bulk.

A batch is steered by its reply subjects. Its progress is logged with its messages, so a new leader
goes on from what was stored. Flow acks wait for the commit like any ack.
"""

import re
from math import inf

from msgspec import Struct, json

from jetray.protocol import errors
from jetray.protocol.errors import ApiError
from jetray.protocol.traffic import Publishes
from jetray.replica.machine import Port
from jetray.stream import marks as m
from jetray.stream.admission import DUPLICATE, Admission
from jetray.stream.atomic import batch_fields
from jetray.stream.entries import Progress
from jetray.stream.limits import BATCH_ID_BYTES, FLOW_MESSAGES, Limits
from jetray.stream.marks import Write
from jetray.stream.state import State
from jetray.stream.tally import Tally, Usage
from jetray.stream.writer import Writer

SUFFIX = b".$FI"

_START, _APPEND, _COMMIT, _END, _PING = range(5)
_CONTROL = re.compile(rb".*\.([^.]*)\.([^.]*)\.(ok|fail)\.(\d{1,19})\.([0-4])\.\$FI", re.DOTALL)
_DEFAULT_EVERY = 10


class _Control(Struct, frozen=True, gc=False):
    """What a reply subject says."""

    reply: bytes
    batch_id: bytes
    most: int  # messages between acks
    gaps_ok: bool
    seq: int
    operation: int


class _Flow(Struct, gc=False):
    received: int
    acked: int
    last_seq: int
    every: int
    deadline_s: float


class FastIngest:
    def __init__(
        self,
        port: Port,
        state: State,
        admission: Admission,
        writer: Writer,
        limits: Limits,
        tally: Tally,
    ) -> None:
        self._port = port
        self._contents = state.contents
        self._admission = admission
        self._writer = writer
        self._limits = limits
        self._tally = tally
        self.check_s = inf  # when `expire` may next have work
        self._flows = {
            batch_id: _Flow(done.received, done.received, done.last_seq, 1, self._deadline_s())
            for batch_id, done in state.flows.items()
        }
        tally.add(Usage.FAST_BATCHES, len(self._flows))

    def take(self, frame: Publishes, at: int, marks: m.Marks) -> int:
        """Handle the message at `at`, and any like it that follow. Returns where to go on."""
        if not self._contents.config.allow_batched:
            raise errors.FAST_DISABLED()
        control = _read_control(frame.replies[at])
        flow = self._flow_for(control, marks)
        if control.operation == _PING:
            self._ping(flow, control)
        elif self._in_step(flow, control):
            if control.operation == _END:
                self._finish(flow, control)
            elif (stop := self._end_of_likes(frame, at, control)) > at + 1:
                self._store_all(flow, frame, at, stop)
                return stop
            else:
                self._store(flow, control, frame, at, marks)
        return at + 1

    def expire(self) -> None:
        """End the batches that have had no traffic for too long. It leaves a draft to send."""
        for batch_id, flow in list(self._flows.items()):
            if flow.deadline_s <= self._port.now.mono_s:
                self._close(batch_id)
        self.check_s = min((flow.deadline_s for flow in self._flows.values()), default=inf)

    def drop_all(self) -> None:
        self._tally.add(Usage.FAST_BATCHES, -len(self._flows))
        self._flows.clear()

    def _deadline_s(self) -> float:
        deadline_s = self._port.now.mono_s + self._limits.batch_idle_s
        self.check_s = min(self.check_s, deadline_s)
        return deadline_s

    def _flow_for(self, control: _Control, marks: m.Marks) -> _Flow:
        flow = self._flows.get(control.batch_id)
        fresh = flow is None
        if flow is None:
            if control.seq != 1 or control.operation == _PING:
                raise errors.FAST_ID_UNKNOWN()
            if (
                len(self._flows) >= self._limits.fast_batches_per_stream
                or self._tally.total(Usage.FAST_BATCHES) >= self._limits.fast_batches_per_node
            ):
                raise errors.FAST_TOO_MANY()
            every = 1 if self._flows else min(control.most, FLOW_MESSAGES)
            flow = self._flows[control.batch_id] = _Flow(0, 0, 0, every, 0.0)
            self._tally.add(Usage.FAST_BATCHES, 1)
        if not m.level_met(marks):
            self._close(control.batch_id)
            raise errors.REQUIRED_API_LEVEL()
        flow.deadline_s = self._deadline_s()
        if fresh and control.operation == _START:
            self._ack(flow, control)
        return flow

    def _ping(self, flow: _Flow, control: _Control) -> None:
        if control.seq > flow.received:
            self._report_gap(control, flow.received + 1, control.seq + 1)
            if not control.gaps_ok:
                self._finish(flow, control)
                return
            if self._advance(flow, control):
                return
        self._ack(flow, control)

    def _in_step(self, flow: _Flow, control: _Control) -> bool:
        if control.seq != flow.received + 1:
            self._report_gap(control, flow.received + 1, control.seq)
            if not control.gaps_ok or control.seq <= flow.received:
                self._finish(flow, control)
                return False
            flow.received = control.seq - 1
        return True

    def _end_of_likes(self, frame: Publishes, at: int, control: _Control) -> int:
        """Where the plain messages that carry on this batch end. It avoids parsing each."""
        replies, headers, stop = frame.replies, frame.headers, at
        stem = control.reply.rsplit(b".", 3)[0].replace(b"%", b"%%")
        template, offset = stem + b".%d.1.$FI", control.seq - at
        end = min(len(replies), at + self._limits.slice_size)
        if self._contents.config.discard == "new" or self._contents.config.allow_msg_counter:
            return at
        while stop < end and not headers[stop] and replies[stop] == template % (stop + offset):
            stop += 1
        if stop > at and self._admission.all_pass_screen(headers[at:stop], frame.payloads[at:stop]):
            return stop
        return at

    def _store_all(self, flow: _Flow, frame: Publishes, start: int, stop: int) -> None:
        first_seq = self._writer.stage(
            frame.subjects[start:stop], frame.headers[start:stop], frame.payloads[start:stop]
        )
        # Acks fall where they would for messages taken one by one.
        before, at = flow.received - start + 1, start - 1
        while at < stop - 1:
            at = min(max(flow.acked + flow.every - before, at + 1), stop - 1)
            flow.last_seq = first_seq + at - start
            self._advance(flow, _read_control(frame.replies[at]))

    def _store(
        self, flow: _Flow, control: _Control, frame: Publishes, at: int, marks: m.Marks
    ) -> None:
        header, commit = frame.headers[at], control.operation == _COMMIT
        if m.REQUIRED_LEVEL in marks:
            header = m.without_level(header)
        write = Write([frame.subjects[at]], [header], [frame.payloads[at]], {0: marks})
        try:
            seq, fields = self._admission.admit(write)
        except ApiError as error:
            self._fail(flow, control, error)
            return
        if fields != DUPLICATE or (commit and control.seq == 1):
            flow.last_seq = seq
        else:
            fields = b""
        if commit:
            flow.received = control.seq
            self._finish(flow, control, fields)
        else:
            self._advance(flow, control)

    def _fail(self, flow: _Flow, control: _Control, error: ApiError) -> None:
        if control.seq == 1 and not control.gaps_ok:
            self._close(control.batch_id)
            raise error
        report = {"type": "err", "seq": control.seq, "error": error.body}
        self._writer.reply(control.reply, json.encode(report))
        if control.gaps_ok and control.operation != _COMMIT:
            self._advance(flow, control)
        else:
            self._finish(flow, control)

    def _advance(self, flow: _Flow, control: _Control) -> bool:
        """Count the message as received. True if that was worth an ack."""
        flow.received = control.seq
        self._writer.note.flows[control.batch_id] = Progress(flow.received, flow.last_seq)
        if flow.received < flow.acked + flow.every:
            return False
        flow.acked = flow.received - (flow.received - flow.acked) % flow.every
        share = min(max(FLOW_MESSAGES // len(self._flows), 1), control.most)
        flow.every = min(max(share, flow.every // 2), flow.every * 2, control.most)
        self._ack(flow, control)
        return True

    def _ack(self, flow: _Flow, control: _Control) -> None:
        ack = b'{"type":"ack","seq":%d,"msgs":%d}' % (flow.acked, flow.every)
        self._writer.reply(control.reply, ack)

    def _report_gap(self, control: _Control, expected: int, seq: int) -> None:
        gap = b'{"type":"gap","last_seq":%d,"seq":%d}' % (expected, seq)
        self._writer.reply(control.reply, gap)

    def _finish(self, flow: _Flow, control: _Control, fields: bytes = b"") -> None:
        fields += batch_fields(control.batch_id, flow.received)
        self._writer.ack(control.reply, flow.last_seq, fields)
        self._close(control.batch_id)

    def _close(self, batch_id: bytes) -> None:
        del self._flows[batch_id]
        self._tally.add(Usage.FAST_BATCHES, -1)
        self._writer.note.flows[batch_id] = None


def _read_control(reply: bytes) -> _Control:
    parts = _CONTROL.fullmatch(reply)
    if parts is None:
        raise errors.FAST_PATTERN_INVALID()
    batch_id, most, seq, operation = parts[1], m.number(parts[2]), int(parts[4]), int(parts[5])
    first = seq == 1
    if not seq or (operation == _START and not first) or (operation in (_APPEND, _END) and first):
        raise errors.FAST_PATTERN_INVALID()
    if len(batch_id) > BATCH_ID_BYTES:
        raise errors.FAST_ID_INVALID()
    most = most if most > 0 else _DEFAULT_EVERY
    return _Control(reply, batch_id, most, parts[3] == b"ok", seq, operation)
