"""One connection's subscriptions."""

import asyncio

from jetray.gateway.accounts import Accounts
from jetray.gateway.index import Marker, Outlet, Taker
from jetray.gateway.leaders import Leaders
from jetray.gateway.limits import TURN_SUBSCRIPTIONS
from jetray.protocol.framing import Subscribe


class Subscription(Taker):
    __slots__ = ("id", "markers", "owner", "pulled")

    def __init__(
        self, owner: "Subscriptions", outlet: Outlet, id_: int, request: Subscribe
    ) -> None:
        super().__init__(outlet, request.subject, request.queue, request.sid)
        self.owner = owner
        self.id = id_
        self.pulled: tuple[str, ...] = ()  # the consumers that were asked to deliver to it
        self.markers: tuple[Marker, ...] = ()  # they keep the nodes of `barred` in the index

    def end(self) -> None:
        self.owner.remove(self)


class Subscriptions:
    def __init__(self, outlet: Outlet, account: str, accounts: Accounts, leaders: Leaders) -> None:
        self.by_sid: dict[bytes, Subscription] = {}
        self.index = accounts.index(account)
        self._outlet = outlet
        self._account = account
        self._accounts = accounts
        self._leaders = leaders

    def add(self, request: Subscribe) -> Subscription:
        subscription = Subscription(self, self._outlet, next(self._accounts.ids), request)
        self.by_sid[request.sid] = subscription
        self._accounts.subscribe(self._account, subscription)
        return subscription

    def bar(self, subscription: Subscription, filters: list[bytes]) -> None:
        """Keep from it the messages that pass these filters, and no others."""
        for marker in subscription.markers:
            self.index.remove(marker)
        subscription.markers = tuple(map(Marker, filters))
        subscription.barred = frozenset(map(self.index.add, subscription.markers)) or None

    def remove(self, subscription: Subscription) -> None:
        del self.by_sid[subscription.sid]
        self._end(subscription)

    def remove_all(self) -> None:
        """Those that do not fit in this loop turn take nothing more, and go in the next."""
        ending, self.by_sid = list(self.by_sid.values()), {}
        for subscription in ending:
            subscription.kind = 0
        self._end_some(ending)

    def matching(self, subject: bytes) -> Subscription | None:
        """One that would get a message on this subject; a plain one, if possible."""
        nodes = self.index.match(subject)[0]
        for node in nodes:
            for taker in node.plain:
                if isinstance(taker, Subscription) and taker.owner is self and taker.kind:
                    return taker
        members = (each for node in nodes for group in node.queues.values() for each in group)
        own = (each for each in members if isinstance(each, Subscription) and each.owner is self)
        return next((each for each in own if each.kind), None)

    def _end_some(self, ending: list[Subscription]) -> None:
        for _ in range(min(len(ending), TURN_SUBSCRIPTIONS)):
            self._end(ending.pop())
        if ending:
            asyncio.get_running_loop().call_soon(self._end_some, ending)

    def _end(self, subscription: Subscription) -> None:
        if subscription.markers:
            self.bar(subscription, [])
        self._accounts.unsubscribe(self._account, subscription)
        if subscription.pulled:
            self._leaders.subscription_ended(subscription.id, subscription.pulled)
