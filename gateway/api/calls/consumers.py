"""Requests about consumers. The stream decides which exist; each tells of itself."""

from collections.abc import Awaitable

from jetray.gateway.api.calls.move_status import add_move_status, add_move_status_to_json
from jetray.gateway.api.calls.streams import require_empty
from jetray.gateway.api.context import Query
from jetray.gateway.api.leader_client import Fields, LeaderClient, response_fields
from jetray.gateway.api.limits import LEADER_WAIT_S, WITHDRAW_S
from jetray.protocol.api import consumer_api, errors
from jetray.wire.envelope import META_GROUP
from jetray.wire.stream_spec import decode_spec


def create(leaders: LeaderClient, query: Query) -> Awaitable[Fields]:
    async def started(answer: Awaitable[bytes]) -> Fields:
        found = response_fields(await answer)
        if not await leaders.context.wait_on_all_gateways(found["group"], 0, LEADER_WAIT_S):
            raise errors.CLUSTER_UNAVAILABLE()
        asked = Query("CONSUMER.INFO", query.account, [query.names[0], found["name"]])
        return response_fields(await leaders.consumer(asked))

    async def once_meta_leads() -> bytes:
        if not await routes.wait_for_revision(META_GROUP, 0, LEADER_WAIT_S):
            raise errors.CLUSTER_UNAVAILABLE()
        return await leaders.stream(query)

    routes = leaders.context.routes
    if routes.get(META_GROUP) is None and _needs_placing(leaders, query):
        return started(once_meta_leads())
    return started(leaders.stream(query))


def _needs_placing(leaders: LeaderClient, query: Query) -> bool:
    """Whether this would make a consumer that cannot start without meta."""
    stream = leaders.catalog.stream(query.account, query.names[0])
    if stream is None:
        return False
    durable_form = query.action == "CONSUMER.DURABLE.CREATE"
    config = consumer_api.decode_create(query.names, query.body, durable_form).config
    if leaders.context.routes.consumer(
        query.account, stream.name, config.name or config.durable_name
    ):
        return False
    return not consumer_api.runs_in_stream_actor(config, decode_spec(stream.assignment.spec).config)


def delete(leaders: LeaderClient, query: Query) -> Awaitable[Fields]:
    async def stopped(answer: Awaitable[bytes]) -> Fields:
        fields = response_fields(await answer)
        if claim is not None:
            await leaders.context.wait_on_all_gateways(claim.raft_group, None, WITHDRAW_S)
        return fields

    require_empty(query)
    claim = leaders.context.routes.consumer(query.account, *query.names)
    return stopped(leaders.stream(query))


def info(leaders: LeaderClient, query: Query) -> Awaitable[bytes]:
    require_empty(query)
    claim = leaders.context.routes.consumer(query.account, *query.names)
    return add_move_status_to_json(
        leaders.catalog, claim.raft_group if claim else "", leaders.consumer(query)
    )


async def pause(leaders: LeaderClient, query: Query) -> Fields:
    fields = response_fields(await leaders.stream(query))
    # A consumer answers only after it has read all that its stream has committed.
    await leaders.consumer(Query("CONSUMER.INFO", query.account, query.names))
    return fields


async def listing(leaders: LeaderClient, query: Query) -> Fields:
    page = response_fields(await leaders.stream(query))
    found = page["consumers"]
    infos = await leaders.gather(
        [
            (each["group"], Query("CONSUMER.INFO", query.account, [query.names[0], each["name"]]))
            for each in found
        ]
    )
    missing = [each["name"] for each, info in zip(found, infos, strict=True) if info is None]
    page["consumers"] = [
        add_move_status(leaders.catalog, each["group"], info)
        for each, info in zip(found, infos, strict=True)
        if info
    ]
    return page | {"missing": missing} if missing else page
