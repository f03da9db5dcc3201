"""Tells a consumer when the inbox of one of its pulls has lost its last subscriber.

Each inbox is tied to one subscriber that receives it, on this gateway or another. Only when that
one ends is another looked for. A subscriber without wildcards has a single inbox, its own subject,
so only the inboxes of wildcard subscribers are listed. A gateway does not see pulls end, so it
shortens a long list by asking the consumer which inboxes it still uses.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from itertools import chain

from jetray.gateway.accounts import Accounts
from jetray.gateway.index import Index, Node, Outlet, Taker
from jetray.gateway.limits import SPARE_INBOXES
from jetray.gateway.routes import RouteTable
from jetray.protocol.letters import Address
from jetray.protocol.subjects import has_wildcards
from jetray.protocol.traffic import Departed, InboxesInUse, ListInboxes


class Subscriber(Taker):
    """A client's subscription, or another gateway's on behalf of its clients."""

    __slots__ = ("pulled",)

    def __init__(self, outlet: Outlet, subject: bytes, queue: bytes, sid: bytes) -> None:
        super().__init__(outlet, subject, queue, sid)
        self.pulled: tuple[str, ...] = ()  # the consumers that have an inbox tied to it

    def gets(self, nodes: list[Node]) -> bool:
        """Whether it takes messages on a subject that matches these nodes, its own among them."""
        return self.kind != 0 and (not self.barred or self.barred.isdisjoint(nodes))


def subscriber_of(index: Index, subject: bytes) -> Subscriber | None:
    """One that a consumer's delivery to this subject could reach."""
    nodes = index.match(subject)[0]
    for node in nodes:
        for taker in chain(node.plain, *node.queues.values()):
            if isinstance(taker, Subscriber) and taker.gets(nodes):
                return taker
    return None


class _WildcardInboxes:
    """Those of one consumer's inboxes that are tied to wildcard subscribers."""

    def __init__(self) -> None:
        self.ties: dict[bytes, tuple[Subscriber, int]] = {}  # with `asked` at the last pull
        self.asked = 0  # how often the consumer has been asked which are in use
        self.ask_at = SPARE_INBOXES


class PullInboxes:
    def __init__(
        self,
        accounts: Accounts,
        routes: RouteTable,
        send: Callable[[Address, Departed | ListInboxes], object],
    ) -> None:
        self._accounts = accounts
        self._routes = routes
        self._send = send
        self._listed: dict[str, _WildcardInboxes] = {}  # by the consumer's group
        self._ended = defaultdict[str, set[Subscriber]](set)  # in this loop turn; likewise

    def tie(self, group: str, inbox: bytes, subscriber: Subscriber) -> None:
        """Check the inbox of this consumer's pull when the subscriber ends."""
        if group not in subscriber.pulled:
            subscriber.pulled = (*filter(self._routes.get, subscriber.pulled), group)
        if inbox != subscriber.subject:
            listed = self._listed.get(group) or self._listed.setdefault(group, _WildcardInboxes())
            listed.ties[inbox] = subscriber, listed.asked

    def ended(self, subscriber: Subscriber) -> None:
        """The subscriber has left the index. Its inboxes are checked in the next loop turn."""
        if subscriber.pulled and not self._ended:
            asyncio.get_running_loop().call_soon(self._check_ended)
        for group in subscriber.pulled:
            self._ended[group].add(subscriber)

    def ask_if_many(self, consumer: Address) -> None:
        """Ask which inboxes are in use, if many are listed. Their pulls must have been sent."""
        listed = self._listed.get(consumer.box)
        if listed is not None and len(listed.ties) >= listed.ask_at:
            listed.asked, listed.ask_at = listed.asked + 1, 2 * len(listed.ties)
            self._send(consumer, ListInboxes(listed.asked))

    def keep_only(self, consumer: Address, answer: InboxesInUse) -> None:
        """Forget the inboxes that are not in use, unless they were pulled to after the question."""
        listed = self._listed.get(consumer.box)
        if listed is not None and consumer == self._routes.leader(consumer.box):
            used, number = set(answer.inboxes), answer.number
            ties = listed.ties.items()
            listed.ties = {inbox: tie for inbox, tie in ties if inbox in used or tie[1] >= number}
            listed.ask_at = 2 * len(listed.ties) + SPARE_INBOXES

    def forget(self, group: str) -> None:
        """The consumer's leader has gone, and its pulls with it."""
        self._listed.pop(group, None)

    def _check_ended(self) -> None:
        ended, self._ended = self._ended, defaultdict(set)
        for group, subscribers in ended.items():
            route, consumer = self._routes.get(group), self._routes.leader(group)
            if route is None or consumer is None:
                continue
            index, departed = self._accounts.index(route.account), []
            for inbox in self._untie(group, subscribers):
                if other := subscriber_of(index, inbox):
                    self.tie(group, inbox, other)
                else:
                    departed.append(inbox)
            if departed:
                self._send(consumer, Departed(departed))
            self.ask_if_many(consumer)

    def _untie(self, group: str, subscribers: set[Subscriber]) -> list[bytes]:
        """Return the inboxes that were tied to these subscribers, and their own subjects."""
        inboxes = [each.subject for each in subscribers]
        listed = self._listed.get(group)
        if listed is not None and any(map(has_wildcards, inboxes)):
            matched = [inbox for inbox, tie in listed.ties.items() if tie[0] in subscribers]
            for inbox in matched:
                del listed.ties[inbox]
            inboxes += matched
        return inboxes
