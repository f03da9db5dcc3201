"""Requests about streams that take more than one answer from one leader."""

from collections.abc import Awaitable

from msgspec import msgpack
from msgspec.structs import asdict, replace

from jetray.gateway.api.advisories import advise
from jetray.gateway.api.desired import described, with_desired
from jetray.gateway.api.groups import Fields, Groups, fields_of, for_each, unpaged
from jetray.gateway.api.limits import LEADER_WAIT_S, WITHDRAW_S
from jetray.gateway.desk import Query
from jetray.protocol import errors
from jetray.protocol.api_json import is_empty_request
from jetray.protocol.letters import Channel, Letter
from jetray.protocol.stream_api import StreamSpec, decode_spec
from jetray.protocol.traffic import Forward
from jetray.stream.copy_letters import CopyEnd, holder_for


async def create(groups: Groups, query: Query) -> Fields:
    placed = await groups.meta(query)
    info = await _info_once_applied(groups, query, placed)
    if placed.get("changed"):
        _advise(groups, query, "CREATED", "create")
    return info | {"did_create": True}


async def update(groups: Groups, query: Query) -> Fields:
    """Also for moves, and their cancelling."""
    route = groups.stream_route(query.account, query.names[0])
    leader = route and groups.desk.routes.leader(route.group)
    names = [*query.names, leader.node] if leader else query.names
    info = await _info_once_applied(groups, query, await groups.meta(replace(query, names=names)))
    _advise(groups, query, "UPDATED", "modify")
    return info


async def delete(groups: Groups, query: Query) -> Fields:
    require_empty(query)
    known = groups.catalog.stream(query.account, query.names[0])
    consumers = [each.group for each in groups.catalog.consumers(known.group)] if known else []
    deleted = await groups.meta(query)
    if await groups.desk.everywhere(deleted["group"], None, WITHDRAW_S):
        await for_each(lambda each: groups.desk.everywhere(each, None, WITHDRAW_S), consumers)
    if known and known.group == deleted["group"]:
        _let_origins_go(groups, decode_spec(known.assignment.spec))
    _advise(groups, query, "DELETED", "delete")
    return {"success": True}


def info(groups: Groups, query: Query) -> Awaitable[bytes]:
    stream = groups.catalog.stream(query.account, query.names[0])
    return described(groups.catalog, stream.group if stream else "", groups.stream(query))


async def names(groups: Groups, query: Query) -> Fields:
    page = await groups.meta(query)
    return page if page["total"] else page | {"streams": None}


async def listing(groups: Groups, query: Query) -> Fields:
    page = await groups.meta(query)
    infos = await _infos(groups, query.account, page["streams"])
    page["streams"] = list(filter(None, infos.values()))
    missing = [name for name, info in infos.items() if info is None]
    return page | {"missing": missing} if missing else page


async def remove_peer(groups: Groups, query: Query) -> Fields:
    """Of a stream or a consumer."""
    await groups.meta(replace(query, action=query.action.replace("EVACUATE", "REMOVE")))
    return {"success": True}


async def usage(groups: Groups, account: str) -> Fields:
    """An account's totals. Bytes count once for each replica, and only streams with a leader."""
    streams = {stream.name: stream.group for stream in groups.catalog.streams(account)}
    routed = (route for route in groups.desk.routes.all() if route.kind == "stream")
    streams |= {
        route.stream: route.group
        for route in routed
        if route.account == account and not groups.catalog.is_deleted(route.group)
    }
    page = await groups.meta(Query("STREAM.NAMES", account, [], b'{"offset":2000000000}'))
    totals = dict.fromkeys(("memory", "storage", "reserved_memory", "reserved_storage"), 0)
    consumers = 0
    for info in filter(None, (await _infos(groups, account, streams)).values()):
        config, state = info["config"], info["state"]
        kind = "memory" if config["storage"] == "memory" else "storage"
        totals[kind] += state["bytes"] * config["num_replicas"]
        totals[f"reserved_{kind}"] += max(config["max_bytes"], 0)
        consumers += state["consumer_count"]
    quota = groups.desk.quota(account)
    limits = asdict(quota) | {"max_bytes_required": quota.max_bytes_required}
    fields = totals | {"streams": page["total"], "consumers": consumers, "limits": limits}
    domain = groups.desk.clients.logins.domain
    return fields | {"domain": domain.name} if domain else fields


def require_empty(query: Query) -> None:
    if not is_empty_request(query.body):
        raise errors.REQUEST_NOT_EMPTY()


async def _info_once_applied(groups: Groups, query: Query, placed: Fields) -> Fields:
    if not await groups.desk.everywhere(placed["group"], placed["revision"], LEADER_WAIT_S):
        raise errors.CLUSTER_UNAVAILABLE()
    asked = Query("STREAM.INFO", query.account, query.names[:1])
    info = unpaged(fields_of(await groups.group(placed["group"], asked)))
    if len(groups.catalog.nodes) == 1:
        del info["cluster"]  # as from a lone nats-server, whose infos have it and these replies not
    return with_desired(groups.catalog, placed["group"], info)


async def _infos(groups: Groups, account: str, streams: dict[str, str]) -> dict[str, Fields | None]:
    asked = [(group, Query("STREAM.INFO", account, [name])) for name, group in streams.items()]
    infos = await groups.infos(asked)
    return {
        name: info and with_desired(groups.catalog, group, unpaged(info))
        for (name, group), info in zip(streams.items(), infos, strict=True)
    }


def _let_origins_go(groups: Groups, spec: StreamSpec) -> None:
    """A WorkQueue or interest origin would keep every message for a copy that is gone."""
    here = groups.desk.address
    for source in spec.config.origins:
        # A source that was once the stream's mirror has kept the mirror's consumer.
        for as_mirror in (True,) if spec.config.mirror else (False, True):
            end = msgpack.encode(CopyEnd(holder_for(spec, source, as_mirror)))
            forward = Forward(spec.account, source.name, end, source.remote)
            groups.desk.post.send(Letter(here, here, Channel.TRAFFIC, msgpack.encode(forward)))


def _advise(groups: Groups, query: Query, event: str, action: str) -> None:
    name = query.names[0]
    fields = {"stream": name, "action": action}
    advise(groups.desk, query.account, f"STREAM.{event}.{name}", "stream_action", fields)
