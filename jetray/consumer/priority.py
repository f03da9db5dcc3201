"""Priority groups (ADR-42): which tier of waiting pulls is served next, and how far."""

from collections.abc import Callable, Hashable
from math import inf

from jetray.consumer import statuses
from jetray.consumer.limits import LOT_MESSAGES
from jetray.consumer.tenure import Tenure
from jetray.consumer.waiting import Pull, Tier, Waiting
from jetray.consumer.wishes import Wish
from jetray.protocol.api_json import NO_TIME, format_time

# A tier, and the most messages that it may have before the choice is made again.
Choice = tuple[Tier, int] | None

_STANDBY = ""


class Priority:
    """No policy: all pulls are equal."""

    pins = False
    header = b""  # the value of `Nats-Pin-Id` on deliveries

    def __init__(self, tenure: Tenure, waiting: Waiting, end: Callable[[Pull, bytes], None]):
        self._tenure = tenure
        self._waiting = waiting
        self._end = end

    def refusal(self, wish: Wish) -> bytes | None:
        return None

    def tier_of(self, wish: Wish) -> Hashable:
        return None

    def is_open(self, backlog: int, unacked: int) -> bool:
        """Whether any of the waiting pulls could be served."""
        return self.choose(backlog, unacked) is not None

    def choose(self, backlog: int, unacked: int) -> Choice:
        tier = self._waiting.tiers.get(None)
        return None if tier is None else (tier, LOT_MESSAGES)

    def pin(self, pull: Pull) -> None:
        """Pin the pull's client, unless one is pinned. It is about to get a message."""

    def unpin(self, reason: str) -> None:
        pass

    def tick(self) -> None:
        pass

    def shown(self) -> dict[str, str]:
        return {"group": self._tenure.config.priority_groups[0], "pinned_ts": NO_TIME}


class Prioritized(Priority):
    def tier_of(self, wish: Wish) -> Hashable:
        return wish.priority

    def choose(self, backlog: int, unacked: int) -> Choice:
        tiers = self._waiting.tiers.values()
        return (min(tiers, key=_priority), LOT_MESSAGES) if tiers else None


class Overflow(Priority):
    def tier_of(self, wish: Wish) -> Hashable:
        return wish.min_pending, wish.min_ack_pending

    def choose(self, backlog: int, unacked: int) -> Choice:
        choices = []
        for tier in self._waiting.tiers.values():
            wish = next(iter(tier)).wish
            if (
                0 < wish.min_ack_pending <= unacked
                or max(wish.min_pending, wish.min_ack_pending) < 1
            ):
                choices.append((tier, LOT_MESSAGES))
            elif 0 < wish.min_pending <= backlog:
                choices.append((tier, backlog - wish.min_pending + 1))
        if len(choices) > 1:
            return min((tier for tier, _ in choices), key=_turn), 1
        return choices[0] if choices else None


class Pinned(Priority):
    pins = True
    _pin = ""
    _group = ""
    _since_ns = 0
    _expiry_s = inf

    def refusal(self, wish: Wish) -> bytes | None:
        if self._pin and wish.id == self._pin:
            self._extend()
        elif self._pin and wish.id:
            return statuses.PIN_MISMATCH
        return None

    def tier_of(self, wish: Wish) -> Hashable:
        return wish.id

    def is_open(self, backlog: int, unacked: int) -> bool:
        return not self._pin or self._pin in self._waiting.tiers

    def choose(self, backlog: int, unacked: int) -> Choice:
        tiers = self._waiting.tiers
        if not self._pin:
            for pull in [pull for key, tier in tiers.items() if key != _STANDBY for pull in tier]:
                self._end(pull, statuses.WRONG_PIN)
        tier = tiers.get(self._pin or _STANDBY)
        return None if tier is None else (tier, LOT_MESSAGES)

    def unpin(self, reason: str) -> None:
        tenure = self._tenure
        group = self._group or tenure.config.priority_groups[0]
        self._pin, self.header, self._expiry_s = "", b"", inf
        fields = {"account": tenure.spec.account, "group": group, "reason": reason}
        tenure.advise("ADVISORY.CONSUMER.UNPINNED", "advisory.v1.consumer_group_unpinned", fields)

    def tick(self) -> None:
        if self._tenure.port.now.mono_s >= self._expiry_s:
            self.unpin("timeout")
        self._tenure.port.wake(self._expiry_s)

    def shown(self) -> dict[str, str]:
        pin = {"pinned_client_id": self._pin, "pinned_ts": format_time(self._since_ns)}
        return super().shown() | (pin if self._pin else {})

    def pin(self, pull: Pull) -> None:
        if self._pin:
            return
        tenure = self._tenure
        self._pin = f"{tenure.port.random.getrandbits(88):022X}"
        self.header, self._group = self._pin.encode(), pull.wish.group
        self._since_ns = tenure.port.now.wall_ns
        self._extend()
        self._waiting.move(pull, self._pin)
        fields = {"account": tenure.spec.account, "group": self._group, "pinned_id": self._pin}
        tenure.advise("ADVISORY.CONSUMER.PINNED", "advisory.v1.consumer_group_pinned", fields)

    def _extend(self) -> None:
        port = self._tenure.port
        self._expiry_s = port.now.mono_s + self._tenure.config.priority_timeout / 1e9
        port.wake(self._expiry_s)


def _priority(tier: Tier) -> int:
    return next(iter(tier)).wish.priority


def _turn(tier: Tier) -> int:
    return next(iter(tier)).turn


POLICIES: dict[str, type[Priority]] = {
    "": Priority,
    "prioritized": Prioritized,
    "overflow": Overflow,
    "pinned_client": Pinned,
}
