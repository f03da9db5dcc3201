"""Calls about consumers that take more than one response from one leader.

The stream's leader decides which consumers exist, and each consumer's leader gives its own info.
Handlers that are not `async` send before they return, to stay in order with the client's publishes.
"""

from collections.abc import Awaitable

from msgspec.structs import asdict

from jetray.consumer.api.calls import ConsumerCalls
from jetray.gateway.api.calls.move_status import add_move_status, add_move_status_to_json
from jetray.gateway.api.calls.streams import with_infos
from jetray.gateway.api.context import ApiContext
from jetray.gateway.api.limits import LEADER_WAIT_S, WITHDRAW_S
from jetray.gateway.api.replica_client import Query
from jetray.protocol.api import consumer_api, errors
from jetray.protocol.api.api_json import require_empty
from jetray.stream.consumers.requests import RegistryRequests
from jetray.wire.api_bodies import ConsumerLocation, ConsumerLocationPage
from jetray.wire.api_call import Fields
from jetray.wire.envelope import META_GROUP


def _create(api: ApiContext, call: Query) -> Awaitable[Fields]:
    async def info_once_started(created: Awaitable[ConsumerLocation]) -> Fields:
        location = await created
        if not await api.wait_for_claim(location.raft_group, 0, LEADER_WAIT_S):
            raise errors.CLUSTER_UNAVAILABLE()
        return await api.leaders.consumer(_info_query(call, location.name), Fields)

    async def create_once_meta_leads() -> ConsumerLocation:
        if not await api.leaders.wait_for_revision(META_GROUP, 0, LEADER_WAIT_S):
            raise errors.CLUSTER_UNAVAILABLE()
        return await api.leaders.stream(call, ConsumerLocation)

    if api.leader_table.get(META_GROUP) is None and _needs_placing(api, call):
        return info_once_started(create_once_meta_leads())
    return info_once_started(api.leaders.stream(call, ConsumerLocation))


create = RegistryRequests.create.with_handler(_create)
create_durable = RegistryRequests.create_durable.with_handler(_create)


@RegistryRequests.delete.with_handler
def delete(api: ApiContext, call: Query) -> Awaitable[Fields]:
    async def once_stopped(deleted: Awaitable[Fields]) -> Fields:
        fields = await deleted
        if claim is not None:
            await api.wait_for_claim(claim.raft_group, None, WITHDRAW_S)
        return fields

    require_empty(call.body)
    claim = api.leaders.consumer_claim(call)
    return once_stopped(api.leaders.stream(call, Fields))


@ConsumerCalls.info.with_handler
def info(api: ApiContext, call: Query) -> Awaitable[bytes]:
    require_empty(call.body)
    claim = api.leaders.consumer_claim(call)
    raft_group = claim.raft_group if claim else ""
    return add_move_status_to_json(api.catalog, raft_group, api.leaders.consumer(call, bytes))


@RegistryRequests.pause.with_handler
async def pause(api: ApiContext, call: Query) -> Fields:
    fields = await api.leaders.stream(call, Fields)
    # A consumer answers only after it has read all that its stream has committed.
    await api.leaders.consumer(_info_query(call, call.names[1]), bytes)
    return fields


@RegistryRequests.listing.with_handler
async def listing(api: ApiContext, call: Query) -> Fields:
    page = await api.leaders.stream(call, ConsumerLocationPage)
    queries = [(each.raft_group, _info_query(call, each.name)) for each in page.consumers]
    infos = {
        each.name: info and add_move_status(api.catalog, each.raft_group, info)
        for each, info in zip(page.consumers, await api.leaders.gather(queries), strict=True)
    }
    return with_infos(asdict(page), "consumers", infos)


def _info_query(call: Query, consumer: str) -> Query:
    return Query(ConsumerCalls.info, call.account, [call.names[0], consumer])


def _needs_placing(api: ApiContext, call: Query) -> bool:
    """Whether this call would create a consumer that cannot start without meta."""
    stream = api.catalog.stream(call.account, call.names[0])
    if stream is None:
        return False
    durable_form = call.api_call.action == create_durable.action
    config = consumer_api.decode_create(call.names, call.body, durable_form).config
    if api.leader_table.consumer(call.account, stream.name, config.name or config.durable_name):
        return False
    return not consumer_api.runs_in_stream_actor(config, stream.spec.config)
