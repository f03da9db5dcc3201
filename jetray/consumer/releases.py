"""Passes committed acks on to a WorkQueue or an interest stream, and only then answers them.

One round is under way at a time, and takes all that committed during the one before.
"""

from functools import partial

from pyroaring import BitMap64

from jetray.consumer.errands import Errands
from jetray.consumer.limits import RELEASE_MESSAGES
from jetray.consumer.outbox import Receipts
from jetray.consumer.steps import Released
from jetray.consumer.tenure import Tenure
from jetray.stream.bitmaps import oldest, pack
from jetray.stream.feed_letters import Position, Progress, Remove


class Releases:
    def __init__(self, tenure: Tenure, errands: Errands) -> None:
        self._tenure = tenure
        self._errands = errands
        self._errand = 0
        self._receipts = Receipts()  # of the round under way
        self._finishes = -1  # as of the last progress that the stream has

    def start_over(self) -> None:
        """The stream's retention or its epoch may have changed."""
        self._errands.cancel(self._errand)
        self._errand, self._finishes = 0, -1

    def flush(self) -> None:
        tenure, committed = self._tenure, self._tenure.committed
        if self._errand or not tenure.settled:
            return
        if committed.starts and committed.position[0] != tenure.terms.epoch:
            return
        if tenure.receipts:
            self._receipts.absorb(tenure.receipts)
            tenure.receipts = Receipts()
        if committed.unreleased:
            self._remove(committed.unreleased & tenure.state.unreleased)
        elif (
            tenure.terms.retention == "interest"
            and committed.starts
            and committed.finishes != self._finishes
        ):
            version = tenure.port.epoch, tenure.port.applied
            unfinished = pack(committed.unfinished)
            progress = Progress(tenure.terms.epoch, version, committed.cursor, unfinished)
            self._errand = self._errands.send(progress, partial(self._noted, committed.finishes))
        else:
            self._end_round()

    def _remove(self, seqs: BitMap64) -> None:
        if not seqs:
            self._end_round()
            return
        part = seqs if len(seqs) <= RELEASE_MESSAGES else oldest(seqs, RELEASE_MESSAGES)
        remove = Remove(self._tenure.terms.epoch, pack(part))
        self._errand = self._errands.send(remove, partial(self._removed, part, seqs - part))

    def _removed(self, part: BitMap64, rest: BitMap64, position: Position) -> None:
        self._tenure.record(Released(part), lazy=True)
        self._remove(rest)

    def _noted(self, finishes: int, position: Position) -> None:
        self._finishes = finishes
        self._end_round()

    def _end_round(self) -> None:
        self._errand = 0
        if self._receipts:
            receipts, self._receipts = self._receipts, Receipts()
            receipts.send(self._tenure.port, self._tenure.spec.account)
