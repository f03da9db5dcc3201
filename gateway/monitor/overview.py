"""The summary of the whole cluster that the monitoring page shows.

Every list of streams, consumers, members or keys has a fixed bound.
"""

import time

from msgspec import json

from jetray.consumer.api.group_calls import GroupCalls
from jetray.gateway.api.calls.cluster import StatusRelay
from jetray.gateway.api.replica_client import Query, decode_response
from jetray.gateway.monitor import limits
from jetray.gateway.monitor.server_stats import ServerStats
from jetray.meta.api.nodes import NodeApi
from jetray.protocol.api.group_api import KeysRequest
from jetray.wire.api_call import Fields
from jetray.wire.envelope import META_GROUP, NODE_MAILBOX, Address
from jetray.wire.gateway import LeaderClaim


async def cluster_status(stats: ServerStats) -> Fields | None:
    """Return what `jetray status --json` prints, as this node's node actor reports it."""
    node = Address(stats.context.address.node, NODE_MAILBOX)
    query = Query(StatusRelay.status)
    body = await stats.context.replicas.try_request(node, query, limits.STATUS_TIMEOUT_S)
    return json.decode(body, type=Fields) if body else None


async def overview(stats: ServerStats) -> Fields:
    """Return the page's data. Lists are cut short, and unhealthy streams come first."""
    status = await cluster_status(stats) or {"nodes": [], "meta": None, "streams": []}
    query, cache = Query(NodeApi.view), stats.info_cache
    view = await stats.context.replicas.try_request(META_GROUP, query, limits.META_TIMEOUT_S)
    streams = sorted(status["streams"], key=_is_healthy)[: limits.PAGE_STREAMS]
    shown = {stream["id"] for stream in streams}
    claims = [claim for claim in cache.claims("stream") if claim.raft_group in shown]
    states = {claim.raft_group: info["state"] for claim, info in await cache.infos(claims)}
    consumers = cache.claims("consumer")
    infos = await cache.infos(consumers[: limits.PAGE_CONSUMERS])
    groups = await cache.query_message_groups(infos, GroupCalls.info)
    keys_request = json.encode(KeysRequest(limit=limits.PAGE_KEYS))
    keys = await cache.query_message_groups(infos, GroupCalls.keys, keys_request)
    return {
        "time_ms": time.time_ns() // 10**6,
        "meta_leader": status["meta"] and status["meta"]["leader"],
        "nodes": [_node(node) for node in status["nodes"]],
        "moves": decode_response(view, Fields)["moves"] if view else [],
        "stream_count": len(status["streams"]),
        "streams": [
            stream | {"consumers": len(stream["consumers"]), "state": states.get(stream["id"])}
            for stream in streams
        ],
        "consumer_count": len(consumers),
        "consumers": [
            {"account": claim.account, "leader": info["cluster"]["leader"]} | info
            for claim, info in infos
        ],
        "groups": [
            _group(claim, groups[claim.raft_group], keys.get(claim.raft_group, {}).get("keys", []))
            for claim, _ in infos
            if claim.raft_group in groups
        ],
    }


def _group(claim: LeaderClaim, info: Fields, keys: list[Fields]) -> Fields:
    return info | {
        "account": claim.account,
        "stream_name": claim.stream,
        "name": claim.consumer,
        "member_count": len(info["members"]),
        "members": info["members"][: limits.PAGE_MEMBERS],
        "stuck": [key for key in keys if key["state"] not in ("ready", "leased")],
    }


def _is_healthy(group: Fields) -> bool:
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
