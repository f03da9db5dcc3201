"""The pulls that wait for messages, indexed by tier, by inbox and by timer.

Adding, serving or removing one pull never scans the others.
"""

import heapq
from bisect import bisect_right
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable, Iterator
from itertools import accumulate
from math import inf

from msgspec import Struct

from jetray.consumer.delivery.pull_request import PullRequest
from jetray.consumer.outbox import DeliveryBatch
from jetray.wire.envelope import Address

_SPARE_TIMERS = 1024  # stale timers that are always tolerated before the heap is rebuilt


class WaitingPull(Struct, eq=False, gc=False):
    """A pull request that is not yet fulfilled. `WaitingPulls` writes `left`, `tier` and `turn`."""

    gateway: Address
    subscription: int  # the id of the client's own subscription to `reply`, or 0
    reply: bytes
    request: PullRequest
    left: int  # messages
    left_bytes: int  # or 0, if it set no limit
    expiry_s: float
    heartbeat_s: float
    tier: Hashable = None
    turn: int = 0  # when it last joined the back of its tier; 0 unless it is waiting

    def reserve_bytes(self, batch: DeliveryBatch, start: int, count: int) -> int:
        """Return how many of the messages fit the pull's `max_bytes`, and charge it for them."""
        totals = list(accumulate(batch.sizes(start, start + count), initial=0))
        count = bisect_right(totals, self.left_bytes) - 1
        self.left_bytes -= totals[count]
        return count

    def hold_back_last(self, batch: DeliveryBatch, count: int) -> int:
        """Return how many to deliver now, of the `count` that fit the pull and end the batch.

        The next message is not fetched yet, and may not fit. So the last one waits for it, in order
        to go out together with that status.
        """
        if count == self.left or not self.left_bytes:
            return count
        self.left_bytes += next(batch.sizes(len(batch.seqs) - 1, len(batch.seqs)))
        return count - 1

    def restart_heartbeat(self, now_s: float) -> None:
        self.heartbeat_s = now_s + self.request.idle_heartbeat / 1e9


Tier = OrderedDict[WaitingPull, None]


class WaitingPulls:
    """Keeps pulls in tiers, and serves those of one tier in turn.

    A priority policy chooses between the tiers. In a message group, each member is a tier.
    """

    def __init__(self) -> None:
        self.tiers: dict[Hashable, Tier] = {}  # none is empty
        self.count = 0
        self.demand = 0  # messages
        self._inboxes: dict[Address, dict[bytes, dict[WaitingPull, None]]] = defaultdict(dict)
        self._timers: list[tuple[float, int, WaitingPull]] = []
        self._turns = 0

    def __iter__(self) -> Iterator[WaitingPull]:
        return iter([pull for tier in self.tiers.values() for pull in tier])

    @property
    def next_timer_s(self) -> float:
        return self._timers[0][0] if self._timers else inf

    def add(self, pull: WaitingPull, tier: Hashable) -> None:
        self.count += 1
        self.demand += pull.left
        self._join(pull, tier)
        self._inboxes[pull.gateway].setdefault(pull.reply, {})[pull] = None
        self.set_timer(pull)

    def remove(self, pull: WaitingPull) -> None:
        self._leave(pull)
        self.count -= 1
        self.demand -= pull.left
        pull.turn = 0
        inboxes = self._inboxes[pull.gateway]
        if len(pulls := inboxes[pull.reply]) == 1:
            del inboxes[pull.reply]
        else:
            del pulls[pull]
        if not self.count:
            self._timers.clear()
        elif len(self._timers) > 2 * self.count + _SPARE_TIMERS:
            self._timers = [timer for timer in self._timers if timer[2].turn]
            heapq.heapify(self._timers)

    def on_served(self, pull: WaitingPull, count: int) -> None:
        """Count `count` messages against the pull, which goes to the back or is removed."""
        pull.left -= count
        self.demand -= count
        if pull.left:
            self.move_to_back(pull, pull.tier)
        else:
            self.remove(pull)

    def move_to_back(self, pull: WaitingPull, tier: Hashable) -> None:
        """Move the pull to the back of `tier`."""
        self._leave(pull)
        self._join(pull, tier)

    def next_tier(self, unwanted: Hashable = None) -> Hashable:
        """Return the name of the first tier other than `unwanted`, and move it to the back."""
        names = iter(self.tiers)
        name = next(names)
        if name == unwanted:
            name = next(names, name)
        self.tiers[name] = self.tiers.pop(name)
        return name

    def of_inboxes(self, gateway: Address, inboxes: list[bytes]) -> list[WaitingPull]:
        table = self._inboxes.get(gateway, {})
        found = filter(None, map(table.get, dict.fromkeys(inboxes)))
        return [pull for pulls in found for pull in pulls]

    def inboxes(self, gateway: Address) -> list[bytes]:
        return list(self._inboxes.get(gateway, ()))

    def set_timer(self, pull: WaitingPull) -> None:
        """Set a timer for the pull's expiry or its next heartbeat, whichever is sooner."""
        at_s = min(pull.expiry_s, pull.heartbeat_s)
        if at_s < inf:
            self._turns += 1
            heapq.heappush(self._timers, (at_s, self._turns, pull))

    def pop_due(self, now_s: float) -> WaitingPull | None:
        """Return a waiting pull whose timer has run out. It has no timer until `set_timer`."""
        timers = self._timers
        while timers and timers[0][0] <= now_s:
            pull = heapq.heappop(timers)[2]
            if pull.turn:
                return pull
        return None

    def _join(self, pull: WaitingPull, tier: Hashable) -> None:
        self._turns += 1
        pull.tier, pull.turn = tier, self._turns
        if tier not in self.tiers:
            self.tiers[tier] = OrderedDict()
        self.tiers[tier][pull] = None

    def _leave(self, pull: WaitingPull) -> None:
        tier = self.tiers[pull.tier]
        del tier[pull]
        if not tier:
            del self.tiers[pull.tier]


class PullsAtBarrier(WaitingPulls):
    """Pulls that wait at the read barrier. Later pulls of a subscription must not overtake."""

    def __init__(self) -> None:
        super().__init__()
        self._subscriptions: Counter[tuple[Address, int]] = Counter()

    def add(self, pull: WaitingPull, tier: Hashable) -> None:
        super().add(pull, tier)
        self._subscriptions[pull.gateway, pull.subscription] += 1

    def remove(self, pull: WaitingPull) -> None:
        super().remove(pull)
        key = pull.gateway, pull.subscription
        if left := self._subscriptions.pop(key) - 1:
            self._subscriptions[key] = left

    def has_sibling(self, pull: WaitingPull) -> bool:
        """Whether another pull for the same subscription is waiting here."""
        return (pull.gateway, pull.subscription) in self._subscriptions
