"""Chooses a plain consumer's next deliveries: redeliveries, then replays, then the backlog.

Every message that a sink accepts is proposed as delivered in the same loop turn, so it is sent only
after that has committed. First deliveries stay within `max_ack_pending`.
"""

from bisect import bisect_right

from msgspec.structs import astuple

from jetray.consumer import limits
from jetray.consumer.acks.handler import AckHandler
from jetray.consumer.context import LeaderContext
from jetray.consumer.delivery.pull import Availability, PullSink
from jetray.consumer.delivery.push import PushSink
from jetray.consumer.feed.backlog import SequenceBacklog
from jetray.consumer.feed.redelivery_queue import RedeliveryQueue
from jetray.consumer.feed.session import StreamSession
from jetray.consumer.outbox import DeliveryBatch
from jetray.consumer.state.commands import Deliver, Skip
from jetray.protocol.api.dead_letters import without_replay_header
from jetray.protocol.number_columns import rows
from jetray.wire.batch import StoredBatch

_PACING_GRAIN_NS = 1_000_000  # messages that were stored this close together go out together

DeliverySink = PullSink | PushSink
"""Where a dispatcher sends messages.

A sink has a `demand` while clients want messages, and a `capacity()` for those that it could accept
now. `offer` puts a prefix of a batch in the outbox, and `on_idle` says that nothing more is coming.
"""


class Dispatcher(Availability):
    """Offers a plain consumer's messages to its sink, and proposes the deliveries."""

    def __init__(self, context: LeaderContext, session: StreamSession, acks: AckHandler) -> None:
        self.backlog = SequenceBacklog()
        self._context = context
        self._session = session
        self._acks = acks
        self._replaying = context.state.replays.seqs
        self._paced_upto: int | None = None  # the last sequence to deliver at its original pace
        self._last_paced: tuple[int, int] | None = None  # the last delivery's stored and sent times

    @property
    def count(self) -> int:
        """How many messages could be delivered, if there were no `max_ack_pending`."""
        count = len(self._acks.due.originals) + len(self.backlog.seqs)
        return count + sum(self._replay_counts()) if self._replaying else count

    @property
    def deliverable(self) -> int:
        """How many messages can be delivered within `max_ack_pending`."""
        due, waiting = self._replay_counts() if self._replaying else (0, 0)
        due += len(self._acks.due.originals)
        return due + self._within_max_ack_pending(waiting + len(self.backlog.seqs))

    def reset_backlog(self) -> None:
        self.backlog = SequenceBacklog()

    def dispatch(self, sink: DeliverySink) -> None:
        """Deliver until the sink, the prefetched messages or this turn's budget runs out."""
        budget = limits.TURN_MESSAGES
        while sink.demand and self.deliverable and (wanted := sink.capacity()):
            if self._context.congested:
                return
            if budget <= 0:
                self._context.schedule_next_turn()
                return
            queue, most = self._next_queue(), min(wanted, limits.BATCH_MESSAGES)
            batch = self._peek_backlog(most) if queue is None else self._peek_queue(queue, most)
            if not batch.seqs:
                if queue is self._acks.due.originals:
                    self._session.refill(queue, limits.BATCH_MESSAGES)
                elif queue is not None:
                    self._acks.replay_reader.refill(queue, limits.BATCH_MESSAGES)
                return
            taken = sink.offer(batch)
            budget -= max(taken, 1)
            if taken:
                self._on_delivered(batch, taken)
            elif batch.continued and len(batch.seqs) == 1:
                return  # until the next message has been fetched
        if sink.demand:
            self._skip_ahead()
            sink.on_idle(drained=not self.count)

    def _replay_counts(self) -> tuple[int, int]:
        """Count the replays that are due again and the undelivered ones; none if unreadable."""
        if self._acks.replay_reader.problem:
            return 0, 0
        return len(self._acks.due.replays), len(self._acks.waiting_replays)

    def _next_queue(self) -> RedeliveryQueue | None:
        """Return the queue that goes ahead of the backlog, if any does."""
        if self._acks.due.originals:
            return self._acks.due.originals
        due, waiting = self._replay_counts() if self._replaying else (0, 0)
        return self._acks.due.replays if due else self._acks.waiting_replays if waiting else None

    def _peek_queue(self, queue: RedeliveryQueue, most: int) -> DeliveryBatch:
        """Return the next redeliveries or replays, as far as they are fetched."""
        state, waiting = self._context.state, self._acks.waiting_replays
        stored = queue.peek(self._within_max_ack_pending(most) if queue is waiting else most)
        counts = list(map(state.next_delivery_count, stored.seqs))
        first, left = state.consumer_seq + 1, len(self.backlog.seqs) + len(waiting)
        consumer_seqs = list(range(first, first + len(counts)))
        lefts = [left - (n + 1) * (queue is waiting) for n in range(len(counts))]
        numbers = [counts, stored.seqs, consumer_seqs, stored.times, lefts]
        return self._outgoing(stored, rows(self._context.ack_prefix, numbers), fresh=False)

    def _peek_backlog(self, most: int) -> DeliveryBatch:
        """Return the next first deliveries, as far as they are prefetched."""
        left, first = len(self.backlog.seqs), self._context.state.consumer_seq + 1
        allowed = self._within_max_ack_pending(left)
        stored = self.backlog.peek(min(most, allowed))
        if paced := self._context.config.replay_policy == "original":
            stored = self.backlog.peek(self._paced_count(stored))
        count = len(stored.seqs)
        consumer_seqs = list(range(first, first + count))
        lefts = list(range(left - 1, left - 1 - count, -1))
        numbers = [stored.seqs, consumer_seqs, stored.times, lefts]
        batch = self._outgoing(stored, rows(self._context.ack_prefix + b"1.", numbers), fresh=True)
        if count < allowed and not paced:
            batch.continued = count > 1 or (most > 1 and self._session.can_prefetch)
        return batch

    def _on_delivered(self, batch: DeliveryBatch, count: int) -> None:
        """Propose the delivery of the first `count` messages, which the sink has accepted."""
        context = self._context
        context.outbox.count_payloads(sum(map(len, batch.payloads[:count])))
        if batch.fresh:
            now_ns, awaits_ack = context.clock_ns, context.config.ack_policy != "none"
            context.propose(Deliver(self.backlog.pop(count), now_ns, awaits_ack))
            self._last_paced = batch.times[count - 1], now_ns
        elif batch.seqs[0] in context.state.pending:
            self._acks.on_redelivered(batch.seqs[:count])
        else:
            self._acks.on_replays_delivered(batch.seqs[:count])

    def _skip_ahead(self) -> None:
        """Move the cursor past sequences that do not match, while a client is waiting.

        If the filter is changed later, it applies only from there on.
        """
        session, context = self._session, self._context
        if not self.backlog.seqs and session.searched_seq > context.state.cursor:
            context.propose(Skip(session.searched_seq), lazy=True)

    def _within_max_ack_pending(self, count: int) -> int:
        """Return how many of `count` first deliveries `max_ack_pending` has room for."""
        config = self._context.config
        if config.max_ack_pending <= 0:
            return count
        return max(min(count, config.max_ack_pending - len(self._context.state.pending)), 0)

    def _paced_count(self, batch: StoredBatch) -> int:
        """Return how many of the batch may go now under `replay_policy: original`.

        Only the messages that were in the stream at the start keep their original gaps.
        """
        context = self._context
        if not batch.seqs:
            return 0
        if self._paced_upto is None:
            self._paced_upto = self.backlog.seqs.max()
        if batch.seqs[0] > self._paced_upto:
            return len(batch.seqs)
        time_ns, sent_ns = self._last_paced or (batch.times[0], context.clock_ns)
        due_ns = sent_ns + batch.times[0] - time_ns
        if context.clock_ns < due_ns:
            context.replica.schedule_tick(context.to_mono_s(due_ns))
            return 0
        return bisect_right(batch.times, batch.times[0] + _PACING_GRAIN_NS)

    def _outgoing(self, stored: StoredBatch, replies: list[bytes], fresh: bool) -> DeliveryBatch:
        seqs, times, subjects, blocks, payloads = astuple(stored)
        if fresh or not seqs or seqs[0] not in self._replaying:
            blocks = without_replay_header(blocks)  # which a publisher must not be able to forge
        batch = DeliveryBatch(seqs, times, subjects, replies, blocks, payloads, fresh)
        if self._context.config.headers_only:
            batch.drop_payloads()
        return batch
