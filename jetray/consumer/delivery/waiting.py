"""The pulls that wait for messages, indexed by tier, by inbox and by timer.

Adding, serving or removing one pull never scans the others.
"""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator
from math import inf

from msgspec import Struct

from jetray.consumer.delivery.pull_request import PullRequest
from jetray.wire.envelope import Address

_SPARE_TIMERS = 1024


class WaitingPull(Struct, eq=False, gc=False):
    """A pull request that is not yet fulfilled."""

    gateway: Address
    subscription: int  # the pulling client's own that gets its messages, or 0
    reply: bytes
    request: PullRequest
    left: int  # messages
    left_bytes: int  # or 0, if it set no limit
    expiry_s: float
    heartbeat_s: float
    tier: Hashable = None
    turn: int = 0  # when it last joined the back of its tier; 0 unless it is waiting


Tier = OrderedDict[WaitingPull, None]


class WaitingPulls:
    """Keeps pulls in tiers, and serves those of one tier in turn.

    A priority policy chooses between the tiers. In a message group, each member is a tier.
    """

    def __init__(self) -> None:
        self.tiers: dict[Hashable, Tier] = {}  # none is empty
        self.count = 0
        self.demand = 0  # messages
        self._inboxes: dict[Address, dict[bytes, dict[WaitingPull, None]]] = {}
        self._timers: list[tuple[float, int, WaitingPull]] = []
        self._turns = 0

    def __iter__(self) -> Iterator[WaitingPull]:
        return iter([pull for tier in self.tiers.values() for pull in tier])

    @property
    def next_timer_s(self) -> float:
        return self._timers[0][0] if self._timers else inf

    def add(self, pull: WaitingPull, tier: Hashable) -> None:
        gateway = pull.gateway
        self.count += 1
        self.demand += pull.left
        self._join(pull, tier)
        if gateway not in self._inboxes:
            self._inboxes[gateway] = {}
        self._inboxes[gateway].setdefault(pull.reply, {})[pull] = None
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

    def has_same_subscription(self, pull: WaitingPull) -> bool:
        """Whether a pull for the same subscription is waiting here."""
        return (pull.gateway, pull.subscription) in self._subscriptions
