"""How a group's leases end, and what that does to their keys.

Only the present delivery may refuse, terminate or extend. An ack from an earlier one completes the
message, which is then void: it shuts its key until its holder answers or times out.

A run is answered in order. An answer that overtakes, as when the one before it was lost, is itself
treated as lost, since the earlier message may yet come again.
"""

from collections.abc import Callable

from pyroaring import BitMap64

from jetray.consumer import acks, limits, statuses, steps
from jetray.consumer.acks import Delivery
from jetray.consumer.dead_letters import MAX_DELIVER, TOO_MANY_HOPS, terminated
from jetray.consumer.groups import supervised
from jetray.consumer.groups.lines import Lines
from jetray.consumer.groups.loads import Loads
from jetray.consumer.outcomes import DROPPED, Outcomes
from jetray.consumer.tenure import Tenure
from jetray.protocol.errors import ApiError
from jetray.protocol.group_api import parks
from jetray.protocol.letters import Address
from jetray.protocol.traffic import NEXT, Acks


class Verdicts(Outcomes):
    def __init__(self, tenure: Tenure, other: Callable[[bytes, bytes], None]) -> None:
        super().__init__(tenure, other)
        self._holds = tenure.state.holds
        self.lines = Lines(tenure)
        self.loads = Loads(tenure.state)
        if leased := list(tenure.state.pending - self._holds.resting):
            tenure.record(steps.Postpone(leased, tenure.clock_ns, steps.ACK_WAIT), lazy=True)

    def new_lines(self) -> Lines:
        self.lines = Lines(self._tenure)
        return self.lines

    def rebuild(self) -> None:
        self.loads = Loads(self._tenure.state)
        super().rebuild()

    def take(self, gateway: Address, letter: Acks) -> None:
        columns = None
        if not self._tenure.config.sample_freq:
            columns = acks.plain_columns(letter.subjects, letter.payloads)
        if columns is not None:
            seqs, numbers = columns
            holds = map(self._holds.held.get, seqs)
            if [hold and hold[2] for hold in holds] == numbers and self.lines.are_fronts(seqs):
                self._acknowledge(BitMap64(seqs))
                if any(letter.replies):
                    self._tenure.outbox.receipts.add(gateway, list(filter(None, letter.replies)))
                return
        self._take_singly(gateway, letter)

    def take_back(self, replies: list[bytes]) -> None:
        holds = self._holds
        for delivery in filter(None, map(acks.delivery_of, replies)):
            seq, hold = delivery.seq, holds.held.get(delivery.seq)
            if hold is not None and hold[2] == delivery.consumer_seq and seq not in holds.resting:
                suspect = seq in holds.suspects
                self._end_lease(seq, spared=True)
                if suspect and seq in holds.held:
                    self._tenure.record(steps.Suspect(BitMap64([seq])))

    def forget(self, gone: BitMap64, reason: str = DROPPED) -> None:
        tenure, state, holds = self._tenure, self._tenure.state, self._holds
        pending = (gone & state.pending) - holds.void
        self._advise_ended(pending, reason)
        shutting = pending - holds.resting
        shutting.update([seq for seq in pending if seq in holds.parked and holds.held[seq][0]])
        if shutting:
            tenure.record(steps.Void(shutting, removes=False))
        self._forget((pending - shutting) | (gone & state.exhausted) | (gone & holds.skipped))

    def expire(self) -> None:
        holds, ended = self._holds, []
        if self.lines.deferred and not self.replay_source.problem:
            self.lines.queue.extendleft(reversed(self.lines.deferred))
            self.lines.deferred.clear()
        for seq in self.leases.overdue(limits.TURN_LEASES):
            if seq in holds.resting:
                self.lines.reconsider(holds.held[seq][0] or seq)
            elif supervised.extend_to_minimum(self._tenure, seq):
                self.leases.retimed([seq])
            else:
                ended.append(seq)
        if ended:
            supervised.end_unanswered(self._tenure, ended, self._end_lease)

    def evict(self, member: str) -> int:
        """End a member's leases as if they had timed out, and count them."""
        held, leased = self._holds.held, self._tenure.state.pending - self._holds.resting
        seqs = [seq for seq in leased if held[seq][1] == member]
        return supervised.end_unanswered(self._tenure, seqs, self._end_lease)

    def unpark(self, seq: int, skip: bool) -> None:
        holds = self._holds
        key, reason = holds.held[seq][0], holds.parked[seq]
        self._tenure.record(steps.Unpark(seq))
        if seq in holds.void:
            self._forget(BitMap64([seq]))
        elif not skip:
            self.lines.reconsider(key or seq)
        elif self._tenure.config.dead_letter and reason != TOO_MANY_HOPS:
            self._condemn([seq], reason)
        else:
            self._acknowledge(BitMap64([seq]))

    def _take_singly(self, gateway: Address, letter: Acks) -> None:
        tenure, state, holds = self._tenure, self._tenure.state, self._holds
        acked = BitMap64()
        for delivery, reply, payload in self._answers(letter):
            seq = delivery.seq
            if payload.startswith(acks.RENEWAL):
                self._acknowledge(self._covered(acked))
                acked = BitMap64()
                status = self._renew(delivery, payload)
                if reply:
                    tenure.outbox.status(gateway, reply, status)
                continue
            if seq in holds.skipped:
                continue
            hold = holds.held.get(seq)
            if hold is not None and payload != acks.PROGRESS and self._overtakes(seq, acked):
                continue
            leased = hold is not None and seq not in holds.resting and seq not in acked
            present = leased and hold is not None and hold[2] == delivery.consumer_seq
            if payload in acks.PLAIN_ACKS or payload.startswith(NEXT):
                if present:
                    self._sample(delivery)
                if present or not leased:
                    acked.add(seq)
                else:
                    self._finish_replays(BitMap64([seq]))
                    removes = tenure.terms.retention == "workqueue"
                    tenure.record(steps.Void(BitMap64([seq]), removes))
            elif present:
                self._acknowledge(self._covered(acked))
                acked = BitMap64()
                self._answer(delivery, payload)
            if reply and seq in state.dying and payload.startswith(acks.TERM):
                self.dead_letters.confirm_later(seq, gateway, reply)
            elif reply:
                tenure.outbox.receipts.add(gateway, [reply])
        self._acknowledge(self._covered(acked))

    def _renew(self, delivery: Delivery, payload: bytes) -> bytes:
        """Extend the delivery's lease if it stands, and return the status that says so."""
        try:
            renewal = acks.renewal_of(payload)
        except ApiError as error:
            return statuses.bad_request(error.body.description)
        hold = self._holds.held.get(delivery.seq)
        if hold is None or hold[2] != delivery.consumer_seq or delivery.seq in self._holds.resting:
            return statuses.LEASE_ENDED
        self._answer(delivery, acks.PROGRESS)
        if renewal.blame:
            self._tenure.record(steps.Blame(delivery.seq, renewal.delay))
        return statuses.LEASE_RENEWED

    def _overtakes(self, seq: int, acked: BitMap64) -> bool:
        line, void = self.lines.busy[self._holds.held[seq][0] or seq], self._holds.void
        return not all(each in acked or each in void for each in line[: line.index(seq)])

    def _answer(self, delivery: Delivery, payload: bytes) -> None:
        tenure, seq = self._tenure, delivery.seq
        if payload.startswith(acks.NAK):
            self._advise_nak(delivery)
            self._end_lease(seq, acks.nak_delay_ns(payload), spared=acks.nak_spares(payload))
        elif payload.startswith(acks.TERM):
            reason = acks.term_reason(payload)
            self._advise_end(delivery, reason.decode(errors="replace"))
            self._end_lease(seq, verdict=terminated(reason))
        elif payload == acks.PROGRESS:
            line = self.lines.busy[self._holds.held[seq][0] or seq]
            leased = [each for each in line if each not in self._holds.resting]
            tenure.record(steps.Postpone(leased, tenure.clock_ns, steps.ACK_WAIT))
            self.leases.retimed(leased)

    def _end_lease(
        self, seq: int, delay_ns: int = 0, verdict: bytes = b"", spared: bool = False
    ) -> None:
        """The message failed. Those behind it in its run come back, and are not blamed."""
        tenure, holds = self._tenure, self._holds
        key = holds.held[seq][0] or seq
        line = self.lines.busy[key]
        behind = [each for each in line[line.index(seq) + 1 :] if each not in holds.resting]
        self.loads.release([seq, *behind])
        if behind:
            tenure.record(steps.Rest(behind, tenure.clock_ns, 0, spared=True))
        tenure.record(steps.Rest([seq], tenure.clock_ns, delay_ns, spared))
        deliveries = tenure.state.deliveries_of(seq)
        needed = seq not in holds.void
        if needed and verdict:
            self._give_up(seq, verdict)
        elif needed and 0 < tenure.config.max_deliver <= deliveries - holds.spared.get(seq, 0):
            self._advise_spent(seq)
            self._give_up(seq, MAX_DELIVER)
        elif delay_ns:
            self.leases.retimed([seq])
        if holds.void:
            self._forget(BitMap64([seq, *behind]) & holds.void)
        self.lines.reconsider(key)

    def _give_up(self, seq: int, reason: bytes) -> None:
        config = self._tenure.config
        if parks(config.metadata, bool(config.dead_letter)) and seq not in self._replays.seqs:
            self._tenure.record(steps.Park(seq, reason))
        elif config.dead_letter:
            self._condemn([seq], reason)
        elif reason == MAX_DELIVER:
            self._exhaust(BitMap64([seq]))
        else:
            self._acknowledge(BitMap64([seq]))

    def _enqueue_replays(self, seqs: list[int]) -> None:
        self.lines.add_replays(seqs)

    def _dequeue_replays(self, seqs: BitMap64) -> None:
        self.lines.discard_replays(seqs)

    def _keep(self, reasons: dict[int, bytes]) -> None:
        if not parks(self._tenure.config.metadata, has_dead_letters=False):
            super()._keep(reasons)
            return
        self.dead_letters.discard(BitMap64(reasons))
        for seq, reason in reasons.items():
            self._tenure.record(steps.Park(seq, reason))

    def _covered(self, seqs: BitMap64) -> BitMap64:
        state = self._tenure.state
        return (seqs & state.pending) | (seqs & state.exhausted)

    def _leave(self, seqs: BitMap64) -> None:
        super()._leave(seqs)
        pending = seqs & self._tenure.state.pending
        self.loads.release(pending - self._holds.resting)
        self.lines.finish(pending)
