"""Takes a frame of published messages through admission, and adds them to the open draft.

The answers to a frame's messages are sent in the order of the messages. What is stored does not
depend on how messages are gathered into frames and drafts.
"""

from jetray.protocol import publish_headers as hdr
from jetray.protocol.api import dead_letters
from jetray.protocol.api.errors import ApiError
from jetray.protocol.framing import size_of_columns
from jetray.stream.context import StreamContext
from jetray.stream.jobs import Job, RetryLater, Wait
from jetray.stream.publish import fast_ingest
from jetray.stream.publish.atomic import AtomicBatches, batch_fields
from jetray.stream.publish.batch_usage import BatchUsage
from jetray.stream.publish.fast_ingest import FastIngest
from jetray.stream.publish.fast_path import stage_plain_span
from jetray.stream.write.admission import Admission
from jetray.stream.write.incoming import Write
from jetray.wire.envelope import Address
from jetray.wire.gateway import Publishes


class PublishHandler:
    """Stages each span of plain messages by column, and admits the others one by one."""

    def __init__(self, stream: StreamContext, admission: Admission, usage: BatchUsage) -> None:
        self._contents = stream.contents
        self._admission, self._writer = admission, admission.writer
        self.atomic = AtomicBatches(stream, admission, usage)
        self.fast_ingest = FastIngest(stream, admission, usage)

    def on_configured(self) -> None:
        config = self._contents.config
        self._admission.on_configured()
        self._writer.on_configured()
        if not config.allow_atomic:
            self.atomic.abandon_all()
        if not config.allow_batched:
            self.fast_ingest.drop_all()

    def handle(self, gateway: Address, frame: Publishes) -> Job:
        """Admit the frame's messages in order, and give way to other work after each slice."""
        writer, count = self._writer, len(frame.subjects)
        frame.subjects = self._admission.transformed(frame.subjects)
        writer.answer_through(gateway)
        at = spent = 0
        while at < count:
            stop, staged = stage_plain_span(frame, at, self._admission)
            if staged:
                at = stop
                continue
            stop = max(stop, at + 1)  # a span that could not be staged whole goes one by one
            while at < stop:
                reply = frame.replies[at]
                try:
                    at, batch = self._add(frame, at)
                except ApiError as error:
                    writer.refuse(reply, error)
                    at, batch = at + 1, None
                except RetryLater as later:
                    yield from self._propose(gateway)
                    yield from later.job
                    continue
                if batch is not None:
                    spent += len(batch.parsed)
                    while waiting := self._commit_batch(reply, batch):
                        yield from self._propose(gateway)
                        yield from waiting.job
                spent += 1
                if writer.room_bytes < 0:
                    yield from self._propose(gateway)
                if spent >= self._contents.slice_size and at < count:
                    yield from self._propose(gateway)
                    yield Wait.NEXT_TURN
                    spent = 0
        self.atomic.send_owed_replies(gateway)
        writer.leave_open()

    def _commit_batch(self, reply: bytes, batch: Write) -> RetryLater | None:
        """Admit or refuse a complete atomic batch, or else return what it must first wait for."""
        try:
            self._admit(reply, batch)
        except ApiError as error:
            self._writer.refuse(reply, error)
        except RetryLater as later:
            return later
        return None

    def _add(self, frame: Publishes, at: int) -> tuple[int, Write | None]:
        """Handle the message at `at`, and any that follow in its batch and differ only in sequence.

        Returns the offset of the next message, and the atomic batch that this one completes.
        """
        subject, reply, payload = frame.subjects[at], frame.replies[at], frame.payloads[at]
        frame.headers[at] = header = hdr.without_status(frame.headers[at])
        hdrs = hdr.parse_nats_headers(header)
        self._admission.check_message(header, payload)
        if reply.startswith(dead_letters.REPLY_PREFIX):
            self._admission.check_kept(subject, header, payload)
        is_fast_ingest = reply.endswith(fast_ingest.SUFFIX)
        if hdr.BATCH_ID in hdrs and not is_fast_ingest:
            return self.atomic.add(frame, at, hdrs)
        write = Write([subject], [header], [payload], {0: hdrs})
        if is_fast_ingest:
            self._make_room(write)
            return self.fast_ingest.add(frame, at, hdrs), None
        self._admit(reply, write)
        return at + 1, None

    def _admit(self, reply: bytes, write: Write) -> None:
        """Stage one message or one atomic batch, with its ack."""
        self._make_room(write)
        seq, fields = self._admission.admit(write)
        if write.atomic:
            fields += batch_fields(write.batch_id, len(write.subjects))
        self._writer.ack(reply, seq, fields)

    def _make_room(self, write: Write) -> None:
        """Propose the draft, if the write must not share its entry."""
        size_bytes = size_of_columns(write.headers, write.payloads, 0, len(write.headers))
        if size_bytes >= self._writer.room_bytes or self._admission.needs_own_entry(write):
            self._writer.propose_entry()

    def _propose(self, gateway: Address) -> Job:
        """Send the empty replies that open batches owe, and propose the draft."""
        self.atomic.send_owed_replies(gateway)
        return self._writer.propose_draft()
