"""Routes the messages that arrive from replicas, other gateways and the API.

They are routed in the order of their arrival. A batch with many subscribers takes several loop
turns, and everything behind it waits.
"""

from collections import deque
from collections.abc import Callable
from functools import partial

from jetray.gateway.cluster.leader_sinks import LeaderSinks
from jetray.gateway.routing.accounts import Accounts
from jetray.gateway.routing.router import DELIVERED, RoutingPass, route_directly
from jetray.gateway.routing.sinks import RoutedBatch
from jetray.gateway.runtime import Runtime

# A start and a stop, and the `only` of `RoutingPass.match`.
Part = tuple[int, int, bytes | None]


class InboundQueue:
    """Routes each arriving batch at once, or queues it behind one that is unfinished."""

    def __init__(self, accounts: Accounts, leaders: LeaderSinks, runtime: Runtime) -> None:
        self._scheduler, self._random = runtime.scheduler, runtime.random
        self._leaders = leaders
        self._accounts = accounts
        self._backlog: deque[Callable[[], object]] = deque()

    def route(self, routed: RoutedBatch, reach: int, parts: list[Part] | None = None) -> None:
        """Route a batch, or parts of it in the order of their starts, to the kinds in `reach`."""
        parts = parts or [(0, len(routed.keys), None)]
        if self._backlog:
            self._backlog.append(partial(self._route, routed, reach, parts))
        else:
            self._route(routed, reach, parts)

    def call_in_order(self, action: Callable[[], object]) -> None:
        """Call `action` once every batch that arrived earlier has been routed."""
        if self._backlog:
            self._backlog.append(action)
        else:
            action()

    def close(self) -> None:
        self._backlog.clear()

    def _route(self, routed: RoutedBatch, reach: int, parts: list[Part]) -> None:
        """Route the parts directly, up to the first that overlaps the next or needs a pass."""
        sublist, routed.cost = self._accounts.sublist(routed.account), 0
        for following, (at, stop, only) in enumerate(parts, 1):
            if following == len(parts) or parts[following][0] >= stop:
                at = route_directly(
                    routed, reach, self._random, None, sublist, at, stop, only, None
                )
            if at < stop:
                return self._route_in_pass(routed, reach, [(at, stop, only), *parts[following:]])

    def _route_in_pass(self, routed: RoutedBatch, reach: int, parts: list[Part]) -> None:
        sublist = self._accounts.sublist(routed.account)
        routing = RoutingPass(routed, reach, self._random)
        for position, (start, stop, only) in enumerate(parts):
            reached = routing.match(sublist, start, stop, only)
            if reached < stop:
                rest = [(reached, stop, only), *parts[position + 1 :]]
                self._backlog.appendleft(partial(self._route, routed, reach, rest))
                self._scheduler.call_soon(self._drain)
                break
        routing.deliver()
        if routing.unmatched and reach == DELIVERED:
            self._leaders.return_undelivered(routed, routing.unmatched)

    def _drain(self) -> None:
        """Run queued jobs until one requeues its remainder, and so schedules the next turn."""
        while self._backlog:
            job = self._backlog.popleft()
            waiting = len(self._backlog)
            job()
            if len(self._backlog) > waiting:
                return
