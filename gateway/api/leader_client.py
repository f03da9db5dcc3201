"""Sends requests to the leaders of meta, streams and consumers, whoever leads by now.

A request is sent again only if it was not acted on, or if its call is `Retry.READ_ONLY`. So
`CLUSTER_UNAVAILABLE` means that nothing was changed, and `OUTCOME_UNKNOWN` that something may be.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

from jetray.gateway.api.limits import (
    GATHER_S,
    GATHER_WIDTH,
    LEADER_WAIT_S,
    QUERY_S,
    RETRY_S,
    SLOW_CALL_S,
)
from jetray.gateway.api.replica_client import Query, ReplicaClient, Unanswered, decode_response
from jetray.gateway.cluster.leader_table import LeaderTable
from jetray.meta.catalog.catalog import Catalog
from jetray.meta.catalog.queries import CatalogQueries
from jetray.protocol.api import errors
from jetray.stream.consumers.requests import RegistryRequests
from jetray.wire.api_bodies import AssetLocation, ConsumerLocation
from jetray.wire.api_call import Fields, Retry, bound_calls, encode_result
from jetray.wire.envelope import META_GROUP
from jetray.wire.gateway import ApiRequest, LeaderClaim

T = TypeVar("T")


class LeaderClient:
    """Finds a leader, waits for one if need be, and decodes its response as `kind`.

    An error in the response is raised, unless `kind` is `bytes`, which gives the response as it
    came. If the leader is known, `raft_group`, `stream` and `consumer` send before they return, so
    the request keeps its place among a client's publishes.
    """

    def __init__(self, replicas: ReplicaClient, table: LeaderTable, catalog: Catalog) -> None:
        self._replicas, self._table, self._catalog = replicas, table, catalog
        self._catalog_queries = bound_calls(CatalogQueries(catalog))

    async def meta(self, query: Query, kind: type[T]) -> T:
        """Ask meta's leader. If it is silent, this gateway's catalog answers what it can."""
        local = self._catalog_queries.get(query.api_call.action)
        if local is None or self._catalog.revision <= 0:
            return await self.raft_group(META_GROUP, query, kind)
        body = await self._replicas.try_request(META_GROUP, query, QUERY_S)
        request = ApiRequest(0, local.action, query.account, query.names, query.body)
        return decode_response(body or encode_result(local.run(request)), kind)

    def raft_group(self, raft_group: str, query: Query, kind: type[T]) -> Awaitable[T]:
        """Ask the leader of this Raft group."""

        async def find() -> str:
            return raft_group

        return self._request(self._table.get(raft_group), find, query, kind)

    def stream(self, query: Query, kind: type[T]) -> Awaitable[T]:
        """Ask the leader of the stream that the query names first."""
        find = partial(self._find_stream, query.account, query.names[0])
        return self._request(self.stream_claim(query), find, query, kind)

    def consumer(self, query: Query, kind: type[T]) -> Awaitable[T]:
        """Ask the leader of the consumer named second. Only its stream knows if it exists."""

        async def find() -> str:
            lookup = Query(RegistryRequests.find, query.account, query.names[:2])
            return (await self.stream(lookup, ConsumerLocation)).raft_group

        return self._request(self.consumer_claim(query), find, query, kind)

    def stream_claim(self, query: Query) -> LeaderClaim | None:
        return self.claim_of(query.account, query.names[0])

    def claim_of(self, account: str, stream: str) -> LeaderClaim | None:
        """The claim to a stream, unless a replica that missed its deletion made it."""
        claim = self._table.stream(account, stream)
        return None if claim is None or self._catalog.is_deleted(claim.raft_group) else claim

    def consumer_claim(self, query: Query) -> LeaderClaim | None:
        return self._table.consumer(query.account, *query.names[:2])

    def wait_until(
        self, raft_group: str, condition: Callable[[], bool], timeout_s: float
    ) -> asyncio.Future[bool]:
        """Return a future of whether a condition on a Raft group's claim comes true in time."""
        future: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._table.wait_until(raft_group, condition, timeout_s, partial(settle, future))
        return future

    def wait_for_revision(
        self, raft_group: str, revision: int | None, timeout_s: float
    ) -> asyncio.Future[bool]:
        """Return a future: whether the claim reaches `revision` in time; for None, is gone."""
        reached = partial(self._table.has_revision, raft_group, revision)
        return self.wait_until(raft_group, reached, timeout_s)

    async def wait_for_stream(self, account: str, stream: str, deadline_s: float) -> str:
        """Return a stream's Raft group once it has a leader. Raises `ApiError`."""
        loop = asyncio.get_running_loop()
        while loop.time() < deadline_s:
            raft_group = await self._find_stream(account, stream)
            if await self.wait_for_revision(raft_group, 0, min(QUERY_S, deadline_s - loop.time())):
                return raft_group
        raise errors.CLUSTER_UNAVAILABLE()

    async def gather(self, queries: Sequence[tuple[str, Query]]) -> list[Fields | None]:
        """Ask each Raft group's leader once. No leader, no response or an error gives None."""
        loop = asyncio.get_running_loop()
        deadline_s = loop.time() + GATHER_S

        async def request_one(each: tuple[str, Query]) -> Fields | None:
            left_s = deadline_s - loop.time()
            if left_s > 0 and (body := await self._replicas.try_request(*each, left_s)):
                with suppress(errors.ApiError):
                    return decode_response(body, Fields)
            return None

        return await map_concurrently(request_one, queries)

    async def _find_stream(self, account: str, stream: str) -> str:
        if claim := self.claim_of(account, stream):
            return claim.raft_group
        lookup = Query(CatalogQueries.find, account, [stream])
        return (await self.meta(lookup, AssetLocation)).raft_group

    def _request(
        self,
        claim: LeaderClaim | None,
        find: Callable[[], Awaitable[str]],
        query: Query,
        kind: type[T],
    ) -> Awaitable[T]:
        """Send to the claim's leader now, and retry with the Raft group that `find` gives."""

        async def response() -> T:
            loop, sent, retried = asyncio.get_running_loop(), first, False
            deadline_s, last_deadline_s = loop.time() + LEADER_WAIT_S, loop.time() + SLOW_CALL_S
            while True:
                sent_s = loop.time()
                try:
                    if sent is not None and (body := await sent) is not None:
                        return cast(T, body) if kind is bytes else decode_response(body, kind)
                except Unanswered:
                    if query.api_call.retry is not Retry.READ_ONLY:
                        raise errors.OUTCOME_UNKNOWN() from None
                # The time that a leader has had the request is no time without a leader.
                deadline_s = min(deadline_s + loop.time() - sent_s, last_deadline_s)
                if loop.time() >= deadline_s:
                    raise errors.CLUSTER_UNAVAILABLE()
                if retried:
                    await asyncio.sleep(RETRY_S)
                raft_group = await find()
                # Wait only a while, and then find it again: it may have been deleted.
                wait_s = min(QUERY_S, deadline_s - loop.time())
                retried = await self.wait_for_revision(raft_group, 0, wait_s)
                sent = self._replicas.request_leader(raft_group, query) if retried else None

        first = self._replicas.request_leader(claim.raft_group, query) if claim else None
        return response()


def settle(future: asyncio.Future[T], result: T) -> None:
    """Give a future its result, unless its waiter has been cancelled."""
    if not future.done():
        future.set_result(result)


async def map_concurrently(work: Callable[[Any], Awaitable[T]], items: Iterable[Any]) -> list[T]:
    """Return the result for each item, in order, with at most `GATHER_WIDTH` under way."""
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
