"""Direct gets (ADR-31). The stream's leader publishes the messages itself.

The commonest kind, a key's value, costs mostly what is spent per request. So while one is on its
way to a stream, the rest of a loop turn's go together.
"""

from collections import Counter
from collections.abc import Awaitable, Coroutine

from msgspec import msgpack

from jetray.gateway.api.context import ClientCall, Query
from jetray.gateway.api.leader_client import LeaderClient, response_fields
from jetray.gateway.api.limits import DIRECT_GETS_PER_REQUEST
from jetray.protocol import headers
from jetray.protocol.api import errors
from jetray.protocol.api.api_json import api_level_met
from jetray.protocol.api.errors import ApiError
from jetray.wire.api_bodies import LastGets

PREFIX = b"$JS.API.DIRECT.GET."

_LEVEL_TOO_HIGH = headers.status(412, b"Required Api Level")
_TOO_MANY = headers.status(429, b"Too Many Requests")
_encode = msgpack.Encoder().encode

_Key = tuple[str, bytes]  # an account and a stream


class DirectGets:
    def __init__(self, leaders: LeaderClient) -> None:
        self._leaders = leaders
        self._context = leaders.context
        self._busy: Counter[_Key] = Counter()
        self._gathering: dict[_Key, list[ClientCall]] = {}

    def handle(self, call: ClientCall) -> Coroutine[object, object, None] | None:
        if not call.reply:
            return None
        if call.header and not api_level_met(call.header):
            self._context.publish(call.account, call.reply, b"", _LEVEL_TOO_HIGH)
            return None
        stream, _, subject = call.subject[len(PREFIX) :].partition(b".")
        if call.body or not subject or b"*" in subject or b">" in subject:
            names = [each.decode(errors="replace") for each in (stream, call.reply, subject)]
            query = Query("DIRECT.GET", call.account, list(filter(None, names)), call.body)
            return self._finish([call], self._leaders.stream(query))
        key = call.account, stream
        gathered = self._gathering.get(key)
        if gathered is not None and len(gathered) < DIRECT_GETS_PER_REQUEST:
            gathered.append(call)
            return None
        calls, sent = [call], None
        if key in self._busy:
            self._gathering[key] = calls
        else:
            sent = self._send(key, calls)
        self._busy[key] += 1
        return self._get_together(key, calls, sent)

    async def _get_together(
        self, key: _Key, calls: list[ClientCall], sent: Awaitable[bytes] | None
    ) -> None:
        if self._gathering.get(key) is calls:
            del self._gathering[key]
        try:
            await self._finish(calls, sent or self._send(key, calls))
        finally:
            self._busy[key] -= 1
            if not self._busy[key]:
                del self._busy[key]

    def _send(self, key: _Key, calls: list[ClientCall]) -> Awaitable[bytes]:
        account, stream = key
        start = len(PREFIX) + len(stream) + 1
        gets = LastGets([call.subject[start:] for call in calls], [call.reply for call in calls])
        names = [stream.decode(errors="replace")]
        return self._leaders.stream(Query("DIRECT.LAST", account, names, _encode(gets)))

    async def _finish(self, calls: list[ClientCall], answer: Awaitable[bytes]) -> None:
        """No stream is no responder."""
        try:
            if refusal := await answer:
                response_fields(refusal)
        except ApiError as error:
            for call in calls:
                if error.body == errors.TOO_MANY_REQUESTS().body:
                    self._context.publish(call.account, call.reply, b"", _TOO_MANY)
                else:
                    self._context.send_no_responders(call)
