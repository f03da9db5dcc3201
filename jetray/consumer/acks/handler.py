"""What becomes of delivered messages: acks, naks, timeouts, and giving up on them.

Each outcome is proposed as a command, and an ack's reply waits in the outbox until that has
committed. The queues and timers here are derived from the state, so `rebuild` can recreate them.
"""

from collections.abc import Callable, Iterable, Iterator

from pyroaring import BitMap64

from jetray.consumer import limits
from jetray.consumer.acks import ack_format
from jetray.consumer.acks.ack_format import DeliveryId
from jetray.consumer.acks.dead_letter_publisher import (
    MAX_DELIVER,
    TOO_MANY_HOPS,
    DeadLetterPublisher,
    terminated_reason,
)
from jetray.consumer.acks.timers import AckTimers
from jetray.consumer.context import LeaderContext
from jetray.consumer.feed.redelivery_queue import RedeliveryQueue, RedeliveryQueues
from jetray.consumer.feed.replay_reader import ReplayReader
from jetray.consumer.state import commands
from jetray.consumer.state.replays import Replay
from jetray.wire.bitmaps import between
from jetray.wire.envelope import Address
from jetray.wire.gateway import ACK_NEXT, Acks

DROPPED = "Message deleted by stream limits"
_DEAD_LETTER_GONE = "Its dead letter was deleted before the replay was finished"


class AckHandler:
    """Handles a plain consumer's acks and ack timeouts. `GroupAckHandler` extends it."""

    def __init__(self, context: LeaderContext, other: Callable[[bytes, bytes], None]) -> None:
        """`other` gets what is no ack."""
        self._replays = context.state.replays
        self.due = RedeliveryQueues(self._replays.seqs)  # for redelivery
        self.waiting_replays = RedeliveryQueue()  # outside a group
        self.replay_reader = ReplayReader(context, self._on_dead_letters_gone)
        self.timers = AckTimers(context)
        self.dead_letters = DeadLetterPublisher(context, self._acknowledge, self._on_too_many_hops)
        self._context = context
        self._on_other_subject = other

    def rebuild(self) -> None:
        """Recreate the redelivery queues and the timers from the state and the config."""
        self.due, self.waiting_replays = RedeliveryQueues(self._replays.seqs), RedeliveryQueue()
        self.replay_reader.reset()
        if not self._context.config.dead_letter:
            self.cancel_replays(self._replays.seqs.copy(), "The consumer has no dead letters")
        if not self._context.config.group_key:
            pending = self._context.state.pending
            self.waiting_replays.add(seq for seq in self._replays.by_seq if seq not in pending)
        if self._context.state.dead_lettering and not self._context.config.dead_letter:
            self._cancel_dead_letters(dict(self._context.state.dead_lettering))
        self.timers.rebuild()
        self.dead_letters.rebuild()

    def handle_acks(self, gateway: Address, envelope: Acks) -> None:
        """Handle one gateway's acks: as a bitmap if all are plain acks, or else one by one."""
        context = self._context
        seqs = None
        if not context.config.sample_freq and not self._replays.seqs:
            seqs = ack_format.plain_ack_seqs(envelope.subjects, envelope.payloads)
        if not seqs or 0 in seqs or seqs.max() > context.state.cursor:
            self._handle_one_by_one(gateway, envelope)
            return
        self._acknowledge(self._covered(seqs))
        if any(envelope.replies):
            context.outbox.confirmations.add(gateway, list(filter(None, envelope.replies)))

    def on_undelivered(self, replies: list[bytes]) -> None:
        """Make the messages with these ack subjects due again, since they reached nobody."""
        context, state = self._context, self._context.state
        seqs = [
            each.seq
            for each in filter(None, map(ack_format.parse_subject, replies))
            if each.seq in state.pending
            and each.seq not in state.dead_lettering
            and each.deliveries == state.delivery_count(each.seq)
        ]
        if seqs:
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
        self._redeliver_or_give_up(self.timers.pop_overdue(limits.TURN_MESSAGES))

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

    def _on_dead_letters_gone(self, seqs: BitMap64) -> None:
        self.cancel_replays(seqs, _DEAD_LETTER_GONE)

    def _finish_replays(self, seqs: BitMap64) -> None:
        if self._replays.seqs and (finished := seqs & self._replays.seqs):
            self._context.propose(commands.FinishReplays(finished))

    def _parse(self, envelope: Acks) -> Iterator[tuple[DeliveryId, bytes, bytes]]:
        """Yield the delivery, reply subject and payload of each ack that names a delivery."""
        columns = envelope.subjects, envelope.replies, envelope.payloads
        for subject, reply, payload in zip(*columns, strict=True):
            delivery = ack_format.parse_subject(subject)
            if delivery is None:
                self._on_other_subject(subject, payload)
                self.dead_letters.on_publish_ack(subject, payload)
            elif replay := self._replays.by_seq.get(delivery.seq):
                if delivery.deliveries <= replay.deliveries:
                    delivery.seq = 0  # it answers a delivery from before the dead letter
                yield delivery, reply, payload
            elif 0 < delivery.seq <= self._context.state.cursor:
                yield delivery, reply, payload

    def _handle_one_by_one(self, gateway: Address, envelope: Acks) -> None:
        context, state = self._context, self._context.state
        acked = BitMap64()
        delays_ns: dict[int, int] = {}
        last_acked = 0  # a consumer sequence
        for delivery, reply, payload in self._parse(envelope):
            seq = delivery.seq
            leased = seq in state.pending and seq not in state.dead_lettering and seq not in acked
            if payload in ack_format.PLAIN_ACKS or payload.startswith(ACK_NEXT):
                if leased:
                    self._sample(delivery)
                acked.add(seq)
                last_acked = max(last_acked, delivery.consumer_seq if seq else 0)
            elif payload.startswith(ack_format.TERM):
                if seq not in acked and self._terminate(delivery, payload):
                    acked.add(seq)
                elif reply and seq in state.dead_lettering:
                    self.dead_letters.confirm_when_stored(seq, gateway, reply)
                    continue
            elif leased and payload.startswith(ack_format.NAK):
                delays_ns[seq] = ack_format.nak_delay_ns(payload)
                self._advise_nak(delivery)
            elif leased and payload == ack_format.PROGRESS:
                delays_ns[seq] = commands.ACK_WAIT
            if reply:
                context.outbox.confirmations.add(gateway, [reply])
        if acked:
            self._acknowledge(self._covered(acked) | self._replays_covered(last_acked))
        self._postpone(delays_ns)

    def _covered(self, seqs: BitMap64) -> BitMap64:
        """Return the unfinished messages that acks of `seqs` finish, under the ack policy."""
        state = self._context.state
        unfinished = state.pending | state.exhausted if state.exhausted else state.pending
        if self._context.config.ack_policy != "all":
            return seqs & unfinished
        if replays := self._replays.seqs:
            last_seq = max(seqs - replays, default=0)
            covered = (between(unfinished, 0, last_seq) - replays) | (seqs & unfinished)
        else:
            covered = between(unfinished, 0, seqs.max())
        return (
            covered - (BitMap64(state.dead_lettering) - seqs) if state.dead_lettering else covered
        )

    def _replays_covered(self, consumer_seq: int) -> BitMap64:
        """Return the replays that `ack_policy: all` finishes with an ack of `consumer_seq`."""
        state = self._context.state
        pending = self._replays.seqs & state.pending
        return BitMap64(
            [
                seq
                for seq in (pending if self._context.config.ack_policy == "all" else ())
                if state.consumer_seq_and_time(seq)[0] <= consumer_seq
                and seq not in state.dead_lettering
            ]
        )

    def _acknowledge(self, seqs: BitMap64) -> None:
        """Propose that these messages are acknowledged."""
        context = self._context
        if seqs:
            self._untrack(seqs)
            self._finish_replays(seqs)
            context.propose(
                commands.Ack(seqs, context.clock_ns, context.definition.retention == "workqueue")
            )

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
        self._dead_letter([seq], terminated_reason(reason))
        return False

    def _postpone(self, delays_ns: dict[int, int]) -> None:
        """Restart the timers of these messages, each with its delay."""
        context, state = self._context, self._context.state
        by_delay: dict[int, list[int]] = {}
        for seq, delay_ns in delays_ns.items():
            if seq in state.pending and seq not in state.dead_lettering:
                by_delay.setdefault(delay_ns, []).append(seq)
        for delay_ns, seqs in by_delay.items():
            context.propose(commands.Postpone(seqs, context.clock_ns, delay_ns))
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

    def _dead_letter(self, seqs: Iterable[int], reason: bytes) -> None:
        condemned = BitMap64(seqs)
        self.due.discard(condemned)
        self.dead_letters.add(condemned, reason)

    def _sample(self, delivery: DeliveryId) -> None:
        context, state = self._context, self._context.state
        percent = context.config.sample_percent
        if percent and context.replica.random.randrange(100) < percent:
            retry = state.retries.get(delivery.seq)
            at_ns = retry.at_ns if retry else state.consumer_seq_and_time(delivery.seq)[1]
            fields = {**delivery.advisory_fields(), "ack_time": context.clock_ns - at_ns}
            context.advise("METRIC.CONSUMER.ACK", "metric.v1.consumer_ack", fields)

    def _advise_nak(self, delivery: DeliveryId) -> None:
        self._context.advise(
            "ADVISORY.CONSUMER.MSG_NAKED", "advisory.v1.nak", delivery.advisory_fields()
        )

    def _advise_max_deliveries(self, seq: int) -> None:
        fields = {"stream_seq": seq, "deliveries": self._context.state.delivery_count(seq)}
        self._context.advise("ADVISORY.CONSUMER.MAX_DELIVERIES", "advisory.v1.max_deliver", fields)

    def _advise_all_terminated(self, seqs: BitMap64, reason: str) -> None:
        state = self._context.state
        for seq in seqs if len(seqs) <= limits.GONE_ADVISORIES else ():
            number = state.consumer_seq_and_time(seq)[0] if seq in state.pending else 0
            self._advise_terminated(
                DeliveryId(state.next_delivery_count(seq) - 1, seq, number), reason
            )

    def _advise_terminated(self, delivery: DeliveryId, reason: str) -> None:
        fields = {**delivery.advisory_fields(), **({"reason": reason} if reason else {})}
        self._context.advise("ADVISORY.CONSUMER.MSG_TERMINATED", "advisory.v1.terminated", fields)
