"""Cancels a consumer's waiting pulls when their inbox loses its last subscriber.

Each inbox is bound to one subscriber that receives it, on this gateway or another. Only when that
subscriber ends is another looked for. A subscriber without wildcards has a single inbox, its own
subject, so only the inboxes of wildcard subscribers are listed. A gateway does not see pulls end,
so it prunes a long list by asking the consumer which inboxes are still in use.
"""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain

from jetray.gateway.cluster.leader_table import LeaderTable
from jetray.gateway.limits import SPARE_INBOXES
from jetray.gateway.routing.accounts import Accounts
from jetray.gateway.routing.sinks import Subscriber
from jetray.gateway.routing.sublist import Sublist
from jetray.gateway.runtime import Scheduler
from jetray.protocol.subjects import has_wildcards
from jetray.wire.envelope import Address
from jetray.wire.gateway import CancelPulls, InboxesInUse, ListInboxes


def find_subscriber(sublist: Sublist, subject: bytes) -> Subscriber | None:
    """Return any subscriber that a consumer's delivery to this subject would reach."""
    nodes = sublist.match(subject)[0]
    for node in nodes:
        for subscriber in chain(node.plain, *node.queues.values()):
            if subscriber.receives(nodes):
                return subscriber
    return None


class _WildcardInboxes:
    """The inboxes of one consumer's pulls that are bound to wildcard subscribers."""

    def __init__(self) -> None:
        # Each inbox's subscriber, and `list_requests` at the time of the inbox's last pull.
        self.bindings: dict[bytes, tuple[Subscriber, int]] = {}
        self.list_requests = 0  # how many `ListInboxes` have been sent
        self.next_request_at = SPARE_INBOXES


class PullInboxes:
    """Binds each pull's inbox to a subscriber, and sends `CancelPulls` when none is left."""

    def __init__(
        self,
        accounts: Accounts,
        leader_table: LeaderTable,
        scheduler: Scheduler,
        send: Callable[[Address, CancelPulls | ListInboxes], object],
    ) -> None:
        self.accounts, self.leader_table, self.send = accounts, leader_table, send
        self._scheduler = scheduler
        # Both are by the consumer's Raft group. The subscribers are those of this loop turn.
        self._wildcard_inboxes: defaultdict[str, _WildcardInboxes] = defaultdict(_WildcardInboxes)
        self._unsubscribed: defaultdict[str, dict[Subscriber, None]] = defaultdict(dict)

    def bind(self, raft_group: str, inbox: bytes, subscriber: Subscriber) -> None:
        """Arrange to check the inbox of this consumer's pull when the subscriber ends."""
        if raft_group not in subscriber.pull_consumers:
            with_leader = filter(self.leader_table.get, subscriber.pull_consumers)
            subscriber.pull_consumers = (*with_leader, raft_group)
        if inbox != subscriber.subject:
            listed = self._wildcard_inboxes[raft_group]
            listed.bindings[inbox] = subscriber, listed.list_requests

    def on_unsubscribed(self, subscriber: Subscriber) -> None:
        """Check the subscriber's inboxes in the next loop turn. It has left the sublist."""
        if subscriber.pull_consumers and not self._unsubscribed:
            self._scheduler.call_soon(self._check_unsubscribed)
        for raft_group in subscriber.pull_consumers:
            self._unsubscribed[raft_group][subscriber] = None

    def prune_if_many(self, consumer: Address) -> None:
        """Ask the consumer which inboxes are in use, if many are listed.

        The pulls of all listed inboxes must have been sent already.
        """
        listed = self._wildcard_inboxes.get(consumer.mailbox)
        if listed is not None and len(listed.bindings) >= listed.next_request_at:
            listed.list_requests += 1
            listed.next_request_at = 2 * len(listed.bindings)
            self.send(consumer, ListInboxes(listed.list_requests))

    def on_inboxes_in_use(self, consumer: Address, answer: InboxesInUse) -> None:
        """Drop the inboxes that are not in use, except those of pulls newer than the question."""
        listed = self._wildcard_inboxes.get(consumer.mailbox)
        if listed is not None and consumer == self.leader_table.leader(consumer.mailbox):
            used = set(answer.inboxes)
            for inbox, (_, list_requests) in list(listed.bindings.items()):
                if inbox not in used and list_requests < answer.number:
                    del listed.bindings[inbox]
            listed.next_request_at = 2 * len(listed.bindings) + SPARE_INBOXES

    def drop_consumer(self, raft_group: str) -> None:
        """Drop a consumer's inboxes. Its leader has gone, and the waiting pulls with it."""
        self._wildcard_inboxes.pop(raft_group, None)

    def _check_unsubscribed(self) -> None:
        ended, self._unsubscribed = self._unsubscribed, defaultdict(dict)
        for raft_group, subscribers in ended.items():
            claim = self.leader_table.get(raft_group)
            consumer = self.leader_table.leader(raft_group)
            if claim is None or consumer is None:
                continue
            sublist, abandoned = self.accounts.sublist(claim.account), []
            for inbox in self._unbind(raft_group, subscribers):
                if other := find_subscriber(sublist, inbox):
                    self.bind(raft_group, inbox, other)
                else:
                    abandoned.append(inbox)
            if abandoned:
                self.send(consumer, CancelPulls(abandoned))
            self.prune_if_many(consumer)

    def _unbind(self, raft_group: str, subscribers: dict[Subscriber, None]) -> list[bytes]:
        """Unbind and return the inboxes of these subscribers, their own subjects included."""
        inboxes = [each.subject for each in subscribers]
        listed = self._wildcard_inboxes.get(raft_group)
        if listed is not None and any(map(has_wildcards, inboxes)):
            matched = [inbox for inbox, (each, _) in listed.bindings.items() if each in subscribers]
            for inbox in matched:
                del listed.bindings[inbox]
            inboxes += matched
        return inboxes
