"""What a message group replicates beside a plain consumer's state.

Every pending message has an entry in `leases`, which says which key it blocks and which member had
it last. The lease is live unless the message is in `unleased`.
"""

from collections import deque

from msgspec import Struct, field
from pyroaring import BitMap64

# The key (empty for none), the member, the consumer sequence, and the time of the last delivery.
Lease = tuple[bytes, str, int, int]


class GroupState(Struct):
    """The part of `DeliveryState` that holds a group's leases and parked messages."""

    leases: dict[int, Lease] = field(name="held", default_factory=dict)
    # Below the cursor, and yet to be delivered.
    skipped: BitMap64 = field(name="skipped", default_factory=BitMap64)
    unleased: BitMap64 = field(name="resting", default_factory=BitMap64)
    # Done or gone, but still shutting their keys.
    obsolete: BitMap64 = field(name="void", default_factory=BitMap64)
    # Deliveries that do not count towards `max_deliver`.
    uncounted: dict[int, int] = field(name="spared", default_factory=dict)
    parked: dict[int, bytes] = field(name="parked", default_factory=dict)  # with the reason
    # Leased to supervised members; see `supervised.py`.
    supervised: BitMap64 = field(name="supervised", default_factory=BitMap64)
    suspects: BitMap64 = field(name="suspects", default_factory=BitMap64)  # to be handled alone
    # Supervised leases that count even if they end with no answer, with the delay of the retry.
    blamed: dict[int, int] = field(name="blamed", default_factory=dict)
    # How many messages without a key have been delivered.
    keyless: int = field(name="keyless", default=0)
    # The keys in `held` were read from headers in any letter case; see `rekeying.py`.
    rekeyed: bool = field(name="rekeyed", default=False)

    @property
    def leased_count(self) -> int:
        """How many messages are under a live lease."""
        return len(self.leases) - len(self.unleased)

    def rekey(self, keys: dict[int, bytes]) -> None:
        self.rekeyed = True
        for seq, key in keys.items():
            self.leases[seq] = key, *self.leases[seq][1:]

    def drop(self, seqs: BitMap64) -> None:
        """Remove these messages, which were pending."""
        deque(map(self.leases.pop, seqs), maxlen=0)
        if self.unleased:
            self.unleased -= seqs
        if self.obsolete:
            self.obsolete -= seqs
        if self.uncounted or self.parked:
            for seq in seqs:
                self.uncounted.pop(seq, None)
                self.parked.pop(seq, None)
        self.end_supervision(seqs)

    def end_supervision(self, seqs: BitMap64) -> None:
        """Clear what applies only while the leases of these messages last."""
        if self.supervised:
            self.supervised -= seqs
        if self.suspects:
            self.suspects -= seqs
        for seq in seqs if self.blamed else ():
            self.blamed.pop(seq, None)
