"""Tells push consumers whether this gateway's clients listen on their deliver subjects."""

from collections.abc import Callable

from jetray.gateway.accounts import Accounts, Wish
from jetray.protocol.letters import Address
from jetray.protocol.traffic import Interest, Watch

_Watched = tuple[str, bytes]  # account, subject


class Watches:
    def __init__(self, accounts: Accounts, send: Callable[[Address, Interest], object]) -> None:
        self._accounts = accounts
        self._send = send
        self._watchers: dict[_Watched, set[Address]] = {}
        self._told: dict[_Watched, Interest] = {}
        self._watched_by: dict[Address, set[_Watched]] = {}
        self._actors: dict[Address, Address | None] = {}
        accounts.listeners.append(self._changed)

    def set(self, watcher: Address, actor: Address | None, watch: Watch) -> None:
        watched = watch.account, watch.subject
        if watch.on:
            self._watchers.setdefault(watched, set()).add(watcher)
            self._watched_by.setdefault(watcher, set()).add(watched)
            self._actors[watcher] = actor
            self._told[watched] = self._interest(watched)
            self._send(watcher, self._told[watched])
        elif watched in self._watched_by.get(watcher, ()):
            self._end(watcher, watched)

    def forget(self, watcher: Address) -> None:
        for watched in list(self._watched_by.get(watcher, ())):
            self._end(watcher, watched)

    def forget_actor(self, actor: Address) -> None:
        for watcher in [each for each, holder in self._actors.items() if holder == actor]:
            self.forget(watcher)

    def _end(self, watcher: Address, watched: _Watched) -> None:
        self._watchers[watched].remove(watcher)
        if not self._watchers[watched]:
            del self._watchers[watched], self._told[watched]
        self._watched_by[watcher].remove(watched)
        if not self._watched_by[watcher]:
            del self._watched_by[watcher], self._actors[watcher]

    def _changed(self, wish: Wish) -> None:
        watched = wish[:2]
        if (
            watched in self._watchers
            and (interest := self._interest(watched)) != self._told[watched]
        ):
            self._told[watched] = interest
            for watcher in self._watchers[watched]:
                self._send(watcher, interest)

    def _interest(self, watched: _Watched) -> Interest:
        (account, subject), wishes = watched, self._accounts.wishes
        node = self._accounts.index(account).find(subject)
        queues = [name for name in (node.queues if node else ()) if (*watched, name) in wishes]
        return Interest(subject, (*watched, b"") in wishes, sorted(queues))
