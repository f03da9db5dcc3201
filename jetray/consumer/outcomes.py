"""What becomes of delivered messages: acks, naks, timeouts, and giving up on them."""

from collections.abc import Callable, Iterable, Iterator

from pyroaring import BitMap64

from jetray.consumer import acks, limits, steps
from jetray.consumer.acks import Delivery
from jetray.consumer.dead_letters import MAX_DELIVER, TOO_MANY_HOPS, DeadLetters, terminated
from jetray.consumer.leases import Leases
from jetray.consumer.recall import Recall, Recalls
from jetray.consumer.replay_source import ReplaySource
from jetray.consumer.replays import Replay
from jetray.consumer.tenure import Tenure
from jetray.protocol.letters import Address
from jetray.protocol.traffic import NEXT, Acks
from jetray.stream.bitmaps import between

DROPPED = "Message deleted by stream limits"
_DEAD_LETTER_GONE = "Its dead letter was deleted before the replay was finished"


class Outcomes:
    def __init__(self, tenure: Tenure, other: Callable[[bytes, bytes], None]) -> None:
        """`other` gets what is no ack."""
        self._replays = tenure.state.replays
        self.due = Recalls(self._replays.seqs)  # for redelivery
        self.waiting_replays = Recall()  # outside a group
        self.replay_source = ReplaySource(tenure, self._lose_replays)
        self.leases = Leases(tenure)
        self.dead_letters = DeadLetters(tenure, self._acknowledge, self._end_loop)
        self._tenure = tenure
        self._other = other

    def rebuild(self) -> None:
        """Work out afresh, from the state and the config, what is due and when."""
        self.due, self.waiting_replays = Recalls(self._replays.seqs), Recall()
        self.replay_source.start_over()
        if not self._tenure.config.dead_letter:
            self.cancel_replays(self._replays.seqs.copy(), "The consumer has no dead letters")
        if not self._tenure.config.group_key:
            pending = self._tenure.state.pending
            self.waiting_replays.add(seq for seq in self._replays.by_seq if seq not in pending)
        if self._tenure.state.dying and not self._tenure.config.dead_letter:
            self._keep(dict(self._tenure.state.dying))
        self.leases.rebuild()
        self.dead_letters.rebuild()

    def take(self, gateway: Address, letter: Acks) -> None:
        tenure = self._tenure
        seqs = None
        if not tenure.config.sample_freq and not self._replays.seqs:
            seqs = acks.plain_acks(letter.subjects, letter.payloads)
        if not seqs or 0 in seqs or seqs.max() > tenure.state.cursor:
            self._take_singly(gateway, letter)
            return
        self._acknowledge(self._covered(seqs))
        if any(letter.replies):
            tenure.outbox.receipts.add(gateway, list(filter(None, letter.replies)))

    def take_back(self, replies: list[bytes]) -> None:
        """Make the messages with these ack subjects due again. They reached nobody."""
        tenure, state = self._tenure, self._tenure.state
        seqs = [
            each.seq
            for each in filter(None, map(acks.delivery_of, replies))
            if each.seq in state.pending
            and each.seq not in state.dying
            and each.deliveries == state.deliveries_of(each.seq)
        ]
        if seqs:
            tenure.record(steps.Undeliver(seqs, tenure.clock_ns))
            self.due.add(seqs)

    def add_replays(self, replays: dict[int, Replay]) -> None:
        new = [seq for seq in replays if seq not in self._replays.by_seq]
        self._tenure.record(steps.QueueReplays(replays))
        self._enqueue_replays(new)

    def cancel_replays(self, seqs: BitMap64, reason: str) -> None:
        """End these replays, and leave their dead letters where they are."""
        if not seqs:
            return
        waiting = seqs - self._tenure.state.pending
        self.forget(seqs - waiting, reason)
        if waiting:
            self._advise_ended(waiting, reason)
            self._dequeue_replays(waiting)
            self._tenure.record(steps.Forget(waiting))

    def forget(self, gone: BitMap64, reason: str = DROPPED) -> None:
        state = self._tenure.state
        self._advise_ended(gone & state.pending, reason)
        self._forget((gone & state.pending) | (gone & state.exhausted))

    def expire(self) -> None:
        self._fall_due(self.leases.overdue(limits.TURN_MESSAGES))

    def expire_all(self) -> None:
        self._fall_due(list(self._tenure.state.pending))

    def redelivered(self, seqs: list[int]) -> None:
        self._tenure.record(steps.Redeliver(seqs, self._tenure.clock_ns))
        self.due.discard(seqs)
        self.leases.retimed(seqs)

    def replays_delivered(self, seqs: list[int]) -> None:
        self._tenure.record(steps.DeliverReplays(seqs, self._tenure.clock_ns))
        self.waiting_replays.discard(seqs)
        self.leases.retimed(seqs)

    def _enqueue_replays(self, seqs: list[int]) -> None:
        self.waiting_replays.add(seqs)

    def _dequeue_replays(self, seqs: BitMap64) -> None:
        self.waiting_replays.discard(seqs)

    def _lose_replays(self, seqs: BitMap64) -> None:
        self.cancel_replays(seqs, _DEAD_LETTER_GONE)

    def _finish_replays(self, seqs: BitMap64) -> None:
        if self._replays.seqs and (finished := seqs & self._replays.seqs):
            self._tenure.record(steps.FinishReplays(finished))

    def _answers(self, letter: Acks) -> Iterator[tuple[Delivery, bytes, bytes]]:
        """Those that are about a delivery, each with its reply subject and its payload."""
        columns = letter.subjects, letter.replies, letter.payloads
        for subject, reply, payload in zip(*columns, strict=True):
            delivery = acks.delivery_of(subject)
            if delivery is None:
                self._other(subject, payload)
                self.dead_letters.answered(subject, payload)
            elif replay := self._replays.by_seq.get(delivery.seq):
                if delivery.deliveries <= replay.deliveries:
                    delivery.seq = 0  # it answers a delivery from before the dead letter
                yield delivery, reply, payload
            elif 0 < delivery.seq <= self._tenure.state.cursor:
                yield delivery, reply, payload

    def _take_singly(self, gateway: Address, letter: Acks) -> None:
        tenure, state = self._tenure, self._tenure.state
        acked = BitMap64()
        delays_ns: dict[int, int] = {}
        last_acked = 0  # a consumer sequence
        for delivery, reply, payload in self._answers(letter):
            seq = delivery.seq
            leased = seq in state.pending and seq not in state.dying and seq not in acked
            if payload in acks.PLAIN_ACKS or payload.startswith(NEXT):
                if leased:
                    self._sample(delivery)
                acked.add(seq)
                last_acked = max(last_acked, delivery.consumer_seq if seq else 0)
            elif payload.startswith(acks.TERM):
                if seq not in acked and self._terminate(delivery, payload):
                    acked.add(seq)
                elif reply and seq in state.dying:
                    self.dead_letters.confirm_later(seq, gateway, reply)
                    continue
            elif leased and payload.startswith(acks.NAK):
                delays_ns[seq] = acks.nak_delay_ns(payload)
                self._advise_nak(delivery)
            elif leased and payload == acks.PROGRESS:
                delays_ns[seq] = steps.ACK_WAIT
            if reply:
                tenure.outbox.receipts.add(gateway, [reply])
        if acked:
            self._acknowledge(self._covered(acked) | self._replays_covered(last_acked))
        self._postpone(delays_ns)

    def _covered(self, seqs: BitMap64) -> BitMap64:
        """The unfinished messages that acks of these settle."""
        state = self._tenure.state
        unfinished = state.pending | state.exhausted if state.exhausted else state.pending
        if self._tenure.config.ack_policy != "all":
            return seqs & unfinished
        if replays := self._replays.seqs:
            last_seq = max(seqs - replays, default=0)
            covered = (between(unfinished, 0, last_seq) - replays) | (seqs & unfinished)
        else:
            covered = between(unfinished, 0, seqs.max())
        return covered - (BitMap64(state.dying) - seqs) if state.dying else covered

    def _replays_covered(self, consumer_seq: int) -> BitMap64:
        """With `ack_policy: all`, an ack settles the replays that were delivered before it."""
        state = self._tenure.state
        pending = self._replays.seqs & state.pending
        return BitMap64(
            [
                seq
                for seq in (pending if self._tenure.config.ack_policy == "all" else ())
                if state.delivery_of(seq)[0] <= consumer_seq and seq not in state.dying
            ]
        )

    def _acknowledge(self, seqs: BitMap64) -> None:
        tenure = self._tenure
        if seqs:
            self._leave(seqs)
            self._finish_replays(seqs)
            tenure.record(steps.Ack(seqs, tenure.clock_ns, tenure.terms.retention == "workqueue"))

    def _forget(self, seqs: BitMap64) -> None:
        if seqs:
            self._leave(seqs & self._tenure.state.pending)
            self._tenure.record(steps.Forget(seqs))

    def _exhaust(self, seqs: BitMap64) -> None:
        self._leave(seqs)
        self._tenure.record(steps.Exhaust(seqs))

    def _keep(self, reasons: dict[int, bytes]) -> None:
        """These were to become dead letters and cannot, so they stay in the stream."""
        self._exhaust(BitMap64(reasons))

    def _end_loop(self, seqs: BitMap64) -> None:
        self._advise_ended(seqs, TOO_MANY_HOPS.decode())
        self._keep(dict.fromkeys(seqs, TOO_MANY_HOPS))

    def _leave(self, seqs: BitMap64) -> None:
        """These are about to be pending no more."""
        self.due.discard(seqs)
        self.dead_letters.discard(seqs)

    def _terminate(self, delivery: Delivery, payload: bytes) -> bool:
        """Whether the message simply counts as acknowledged."""
        state, seq = self._tenure.state, delivery.seq
        if seq in state.dying:
            return False
        reason = acks.term_reason(payload)
        if seq in state.pending or seq in state.exhausted:
            self._advise_end(delivery, reason.decode(errors="replace"))
        if seq not in state.pending or not self._tenure.config.dead_letter:
            return True
        self._condemn([seq], terminated(reason))
        return False

    def _postpone(self, delays_ns: dict[int, int]) -> None:
        tenure, state = self._tenure, self._tenure.state
        by_delay: dict[int, list[int]] = {}
        for seq, delay_ns in delays_ns.items():
            if seq in state.pending and seq not in state.dying:
                by_delay.setdefault(delay_ns, []).append(seq)
        for delay_ns, seqs in by_delay.items():
            tenure.record(steps.Postpone(seqs, tenure.clock_ns, delay_ns))
            if delay_ns:
                self.due.discard(seqs)
                self.leases.retimed(seqs)
            else:
                self._fall_due(seqs)

    def _fall_due(self, seqs: list[int]) -> None:
        if not seqs:
            return
        tenure, state = self._tenure, self._tenure.state
        most = tenure.config.max_deliver
        seqs = [seq for seq in seqs if seq not in state.dying]
        made, earlier = state.deliveries_of, self._replays.earlier_deliveries
        spent = BitMap64([seq for seq in seqs if 0 < most <= made(seq) - earlier(seq)])
        self.due.add(seq for seq in seqs if seq not in spent)
        if not spent:
            return
        for seq in spent:
            self._advise_spent(seq)
        if tenure.config.dead_letter:
            self._condemn(spent, MAX_DELIVER)
        else:
            self._exhaust(spent)

    def _condemn(self, seqs: Iterable[int], reason: bytes) -> None:
        condemned = BitMap64(seqs)
        self.due.discard(condemned)
        self.dead_letters.condemn(condemned, reason)

    def _sample(self, delivery: Delivery) -> None:
        tenure, state = self._tenure, self._tenure.state
        percent = tenure.config.sample_percent
        if percent and tenure.port.random.randrange(100) < percent:
            retry = state.retries.get(delivery.seq)
            at_ns = retry.at_ns if retry else state.delivery_of(delivery.seq)[1]
            fields = {**delivery.fields(), "ack_time": tenure.clock_ns - at_ns}
            tenure.advise("METRIC.CONSUMER.ACK", "metric.v1.consumer_ack", fields)

    def _advise_nak(self, delivery: Delivery) -> None:
        self._tenure.advise("ADVISORY.CONSUMER.MSG_NAKED", "advisory.v1.nak", delivery.fields())

    def _advise_spent(self, seq: int) -> None:
        fields = {"stream_seq": seq, "deliveries": self._tenure.state.deliveries_of(seq)}
        self._tenure.advise("ADVISORY.CONSUMER.MAX_DELIVERIES", "advisory.v1.max_deliver", fields)

    def _advise_ended(self, seqs: BitMap64, reason: str) -> None:
        state = self._tenure.state
        for seq in seqs if len(seqs) <= limits.GONE_ADVISORIES else ():
            number = state.delivery_of(seq)[0] if seq in state.pending else 0
            self._advise_end(Delivery(state.next_delivery_count(seq) - 1, seq, number), reason)

    def _advise_end(self, delivery: Delivery, reason: str) -> None:
        fields = {**delivery.fields(), **({"reason": reason} if reason else {})}
        self._tenure.advise("ADVISORY.CONSUMER.MSG_TERMINATED", "advisory.v1.terminated", fields)
