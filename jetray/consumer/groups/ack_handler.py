"""How a group's leases end, and what that does to their keys.

Only the delivery that holds the lease may nak, terminate or extend it. An ack from an earlier
delivery completes the message, which is then *obsolete*: it blocks its key until the holder answers
or times out.

A run of one key's messages is answered in order. An answer that overtakes another, as when that one
was lost, is itself treated as lost, since the earlier message may yet be delivered again.
"""

from jetray.consumer import limits, statuses
from jetray.consumer.acks import ack_format
from jetray.consumer.acks.ack_format import MAX_DELIVER, TOO_MANY_HOPS, DeliveryId
from jetray.consumer.acks.handler import DROPPED, AckHandler
from jetray.consumer.context import LeaderContext
from jetray.consumer.groups import supervised
from jetray.consumer.groups.key_queues import KeyQueues
from jetray.consumer.groups.member_loads import MemberLoads
from jetray.consumer.state import commands
from jetray.consumer.state.group_state import CONSUMER_SEQ, KEY
from jetray.protocol.api.errors import ApiError
from jetray.protocol.api.group_api import parks_on_failure
from jetray.roaring import BitMap64
from jetray.wire.envelope import Address
from jetray.wire.gateway import Acks


class GroupAckHandler(AckHandler):
    """Handles a group's acks and lease timeouts, and lets each key move on afterwards.

    A new leader keeps every live lease, and starts its `ack_wait` again.
    """

    takes_late_acks: bool = True  # whether an ack finishes its message after its lease has ended

    def __init__(self, context: LeaderContext) -> None:
        super().__init__(context)
        self._group = context.state.group
        self.queues = KeyQueues(context)
        self.loads = MemberLoads(context.state)
        if seqs := list(context.state.leased):
            context.propose(commands.Postpone(seqs, context.clock_ns, commands.ACK_WAIT), lazy=True)

    def reset_queues(self) -> None:
        self.queues = KeyQueues(self._context)

    def rebuild(self) -> None:
        self.loads = MemberLoads(self._context.state)
        super().rebuild()

    def _fast_path(self, seqs: list[int], consumer_seqs: list[int]) -> BitMap64 | None:
        """Accept plain acks if each names its message's latest lease, and all are in key order."""
        latest = [lease and lease[CONSUMER_SEQ] for lease in map(self._group.leases.get, seqs)]
        return BitMap64(seqs) if latest == consumer_seqs and self.queues.are_fronts(seqs) else None

    def _untrack(self, seqs: BitMap64) -> None:
        """Stop tracking these messages, free their members' capacity, and let their keys move on.

        `AckHandler._acknowledge` calls this just before it proposes the `Ack`.
        """
        super()._untrack(seqs)
        pending = seqs & self._context.state.pending
        self.loads.release(pending - self._group.unleased)
        self.queues.finish(pending)

    def on_undelivered(self, replies: list[bytes]) -> None:
        """End the leases of deliveries that reached nobody, without counting those deliveries."""
        for delivery in filter(None, map(self._delivery_of, replies)):
            if self._group.is_held_by(seq := delivery.seq, delivery.consumer_seq):
                suspect = seq in self._group.suspects
                self._end_lease(seq, delay_ns=0, uncounted=True)
                if suspect and seq in self._group.leases:
                    self._context.propose(commands.Suspect(BitMap64([seq])))

    def forget(self, gone: BitMap64, reason: str = DROPPED) -> None:
        """Finish the messages among `gone`. Leased and parked ones go on blocking their keys."""
        context, state, group = self._context, self._context.state, self._group
        pending = (gone & state.pending) - group.obsolete
        self._advise_all_terminated(pending, reason)
        blocking = pending - group.unleased
        blocking.update([seq for seq in pending if seq in group.parked and group.leases[seq][KEY]])
        if blocking:
            context.propose(commands.MarkObsolete(blocking, removes=False))
        self._forget((pending - blocking) | (gone & state.exhausted) | (gone & group.skipped))

    def expire(self) -> None:
        """End the leases that have timed out, and make keys ready whose retry delay is over."""
        group, ended = self._group, []
        if self.queues.deferred_keys and self._may_resume_deferred():
            self.queues.resume_deferred()
        for seq in self.timers.pop_overdue(limits.TURN_LEASES):
            if seq in group.unleased:
                self.queues.queue_retry_if_due(group.key_of(seq))
            elif supervised.extend_to_minimum(self._context, seq):
                self.timers.restart([seq])
            else:
                ended.append(seq)
        if ended:
            supervised.end_unanswered(self._context, ended, self._end_lease)

    def _may_resume_deferred(self) -> bool:
        return not self.replay_reader.problem

    def evict(self, member: str) -> int:
        """End a member's leases as if they had timed out, and count them."""
        seqs = [seq for seq in self._context.state.leased if self._group.member_of(seq) == member]
        return supervised.end_unanswered(self._context, seqs, self._end_lease)

    def unpark(self, seq: int, skip: bool) -> None:
        """Deliver a parked message again, or with `skip` give it up so that its key moves on."""
        group, reason = self._group, self._group.parked[seq]
        self._context.propose(commands.Unpark(seq))
        if seq in group.obsolete:
            self._forget(BitMap64([seq]))
        elif not skip:
            self.queues.queue_retry_if_due(group.key_of(seq))
        elif self._context.config.dead_letter and reason != TOO_MANY_HOPS:
            self._dead_letter(BitMap64([seq]), reason)
        else:
            self._acknowledge(BitMap64([seq]))

    def _handle_one_by_one(self, gateway: Address, acks: Acks) -> None:
        """Handle acks of any kind in order. Those that finish messages are proposed together."""
        context, state, group = self._context, self._context.state, self._group
        acked = BitMap64()
        for delivery, reply, payload in self._parse(gateway, acks):
            seq = delivery.seq
            if payload.startswith(ack_format.RENEWAL):
                self._acknowledge(self._covered(acked))
                acked = BitMap64()
                status = self._renew(delivery, payload)
                if reply:
                    context.outbox.add_status(gateway, reply, status)
                continue
            if seq in group.skipped:
                continue  # it has never been delivered
            if payload != ack_format.PROGRESS and self._overtakes(seq, acked):
                continue
            leased = group.is_leased(seq) and seq not in acked
            from_holder = leased and group.leases[seq][CONSUMER_SEQ] == delivery.consumer_seq
            if ack_format.is_positive(payload):
                if from_holder:
                    self._sample(delivery)
                elif not self.takes_late_acks and seq not in acked:
                    if reply and seq not in state.pending and seq not in state.exhausted:
                        context.outbox.confirmations.add(gateway, [reply])
                    continue
                if from_holder or not leased:
                    acked.add(seq)
                else:  # it comes from an earlier delivery, and a later one still has the lease
                    self._finish_replays(BitMap64([seq]))
                    removes = context.definition.retention == "workqueue"
                    context.propose(commands.MarkObsolete(BitMap64([seq]), removes))
            elif from_holder:
                self._acknowledge(self._covered(acked))
                acked = BitMap64()
                status = self._handle_from_holder(delivery, payload)
                if reply and status:
                    context.outbox.add_status(gateway, reply, status)
                    continue
            if reply and seq in state.dead_lettering and payload.startswith(ack_format.TERM):
                self.dead_letters.confirm_when_stored(seq, gateway, reply)
            elif reply:
                context.outbox.confirmations.add(gateway, [reply])
        self._acknowledge(self._covered(acked))

    def _renew(self, delivery: DeliveryId, payload: bytes) -> bytes:
        """Extend the delivery's lease if it is live, and return the status that says which."""
        try:
            renewal = ack_format.parse_renewal(payload)
        except ApiError as error:
            return statuses.bad_request(error.body.description)
        if not self._group.is_held_by(delivery.seq, delivery.consumer_seq):
            return statuses.LEASE_ENDED
        self._handle_from_holder(delivery, ack_format.PROGRESS)
        if renewal.blame:
            self._context.propose(commands.Blame(delivery.seq, renewal.delay))
        return statuses.LEASE_RENEWED

    def _overtakes(self, seq: int, acked: BitMap64) -> bool:
        """Whether `seq` is pending, and a message ahead of it in its key is still unfinished."""
        pending = self.queues.pending_with(seq) if seq in self._group.leases else [seq]
        ahead = pending[: pending.index(seq)]
        return not all(each in acked or each in self._group.obsolete for each in ahead)

    def _handle_from_holder(self, delivery: DeliveryId, payload: bytes) -> bytes:
        """Handle a nak, a term or an in-progress from the delivery that holds the lease.

        For a nak that gives an error, it returns the status that says what becomes of the message.
        """
        context, seq = self._context, delivery.seq
        if payload.startswith(ack_format.NAK):
            self._advise_nak(delivery)
            nak = ack_format.parse_nak(payload)
            self._record_error(seq, nak.error)
            self._end_lease(seq, nak.delay_ns, nak.uncounted)
            return self._status_after_failure(seq) if nak.error else b""
        if payload.startswith(ack_format.TERM):
            reason = ack_format.term_reason(payload)
            self._advise_terminated(delivery, reason.decode(errors="replace"))
            self._end_lease(seq, 0, uncounted=False, term=ack_format.terminated_reason(reason))
        elif payload == ack_format.PROGRESS:
            leased = list(filter(self._group.is_leased, self.queues.pending_with(seq)))
            context.propose(commands.Postpone(leased, context.clock_ns, commands.ACK_WAIT))
            self.timers.restart(leased)
        return b""

    def _status_after_failure(self, seq: int) -> bytes:
        if seq in self._group.parked:
            return statuses.PARKED
        if seq in self._context.state.dead_lettering:
            return statuses.DEAD_LETTER
        return statuses.RETRY if seq in self._group.leases else statuses.DROPPED

    def _end_lease(self, seq: int, delay_ns: int, uncounted: bool, term: bytes = b"") -> None:
        """End the lease of a message that has failed, and retry it or give it up.

        An `uncounted` delivery is not held against `max_deliver`. `term` is a `+TERM`'s reason.
        The messages behind it in its run are retried too, and their deliveries do not count.
        """
        context, group = self._context, self._group
        key, pending = group.key_of(seq), self.queues.pending_with(seq)
        behind = list(filter(group.is_leased, pending[pending.index(seq) + 1 :]))
        self.loads.release([seq, *behind])
        if behind:
            context.propose(commands.EndLease(behind, context.clock_ns, 0, uncounted=True))
        context.propose(commands.EndLease([seq], context.clock_ns, delay_ns, uncounted))
        deliveries = context.state.delivery_count(seq)
        needed = seq not in group.obsolete
        if needed and term:
            self._give_up(seq, term)
        elif needed and 0 < context.config.max_deliver <= deliveries - group.uncounted.get(seq, 0):
            self._advise_max_deliveries(seq)
            self._give_up(seq, MAX_DELIVER)
        elif delay_ns:
            self.timers.restart([seq])
        if group.obsolete:
            self._forget(BitMap64([seq, *behind]) & group.obsolete)
        self.queues.queue_retry_if_due(key)

    def _give_up(self, seq: int, reason: bytes) -> None:
        """Park, dead-letter or drop a message that has failed for good, as the config says."""
        config = self._context.config
        parks = parks_on_failure(config.metadata, bool(config.dead_letter))
        if parks and seq not in self._replays.seqs:
            self._context.propose(commands.Park(seq, reason))
        elif config.dead_letter:
            self._dead_letter(BitMap64([seq]), reason)
        elif reason == MAX_DELIVER:
            self._exhaust(BitMap64([seq]))
        else:
            self._acknowledge(BitMap64([seq]))

    def _enqueue_replays(self, seqs: list[int]) -> None:
        self.queues.add_replays(seqs)

    def _dequeue_replays(self, seqs: BitMap64) -> None:
        self.queues.discard_replays(seqs)

    def _cancel_dead_letters(self, reasons: dict[int, bytes]) -> None:
        if not parks_on_failure(self._context.config.metadata, has_dead_letters=False):
            super()._cancel_dead_letters(reasons)
            return
        self.dead_letters.discard(BitMap64(reasons))
        for seq, reason in reasons.items():
            self._context.propose(commands.Park(seq, reason))

    def _covered(self, seqs: BitMap64) -> BitMap64:
        state = self._context.state
        return (seqs & state.pending) | (seqs & state.exhausted)
