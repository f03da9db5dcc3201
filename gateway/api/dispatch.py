"""Runs each client call's handler, and publishes the response and its audit advisory.

A call that arrives while `CALLS_IN_FLIGHT` others wait for their results is refused, not queued. A
handler that sends its own replies is neither counted nor audited.
"""

from collections.abc import Awaitable

from jetray.gateway.api.call_table import SELF_REPLYING
from jetray.gateway.api.context import ApiContext, ClientCall, RemainingWork
from jetray.gateway.api.limits import AUDITED_BYTES, CALLS_IN_FLIGHT
from jetray.gateway.api.replica_client import raise_if_error
from jetray.protocol import headers
from jetray.protocol.api import errors
from jetray.protocol.api.api_json import api_level_met
from jetray.protocol.api.errors import ApiError
from jetray.protocol.publish_headers import REQUIRED_LEVEL
from jetray.wire.api_call import UNKNOWN_CALL, Result, bound_calls


class ApiDispatcher:
    """Calls `handler(api, call)`, which returns an awaitable `Result` or raises `ApiError`."""

    def __init__(self, api: ApiContext) -> None:
        self._api = api
        self._self_replying = bound_calls(*(owner(api) for owner in SELF_REPLYING))
        self._in_flight = 0

    def handle(self, call: ClientCall) -> RemainingWork:
        api_call = call.api_call
        if api_call.handler is UNKNOWN_CALL.handler or not api_call.accepts(call.names):
            self._api.send_no_responders(call)
            return None
        if self_replying := self._self_replying.get(api_call.action):
            work: RemainingWork = self_replying.handler(call)
            return work
        try:
            if self._in_flight >= CALLS_IN_FLIGHT:
                raise errors.TOO_MANY_REQUESTS()
            if not api_level_met(headers.lookup(call.header, REQUIRED_LEVEL)):
                raise errors.REQUIRED_API_LEVEL()
            return self._finish(call, api_call.handler(self._api, call))
        except ApiError as error:
            self._respond(call, error)
            return None

    async def _finish(self, call: ClientCall, pending: Awaitable[Result]) -> None:
        self._in_flight += 1
        try:
            result = await pending
            if isinstance(result, bytes):  # a leader's own JSON goes on as it is, unless an error
                raise_if_error(result)
        except ApiError as error:
            result = error
        finally:
            self._in_flight -= 1
        self._respond(call, result)

    def _respond(self, call: ClientCall, result: Result) -> None:
        counts, body = self._api.call_counts[call.account], call.api_call.encode(result)
        counts["total"] += 1
        counts["errors"] += isinstance(result, ApiError)
        self._api.respond(call, body)
        if call.api_call.audited:
            self._audit(call, body)

    def _audit(self, call: ClientCall, response: bytes) -> None:
        server = self._api.transport.node_name(self._api.address.node)
        client = {"acc": call.account, "id": call.client, "server": server}
        fields = {"server": server, "client": client}
        for key, text in ("subject", call.subject), ("request", call.body), ("response", response):
            fields[key] = text.decode(errors="replace") if len(text) <= AUDITED_BYTES else ""
        self._api.send_advisory(call.account, "API", "api_audit", fields)
