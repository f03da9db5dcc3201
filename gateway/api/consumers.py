"""Requests about consumers. The stream decides which exist; each tells of itself."""

from collections.abc import Awaitable

from jetray.gateway.api.desired import described, with_desired
from jetray.gateway.api.groups import Fields, Groups, fields_of
from jetray.gateway.api.limits import LEADER_WAIT_S, WITHDRAW_S
from jetray.gateway.api.streams import require_empty
from jetray.gateway.desk import Query
from jetray.protocol import consumer_api, errors
from jetray.protocol.letters import META_GROUP
from jetray.protocol.stream_api import decode_spec


def create(groups: Groups, query: Query) -> Awaitable[Fields]:
    async def started(answer: Awaitable[bytes]) -> Fields:
        found = fields_of(await answer)
        if not await groups.desk.everywhere(found["group"], 0, LEADER_WAIT_S):
            raise errors.CLUSTER_UNAVAILABLE()
        asked = Query("CONSUMER.INFO", query.account, [query.names[0], found["name"]])
        return fields_of(await groups.consumer(asked))

    async def once_meta_leads() -> bytes:
        if not await routes.reaches(META_GROUP, 0, LEADER_WAIT_S):
            raise errors.CLUSTER_UNAVAILABLE()
        return await groups.stream(query)

    routes = groups.desk.routes
    if routes.get(META_GROUP) is None and _needs_placing(groups, query):
        return started(once_meta_leads())
    return started(groups.stream(query))


def _needs_placing(groups: Groups, query: Query) -> bool:
    """Whether this would make a consumer that cannot start without meta."""
    stream = groups.catalog.stream(query.account, query.names[0])
    if stream is None:
        return False
    durable_form = query.action == "CONSUMER.DURABLE.CREATE"
    config = consumer_api.decode_create(query.names, query.body, durable_form).config
    if groups.desk.routes.consumer(query.account, stream.name, config.name or config.durable_name):
        return False
    return not consumer_api.runs_in_stream_actor(config, decode_spec(stream.assignment.spec).config)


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
    route = groups.desk.routes.consumer(query.account, *query.names)
    return described(groups.catalog, route.group if route else "", groups.consumer(query))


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
    page["consumers"] = [
        with_desired(groups.catalog, each["group"], info)
        for each, info in zip(found, infos, strict=True)
        if info
    ]
    return page | {"missing": missing} if missing else page
