"""Routes the messages that come from replicas, other gateways and the API, in their order.

A parcel with many takers is routed over several loop turns, and all that follows it waits.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial

from jetray.gateway.cluster.leader_sinks import LeaderSinks
from jetray.gateway.routing.accounts import Accounts
from jetray.gateway.routing.router import DELIVERED, RoutingPass
from jetray.gateway.routing.sublist import RoutedBatch

# A start and a stop, and who is to get them, as `Round.choose` takes it.
Part = tuple[int, int, bytes | None]


class InboundQueue:
    def __init__(self, accounts: Accounts, leaders: LeaderSinks) -> None:
        self._leaders = leaders
        self._accounts = accounts
        self._backlog: deque[Callable[[], object]] = deque()

    def route(self, routed: RoutedBatch, reach: int, parts: list[Part] | None = None) -> None:
        parts = parts or [(0, len(routed.keys), None)]
        if self._backlog:
            self._backlog.append(partial(self._route, routed, reach, parts))
        else:
            self._route(routed, reach, parts)

    def call_in_order(self, action: Callable[[], object]) -> None:
        """Act once all that came before has been routed."""
        if self._backlog:
            self._backlog.append(action)
        else:
            action()

    def close(self) -> None:
        self._backlog.clear()

    def _route(self, routed: RoutedBatch, reach: int, parts: list[Part]) -> None:
        sublist, routing = self._accounts.sublist(routed.account), RoutingPass(routed, reach)
        for position, (start, stop, only) in enumerate(parts):
            reached = routing.match(sublist, start, stop, only)
            if reached < stop:
                rest = [(reached, stop, only), *parts[position + 1 :]]
                self._backlog.appendleft(partial(self._route, routed, reach, rest))
                asyncio.get_running_loop().call_soon(self._drain)
                break
        routing.deliver()
        if routing.unmatched and reach == DELIVERED:
            self._leaders.return_undelivered(routed, routing.unmatched)
        if self._leaders.unsent:
            self._leaders.flush()

    def _drain(self) -> None:
        """Stops at the next job that has put its rest back, since that has asked for a turn."""
        while self._backlog:
            job = self._backlog.popleft()
            waiting = len(self._backlog)
            job()
            if len(self._backlog) > waiting:
                return
