"""What a consumer can deliver now: messages that are due again, replays, and then its backlog."""

from bisect import bisect_right
from typing import Protocol

from jetray.consumer import limits
from jetray.consumer.backlog import Backlog
from jetray.consumer.outbox import Lot
from jetray.consumer.outcomes import Outcomes
from jetray.consumer.recall import Recall
from jetray.consumer.source import Source
from jetray.consumer.steps import Deliver, Skip
from jetray.consumer.tenure import Tenure
from jetray.protocol.dead_letters import without_replay_marks
from jetray.protocol.numerals import rows
from jetray.protocol.roster import ConsumerSpec
from jetray.store.messages import Batch

_REPLAY_GRAIN_NS = 1_000_000


class Outlet(Protocol):
    """A consumer's side towards its clients."""

    @property
    def demand(self) -> int: ...

    def wanted(self) -> int:
        """The most messages that it could take now."""

    def offer(self, lot: Lot) -> int:
        """Returns how many of the first it has put in the outbox."""

    def rest(self, drained: bool) -> None: ...


def reply_prefix(spec: ConsumerSpec) -> bytes:
    return f"$JS.ACK.{spec.stream}.{spec.name}.".encode()


class Supply:
    def __init__(self, tenure: Tenure, source: Source, outcomes: Outcomes) -> None:
        self._tenure = tenure
        self._source = source
        self._outcomes = outcomes
        self._backlog = Backlog()
        self._replaying = tenure.state.replays.seqs
        self._prefix = reply_prefix(tenure.spec)
        self._replay_upto: int | None = None  # the last sequence to deliver at its original pace
        self._replayed: tuple[int, int] | None = None  # the last one's time, and when it went

    @property
    def count(self) -> int:
        count = len(self._outcomes.due.originals) + len(self._backlog.seqs)
        return count + sum(self._replay_counts()) if self._replaying else count

    @property
    def deliverable(self) -> int:
        """As `count`, within `max_ack_pending`."""
        due, waiting = self._replay_counts() if self._replaying else (0, 0)
        due += len(self._outcomes.due.originals)
        return due + self._fitting(waiting + len(self._backlog.seqs))

    def new_backlog(self) -> Backlog:
        self._backlog = Backlog()
        return self._backlog

    def dispatch(self, outlet: Outlet) -> None:
        port, budget = self._tenure.port, limits.TURN_MESSAGES
        while outlet.demand and self.deliverable and (wanted := outlet.wanted()):
            if self._tenure.congested:
                return
            if budget <= 0:
                port.wake(port.now.mono_s)
                return
            recall = self._next_recall()
            lot = self._peek(recall, min(wanted, limits.LOT_MESSAGES))
            if not lot.seqs:
                if recall is self._outcomes.due.originals:
                    self._source.fetch(recall, limits.LOT_MESSAGES)
                elif recall is not None:
                    self._outcomes.replay_source.fetch(recall, limits.LOT_MESSAGES)
                return
            taken = outlet.offer(lot)
            budget -= max(taken, 1)
            if taken:
                self._take(lot, taken)
            elif lot.continued and len(lot.seqs) == 1:
                return  # until the next message has been read
        if outlet.demand:
            self._skip_ahead()
            outlet.rest(drained=not self.count)

    def _replay_counts(self) -> tuple[int, int]:
        """How many are due again, and how many are undelivered; none while they cannot be read."""
        outcomes = self._outcomes
        if outcomes.replay_source.problem:
            return 0, 0
        return len(outcomes.due.replays), len(outcomes.waiting_replays)

    def _next_recall(self) -> Recall | None:
        """The queue that goes ahead of the backlog, if any does."""
        outcomes = self._outcomes
        if outcomes.due.originals:
            return outcomes.due.originals
        due, waiting = self._replay_counts() if self._replaying else (0, 0)
        return outcomes.due.replays if due else outcomes.waiting_replays if waiting else None

    def _peek(self, recall: Recall | None, most: int) -> Lot:
        """The next messages. There are fewer than `deliverable` while bodies are being read."""
        state, backlog, waiting = self._tenure.state, self._backlog, self._outcomes.waiting_replays
        left, first = len(backlog.seqs), state.delivery + 1
        if recall is not None:
            batch = recall.peek(self._fitting(most) if recall is waiting else most)
            counts = list(map(state.next_delivery_count, batch.seqs))
            deliveries = list(range(first, first + len(counts)))
            left += len(waiting)
            lefts = [left - (n + 1) * (recall is waiting) for n in range(len(counts))]
            numbers = [counts, batch.seqs, deliveries, batch.times, lefts]
            return self._lot(batch, rows(self._prefix, numbers), fresh=False)
        fresh, paced = self._fitting(left), self._tenure.config.replay_policy == "original"
        batch = backlog.peek(min(most, fresh))
        if paced:
            batch = backlog.peek(self._paced(batch))
        count = len(batch.seqs)
        deliveries = list(range(first, first + count))
        numbers = [batch.seqs, deliveries, batch.times, list(range(left - 1, left - 1 - count, -1))]
        lot = self._lot(batch, rows(self._prefix + b"1.", numbers), fresh=True)
        if count < fresh and not paced:
            lot.continued = count > 1 or (most > 1 and self._source.reads_on)
        return lot

    def _take(self, lot: Lot, count: int) -> None:
        """The first `count` of the lot have been delivered."""
        tenure = self._tenure
        tenure.outbox.size_bytes += sum(map(len, lot.payloads[:count]))
        if not lot.fresh:
            if lot.seqs[0] in tenure.state.pending:
                self._outcomes.redelivered(lot.seqs[:count])
            else:
                self._outcomes.replays_delivered(lot.seqs[:count])
            return
        now_ns, held = tenure.clock_ns, tenure.config.ack_policy != "none"
        tenure.record(Deliver(self._backlog.take(count), now_ns, held))
        self._replayed = lot.times[count - 1], now_ns

    def _skip_ahead(self) -> None:
        """A client waits, and nothing matches: a later filter applies only from here on."""
        source, tenure = self._source, self._tenure
        if not self._backlog.seqs and source.searched > tenure.state.cursor:
            tenure.record(Skip(source.searched), lazy=True)

    def _fitting(self, count: int) -> int:
        """How many of so many first deliveries `max_ack_pending` has room for."""
        config = self._tenure.config
        if config.max_ack_pending <= 0:
            return count
        return max(min(count, config.max_ack_pending - len(self._tenure.state.pending)), 0)

    def _paced(self, batch: Batch) -> int:
        """How many may go now, if what was there at the start keeps its original gaps."""
        tenure = self._tenure
        if not batch.seqs:
            return 0
        if self._replay_upto is None:
            self._replay_upto = self._backlog.seqs.max()
        if batch.seqs[0] > self._replay_upto:
            return len(batch.seqs)
        time_ns, sent_ns = self._replayed or (batch.times[0], tenure.clock_ns)
        due_ns = sent_ns + batch.times[0] - time_ns
        if tenure.clock_ns < due_ns:
            tenure.port.wake(tenure.mono_s(due_ns))
            return 0
        return bisect_right(batch.times, batch.times[0] + _REPLAY_GRAIN_NS)

    def _lot(self, batch: Batch, replies: list[bytes], fresh: bool) -> Lot:
        replays = not fresh and batch.seqs and batch.seqs[0] in self._replaying
        blocks = batch.headers if replays else without_replay_marks(batch.headers)
        lot = Lot(batch.seqs, batch.times, batch.subjects, replies, blocks, batch.payloads, fresh)
        if self._tenure.config.headers_only:
            lot.drop_payloads()
        return lot
