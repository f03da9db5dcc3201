"""Takes a frame of published messages through admission, and proposes it as one write.

The answers to a frame's messages are sent in the order of the messages.
"""

from jetray.protocol import publish_headers as m
from jetray.protocol.api import dead_letters
from jetray.protocol.api.errors import ApiError
from jetray.replica.machine import ReplicaContext
from jetray.stream.consumers.registry import ConsumerRegistry
from jetray.stream.jobs import Job, RetryLater, Wait
from jetray.stream.limits import Limits
from jetray.stream.publish import fast_ingest
from jetray.stream.publish.atomic import AtomicBatches, batch_fields
from jetray.stream.publish.batch_usage import BatchUsage
from jetray.stream.publish.fast_path import FastPath
from jetray.stream.state.state import StreamState
from jetray.stream.write.admission import Admission
from jetray.stream.write.incoming import Write
from jetray.stream.write.pending import PendingWrites
from jetray.stream.write.writer import StreamWriter
from jetray.wire.envelope import Address
from jetray.wire.gateway import Publishes, Replies


class PublishHandler:
    """Tries the fast path for each frame, and otherwise admits its messages one by one."""

    def __init__(
        self,
        replica: ReplicaContext,
        state: StreamState,
        registry: ConsumerRegistry,
        pending: PendingWrites,
        writer: StreamWriter,
        limits: Limits,
        usage: BatchUsage,
    ) -> None:
        self._replica = replica
        self._contents = state.contents
        self._writer = writer
        self._slice_size = limits.slice_size
        self.admission = admission = Admission(replica, state, registry, pending, writer)
        self.atomic = AtomicBatches(replica, state.contents, admission, limits, usage)
        self._fast_path = FastPath(state, pending, admission, self.atomic, writer)
        self.fast_ingest = fast_ingest.FastIngest(replica, state, admission, writer, limits, usage)

    def on_configured(self) -> None:
        config = self._contents.config
        self.admission.on_configured()
        self._writer.on_configured()
        if not config.allow_atomic:
            self.atomic.abandon_all()
        if not config.allow_batched:
            self.fast_ingest.drop_all()

    def handle_publishes(self, gateway: Address, frame: Publishes) -> Job:
        frame.subjects = self.admission.transformed(frame.subjects)
        if frame.subjects and self._fast_path.try_stage(frame):
            yield from self._writer.propose_draft(gateway)
        else:
            yield from self._one_by_one(gateway, frame)

    def _one_by_one(self, gateway: Address, frame: Publishes) -> Job:
        at = spent = 0
        while at < len(frame.subjects):
            reply, header = frame.replies[at], frame.headers[at]
            hdrs = {}
            if header:
                frame.headers[at] = header = m.without_status(header)
                hdrs = m.parse_nats_headers(header)
            stop = at + 1
            try:
                self.admission.check_message(header, frame.payloads[at])
                if reply.startswith(dead_letters.REPLY_PREFIX):
                    self.admission.check_kept(frame.subjects[at], header, frame.payloads[at])
                if reply.endswith(fast_ingest.SUFFIX):
                    stop = self.fast_ingest.add(frame, at, hdrs)
                elif m.BATCH_ID in hdrs:
                    stop, batch = self.atomic.add(frame, at, hdrs)
                    if batch is not None:
                        spent += len(batch.parsed)
                        yield from self._commit_batch(gateway, reply, hdrs[m.BATCH_ID], batch)
                else:
                    write = Write([frame.subjects[at]], [header], [frame.payloads[at]], {0: hdrs})
                    self._writer.ack(reply, *self.admission.admit(write))
            except ApiError as error:
                self._writer.refuse(reply, error)
            except RetryLater as later:
                yield from self._propose(gateway)
                yield from later.job
                continue
            at, spent = stop, spent + 1
            if spent >= self._slice_size and at < len(frame.subjects):
                yield from self._propose(gateway)
                yield Wait.NEXT_TURN
                spent = 0
        yield from self._propose(gateway)

    def _commit_batch(self, gateway: Address, reply: bytes, batch_id: bytes, batch: Write) -> Job:
        """Admit a complete atomic batch, waiting as often as admission asks."""
        while True:
            try:
                seq, fields = self.admission.admit(batch)
            except RetryLater as later:
                yield from self._propose(gateway)
                yield from later.job
            else:
                self._writer.ack(reply, seq, fields + batch_fields(batch_id, len(batch.subjects)))
                return

    def _propose(self, gateway: Address) -> Job:
        """Send the empty replies that open batches owe, and propose the draft."""
        if self.atomic.owed_replies:
            owed, self.atomic.owed_replies = self.atomic.owed_replies, []
            if not self._contents.config.no_ack:
                account = self._contents.spec.account
                self._replica.send_to_gateway(gateway, Replies(account, owed, [b""] * len(owed)))
        return self._writer.propose_draft(gateway)
