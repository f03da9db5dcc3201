"""One connection's subscriptions.

Some clients open an inbox for every pull, and what a consumer sends it comes through this gateway.
So while a client has a crowd of new inboxes, other gateways hear only of those that last, unless
it flushes or a message of its reaches any client.
"""

import asyncio
from itertools import islice

from jetray.gateway.cluster.leader_sinks import LeaderSinks
from jetray.gateway.cluster.pull_inboxes import InboxSubscriber
from jetray.gateway.limits import INBOX_ADVERTISE_DELAY_S, MANY_NEW_INBOXES, TURN_SUBSCRIPTIONS
from jetray.gateway.routing.accounts import Accounts
from jetray.gateway.routing.sublist import Boundary, Sink, Subscriber
from jetray.protocol.framing import Subscribe, is_inbox


class Subscription(InboxSubscriber):
    __slots__ = ("boundaries", "id", "is_inbox", "owner")

    def __init__(self, owner: "Subscriptions", sink: Sink, id_: int, request: Subscribe) -> None:
        # Not through `Subscriber`, which saves a call: some clients subscribe for every pull.
        Subscriber.__init__(self, sink, request.subject, request.queue, request.sid)
        self.pull_consumers = ()
        self.owner = owner
        self.id = id_
        self.is_inbox = not request.queue and is_inbox(request.subject) is not None
        self.boundaries: tuple[Boundary, ...] = ()  # they keep the nodes of `barred` in the index

    def on_max_messages(self) -> None:
        self.owner.remove(self)


class Subscriptions:
    def __init__(self, sink: Sink, account: str, accounts: Accounts, leaders: LeaderSinks) -> None:
        self.by_sid: dict[bytes, Subscription] = {}
        self.sublist = accounts.sublist(account)
        self._sink = sink
        self._account = account
        self._accounts = accounts
        self._leaders = leaders
        self._unadvertised: dict[bytes, Subscription] = {}  # not among the wishes; oldest first
        self._check_scheduled = False
        self._timer: asyncio.Handle | None = None

    def add(self, request: Subscribe) -> Subscription:
        subscription = Subscription(
            self, self._sink, next(self._accounts.subscription_ids), request
        )
        self.by_sid[request.sid] = subscription
        self.sublist.add(subscription)
        self._accounts.subscription_count += 1
        if not subscription.is_inbox or request.subject in self._unadvertised:
            self._accounts.change_interest(self._account, subscription, 1)
            return subscription
        self._unadvertised[request.subject] = subscription
        if not self._check_scheduled:
            self._check_scheduled = True
            asyncio.get_running_loop().call_soon(self._advertise_unless_many)
        return subscription

    def advertise(self) -> None:
        """Count all of them among the gateway's wishes."""
        if self._unadvertised:
            self._advertise(list(self._unadvertised.values()))

    def set_denied(self, subscription: Subscription, filters: list[bytes]) -> None:
        """Keep from it the messages that pass these filters, and no others."""
        for boundary in subscription.boundaries:
            self.sublist.remove(boundary)
        subscription.boundaries = tuple(map(Boundary, filters))
        subscription.denied_nodes = (
            frozenset(map(self.sublist.add, subscription.boundaries)) or None
        )

    def remove(self, subscription: Subscription) -> None:
        del self.by_sid[subscription.sid]
        self._unlink(subscription)

    def remove_all(self) -> None:
        """Those that do not fit in this loop turn take nothing more, and go in the next."""
        ending, self.by_sid = list(self.by_sid.values()), {}
        for subscription in ending:
            subscription.kind = 0
        self._unlink_some(ending)

    def find(self, subject: bytes) -> Subscription | None:
        """One that would get a message on this subject; a plain one, if possible."""
        if (inbox := self._unadvertised.get(subject)) and inbox.kind:
            return inbox
        nodes = self.sublist.match(subject)[0]
        for node in nodes:
            for subscriber in node.plain:
                if (
                    isinstance(subscriber, Subscription)
                    and subscriber.owner is self
                    and (subscriber.receives(nodes) if subscriber.denied_nodes else subscriber.kind)
                ):
                    return subscriber
        members = (each for node in nodes for group in node.queues.values() for each in group)
        own = (each for each in members if isinstance(each, Subscription) and each.owner is self)
        return next((each for each in own if each.receives(nodes)), None)

    def _advertise(self, inboxes: list[Subscription]) -> None:
        for inbox in inboxes:
            del self._unadvertised[inbox.subject]
            self._accounts.change_interest(self._account, inbox, 1)

    def _advertise_unless_many(self) -> None:
        self._check_scheduled = False
        if len(self._unadvertised) < MANY_NEW_INBOXES:
            self.advertise()
        elif self._timer is None:
            self._advertise_up_to(0)

    def _advertise_up_to(self, last_id: int) -> None:
        loop, unshared = asyncio.get_running_loop(), self._unadvertised.values()
        old = [each for each in islice(unshared, TURN_SUBSCRIPTIONS) if each.id <= last_id]
        self._advertise(old)
        self._timer = None
        if len(old) == TURN_SUBSCRIPTIONS:
            self._timer = loop.call_soon(self._advertise_up_to, last_id)
        elif unshared:
            self._timer = loop.call_later(
                INBOX_ADVERTISE_DELAY_S, self._advertise_up_to, next(reversed(unshared)).id
            )

    def _unlink_some(self, ending: list[Subscription]) -> None:
        for _ in range(min(len(ending), TURN_SUBSCRIPTIONS)):
            self._unlink(ending.pop())
        if ending:
            asyncio.get_running_loop().call_soon(self._unlink_some, ending)

    def _unlink(self, subscription: Subscription) -> None:
        if subscription.boundaries:
            self.set_denied(subscription, [])
        self.sublist.remove(subscription)
        self._accounts.subscription_count -= 1
        if self._unadvertised.get(subscription.subject) is subscription:
            del self._unadvertised[subscription.subject]
        else:
            self._accounts.change_interest(self._account, subscription, -1)
        if subscription.pull_consumers:
            self._leaders.pull_inboxes.on_unsubscribed(subscription)
