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

from jetray.gateway.cluster.leader_table import LeaderTable
from jetray.gateway.limits import SPARE_INBOXES
from jetray.gateway.routing.accounts import Accounts
from jetray.gateway.routing.sublist import Sink, Sublist, SublistNode, Subscriber
from jetray.protocol.subjects import has_wildcards
from jetray.wire.envelope import Address
from jetray.wire.gateway import CancelPulls, InboxesInUse, ListInboxes


class InboxSubscriber(Subscriber):
    """A client's subscription, or another gateway's on behalf of its clients."""

    __slots__ = ("pull_consumers",)

    def __init__(self, sink: Sink, subject: bytes, queue: bytes, sid: bytes) -> None:
        super().__init__(sink, subject, queue, sid)
        self.pull_consumers: tuple[str, ...] = ()  # the consumers that have an inbox tied to it

    def receives(self, nodes: list[SublistNode]) -> bool:
        """Whether it takes messages on a subject that matches these nodes, its own among them."""
        return self.kind != 0 and (not self.denied_nodes or self.denied_nodes.isdisjoint(nodes))


def find_subscriber(sublist: Sublist, subject: bytes) -> InboxSubscriber | None:
    """One that a consumer's delivery to this subject could reach."""
    nodes = sublist.match(subject)[0]
    for node in nodes:
        for subscriber in chain(node.plain, *node.queues.values()):
            if isinstance(subscriber, InboxSubscriber) and subscriber.receives(nodes):
                return subscriber
    return None


class _WildcardInboxes:
    """Those of one consumer's inboxes that are tied to wildcard subscribers."""

    def __init__(self) -> None:
        self.bindings: dict[
            bytes, tuple[InboxSubscriber, int]
        ] = {}  # with `asked` at the last pull
        self.list_requests = 0  # how often the consumer has been asked which are in use
        self.next_request_at = SPARE_INBOXES


class PullInboxes:
    def __init__(
        self,
        accounts: Accounts,
        routes: LeaderTable,
        send: Callable[[Address, CancelPulls | ListInboxes], object],
    ) -> None:
        self._accounts = accounts
        self._leader_table = routes
        self._send = send
        self._wildcard_inboxes: dict[str, _WildcardInboxes] = {}  # by the consumer's group
        self._unsubscribed = defaultdict[str, set[InboxSubscriber]](
            set
        )  # in this loop turn; likewise

    def bind(self, raft_group: str, inbox: bytes, subscriber: InboxSubscriber) -> None:
        """Check the inbox of this consumer's pull when the subscriber ends."""
        if raft_group not in subscriber.pull_consumers:
            subscriber.pull_consumers = (
                *filter(self._leader_table.get, subscriber.pull_consumers),
                raft_group,
            )
        if inbox != subscriber.subject:
            listed = self._wildcard_inboxes.get(raft_group) or self._wildcard_inboxes.setdefault(
                raft_group, _WildcardInboxes()
            )
            listed.bindings[inbox] = subscriber, listed.list_requests

    def on_unsubscribed(self, subscriber: InboxSubscriber) -> None:
        """The subscriber has left the index. Its inboxes are checked in the next loop turn."""
        if subscriber.pull_consumers and not self._unsubscribed:
            asyncio.get_running_loop().call_soon(self._check_unsubscribed)
        for raft_group in subscriber.pull_consumers:
            self._unsubscribed[raft_group].add(subscriber)

    def prune_if_many(self, consumer: Address) -> None:
        """Ask which inboxes are in use, if many are listed. Their pulls must have been sent."""
        listed = self._wildcard_inboxes.get(consumer.mailbox)
        if listed is not None and len(listed.bindings) >= listed.next_request_at:
            listed.list_requests, listed.next_request_at = (
                listed.list_requests + 1,
                2 * len(listed.bindings),
            )
            self._send(consumer, ListInboxes(listed.list_requests))

    def on_inboxes_in_use(self, consumer: Address, answer: InboxesInUse) -> None:
        """Forget the inboxes that are not in use, unless they were pulled to after the question."""
        listed = self._wildcard_inboxes.get(consumer.mailbox)
        if listed is not None and consumer == self._leader_table.leader(consumer.mailbox):
            used, number = set(answer.inboxes), answer.number
            ties = listed.bindings.items()
            listed.bindings = {
                inbox: tie for inbox, tie in ties if inbox in used or tie[1] >= number
            }
            listed.next_request_at = 2 * len(listed.bindings) + SPARE_INBOXES

    def drop_consumer(self, raft_group: str) -> None:
        """The consumer's leader has gone, and its pulls with it."""
        self._wildcard_inboxes.pop(raft_group, None)

    def _check_unsubscribed(self) -> None:
        ended, self._unsubscribed = self._unsubscribed, defaultdict(set)
        for raft_group, subscribers in ended.items():
            claim, consumer = (
                self._leader_table.get(raft_group),
                self._leader_table.leader(raft_group),
            )
            if claim is None or consumer is None:
                continue
            sublist, departed = self._accounts.sublist(claim.account), []
            for inbox in self._unbind(raft_group, subscribers):
                if other := find_subscriber(sublist, inbox):
                    self.bind(raft_group, inbox, other)
                else:
                    departed.append(inbox)
            if departed:
                self._send(consumer, CancelPulls(departed))
            self.prune_if_many(consumer)

    def _unbind(self, raft_group: str, subscribers: set[InboxSubscriber]) -> list[bytes]:
        """Return the inboxes that were tied to these subscribers, and their own subjects."""
        inboxes = [each.subject for each in subscribers]
        listed = self._wildcard_inboxes.get(raft_group)
        if listed is not None and any(map(has_wildcards, inboxes)):
            matched = [inbox for inbox, tie in listed.bindings.items() if tie[0] in subscribers]
            for inbox in matched:
                del listed.bindings[inbox]
            inboxes += matched
        return inboxes
