"""Runs the API requests that reach a stream's leader, and sends their responses.

Each request sees every write that came before it. A call that may change something holds up the
traffic behind it. A read-only call runs beside that traffic, once the leadership is confirmed.
"""

from collections.abc import Callable, Generator
from functools import partial

from msgspec import msgpack

from jetray.protocol.api import errors
from jetray.protocol.api.errors import ApiError
from jetray.protocol.headers import no_responders, status
from jetray.stream.api import gets
from jetray.stream.api.backup import BackupHandler
from jetray.stream.api.calls import StreamCalls
from jetray.stream.consumers.requests import RegistryRequests
from jetray.stream.context import StreamContext
from jetray.stream.jobs import BackgroundReads, ClientTraffic, Job
from jetray.wire.api_bodies import LastGets
from jetray.wire.api_call import (
    UNKNOWN_CALL,
    ApiCall,
    Permission,
    Result,
    Retry,
    bound_calls,
    declared_in,
)
from jetray.wire.api_effects import reads_stream
from jetray.wire.envelope import Address
from jetray.wire.gateway import ApiRequest, ApiResponse, Replies

_REGISTRY_ACTIONS = {call.action for call in declared_in(RegistryRequests)}
_decode_last_gets: Callable[[bytes], LastGets] = msgpack.Decoder(LastGets).decode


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
    ) -> None:
        self.background = BackgroundReads(stream.replica, stream.limits)
        self._replica, self._contents, self._consumers = stream.replica, stream.contents, consumers
        self._calls = bound_calls(calls, backups)
        self._direct_calls = bound_calls(self)
        self._begun: set[tuple[Address, int]] = set()  # direct gets that have sent a part

    def handle(self, gateway: Address, request: ApiRequest) -> Job:
        call = self._calls.get(request.action, UNKNOWN_CALL)
        if direct := self._direct_calls.get(request.action):
            self._read(direct.handler(gateway, request), gateway, request)
        elif request.action in _REGISTRY_ACTIONS:
            self._consumers.handle(gateway, request)
        elif call.retry is Retry.READ_ONLY:
            self._read(self._run(call, gateway, request), gateway, request)
        else:
            yield from self._run(call, gateway, request)

    def respond(self, gateway: Address, request: ApiRequest, result: Result | None) -> None:
        """Send a request's result. None means that it was not acted on, and may be sent again."""
        if isinstance(result, ApiError) and request.action == self.direct_get.action:
            header = status(result.body.code, result.body.description.title().encode())
            self._send_direct(gateway, request, [header], [b""])
            result = b""
        call = self._calls.get(request.action, UNKNOWN_CALL)
        body = None if result is None else call.encode(result)
        self._replica.send_to_gateway(gateway, ApiResponse(request.id, body))

    def resign(self) -> list[ClientTraffic]:
        """Cancel the long reads. Returns those that have sent nothing, and so may start over."""
        begun, unsent = self._begun.copy(), list[ClientTraffic]()
        for gateway, request in self.background.cancel_all():
            assert isinstance(request, ApiRequest)
            if (gateway, request.id) in begun:
                self._send_direct(gateway, request, [status(503)], [b""])
                self.respond(gateway, request, b"")
            else:
                unsent.append((gateway, request))
        return unsent

    @ApiCall("$JS.API.DIRECT.GET.<stream>[.>]", reads_stream, Retry.NEVER, rate_limited=False)
    def direct_get(self, gateway: Address, request: ApiRequest) -> Job:
        """Publish the messages asked for. The gateway puts the reply subject second in `names`.

        It is never resent, because a batch that has begun would repeat its first messages.
        """

        def send(headers: list[bytes], payloads: list[bytes]) -> None:
            self._begun.add((gateway, request.id))
            self._send_direct(gateway, request, headers, payloads)

        try:
            if self._contents.config.allow_direct:
                subject = ".".join(request.names[2:])
                yield from gets.direct_get(self._contents, subject, request.body, send)
            else:
                subject = self.direct_get.prefix + ".".join([request.names[0], *request.names[2:]])
                send([no_responders(subject.encode())], [b""])
        finally:
            self._begun.discard((gateway, request.id))
        self.respond(gateway, request, b"")

    @ApiCall("DIRECT.LAST", Permission.INTERNAL, Retry.READ_ONLY)
    def last_gets(self, gateway: Address, request: ApiRequest) -> Job:
        """Publish the last message of each subject, for the gets that a gateway has batched."""
        batch = _decode_last_gets(request.body)
        send = partial(self._replica.send_to_gateway, gateway)
        if self._contents.config.allow_direct:
            yield from gets.last_gets(self._contents, batch, send)
        else:
            prefix = f"{self.direct_get.prefix}{request.names[0]}.".encode()
            headers = [no_responders(prefix + subject) for subject in batch.subjects]
            send(Replies(request.account, batch.replies, [b""] * len(headers), headers))
        send(ApiResponse(request.id, b""))

    def _read(self, job: Job, gateway: Address, request: ApiRequest) -> None:
        """Start a job in the background, once the leadership is confirmed."""

        def begin() -> None:
            if not self.background.submit(job, (gateway, request)):
                self.respond(gateway, request, errors.TOO_MANY_REQUESTS())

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

    def _send_direct(
        self, gateway: Address, request: ApiRequest, headers: list[bytes], payloads: list[bytes]
    ) -> None:
        to = [request.names[1].encode()] * len(headers)
        self._replica.send_to_gateway(gateway, Replies(request.account, to, payloads, headers))
