"""Matches a batch against a sublist, and gives each sink its messages.

`route_directly` takes the messages that have one subscriber, and a `RoutingPass` takes any. Each
does a bounded amount of work, adds it to the batch's `cost`, and returns where it stopped.
"""

from operator import attrgetter
from random import Random
from typing import Final

from jetray.gateway.limits import CALL_COST, RUN_COST, TURN_DELIVERIES
from jetray.gateway.routing import sinks
from jetray.gateway.routing.flow_window import FlowWindow
from jetray.gateway.routing.sinks import API, RoutedBatch, Sink, Subscriber
from jetray.gateway.routing.sublist import Sublist, SublistNode
from jetray.protocol.framing import Span
from jetray.protocol.subjects import end_of_run

# The kinds of sink that a message may reach, by where it comes from.
FORWARDED: Final = sinks.CLIENT  # from another gateway
DELIVERED: Final = FORWARDED | sinks.PEER  # from a consumer
REPLIED: Final = DELIVERED | sinks.STREAM | sinks.ACKS  # from a stream, or the API
PUBLISHED: Final = REPLIED | sinks.PULLS | sinks.GETS | API  # from a client

PULL_PREFIX: Final = b"$JS.API.CONSUMER.MSG.NEXT."
GET_PREFIX: Final = b"$JS.API.DIRECT.GET."
CALL_PREFIXES: Final = (b"$JS.API.", b"$JETRAY.", b"$JS.SNAPSHOT.", b"$SYS.REQ.")
NOT_CALL_PREFIXES: Final = (PULL_PREFIX, GET_PREFIX, b"$JETRAY.EVENT.")

_kind: Final = attrgetter("kind")
_Nodes = list[SublistNode]
_Members = list[Subscriber]
_Windows = dict[FlowWindow, None] | None


def route_directly(
    routed: RoutedBatch,
    reach: int,
    random: Random,
    no_echo: Sink | None,
    sublist: Sublist,
    at: int,
    end: int,
    only: bytes | None,
    full: _Windows,
) -> int:
    """Deliver runs from `at` on while each has one ordinary subscriber, and return where that ends.

    Publishes to streams, acks, pulls, gets, requests and replies are such runs. This spares them a
    `RoutingPass`, which has the same arguments, and its table of spans by sink.
    """
    keys = routed.keys
    sink: Sink | None = None
    spans: list[Span] = []  # of consecutive runs for that sink
    while at < end and routed.cost < TURN_DELIVERIES:
        nodes, prefix, tokens = sublist.match(keys[at])
        sole = _sole_subscriber(nodes, keys[at], reach, only, random)
        if sole is None or sole.sink is no_echo or (full and _first_full(nodes, full) is not None):
            break
        stop = at + 1
        if stop < end:
            furthest = min(end, stop + (TURN_DELIVERIES - routed.cost) // sole.cost)
            stop = end_of_run(keys, stop, furthest, prefix, tokens)
            if sole.queue and stop > at + 1:
                break  # each message of the run needs its own choice of a member
        if sole.sink is not sink:
            if sink is not None:
                sink.deliver(routed, spans)
                spans = []
            sink = sole.sink
        spans.append((at, stop, sole.sid))
        routed.cost += (stop - at) * sole.cost + RUN_COST
        sole.delivered += stop - at
        at = stop
    if sink is not None:
        sink.deliver(routed, spans)
    return at


def _sole_subscriber(
    nodes: _Nodes, key: bytes, reach: int, only: bytes | None, random: Random
) -> Subscriber | None:
    """Return the one plain subscriber of a message, or a random member of its one queue group.

    Returns None if there is no such one, or if it is the API, or has a count or denied subjects.
    """
    sole: Subscriber | None = None
    grouped = False
    for node in nodes:
        if node.queues and only != b"":
            grouped = True
        if not only:
            for each in node.plain:
                if each.kind & reach and not (
                    each.kind == API and key.startswith(NOT_CALL_PREFIXES)
                ):
                    if sole is not None:
                        return None
                    sole = each
    if grouped:
        groups = _queue_groups(nodes, only)
        if sole is not None or len(groups) != 1:
            return None
        sole = groups[0][int(random.random() * len(groups[0]))]
    if sole is None or sole.max_messages or sole.denied_nodes is not None:
        return None
    return sole if sole.kind & reach & ~API else None


class RoutingPass:
    """Routes one batch, or as much of it as fits in a loop turn: `match`, and then `deliver`."""

    def __init__(
        self, routed: RoutedBatch, reach: int, random: Random, no_echo: Sink | None = None
    ) -> None:
        """`reach` is the kinds of sink to serve. `no_echo` is a sink to skip, for `echo: false`."""
        self.unmatched: list[range] = []  # messages that no subscriber got
        self.blocked_by: FlowWindow | None = None
        self._routed = routed
        self._reach = reach
        self._random = random
        self._no_echo = no_echo
        self._budget = TURN_DELIVERIES
        self._spans: dict[Sink, list[Span]] = {}

    def match(
        self, sublist: Sublist, at: int, end: int, only: bytes | None = None, full: _Windows = None
    ) -> int:
        """Choose subscribers for the messages from `at` to `end`, and return where it stopped.

        `only` names the one queue group to serve, or is empty for plain subscribers alone. Matching
        stops early when the turn's budget is used up, before a message that would enter a `full`
        window, and after an API call.
        """
        keys, chosen, reach, no_echo = self._routed.keys, self._spans, self._reach, self._no_echo
        while at < end and self._budget > 0:
            nodes, prefix, tokens = sublist.match(keys[at])
            if full and (blocked := _first_full(nodes, full)):
                self.blocked_by = blocked
                break
            # Extend the run as far as the subjects match alike, and the budget lasts.
            cost = 0
            for node in nodes:
                cost += node.cost
            if cost > CALL_COST and keys[at].startswith(NOT_CALL_PREFIXES):
                cost -= CALL_COST
            stop = at + 1
            if stop < end:
                furthest = min(end, stop + self._budget // (cost or 1))
                stop = end_of_run(keys, stop, furthest, prefix, tokens)
            cost = (stop - at) * cost + RUN_COST
            self._budget -= cost
            self._routed.cost += cost

            # `served` is the end of the messages of this run that reach any subscriber.
            served, grouped = at, False
            ended: list[Subscriber] = []
            for node in nodes:
                if node.queues:
                    grouped = True
                for subscriber in () if only else node.plain:
                    sink, until, most = subscriber.sink, stop, subscriber.max_messages
                    if not subscriber.kind & reach or sink is no_echo:
                        continue
                    if subscriber.denied_nodes and not subscriber.denied_nodes.isdisjoint(nodes):
                        continue
                    if subscriber.kind == API:
                        if keys[at].startswith(NOT_CALL_PREFIXES):
                            continue
                        self._budget = 0  # the call may pause its client
                    elif most and most - subscriber.delivered <= stop - at:
                        until = at + most - subscriber.delivered
                        ended.append(subscriber)
                    subscriber.delivered += until - at
                    if sink in chosen:
                        chosen[sink].append((at, until, subscriber.sid))
                    else:
                        chosen[sink] = [(at, until, subscriber.sid)]
                    if until > served:
                        served = until
            if grouped and only != b"":
                for members in _queue_groups(nodes, only):
                    served = max(served, self._pick_members(members, nodes, at, stop, ended))
            for subscriber in ended:
                subscriber.on_max_messages()
            if served < stop:
                self.unmatched.append(range(served, stop))
            at = stop
        return at

    def deliver(self) -> None:
        """Give each sink the spans that `match` chose for it, in the order of the sinks' kinds."""
        chosen = self._spans
        for sink in sorted(chosen, key=_kind) if len(chosen) > 1 else chosen:
            sink.deliver(self._routed, chosen[sink])

    def _pick_members(
        self, members: _Members, nodes: _Nodes, at: int, stop: int, ended: list[Subscriber]
    ) -> int:
        """Give each message to a random queue member. Returns where the members ran out."""
        members_left = members
        while at < stop and members_left:
            member = members_left[int(self._random.random() * len(members_left))]
            if not self._is_eligible(member, nodes):
                members_left = [each for each in members_left if self._is_eligible(each, nodes)]
                continue
            member.delivered += 1
            if member.delivered == member.max_messages:
                ended.append(member)
            self._spans.setdefault(member.sink, []).append((at, at + 1, member.sid))
            at += 1
        return at

    def _is_eligible(self, member: Subscriber, nodes: _Nodes) -> bool:
        return (
            member.kind & self._reach != 0
            and member.sink is not self._no_echo
            and not 0 < member.max_messages <= member.delivered
            and (not member.denied_nodes or member.denied_nodes.isdisjoint(nodes))
        )


def _queue_groups(nodes: _Nodes, only: bytes | None) -> list[_Members]:
    """Return the members of each queue group. One name is one group, whatever the filters."""
    groups: dict[bytes, _Members] = {}
    for node in nodes:
        for name, members in node.queues.items():
            if only in (None, name):
                groups[name] = groups[name] + members if name in groups else members
    return list(groups.values())


def _first_full(nodes: _Nodes, full: dict[FlowWindow, None]) -> FlowWindow | None:
    for node in nodes:
        for subscribers in (node.plain, *node.queues.values()):
            for subscriber in subscribers:
                if subscriber.sink.window in full:
                    return subscriber.sink.window
    return None
