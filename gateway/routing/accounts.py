"""Accounts. Each has an index of its own, so no message crosses from one to another."""

from collections.abc import Callable
from itertools import count

from jetray.gateway.routing.sublist import Sublist, Subscriber

Interest = tuple[str, bytes, bytes]  # account, filter, and queue group or nothing


class Accounts:
    def __init__(self) -> None:
        self.interest: dict[Interest, int] = {}  # how many of this gateway's subscriptions have it
        self.subscription_count = 0
        self.subscription_ids = count(1)  # of subscriptions
        self.built_in_subscribers: list[Subscriber] = []  # what every account's index starts with
        self.interest_listeners: list[
            Callable[[Interest], None]
        ] = []  # told when a wish's count changes
        self._sublists: dict[str, Sublist] = {}

    def sublist(self, account: str) -> Sublist:
        index = self._sublists.get(account)
        if index is None:
            index = self._sublists[account] = Sublist()
            for subscriber in self.built_in_subscribers:
                index.add(subscriber)
        return index

    def change_interest(self, account: str, subscription: Subscriber, change: int) -> None:
        interest = account, subscription.subject, subscription.queue
        total = self.interest[interest] = self.interest.get(interest, 0) + change
        if not total:
            del self.interest[interest]
        for listener in self.interest_listeners:
            listener(interest)
