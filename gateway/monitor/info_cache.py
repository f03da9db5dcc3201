"""A short-lived cache of stream and consumer infos.

However many monitors poll, each leader is asked for its info at most once per `INFO_CACHE_S`.
"""

import asyncio
from collections.abc import Iterable, Sequence

from jetray.consumer.api.calls import ConsumerCalls
from jetray.gateway.api.context import ApiContext
from jetray.gateway.api.replica_client import Query
from jetray.gateway.monitor.limits import INFO_CACHE_S
from jetray.protocol.api import group_api
from jetray.stream.api.calls import StreamCalls
from jetray.wire.api_call import ApiCall, Fields
from jetray.wire.gateway import LeaderClaim


class InfoCache:
    """Lists streams and consumers by their leaders' claims, and fetches their infos."""

    def __init__(self, api: ApiContext) -> None:
        self._api = api
        self._fetching = asyncio.Lock()
        self._infos: dict[str, Fields | None] = {}  # by Raft group
        self._stale_s = 0.0  # the loop time at which `_infos` expires

    def claims(self, kind: str) -> list[LeaderClaim]:
        """Return the claim of every stream or consumer that has a leader, sorted by name."""
        claims = (claim for claim in self._api.leader_table.all() if claim.kind == kind)
        return sorted(claims, key=lambda claim: (claim.account, claim.stream, claim.consumer))

    def is_led_here(self, claim: LeaderClaim) -> bool:
        leader = self._api.leader_table.leader(claim.raft_group)
        return leader is not None and leader.node == self._api.address.node

    def has_replica_here(self, claim: LeaderClaim) -> bool:
        local = self._api.catalog.replicas_on(self._api.address.node)
        return claim.raft_group in local or self.is_led_here(claim)

    async def infos(self, claims: Iterable[LeaderClaim]) -> list[tuple[LeaderClaim, Fields]]:
        """Return each claim with its info, leaving out the leaders that do not answer in time."""
        claims, loop = list(claims), asyncio.get_running_loop()
        async with self._fetching:
            if loop.time() >= self._stale_s:
                self._infos, self._stale_s = {}, loop.time() + INFO_CACHE_S
            missing = [each for each in claims if each.raft_group not in self._infos]
            queries = [(each.raft_group, _query(each)) for each in missing]
            answers = await self._api.leaders.gather(queries)
            self._infos.update(zip((group for group, _ in queries), answers, strict=True))
            return [(each, info) for each in claims if (info := self._infos[each.raft_group])]

    async def query_message_groups(
        self, consumers: Sequence[tuple[LeaderClaim, Fields]], call: ApiCall, body: bytes = b""
    ) -> dict[str, Fields]:
        """Query the consumers that are message groups, and return the answers by Raft group."""
        queries = [
            (claim.raft_group, Query(call, claim.account, [claim.stream, claim.consumer], body))
            for claim, info in consumers
            if group_api.KEY in info["config"].get("metadata", {})
        ]
        answers = zip(queries, await self._api.leaders.gather(queries), strict=True)
        return {group: answer for (group, _), answer in answers if answer}


def _query(claim: LeaderClaim) -> Query:
    if claim.consumer:
        return Query(ConsumerCalls.info, claim.account, [claim.stream, claim.consumer])
    return Query(StreamCalls.info, claim.account, [claim.stream])
