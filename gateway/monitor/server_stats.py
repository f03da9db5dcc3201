"""`varz`, `statsz`, `connz`, `jsz` and `healthz`, in the shapes that nats-server gives them.

Each describes only this gateway and its node.
"""

import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from itertools import count, islice
from typing import Annotated

import psutil
from msgspec import Meta, Struct, field

from jetray.cgroups import usable_cores
from jetray.gateway.api.calls.streams import without_paging
from jetray.gateway.api.context import ApiContext
from jetray.gateway.api.replica_client import Query, decode_response
from jetray.gateway.client.session import Session
from jetray.gateway.monitor.info_cache import InfoCache
from jetray.gateway.monitor.limits import CONNZ_PAGE, CONNZ_SUBSCRIPTIONS, META_TIMEOUT_S
from jetray.meta.leader import MetaLeader
from jetray.protocol.api.api_json import API_LEVEL, format_time
from jetray.protocol.api.cluster_api import CLUSTER_NAME
from jetray.replica.resources import Resources
from jetray.wire.api_call import Fields
from jetray.wire.envelope import META_GROUP, Address

_Count = Annotated[int, Meta(ge=0, le=2**31)]
_JETSTREAM_FLAGS = 7  # enabled, with binary snapshots and per-account Raft traffic


class MonitorOptions(Struct, frozen=True):
    """The options of all endpoints, from a request's JSON or a URL's query."""

    server_name: str = ""
    cluster: str = ""
    tags: tuple[str, ...] = ()
    exact_match: bool = False
    offset: _Count = 0
    limit: _Count = 0
    account: str = ""
    acc: str = ""
    subscriptions: bool = False
    subs: bool = False
    accounts: bool = False
    streams: bool = False
    consumer: bool = False
    consumers: bool = False
    config: bool = False
    leader_only: bool = False
    js_enabled_only: bool = field(default=False, name="js-enabled-only")
    js_server_only: bool = field(default=False, name="js-server-only")


class ServerStats:
    """Builds the answer of each monitoring endpoint, for HTTP and for `$SYS` requests."""

    def __init__(self, context: ApiContext, data_dir: str, limits: Callable[[], Resources]) -> None:
        """`limits` gives the node's present limits on memory and storage."""
        self.context = context
        self._limits = limits
        self.info_cache = InfoCache(context)
        self.info, self.data_dir = context.info.server, data_dir
        self._clients, self._catalog = context.clients, context.catalog
        self._node, self._calls = context.address.node, context.call_counts
        self._start_ns = time.time_ns()
        self._process, self._cores = psutil.Process(), usable_cores()
        self._sent = count(1)
        self._started = False

    @property
    def tags(self) -> tuple[str, ...]:
        record = self._catalog.nodes.get(self._node)
        return record.info.tags if record else ()

    def server(self) -> Fields:
        """Return the `server` field of a `$SYS` reply, which says who answered."""
        info = self.info
        return {
            "name": info.server_name,
            "host": info.host,
            "id": info.server_id,
            "cluster": info.cluster,
            "ver": info.version,
            "tags": self.tags,
            "jetstream": True,
            "flags": _JETSTREAM_FLAGS,
            "seq": next(self._sent),
            "time": _now(),
        }

    async def healthz(self, options: MonitorOptions) -> Fields:
        """Report ready if the gateway takes clients, and its node has started the replicas it had.

        Meta's quorum is no part of it: streams work without one.
        """
        catalog, locate = self._catalog, self.context.transport.locate
        self._started = self._started or (
            self._node in catalog.nodes
            and all(locate(Address(self._node, group)) for group in catalog.replicas_on(self._node))
        )
        live_only = options.js_enabled_only or options.js_server_only
        if live_only or (self._started and not self.info.ldm):
            return {"status": "ok", "status_code": 200}
        problem = "the node is stopping" if self.info.ldm else "the node is starting"
        return {"status": "unavailable", "status_code": 503, "error": problem}

    async def varz(self, options: MonitorOptions) -> Fields:
        info, limits = self.info, self._clients.limits
        return {
            **{key: getattr(info, key) for key in _FROM_INFO},
            "tags": self.tags,
            "cluster": {"name": info.cluster},
            "max_connections": limits.max_connections,
            "max_control_line": limits.max_control_line,
            "max_pending": limits.max_pending,
            "ping_interval": round(limits.ping_interval_s * 1e9),
            "ping_max": limits.ping_max,
            "auth_timeout": limits.auth_timeout_s,
            "write_deadline": round(limits.write_deadline_s * 1e9),
            "now": _now(),
            "uptime": f"{(time.time_ns() - self._start_ns) // 10**9}s",
            "routes": len(self._other_nodes()),
            **asdict(self._clients.totals),
            **await self._common_stats(),
        }

    async def statsz(self, options: MonitorOptions) -> Fields:
        totals, others = self._clients.totals, self._other_nodes()
        return {
            "total_connections": totals.total_connections,
            "active_accounts": len(+self._clients.account_connections),
            "sent": {"msgs": totals.out_msgs, "bytes": totals.out_bytes},
            "received": {"msgs": totals.in_msgs, "bytes": totals.in_bytes},
            "slow_consumers": totals.slow_consumers,
            "routes": [{"rid": rid, "name": name} for rid, name in enumerate(others, 1)],
            "active_servers": self.context.peers.synced_count() + 1,
            **await self._common_stats(),
        }

    async def connz(self, options: MonitorOptions) -> Fields:
        account = options.acc or options.account
        limit = min(options.limit or CONNZ_PAGE, CONNZ_PAGE)
        sessions = self._clients.sessions()
        known = [each for each in sessions if account in ("", each.identity.account)]
        page = known[options.offset : options.offset + limit]
        listed = (options.subs or options.subscriptions) * CONNZ_SUBSCRIPTIONS // (len(page) or 1)
        return {
            "server_id": self.info.server_id,
            "now": _now(),
            "num_connections": len(page),
            "total": len(known),
            "offset": options.offset,
            "limit": limit,
            "connections": [_connection(each, listed) for each in page],
        }

    async def jsz(self, options: MonitorOptions) -> Fields:
        """Describe the streams that have a replica on this node, as their leaders report them."""
        cache, account = self.info_cache, options.acc or options.account
        streams = await cache.infos(filter(cache.has_replica_here, cache.claims("stream")))
        consumers = list(filter(cache.has_replica_here, cache.claims("consumer")))
        by_account: dict[str, list[Fields]] = {}
        for claim, info in streams:
            by_account.setdefault(claim.account, []).append(info)
        infos, held = [info for _, info in streams], self._catalog.assets_on(self._node)
        counts = self._calls.values()
        calls = {key: sum(each[key] for each in counts) for key in ("total", "errors")}
        jsz = {
            **_usage(infos),
            "accounts": len(by_account),
            "ha_assets": sum(len(asset.target) > 1 for asset in held),
            "api": {"level": API_LEVEL, **calls},
            "server_id": self.info.server_id,
            "now": _now(),
            "config": {
                "max_memory": self._limits().memory,
                "max_storage": self._limits().storage,
                "store_dir": self.data_dir,
                "sync_always": True,
            },
            "streams": len(streams),
            "consumers": len(consumers),
            "messages": sum(info["state"]["messages"] for info in infos),
            "bytes": sum(info["state"]["bytes"] for info in infos),
            "meta_cluster": await self._meta(),
            "total": len(by_account),
        }
        with_consumers = options.consumer or options.consumers
        if not (options.accounts or options.streams or with_consumers or account):
            return jsz
        names = [name for name in by_account if account in ("", name)][options.offset :]
        names = names[: options.limit or len(names)]
        consumers_of: dict[tuple[str, str], list[Fields]] = {}
        wanted = [claim for claim in consumers if with_consumers and claim.account in names]
        for claim, info in await cache.infos(wanted):
            consumers_of.setdefault((claim.account, claim.stream), []).append(
                _detail(info, options)
            )
        details = [{"name": name, "id": name, **_usage(by_account[name])} for name in names]
        for detail in details if options.streams or with_consumers else ():
            detail["stream_detail"] = [
                {
                    "name": info["config"]["name"],
                    **_detail(info, options),
                    "consumer_detail": consumers_of.get(
                        (detail["name"], info["config"]["name"]), []
                    ),
                }
                for info in by_account[detail["name"]]
            ]
        return jsz | {"account_details": details}

    async def _common_stats(self) -> Fields:
        jsz = await self.jsz(MonitorOptions())
        stats = {key: jsz[key] for key in (*_usage([]), "accounts", "ha_assets", "api")}
        return {
            "start": format_time(self._start_ns),
            "mem": self._process.memory_info().rss,
            "cores": self._cores,
            "cpu": self._process.cpu_percent(),
            "connections": len(self._clients.connections),
            "subscriptions": self.context.accounts.subscription_count,
            "jetstream": {"config": jsz["config"], "stats": stats, "meta": jsz["meta_cluster"]},
        }

    async def _meta(self) -> Fields:
        query = Query(MetaLeader.info)
        body = await self.context.replicas.try_request(META_GROUP, query, META_TIMEOUT_S)
        size = len(self._catalog.nodes_of(META_GROUP))
        meta = decode_response(body, Fields) if body else {"name": CLUSTER_NAME}
        return meta | {"cluster_size": size, "quorum_needed": size // 2 + 1, "pending": 0}

    def _other_nodes(self) -> list[str]:
        others = {each.node for each in self.context.transport.gateways()} - {self._node}
        return sorted(map(self.context.transport.node_name, others))


Endpoint = Callable[[ServerStats, MonitorOptions], Awaitable[Fields]]
# By the last token of `$SYS.REQ.SERVER.<id>.<name>`. In lower case, they are also the HTTP paths.
ENDPOINTS: dict[str, Endpoint] = {
    "STATSZ": ServerStats.statsz,  # not served over HTTP
    "VARZ": ServerStats.varz,
    "CONNZ": ServerStats.connz,
    "JSZ": ServerStats.jsz,
    "HEALTHZ": ServerStats.healthz,
}

_FROM_INFO = (
    *("server_id", "server_name", "version", "proto", "go", "host", "port", "max_payload"),
    *("auth_required", "tls_required", "tls_verify", "connect_urls"),
)


def _now() -> str:
    return format_time(time.time_ns())


def _usage(streams: list[Fields]) -> Fields:
    usage = dict.fromkeys(("memory", "storage", "reserved_memory", "reserved_storage"), 0)
    for info in streams:
        kind = "memory" if info["config"]["storage"] == "memory" else "storage"
        usage[kind] += info["state"]["bytes"]
        usage[f"reserved_{kind}"] += max(info["config"]["max_bytes"], 0)
    return usage


def _detail(info: Fields, options: MonitorOptions) -> Fields:
    fields = without_paging(info).items()
    return {key: value for key, value in fields if options.config or key != "config"}


def _connection(session: Session, listed: int) -> Fields:
    """Describe one client for `connz`, with up to `listed` of its subscriptions."""
    options, stream = session.options, session.writer.stream
    subscriptions = session.subscriptions.by_sid.values()
    subjects = [each.subject.decode(errors="replace") for each in islice(subscriptions, listed)]
    if_set = {
        "name": options.name,
        "lang": options.lang,
        "version": options.version,
        "authorized_user": session.identity.name,
        "subscriptions_list": subjects,
    }
    return {
        "cid": session.id,
        "kind": "Client",
        "type": "nats",
        "ip": stream.ip,
        "port": stream.port,
        "pending_bytes": stream.pending_bytes(),
        "in_msgs": session.in_msgs,
        "in_bytes": session.in_bytes,
        "out_msgs": session.out_msgs,
        "out_bytes": session.out_bytes,
        "subscriptions": len(subscriptions),
        "account": session.identity.account,
        **{key: value for key, value in if_set.items() if value},
    }
