"""`$SYS.REQ.` requests.

The gateway that gets a request passes it to the other gateways, and publishes every answer itself.
"""

import asyncio
import logging
from collections.abc import Callable

from msgspec import Struct, field, json, msgpack

from jetray.gateway.api.context import ApiContext, ClientCall, RemainingWork
from jetray.gateway.api.dispatch import ApiDispatcher
from jetray.gateway.monitor.limits import SYS_REQUESTS_IN_FLIGHT
from jetray.gateway.monitor.server_stats import ENDPOINTS, MonitorOptions, ServerStats
from jetray.protocol.api.api_json import decode_request
from jetray.protocol.api.errors import ApiError
from jetray.replica.resources import Resources
from jetray.wire.api_call import Fields
from jetray.wire.envelope import META_GROUP, Address, Channel, Envelope

_log = logging.getLogger(__name__)

_PREFIX = b"$SYS.REQ."


class _StatsRequest(Struct, frozen=True, tag="_Survey"):
    """A client's `$SYS.REQ.SERVER` request, as one gateway passes it to the others."""

    endpoint: str = field(name="reading")
    server: str  # an id, or `PING` for all
    options: MonitorOptions
    account: str
    reply: bytes


class _StatsReply(Struct, frozen=True, tag="_Finding"):
    """A gateway's answer to a `_StatsRequest`, for the asking gateway to publish."""

    account: str
    reply: bytes
    body: bytes


_decode = msgpack.Decoder(_StatsRequest | _StatsReply).decode


class SystemRequests:
    """The gateway's `Api`: answers `$SYS` requests, and passes other calls to the dispatcher."""

    def __init__(self, context: ApiContext, data_dir: str, limits: Callable[[], Resources]) -> None:
        self.stats = ServerStats(context, data_dir, limits)
        self._dispatcher, self._context = ApiDispatcher(context), context
        self._tasks: set[asyncio.Task[None]] = set()

    def handle(self, call: ClientCall) -> RemainingWork:
        if not call.subject.startswith(_PREFIX):
            return self._dispatcher.handle(call)
        match call.subject.removeprefix(_PREFIX).decode(errors="replace").split("."):
            case ["USER", "INFO"]:
                self._handle_user_info(call)
            case ["SERVER", "PING"]:
                self._handle_server_request(call, "PING", "STATSZ")
            case ["SERVER", server, endpoint] if endpoint in ENDPOINTS or endpoint == "IDZ":
                self._handle_server_request(call, server, endpoint)
            case _:
                self._context.send_no_responders(call)
        return None

    def deliver(self, envelope: Envelope) -> None:
        if envelope.channel != Channel.MACHINE:
            return
        message = _decode(envelope.data)
        if isinstance(message, _StatsReply):
            self._context.publish(message.account, message.reply, message.body)
        else:
            self._on_stats_request(message, envelope.sender)

    def _handle_user_info(self, call: ClientCall) -> None:
        session, account = self._context.clients.session(call.client), call.account
        assert session is not None
        user: Fields = {"user": session.identity.name, "account": account, "account_name": account}
        if session.identity.permissions is not None:
            rules = session.identity.user.permissions
            user["permissions"] = {"publish": rules.publish, "subscribe": rules.subscribe}
        self._reply(call, {"data": user})

    def _handle_server_request(self, call: ClientCall, server: str, endpoint: str) -> None:
        context = self._context
        try:
            options = decode_request(call.body, MonitorOptions)
        except ApiError as error:
            self._reply(call, {"error": {"code": 400, "description": str(error)}})
            return
        request = _StatsRequest(endpoint, server, options, call.account, call.reply)
        for gateway in context.transport.gateways():
            if gateway != context.address:
                self._send(gateway, request)
        self._on_stats_request(request, context.address)

    def _on_stats_request(self, request: _StatsRequest, sender: Address) -> None:
        if len(self._tasks) < SYS_REQUESTS_IN_FLIGHT and self._is_addressed_here(request):
            task = asyncio.create_task(self._answer(request, sender))
            self._tasks.add(task)
            task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (fault := task.exception()):
            _log.error("A $SYS request failed", exc_info=fault)

    async def _answer(self, request: _StatsRequest, sender: Address) -> None:
        stats = self.stats
        answer = {key: stats.server()[key] for key in ("name", "host", "id")}
        if request.endpoint != "IDZ":
            data = await ENDPOINTS[request.endpoint](stats, request.options)
            key = "statsz" if request.endpoint == "STATSZ" else "data"
            answer = {"server": stats.server(), key: data}
        if sender == self._context.address:
            self._context.publish(request.account, request.reply, json.encode(answer))
        else:
            self._send(sender, _StatsReply(request.account, request.reply, json.encode(answer)))

    def _is_addressed_here(self, request: _StatsRequest) -> bool:
        """Whether this gateway passes the request's filters: id, name, cluster, tags, leader."""
        info, options = self.stats.info, request.options
        leader = self._context.leader_table.leader(META_GROUP)
        leads_meta = leader is not None and leader.node == self._context.address.node
        names = [(options.server_name, info.server_name), (options.cluster, info.cluster)]
        return (
            request.server in ("PING", info.server_id)
            and all(want in (("", name) if options.exact_match else name) for want, name in names)
            and {tag.lower() for tag in options.tags} <= {tag.lower() for tag in self.stats.tags}
            and (leads_meta or not options.leader_only)
        )

    def _reply(self, call: ClientCall, fields: Fields) -> None:
        body = json.encode({"server": self.stats.server(), **fields})
        self._context.respond(call, body)

    def _send(self, to: Address, message: _StatsRequest | _StatsReply) -> None:
        envelope = Envelope(to, self._context.address, Channel.MACHINE, msgpack.encode(message))
        self._context.transport.send(envelope)
