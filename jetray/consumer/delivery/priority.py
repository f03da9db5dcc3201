"""Priority groups (ADR-42): which tier of waiting pulls is served next, and how far.

A policy's state, such as the pinned client, is not replicated: a new leader starts afresh.
"""

from collections.abc import Callable, Hashable
from math import inf

from jetray.consumer import statuses
from jetray.consumer.context import LeaderContext
from jetray.consumer.delivery.pull_request import PullRequest
from jetray.consumer.delivery.waiting import Tier, WaitingPull, WaitingPulls
from jetray.consumer.limits import BATCH_MESSAGES
from jetray.protocol.api.api_json import NO_TIME, format_time

# A tier, and the most messages that it may have before the choice is made again.
Choice = tuple[Tier, int] | None

_EndPull = Callable[[WaitingPull, bytes], None]

_STANDBY = ""  # the tier of the pulls that have no pin id


class PriorityPolicy:
    """The default policy, under which all pulls are equal, and the base of the others."""

    pins = False

    def __init__(self, context: LeaderContext, waiting: WaitingPulls, end_pull: _EndPull) -> None:
        self._context = context
        self._waiting = waiting
        self._end_pull = end_pull

    def refusal(self, request: PullRequest) -> bytes | None:
        """Return the status that refuses this request, if the policy does."""
        return None

    def tier_of(self, request: PullRequest) -> Hashable:
        return None

    def can_serve(self, backlog: int, unacked: int) -> bool:
        """Whether any of the waiting pulls could be served."""
        return self.choose(backlog, unacked) is not None

    def choose(self, backlog: int, unacked: int) -> Choice:
        """Return the tier to serve next, and the most messages that it may have."""
        tier = self._waiting.tiers.get(None)
        return None if tier is None else (tier, BATCH_MESSAGES)

    def pin(self, pull: WaitingPull) -> bytes:
        """Pin the client that is about to be served, unless one is pinned. Returns the pin id."""
        return b""

    def unpin(self, reason: str) -> None:
        """Release the pinned client, if the policy has one."""

    def tick(self) -> None:
        """Release a pin that has timed out."""

    def info(self) -> dict[str, str]:
        """Return the entry for `priority_groups` in consumer info."""
        return {"group": self._context.config.priority_groups[0], "pinned_ts": NO_TIME}


class Prioritized(PriorityPolicy):
    """Serves the pulls with the lowest `priority` number first."""

    def tier_of(self, request: PullRequest) -> Hashable:
        return request.priority

    def choose(self, backlog: int, unacked: int) -> Choice:
        tiers = self._waiting.tiers.values()
        tier = min(tiers, key=lambda tier: _head(tier).request.priority, default=None)
        return None if tier is None else (tier, BATCH_MESSAGES)


class Overflow(PriorityPolicy):
    """Serves a pull only while its `min_pending` or `min_ack_pending` is reached."""

    def tier_of(self, request: PullRequest) -> tuple[int, int]:
        return request.min_pending, request.min_ack_pending

    def choose(self, backlog: int, unacked: int) -> Choice:
        choices = []
        for tier in self._waiting.tiers.values():
            min_pending, min_ack_pending = self.tier_of(_head(tier).request)
            if 0 < min_ack_pending <= unacked or max(min_pending, min_ack_pending) < 1:
                choices.append((tier, BATCH_MESSAGES))
            elif 0 < min_pending <= backlog:
                choices.append((tier, backlog - min_pending + 1))
        if len(choices) > 1:
            return min((tier for tier, _ in choices), key=lambda tier: _head(tier).turn), 1
        return choices[0] if choices else None


class Pinned(PriorityPolicy):
    """Serves one pinned client, until it stops pulling or is unpinned."""

    pins = True
    _pin = ""
    _group = ""
    _since_ns = 0
    _expiry_s = inf

    def refusal(self, request: PullRequest) -> bytes | None:
        if self._pin and request.id == self._pin:
            self._extend()
        elif self._pin and request.id:
            return statuses.PIN_MISMATCH
        return None

    def tier_of(self, request: PullRequest) -> Hashable:
        return request.id

    def can_serve(self, backlog: int, unacked: int) -> bool:
        return not self._pin or self._pin in self._waiting.tiers

    def choose(self, backlog: int, unacked: int) -> Choice:
        tiers = self._waiting.tiers
        if not self._pin:
            for pull in [pull for key, tier in tiers.items() if key != _STANDBY for pull in tier]:
                self._end_pull(pull, statuses.WRONG_PIN)
        tier = tiers.get(self._pin or _STANDBY)
        return None if tier is None else (tier, BATCH_MESSAGES)

    def unpin(self, reason: str) -> None:
        context = self._context
        group = self._group or context.config.priority_groups[0]
        self._pin, self._expiry_s = "", inf
        fields = {"account": context.spec.account, "group": group, "reason": reason}
        context.advise("UNPINNED", "consumer_group_unpinned", fields)

    def tick(self) -> None:
        if self._context.now_s >= self._expiry_s:
            self.unpin("timeout")
        self._context.replica.schedule_tick(self._expiry_s)

    def info(self) -> dict[str, str]:
        pin = {"pinned_client_id": self._pin, "pinned_ts": format_time(self._since_ns)}
        return super().info() | (pin if self._pin else {})

    def pin(self, pull: WaitingPull) -> bytes:
        context = self._context
        if not self._pin:
            self._pin = f"{context.replica.random.getrandbits(88):022X}"
            self._group, self._since_ns = pull.request.group, context.replica.now.wall_ns
            self._extend()
            self._waiting.move_to_back(pull, self._pin)
            fields = {"account": context.spec.account, "group": self._group, "pinned_id": self._pin}
            context.advise("PINNED", "consumer_group_pinned", fields)
        return self._pin.encode()

    def _extend(self) -> None:
        self._expiry_s = self._context.now_s + self._context.config.priority_timeout / 1e9
        self._context.replica.schedule_tick(self._expiry_s)


def _head(tier: Tier) -> WaitingPull:
    return next(iter(tier))


POLICIES: dict[str, type[PriorityPolicy]] = {
    "": PriorityPolicy,
    "prioritized": Prioritized,
    "overflow": Overflow,
    "pinned_client": Pinned,
}
