"""One connection's subscriptions.

Some clients open an inbox for every pull, and what a consumer sends it comes through this gateway.
So while a client has a crowd of new inboxes, other gateways hear only of those that last, unless
it flushes or a message of its reaches any client.
"""

import asyncio
from itertools import islice

from jetray.gateway.accounts import Accounts
from jetray.gateway.index import Marker, Outlet, Taker
from jetray.gateway.leaders import Leaders
from jetray.gateway.limits import CROWD_INBOXES, TURN_SUBSCRIPTIONS, UNSHARED_S
from jetray.gateway.pull_inboxes import Subscriber
from jetray.protocol.framing import Subscribe, is_inbox


class Subscription(Subscriber):
    __slots__ = ("id", "is_inbox", "markers", "owner")

    def __init__(
        self, owner: "Subscriptions", outlet: Outlet, id_: int, request: Subscribe
    ) -> None:
        # Not through `Subscriber`, which saves a call: some clients subscribe for every pull.
        Taker.__init__(self, outlet, request.subject, request.queue, request.sid)
        self.pulled = ()
        self.owner = owner
        self.id = id_
        self.is_inbox = not request.queue and is_inbox(request.subject) is not None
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
        self._unshared: dict[bytes, Subscription] = {}  # not among the wishes; oldest first
        self._looking = False
        self._timer: asyncio.Handle | None = None

    def add(self, request: Subscribe) -> Subscription:
        subscription = Subscription(self, self._outlet, next(self._accounts.ids), request)
        self.by_sid[request.sid] = subscription
        self.index.add(subscription)
        self._accounts.subscriptions += 1
        if not subscription.is_inbox or request.subject in self._unshared:
            self._accounts.count(self._account, subscription, 1)
            return subscription
        self._unshared[request.subject] = subscription
        if not self._looking:
            self._looking = True
            asyncio.get_running_loop().call_soon(self._share_unless_crowded)
        return subscription

    def share(self) -> None:
        """Count all of them among the gateway's wishes."""
        if self._unshared:
            self._share(list(self._unshared.values()))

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
        if (inbox := self._unshared.get(subject)) and inbox.kind:
            return inbox
        nodes = self.index.match(subject)[0]
        for node in nodes:
            for taker in node.plain:
                if (
                    isinstance(taker, Subscription)
                    and taker.owner is self
                    and (taker.gets(nodes) if taker.barred else taker.kind)
                ):
                    return taker
        members = (each for node in nodes for group in node.queues.values() for each in group)
        own = (each for each in members if isinstance(each, Subscription) and each.owner is self)
        return next((each for each in own if each.gets(nodes)), None)

    def _share(self, inboxes: list[Subscription]) -> None:
        for inbox in inboxes:
            del self._unshared[inbox.subject]
            self._accounts.count(self._account, inbox, 1)

    def _share_unless_crowded(self) -> None:
        self._looking = False
        if len(self._unshared) < CROWD_INBOXES:
            self.share()
        elif self._timer is None:
            self._share_upto(0)

    def _share_upto(self, last_id: int) -> None:
        loop, unshared = asyncio.get_running_loop(), self._unshared.values()
        old = [each for each in islice(unshared, TURN_SUBSCRIPTIONS) if each.id <= last_id]
        self._share(old)
        self._timer = None
        if len(old) == TURN_SUBSCRIPTIONS:
            self._timer = loop.call_soon(self._share_upto, last_id)
        elif unshared:
            self._timer = loop.call_later(UNSHARED_S, self._share_upto, next(reversed(unshared)).id)

    def _end_some(self, ending: list[Subscription]) -> None:
        for _ in range(min(len(ending), TURN_SUBSCRIPTIONS)):
            self._end(ending.pop())
        if ending:
            asyncio.get_running_loop().call_soon(self._end_some, ending)

    def _end(self, subscription: Subscription) -> None:
        if subscription.markers:
            self.bar(subscription, [])
        self.index.remove(subscription)
        self._accounts.subscriptions -= 1
        if self._unshared.get(subscription.subject) is subscription:
            del self._unshared[subscription.subject]
        else:
            self._accounts.count(self._account, subscription, -1)
        if subscription.pulled:
            self._leaders.pull_inboxes.ended(subscription)
