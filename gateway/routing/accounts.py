"""Each account's sublist, and the interest of this gateway's own clients.

Every account has a sublist of its own, so no message crosses from one account to another.
"""

from collections.abc import Callable, Iterable
from itertools import count

from jetray.gateway.routing.sinks import Subscriber
from jetray.gateway.routing.sublist import Sublist

Interest = tuple[str, bytes, bytes]  # account, filter, and queue group or nothing


class Accounts:
    """Holds a sublist for each account, and counts local subscriptions by `Interest`."""

    def __init__(self) -> None:
        self.interest: dict[Interest, int] = {}  # with the number of advertised subscriptions
        self.interest_listeners: list[Callable[[Interest], None]] = []  # called on each change
        self.subscription_count = 0
        self.subscription_ids = count(1)
        self.built_in_subscribers: list[
            Subscriber
        ] = []  # every account's sublist starts with these
        self._sublists: dict[str, Sublist] = {}

    def sublist(self, account: str) -> Sublist:
        """Return the account's sublist, which is made on first use."""
        sublist = self._sublists.get(account)
        if sublist is None:
            sublist = self._sublists[account] = Sublist()
            for subscriber in self.built_in_subscribers:
                sublist.add(subscriber)
        return sublist

    def change_interest(self, account: str, subscription: Subscriber, change: int) -> None:
        """Count a subscription into (+1) or out of (-1) the interest, and notify the listeners."""
        interest = account, subscription.subject, subscription.queue
        total = self.interest[interest] = self.interest.get(interest, 0) + change
        if not total:
            del self.interest[interest]
        for listener in self.interest_listeners:
            listener(interest)

    def weights(self, interests: Iterable[Interest]) -> list[tuple[Interest, int]]:
        """Pair each interest with its weight: its queue members, or 1 for any plain subscribers."""
        counts = ((each, self.interest.get(each, 0)) for each in interests)
        return [(each, number if each[2] else min(number, 1)) for each, number in counts]
