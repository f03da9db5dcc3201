"""A consumer's replicated state, and how each step changes it.

Every message up to `cursor` is finished unless it is pending or exhausted. Messages that are
delivered once and acknowledged in time are only ever handled as bitmaps.
"""

from bisect import bisect_left

from msgspec import Struct, field
from pyroaring import BitMap64

from jetray.consumer import steps
from jetray.consumer.steps import ACK_WAIT, Step
from jetray.protocol.backup_api import Resume
from jetray.stream.feed_letters import Position, above, between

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
    position: Position = (0, 0)
    starts: int = 0
    cursor: int = 0
    delivery: int = 0  # the last consumer sequence
    floor_seq: int = 0
    floor_delivery: int = 0
    delivered_ns: int = 0
    acked_ns: int = 0
    clock_ns: int = 0
    pending: BitMap64 = field(default_factory=BitMap64)
    runs: list[Run] = []  # ascending; every pending message is in one
    retries: dict[int, Retry] = {}
    retried: BitMap64 = field(default_factory=BitMap64)  # the keys of `retries`
    redelivered: BitMap64 = field(default_factory=BitMap64)
    dying: dict[int, bytes] = {}  # pending, to become dead letters for these reasons
    exhausted: BitMap64 = field(default_factory=BitMap64)
    unreleased: BitMap64 = field(default_factory=BitMap64)  # acked, and still in the WorkQueue
    finishes: int = 0  # rises whenever the consumer comes to need less of an interest stream

    @property
    def unfinished(self) -> BitMap64:
        return self.pending | self.exhausted

    def copy(self) -> "State":
        return steps.decode(steps.encode(self), State)

    def deliveries_of(self, seq: int) -> int:
        retry = self.retries.get(seq)
        return 1 if retry is None else retry.deliveries

    def run_of(self, seq: int) -> Run:
        return self.runs[bisect_left(self.runs, seq, key=_last_seq)]

    def apply(self, step: Step) -> None:
        match step:
            case steps.Deliver():
                self._deliver(step)
            case steps.Ack():
                self.acked_ns = self.clock_ns = step.at_ns
                if step.removes:
                    self.unreleased |= step.seqs
                self._finish(step.seqs)
            case steps.Released():
                self.unreleased -= step.seqs
            case steps.Redeliver():
                self.delivery += len(step.seqs)
                self.delivered_ns = step.at_ns
                self.redelivered.update(step.seqs)
                self._retime(step.seqs, 1, step.at_ns, ACK_WAIT)
            case steps.Postpone():
                self._retime(step.seqs, 0, step.at_ns, step.delay_ns)
            case steps.Forget():
                self._finish(step.seqs)
            case steps.Exhaust():
                self._unpend(step.seqs)
                self.exhausted |= step.seqs
            case steps.Condemn():
                self.dying |= dict.fromkeys(step.seqs, step.reason)
            case steps.Skip():
                self.cursor = step.cursor
            case steps.Restore():
                self._restore(step.resume, step.at_ns)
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

    def _unpend(self, seqs: BitMap64) -> None:
        pending = self.pending
        if not pending:
            return
        lowest = pending.min()
        pending -= seqs
        if self.retried:
            for seq in seqs & self.retried:
                del self.retries[seq]
            self.retried -= seqs
        if self.dying:
            for seq in seqs:
                self.dying.pop(seq, None)
        if not pending:
            self.floor_seq, self.floor_delivery = self.cursor, self.delivery
            self.runs.clear()
        elif lowest in seqs:
            lowest = pending.min()
            del self.runs[: bisect_left(self.runs, lowest, key=_last_seq)]
            run = self.runs[0]
            self.floor_seq = lowest - 1
            self.floor_delivery = run.first_delivery + run.seqs.rank(lowest) - 2
        if len(self.runs) > 2 * len(pending) + _SPARE_RUNS:
            self.runs = [run for run in self.runs if run.seqs.intersect(pending)]

    def _start(self, cursor: int) -> None:
        self._finish(self.unfinished)
        self.starts += 1
        self.cursor = self.floor_seq = cursor
        self.delivery = self.floor_delivery = self.delivered_ns = self.acked_ns = 0

    def _restore(self, resume: Resume, at_ns: int) -> None:
        self._start(resume.cursor)
        self.delivery, self.clock_ns = resume.delivery, at_ns
        self.floor_seq, self.floor_delivery = resume.floor_seq, resume.floor_delivery
        self.pending, self.retried = BitMap64(resume.pending), BitMap64(resume.pending)
        self.retries = {seq: Retry(count, at_ns, 0) for seq, count in resume.pending.items()}
        self.redelivered = BitMap64([seq for seq, count in resume.pending.items() if count > 1])
        self.exhausted = BitMap64(resume.exhausted)
        if self.pending:
            run = Run(resume.floor_delivery + 1, at_ns, self.pending.max(), self.pending.copy())
            self.runs = [run]

    def _rebase(self, last_seq: int) -> None:
        self._finish(above(self.unfinished, last_seq))
        self.starts += 1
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
