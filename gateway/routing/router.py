"""Decides where each message of a batch goes, and hands every outlet its share in one call."""

from operator import attrgetter
from random import random

from jetray.gateway.limits import TURN_DELIVERIES
from jetray.gateway.routing.flow_window import FlowWindow
from jetray.gateway.routing.sublist import (
    ACKS,
    API,
    CLIENT,
    PEER,
    PULLS,
    STREAM,
    RoutedBatch,
    Sink,
    Sublist,
    SublistNode,
    Subscriber,
)
from jetray.protocol.framing import Span
from jetray.protocol.subjects import end_of_run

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


class RoutingPass:
    """One pass of a parcel, or of as much of it as fits in a loop turn, through an index."""

    __slots__ = ("_budget", "_no_echo", "_reach", "_routed", "_spans", "blocked_by", "unmatched")

    def __init__(self, routed: RoutedBatch, reach: int, muted: Sink | None = None) -> None:
        self.unmatched: list[range] = []  # messages that nobody took
        self.blocked_by: FlowWindow | None = None
        self._routed = routed
        self._reach = reach
        self._no_echo = muted
        self._budget = TURN_DELIVERIES
        self._spans: dict[Sink, list[Span]] = {}

    def match(
        self,
        sublist: Sublist,
        at: int,
        end: int,
        only: bytes | None = None,
        full: set[FlowWindow] | None = None,
    ) -> int:
        """Choose takers for the messages from `at` on, and return how far that came.

        `only` names the one queue group to serve, or is empty for plain takers alone. It stops
        before a message that would enter a `full` window, and after an API call.
        """
        keys, shares, reach, muted = self._routed.keys, self._spans, self._reach, self._no_echo
        while at < end and self._budget > 0:
            nodes, prefix, tokens = sublist.match(keys[at])
            if full and (blocked := _first_full(nodes, full)):
                self.blocked_by = blocked
                break
            cost = 0
            for node in nodes:
                cost += node.cost
            stop = at + 1
            if stop < end:
                furthest = min(end, stop + self._budget // (cost or 1))
                stop = end_of_run(keys, stop, furthest, prefix, tokens)
            self._budget -= (stop - at) * cost + _RUN_COST

            served, grouped = at, False
            spent: list[Subscriber] = []
            for node in nodes:
                if node.queues:
                    grouped = True
                for subscriber in () if only else node.plain:
                    sink, until = subscriber.sink, stop
                    if not subscriber.kind & reach or sink is muted:
                        continue
                    if subscriber.denied_nodes and not subscriber.denied_nodes.isdisjoint(nodes):
                        continue
                    if subscriber.kind == API:
                        if keys[at].startswith(NOT_CALL_PREFIXES):
                            continue
                        self._budget = 0
                    elif (
                        subscriber.max_messages
                        and subscriber.max_messages - subscriber.delivered <= stop - at
                    ):
                        until = at + subscriber.max_messages - subscriber.delivered
                        spent.append(subscriber)
                    subscriber.delivered += until - at
                    if sink in shares:
                        shares[sink].append((at, until, subscriber.sid))
                    else:
                        shares[sink] = [(at, until, subscriber.sid)]
                    if until > served:
                        served = until
            if grouped and only != b"":
                for members in _queue_groups(nodes, only):
                    served = max(served, self._pick_members(members, nodes, at, stop, spent))
            for subscriber in spent:
                subscriber.on_max_messages()
            if served < stop:
                self.unmatched.append(range(served, stop))
            at = stop
        return at

    def deliver(self) -> None:
        shares = self._spans
        for sink in sorted(shares, key=_kind) if len(shares) > 1 else shares:
            sink.deliver(self._routed, shares[sink])

    def _pick_members(
        self,
        members: list[Subscriber],
        nodes: list[SublistNode],
        at: int,
        stop: int,
        spent: list[Subscriber],
    ) -> int:
        """Give each message to a random member, and return how far the members lasted."""
        members_left = members
        while at < stop and members_left:
            member = members_left[int(random() * len(members_left))]
            if not self._is_eligible(member, nodes):
                members_left = [each for each in members_left if self._is_eligible(each, nodes)]
                continue
            member.delivered += 1
            if member.delivered == member.max_messages:
                spent.append(member)
            self._spans.setdefault(member.sink, []).append((at, at + 1, member.sid))
            at += 1
        return at

    def _is_eligible(self, member: Subscriber, nodes: list[SublistNode]) -> bool:
        return (
            member.kind & self._reach != 0
            and member.sink is not self._no_echo
            and not 0 < member.max_messages <= member.delivered
            and (not member.denied_nodes or member.denied_nodes.isdisjoint(nodes))
        )


def _queue_groups(nodes: list[SublistNode], only: bytes | None) -> list[list[Subscriber]]:
    """Members with the same group name are one group, whatever their filters."""
    groups: dict[bytes, list[Subscriber]] = {}
    for node in nodes:
        for name, members in node.queues.items():
            if only in (None, name):
                groups[name] = groups[name] + members if name in groups else members
    return list(groups.values())


def _first_full(nodes: list[SublistNode], full: set[FlowWindow]) -> FlowWindow | None:
    for node in nodes:
        for subscribers in (node.plain, *node.queues.values()):
            for subscriber in subscribers:
                if subscriber.sink.window in full:
                    return subscriber.sink.window
    return None
