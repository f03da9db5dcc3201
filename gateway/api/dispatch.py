"""Takes each API call from the gateway to its endpoint, and its answer back."""

from collections.abc import Awaitable, Coroutine, Mapping

from msgspec import Struct, json

from jetray.gateway.api.advisories import advise
from jetray.gateway.api.backup import handler
from jetray.gateway.api.call_table import JETRAY, JETSTREAM, Endpoint
from jetray.gateway.api.calls import direct_gets
from jetray.gateway.api.context import ApiContext, ClientCall, Query
from jetray.gateway.api.leader_client import Fields, LeaderClient
from jetray.gateway.api.limits import AUDITED_BYTES, CALLS_IN_FLIGHT
from jetray.meta.catalog.catalog import Catalog
from jetray.protocol.api import errors
from jetray.protocol.api.api_json import API_LEVEL, api_level_met
from jetray.protocol.api.errors import ApiError, ErrorBody

_ACTION_TOKENS = 3
# A prefix, its endpoints, and the start of their responses' types.
_FAMILIES = (
    ("$JS.API.", JETSTREAM, "io.nats.jetstream.api.v1"),
    ("$JETRAY.", JETRAY, "io.jetray.api.v1"),
)


class _Outcome(Struct):
    error: ErrorBody | None = None


_decode_outcome = json.Decoder(_Outcome).decode


class ApiDispatcher:
    def __init__(self, context: ApiContext, catalog: Catalog) -> None:
        """The caller keeps `catalog` up to date."""
        self._context = context
        self.leaders = LeaderClient(context, catalog)
        self._backups = handler.BackupTransfers(self.leaders)
        self._direct_gets = direct_gets.DirectGets(self.leaders)
        self._in_flight = 0
        self.call_counts: dict[str, dict[str, int]] = {}  # of this gateway's calls, by account

    def handle(self, call: ClientCall) -> Coroutine[object, object, None] | None:
        if call.subject.startswith(direct_gets.PREFIX):
            return self._direct_gets.handle(call)
        subject = call.subject.decode(errors="replace")
        if subject.startswith(handler.PREFIXES):
            return self._backups.handle(call)
        for prefix, endpoints, family in _FAMILIES:
            if subject.startswith(prefix) and (found := _find(endpoints, subject[len(prefix) :])):
                action, names = found
                endpoint = endpoints[action]
                query = Query(action, call.account, names, call.body)
                return self._start(call, endpoint, query, f"{family}.{endpoint.response}_response")
        self._context.send_no_responders(call)
        return None

    def _start(
        self, call: ClientCall, endpoint: Endpoint, query: Query, kind: str
    ) -> Coroutine[object, object, None] | None:
        try:
            if self._in_flight >= CALLS_IN_FLIGHT:
                raise errors.TOO_MANY_REQUESTS()
            if not api_level_met(call.header):
                raise errors.REQUIRED_API_LEVEL()
            answer = endpoint.handler(self.leaders, query)
        except ApiError as error:
            self._reply(call, endpoint, kind, {"error": error.body})
            return None
        if endpoint is JETSTREAM["STREAM.NAMES"] and call.header:
            answer = self._backups.with_accounts(call, answer)
        return self._finish(call, endpoint, kind, answer)

    async def _finish(
        self, call: ClientCall, endpoint: Endpoint, kind: str, answer: Awaitable[Fields | bytes]
    ) -> None:
        self._in_flight += 1
        try:
            self._reply(call, endpoint, kind, await answer)
        except ApiError as error:
            self._reply(call, endpoint, kind, {"error": error.body})
        finally:
            self._in_flight -= 1

    def _reply(
        self, call: ClientCall, endpoint: Endpoint, kind: str, answer: Fields | bytes
    ) -> None:
        """A leader's own JSON goes on as it is, unless it is an error."""
        counts = self.call_counts.setdefault(call.account, {"total": 0, "errors": 0})
        if isinstance(answer, bytes) and _decode_outcome(answer).error:
            answer = {"error": _decode_outcome(answer).error}
        if isinstance(answer, bytes):
            body = answer
        elif "error" in answer:
            counts["errors"] += 1
            body = json.encode({"type": kind, **answer, **endpoint.beside_error})
        else:
            if endpoint is JETSTREAM["INFO"]:
                answer["api"] = {"level": API_LEVEL, **counts}
            body = json.encode({"type": kind, **answer})
        counts["total"] += 1
        self._context.publish(call.account, call.reply, body)
        if endpoint is not JETSTREAM["STREAM.MSG.GET"]:
            self._audit(call, body)

    def _audit(self, call: ClientCall, response: bytes) -> None:
        context = self._context
        server = context.transport.node_name(context.address.node)
        texts = {"subject": call.subject, "request": call.body, "response": response}
        fields = {
            "server": server,
            "client": {"acc": call.account, "id": call.client, "server": server},
            **{
                key: text.decode(errors="replace") if len(text) <= AUDITED_BYTES else ""
                for key, text in texts.items()
            },
        }
        advise(context, call.account, "API", "api_audit", fields)


def _find(endpoints: Mapping[str, Endpoint], subject: str) -> tuple[str, list[str]] | None:
    """A subject's action and names. A last name that is a filter keeps its dots."""
    tokens = subject.split(".")
    for length in range(1, _ACTION_TOKENS + 1):
        action, names = ".".join(tokens[:length]), tokens[length:]
        endpoint = endpoints.get(action)
        if endpoint and 0 <= len(names) - endpoint.names <= endpoint.more_names:
            return action, [*names[:2], ".".join(names[2:])] if len(names) > 3 else names
    return None
