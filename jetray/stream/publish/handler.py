"""Takes a frame of published messages through admission, and proposes it as one write.

The answers to a frame's messages are sent in the order of the messages.
"""

from functools import partial

from jetray.protocol import publish_headers as hdr
from jetray.protocol.api import dead_letters
from jetray.protocol.api.errors import ApiError
from jetray.stream.context import StreamContext
from jetray.stream.jobs import Job, RetryLater, Wait, retrying
from jetray.stream.publish import fast_ingest
from jetray.stream.publish.atomic import AtomicBatches, batch_fields
from jetray.stream.publish.batch_usage import BatchUsage
from jetray.stream.publish.fast_ingest import FastIngest
from jetray.stream.publish.fast_path import try_stage
from jetray.stream.write.admission import Admission
from jetray.stream.write.incoming import Write
from jetray.wire.envelope import Address
from jetray.wire.gateway import Publishes


class PublishHandler:
    """Tries the fast path for each frame, and otherwise admits its messages one by one."""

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
        frame.subjects = self._admission.transformed(frame.subjects)
        if frame.subjects and try_stage(frame, self._contents.config, self._admission, self.atomic):
            yield from self._writer.propose_draft(gateway)
        else:
            yield from self._one_by_one(gateway, frame)

    def _one_by_one(self, gateway: Address, frame: Publishes) -> Job:
        """Admit each message in turn, and give way to other work after each slice."""
        at = spent = 0
        while at < len(frame.subjects):
            reply, header = frame.replies[at], frame.headers[at]
            hdrs = {}
            if header:
                frame.headers[at] = header = hdr.without_status(header)
                hdrs = hdr.parse_nats_headers(header)
            stop = at + 1
            try:
                self._admission.check_message(header, frame.payloads[at])
                if reply.startswith(dead_letters.REPLY_PREFIX):
                    self._admission.check_kept(frame.subjects[at], header, frame.payloads[at])
                if reply.endswith(fast_ingest.SUFFIX):
                    stop = self.fast_ingest.add(frame, at, hdrs)
                elif hdr.BATCH_ID in hdrs:
                    stop, batch = self.atomic.add(frame, at, hdrs)
                    if batch is not None:
                        spent += len(batch.parsed)
                        yield from self._commit_batch(gateway, reply, hdrs[hdr.BATCH_ID], batch)
                else:
                    write = Write([frame.subjects[at]], [header], [frame.payloads[at]], {0: hdrs})
                    self._writer.ack(reply, *self._admission.admit(write))
            except ApiError as error:
                self._writer.refuse(reply, error)
            except RetryLater as later:
                yield from self._propose(gateway)
                yield from later.job
                continue
            at, spent = stop, spent + 1
            if spent >= self._contents.slice_size and at < len(frame.subjects):
                yield from self._propose(gateway)
                yield Wait.NEXT_TURN
                spent = 0
        yield from self._propose(gateway)

    def _commit_batch(self, gateway: Address, reply: bytes, batch_id: bytes, batch: Write) -> Job:
        """Admit a complete atomic batch, waiting as often as admission asks."""
        admit = partial(self._admission.admit, batch)
        seq, fields = yield from retrying(admit, partial(self._propose, gateway))
        self._writer.ack(reply, seq, fields + batch_fields(batch_id, len(batch.subjects)))

    def _propose(self, gateway: Address) -> Job:
        """Send the empty replies that open batches owe, and propose the draft."""
        self.atomic.send_owed_replies(gateway)
        return self._writer.propose_draft(gateway)
