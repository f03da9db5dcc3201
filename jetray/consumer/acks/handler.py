"""What becomes of delivered messages: acks, naks, timeouts, and giving up on them.

Each outcome is proposed as a command, and an ack's reply waits in the outbox until that has
committed. The queues and timers here are derived from the state, so `rebuild` can recreate them.
"""

from collections.abc import Callable, Iterator
from functools import partial

from jetray.consumer import limits, statuses
from jetray.consumer.acks import ack_format
from jetray.consumer.acks.ack_format import MAX_DELIVER, TOO_MANY_HOPS, DeliveryId, Nak
from jetray.consumer.acks.dead_letter_publisher import DeadLetterPublisher
from jetray.consumer.acks.timers import AckTimers
from jetray.consumer.context import LeaderContext
from jetray.consumer.feed.redelivery_queue import RedeliveryQueue, RedeliveryQueues
from jetray.consumer.feed.replay_reader import ReplayReader
from jetray.consumer.state import commands
from jetray.consumer.state.replays import Replay
from jetray.protocol.api import commit_api, group_api
from jetray.roaring import BitMap64
from jetray.wire.bitmaps import between
from jetray.wire.envelope import Address
from jetray.wire.gateway import Acks

DROPPED = "Message deleted by stream limits"
_GONE = "Its dead letter was deleted before the replay was finished"
_NO_STATE = commit_api.encode_reply("refused", f"the consumer has no {group_api.STATE}")

_OnSubject = Callable[[bytes], None]


class AckHandler:
    """Handles a plain consumer's acks and ack timeouts. `GroupAckHandler` extends it."""

    def __init__(self, context: LeaderContext, on_flow_reply: _OnSubject | None = None) -> None:
        """Replies to a push consumer's flow control come with the acks, for `on_flow_reply`."""
        self._context = context
        self._on_flow_reply = on_flow_reply
        self._replays = context.state.replays
        self._queued: dict[Address, Acks] = {}  # those of this loop turn, by gateway
        self.queued_count = 0
        self.due = RedeliveryQueues(self._replays.seqs)  # for redelivery
        self.waiting_replays = RedeliveryQueue()  # for their first delivery; empty in a group
        self.replay_reader = ReplayReader(context, partial(self.cancel_replays, reason=_GONE))
        self.timers = AckTimers(context)
        self.dead_letters = DeadLetterPublisher(context, self._acknowledge, self._on_too_many_hops)

    def rebuild(self) -> None:
        """Recreate the redelivery queues and the timers from the state and the config."""
        state, config, replays = self._context.state, self._context.config, self._replays
        self.due, self.waiting_replays = RedeliveryQueues(replays.seqs), RedeliveryQueue()
        self.replay_reader.reset()
        if not config.dead_letter:
            self.cancel_replays(replays.seqs.copy(), "The consumer has no dead letters")
        if not config.group_key:
            self.waiting_replays.add(seq for seq in replays.by_seq if seq not in state.pending)
        if state.dead_lettering and not config.dead_letter:
            self._cancel_dead_letters(dict(state.dead_lettering))
        self.timers.rebuild()
        self.dead_letters.rebuild()

    def queue_acks(self, gateway: Address, acks: Acks) -> None:
        """Keep acks until the end of the loop turn, so that a gateway's are handled together."""
        self.queued_count += len(acks.subjects)
        earlier = self._queued.setdefault(gateway, acks)
        if earlier is not acks:
            earlier.subjects += acks.subjects
            earlier.replies += acks.replies
            earlier.payloads += acks.payloads

    def handle_queued_acks(self) -> None:
        """Propose what this loop turn's acks mean, and put their replies in the outbox."""
        if not self._queued:
            return
        queued, self._queued, self.queued_count = self._queued, {}, 0
        sampling = self._context.config.sample_freq  # which needs a look at each ack
        if sampling or not self._acknowledge_plain(queued):
            for gateway, acks in queued.items():
                self._handle_one_by_one(gateway, acks)

    def _acknowledge_plain(self, queued: dict[Address, Acks]) -> bool:
        """Handle the acks as one command if all are plain, and otherwise change nothing."""
        subjects: list[bytes] = []
        payloads: list[bytes] = []
        for acks in queued.values():
            subjects += acks.subjects
            payloads += acks.payloads
        columns = ack_format.plain_ack_columns(subjects, payloads)
        if columns is None or (seqs := self._fast_path(*columns)) is None:
            return False
        self._acknowledge(seqs)
        for gateway, acks in queued.items():
            self._context.outbox.confirmations.add(gateway, acks.replies)
        return True

    def _fast_path(self, seqs: list[int], consumer_seqs: list[int]) -> BitMap64 | None:
        """Return the messages that these plain acks finish, or None if any needs a closer look."""
        acked = BitMap64(seqs)
        delivered = acked and 0 not in acked and acked.max() <= self._context.state.cursor
        return self._covered(acked) if delivered and not self._replays.seqs else None

    def on_undelivered(self, replies: list[bytes]) -> None:
        """Make the messages with these ack subjects due again, since they reached nobody."""
        context, count_of = self._context, self._context.state.delivery_count
        deliveries = filter(None, map(ack_format.parse_subject, replies))
        latest = [each.seq for each in deliveries if each.deliveries == count_of(each.seq)]
        if seqs := list(filter(self._awaits_ack, latest)):
            context.propose(commands.Undeliver(seqs, context.clock_ns))
            self.due.add(seqs)

    def add_replays(self, replays: dict[int, Replay]) -> None:
        """Queue these dead letters for delivery."""
        new = [seq for seq in replays if seq not in self._replays.by_seq]
        self._context.propose(commands.QueueReplays(replays))
        self._enqueue_replays(new)

    def cancel_replays(self, seqs: BitMap64, reason: str) -> None:
        """End these replays, and leave their dead letters where they are."""
        if not seqs:
            return
        waiting = seqs - self._context.state.pending
        self.forget(seqs - waiting, reason)
        if waiting:
            self._advise_all_terminated(waiting, reason)
            self._dequeue_replays(waiting)
            self._context.propose(commands.Forget(waiting))

    def forget(self, gone: BitMap64, reason: str = DROPPED) -> None:
        """Finish the unacknowledged messages among `gone`, with an advisory that gives `reason`."""
        state = self._context.state
        self._advise_all_terminated(gone & state.pending, reason)
        self._forget((gone & state.pending) | (gone & state.exhausted))

    def expire(self) -> None:
        """Handle the messages whose ack timers have run out."""
        if overdue := self.timers.pop_overdue(limits.TURN_MESSAGES):
            self._redeliver_or_give_up(overdue)

    def expire_all(self) -> None:
        """Treat every pending message as timed out."""
        self._redeliver_or_give_up(list(self._context.state.pending))

    def on_redelivered(self, seqs: list[int]) -> None:
        self._context.propose(commands.Redeliver(seqs, self._context.clock_ns))
        self.due.discard(seqs)
        self.timers.restart(seqs)

    def on_replays_delivered(self, seqs: list[int]) -> None:
        self._context.propose(commands.DeliverReplays(seqs, self._context.clock_ns))
        self.waiting_replays.discard(seqs)
        self.timers.restart(seqs)

    def _enqueue_replays(self, seqs: list[int]) -> None:
        self.waiting_replays.add(seqs)

    def _dequeue_replays(self, seqs: BitMap64) -> None:
        self.waiting_replays.discard(seqs)

    def _finish_replays(self, seqs: BitMap64) -> None:
        if self._replays.seqs and (finished := seqs & self._replays.seqs):
            self._context.propose(commands.FinishReplays(finished))

    def _awaits_ack(self, seq: int) -> bool:
        """Whether a message is pending, and not just waiting for its dead letter to be stored."""
        return seq in self._context.state.pending and seq not in self._context.state.dead_lettering

    def _delivery_of(self, subject: bytes) -> DeliveryId | None:
        return ack_format.parse_subject(subject)

    def _parse(self, gateway: Address, acks: Acks) -> Iterator[tuple[DeliveryId, bytes, bytes]]:
        """Yield the delivery, reply subject and payload of each ack that names a delivery."""
        columns = acks.subjects, acks.replies, acks.payloads
        for subject, reply, payload in zip(*columns, strict=True):
            delivery = self._delivery_of(subject)
            if payload.startswith(commit_api.COMMIT):
                if reply:
                    self._context.outbox.confirmations.add_answer(gateway, reply, _NO_STATE)
            elif delivery is None:
                if self._on_flow_reply:
                    self._on_flow_reply(subject)
                self.dead_letters.on_publish_ack(subject, payload)
            elif replay := self._replays.by_seq.get(delivery.seq):
                if delivery.deliveries <= replay.deliveries:
                    delivery.seq = 0  # it answers a delivery from before the dead letter
                yield delivery, reply, payload
            elif 0 < delivery.seq <= self._context.state.cursor:
                yield delivery, reply, payload

    def _handle_one_by_one(self, gateway: Address, acks: Acks) -> None:
        """Handle acks of any kind in order. Those that finish messages are proposed together."""
        context, state = self._context, self._context.state
        acked = BitMap64()
        delays_ns: dict[int, int] = {}
        last_acked = 0  # a consumer sequence
        for delivery, reply, payload in self._parse(gateway, acks):
            seq = delivery.seq
            awaited = seq in state.pending and seq not in state.dead_lettering and seq not in acked
            if ack_format.is_positive(payload):
                if awaited:
                    self._sample(delivery)
                acked.add(seq)
                last_acked = max(last_acked, delivery.consumer_seq if seq else 0)
            elif payload.startswith(ack_format.TERM):
                if seq not in acked and self._terminate(delivery, payload):
                    acked.add(seq)
                elif reply and seq in state.dead_lettering:
                    self.dead_letters.confirm_when_stored(seq, gateway, reply)
                    continue
            elif awaited and payload.startswith(ack_format.NAK):
                nak = ack_format.parse_nak(payload)
                delays_ns[seq] = nak.delay_ns
                status = self._on_nak(delivery, nak)
                if reply and nak.error:
                    context.outbox.add_status(gateway, reply, status)
                    continue
            elif awaited and payload == ack_format.PROGRESS:
                delays_ns[seq] = commands.ACK_WAIT
            if reply:
                context.outbox.confirmations.add(gateway, [reply])
        if acked:
            self._acknowledge(self._covered(acked) | self._replays_covered(last_acked))
        self._postpone(delays_ns)

    def _on_nak(self, delivery: DeliveryId, nak: Nak) -> bytes:
        """Record a nak's error and spare its delivery, if it asks. Return the message's status."""
        context, seq = self._context, delivery.seq
        self._advise_nak(delivery)
        if nak.uncounted and delivery.deliveries == context.state.delivery_count(seq):
            context.propose(commands.Undeliver([seq], context.clock_ns))
        self._record_error(seq, nak.error)
        made = context.state.delivery_count(seq) - self._replays.earlier_deliveries(seq)
        if not 0 < context.config.max_deliver <= made:
            return statuses.RETRY
        return statuses.DEAD_LETTER if context.config.dead_letter else statuses.DROPPED

    def _record_error(self, seq: int, error: bytes) -> None:
        """Keep why a message has failed. Past a bound, only a last delivery's error is kept."""
        context, errors = self._context, self._context.state.errors
        if not error or errors.get(seq) == error:
            return
        may_be_last = 0 < context.config.max_deliver <= context.state.delivery_count(seq)
        if may_be_last or seq in errors or len(errors) < limits.RETRIED_ERRORS:
            context.propose(commands.RecordError(seq, error))

    def _covered(self, seqs: BitMap64) -> BitMap64:
        """Return the unfinished messages that acks of `seqs` finish, under the ack policy."""
        state = self._context.state
        if self._context.config.ack_policy != "all":
            covered = seqs & state.pending
            return covered | (seqs & state.exhausted) if state.exhausted else covered
        unfinished = state.pending | state.exhausted if state.exhausted else state.pending
        if replays := self._replays.seqs:
            last_seq = max(seqs - replays, default=0)
            covered = (between(unfinished, 0, last_seq) - replays) | (seqs & unfinished)
        else:
            covered = between(unfinished, 0, seqs.max())
        if state.dead_lettering:  # only its own ack finishes a message before it is stored
            return covered - (BitMap64(state.dead_lettering) - seqs)
        return covered

    def _replays_covered(self, consumer_seq: int) -> BitMap64:
        """Return the replays that `ack_policy: all` finishes with an ack of `consumer_seq`."""
        state = self._context.state
        if self._context.config.ack_policy != "all":
            return BitMap64()
        awaited = filter(self._awaits_ack, self._replays.seqs & state.pending)
        return BitMap64([s for s in awaited if state.consumer_seq_and_time(s)[0] <= consumer_seq])

    def _acknowledge(self, seqs: BitMap64) -> None:
        """Propose that these messages are acknowledged. Every kind of ack ends up here."""
        if seqs:
            self._untrack(seqs)
            self._finish_replays(seqs)
            removes = self._context.definition.retention == "workqueue"
            self._context.propose_ack(commands.Ack(seqs, self._context.clock_ns, removes))

    def _forget(self, seqs: BitMap64) -> None:
        if seqs:
            self._untrack(seqs & self._context.state.pending)
            self._context.propose(commands.Forget(seqs))

    def _exhaust(self, seqs: BitMap64) -> None:
        self._untrack(seqs)
        self._context.propose(commands.Exhaust(seqs))

    def _cancel_dead_letters(self, reasons: dict[int, bytes]) -> None:
        """Leave in the stream the messages that were to become dead letters, and cannot."""
        self._exhaust(BitMap64(reasons))

    def _on_too_many_hops(self, seqs: BitMap64) -> None:
        self._advise_all_terminated(seqs, TOO_MANY_HOPS.decode())
        self._cancel_dead_letters(dict.fromkeys(seqs, TOO_MANY_HOPS))

    def _untrack(self, seqs: BitMap64) -> None:
        """Remove from the derived queues the messages that are about to stop being pending."""
        self.due.discard(seqs)
        self.dead_letters.discard(seqs)

    def _terminate(self, delivery: DeliveryId, payload: bytes) -> bool:
        """Handle a `+TERM`. Returns True if the message simply counts as acknowledged."""
        state, seq = self._context.state, delivery.seq
        if seq in state.dead_lettering:
            return False
        reason = ack_format.term_reason(payload)
        if seq in state.pending or seq in state.exhausted:
            self._advise_terminated(delivery, reason.decode(errors="replace"))
        if seq not in state.pending or not self._context.config.dead_letter:
            return True
        self._dead_letter(BitMap64([seq]), ack_format.terminated_reason(reason))
        return False

    def _postpone(self, delays_ns: dict[int, int]) -> None:
        """Restart the timers of these messages, each with its delay."""
        by_delay: dict[int, list[int]] = {}
        for seq, delay_ns in delays_ns.items():
            if self._awaits_ack(seq):
                by_delay.setdefault(delay_ns, []).append(seq)
        for delay_ns, seqs in by_delay.items():
            self._context.propose(commands.Postpone(seqs, self._context.clock_ns, delay_ns))
            if delay_ns:
                self.due.discard(seqs)
                self.timers.restart(seqs)
            else:
                self._redeliver_or_give_up(seqs)

    def _redeliver_or_give_up(self, seqs: list[int]) -> None:
        """Queue these messages for redelivery, except those that have used up `max_deliver`."""
        if not seqs:
            return
        context, state = self._context, self._context.state
        most = context.config.max_deliver
        seqs = [seq for seq in seqs if seq not in state.dead_lettering]
        made, earlier = state.delivery_count, self._replays.earlier_deliveries
        exhausted = BitMap64([seq for seq in seqs if 0 < most <= made(seq) - earlier(seq)])
        self.due.add(seq for seq in seqs if seq not in exhausted)
        if not exhausted:
            return
        for seq in exhausted:
            self._advise_max_deliveries(seq)
        if context.config.dead_letter:
            self._dead_letter(exhausted, MAX_DELIVER)
        else:
            self._exhaust(exhausted)

    def _dead_letter(self, seqs: BitMap64, reason: bytes) -> None:
        self.due.discard(seqs)
        self.dead_letters.add(seqs, reason)

    def _sample(self, delivery: DeliveryId) -> None:
        context, state = self._context, self._context.state
        percent = context.config.sample_percent
        if percent and context.replica.random.randrange(100) < percent:
            retry = state.retries.get(delivery.seq)
            at_ns = retry.at_ns if retry else state.consumer_seq_and_time(delivery.seq)[1]
            fields = {**delivery.advisory_fields(), "ack_time": context.clock_ns - at_ns}
            context.advise("ACK", "consumer_ack", fields, family="metric")

    def _advise_nak(self, delivery: DeliveryId) -> None:
        self._context.advise("MSG_NAKED", "nak", delivery.advisory_fields())

    def _advise_max_deliveries(self, seq: int) -> None:
        fields = {"stream_seq": seq, "deliveries": self._context.state.delivery_count(seq)}
        self._context.advise("MAX_DELIVERIES", "max_deliver", fields)

    def _advise_all_terminated(self, seqs: BitMap64, reason: str) -> None:
        state = self._context.state
        for seq in seqs if len(seqs) <= limits.GONE_ADVISORIES else ():
            consumer_seq = state.consumer_seq_and_time(seq)[0] if seq in state.pending else 0
            delivery = DeliveryId(state.next_delivery_count(seq) - 1, seq, consumer_seq)
            self._advise_terminated(delivery, reason)

    def _advise_terminated(self, delivery: DeliveryId, reason: str) -> None:
        fields = {**delivery.advisory_fields(), **({"reason": reason} if reason else {})}
        self._context.advise("MSG_TERMINATED", "terminated", fields)
