"""Takes a frame of published messages through admission, as one write."""

from jetray.protocol import dead_letters
from jetray.protocol.errors import ApiError
from jetray.protocol.letters import Address
from jetray.protocol.traffic import Publishes, Replies
from jetray.replica.machine import Port
from jetray.stream import fast_ingest
from jetray.stream import marks as m
from jetray.stream.admission import Admission
from jetray.stream.atomic import AtomicBatches, batch_fields
from jetray.stream.columns import Columns
from jetray.stream.feed_registry import Registry
from jetray.stream.jobs import Job, Later, Wait
from jetray.stream.limits import Limits
from jetray.stream.marks import Write
from jetray.stream.pending import Pending
from jetray.stream.state import State
from jetray.stream.tally import Tally
from jetray.stream.writer import Writer


class Publishing:
    def __init__(
        self,
        port: Port,
        state: State,
        registry: Registry,
        pending: Pending,
        writer: Writer,
        limits: Limits,
        tally: Tally,
    ) -> None:
        self._port = port
        self._contents = state.contents
        self._writer = writer
        self._slice_size = limits.slice_size
        self.admission = admission = Admission(port, state, registry, pending, writer)
        self.atomic = AtomicBatches(port, state.contents, admission, limits, tally)
        self._columns = Columns(state, pending, admission, self.atomic, writer)
        self.fast = fast_ingest.FastIngest(port, state, admission, writer, limits, tally)

    def configured(self) -> None:
        config = self._contents.config
        self.admission.configured()
        self._writer.configured()
        if not config.allow_atomic:
            self.atomic.abandon_all()
        if not config.allow_batched:
            self.fast.drop_all()

    def take(self, gateway: Address, frame: Publishes) -> Job:
        frame.subjects = self.admission.transformed(frame.subjects)
        if frame.subjects and self._columns.take(frame):
            yield from self._writer.send(gateway)
        else:
            yield from self._one_by_one(gateway, frame)

    def _one_by_one(self, gateway: Address, frame: Publishes) -> Job:
        at = spent = 0
        while at < len(frame.subjects):
            reply, header = frame.replies[at], frame.headers[at]
            marks = {}
            if header:
                frame.headers[at] = header = m.without_status(header)
                marks = m.read_marks(header)
            stop = at + 1
            try:
                self.admission.screen(header, frame.payloads[at])
                if reply.startswith(dead_letters.REPLY_PREFIX):
                    self.admission.check_kept(frame.subjects[at], header, frame.payloads[at])
                if reply.endswith(fast_ingest.SUFFIX):
                    stop = self.fast.take(frame, at, marks)
                elif m.BATCH_ID in marks:
                    stop, batch = self.atomic.take(frame, at, marks)
                    if batch is not None:
                        spent += len(batch.marked)
                        yield from self._commit(gateway, reply, marks[m.BATCH_ID], batch)
                else:
                    write = Write([frame.subjects[at]], [header], [frame.payloads[at]], {0: marks})
                    self._writer.ack(reply, *self.admission.admit(write))
            except ApiError as error:
                self._writer.refuse(reply, error)
            except Later as later:
                yield from self._send(gateway)
                yield from later.job
                continue
            at, spent = stop, spent + 1
            if spent >= self._slice_size and at < len(frame.subjects):
                yield from self._send(gateway)
                yield Wait.TURN
                spent = 0
        yield from self._send(gateway)

    def _commit(self, gateway: Address, reply: bytes, batch_id: bytes, batch: Write) -> Job:
        while True:
            try:
                seq, fields = self.admission.admit(batch)
            except Later as later:
                yield from self._send(gateway)
                yield from later.job
            else:
                self._writer.ack(reply, seq, fields + batch_fields(batch_id, len(batch.subjects)))
                return

    def _send(self, gateway: Address) -> Job:
        if self.atomic.receipts:
            owed, self.atomic.receipts = self.atomic.receipts, []
            if not self._contents.config.no_ack:
                account = self._contents.spec.account
                self._port.answer(gateway, Replies(account, owed, [b""] * len(owed)))
        return self._writer.send(gateway)
