"""Accounts. Each has an index of its own, so no message crosses from one to another."""

from collections.abc import Callable
from itertools import count

from jetray.gateway.index import Index, Taker

Wish = tuple[str, bytes, bytes]  # account, filter, and queue group or nothing


class Accounts:
    def __init__(self) -> None:
        self.wishes: dict[Wish, int] = {}  # how many of this gateway's subscriptions have it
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

    def count(self, account: str, subscription: Taker, change: int) -> None:
        wish = account, subscription.subject, subscription.queue
        total = self.wishes[wish] = self.wishes.get(wish, 0) + change
        if not total:
            del self.wishes[wish]
        for listener in self.listeners:
            listener(wish)
