"""Turns admitted messages into entries, and sends each answer once what it rests on is committed.

Messages and answers gather in a draft, which applies whole or not at all. A refusal waits for the
draft's commit like an ack, or for a read index if there is nothing to commit, so a publisher's
answers keep their order. Publishes from all gateways share a draft, which the driver holds open
while earlier entries await their commit.

The writer alone changes the draft and `PendingWrites`, so it alone assigns sequences and times.
"""

from collections import deque
from functools import partial
from itertools import accumulate, compress, pairwise
from operator import add
from typing import Final

from msgspec import Struct, json
from msgspec.structs import replace

from jetray.protocol.api.errors import ApiError
from jetray.protocol.framing import size_of_columns
from jetray.protocol.number_columns import rows
from jetray.protocol.publish_headers import NatsHeaders, message_id
from jetray.raft.entry import EntryKind
from jetray.roaring import BitMap64
from jetray.store.format.run import MessageRun, decode_head, decode_run, encode_run
from jetray.stream.context import StreamContext
from jetray.stream.jobs import Job, Wait
from jetray.stream.limits import (
    BULK_BYTES,
    BULK_MESSAGES,
    DRAFT_MESSAGES,
    ENTRIES_AHEAD,
    FEW_MESSAGES,
    TURN_REMOVALS,
)
from jetray.stream.state import entries
from jetray.stream.state.contents import Columns
from jetray.stream.state.dedupe import batched_record, single_record
from jetray.stream.state.entries import Command, FastBatchProgress, WriteMeta
from jetray.stream.state.ttl import LATEST_NS
from jetray.stream.write import write_meta
from jetray.stream.write.incoming import Write
from jetray.stream.write.pending import PendingWrites
from jetray.stream.write.republish import Republisher
from jetray.wire.batch import StoredBatch
from jetray.wire.consumer_feed import OutputPosition
from jetray.wire.envelope import Address
from jetray.wire.gateway import Replies
from jetray.wire.sources import SourceCursor

_MORE: Final = entries.encode(WriteMeta(more=True))
_NO_IDS: dict[bytes, bytes] = {}


class _Proposal(Struct, gc=False):
    """A draft that is in the log and has not applied: what to send and forget once it commits."""

    index: int
    count: int
    size_bytes: int
    ids: dict[bytes, bytes]
    answers: dict[Address, Replies]
    run: MessageRun | None  # kept if it is to be republished


class StreamWriter:
    """Gives messages their sequences and times, and proposes all of the stream's own entries."""

    def __init__(self, stream: StreamContext) -> None:
        self.pending = PendingWrites(stream.state)
        self._stream, self._replica, self._contents = stream, stream.replica, stream.contents
        self._entry_bytes = stream.limits.entry_bytes
        self._name_field = b'"stream":' + json.encode(stream.contents.config.name)
        self._ack_prefix = b'{%s,"seq":' % self._name_field
        self._proposals: deque[_Proposal] = deque()
        self._republisher: Republisher | None = None
        # The draft:
        self._run = MessageRun(0, 0, [], [], [])
        self._whole_run: MessageRun | None = None  # if `_run` is only the last of its parts
        self._meta: WriteMeta | None = None
        self._count = 0  # of its messages that `PendingWrites` lists
        self._size_bytes = 0  # as `max_bytes` counts them
        self._data_bytes = 0
        self._answers: dict[Address, Replies] = {}
        self._gateway = stream.replica.address  # where the publishes in hand came from

    def on_configured(self) -> None:
        wanted = self._contents.config.republish
        self._republisher = Republisher(self._stream, wanted) if wanted else None

    # Messages.

    def stage(self, messages: Columns) -> int:
        """Give messages the next sequences and times in the draft. Return the first sequence."""
        run, pending, contents = self._run, self.pending, self._contents
        first_seq = pending.last_seq + 1
        count, now = len(messages.subjects), self._replica.now
        # The latest time that it may be, so that nothing expires early.
        time_ns = max(now.wall_ns + now.uncertainty_ns, pending.last_time_ns + 1)
        if not run.subjects:
            run.first_seq, run.time_ns = first_seq, time_ns
        elif run.times is None and time_ns != pending.last_time_ns + 1:
            run.times = list(range(run.time_ns, pending.last_time_ns + 1))
        if run.times is not None:
            run.times += range(time_ns, time_ns + count)
        run.subjects += messages.subjects
        run.headers += messages.headers
        run.payloads += messages.payloads
        size_bytes = contents.size_of_new(messages) if contents.config.max_bytes > 0 else 0
        self._count += count
        self._size_bytes += size_bytes
        self._data_bytes += size_of_columns(messages.headers, messages.payloads, 0, count)
        pending.append(messages.subjects, time_ns + count - 1, size_bytes)
        return first_seq

    def stage_mirrored(self, batch: StoredBatch) -> None:
        """Make the draft of messages that keep their sequences, and times that do not go back.

        `PendingWrites` does not list these messages, so no other write may be judged by it until
        they apply.
        """
        seqs, times, last_ns = batch.seqs, batch.times, self.pending.last_time_ns
        if times[0] < last_ns or times != sorted(times):
            times = list(accumulate(times, max, initial=last_ns))[1:]
            batch = replace(batch, times=times)
        explicit = None if seqs[-1] - seqs[0] == len(seqs) - 1 else seqs
        columns = batch.subjects, batch.headers, batch.payloads
        self._run = MessageRun(seqs[0], times[0], *columns, b"", explicit, times)
        self.pending.move_to(seqs[-1], times[-1], message_id(batch.headers[-1]))
        wall_ns = self._replica.now.wall_ns
        write_meta.add_mirrored(self._draft_meta(), self._stream.state, batch, wall_ns)

    # Metadata. Ids are of the messages that were staged last.

    def add_ids(self, write: Write, offsets: dict[bytes, int]) -> None:
        """Record the ids of a write or a span, each given with the offset of its message."""
        count, atomic, last_id = len(write.subjects), write.atomic, b""
        first_seq = self.pending.last_seq - count + 1
        first_ns = self.pending.last_time_ns - count + 1
        records: dict[bytes, bytes] = {}
        for each, offset in offsets.items():
            seq, time_ns = first_seq + offset, first_ns + offset
            if atomic:
                records[each] = batched_record(seq, time_ns, offset, count, len(offsets))
            else:
                records[each] = single_record(seq, time_ns)
            last_id = each if offset == count - 1 else b""
        self._record_ids(records if self._contents.config.duplicate_window else {}, last_id)

    def set_last_id(self, last_id: bytes) -> None:
        """Record the last message's id for `Nats-Expected-Last-Msg-Id` only."""
        if last_id:
            self._record_ids({}, last_id)

    def add_rollup(self, seq: int, subject: bytes) -> None:
        self._draft_meta().rollups.append((seq, subject))
        if not subject:
            self.pending.expect_removal_below(seq)

    def add_wildcard_rollup(self, seq: int, text: bytes) -> None:
        """Have the message at `seq` replace all that match a filter. None may be pending."""
        self._draft_meta().wildcard_rollups.append((seq, text))
        self.pending.expect_removal(self._contents.select([text]))

    def end_schedule(self, seq: int, subject: bytes) -> None:
        """Have the message at `seq` remove the schedule on another subject."""
        self._draft_meta().rollups.append((seq, subject))
        last_seq = self.pending.last_of(subject) or self._contents.table.last(subject)
        if last_seq < seq:
            self.pending.expect_removal(BitMap64([last_seq]))

    def add_timers(self, seq: int, hdrs: NatsHeaders) -> None:
        """Record the TTL or the schedule of a staged message."""
        time_ns = self.pending.last_time_ns - (self.pending.last_seq - seq)
        config, wall_ns = self._contents.config, self._replica.now.wall_ns
        write_meta.add_timers(self._draft_meta(), config, hdrs, seq, time_ns, wall_ns)

    def stage_delete_markers(self, subjects: list[bytes], header: bytes, ttl_ns: int) -> None:
        """Stage, for each subject, an empty message that rolls it up and has this TTL."""
        count, meta = len(subjects), self._draft_meta()
        first_seq = self.stage(Write(subjects, [header] * count, [b""] * count, {}))
        seqs = range(first_seq, first_seq + count)
        last_ns = min(self.pending.last_time_ns + ttl_ns, LATEST_NS)
        meta.rollups += zip(seqs, subjects, strict=True)
        meta.ttls += zip(seqs, range(last_ns - count + 1, last_ns + 1), strict=True)

    def set_next_firing(self, seq: int, due_ns: int | None) -> None:
        """Record when a repeating schedule next fires, or None if it never will."""
        self._draft_meta().repeats[seq] = due_ns

    def set_cursor(self, key: str, cursor: SourceCursor) -> None:
        self._draft_meta().cursors[key] = cursor

    def set_output_position(self, sender: str, position: OutputPosition) -> None:
        self._draft_meta().output_positions[sender] = position

    def set_fast_batch(self, batch_id: bytes, progress: FastBatchProgress | None) -> None:
        """Record how far a fast-ingest batch has come, or None if it has ended."""
        self._draft_meta().fast_batches[batch_id] = progress

    # Answers.

    def answer_through(self, gateway: Address) -> None:
        """Have the answers that are added from now on sent to this gateway."""
        self._gateway = gateway

    def ack_each(self, replies: list[bytes], first_seq: int) -> None:
        """Add a plain ack for each of several consecutive sequences. Many are made by column."""
        if len(replies) <= FEW_MESSAGES:
            for offset, reply in enumerate(replies):
                self.ack(reply, first_seq + offset, b"")
        elif seqs := list(compress(range(first_seq, first_seq + len(replies)), replies)):
            answers = self._open_answers()
            answers.subjects += filter(None, replies)
            answers.payloads += rows(self._ack_prefix, [seqs], b"}")

    def ack(self, reply: bytes, seq: int, more_fields: bytes) -> None:
        self.reply(reply, b'{%s,"seq":%d%s}' % (self._name_field, seq, more_fields))

    def refuse(self, reply: bytes, error: ApiError) -> None:
        self.reply(reply, self.refusal(error))

    def refusal(self, error: ApiError) -> bytes:
        return b'{"error":%s,%s,"seq":0}' % (json.encode(error.body), self._name_field)

    def reply(self, reply: bytes, payload: bytes) -> None:
        if reply:
            answers = self._open_answers()
            answers.subjects.append(reply)
            answers.payloads.append(payload)

    # Proposals.

    @property
    def room_bytes(self) -> int:
        """The headers and payloads that the draft can still take. Below 0 if it is too large."""
        room_bytes = self._entry_bytes - self._data_bytes
        return room_bytes if self._count < DRAFT_MESSAGES else min(room_bytes, 0)

    def leave_open(self) -> None:
        """Leave the draft open for more publishes, until the driver has it proposed."""
        is_bulk = self._count >= BULK_MESSAGES or self._data_bytes >= BULK_BYTES
        if self._contents.config.persist_mode == "async":
            self.propose_entry()  # its answers wait for no commit
        elif is_bulk:
            self.propose_entry()  # it is worth a round of its own, beside those in flight
        else:
            self._replica.hold_draft(self.propose_entry)
            self._replica.defer_flush()

    def propose_entry(self) -> None:
        """Propose the draft as one entry. If it has only answers, they wait for a read index.

        The driver may call it after the draft has gone, and then it does nothing.
        """
        run, meta, replica, answers = self._run, self._meta, self._replica, self._answers
        if not run.subjects and meta is None and not answers:
            return
        count, size_bytes, config = self._count, self._size_bytes, self._contents.config
        self._run, self._meta, self._answers = MessageRun(0, 0, [], [], []), None, {}
        self._count = self._size_bytes = self._data_bytes = 0
        if config.no_ack:
            answers = {}
        elif config.persist_mode == "async":
            self._send(answers)
            answers = {}
        if not run.subjects and meta is None:
            if answers:
                replica.read_index(partial(self._send, answers))
            return
        republished = (self._whole_run or run) if self._republisher else None
        self._whole_run = None
        if meta is not None:
            meta.last_id = self.pending.last_id if run.subjects else b""
            run.metadata = entries.encode(meta)
        index = replica.propose(encode_run(run), EntryKind.MESSAGES)
        ids = meta.ids if meta else _NO_IDS
        self._proposals.append(_Proposal(index, count, size_bytes, ids, answers, republished))

    def propose_draft(self) -> Job:
        """Propose the draft. One that is too large becomes several entries, one in each turn."""
        if self._data_bytes > self._entry_bytes:
            self._replica.hold_draft(None)
            self._whole_run = self._run
            self._draft_meta().first_seq = self._run.first_seq
            parts = self._split(self._run)
            self._run = parts.pop()
            parts.reverse()
            while parts:
                self._replica.propose(encode_run(parts.pop()), EntryKind.MESSAGES)
                yield Wait.NEXT_TURN if len(parts) % ENTRIES_AHEAD or not parts else Wait.APPLIED
        self.propose_entry()

    def propose_command(self, command: Command) -> None:
        self._replica.propose(entries.STREAM_PREFIX + entries.encode(command))

    def propose_and_reload(self, command: entries.Configure | entries.ClockChange) -> Job:
        """Propose a command that may move the stream's last sequence or time, and wait for it."""
        self.propose_command(command)
        yield Wait.APPLIED
        self.pending.reload()

    def propose_skip(self, last_seq: int) -> None:
        """Leave out every sequence up to `last_seq`. No staged message may be pending."""
        pending = self.pending
        self.propose_command(entries.SkipSequences(last_seq))
        pending.move_to(max(pending.last_seq, last_seq), pending.last_time_ns, pending.last_id)

    def propose_restored(self, data: bytes) -> None:
        """Propose an encoded run from a backup. It is encoded again only if it needs metadata."""
        pending, head = self.pending, decode_head(data)
        if 1 in head.has_headers:
            run, wall_ns = decode_run(data), self._replica.now.wall_ns
            meta = write_meta.restored(self._contents.config, head, run.headers, wall_ns)
            data = encode_run(replace(run, metadata=entries.encode(meta)))
        self._replica.propose(data, EntryKind.MESSAGES)
        pending.move_to(head.seqs[-1], max(pending.last_time_ns, head.times[-1]), pending.last_id)

    def propose_expiry(self, seqs: BitMap64) -> Job:
        """Remove expired messages, without making later writes wait until that has applied."""
        if seqs:
            self.pending.expect_removal(seqs)
            yield from self._propose_parts(seqs, expired=True)

    def propose_removal(self, seqs: BitMap64) -> Job:
        """Remove messages, and wait until that has applied."""
        if seqs.intersect(self._contents.live):
            yield from self._propose_parts(seqs, expired=False)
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
                for messages in self._republisher.messages(proposal.run):
                    replica.send_to_gateway(gateway, messages)
        if proposal.answers:
            self._send(proposal.answers)
            if not self._proposals:
                replica.send_queued()
        self.pending.on_applied(proposal.count, proposal.size_bytes, proposal.ids)

    def _propose_parts(self, seqs: BitMap64, expired: bool) -> Job:
        """Propose a removal as entries that are each quick to apply. None waits for another."""
        for number, part in enumerate(self._contents.slices(seqs)):
            if number and number % TURN_REMOVALS == 0:
                yield Wait.NEXT_TURN
            self.propose_command(entries.removal(part, expired))

    def _draft_meta(self) -> WriteMeta:
        if self._meta is None:
            self._meta = WriteMeta()
        return self._meta

    def _record_ids(self, records: dict[bytes, bytes], last_id: bytes) -> None:
        self._draft_meta().ids |= records
        self.pending.add_ids(records, last_id)

    def _open_answers(self) -> Replies:
        answers = self._answers.get(self._gateway)
        if answers is None:
            answers = self._answers[self._gateway] = Replies(self._contents.spec.account, [], [])
        return answers

    def _send(self, answers: dict[Address, Replies]) -> None:
        for gateway, replies in answers.items():
            self._replica.send_to_gateway(gateway, replies)

    def _split(self, run: MessageRun) -> list[MessageRun]:
        """Cut a run into runs of about `entry_bytes`, each marked as having more to follow."""
        starts, filled_bytes = [0], 0
        for at, size_bytes in enumerate(map(add, map(len, run.headers), map(len, run.payloads))):
            if filled_bytes and filled_bytes + size_bytes > self._entry_bytes:
                starts.append(at)
                filled_bytes = 0
            filled_bytes += size_bytes
        parts = []
        for start, stop in pairwise([*starts, len(run.subjects)]):
            columns = run.subjects[start:stop], run.headers[start:stop], run.payloads[start:stop]
            times = run.times[start:stop] if run.times else None
            time_ns = times[0] if times else run.time_ns + start
            parts.append(MessageRun(run.first_seq + start, time_ns, *columns, _MORE, None, times))
        return parts
