"""Keeps every gateway told of which groups this actor leads."""

from math import inf

from msgspec import msgpack

from jetray.protocol.letters import Address, Channel, Letter, Post
from jetray.protocol.traffic import Route, Routes


class Claims:
    def __init__(self, actor: Address, post: Post, retry_s: float) -> None:
        self.deadline_s = inf
        self._actor = actor
        self._post = post
        self._retry_s = retry_s
        self._routes: dict[str, Route] = {}
        self._changed: dict[str, None] = {}
        self._current: set[Address] = set()  # gateways that need only the changes
        self._down: set[Address] = set()

    def reachable(self) -> list[Address]:
        """The gateways whose links are not known to be down, this node's first."""
        gateways = [each for each in self._post.gateways() if each not in self._down]
        return sorted(gateways, key=lambda each: each.node != self._actor.node)

    def set(self, group: str, route: Route | None) -> None:
        if self._routes.get(group) == route:
            return
        if route is None:
            del self._routes[group]
        else:
            self._routes[group] = route
        self._changed[group] = None
        self.deadline_s = -inf

    def link_changed(self, actor: Address, up: bool, now_s: float) -> None:
        if up:
            if actor in self._down:
                self._down.remove(actor)
                self._current.discard(actor)
                self.deadline_s = -inf
        elif actor in self._post.gateways():
            self._down.add(actor)
            self._current.discard(actor)
            self.deadline_s = min(self.deadline_s, now_s + self._retry_s)

    def directory_changed(self) -> None:
        gateways = set(self._post.gateways())
        self._current &= gateways
        self._down &= gateways
        if self._routes and self._current != gateways:
            self.deadline_s = -inf

    def flush(self, now_s: float) -> None:
        """Call at `deadline_s`."""
        self.deadline_s = inf
        routes, changed, self._changed = self._routes, self._changed, {}
        changes = Routes(
            [routes[group] for group in changed if group in routes],
            [group for group in changed if group not in routes],
        )
        for gateway in self._post.gateways():
            if gateway not in self._current:
                self._current.add(gateway)
                self._send(gateway, Routes(list(routes.values()), [], complete=True))
            elif changed:
                self._send(gateway, changes)

    def _send(self, gateway: Address, routes: Routes) -> None:
        self._post.send(Letter(gateway, self._actor, Channel.TRAFFIC, msgpack.encode(routes)))
