"""Stores the messages that a consumer has given up on, under its `jetray.dead_letter` subject.

The `DeadLetter` command commits first. The copy is then published, again and again under one
message id, until a stream acknowledges it. Only then does the original count as acknowledged.
"""

from collections.abc import Callable, Iterable
from functools import partial
from math import inf

from jetray.consumer import limits
from jetray.consumer.context import LeaderContext
from jetray.consumer.feed.redelivery_queue import RedeliveryQueue, RedeliveryQueues
from jetray.consumer.feed.replay_reader import ReplayReader
from jetray.consumer.feed.session import StreamSession
from jetray.consumer.state import commands
from jetray.consumer.state.group_state import KEY
from jetray.protocol.api import dead_letters
from jetray.protocol.api.api_json import format_time
from jetray.protocol.api.dead_letters import NO_ANSWER
from jetray.protocol.api.group_api import quote_key
from jetray.roaring import BitMap64
from jetray.wire.envelope import Address
from jetray.wire.gateway import Replies

_OnSeqs = Callable[[BitMap64], None]

_LOOPS = "since an update of the stream, it would loop back to this consumer"


class DeadLetterPublisher:
    """Publishes dead letters through a gateway, and retries until each is stored."""

    def __init__(self, context: LeaderContext, acknowledge: _OnSeqs, on_too_many_hops: _OnSeqs):
        """`acknowledge` gets the stored messages, and `on_too_many_hops` those in a loop."""
        self._unsent = RedeliveryQueues(context.state.replays.seqs)
        self.problem = ""  # why the last dead letter was not stored
        self._context = context
        self._acknowledge = acknowledge
        self._on_too_many_hops = on_too_many_hops
        self._sent: dict[bytes, int] = {}  # the sequences in flight, by their reply subjects
        self._stored = BitMap64()
        self._term_replies: dict[int, tuple[Address, bytes]] = {}
        self._retry_s = inf
        self._retry_delay_s = limits.RETRY_S
        self._refused = False
        self._attempts = 0

    def rebuild(self) -> None:
        """Start afresh with every dead letter that the state says is still to be stored."""
        state = self._context.state
        self._unsent = RedeliveryQueues(state.replays.seqs)
        self._sent, self._stored = {}, BitMap64()
        self.discard([seq for seq in self._term_replies if seq not in state.dead_lettering])
        if state.dead_lettering:
            self._send_after_commit(list(state.dead_lettering))

    def add(self, seqs: BitMap64, reason: bytes) -> None:
        """Propose that these messages become dead letters, and publish them once that commits."""
        self._context.propose(commands.DeadLetter(seqs, reason))
        self._send_after_commit(list(seqs))

    def confirm_when_stored(self, seq: int, gateway: Address, reply: bytes) -> None:
        """Confirm a `+TERM` only once its message has stopped being pending."""
        self._term_replies[seq] = gateway, reply

    def discard(self, seqs: Iterable[int]) -> None:
        """Drop these messages, which are no longer pending, and confirm their `+TERM`s."""
        self._unsent.discard(seqs)
        if self._term_replies:
            for seq in filter(self._term_replies.__contains__, seqs):
                gateway, reply = self._term_replies.pop(seq)
                self._context.outbox.confirmations.add(gateway, [reply])

    def on_publish_ack(self, subject: bytes, payload: bytes) -> None:
        """Handle a stream's response to a dead letter, if `subject` is the reply subject of one."""
        if subject not in self._sent:
            return
        problem = dead_letters.publish_error(payload)
        if problem not in ("", NO_ANSWER):
            self.problem, self._refused = problem, True
        elif not problem:
            self._stored.add(self._sent.pop(subject))
            self._retry_delay_s = limits.RETRY_S
            self._retry_s = min(self._retry_s, self._context.now_s + self._retry_delay_s)

    def flush(self) -> None:
        """Acknowledge the originals of stored dead letters, and publish those that are due."""
        replica, unstored = self._context.replica, self._context.state.dead_lettering
        if self._stored:
            stored, self._stored = self._stored, BitMap64()
            self._acknowledge(stored & self._context.state.pending)
        if not unstored:
            self._sent.clear()
            self.problem, self._retry_s = "", inf
            return
        if self._context.definition.dead_letters_loop:
            self.problem = _LOOPS
            return
        if not self._sent:
            self._retry_s = inf
        elif replica.now.mono_s >= self._retry_s:
            self._unsent.add(filter(unstored.__contains__, self._sent.values()))
            self.problem = self.problem if self._refused else NO_ANSWER
            self._sent, self._retry_s, self._refused = {}, inf, False
            self._retry_delay_s = min(2 * self._retry_delay_s, limits.MAX_RETRY_S)
            self._attempts += 1
        self._publish(self._unsent.originals)
        self._publish(self._unsent.replays)
        replica.schedule_tick(self._retry_s)

    def fetch_bodies(self, session: StreamSession, replay_reader: ReplayReader) -> None:
        """Fetch the messages that are to be published next, unless they are here already."""
        if self._context.state.dead_lettering:
            session.refill(self._unsent.originals, limits.DEAD_LETTERS_IN_FLIGHT)
            replay_reader.refill(self._unsent.replays, limits.DEAD_LETTERS_IN_FLIGHT)

    def _send_after_commit(self, seqs: list[int]) -> None:
        self._context.outbox.confirmations.add_callback(partial(self._enqueue, seqs))

    def _enqueue(self, seqs: list[int]) -> None:
        self._unsent.add(filter(self._context.state.dead_lettering.__contains__, seqs))
        self._context.schedule_next_turn()

    def _publish(self, unsent: RedeliveryQueue) -> None:
        context, replica, spec = self._context, self._context.replica, self._context.spec
        batch = unsent.peek(limits.DEAD_LETTERS_IN_FLIGHT - len(self._sent))
        if not batch.seqs:
            return
        hops = zip(batch.seqs, map(dead_letters.hops, batch.headers), strict=True)
        if looping := BitMap64([seq for seq, count in hops if count >= dead_letters.MAX_HOPS]):
            self._on_too_many_hops(looping)
            context.schedule_next_turn()
            return
        unsent.discard(batch.seqs)
        # A stream's response goes to one of this consumer's ack subjects, and comes with the acks.
        failures = zip(batch.seqs, batch.times, strict=True)
        replies = [context.ack_prefix + b"dead." + self._failure_id(*f, b".") for f in failures]
        self._sent.update(zip(replies, batch.seqs, strict=True))
        self._retry_s = min(self._retry_s, replica.now.mono_s + self._retry_delay_s)
        blocks = list(map(self._headers, batch.seqs, batch.times, batch.subjects, batch.headers))
        subjects = [context.config.dead_letter] * len(blocks)
        if gateways := replica.gateways():
            copies = Replies(spec.account, subjects, batch.payloads, blocks, replies)
            replica.send_to_gateway(gateways[self._attempts % len(gateways)], copies)

    def _headers(self, seq: int, time_ns: int, subject: bytes, original: bytes) -> bytes:
        context, state = self._context, self._context.state
        fields = [
            (b"Jetray-Stream", context.spec.stream.encode()),
            (b"Jetray-Consumer", context.spec.name.encode()),
            (b"Jetray-Subject", subject),
            (b"Jetray-Sequence", b"%d" % seq),
            (b"Jetray-Time", format_time(time_ns).encode()),
            (b"Jetray-Deliveries", b"%d" % state.delivery_count(seq)),
            (b"Jetray-Reason", state.dead_lettering[seq]),
        ]
        if seq in state.errors:
            fields.append((dead_letters.ERROR, state.errors[seq]))
        if state.is_group and (key := state.group.leases[seq][KEY]):
            fields.append((b"Jetray-Key", quote_key(key)))
        raft_group = context.replica.address.mailbox.encode()
        message_id = b"%b:%b" % (raft_group, self._failure_id(seq, time_ns, b":"))
        return dead_letters.dead_letter_headers(original, message_id, fields)

    def _failure_id(self, seq: int, time_ns: int, separator: bytes) -> bytes:
        """Return an id for this failure of a message, which may fail again after a reset or replay.

        The time tells apart two messages that had one sequence, before and after a recovery.
        """
        state = self._context.state
        name = separator.join([b"%d" % state.start_count, b"%d" % seq, b"%d" % time_ns])
        earlier = state.replays.earlier_deliveries(seq)
        return b"%b-%d" % (name, earlier) if earlier else name
