"""Requests about consumers. The stream decides which exist; each tells of itself."""

from collections.abc import Awaitable

from jetray.gateway.api.groups import Fields, Groups, Query, fields_of
from jetray.gateway.api.limits import LEADER_WAIT_S, WITHDRAW_S
from jetray.gateway.api.streams import require_empty
from jetray.protocol import errors


def create(groups: Groups, query: Query) -> Awaitable[Fields]:
    async def started(answer: Awaitable[bytes]) -> Fields:
        found = fields_of(await answer)
        if not await groups.desk.everywhere(found["group"], 0, LEADER_WAIT_S):
            raise errors.CLUSTER_UNAVAILABLE()
        asked = Query("CONSUMER.INFO", query.account, [query.names[0], found["name"]])
        return fields_of(await groups.consumer(asked))

    return started(groups.stream(query))


def delete(groups: Groups, query: Query) -> Awaitable[Fields]:
    async def stopped(answer: Awaitable[bytes]) -> Fields:
        fields = fields_of(await answer)
        if route is not None:
            await groups.desk.everywhere(route.group, None, WITHDRAW_S)
        return fields

    require_empty(query)
    route = groups.desk.routes.consumer(query.account, *query.names)
    return stopped(groups.stream(query))


def info(groups: Groups, query: Query) -> Awaitable[bytes]:
    require_empty(query)
    return groups.consumer(query)


async def pause(groups: Groups, query: Query) -> Fields:
    fields = fields_of(await groups.stream(query))
    # A consumer answers only after it has read all that its stream has committed.
    await groups.consumer(Query("CONSUMER.INFO", query.account, query.names))
    return fields


async def listing(groups: Groups, query: Query) -> Fields:
    page = fields_of(await groups.stream(query))
    found = page["consumers"]
    infos = await groups.infos(
        [
            (each["group"], Query("CONSUMER.INFO", query.account, [query.names[0], each["name"]]))
            for each in found
        ]
    )
    missing = [each["name"] for each, info in zip(found, infos, strict=True) if info is None]
    page["consumers"] = list(filter(None, infos))
    return page | {"missing": missing} if missing else page
