"""`$SYS.REQ.` requests. The gateway that gets one asks the others, and publishes each answer."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from msgspec import Struct, field, json, msgpack

from jetray.gateway.api.context import ClientCall
from jetray.gateway.api.leader_client import Fields
from jetray.gateway.monitor.limits import SYS_REQUESTS_IN_FLIGHT
from jetray.gateway.monitor.server_stats import MonitorOptions, ServerStats
from jetray.protocol.api.api_json import decode_request
from jetray.protocol.api.errors import ApiError
from jetray.wire.envelope import META_GROUP, Address, Channel, Envelope

_log = logging.getLogger(__name__)

PREFIX = "$SYS.REQ."

ENDPOINTS: dict[str, Callable[[ServerStats, MonitorOptions], Awaitable[Fields]]] = {
    "STATSZ": ServerStats.statsz,
    "VARZ": ServerStats.varz,
    "CONNZ": ServerStats.connz,
    "JSZ": ServerStats.jsz,
    "HEALTHZ": ServerStats.healthz,
}


class _StatsRequest(Struct, frozen=True, tag="_Survey"):
    endpoint: str = field(name="reading")
    server: str  # an id, or `PING` for all
    options: MonitorOptions
    account: str
    reply: bytes


class _StatsReply(Struct, frozen=True, tag="_Finding"):
    account: str
    reply: bytes
    body: bytes


_decode = msgpack.Decoder(_StatsRequest | _StatsReply).decode


class SystemRequests:
    def __init__(self, stats: ServerStats) -> None:
        self._stats = stats
        self._context = stats.groups.context
        self._tasks: set[asyncio.Task[None]] = set()

    def handle(self, call: ClientCall, subject: str) -> None:
        match subject.removeprefix(PREFIX).split("."):
            case ["USER", "INFO"]:
                self._handle_user_info(call)
            case ["SERVER", "PING"]:
                self._handle_server_request(call, "PING", "STATSZ")
            case ["SERVER", server, reading] if reading in ENDPOINTS or reading == "IDZ":
                self._handle_server_request(call, server, reading)
            case _:
                self._context.send_no_responders(call)

    def deliver(self, envelope: Envelope) -> None:
        message = _decode(envelope.data)
        if isinstance(message, _StatsReply):
            self._context.publish(message.account, message.reply, message.body)
        else:
            self._on_stats_request(message, envelope.sender)

    def _handle_user_info(self, call: ClientCall) -> None:
        identity = self._stats.clients.connections[call.client].identity
        assert identity is not None
        user: Fields = {
            "user": identity.name,
            "account": call.account,
            "account_name": call.account,
        }
        if identity.permissions is not None:
            permissions = identity.user.permissions
            user["permissions"] = {
                "publish": permissions.publish,
                "subscribe": permissions.subscribe,
            }
        self._reply(call, {"data": user})

    def _handle_server_request(self, call: ClientCall, server: str, reading: str) -> None:
        context = self._context
        try:
            options = decode_request(call.body, MonitorOptions)
        except ApiError as error:
            self._reply(call, {"error": {"code": 400, "description": str(error)}})
            return
        survey = _StatsRequest(reading, server, options, call.account, call.reply)
        for gateway in context.transport.gateways():
            if gateway != context.address:
                self._send(gateway, survey)
        self._on_stats_request(survey, context.address)

    def _on_stats_request(self, survey: _StatsRequest, asker: Address) -> None:
        if len(self._tasks) < SYS_REQUESTS_IN_FLIGHT and self._is_addressed_here(survey):
            task = asyncio.create_task(self._answer(survey, asker))
            self._tasks.add(task)
            task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (fault := task.exception()):
            _log.error("A $SYS request failed", exc_info=fault)

    async def _answer(self, survey: _StatsRequest, asker: Address) -> None:
        stats = self._stats
        answer = {key: stats.server()[key] for key in ("name", "host", "id")}
        if survey.endpoint != "IDZ":
            data = await ENDPOINTS[survey.endpoint](stats, survey.options)
            key = "statsz" if survey.endpoint == "STATSZ" else "data"
            answer = {"server": stats.server(), key: data}
        if asker == self._context.address:
            self._context.publish(survey.account, survey.reply, json.encode(answer))
        else:
            self._send(asker, _StatsReply(survey.account, survey.reply, json.encode(answer)))

    def _is_addressed_here(self, survey: _StatsRequest) -> bool:
        info, options, context = self._stats.clients.info, survey.options, self._context
        leader = context.routes.leader(META_GROUP)
        names = [(options.server_name, info.server_name), (options.cluster, info.cluster)]
        return (
            survey.server in ("PING", info.server_id)
            and all(want in (("", name) if options.exact_match else name) for want, name in names)
            and {tag.lower() for tag in options.tags} <= {tag.lower() for tag in self._stats.tags}
            and not (
                options.leader_only and (leader is None or leader.node != context.address.node)
            )
        )

    def _reply(self, call: ClientCall, fields: Fields) -> None:
        body = json.encode({"server": self._stats.server(), **fields})
        self._context.publish(call.account, call.reply, body)

    def _send(self, to: Address, message: _StatsRequest | _StatsReply) -> None:
        context = self._context
        context.transport.send(
            Envelope(to, context.address, Channel.MACHINE, msgpack.encode(message))
        )
