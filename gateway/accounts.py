"""Accounts. Each has an index of its own, so no message crosses from one to another."""

from collections.abc import Callable
from hmac import compare_digest

from jetray.gateway.index import Index, Taker
from jetray.protocol.handshake import Options

DEFAULT_ACCOUNT = "$G"

Wish = tuple[str, bytes, bytes]  # account, filter, and queue group or nothing


class Logins:
    """Says which account a client belongs to."""

    def __init__(self, token: str) -> None:
        self.required = bool(token)
        self._token = token.encode()

    def account_of(self, options: Options) -> str | None:
        if self.required and not compare_digest(options.auth_token.encode(), self._token):
            return None
        return DEFAULT_ACCOUNT


class Accounts:
    def __init__(self) -> None:
        self.wishes: dict[
            Wish, int
        ] = {}  # how many subscriptions of this gateway's clients have it
        self.subscriptions = 0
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
        count = self.wishes[wish] = self.wishes.get(wish, 0) + change
        if not count:
            del self.wishes[wish]
        for listener in self.listeners:
            listener(wish)
