"""Chooses a plain consumer's next deliveries: redeliveries, then replays, then the backlog.

Every message that a sink accepts is proposed as delivered in the same loop turn, so it is sent only
after that has committed. First deliveries stay within `max_ack_pending`.
"""

from bisect import bisect_right
from typing import Protocol

from jetray.consumer import limits
from jetray.consumer.acks.handler import AckHandler
from jetray.consumer.context import LeaderContext
from jetray.consumer.feed.backlog import SequenceBacklog
from jetray.consumer.feed.redelivery_queue import RedeliveryQueue
from jetray.consumer.feed.session import StreamSession
from jetray.consumer.outbox import DeliveryBatch
from jetray.consumer.state.commands import Deliver, Skip
from jetray.protocol.api.dead_letters import without_replay_header
from jetray.protocol.number_columns import rows
from jetray.wire.batch import StoredBatch
from jetray.wire.placement import ConsumerSpec

_PACING_GRAIN_NS = 1_000_000


class DeliverySink(Protocol):
    """Where a dispatcher sends messages: to waiting pulls, or to a push subject."""

    @property
    def demand(self) -> int: ...

    def capacity(self) -> int:
        """Return the most messages that the sink could accept now."""

    def offer(self, outgoing: DeliveryBatch) -> int:
        """Put a prefix of the batch in the outbox, and return its length."""

    def on_idle(self, drained: bool) -> None: ...


def reply_prefix(spec: ConsumerSpec) -> bytes:
    """Return the start of the consumer's ack subjects."""
    return f"$JS.ACK.{spec.stream}.{spec.name}.".encode()


class Dispatcher:
    """Offers a plain consumer's messages to its sink, and proposes the deliveries."""

    def __init__(
        self, context: LeaderContext, session: StreamSession, ack_handler: AckHandler
    ) -> None:
        self._context = context
        self._session = session
        self._ack_handler = ack_handler
        self._backlog = SequenceBacklog()
        self._replaying = context.state.replays.seqs
        self._prefix = reply_prefix(context.spec)
        self._paced_upto: int | None = None  # the last sequence to deliver at its original pace
        self._last_paced: tuple[int, int] | None = None  # the last one's time, and when it went

    @property
    def count(self) -> int:
        """How many messages could be delivered, if there were no `max_ack_pending`."""
        count = len(self._ack_handler.due.originals) + len(self._backlog.seqs)
        return count + sum(self._replay_counts()) if self._replaying else count

    @property
    def deliverable(self) -> int:
        """How many messages can be delivered within `max_ack_pending`."""
        due, waiting = self._replay_counts() if self._replaying else (0, 0)
        due += len(self._ack_handler.due.originals)
        return due + self._within_max_ack_pending(waiting + len(self._backlog.seqs))

    def new_backlog(self) -> SequenceBacklog:
        self._backlog = SequenceBacklog()
        return self._backlog

    def dispatch(self, sink: DeliverySink) -> None:
        """Deliver until the sink, the prefetched messages or this turn's budget runs out."""
        replica, budget = self._context.replica, limits.TURN_MESSAGES
        while sink.demand and self.deliverable and (wanted := sink.capacity()):
            if self._context.congested:
                return
            if budget <= 0:
                replica.schedule_tick(replica.now.mono_s)
                return
            queue = self._next_queue()
            outgoing = self._peek(queue, min(wanted, limits.BATCH_MESSAGES))
            if not outgoing.seqs:
                if queue is self._ack_handler.due.originals:
                    self._session.refill(queue, limits.BATCH_MESSAGES)
                elif queue is not None:
                    self._ack_handler.replay_reader.refill(queue, limits.BATCH_MESSAGES)
                return
            taken = sink.offer(outgoing)
            budget -= max(taken, 1)
            if taken:
                self._on_delivered(outgoing, taken)
            elif outgoing.continued and len(outgoing.seqs) == 1:
                return  # until the next message has been read
        if sink.demand:
            self._skip_ahead()
            sink.on_idle(drained=not self.count)

    def _replay_counts(self) -> tuple[int, int]:
        """Count the replays that are due again and the undelivered ones; none if unreadable."""
        ack_handler = self._ack_handler
        if ack_handler.replay_reader.problem:
            return 0, 0
        return len(ack_handler.due.replays), len(ack_handler.waiting_replays)

    def _next_queue(self) -> RedeliveryQueue | None:
        """Return the queue that goes ahead of the backlog, if any does."""
        ack_handler = self._ack_handler
        if ack_handler.due.originals:
            return ack_handler.due.originals
        due, waiting = self._replay_counts() if self._replaying else (0, 0)
        return ack_handler.due.replays if due else ack_handler.waiting_replays if waiting else None

    def _peek(self, queue: RedeliveryQueue | None, most: int) -> DeliveryBatch:
        """Return the next messages of `queue` or else of the backlog, as far as they are fetched."""
        state, backlog, waiting = (
            self._context.state,
            self._backlog,
            self._ack_handler.waiting_replays,
        )
        left, first = len(backlog.seqs), state.consumer_seq + 1
        if queue is not None:
            batch = queue.peek(self._within_max_ack_pending(most) if queue is waiting else most)
            counts = list(map(state.next_delivery_count, batch.seqs))
            deliveries = list(range(first, first + len(counts)))
            left += len(waiting)
            lefts = [left - (n + 1) * (queue is waiting) for n in range(len(counts))]
            numbers = [counts, batch.seqs, deliveries, batch.times, lefts]
            return self._delivery_batch(batch, rows(self._prefix, numbers), fresh=False)
        fresh, paced = (
            self._within_max_ack_pending(left),
            self._context.config.replay_policy == "original",
        )
        batch = backlog.peek(min(most, fresh))
        if paced:
            batch = backlog.peek(self._paced_count(batch))
        count = len(batch.seqs)
        deliveries = list(range(first, first + count))
        numbers = [batch.seqs, deliveries, batch.times, list(range(left - 1, left - 1 - count, -1))]
        outgoing = self._delivery_batch(batch, rows(self._prefix + b"1.", numbers), fresh=True)
        if count < fresh and not paced:
            outgoing.continued = count > 1 or (most > 1 and self._session.can_prefetch)
        return outgoing

    def _on_delivered(self, outgoing: DeliveryBatch, count: int) -> None:
        """Propose the delivery of the first `count` messages, which the sink has accepted."""
        context = self._context
        context.outbox.size_bytes += sum(map(len, outgoing.payloads[:count]))
        if not outgoing.fresh:
            if outgoing.seqs[0] in context.state.pending:
                self._ack_handler.on_redelivered(outgoing.seqs[:count])
            else:
                self._ack_handler.on_replays_delivered(outgoing.seqs[:count])
            return
        now_ns, held = context.clock_ns, context.config.ack_policy != "none"
        context.propose(Deliver(self._backlog.pop(count), now_ns, held))
        self._last_paced = outgoing.times[count - 1], now_ns

    def _skip_ahead(self) -> None:
        """Move the cursor past sequences that do not match, while a client is waiting.

        If the filter is changed later, it applies only from there on.
        """
        session, context = self._session, self._context
        if not self._backlog.seqs and session.searched_seq > context.state.cursor:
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
            self._paced_upto = self._backlog.seqs.max()
        if batch.seqs[0] > self._paced_upto:
            return len(batch.seqs)
        time_ns, sent_ns = self._last_paced or (batch.times[0], context.clock_ns)
        due_ns = sent_ns + batch.times[0] - time_ns
        if context.clock_ns < due_ns:
            context.replica.schedule_tick(context.to_mono_s(due_ns))
            return 0
        return bisect_right(batch.times, batch.times[0] + _PACING_GRAIN_NS)

    def _delivery_batch(
        self, batch: StoredBatch, replies: list[bytes], fresh: bool
    ) -> DeliveryBatch:
        replays = not fresh and batch.seqs and batch.seqs[0] in self._replaying
        blocks = batch.headers if replays else without_replay_header(batch.headers)
        outgoing = DeliveryBatch(
            batch.seqs, batch.times, batch.subjects, replies, blocks, batch.payloads, fresh
        )
        if self._context.config.headers_only:
            outgoing.drop_payloads()
        return outgoing
