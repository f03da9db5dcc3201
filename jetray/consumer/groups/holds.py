"""What a message group replicates beside a plain consumer's state.

Every pending message has a hold, which says whose key it blocks and who had it last. Unless it is
resting, it is under a live lease.
"""

from collections import deque

from msgspec import Struct, field
from pyroaring import BitMap64

# The key (empty for none), the member, the consumer sequence, and the time of the last delivery.
Hold = tuple[bytes, str, int, int]


class Holds(Struct):
    held: dict[int, Hold] = {}
    skipped: BitMap64 = field(default_factory=BitMap64)  # below the cursor, and yet to be delivered
    resting: BitMap64 = field(default_factory=BitMap64)
    void: BitMap64 = field(default_factory=BitMap64)  # done or gone, but still shutting their keys
    spared: dict[int, int] = {}  # deliveries that do not count towards `max_deliver`
    parked: dict[int, bytes] = {}  # with the reason

    @property
    def leased(self) -> int:
        return len(self.held) - len(self.resting)

    def drop(self, seqs: BitMap64) -> None:
        """These were pending."""
        deque(map(self.held.pop, seqs), maxlen=0)
        if self.resting:
            self.resting -= seqs
        if self.void:
            self.void -= seqs
        if self.spared or self.parked:
            for seq in seqs:
                self.spared.pop(seq, None)
                self.parked.pop(seq, None)
