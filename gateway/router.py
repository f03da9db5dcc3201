"""Decides where each message of a batch goes, and hands every outlet its share in one call."""

from operator import attrgetter
from random import random

from jetray.gateway.index import (
    ACKS,
    API,
    CLIENT,
    PEER,
    PULLS,
    STREAM,
    Index,
    Node,
    Outlet,
    Parcel,
    Taker,
)
from jetray.gateway.limits import TURN_DELIVERIES
from jetray.gateway.window import Window
from jetray.protocol.framing import Span
from jetray.protocol.subjects import end_of_alike

# The kinds of outlet that a message may reach, by where it comes from.
PUBLISHED = STREAM | ACKS | PULLS | CLIENT | PEER | API
REPLIED = STREAM | ACKS | CLIENT | PEER
DELIVERED = CLIENT | PEER
FORWARDED = CLIENT

PULL_PREFIX = b"$JS.API.CONSUMER.MSG.NEXT."
CALL_PREFIXES = (b"$JS.API.", b"$JETRAY.", b"$JS.SNAPSHOT.", b"$SYS.REQ.")
NOT_CALL_PREFIXES = (PULL_PREFIX, b"$JETRAY.EVENT.")

_RUN_COST = 8  # of matching one run, in copies for a plain subscriber
_kind = attrgetter("kind")


class Round:
    """One pass of a parcel, or of as much of it as fits in a loop turn, through an index."""

    __slots__ = ("_budget", "_muted", "_parcel", "_reach", "_shares", "blocked", "missed")

    def __init__(self, parcel: Parcel, reach: int, muted: Outlet | None = None) -> None:
        self.missed: list[range] = []  # messages that nobody took
        self.blocked: Window | None = None
        self._parcel = parcel
        self._reach = reach
        self._muted = muted
        self._budget = TURN_DELIVERIES
        self._shares: dict[Outlet, list[Span]] = {}

    def choose(
        self,
        index: Index,
        at: int,
        end: int,
        only: bytes | None = None,
        full: set[Window] | None = None,
    ) -> int:
        """Choose takers for the messages from `at` on, and return how far that came.

        `only` names the one queue group to serve, or is empty for plain takers alone. It stops
        before a message that would enter a `full` window, and after an API call.
        """
        keys, shares, reach, muted = self._parcel.keys, self._shares, self._reach, self._muted
        while at < end and self._budget > 0:
            nodes, prefix, tokens = index.match(keys[at])
            if full and (blocked := _first_full(nodes, full)):
                self.blocked = blocked
                break
            cost = 0
            for node in nodes:
                cost += node.cost
            stop = at + 1
            if stop < end:
                furthest = min(end, stop + self._budget // (cost or 1))
                stop = end_of_alike(keys, stop, furthest, prefix, tokens)
            self._budget -= (stop - at) * cost + _RUN_COST

            served, grouped = at, False
            spent: list[Taker] = []
            for node in nodes:
                if node.queues:
                    grouped = True
                for taker in () if only else node.plain:
                    outlet, until = taker.outlet, stop
                    if not taker.kind & reach or outlet is muted:
                        continue
                    if taker.barred and not taker.barred.isdisjoint(nodes):
                        continue
                    if taker.kind == API:
                        if keys[at].startswith(NOT_CALL_PREFIXES):
                            continue
                        self._budget = 0
                    elif taker.limit and taker.limit - taker.taken <= stop - at:
                        until = at + taker.limit - taker.taken
                        spent.append(taker)
                    taker.taken += until - at
                    if outlet in shares:
                        shares[outlet].append((at, until, taker.sid))
                    else:
                        shares[outlet] = [(at, until, taker.sid)]
                    if until > served:
                        served = until
            if grouped and only != b"":
                for members in _groups(nodes, only):
                    served = max(served, self._deal(members, nodes, at, stop, spent))
            for taker in spent:
                taker.end()
            if served < stop:
                self.missed.append(range(served, stop))
            at = stop
        return at

    def hand_over(self) -> None:
        shares = self._shares
        for outlet in sorted(shares, key=_kind) if len(shares) > 1 else shares:
            outlet.take(self._parcel, shares[outlet])

    def _deal(
        self, members: list[Taker], nodes: list[Node], at: int, stop: int, spent: list[Taker]
    ) -> int:
        """Give each message to a random member, and return how far the members lasted."""
        members_left = members
        while at < stop and members_left:
            member = members_left[int(random() * len(members_left))]
            if not self._may_take(member, nodes):
                members_left = [each for each in members_left if self._may_take(each, nodes)]
                continue
            member.taken += 1
            if member.taken == member.limit:
                spent.append(member)
            self._shares.setdefault(member.outlet, []).append((at, at + 1, member.sid))
            at += 1
        return at

    def _may_take(self, member: Taker, nodes: list[Node]) -> bool:
        return (
            member.kind & self._reach != 0
            and member.outlet is not self._muted
            and not 0 < member.limit <= member.taken
            and (not member.barred or member.barred.isdisjoint(nodes))
        )


def _groups(nodes: list[Node], only: bytes | None) -> list[list[Taker]]:
    """Members with the same group name are one group, whatever their filters."""
    groups: dict[bytes, list[Taker]] = {}
    for node in nodes:
        for name, members in node.queues.items():
            if only in (None, name):
                groups[name] = groups[name] + members if name in groups else members
    return list(groups.values())


def _first_full(nodes: list[Node], full: set[Window]) -> Window | None:
    for node in nodes:
        for takers in (node.plain, *node.queues.values()):
            for taker in takers:
                if taker.outlet.window in full:
                    return taker.outlet.window
    return None
