"""Calls about consumers that take more than one response from one leader.

The stream's leader decides which consumers exist, and each consumer's leader gives its own info.
Handlers that are not `async` send before they return, to stay in order with the client's publishes.
"""

from collections.abc import Awaitable
from contextlib import suppress
from functools import partial

from msgspec.structs import asdict

from jetray.consumer.api.calls import ConsumerCalls
from jetray.gateway.api.calls.move_status import add_move_status, add_move_status_to_json
from jetray.gateway.api.calls.outbox_drain import delete_once_drained
from jetray.gateway.api.calls.streams import with_infos
from jetray.gateway.api.context import ApiContext
from jetray.gateway.api.limits import LEADER_WAIT_S, WITHDRAW_S
from jetray.gateway.api.outcomes import NOT_FOUND, has_type, is_gone, once_available
from jetray.gateway.api.replica_client import Query
from jetray.protocol.api import consumer_api, errors
from jetray.protocol.api.api_json import require_empty
from jetray.protocol.api.deletion import is_forced
from jetray.stream.consumers.requests import RegistryRequests
from jetray.wire.api_bodies import ConsumerLocation, ConsumerLocationPage
from jetray.wire.api_call import Fields
from jetray.wire.envelope import META_GROUP


def _create(api: ApiContext, call: Query) -> Awaitable[Fields]:
    send = partial(api.leaders.stream, call, ConsumerLocation)

    async def send_once_meta_leads() -> ConsumerLocation:
        if not await api.leaders.wait_for_revision(META_GROUP, 0, LEADER_WAIT_S):
            raise errors.CLUSTER_UNAVAILABLE()
        return await send()

    async def finish(sent: Awaitable[ConsumerLocation]) -> Fields:
        if len(call.names) > 1:
            location = await api.resender.outcome((call.account, *call.names[:2]), sent, send)
        else:  # it may have no name, and then a second request would create a second consumer
            location = await sent
        return await _info_once_started(api, call, location)

    if api.catalog.free_bytes <= 0 and _needs_placing(api, call):
        raise errors.CATALOG_FULL()
    if api.leader_table.get(META_GROUP) is None and _needs_placing(api, call):
        return finish(send_once_meta_leads())
    return finish(send())


create = RegistryRequests.create.with_handler(_create)
create_durable = RegistryRequests.create_durable.with_handler(_create)


@RegistryRequests.delete.with_handler
def delete(api: ApiContext, call: Query) -> Awaitable[Fields]:
    def send() -> Awaitable[Fields]:
        to_stream = partial(api.leaders.stream, kind=Fields)
        return delete_once_drained(api, call, to_stream, lambda it: it.get("undrained", {}))

    async def delete_again() -> Fields:
        assert claim is not None
        lookup = Query(RegistryRequests.find, call.account, call.names[:2])
        if await is_gone(claim.raft_group, api.leaders.stream(lookup, ConsumerLocation)):
            return {"success": True}
        return await send()

    async def once_stopped(sent: Awaitable[Fields]) -> Fields:
        names = call.account, *call.names[:2]
        fields = await api.resender.outcome(names, sent, delete_again if claim else None)
        if claim is not None:
            await api.wait_for_claim(claim.raft_group, None, WITHDRAW_S)
        return fields

    is_forced(call.body)  # which refuses any other body
    claim = api.leaders.consumer_claim(call)
    return once_stopped(send())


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
    await once_available(partial(api.leaders.consumer, _info_query(call, call.names[1]), Fields))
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


async def _info_once_started(api: ApiContext, call: Query, location: ConsumerLocation) -> Fields:
    """Return a created consumer's info. Failing that, delete it if it is a new ephemeral one."""
    query = _info_query(call, location.name)

    async def ask() -> Fields:
        if not await api.wait_for_claim(location.raft_group, 0, LEADER_WAIT_S):
            lookup = Query(RegistryRequests.find, call.account, query.names)
            if await is_gone(location.raft_group, api.leaders.stream(lookup, ConsumerLocation)):
                raise errors.CONSUMER_NOT_FOUND()
            raise errors.CLUSTER_UNAVAILABLE()
        return await api.leaders.consumer(query, Fields)

    try:
        return await once_available(ask)
    except errors.ApiError as error:
        if location.new_ephemeral and not has_type(error, *NOT_FOUND):
            with suppress(errors.ApiError):  # its inactive threshold then removes it
                await api.leaders.stream(Query(delete, call.account, query.names), Fields)
        raise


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
