"""Turns admitted messages into entries, and sends each answer once what it rests on is committed.

Messages and answers gather in a draft, which applies whole or not at all. A refusal waits for the
draft's commit like an ack, or for a read index if there is nothing to commit, so a publisher's
answers keep their order.
"""

from collections import deque
from functools import partial
from itertools import compress
from operator import add

from msgspec import Struct, json
from pyroaring import BitMap64

from jetray.protocol.api.errors import ApiError
from jetray.protocol.number_columns import rows
from jetray.raft.entry import EntryKind
from jetray.replica.machine import ReplicaContext
from jetray.store.format.run import MessageRun, encode_run
from jetray.stream.consumers.registry import ConsumerRegistry
from jetray.stream.jobs import Job, Wait
from jetray.stream.limits import ENTRIES_AHEAD, Limits
from jetray.stream.state import entries
from jetray.stream.state.contents import MessageSet
from jetray.stream.state.entries import Command, WriteMeta
from jetray.stream.write.pending import PendingWrites
from jetray.stream.write.republish import Republisher
from jetray.wire.envelope import Address
from jetray.wire.gateway import Replies

_MORE = entries.encode(WriteMeta(more=True))
_NO_IDS: dict[bytes, bytes] = {}


class _Proposal(Struct, gc=False):
    index: int
    count: int
    size_bytes: int
    ids: dict[bytes, bytes]
    gateway: Address | None
    replies: Replies | None
    run: MessageRun | None  # kept if it is to be republished


class StreamWriter:
    """Gives messages their sequences and times, and proposes all of the stream's own entries."""

    def __init__(
        self,
        replica: ReplicaContext,
        contents: MessageSet,
        registry: ConsumerRegistry,
        pending: PendingWrites,
        limits: Limits,
    ) -> None:
        self._replica = replica
        self._contents = contents
        self._registry = registry
        self._pending = pending
        self._entry_bytes = limits.entry_bytes
        self._stream = b'"stream":' + json.encode(contents.config.name)
        self._ack_prefix = b'{%s,"seq":' % self._stream
        self._proposals: deque[_Proposal] = deque()
        self._run = MessageRun(0, 0, [], [], [])
        self._republisher: Republisher | None = None
        self._meta: WriteMeta | None = None
        self._size_bytes = 0
        self._reply_to: list[bytes] = []
        self._replies: list[bytes] = []

    @property
    def meta(self) -> WriteMeta:
        if self._meta is None:
            self._meta = WriteMeta()
        return self._meta

    def on_configured(self) -> None:
        spec = self._contents.spec
        self._republisher = (
            Republisher(spec, self._registry, self._replica.random)
            if spec.config.republish
            else None
        )

    def stage(self, subjects: list[bytes], headers: list[bytes], payloads: list[bytes]) -> int:
        """Add messages to the draft, and return the first one's sequence."""
        run, pending, count = self._run, self._pending, len(subjects)
        first_seq = pending.last_seq + 1
        if not run.subjects:
            run.first_seq = first_seq
            now = self._replica.now  # in doubt the later time, so that nothing expires early
            run.time_ns = max(now.wall_ns + now.uncertainty_ns, pending.last_time_ns + 1)
        run.subjects += subjects
        run.headers += headers
        run.payloads += payloads
        pending.subjects += subjects
        pending.last_seq += count
        pending.last_time_ns = run.time_ns + len(run.subjects) - 1
        pending.last_id = b""
        if self._contents.config.max_bytes > 0:
            size_bytes = self._contents.size_of_new(subjects, headers, payloads)
            self._size_bytes += size_bytes
            pending.size_bytes += size_bytes
        return first_seq

    def stage_numbered(
        self,
        seqs: list[int],
        times: list[int],
        subjects: list[bytes],
        headers: list[bytes],
        payloads: list[bytes],
    ) -> None:
        """Make the draft of messages that keep their own sequences and times.

        `PendingWrites` does not list these messages, so no other write may be judged until they
        apply.
        """
        pending, gapless = self._pending, seqs[-1] - seqs[0] == len(seqs) - 1
        self._run = MessageRun(
            seqs[0], times[0], subjects, headers, payloads, b"", None if gapless else seqs, times
        )
        pending.last_seq, pending.last_time_ns, pending.last_id = seqs[-1], times[-1], b""

    def ack_each(self, replies: list[bytes], first_seq: int) -> None:
        """Add a plain ack for each of several consecutive sequences, with no Python per message."""
        seqs = range(first_seq, first_seq + len(replies))
        self._reply_to += filter(None, replies)
        self._replies += rows(self._ack_prefix, [list(compress(seqs, replies))], b"}")

    def ack(self, reply: bytes, seq: int, more_fields: bytes) -> None:
        self.reply(reply, b'{%s,"seq":%d%s}' % (self._stream, seq, more_fields))

    def refuse(self, reply: bytes, error: ApiError) -> None:
        self.reply(reply, self.refusal(error))

    def refusal(self, error: ApiError) -> bytes:
        return b'{"error":%s,%s,"seq":0}' % (json.encode(error.body), self._stream)

    def reply(self, reply: bytes, payload: bytes) -> None:
        if reply:
            self._reply_to.append(reply)
            self._replies.append(payload)

    def propose_draft(self, gateway: Address | None) -> Job:
        """Propose the draft, whose answers go to `gateway`. A large one goes one entry per turn."""
        run, meta, replica = self._run, self._meta, self._replica
        replies = self._pop_replies()
        if gateway and replies and self._contents.config.persist_mode == "async":
            replica.send_to_gateway(gateway, replies)
            replies = None
        if not run.subjects and meta is None:
            if gateway and replies:
                replica.read_index(partial(replica.send_to_gateway, gateway, replies))
            return
        count, size_bytes = 0 if run.times else len(run.subjects), self._size_bytes
        whole = run if self._republisher else None
        self._run, self._meta, self._size_bytes = MessageRun(0, 0, [], [], []), None, 0
        if count and sum(map(len, run.payloads)) + sum(map(len, run.headers)) > self._entry_bytes:
            meta = meta or WriteMeta()
            meta.first_seq = run.first_seq
            *parts, run = self._split(run)
            parts.reverse()
            while parts:
                replica.propose(encode_run(parts.pop()), EntryKind.MESSAGES)
                yield Wait.NEXT_TURN if len(parts) % ENTRIES_AHEAD or not parts else Wait.APPLIED
        if meta is not None:
            meta.last_id = self._pending.last_id if run.subjects else b""
            run.metadata = entries.encode(meta)
        index = replica.propose(encode_run(run), EntryKind.MESSAGES)
        ids = meta.ids if meta else _NO_IDS
        self._proposals.append(_Proposal(index, count, size_bytes, ids, gateway, replies, whole))

    def propose_command(self, command: Command) -> None:
        self._replica.propose(entries.STREAM_PREFIX + entries.encode(command))

    def propose_removal(self, seqs: BitMap64) -> Job:
        """Remove messages, in as many entries as keep every replica's loop turns short."""
        for part in self._contents.slices(seqs):
            self.propose_command(entries.removal(part))
            yield Wait.APPLIED

    def on_committed(self, index: int) -> None:
        """Send the answers of the write at `index`, just before its entry applies.

        They need not wait for the apply, since no request can come between.
        """
        if not self._proposals or self._proposals[0].index != index:
            return
        replica, proposal = self._replica, self._proposals.popleft()
        if self._republisher and proposal.run:
            for gateway in replica.gateways()[:1]:
                for messages in self._republisher.messages(proposal.run, self._contents):
                    replica.send_to_gateway(gateway, messages)
        if proposal.gateway and proposal.replies:
            replica.send_to_gateway(proposal.gateway, proposal.replies)
            if not self._proposals:
                replica.send_queued()
        self._pending.on_applied(proposal.count, proposal.size_bytes, proposal.ids)

    def _pop_replies(self) -> Replies | None:
        if not self._reply_to:
            return None
        replies = Replies(self._contents.spec.account, self._reply_to, self._replies)
        self._reply_to, self._replies = [], []
        return None if self._contents.config.no_ack else replies

    def _split(self, run: MessageRun) -> list[MessageRun]:
        starts, filled_bytes = [0], 0
        for at, size_bytes in enumerate(map(add, map(len, run.headers), map(len, run.payloads))):
            if filled_bytes and filled_bytes + size_bytes > self._entry_bytes:
                starts.append(at)
                filled_bytes = 0
            filled_bytes += size_bytes
        return [
            MessageRun(
                run.first_seq + start,
                run.time_ns + start,
                run.subjects[start:stop],
                run.headers[start:stop],
                run.payloads[start:stop],
                _MORE,
            )
            for start, stop in zip(starts, [*starts[1:], len(run.subjects)], strict=True)
        ]
