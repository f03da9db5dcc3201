"""The NATS client with which a gateway reads another server, and its JetStream requests.

Subjects and header blocks arrive byte for byte as the other server sent them. No request waits
longer than `REQUEST_TIMEOUT_S`.
"""

from collections.abc import Sequence
from typing import Any

from msgspec import json
from nats.aio.client import Client
from nats.aio.msg import Msg

from jetray.nats_compat import LenientClient
from jetray.protocol.api.errors import ErrorType

REQUEST_TIMEOUT_S = 5.0

_HEADER = "block"


class RemoteError(Exception):
    """A failure to read the other server. Its text is shown in the stream's info."""


class RemoteTimeout(RemoteError):
    """A request timed out. A server silently drops a request that the login may not make."""

    def __init__(self, subject: str) -> None:
        super().__init__(
            f"no answer to {subject} in {REQUEST_TIMEOUT_S:g} s; the login must be allowed it"
        )


class RawClient(LenientClient):
    """Keeps subjects and header blocks byte for byte; `subject_of` and `header_of` give them."""

    def decode_headers(self, block: bytes) -> dict[str, str]:
        fields = {_HEADER: block.decode("latin-1")}
        if block.startswith(b"NATS/1.0 503"):
            fields["Status"] = "503"  # by which `request` knows that nobody listens
        return fields

    def is_older_than(self, major: int, minor: int) -> bool:
        """Whether the server is older than this version of nats-server."""
        version = self.connected_server_version
        return (version.major, version.minor) < (major, minor)


def subject_of(message: Msg) -> bytes:
    return message.subject.encode(errors="surrogateescape")


def header_of(message: Msg) -> bytes:
    return message.headers[_HEADER].encode("latin-1") if message.headers else b""


async def api_request(
    client: Client, request: str, body: object = None, absent: Sequence[ErrorType] = ()
) -> dict[str, Any]:
    """Send `$JS.API.<request>`. An error among `absent` gives an empty answer; any other raises."""
    subject, data = f"$JS.API.{request}", b"" if body is None else json.encode(body)
    try:
        reply = await client.request(subject, data, REQUEST_TIMEOUT_S)
    except TimeoutError:
        raise RemoteTimeout(subject) from None
    answer = json.decode(reply.data, type=dict[str, Any])
    if "error" not in answer:
        return answer
    if any(answer["error"].get("err_code") == error.err_code for error in absent):
        return {}
    raise RemoteError(answer["error"]["description"])
