"""The direct gets (ADR-31) that `GetSink` does not batch. The stream publishes their messages."""

from collections.abc import Awaitable

from jetray.gateway.api.context import ApiContext, ClientCall, RemainingWork
from jetray.gateway.api.gets import TOO_MANY, is_too_many_requests
from jetray.gateway.api.limits import QUERY_S
from jetray.gateway.api.replica_client import Query, Sent, Unanswered, raise_if_error
from jetray.gateway.limits import REQUEST_TIMEOUT_S
from jetray.gateway.routing.router import GET_PREFIX
from jetray.protocol import headers
from jetray.protocol.api import errors
from jetray.protocol.api.api_json import api_level_met, decode_request
from jetray.protocol.api.stream_api import GetMessageRequest
from jetray.protocol.publish_headers import REQUIRED_LEVEL
from jetray.stream.api.requests import StreamRequests

_LEVEL_TOO_HIGH = headers.status(412, b"Required Api Level")


class DirectGets:
    """Sends direct gets to their streams, and answers those that no stream takes."""

    def __init__(self, api: ApiContext) -> None:
        self._api = api

    @StreamRequests.direct_get.with_handler
    def get(self, call: ClientCall) -> RemainingWork:
        if not call.reply:
            return None
        if call.header and not api_level_met(headers.lookup(call.header, REQUIRED_LEVEL)):
            self._api.respond(call, b"", _LEVEL_TOO_HIGH)
            return None
        stream, _, subject = call.subject[len(GET_PREFIX) :].partition(b".")
        names = [each.decode(errors="replace") for each in (stream, call.reply, subject) if each]
        query = Query(call.api_call, call.account, names, call.body)
        replicas, claim = self._api.replicas, self._api.leaders.stream_claim(query)
        follower = replicas.local_follower(claim) if claim else None
        if follower is None:
            return self._finish(call, self._api.leaders.stream(query, bytes))
        single = _asks_for_one(call.body)
        sent = replicas.request(follower, query, QUERY_S if single else REQUEST_TIMEOUT_S)
        return self._finish(call, self._or_from_leader(sent, query, single))

    async def _or_from_leader(self, sent: Sent, query: Query, single: bool) -> bytes:
        """Return a follower's response or, if it gives none, the leader's.

        A get of several messages that may have begun is not sent again, since it would repeat some.
        """
        try:
            if (body := await sent) is not None:
                return body
        except Unanswered:
            if not single:
                raise errors.CLUSTER_UNAVAILABLE() from None
        return await self._api.leaders.stream(query, bytes)

    async def _finish(self, call: ClientCall, sent: Awaitable[bytes]) -> None:
        """Await the stream's empty response. On an error, the client gets a status instead."""
        try:
            raise_if_error(await sent)
        except errors.ApiError as error:
            if is_too_many_requests(error):
                self._api.respond(call, b"", TOO_MANY)
            else:
                self._api.send_no_responders(call)


def _asks_for_one(body: bytes) -> bool:
    """Whether a direct get is answered with a single message or status."""
    try:
        request = decode_request(body or b"{}", GetMessageRequest)
    except errors.ApiError:
        return True
    return request.batch <= 0 and not request.multi_last
