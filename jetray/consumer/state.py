"""A consumer's replicated state, and how each step changes it.

Every message up to `cursor` is finished unless it is pending or exhausted, or a group has
skipped it for now. Messages that are delivered once and acknowledged in time are only ever handled
as bitmaps. A replay is pending like any other message, but moves no floor and is nothing to the
stream.
"""

from bisect import bisect_left
from itertools import count, repeat

from msgspec import Struct, field
from msgspec.structs import replace
from pyroaring import BitMap64

from jetray.consumer import steps
from jetray.consumer.groups.holds import Holds
from jetray.consumer.replays import Replays
from jetray.consumer.steps import ACK_WAIT, Step
from jetray.protocol.backup_api import Resume
from jetray.stream.bitmaps import above, between
from jetray.stream.feed_letters import Position

_SPARE_RUNS = 64


class Run(Struct, array_like=True, gc=False):
    """First deliveries that were made together."""

    first_delivery: int  # a consumer sequence
    at_ns: int
    last_seq: int
    seqs: BitMap64


class Retry(Struct, frozen=True, order=True, array_like=True, gc=False):
    """The timing of a message that no longer follows its run's."""

    deliveries: int
    at_ns: int
    delay_ns: int


class State(Struct):
    position: Position = field(name="position", default=(0, 0))
    starts: int = field(name="starts", default=0)
    cursor: int = field(name="cursor", default=0)
    delivery: int = field(name="delivery", default=0)  # the last consumer sequence
    floor_seq: int = field(name="floor_seq", default=0)
    floor_delivery: int = field(name="floor_delivery", default=0)
    delivered_ns: int = field(name="delivered_ns", default=0)
    acked_ns: int = field(name="acked_ns", default=0)
    clock_ns: int = field(name="clock_ns", default=0)
    pending: BitMap64 = field(name="pending", default_factory=BitMap64)
    # Ascending; every pending message is in one.
    runs: list[Run] = field(name="runs", default_factory=list)
    retries: dict[int, Retry] = field(name="retries", default_factory=dict)
    retried: BitMap64 = field(name="retried", default_factory=BitMap64)  # the keys of `retries`
    redelivered: BitMap64 = field(name="redelivered", default_factory=BitMap64)
    # Pending, to become dead letters for these reasons.
    dying: dict[int, bytes] = field(name="dying", default_factory=dict)
    exhausted: BitMap64 = field(name="exhausted", default_factory=BitMap64)
    # Acked, and still in the WorkQueue.
    unreleased: BitMap64 = field(name="unreleased", default_factory=BitMap64)
    # Rises whenever the consumer comes to need less of an interest stream.
    finishes: int = field(name="finishes", default=0)
    # It is a message group that has made a delivery.
    keyed: bool = field(name="keyed", default=False)
    holds: Holds = field(name="holds", default_factory=Holds)
    replays: Replays = field(name="replays", default_factory=Replays)
    # How far the consumer's clock is ahead of the wall clock, after corrections of that.
    clock_offset_ns: int = field(name="clock_offset_ns", default=0)

    @property
    def pending_originals(self) -> BitMap64:
        """The pending messages that are not replays. It may be `pending` itself."""
        return self.pending - self.replays.seqs if self.replays.seqs else self.pending

    @property
    def waiting_replays(self) -> BitMap64:
        return self.replays.seqs - self.pending

    @property
    def unfinished(self) -> BitMap64:
        unfinished = self.pending_originals | self.exhausted
        return (unfinished | self.holds.skipped) - self.holds.void if self.keyed else unfinished

    @property
    def oldest_unfinished(self) -> int:
        sets = filter(None, (self.pending, self.exhausted, self.holds.skipped))
        return min(map(BitMap64.min, sets), default=self.cursor + 1)

    def copy(self) -> "State":
        return steps.decode(steps.encode(self), State)

    def deliveries_of(self, seq: int) -> int:
        retry = self.retries.get(seq)
        return 1 if retry is None else retry.deliveries

    def next_delivery_count(self, seq: int) -> int:
        """For a pending message, or a replay."""
        made = self.deliveries_of if seq in self.pending else self.replays.earlier_deliveries
        return made(seq) + 1

    def delivery_of(self, seq: int) -> tuple[int, int]:
        """A pending message's consumer sequence and time: of its first delivery, or its lease."""
        if self.keyed:
            return self.holds.held[seq][2:]
        if seq in self.replays.by_seq:
            return self.replays.by_seq[seq].first_delivery
        run = self.runs[bisect_left(self.runs, seq, key=_last_seq)]
        return run.first_delivery + run.seqs.rank(seq) - 1, run.at_ns

    def apply(self, step: Step) -> None:
        match step:
            case steps.Deliver():
                self._deliver(step)
            case steps.Ack():
                self.acked_ns = self.clock_ns = step.at_ns
                if step.removes:
                    self._release(step.seqs)
                self._finish(step.seqs)
            case steps.Grant():
                self._grant(step)
            case steps.Released():
                self.unreleased -= step.seqs
            case steps.Redeliver():
                self.delivery += len(step.seqs)
                self.delivered_ns = step.at_ns
                self.redelivered.update(filter(self.deliveries_of, step.seqs))
                self._retime(step.seqs, 1, step.at_ns, ACK_WAIT)
            case steps.Undeliver():
                self._retime(step.seqs, -1, step.at_ns, 0)
                self.redelivered -= BitMap64([s for s in step.seqs if self.deliveries_of(s) < 2])
            case steps.Postpone():
                self._retime(step.seqs, 0, step.at_ns, step.delay_ns)
            case steps.Forget():
                self._finish(step.seqs)
            case steps.Exhaust():
                self._unpend(step.seqs)
                self.exhausted |= step.seqs
            case steps.Condemn():
                self.dying |= dict.fromkeys(step.seqs, step.reason)
            case steps.Rest() | steps.Void() | steps.Park() | steps.Unpark():
                self._change_hold(step)
            case steps.QueueReplays():
                self.replays.add(step.replays)
            case steps.DeliverReplays():
                self._deliver_replays(step)
            case steps.FinishReplays():
                self.replays.finish(step.seqs)
            case steps.DeadLettersDeleted():
                self.replays.deleted(step.stream, step.copies)
            case steps.Rekey():
                self.holds.rekey(step.keys)
            case steps.Supervise():
                self.holds.supervised |= step.seqs
            case steps.Suspect():
                self.holds.suspects |= step.seqs
            case steps.Blame():
                self.holds.blamed[step.seq] = step.delay_ns
            case steps.SetClockOffset():
                self.clock_offset_ns = step.offset_ns
            case steps.Skip():
                self.cursor = step.cursor
            case steps.Restore():
                self._restore(step.resume, step.at_ns)
                if step.keyed:
                    self._restore_holds(step.resume, step.at_ns)
            case steps.Start():
                self._start(step.cursor)
            case steps.Rebase():
                self._rebase(step.last_seq)

    def _deliver(self, step: steps.Deliver) -> None:
        self.cursor = step.seqs.max()
        if step.held:
            self.pending |= step.seqs
            self.runs.append(Run(self.delivery + 1, step.at_ns, self.cursor, step.seqs))
        self.delivery += len(step.seqs)
        self.delivered_ns = self.clock_ns = step.at_ns
        if not step.held:
            self.floor_seq, self.floor_delivery = self.cursor, self.delivery
            self.finishes += 1

    def _deliver_replays(self, step: steps.DeliverReplays) -> None:
        by_seq = self.replays.by_seq
        for number, seq in enumerate(step.seqs, self.delivery + 1):
            by_seq[seq] = replace(by_seq[seq], first_delivery=(number, step.at_ns))
        self.pending.update(step.seqs)
        self._time_replays(BitMap64(step.seqs), step.at_ns)
        self.delivery += len(step.seqs)
        self.delivered_ns = self.clock_ns = step.at_ns

    def _time_replays(self, seqs: BitMap64, at_ns: int) -> None:
        """Their delivery counts go on from their dead letters'."""
        self.retried |= seqs
        self.redelivered |= seqs
        for seq in seqs:
            earlier = self.replays.earlier_deliveries(seq)
            self.retries[seq] = Retry(earlier + 1, at_ns, ACK_WAIT)
            if self.keyed:
                self.holds.spared[seq] = earlier

    def _release(self, seqs: BitMap64) -> None:
        self.unreleased |= seqs - self.replays.seqs if self.replays.seqs else seqs

    def _grant(self, step: steps.Grant) -> None:
        holds, granted, first = self.holds, BitMap64(step.seqs), self.delivery + 1
        again, fresh = granted & self.pending, granted - self.pending
        self.keyed = True
        holds.keyless += step.keyless
        if again:
            holds.resting -= again
            self.redelivered |= again
            self._retime(list(again), 1, step.at_ns, ACK_WAIT)
        if fresh:
            self.pending |= fresh
            self.cursor = max(self.cursor, fresh.max())
            self.runs.append(Run(first, step.at_ns, fresh.max(), fresh))
            holds.skipped |= step.skipped
            holds.skipped -= fresh
            if self.replays.seqs:
                self._time_replays(fresh & self.replays.seqs, step.at_ns)
        new_holds = zip(step.keys, step.members, count(first), repeat(step.at_ns))
        holds.held.update(zip(step.seqs, new_holds, strict=True))
        self.delivery += len(step.seqs)
        self.delivered_ns = self.clock_ns = step.at_ns

    def _change_hold(self, step: steps.Rest | steps.Void | steps.Park | steps.Unpark) -> None:
        holds = self.holds
        if isinstance(step, steps.Rest):
            holds.resting.update(step.seqs)
            holds.end_supervision(BitMap64(step.seqs))
            self._retime(step.seqs, 0, step.at_ns, step.delay_ns)
            for seq in step.seqs if step.spared else ():
                holds.spared[seq] = holds.spared.get(seq, 0) + 1
        elif isinstance(step, steps.Void):
            holds.void |= step.seqs
            self.finishes += 1
            if step.removes:
                self._release(step.seqs)
        elif isinstance(step, steps.Park):
            holds.parked[step.seq] = step.reason
            self.dying.pop(step.seq, None)
        else:
            del holds.parked[step.seq]
            holds.spared[step.seq] = self.deliveries_of(step.seq)
            self._retime([step.seq], 0, self.clock_ns, 0)

    def _retime(self, seqs: list[int], more: int, at_ns: int, delay_ns: int) -> None:
        self.clock_ns = at_ns
        self.retried.update(seqs)
        for seq in seqs:
            self.retries[seq] = Retry(self.deliveries_of(seq) + more, at_ns, delay_ns)

    def _finish(self, seqs: BitMap64) -> None:
        self.finishes += 1
        if self.exhausted:
            self.exhausted -= seqs
        if self.redelivered:
            self.redelivered -= seqs
        self._unpend(seqs)
        if self.replays.seqs:
            self.replays.drop(seqs)

    def _unpend(self, seqs: BitMap64) -> None:
        pending = self.pending
        if self.keyed:
            self.holds.drop(seqs & pending)
            self.holds.skipped -= seqs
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
        if self.dying:
            for seq in seqs:
                self.dying.pop(seq, None)
        if self.keyed:
            self._raise_group_floor()
        elif not originals:
            self.floor_seq, self.floor_delivery = self.cursor, self.delivery
            self.runs.clear()
        elif lowest in seqs:
            lowest = originals.min()
            del self.runs[: bisect_left(self.runs, lowest, key=_last_seq)]
            run = self.runs[0]
            self.floor_seq = lowest - 1
            self.floor_delivery = run.first_delivery + run.seqs.rank(lowest) - 2
        if len(self.runs) > 2 * len(pending) + _SPARE_RUNS:
            self.runs = [run for run in self.runs if run.seqs.intersect(pending)]

    def _raise_group_floor(self) -> None:
        """A group's runs are in the order of time, not of sequence."""
        runs, pending = self.runs, self.pending
        del runs[: next((n for n, run in enumerate(runs) if run.seqs.intersect(pending)), None)]
        sets = filter(None, (self.pending_originals, self.holds.skipped))
        self.floor_seq = min(map(BitMap64.min, sets), default=self.cursor + 1) - 1
        self.floor_delivery = runs[0].first_delivery - 1 if runs else self.delivery

    def _start(self, cursor: int) -> None:
        self._finish(self.unfinished | self.pending | self.replays.seqs)
        self.starts += 1
        self.holds.keyless = 0
        self.cursor = self.floor_seq = cursor
        self.delivery = self.floor_delivery = self.delivered_ns = self.acked_ns = 0

    def _restore(self, resume: Resume, at_ns: int) -> None:
        self._start(resume.cursor)
        self.delivery, self.clock_ns = resume.delivery, at_ns
        self.floor_seq, self.floor_delivery = resume.floor_seq, resume.floor_delivery
        self.pending, self.retried = BitMap64(resume.pending), BitMap64(resume.pending)
        self.retries = {seq: Retry(made, at_ns, 0) for seq, made in resume.pending.items()}
        self.redelivered = BitMap64([seq for seq, made in resume.pending.items() if made > 1])
        self.exhausted = BitMap64(resume.exhausted)
        if self.pending:
            run = Run(resume.floor_delivery + 1, at_ns, self.pending.max(), self.pending.copy())
            self.runs = [run]

    def _restore_holds(self, resume: Resume, at_ns: int) -> None:
        """Only parked messages stay pending. The others go back into their keys' lines."""
        parked = BitMap64(resume.parked) & self.pending
        waiting = self.pending - parked
        self._finish(waiting)
        self.keyed, self.holds.skipped, self.holds.resting = True, waiting, parked
        for seq in parked:
            key, self.holds.parked[seq] = resume.parked[seq]
            self.holds.held[seq] = key, "", 0, at_ns
        self._raise_group_floor()

    def _rebase(self, last_seq: int) -> None:
        self._finish(above(self.unfinished | self.pending | self.replays.seqs, last_seq))
        self.unreleased = between(self.unreleased, 0, last_seq)
        self.cursor, self.floor_seq = min(self.cursor, last_seq), min(self.floor_seq, last_seq)
        kept = [run for run in self.runs if run.seqs.min() <= last_seq]
        self.runs = [
            Run(run.first_delivery, run.at_ns, min(run.last_seq, last_seq), seqs)
            for run in kept
            for seqs in [between(run.seqs, 0, last_seq)]
        ]


def _last_seq(run: Run) -> int:
    return run.last_seq
