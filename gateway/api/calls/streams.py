"""Requests about streams that take more than one answer from one leader."""

from collections.abc import Awaitable

from msgspec import msgpack
from msgspec.structs import asdict, replace

from jetray.gateway.api.advisories import advise
from jetray.gateway.api.calls.move_status import add_move_status, add_move_status_to_json
from jetray.gateway.api.context import Query
from jetray.gateway.api.leader_client import (
    Fields,
    LeaderClient,
    map_concurrently,
    response_fields,
    without_paging,
)
from jetray.gateway.api.limits import LEADER_WAIT_S, WITHDRAW_S
from jetray.protocol.api import errors
from jetray.protocol.api.api_json import is_empty_request
from jetray.wire.envelope import Channel, Envelope
from jetray.wire.gateway import ForwardToStream
from jetray.wire.sources import EndSource, source_consumer_for
from jetray.wire.stream_spec import StreamSpec, decode_spec


async def create(leaders: LeaderClient, query: Query) -> Fields:
    placed = await leaders.meta(query)
    info = await _info_once_applied(leaders, query, placed)
    if placed.get("changed"):
        _advise(leaders, query, "CREATED", "create")
    return info | {"did_create": True}


async def update(leaders: LeaderClient, query: Query) -> Fields:
    """Also for moves, and their cancelling."""
    claim = leaders.stream_claim(query.account, query.names[0])
    leader = claim and leaders.context.routes.leader(claim.raft_group)
    names = [*query.names, leader.node] if leader else query.names
    info = await _info_once_applied(leaders, query, await leaders.meta(replace(query, names=names)))
    _advise(leaders, query, "UPDATED", "modify")
    return info


async def delete(leaders: LeaderClient, query: Query) -> Fields:
    require_empty(query)
    known = leaders.catalog.stream(query.account, query.names[0])
    consumers = (
        [each.raft_group for each in leaders.catalog.consumers(known.raft_group)] if known else []
    )
    deleted = await leaders.meta(query)
    if await leaders.context.wait_on_all_gateways(deleted["group"], None, WITHDRAW_S):
        await map_concurrently(
            lambda each: leaders.context.wait_on_all_gateways(each, None, WITHDRAW_S), consumers
        )
    if known and known.raft_group == deleted["group"]:
        _let_origins_go(leaders, decode_spec(known.assignment.spec))
    _advise(leaders, query, "DELETED", "delete")
    return {"success": True}


def info(leaders: LeaderClient, query: Query) -> Awaitable[bytes]:
    stream = leaders.catalog.stream(query.account, query.names[0])
    return add_move_status_to_json(
        leaders.catalog, stream.raft_group if stream else "", leaders.stream(query)
    )


async def names(leaders: LeaderClient, query: Query) -> Fields:
    page = await leaders.meta(query)
    return page if page["total"] else page | {"streams": None}


async def listing(leaders: LeaderClient, query: Query) -> Fields:
    page = await leaders.meta(query)
    infos = await _infos(leaders, query.account, page["streams"])
    page["streams"] = list(filter(None, infos.values()))
    missing = [name for name, info in infos.items() if info is None]
    return page | {"missing": missing} if missing else page


async def remove_peer(leaders: LeaderClient, query: Query) -> Fields:
    """Of a stream or a consumer."""
    await leaders.meta(replace(query, action=query.action.replace("EVACUATE", "REMOVE")))
    return {"success": True}


async def usage(leaders: LeaderClient, account: str) -> Fields:
    """An account's totals. Bytes count once for each replica, and only streams with a leader."""
    streams = {stream.name: stream.raft_group for stream in leaders.catalog.streams(account)}
    routed = (claim for claim in leaders.context.routes.all() if claim.kind == "stream")
    streams |= {
        claim.stream: claim.raft_group
        for claim in routed
        if claim.account == account and not leaders.catalog.is_deleted(claim.raft_group)
    }
    page = await leaders.meta(Query("STREAM.NAMES", account, [], b'{"offset":2000000000}'))
    totals = dict.fromkeys(("memory", "storage", "reserved_memory", "reserved_storage"), 0)
    consumers = 0
    for info in filter(None, (await _infos(leaders, account, streams)).values()):
        config, state = info["config"], info["state"]
        kind = "memory" if config["storage"] == "memory" else "storage"
        totals[kind] += state["bytes"] * config["num_replicas"]
        totals[f"reserved_{kind}"] += max(config["max_bytes"], 0)
        consumers += state["consumer_count"]
    quota = leaders.context.quota(account)
    limits = asdict(quota) | {"max_bytes_required": quota.max_bytes_required}
    fields = totals | {"streams": page["total"], "consumers": consumers, "limits": limits}
    domain = leaders.context.auth.authenticator.domain
    return fields | {"domain": domain.name} if domain else fields


def require_empty(query: Query) -> None:
    if not is_empty_request(query.body):
        raise errors.REQUEST_NOT_EMPTY()


async def _info_once_applied(leaders: LeaderClient, query: Query, placed: Fields) -> Fields:
    if not await leaders.context.wait_on_all_gateways(
        placed["group"], placed["revision"], LEADER_WAIT_S
    ):
        raise errors.CLUSTER_UNAVAILABLE()
    asked = Query("STREAM.INFO", query.account, query.names[:1])
    info = without_paging(response_fields(await leaders.group(placed["group"], asked)))
    if len(leaders.catalog.nodes) == 1:
        del info["cluster"]  # as from a lone nats-server, whose infos have it and these replies not
    return add_move_status(leaders.catalog, placed["group"], info)


async def _infos(
    leaders: LeaderClient, account: str, streams: dict[str, str]
) -> dict[str, Fields | None]:
    asked = [(group, Query("STREAM.INFO", account, [name])) for name, group in streams.items()]
    infos = await leaders.gather(asked)
    return {
        name: info and add_move_status(leaders.catalog, group, without_paging(info))
        for (name, group), info in zip(streams.items(), infos, strict=True)
    }


def _let_origins_go(leaders: LeaderClient, spec: StreamSpec) -> None:
    """A WorkQueue or interest origin would keep every message for a copy that is gone."""
    here = leaders.context.address
    for source in spec.config.origins:
        # A source that was once the stream's mirror has kept the mirror's consumer.
        for as_mirror in (True,) if spec.config.mirror else (False, True):
            end = msgpack.encode(EndSource(source_consumer_for(spec, source, as_mirror)))
            forward = ForwardToStream(spec.account, source.name, end, source.remote)
            leaders.context.transport.send(
                Envelope(here, here, Channel.CLIENT, msgpack.encode(forward))
            )


def _advise(leaders: LeaderClient, query: Query, event: str, action: str) -> None:
    name = query.names[0]
    fields = {"stream": name, "action": action}
    advise(leaders.context, query.account, f"STREAM.{event}.{name}", "stream_action", fields)
