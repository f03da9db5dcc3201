"""Accounts. Each has an index of its own, so no message crosses from one to another."""

from collections.abc import Callable
from itertools import count

from jetray.gateway.index import Index, Taker

Wish = tuple[str, bytes, bytes]  # account, filter, and queue group or nothing


class Accounts:
    def __init__(self) -> None:
        self.wishes: dict[
            Wish, int
        ] = {}  # how many subscriptions of this gateway's clients have it
        self.subscriptions = 0
        self.ids = count(1)  # of subscriptions
        self.standing: list[Taker] = []  # what every account's index starts with
        self.listeners: list[Callable[[Wish], None]] = []  # told when a wish's count changes
        self._indexes: dict[str, Index] = {}

    def index(self, account: str) -> Index:
        index = self._indexes.get(account)
        if index is None:
            index = self._indexes[account] = Index()
            for taker in self.standing:
                index.add(taker)
        return index

    def subscribe(self, account: str, subscription: Taker) -> None:
        self.index(account).add(subscription)
        self._count((account, subscription.subject, subscription.queue), 1)

    def unsubscribe(self, account: str, subscription: Taker) -> None:
        self.index(account).remove(subscription)
        self._count((account, subscription.subject, subscription.queue), -1)

    def _count(self, wish: Wish, change: int) -> None:
        self.subscriptions += change
        total = self.wishes[wish] = self.wishes.get(wish, 0) + change
        if not total:
            del self.wishes[wish]
        for listener in self.listeners:
            listener(wish)
