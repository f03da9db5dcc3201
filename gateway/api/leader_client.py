"""Asking the leaders of meta, streams and consumers, whoever they are by now.

A request is sent again only if it was not acted on, or changes nothing.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import json

from jetray.gateway.api.context import ApiContext, Query, Unanswered
from jetray.gateway.api.limits import GATHER_S, GATHER_WIDTH, LEADER_WAIT_S, QUERY_S, RETRY_S
from jetray.meta.catalog.catalog import Catalog
from jetray.meta.catalog.queries import CatalogQueries
from jetray.protocol.api import errors
from jetray.protocol.api.errors import ApiError, ErrorBody
from jetray.wire.api_call import bound_calls, encode_result
from jetray.wire.envelope import META_GROUP
from jetray.wire.gateway import ApiRequest, LeaderClaim

Fields = dict[str, Any]
T = TypeVar("T")

_READS = (".INFO", ".FIND", ".NAMES", ".LIST", ".MSG.GET", ".LAST")


def response_fields(body: bytes) -> Fields:
    """A leader's answer, without its type. An error is raised."""
    fields: Fields = json.decode(body)
    if "error" in fields:
        raise ApiError(msgspec.convert(fields["error"], ErrorBody))
    fields.pop("type", None)
    return fields


def without_paging(info: Fields) -> Fields:
    """A stream's info as other answers hold it: without the paging of its subjects."""
    return {key: value for key, value in info.items() if key not in ("total", "offset", "limit")}


class LeaderClient:
    def __init__(self, context: ApiContext, catalog: Catalog) -> None:
        self.context = context
        self.catalog = catalog

    async def meta(self, query: Query) -> Fields:
        """Changes need meta's leader. Questions fall back on this gateway's catalog."""
        calls = bound_calls(CatalogQueries(self.catalog))
        if query.action not in calls or self.catalog.revision <= 0:
            return response_fields(await self.group(META_GROUP, query))
        body = await self.context.try_request(META_GROUP, query, QUERY_S)
        if body is not None:
            return response_fields(body)
        request = ApiRequest(0, query.action, query.account, query.names, query.body)
        return response_fields(encode_result(calls[query.action].run(request)))

    def group(self, group: str, query: Query) -> Awaitable[bytes]:
        async def find() -> str:
            return group

        return self._answer(self.context.request(group, query), find, query)

    def stream(self, query: Query) -> Awaitable[bytes]:
        """Ask the stream named first. If its leader is known, this sends before it returns."""

        async def find() -> str:
            claim = self.stream_claim(query.account, query.names[0])
            if claim is not None:
                return claim.raft_group
            found = await self.meta(Query("STREAM.FIND", query.account, query.names[:1]))
            return str(found["group"])

        claim = self.stream_claim(query.account, query.names[0])
        return self._answer(
            self.context.request(claim.raft_group, query) if claim else None, find, query
        )

    def consumer(self, query: Query) -> Awaitable[bytes]:
        """Likewise for the consumer named second. Only its stream knows if it exists."""

        async def find() -> str:
            found = await self.stream(Query("CONSUMER.FIND", query.account, query.names[:2]))
            return str(response_fields(found)["group"])

        claim = self.context.routes.consumer(query.account, *query.names[:2])
        return self._answer(
            self.context.request(claim.raft_group, query) if claim else None, find, query
        )

    def stream_claim(self, account: str, name: str) -> LeaderClaim | None:
        """A replica that was away when its stream was deleted may still claim it."""
        claim = self.context.routes.stream(account, name)
        return None if claim is None or self.catalog.is_deleted(claim.raft_group) else claim

    async def gather(self, asked: Sequence[tuple[str, Query]]) -> list[Fields | None]:
        """Each group's answer, or None where it has no leader or gives an error."""
        loop = asyncio.get_running_loop()
        deadline_s = loop.time() + GATHER_S

        async def info(each: tuple[str, Query]) -> Fields | None:
            left_s = deadline_s - loop.time()
            body = await self.context.try_request(*each, left_s) if left_s > 0 else None
            try:
                return None if body is None else response_fields(body)
            except ApiError:
                return None

        return await map_concurrently(info, asked)

    async def _answer(
        self,
        sent: asyncio.Future[bytes | None] | None,
        find: Callable[[], Awaitable[str]],
        query: Query,
    ) -> bytes:
        routes, loop = self.context.routes, asyncio.get_running_loop()
        deadline_s = loop.time() + LEADER_WAIT_S
        refused = False
        while True:
            try:
                body = None if sent is None else await sent
            except Unanswered:
                if not query.action.endswith(_READS):
                    raise errors.CLUSTER_UNAVAILABLE() from None
                body = None
            if body is not None:
                return body
            if loop.time() >= deadline_s:
                raise errors.CLUSTER_UNAVAILABLE()
            if refused:
                await asyncio.sleep(RETRY_S)
            group = await find()
            # Look again now and then: what is waited for may have been deleted.
            refused = await routes.wait_for_revision(
                group, 0, min(QUERY_S, deadline_s - loop.time())
            )
            sent = self.context.request(group, query) if refused else None


async def map_concurrently(work: Callable[[Any], Awaitable[T]], items: Iterable[Any]) -> list[T]:
    """The results in order, with no more than `GATHER_WIDTH` under way."""
    results: dict[int, T] = {}
    queue = list(enumerate(items))[::-1]

    async def worker() -> None:
        while queue:
            position, item = queue.pop()
            results[position] = await work(item)

    async with asyncio.TaskGroup() as tasks:
        for _ in range(min(GATHER_WIDTH, len(queue))):
            tasks.create_task(worker())
    return [results[position] for position in range(len(results))]
