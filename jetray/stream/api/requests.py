"""Runs the API requests that reach a stream's leader, and sends their responses.

Each request sees every write that came before it. A call that may change something holds up the
traffic behind it. A read-only call runs beside that traffic, once the leadership is confirmed.
"""

from collections.abc import Generator
from functools import partial

from jetray.protocol.api import errors
from jetray.protocol.api.errors import ApiError
from jetray.stream.api.backup import BackupHandler
from jetray.stream.api.calls import StreamCalls
from jetray.stream.api.direct_gets import DirectGets
from jetray.stream.consumers.requests import RegistryRequests
from jetray.stream.context import StreamContext
from jetray.stream.jobs import Job
from jetray.wire.api_call import (
    UNKNOWN_CALL,
    ApiCall,
    Result,
    Retry,
    bound_calls,
    declared_in,
)
from jetray.wire.api_effects import reads_stream
from jetray.wire.envelope import Address
from jetray.wire.gateway import ApiRequest, ApiResponse, Gets

_REGISTRY_ACTIONS = {call.action for call in declared_in(RegistryRequests)}


class StreamRequests:
    """Routes each request to its declared handler.

    Direct gets (ADR-31) are declared here, because they publish their own replies.
    """

    def __init__(
        self,
        stream: StreamContext,
        calls: StreamCalls,
        backups: BackupHandler,
        consumers: RegistryRequests,
        direct_gets: DirectGets,
    ) -> None:
        self._replica, self._background, self._consumers = stream.replica, stream.reads, consumers
        self._calls = bound_calls(calls, backups)
        self._direct_gets = direct_gets

    def handle(self, gateway: Address, request: Gets | ApiRequest) -> Job:
        if isinstance(request, Gets) or request.action == self.direct_get.action:
            self.direct_get.handler(self, gateway, request)
        elif request.action in _REGISTRY_ACTIONS:
            self._consumers.handle(gateway, request)
        elif (call := self._calls.get(request.action, UNKNOWN_CALL)).retry is Retry.READ_ONLY:
            self._read(self._run(call, gateway, request), gateway, request)
        else:
            yield from self._run(call, gateway, request)

    def respond(self, gateway: Address, request: ApiRequest, result: Result | None) -> None:
        """Send a request's result. None means that it was not acted on, and may be sent again."""
        call = self._calls.get(request.action, UNKNOWN_CALL)
        body = None if result is None else call.encode(result)
        self._replica.send_to_gateway(gateway, ApiResponse(request.id, body))

    def refuse_overload(self, gateway: Address, request: Gets | ApiRequest) -> None:
        if isinstance(request, Gets) or request.action == self.direct_get.action:
            self._direct_gets.refuse_overload(gateway, request)
        else:
            self.respond(gateway, request, errors.TOO_MANY_REQUESTS())

    @ApiCall("$JS.API.DIRECT.GET.<stream>[.>]", reads_stream, Retry.NEVER, rate_limited=False)
    def direct_get(self, gateway: Address, request: Gets | ApiRequest) -> None:
        """Publish the messages asked for, once the leadership is confirmed.

        It is never resent, because a batch that has begun would repeat its first messages.
        """
        self._direct_gets.serve_as_leader(gateway, request)

    def _read(self, job: Job, gateway: Address, request: ApiRequest) -> None:
        """Start a job in the background, once the leadership is confirmed."""

        def begin() -> None:
            if not self._background.submit(job, (gateway, request)):
                self.refuse_overload(gateway, request)

        self._replica.read_index(begin, partial(self.respond, gateway, request, None))

    def _run(self, call: ApiCall, gateway: Address, request: ApiRequest) -> Job:
        try:
            result = call.handler(request)
            if isinstance(result, Generator):
                result = yield from result
        except ApiError as error:
            result = error
        if callable(result):  # a `Deferred`
            result(partial(self.respond, gateway, request))
        else:
            self.respond(gateway, request, result)
