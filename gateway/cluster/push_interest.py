"""Tells push consumers whether this gateway's clients subscribe to their deliver subjects.

A consumer gets the current interest when it starts to watch, and then every change.
"""

from collections.abc import Callable
from dataclasses import dataclass

from jetray.gateway.routing.accounts import Accounts, Interest
from jetray.wire.envelope import Address
from jetray.wire.gateway import PushInterestUpdate, WatchPushInterest

_Watched = tuple[str, bytes]  # account, subject


@dataclass(eq=False)
class PushInterestTracker:
    """Tracks which push consumers watch which deliver subjects, and sends them updates."""

    accounts: Accounts
    send: Callable[[Address, PushInterestUpdate], object]

    def __post_init__(self) -> None:
        self._watchers: dict[_Watched, dict[Address, None]] = {}
        self._last_sent: dict[_Watched, PushInterestUpdate] = {}
        self._watched_by: dict[Address, dict[_Watched, None]] = {}
        self._actors: dict[Address, Address | None] = {}
        self.accounts.interest_listeners.append(self._on_interest_changed)

    def on_watch(self, watcher: Address, actor: Address | None, watch: WatchPushInterest) -> None:
        """Start or end a consumer's watch. `actor` is the one that hosts the consumer."""
        watched = watch.account, watch.subject
        if watch.on:
            self._watchers.setdefault(watched, {})[watcher] = None
            self._watched_by.setdefault(watcher, {})[watched] = None
            self._actors[watcher] = actor
            self._last_sent[watched] = self._interest(watched)
            self.send(watcher, self._last_sent[watched])
        elif watched in self._watched_by.get(watcher, ()):
            self._unwatch(watcher, watched)

    def drop_consumer(self, watcher: Address) -> None:
        for watched in list(self._watched_by.get(watcher, ())):
            self._unwatch(watcher, watched)

    def drop_actor(self, actor: Address) -> None:
        for watcher in [each for each, host in self._actors.items() if host == actor]:
            self.drop_consumer(watcher)

    def _unwatch(self, watcher: Address, watched: _Watched) -> None:
        del self._watchers[watched][watcher]
        if not self._watchers[watched]:
            del self._watchers[watched], self._last_sent[watched]
        del self._watched_by[watcher][watched]
        if not self._watched_by[watcher]:
            del self._watched_by[watcher], self._actors[watcher]

    def _on_interest_changed(self, changed: Interest) -> None:
        watched = changed[:2]
        before = self._last_sent.get(watched)
        if before is not None and (interest := self._interest(watched)) != before:
            self._last_sent[watched] = interest
            for watcher in self._watchers[watched]:
                self.send(watcher, interest)

    def _interest(self, watched: _Watched) -> PushInterestUpdate:
        (account, subject), local = watched, self.accounts.interest
        node = self.accounts.sublist(account).find(subject)
        queues = [name for name in (node.queues if node else ()) if (*watched, name) in local]
        return PushInterestUpdate(subject, (*watched, b"") in local, sorted(queues))
