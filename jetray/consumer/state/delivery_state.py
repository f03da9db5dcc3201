"""A consumer's replicated state.

Only `transitions` changes it. Every message up to `cursor` is finished unless it is pending or
exhausted, or a group has skipped it for now. Messages that are delivered once and acknowledged in
time are only ever handled as bitmaps. A replay is pending like any other message, but it moves no
ack floor, and the stream never learns of it.
"""

from bisect import bisect_left
from operator import attrgetter

from msgspec import Struct, field

from jetray.consumer.state import commands
from jetray.consumer.state.group_state import GroupState
from jetray.consumer.state.keyed_state import KeyedState
from jetray.consumer.state.replays import Replays
from jetray.roaring import BitMap64
from jetray.wire.consumer_feed import LogPosition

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
    # Pending, with the last error that a nak gave.
    errors: dict[int, bytes] = field(name="errors", default_factory=dict)
    keyed: KeyedState = field(name="keyed_state", default_factory=KeyedState)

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

    def unfinished_among(self, seqs: BitMap64) -> BitMap64:
        """Return `seqs & unfinished`, without building all of `unfinished`."""
        found = ((seqs & self.pending) - self.replays.seqs) | (seqs & self.exhausted)
        group = self.group
        return (found | (seqs & group.skipped)) - group.obsolete if self.is_group else found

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
