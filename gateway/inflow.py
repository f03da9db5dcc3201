"""Routes the messages that come from replicas, other gateways and the API, in their order.

A parcel with many takers is routed over several loop turns, and all that follows it waits.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial

from jetray.gateway.accounts import Accounts
from jetray.gateway.index import Parcel
from jetray.gateway.leaders import Leaders
from jetray.gateway.router import DELIVERED, Round

# A start and a stop, and who is to get them, as `Round.choose` takes it.
Part = tuple[int, int, bytes | None]


class Inflow:
    def __init__(self, accounts: Accounts, leaders: Leaders) -> None:
        self._leaders = leaders
        self._accounts = accounts
        self._backlog: deque[Callable[[], object]] = deque()

    def route(self, parcel: Parcel, reach: int, parts: list[Part] | None = None) -> None:
        parts = parts or [(0, len(parcel.keys), None)]
        if self._backlog:
            self._backlog.append(partial(self._route, parcel, reach, parts))
        else:
            self._route(parcel, reach, parts)

    def after(self, action: Callable[[], object]) -> None:
        """Act once all that came before has been routed."""
        if self._backlog:
            self._backlog.append(action)
        else:
            action()

    def close(self) -> None:
        self._backlog.clear()

    def _route(self, parcel: Parcel, reach: int, parts: list[Part]) -> None:
        index, round_ = self._accounts.index(parcel.account), Round(parcel, reach)
        for position, (start, stop, only) in enumerate(parts):
            reached = round_.choose(index, start, stop, only)
            if reached < stop:
                rest = [(reached, stop, only), *parts[position + 1 :]]
                self._backlog.appendleft(partial(self._route, parcel, reach, rest))
                asyncio.get_running_loop().call_soon(self._go_on)
                break
        round_.hand_over()
        if round_.missed and reach == DELIVERED:
            self._leaders.undelivered(parcel, round_.missed)
        if self._leaders.unsent:
            self._leaders.flush()

    def _go_on(self) -> None:
        """Stops at the next job that has put its rest back, since that has asked for a turn."""
        while self._backlog:
            job = self._backlog.popleft()
            waiting = len(self._backlog)
            job()
            if len(self._backlog) > waiting:
                return
