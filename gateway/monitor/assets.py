"""The infos of streams and consumers, fetched from their leaders no more often than is useful."""

import asyncio
from collections.abc import Iterable, Sequence

from jetray.gateway.api.groups import Fields, Groups
from jetray.gateway.desk import Query
from jetray.gateway.monitor.limits import FRESH_S
from jetray.protocol import group_api
from jetray.protocol.traffic import Route


class Assets:
    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._fetching = asyncio.Lock()
        self._infos: dict[str, Fields | None] = {}
        self._stale_s = 0.0

    def routes(self, kind: str) -> list[Route]:
        """Every stream or consumer that has a leader, in the order of their names."""
        routes = (route for route in self._groups.desk.routes.all() if route.kind == kind)
        return sorted(routes, key=lambda route: (route.account, route.stream, route.consumer))

    def leads(self, route: Route) -> bool:
        leader = self._groups.desk.routes.leader(route.group)
        return leader is not None and leader.node == self._groups.desk.address.node

    def holds(self, route: Route) -> bool:
        held = self._groups.catalog.held_by(self._groups.desk.address.node)
        return route.group in held or self.leads(route)

    async def infos(self, routes: Iterable[Route]) -> list[tuple[Route, Fields]]:
        """Those that answer in time, each with its info."""
        routes, loop = list(routes), asyncio.get_running_loop()
        async with self._fetching:
            if loop.time() >= self._stale_s:
                self._infos, self._stale_s = {}, loop.time() + FRESH_S
            asked = [(each.group, _query(each)) for each in routes if each.group not in self._infos]
            answers = await self._groups.infos(asked)
            self._infos.update(zip((group for group, _ in asked), answers, strict=True))
            return [(each, info) for each in routes if (info := self._infos[each.group])]

    async def of_groups(
        self, consumers: Sequence[tuple[Route, Fields]], action: str, body: bytes = b""
    ) -> dict[str, Fields]:
        """The answers of those consumers that are message groups, by their ids."""
        asked = [
            (route.group, Query(action, route.account, [route.stream, route.consumer], body))
            for route, info in consumers
            if group_api.KEY in info["config"].get("metadata", {})
        ]
        answers = zip(asked, await self._groups.infos(asked), strict=True)
        return {group: answer for (group, _), answer in answers if answer}


def _query(route: Route) -> Query:
    if route.consumer:
        return Query("CONSUMER.INFO", route.account, [route.stream, route.consumer])
    return Query("STREAM.INFO", route.account, [route.stream])
