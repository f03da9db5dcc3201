"""Calls about streams for which the gateway does more than forward a request.

A change is answered only once its effect is visible on every gateway that can be reached.
"""

from collections.abc import Awaitable
from functools import partial
from operator import attrgetter

from msgspec import msgpack
from msgspec.structs import asdict, replace

from jetray.gateway.api.calls.move_status import add_move_status, add_move_status_to_json
from jetray.gateway.api.calls.outbox_drain import delete_once_drained
from jetray.gateway.api.context import ApiContext, ClientCall
from jetray.gateway.api.leader_client import map_concurrently
from jetray.gateway.api.limits import LEADER_WAIT_S, WITHDRAW_S
from jetray.gateway.api.outcomes import is_gone, once_available
from jetray.gateway.api.replica_client import Query
from jetray.gateway.auth.config import DEFAULT_ACCOUNT
from jetray.meta.api.streams import StreamApi
from jetray.meta.catalog.queries import CatalogQueries, location_of
from jetray.protocol import headers
from jetray.protocol.api import errors
from jetray.protocol.api.api_json import API_LEVEL
from jetray.protocol.api.backup_api import LIST_ACCOUNTS, LIST_TARGETS
from jetray.protocol.api.deletion import is_forced
from jetray.stream.api.calls import StreamCalls
from jetray.wire.api_bodies import AssetLocation
from jetray.wire.api_call import EMPTY_PAGE, ApiCall, Fields, Permission, Retry
from jetray.wire.envelope import META_GROUP
from jetray.wire.gateway import ForwardToStream
from jetray.wire.sources import EndSource, source_consumer_for
from jetray.wire.stream_spec import StreamSpec


@StreamApi.create.with_handler
async def create(api: ApiContext, call: Query) -> Fields:
    location = await _change_at_meta(api, call, repeatable=True)
    info = await _info_once_applied(api, call, location)
    if location.changed:
        _send_advisory(api, call, "CREATED", "create")
    return info | {"did_create": True}


async def change_stream(api: ApiContext, call: Query) -> Fields:
    """Have meta update or move a stream. Meta is told the leader's node, so as to keep it."""
    claim = api.leaders.stream_claim(call)
    leader = claim and api.leader_table.leader(claim.raft_group)
    query = replace(call, names=[*call.names, leader.node]) if leader else call
    location = await _change_at_meta(api, query, call.api_call.action == update.action)
    info = await _info_once_applied(api, call, location)
    _send_advisory(api, call, "UPDATED", "modify")
    return info


update = StreamApi.update.with_handler(change_stream)
cancel_move = StreamApi.cancel_move.with_handler(change_stream)


@StreamApi.delete.with_handler
async def delete(api: ApiContext, call: Query) -> Fields:
    is_forced(call.body)  # which refuses any other body
    known = api.catalog.stream(call.account, call.names[0])
    consumers = (
        [each.raft_group for each in api.catalog.consumers(known.raft_group)] if known else []
    )

    def send() -> Awaitable[AssetLocation]:
        to_meta = partial(api.leaders.meta, kind=AssetLocation)
        return delete_once_drained(api, call, to_meta, attrgetter("undrained"))

    async def delete_again() -> AssetLocation:
        assert known is not None
        lookup = Query(CatalogQueries.find, call.account, call.names[:1])
        found = api.leaders.raft_group(META_GROUP, lookup, AssetLocation)  # the catalog may lag
        if await is_gone(known.raft_group, found):
            return location_of(known)
        return await send()

    names = call.account, call.names[0]
    deleted = await api.resender.outcome(names, send(), delete_again if known else None)
    if await api.wait_for_claim(deleted.raft_group, None, WITHDRAW_S):
        await map_concurrently(lambda each: api.wait_for_claim(each, None, WITHDRAW_S), consumers)
    if known and known.raft_group == deleted.raft_group:
        _end_sources(api, known.spec)
    _send_advisory(api, call, "DELETED", "delete")
    return {"success": True}


@StreamCalls.info.with_handler
def info(api: ApiContext, call: Query) -> Awaitable[bytes]:
    stream = api.catalog.stream(call.account, call.names[0])
    raft_group = stream.raft_group if stream else ""
    return add_move_status_to_json(api.catalog, raft_group, api.leaders.stream(call, bytes))


@CatalogQueries.names.with_handler
async def names(api: ApiContext, call: ClientCall) -> Fields:
    """List the account's streams by name.

    With the `LIST_ACCOUNTS` header, also name the caller's account and, to an operator, every
    account. With `LIST_TARGETS`, also name the streams to which each one's groups send outputs.
    """
    page = await api.leaders.meta(call, Fields)
    if not page["total"]:
        page["streams"] = None
    if headers.lookup(call.header, LIST_TARGETS.encode()):
        targets = page["jetray_targets"] = dict[str, set[str]]()
        for claim in api.leader_table.all():
            if claim.targets and claim.account == call.account:
                targets.setdefault(claim.stream, set()).update(claim.targets)
    if headers.lookup(call.header, LIST_ACCOUNTS.encode()):
        page["jetray_account"] = call.account
        caller = api.clients.session(call.client)
        if caller and api.is_operator(caller.identity):
            counts = (await api.leaders.meta(Query(CatalogQueries.accounts), Fields))["accounts"]
            configured = [DEFAULT_ACCOUNT, *api.auth.users.account_names]
            page["jetray_accounts"] = dict.fromkeys(configured, 0) | counts
    return page


@CatalogQueries.listing.with_handler
async def listing(api: ApiContext, call: Query) -> Fields:
    page = await api.leaders.meta(call, Fields)
    return with_infos(page, "streams", await _infos(api, call.account, page["streams"]))


@ApiCall("$JS.API.INFO", Permission.USER, Retry.READ_ONLY, response="account_info")
async def account_info(api: ApiContext, call: Query) -> Fields:
    """Sum an account's usage. Bytes count once per replica, and only for streams with a leader."""
    account = call.account
    streams = {stream.name: stream.raft_group for stream in api.catalog.streams(account)}
    for claim in api.leader_table.all():
        is_own = claim.kind == "stream" and claim.account == account
        if is_own and not api.catalog.is_deleted(claim.raft_group):
            streams[claim.stream] = claim.raft_group
    count = (await api.leaders.meta(Query(CatalogQueries.names, account), Fields))["total"]
    totals = dict.fromkeys(("memory", "storage", "reserved_memory", "reserved_storage"), 0)
    totals |= {"streams": count, "consumers": 0}
    for info in filter(None, (await _infos(api, account, streams)).values()):
        config, state = info["config"], info["state"]
        kind = "memory" if config["storage"] == "memory" else "storage"
        totals[kind] += state["bytes"] * config["num_replicas"]
        totals[f"reserved_{kind}"] += max(config["max_bytes"], 0)
        totals["consumers"] += state["consumer_count"]
    quota = api.quota(account)
    return {
        **totals,
        "limits": asdict(quota) | {"max_bytes_required": quota.max_bytes_required},
        **({"domain": api.domain} if api.domain else {}),
        "api": {"level": API_LEVEL, **api.call_counts[account]},
    }


def with_infos(page: Fields, key: str, infos: dict[str, Fields | None]) -> Fields:
    """Complete a list's page. Those whose leaders gave no info are named as `missing`."""
    page[key] = list(filter(None, infos.values()))
    missing = [name for name, info in infos.items() if info is None]
    return page | {"missing": missing} if missing else page


def without_paging(info: Fields) -> Fields:
    """Return a stream's info as other responses hold it: without the paging of its subjects."""
    return {key: value for key, value in info.items() if key not in EMPTY_PAGE}


def _change_at_meta(api: ApiContext, call: Query, repeatable: bool) -> Awaitable[AssetLocation]:
    send = partial(api.leaders.meta, call, AssetLocation)
    return api.resender.outcome((call.account, call.names[0]), send(), send if repeatable else None)


async def _info_once_applied(api: ApiContext, call: Query, location: AssetLocation) -> Fields:
    """Wait until the stream's leader has applied what meta decided, and return its info."""

    async def ask() -> Fields:
        if await api.wait_for_claim(location.raft_group, location.revision, LEADER_WAIT_S):
            query = Query(StreamCalls.info, call.account, call.names[:1])
            return await api.leaders.raft_group(location.raft_group, query, Fields)
        is_deleted = api.catalog.is_deleted(location.raft_group)
        raise errors.STREAM_NOT_FOUND() if is_deleted else errors.CLUSTER_UNAVAILABLE()

    info = without_paging(await once_available(ask))
    if len(api.catalog.nodes) == 1:
        del info["cluster"]  # a lone nats-server has it in infos, but not in these responses
    return add_move_status(api.catalog, location.raft_group, info)


async def _infos(
    api: ApiContext, account: str, streams: dict[str, str]
) -> dict[str, Fields | None]:
    """Fetch the infos of these streams, which are given with their Raft groups."""
    queries = [(each, Query(StreamCalls.info, account, [name])) for name, each in streams.items()]
    return {
        name: info and add_move_status(api.catalog, streams[name], without_paging(info))
        for name, info in zip(streams, await api.leaders.gather(queries), strict=True)
    }


def _end_sources(api: ApiContext, spec: StreamSpec) -> None:
    """Tell a deleted stream's origins. A WorkQueue or interest one would keep messages for it."""
    for source in spec.config.origins:
        # A source that was once the stream's mirror has kept the mirror's consumer.
        for as_mirror in (True,) if spec.config.mirror else (False, True):
            end = msgpack.encode(EndSource(source_consumer_for(spec, source, as_mirror)))
            api.forward_to_stream(ForwardToStream(spec.account, source.name, end, source.remote))


def _send_advisory(api: ApiContext, call: Query, event: str, action: str) -> None:
    fields = {"stream": call.names[0], "action": action}
    api.send_advisory(call.account, f"STREAM.{event}.{call.names[0]}", "stream_action", fields)
