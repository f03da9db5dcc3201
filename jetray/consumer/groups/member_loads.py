"""Chooses the member that gets a key, so that the members share the keys about evenly.

The counts are derived from the state's live leases, and follow every grant and every end of one.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from operator import itemgetter

from jetray.consumer.delivery.waiting import Tier
from jetray.consumer.state.delivery_state import DeliveryState

_member_of = itemgetter(1)


class MemberLoads:
    """Counts the messages that each member has under a live lease."""

    def __init__(self, state: DeliveryState) -> None:
        self._leases = state.group.leases
        self.counts: dict[Hashable, int] = dict(self._count(state.pending - state.group.unleased))

    def release(self, seqs: Iterable[int]) -> None:
        """Stop counting these messages, whose leases are about to end."""
        for member, count in self._count(seqs).items():
            if left := self.counts.pop(member) - count:
                self.counts[member] = left

    def choose(self, tiers: dict[Hashable, Tier], last: str | None, share: int) -> Hashable:
        """Return the key's `last` member, unless it has its `share` and the next in turn has less."""
        if last not in tiers:
            return next_in_turn(tiers, None)
        load = self.counts.get(last, 0)
        if load < share:
            return last
        other = next_in_turn(tiers, last)
        return other if self.counts.get(other, 0) < load else last

    def _count(self, seqs: Iterable[int]) -> Counter[Hashable]:
        return Counter(map(_member_of, map(self._leases.__getitem__, seqs)))


def next_in_turn(tiers: dict[Hashable, Tier], unwanted: str | None) -> Hashable:
    """Return the first pulling member other than `unwanted`, and move it to the back."""
    turns = iter(tiers)
    member = next(turns)
    if member == unwanted:
        member = next(turns, member)
    tiers[member] = tiers.pop(member)
    return member
