"""The whole cluster at one moment, as the page shows it."""

import time

from msgspec import json

from jetray.gateway.api.groups import Fields, fields_of
from jetray.gateway.desk import Query
from jetray.gateway.monitor.limits import (
    META_S,
    PAGE_CONSUMERS,
    PAGE_KEYS,
    PAGE_MEMBERS,
    PAGE_STREAMS,
    STATUS_S,
)
from jetray.gateway.monitor.readings import Readings
from jetray.protocol.letters import META_GROUP, NODE_BOX, Address
from jetray.protocol.traffic import Route


async def cluster_status(readings: Readings) -> Fields | None:
    """What `jetray status --json` prints, from this node's node actor."""
    desk, query = readings.groups.desk, Query("STATUS", "", [])
    body = await desk.ask_once(Address(desk.address.node, NODE_BOX), query, STATUS_S)
    return json.decode(body, type=Fields) if body else None


async def overview(readings: Readings) -> Fields:
    """Lists are cut short, and what is in trouble comes first."""
    status = await cluster_status(readings) or {"nodes": [], "meta": None, "streams": []}
    view = await readings.groups.desk.ask_once(META_GROUP, Query("CLUSTER.INFO", "", []), META_S)
    assets = readings.assets
    streams = sorted(status["streams"], key=_is_well)[:PAGE_STREAMS]
    shown = {stream["id"] for stream in streams}
    routes = [route for route in assets.routes("stream") if route.group in shown]
    states = {route.group: info["state"] for route, info in await assets.infos(routes)}
    consumers = assets.routes("consumer")
    infos = await assets.infos(consumers[:PAGE_CONSUMERS])
    groups = await assets.of_groups(infos, "GROUP.INFO")
    keys = await assets.of_groups(infos, "GROUP.KEYS", json.encode({"limit": PAGE_KEYS}))
    return {
        "time_ms": time.time_ns() // 10**6,
        "meta_leader": status["meta"] and status["meta"]["leader"],
        "nodes": [_node(node) for node in status["nodes"]],
        "moves": fields_of(view)["moves"] if view else [],
        "stream_count": len(status["streams"]),
        "streams": [
            stream | {"consumers": len(stream["consumers"]), "state": states.get(stream["id"])}
            for stream in streams
        ],
        "consumer_count": len(consumers),
        "consumers": [
            {"account": route.account, "leader": info["cluster"]["leader"]} | info
            for route, info in infos
        ],
        "groups": [
            _group(route, groups[route.group], keys.get(route.group, {}).get("keys", []))
            for route, _ in infos
            if route.group in groups
        ],
    }


def _group(route: Route, info: Fields, keys: list[Fields]) -> Fields:
    return info | {
        "account": route.account,
        "stream_name": route.stream,
        "name": route.consumer,
        "member_count": len(info["members"]),
        "members": info["members"][:PAGE_MEMBERS],
        "stuck": [key for key in keys if key["state"] not in ("ready", "leased")],
    }


def _is_well(group: Fields) -> bool:
    peers = group["replicas"]
    return bool(group["leader"]) and all(peer["running"] and not peer["problem"] for peer in peers)


def _node(node: Fields) -> Fields:
    actors = node["actors"]
    gateways = {actor["id"]: actor["gateway"] for actor in actors if actor.get("gateway")}
    replicas = [replica for actor in actors for replica in actor.get("replicas", ())]
    return {
        **{key: node[key] for key in ("name", "up", "ready", "state", "url", "tags")},
        "gateways": gateways,
        "replicas": len(replicas),
        "leading": sum(replica["leading"] for replica in replicas),
    }
