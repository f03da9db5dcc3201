"""Answers direct gets (ADR-31) from this replica's state, whether or not it leads.

The caller decides whether that state may be read: a leader first confirms its leadership, and with
`jetray.reads: local` any replica that is current may answer.
"""

from functools import partial
from typing import Final

from jetray.protocol.api import errors
from jetray.protocol.headers import no_responders, status
from jetray.stream.api import gets
from jetray.stream.context import StreamContext
from jetray.stream.jobs import Job
from jetray.wire.api_call import encode_result
from jetray.wire.envelope import Address
from jetray.wire.gateway import ApiRequest, ApiResponse, GetResults, Gets, Replies

ACTION: Final = "DIRECT.GET"

_SUBJECT: Final = f"$JS.API.{ACTION}."


class DirectGets:
    """Runs direct gets, and sends their messages to the gateway.

    A `Gets` asks for the last message of some subjects. Any other get comes as an `ApiRequest`,
    whose `names` are the stream, the reply subject and any subject.
    """

    def __init__(self, stream: StreamContext) -> None:
        self._replica, self._contents = stream.replica, stream.contents
        self._background = stream.reads
        self._begun: set[tuple[Address, int]] = set()  # requests that have sent a part

    def serve(self, gateway: Address, request: Gets | ApiRequest) -> None:
        if isinstance(request, Gets):
            job = self._last_gets(gateway, request)
        else:
            job = self._get(gateway, request)
        if not self._background.submit(job, (gateway, request)):
            self.refuse_overload(gateway, request)

    def serve_as_leader(self, gateway: Address, request: Gets | ApiRequest) -> None:
        """Serve a get once the leadership is confirmed."""
        serve, decline = (
            partial(self.serve, gateway, request),
            partial(self.decline, gateway, request),
        )
        self._replica.read_index(serve, decline)

    def decline(self, gateway: Address, request: Gets | ApiRequest) -> None:
        """Tell the gateway that what is unanswered may be sent again."""
        self._replica.send_to_gateway(gateway, ApiResponse(request.id, None))

    def refuse_overload(self, gateway: Address, request: Gets | ApiRequest) -> None:
        if isinstance(request, Gets):
            body = encode_result(errors.TOO_MANY_REQUESTS())
            self._replica.send_to_gateway(gateway, ApiResponse(request.id, body))
        else:
            self._end_with(gateway, request, status(429, b"Too Many Requests"))

    def cancel_long_reads(self) -> None:
        """End all the stream's long reads. Those that have sent nothing may be sent again."""
        begun = self._begun.copy()
        for gateway, request in self._background.cancel_all():
            if isinstance(request, ApiRequest) and (gateway, request.id) in begun:
                self._end_with(gateway, request, status(503))
            else:
                self.decline(gateway, request)

    def _get(self, gateway: Address, request: ApiRequest) -> Job:
        """Publish the messages that one request asks for, and then send its empty response."""
        stream, subject = request.names[0], ".".join(request.names[2:])

        def send(headers: list[bytes], payloads: list[bytes]) -> None:
            self._begun.add((gateway, request.id))
            self._send(gateway, request, headers, payloads)

        try:
            if self._contents.config.allow_direct:
                yield from gets.direct_get(self._contents, subject, request.body, send)
            else:
                asked = _SUBJECT + ".".join([stream, *request.names[2:]])
                send([no_responders(asked.encode())], [b""])
        finally:
            self._begun.discard((gateway, request.id))
        self._replica.send_to_gateway(gateway, ApiResponse(request.id, b""))

    def _last_gets(self, gateway: Address, request: Gets) -> Job:
        def send(headers: list[bytes], payloads: list[bytes]) -> None:
            self._replica.send_to_gateway(gateway, GetResults(request.id, headers, payloads))

        if self._contents.config.allow_direct:
            yield from gets.last_gets(self._contents, request.subjects, send)
        else:
            prefix = f"{_SUBJECT}{self._contents.config.name}.".encode()
            headers = [no_responders(prefix + subject) for subject in request.subjects]
            send(headers, [b""] * len(headers))

    def _end_with(self, gateway: Address, request: ApiRequest, header: bytes) -> None:
        self._send(gateway, request, [header], [b""])
        self._replica.send_to_gateway(gateway, ApiResponse(request.id, b""))

    def _send(
        self, gateway: Address, request: ApiRequest, headers: list[bytes], payloads: list[bytes]
    ) -> None:
        to = [request.names[1].encode()] * len(headers)
        self._replica.send_to_gateway(gateway, Replies(request.account, to, payloads, headers))
