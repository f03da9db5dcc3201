"""Which replica leads each group, as the leaders themselves claim.

Of two claims to a group, the one with the higher term holds. Of two groups with one name, as when
a deleted stream's replica has yet to hear of it, the one with the higher revision holds.
"""

import asyncio
from collections.abc import Callable

from jetray.protocol.letters import Address
from jetray.protocol.traffic import Route, Routes

_Name = tuple[str, str, str]  # account, stream, consumer; empty where the kind has none


class RouteTable:
    def __init__(self, renamed: Callable[[Route | None, Route | None], None]) -> None:
        """`renamed` gets the old and the new route whenever a name's route or leader changes."""
        self._renamed = renamed
        self._claims: dict[str, dict[Address, Route]] = {}  # by group, then by actor
        self._groups_of: dict[Address, set[str]] = {}
        self._held: dict[str, tuple[Route, Address]] = {}  # the winning claim and its actor
        self._rivals: dict[_Name, dict[str, Route]] = {}
        self._named: dict[_Name, Route] = {}
        self._waiters: dict[str | None, dict[asyncio.Future[bool], Callable[[], object]]] = {}

    def get(self, group: str) -> Route | None:
        held = self._held.get(group)
        return held[0] if held else None

    def leader(self, group: str) -> Address | None:
        """The box of the group's leading replica."""
        held = self._held.get(group)
        return Address(held[1].node, group) if held else None

    def actor(self, group: str) -> Address | None:
        """The actor that holds the group's leading replica."""
        held = self._held.get(group)
        return held[1] if held else None

    def stream(self, account: str, name: str) -> Route | None:
        return self._named.get((account, name, "")) if name else None

    def consumer(self, account: str, stream: str, name: str) -> Route | None:
        return self._named.get((account, stream, name)) if name else None

    def all(self) -> list[Route]:
        return list(self._named.values())

    def until(
        self, condition: Callable[[], object], timeout_s: float, group: str | None = None
    ) -> asyncio.Future[bool]:
        """Whether the condition came true in time. With `group`, only its changes are looked at."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[bool] = loop.create_future()
        if condition():
            future.set_result(True)
            return future

        def forget(_: object) -> None:
            timer.cancel()
            del self._waiters[group][future]
            if not self._waiters[group]:
                del self._waiters[group]

        def give_up() -> None:
            if not future.done():
                future.set_result(False)

        timer = loop.call_later(timeout_s, give_up)
        self._waiters.setdefault(group, {})[future] = condition
        future.add_done_callback(forget)
        return future

    def reaches(self, group: str, revision: int | None, timeout_s: float) -> asyncio.Future[bool]:
        """Whether in time the group's route had at least this revision; for None, was gone."""

        def reached() -> bool:
            route = self.get(group)
            if revision is None:
                return route is None
            return route is not None and route.revision >= revision

        return self.until(reached, timeout_s, group)

    def update(self, actor: Address, routes: Routes) -> None:
        groups = self._groups_of.setdefault(actor, set())
        gone = set(groups) if routes.complete else groups.intersection(routes.withdrawn)
        claimed = [route.group for route in routes.claimed]
        for group in gone:
            del self._claims[group][actor]
        for route in routes.claimed:
            self._claims.setdefault(route.group, {})[actor] = route
        groups -= gone
        groups.update(claimed)
        if not groups:
            del self._groups_of[actor]
        changed = [group for group in dict.fromkeys([*claimed, *gone]) if self._elect(group)]
        for key in [*changed, None] if changed else []:
            for future, condition in self._waiters.get(key, {}).items():
                if not future.done() and condition():
                    future.set_result(True)

    def drop(self, actor: Address) -> None:
        self.update(actor, Routes([], [], complete=True))

    def actors(self) -> list[Address]:
        """Those that have claims."""
        return list(self._groups_of)

    def _elect(self, group: str) -> bool:
        before, claims = self._held.get(group), self._claims[group]
        if not claims:
            del self._claims[group]
            self._unname(self._held.pop(group)[0])
            return True
        actor = max(reversed(claims), key=lambda each: claims[each].term)
        route = claims[actor]
        if before == (route, actor):
            return False
        if before is not None and _name(before[0]) != _name(route):
            self._unname(before[0])  # as when a restored stream leaves its staging account
        self._held[group] = (route, actor)
        self._rivals.setdefault(_name(route), {})[group] = route
        self._name_again(_name(route), group)
        return True

    def _unname(self, route: Route) -> None:
        del self._rivals[_name(route)][route.group]
        self._name_again(_name(route), route.group)

    def _name_again(self, name: _Name, changed_group: str) -> None:
        old, rivals = self._named.get(name), self._rivals[name]
        new = max(reversed(rivals.values()), key=lambda route: route.revision, default=None)
        if new is None:
            del self._named[name], self._rivals[name]
        else:
            self._named[name] = new
        if old != new or (new is not None and new.group == changed_group):
            self._renamed(old, new)


def _name(route: Route) -> _Name:
    return route.account, route.stream, route.consumer
