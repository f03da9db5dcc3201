"""`$SYS.REQ.` requests. The gateway that gets one asks the others, and publishes each answer."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from msgspec import Struct, json, msgpack

from jetray.gateway.api.groups import Fields
from jetray.gateway.desk import Call
from jetray.gateway.monitor.limits import SURVEYS_IN_FLIGHT
from jetray.gateway.monitor.readings import Options, Readings
from jetray.protocol.api_json import decode_request
from jetray.protocol.errors import ApiError
from jetray.protocol.letters import META_GROUP, Address, Channel, Letter

_log = logging.getLogger(__name__)

PREFIX = "$SYS.REQ."

READINGS: dict[str, Callable[[Readings, Options], Awaitable[Fields]]] = {
    "STATSZ": Readings.statsz,
    "VARZ": Readings.varz,
    "CONNZ": Readings.connz,
    "JSZ": Readings.jsz,
    "HEALTHZ": Readings.healthz,
}


class _Survey(Struct, frozen=True, tag="_Survey"):
    reading: str
    server: str  # an id, or `PING` for all
    options: Options
    account: str
    reply: bytes


class _Finding(Struct, frozen=True, tag="_Finding"):
    account: str
    reply: bytes
    body: bytes


_decode = msgpack.Decoder(_Survey | _Finding).decode


class System:
    def __init__(self, readings: Readings) -> None:
        self._readings = readings
        self._desk = readings.groups.desk
        self._tasks: set[asyncio.Task[None]] = set()

    def handle(self, call: Call, subject: str) -> None:
        match subject.removeprefix(PREFIX).split("."):
            case ["USER", "INFO"]:
                self._user_info(call)
            case ["SERVER", "PING"]:
                self._survey(call, "PING", "STATSZ")
            case ["SERVER", server, reading] if reading in READINGS or reading == "IDZ":
                self._survey(call, server, reading)
            case _:
                self._desk.no_responders(call)

    def deliver(self, letter: Letter) -> None:
        message = _decode(letter.data)
        if isinstance(message, _Finding):
            self._desk.publish(message.account, message.reply, message.body)
        else:
            self._take(message, letter.sender)

    def _user_info(self, call: Call) -> None:
        identity = self._readings.clients.connections[call.client].identity
        assert identity is not None
        user: Fields = {
            "user": identity.name,
            "account": call.account,
            "account_name": call.account,
        }
        if identity.permit is not None:
            permissions = identity.user.permissions
            user["permissions"] = {
                "publish": permissions.publish,
                "subscribe": permissions.subscribe,
            }
        self._reply(call, {"data": user})

    def _survey(self, call: Call, server: str, reading: str) -> None:
        desk = self._desk
        try:
            options = decode_request(call.body, Options)
        except ApiError as error:
            self._reply(call, {"error": {"code": 400, "description": str(error)}})
            return
        survey = _Survey(reading, server, options, call.account, call.reply)
        for gateway in desk.post.gateways():
            if gateway != desk.address:
                self._send(gateway, survey)
        self._take(survey, desk.address)

    def _take(self, survey: _Survey, asker: Address) -> None:
        if len(self._tasks) < SURVEYS_IN_FLIGHT and self._is_meant(survey):
            task = asyncio.create_task(self._answer(survey, asker))
            self._tasks.add(task)
            task.add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (fault := task.exception()):
            _log.error("A $SYS request failed", exc_info=fault)

    async def _answer(self, survey: _Survey, asker: Address) -> None:
        readings = self._readings
        answer = {key: readings.server()[key] for key in ("name", "host", "id")}
        if survey.reading != "IDZ":
            data = await READINGS[survey.reading](readings, survey.options)
            key = "statsz" if survey.reading == "STATSZ" else "data"
            answer = {"server": readings.server(), key: data}
        if asker == self._desk.address:
            self._desk.publish(survey.account, survey.reply, json.encode(answer))
        else:
            self._send(asker, _Finding(survey.account, survey.reply, json.encode(answer)))

    def _is_meant(self, survey: _Survey) -> bool:
        info, options, desk = self._readings.clients.info, survey.options, self._desk
        leader = desk.routes.leader(META_GROUP)
        names = [(options.server_name, info.server_name), (options.cluster, info.cluster)]
        return (
            survey.server in ("PING", info.server_id)
            and all(want in (("", name) if options.exact_match else name) for want, name in names)
            and {tag.lower() for tag in options.tags}
            <= {tag.lower() for tag in self._readings.tags}
            and not (options.leader_only and (leader is None or leader.node != desk.address.node))
        )

    def _reply(self, call: Call, fields: Fields) -> None:
        body = json.encode({"server": self._readings.server(), **fields})
        self._desk.publish(call.account, call.reply, body)

    def _send(self, to: Address, message: _Survey | _Finding) -> None:
        desk = self._desk
        desk.post.send(Letter(to, desk.address, Channel.MACHINE, msgpack.encode(message)))
