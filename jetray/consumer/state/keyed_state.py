"""What a group with state replicates beside its leases: its commits, and its outbox's queues.

The values and the outputs themselves are in the store, as `records.py` describes.
"""

from typing import Final

from msgspec import Struct, field

from jetray.roaring import BitMap64
from jetray.wire.bitmaps import drop_upto
from jetray.wire.consumer_feed import OutputSeries

REMEMBERED_COMMITS = 1 << 20  # at least; it is part of the stored format

_CONSUMER_SEQ_BITS: Final = 40
_MAX_START_COUNT: Final = (1 << 23) - 1


def delivery_number(start_count: int, consumer_seq: int) -> int:
    """Return a number for a delivery that, unlike its consumer sequence, goes on after a reset."""
    return ((start_count & _MAX_START_COUNT) << _CONSUMER_SEQ_BITS) + consumer_seq


class Target(Struct):
    """The queue of outputs for one stream.

    Outputs are numbered densely within a series, from 1. The first in `seqs` is `dequeued + 1`.
    """

    stream_group: str = field(name="stream_group")  # empty if it is not known yet, after a restore
    series: OutputSeries = field(name="series")
    resumed: bool = field(name="resumed", default=False)  # an operator has started the series
    dequeued: int = field(name="dequeued", default=0)  # outputs that were stored or dropped
    confirmed: int = field(name="confirmed", default=0)  # the last that the stream says it has
    seqs: BitMap64 = field(name="seqs", default_factory=BitMap64)  # of the waiting ones' records
    size_bytes: int = field(name="size_bytes", default=0)


class KeyedState(Struct):
    """The part of `DeliveryState` that only a group with state uses."""

    # The deliveries that were committed, by `delivery_number`.
    committed: BitMap64 = field(name="committed", default_factory=BitMap64)
    forgotten_upto: int = field(name="forgotten_upto", default=0)  # `committed` may lack these
    targets: dict[str, Target] = field(name="targets", default_factory=dict)  # by stream name
    series_count: int = field(name="series_count", default=0)
    # Until then, commits with outputs are told to try again, since the group is being deleted.
    closed_until_ns: int = field(name="closed_until_ns", default=0)
    restored_records: int = field(name="restored_records", default=0)  # taken from a backup

    @property
    def output_count(self) -> int:
        return sum([len(target.seqs) for target in self.targets.values()])

    def add_committed(self, numbers: BitMap64) -> None:
        self.committed |= numbers
        if len(self.committed) > 2 * REMEMBERED_COMMITS:
            last = self.committed[REMEMBERED_COMMITS - 1]
            drop_upto(self.committed, last)
            self.forgotten_upto = max(self.forgotten_upto, last)

    def open_target(self, stream: str, stream_group: str, epoch: int, resumed: bool) -> None:
        self.series_count += 1
        target = Target(stream_group, (epoch, self.series_count), resumed)
        if (old := self.targets.get(stream)) is not None:
            target.seqs, target.size_bytes = old.seqs, old.size_bytes
        self.targets[stream] = target

    def queue_outputs(self, stream: str, seqs: BitMap64, size_bytes: int) -> None:
        if stream not in self.targets:  # a forced recovery has lost the entry that opened it
            self.open_target(stream, "", -1, resumed=False)
        target = self.targets[stream]
        target.seqs |= seqs
        target.size_bytes += size_bytes

    def remove_outputs(self, stream: str, seqs: BitMap64, size_bytes: int, stored: bool) -> None:
        if (target := self.targets.get(stream)) is not None:
            target.seqs -= seqs
            target.size_bytes = max(target.size_bytes - size_bytes, 0) if target.seqs else 0
            target.dequeued += len(seqs)
            if stored:
                target.confirmed = target.dequeued
