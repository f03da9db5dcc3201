"""Direct gets (ADR-31). The stream's leader publishes the messages itself.

The commonest kind, a key's value, costs mostly what is spent per request. So while one request is
on its way to a stream, the other such gets of a loop turn are batched into one.
"""

from collections import Counter
from collections.abc import Awaitable

from msgspec import msgpack

from jetray.gateway.api.context import ApiContext, ClientCall, RemainingWork
from jetray.gateway.api.limits import DIRECT_GETS_PER_REQUEST
from jetray.gateway.api.replica_client import Query, raise_if_error
from jetray.protocol import headers
from jetray.protocol.api import errors
from jetray.protocol.api.api_json import api_level_met
from jetray.protocol.publish_headers import REQUIRED_LEVEL
from jetray.stream.api.requests import StreamRequests
from jetray.wire.api_bodies import LastGets

_PREFIX_BYTES = len(StreamRequests.direct_get.prefix)
_LEVEL_TOO_HIGH = headers.status(412, b"Required Api Level")
_TOO_MANY = headers.status(429, b"Too Many Requests")
_encode = msgpack.Encoder().encode

_Key = tuple[str, bytes]  # an account and a stream


class DirectGets:
    """Sends direct gets to their streams, and answers those that no stream takes."""

    def __init__(self, api: ApiContext) -> None:
        self._api = api
        self._in_flight: Counter[_Key] = Counter()
        self._open_batches: dict[_Key, list[ClientCall]] = {}

    @StreamRequests.direct_get.with_handler
    def get(self, call: ClientCall) -> RemainingWork:
        if not call.reply:
            return None
        if call.header and not api_level_met(headers.lookup(call.header, REQUIRED_LEVEL)):
            self._api.respond(call, b"", _LEVEL_TOO_HIGH)
            return None
        stream, _, subject = call.subject[_PREFIX_BYTES:].partition(b".")
        if call.body or not subject or b"*" in subject or b">" in subject:
            names = [
                each.decode(errors="replace") for each in (stream, call.reply, subject) if each
            ]
            query = Query(call.api_call, call.account, names, call.body)
            return self._finish([call], self._api.leaders.stream(query, bytes))
        key = call.account, stream
        batch = self._open_batches.get(key)
        if batch is not None and len(batch) < DIRECT_GETS_PER_REQUEST:
            batch.append(call)
            return None
        batch, sent = [call], None
        if key in self._in_flight:
            self._open_batches[key] = batch
        else:
            sent = self._send(key, batch)
        self._in_flight[key] += 1
        return self._finish_batch(key, batch, sent)

    async def _finish_batch(
        self, key: _Key, batch: list[ClientCall], sent: Awaitable[bytes] | None
    ) -> None:
        """Close the batch, as its loop turn is over. Send it, unless it has been sent."""
        if self._open_batches.get(key) is batch:
            del self._open_batches[key]
        try:
            await self._finish(batch, sent or self._send(key, batch))
        finally:
            self._in_flight[key] -= 1
            if not self._in_flight[key]:
                del self._in_flight[key]

    def _send(self, key: _Key, batch: list[ClientCall]) -> Awaitable[bytes]:
        account, stream = key
        start = _PREFIX_BYTES + len(stream) + 1
        gets = LastGets([call.subject[start:] for call in batch], [call.reply for call in batch])
        query = Query(StreamRequests.last_gets, account, batch[0].names[:1], _encode(gets))
        return self._api.leaders.stream(query, bytes)

    async def _finish(self, calls: list[ClientCall], sent: Awaitable[bytes]) -> None:
        """Await the stream's empty response. On an error, the clients get a status instead."""
        try:
            raise_if_error(await sent)
        except errors.ApiError as error:
            for call in calls:
                if error.body == errors.TOO_MANY_REQUESTS().body:
                    self._api.respond(call, b"", _TOO_MANY)
                else:
                    self._api.send_no_responders(call)
