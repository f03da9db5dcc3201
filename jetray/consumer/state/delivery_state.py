"""A consumer's replicated state, and how each command changes it.

Only applying commands changes it. Every message up to `cursor` is finished unless it is pending or
exhausted, or a group has skipped it for now. Messages that are delivered once and acknowledged in
time are only ever handled as bitmaps. A replay is pending like any other message, but it moves no
ack floor, and the stream never learns of it.
"""

from bisect import bisect_left
from itertools import count, repeat
from operator import attrgetter

from msgspec import Struct, field
from msgspec.structs import replace
from pyroaring import BitMap64

from jetray.consumer.state import commands
from jetray.consumer.state.commands import ACK_WAIT, Command
from jetray.consumer.state.group_state import GroupState
from jetray.consumer.state.replays import Replays
from jetray.protocol.api.backup_api import RestoredConsumerState
from jetray.wire.bitmaps import above, between
from jetray.wire.consumer_feed import LogPosition

_SPARE_RUNS = 64  # finished runs that are always tolerated before the list is rebuilt

_last_seq = attrgetter("last_seq")


class DeliveryRun(Struct, array_like=True, gc=False):
    """First deliveries that were made together, and so share a time and an ack deadline."""

    first_consumer_seq: int = field(name="first_delivery")
    at_ns: int
    last_seq: int
    seqs: BitMap64


class Redelivery(Struct, frozen=True, order=True, array_like=True, gc=False):
    """The delivery count and the timing of a message that no longer follows its run."""

    deliveries: int
    at_ns: int
    delay_ns: int


class DeliveryState(Struct):
    """Which messages a consumer has delivered, and which of those still await an ack."""

    # How far the leader had read the stream's log. A leader's own, newer one is in its context.
    stream_position: LogPosition = field(name="position", default=(0, 0))
    start_count: int = field(name="starts", default=0)  # 0 at first; a reset starts it again
    cursor: int = field(name="cursor", default=0)  # the last stream sequence delivered or passed
    consumer_seq: int = field(name="delivery", default=0)  # that of the last delivery
    ack_floor_seq: int = field(name="floor_seq", default=0)
    floor_consumer_seq: int = field(name="floor_delivery", default=0)
    delivered_ns: int = field(name="delivered_ns", default=0)
    acked_ns: int = field(name="acked_ns", default=0)
    clock_ns: int = field(name="clock_ns", default=0)
    # Delivered, and awaiting an ack. In a message group, this includes `GroupState.obsolete`.
    pending: BitMap64 = field(name="pending", default_factory=BitMap64)
    # Ascending; every pending message is in one.
    runs: list[DeliveryRun] = field(name="runs", default_factory=list)
    # Those whose count or deadline differs from their run's: redelivered, naked or in progress.
    retries: dict[int, Redelivery] = field(name="retries", default_factory=dict)
    retried: BitMap64 = field(name="retried", default_factory=BitMap64)  # the keys of `retries`
    # Delivered more than once, or replayed, and not acked. NATS: `num_redelivered`.
    redelivered: BitMap64 = field(name="redelivered", default_factory=BitMap64)
    # Pending, to become dead letters for these reasons.
    dead_lettering: dict[int, bytes] = field(name="dying", default_factory=dict)
    # No longer delivered, since they have used up `max_deliver`, but still in the stream.
    exhausted: BitMap64 = field(name="exhausted", default_factory=BitMap64)
    # Acked, and still in the WorkQueue.
    unremoved: BitMap64 = field(name="unreleased", default_factory=BitMap64)
    # Rises whenever the consumer comes to need less of an interest stream.
    finish_count: int = field(name="finishes", default=0)
    # It is a message group that has made a delivery.
    is_group: bool = field(name="keyed", default=False)
    group: GroupState = field(name="holds", default_factory=GroupState)
    replays: Replays = field(name="replays", default_factory=Replays)
    # How far the consumer's clock is ahead of the wall clock, after corrections of that.
    clock_offset_ns: int = field(name="clock_offset_ns", default=0)

    @property
    def pending_originals(self) -> BitMap64:
        """The pending messages that are not replays. The result may be `pending` itself."""
        return self.pending - self.replays.seqs if self.replays.seqs else self.pending

    @property
    def waiting_replays(self) -> BitMap64:
        """The replays that have not been delivered yet."""
        return self.replays.seqs - self.pending

    @property
    def unfinished(self) -> BitMap64:
        """The sequences up to `cursor` that the consumer still needs from its stream."""
        unfinished = self.pending_originals | self.exhausted
        group = self.group
        return (unfinished | group.skipped) - group.obsolete if self.is_group else unfinished

    @property
    def leased(self) -> BitMap64:
        """The messages of a group that are under a live lease."""
        return self.pending - self.group.unleased

    @property
    def oldest_unfinished(self) -> int:
        sets = filter(None, (self.pending, self.exhausted, self.group.skipped))
        return min(map(BitMap64.min, sets), default=self.cursor + 1)

    def copy(self) -> "DeliveryState":
        return commands.decode(commands.encode(self), DeliveryState)

    def delivery_count(self, seq: int) -> int:
        """Return how often a pending message has been delivered."""
        retry = self.retries.get(seq)
        return 1 if retry is None else retry.deliveries

    def next_delivery_count(self, seq: int) -> int:
        """Return the count that the next delivery of a pending message or a replay will show."""
        made = self.delivery_count if seq in self.pending else self.replays.earlier_deliveries
        return made(seq) + 1

    def consumer_seq_and_time(self, seq: int) -> tuple[int, int]:
        """Return the consumer sequence and time of a pending message's first delivery.

        In a group they are those of its latest lease.
        """
        if self.is_group:
            return self.group.leases[seq][2:]
        if seq in self.replays.by_seq:
            return self.replays.by_seq[seq].first_delivery
        run = self.runs[bisect_left(self.runs, seq, key=_last_seq)]
        return run.first_consumer_seq + run.seqs.rank(seq) - 1, run.at_ns

    def apply_entry(self, entry: commands.CommandBatch) -> None:
        self.stream_position = entry.position
        for command in entry.commands:
            self.apply(command)

    def apply(self, command: Command) -> None:
        match command:
            case commands.Deliver():
                self._deliver(command)
            case commands.Ack():
                self.acked_ns = self.clock_ns = command.at_ns
                if command.removes:
                    self._mark_for_removal(command.seqs)
                self._finish(command.seqs)
            case commands.Grant():
                self._grant(command)
            case commands.Removed():
                self.unremoved -= command.seqs
            case commands.Redeliver():
                self.consumer_seq += len(command.seqs)
                self.delivered_ns = command.at_ns
                self.redelivered.update(filter(self.delivery_count, command.seqs))
                self._set_retries(command.seqs, 1, command.at_ns, ACK_WAIT)
            case commands.Undeliver():
                self._set_retries(command.seqs, -1, command.at_ns, 0)
                once = [seq for seq in command.seqs if self.delivery_count(seq) < 2]
                self.redelivered -= BitMap64(once)
            case commands.Postpone():
                self._set_retries(command.seqs, 0, command.at_ns, command.delay_ns)
            case commands.Forget():
                self._finish(command.seqs)
            case commands.Exhaust():
                self._remove_pending(command.seqs)
                self.exhausted |= command.seqs
            case commands.DeadLetter():
                self.dead_lettering |= dict.fromkeys(command.seqs, command.reason)
            case commands.EndLease():
                self.group.end_leases(command.seqs, command.uncounted)
                self._set_retries(command.seqs, 0, command.at_ns, command.delay_ns)
            case commands.MarkObsolete():
                self.group.obsolete |= command.seqs
                self.finish_count += 1
                if command.removes:
                    self._mark_for_removal(command.seqs)
            case commands.Park():
                self.group.parked[command.seq] = command.reason
                self.dead_lettering.pop(command.seq, None)
            case commands.Unpark():
                del self.group.parked[command.seq]
                self.group.uncounted[command.seq] = self.delivery_count(command.seq)
                self._set_retries([command.seq], 0, self.clock_ns, 0)
            case commands.QueueReplays():
                self.replays.add(command.replays)
            case commands.DeliverReplays():
                self._deliver_replays(command)
            case commands.FinishReplays():
                self.replays.finish(command.seqs)
            case commands.DeadLettersDeleted():
                self.replays.on_deleted(command.stream, command.copies)
            case commands.Rekey():
                self.group.rekey(command.keys)
            case commands.Supervise():
                self.group.supervised |= command.seqs
            case commands.Suspect():
                self.group.suspects |= command.seqs
            case commands.Blame():
                self.group.blamed[command.seq] = command.delay_ns
            case commands.SetClockOffset():
                self.clock_offset_ns = command.offset_ns
            case commands.Skip():
                self.cursor = command.cursor
            case commands.Restore():
                self._restore(command.resume, command.at_ns)
                if command.is_group:
                    self._restore_group(command.resume, command.at_ns)
            case commands.Start():
                self._start(command.cursor)
            case commands.Rebase():
                self._rebase(command.last_seq)

    def _deliver(self, command: commands.Deliver) -> None:
        self.cursor, first = command.seqs.max(), self.consumer_seq + 1
        self.consumer_seq += len(command.seqs)
        self.delivered_ns = self.clock_ns = command.at_ns
        if command.awaits_ack:
            self.pending |= command.seqs
            self.runs.append(DeliveryRun(first, command.at_ns, self.cursor, command.seqs))
        else:
            self.ack_floor_seq, self.floor_consumer_seq = self.cursor, self.consumer_seq
            self.finish_count += 1

    def _deliver_replays(self, command: commands.DeliverReplays) -> None:
        by_seq = self.replays.by_seq
        for number, seq in enumerate(command.seqs, self.consumer_seq + 1):
            by_seq[seq] = replace(by_seq[seq], first_delivery=(number, command.at_ns))
        self.pending.update(command.seqs)
        self._set_replay_retries(BitMap64(command.seqs), command.at_ns)
        self.consumer_seq += len(command.seqs)
        self.delivered_ns = self.clock_ns = command.at_ns

    def _set_replay_retries(self, seqs: BitMap64, at_ns: int) -> None:
        """Give newly delivered replays their retries, counting on from their dead letters."""
        self.retried |= seqs
        self.redelivered |= seqs
        for seq in seqs:
            earlier = self.replays.earlier_deliveries(seq)
            self.retries[seq] = Redelivery(earlier + 1, at_ns, ACK_WAIT)
            if self.is_group:
                self.group.uncounted[seq] = earlier

    def _mark_for_removal(self, seqs: BitMap64) -> None:
        self.unremoved |= seqs - self.replays.seqs if self.replays.seqs else seqs

    def _grant(self, command: commands.Grant) -> None:
        group, granted, first = self.group, BitMap64(command.seqs), self.consumer_seq + 1
        again, fresh = granted & self.pending, granted - self.pending
        self.is_group = True
        group.keyless += command.keyless
        if again:
            group.unleased -= again
            self.redelivered |= again
            self._set_retries(list(again), 1, command.at_ns, ACK_WAIT)
        if fresh:
            self.pending |= fresh
            self.cursor = max(self.cursor, fresh.max())
            self.runs.append(DeliveryRun(first, command.at_ns, fresh.max(), fresh))
            group.skipped |= command.skipped
            group.skipped -= fresh
            if self.replays.seqs:
                self._set_replay_retries(fresh & self.replays.seqs, command.at_ns)
        leases = zip(command.keys, command.members, count(first), repeat(command.at_ns))
        group.leases.update(zip(command.seqs, leases, strict=True))
        self.consumer_seq += len(command.seqs)
        self.delivered_ns = self.clock_ns = command.at_ns

    def _set_retries(self, seqs: list[int], more: int, at_ns: int, delay_ns: int) -> None:
        """Restart the timing of these messages, and add `more` to their delivery counts."""
        self.clock_ns = at_ns
        self.retried.update(seqs)
        for seq in seqs:
            self.retries[seq] = Redelivery(self.delivery_count(seq) + more, at_ns, delay_ns)

    def _finish(self, seqs: BitMap64) -> None:
        """Remove every trace of these messages, which need no further delivery."""
        self.finish_count += 1
        if self.exhausted:
            self.exhausted -= seqs
        if self.redelivered:
            self.redelivered -= seqs
        self._remove_pending(seqs)
        if self.replays.seqs:
            self.replays.drop(seqs)

    def _remove_pending(self, seqs: BitMap64) -> None:
        """Remove these messages from `pending`, and raise the ack floor as far as it can go."""
        pending = self.pending
        if self.is_group:
            self.group.drop(seqs & pending)
            self.group.skipped -= seqs
        elif not pending:
            return
        originals = self.pending_originals
        lowest = originals.min() if originals else 0
        pending -= seqs
        if originals is not pending:
            originals -= seqs
        if self.retried:
            for seq in seqs & self.retried:
                del self.retries[seq]
            self.retried -= seqs
        if self.dead_lettering:
            for seq in seqs:
                self.dead_lettering.pop(seq, None)
        if self.is_group:
            self._raise_group_floor()
        elif not originals:
            self.ack_floor_seq, self.floor_consumer_seq = self.cursor, self.consumer_seq
            self.runs.clear()
        elif lowest in seqs:
            lowest = originals.min()
            del self.runs[: bisect_left(self.runs, lowest, key=_last_seq)]
            run = self.runs[0]
            self.ack_floor_seq = lowest - 1
            self.floor_consumer_seq = run.first_consumer_seq + run.seqs.rank(lowest) - 2
        if len(self.runs) > 2 * len(pending) + _SPARE_RUNS:
            self.runs = [run for run in self.runs if run.seqs.intersect(pending)]

    def _raise_group_floor(self) -> None:
        """Raise a group's ack floor. Its runs are in order of time, not of sequence."""
        runs, pending = self.runs, self.pending
        del runs[: next((n for n, run in enumerate(runs) if run.seqs.intersect(pending)), None)]
        sets = filter(None, (self.pending_originals, self.group.skipped))
        self.ack_floor_seq = min(map(BitMap64.min, sets), default=self.cursor + 1) - 1
        self.floor_consumer_seq = runs[0].first_consumer_seq - 1 if runs else self.consumer_seq

    def _start(self, cursor: int) -> None:
        self._finish(self.unfinished | self.pending | self.replays.seqs)
        self.start_count += 1
        self.group.keyless = 0
        self.cursor = self.ack_floor_seq = cursor
        self.consumer_seq = self.floor_consumer_seq = self.delivered_ns = self.acked_ns = 0

    def _restore(self, resume: RestoredConsumerState, at_ns: int) -> None:
        self._start(resume.cursor)
        self.consumer_seq, self.clock_ns = resume.delivery, at_ns
        self.ack_floor_seq, self.floor_consumer_seq = resume.floor_seq, resume.floor_delivery
        self.pending, self.retried = BitMap64(resume.pending), BitMap64(resume.pending)
        self.retries = {seq: Redelivery(made, at_ns, 0) for seq, made in resume.pending.items()}
        self.redelivered = BitMap64([seq for seq, made in resume.pending.items() if made > 1])
        self.exhausted = BitMap64(resume.exhausted)
        if self.pending:
            first = self.floor_consumer_seq + 1
            self.runs = [DeliveryRun(first, at_ns, self.pending.max(), self.pending.copy())]

    def _restore_group(self, resume: RestoredConsumerState, at_ns: int) -> None:
        """Keep only parked messages pending. The others go back into their keys' queues."""
        parked = BitMap64(resume.parked) & self.pending
        waiting = self.pending - parked
        self._finish(waiting)
        self.is_group, self.group.skipped, self.group.unleased = True, waiting, parked
        for seq in parked:
            key, self.group.parked[seq] = resume.parked[seq]
            self.group.leases[seq] = key, "", 0, at_ns
        self._raise_group_floor()

    def _rebase(self, last_seq: int) -> None:
        self._finish(above(self.unfinished | self.pending | self.replays.seqs, last_seq))
        self.unremoved = between(self.unremoved, 0, last_seq)
        self.cursor = min(self.cursor, last_seq)
        self.ack_floor_seq = min(self.ack_floor_seq, last_seq)
        self.runs = [
            replace(run, last_seq=min(run.last_seq, last_seq), seqs=between(run.seqs, 0, last_seq))
            for run in self.runs
            if run.seqs.min() <= last_seq
        ]
