"""NATS operations that are reported to Locust, as `HttpSession` reports HTTP requests."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from locust import User
from nats.aio.msg import Msg
from nats.js.api import PubAck

from jetray.client import Appended, Event
from jetray.locust.connection import Connection
from jetray.locust.measurement import Measurement
from jetray.locust.rows import ROWS
from jetray.login import CannotConnect


class NatsClient:
    """Reports each operation to Locust. One that fails returns None, or nothing, and never raises.

    A row's `name` is by default the subject, with `*` for each token that holds a digit.
    """

    def __init__(self, user: User, connection: Connection) -> None:
        self.connection = connection
        self._user = user
        self._is_first = True

    def publish(
        self,
        subject: str,
        data: bytes = b"",
        *,
        headers: Mapping[str, str] | None = None,
        name: str | None = None,
    ) -> PubAck | None:
        """Publish to a stream, and wait for its ack."""
        with self.measure("publish", name or ROWS.name(subject), len(data)):
            return self.connection.publish(subject, data, headers=headers)
        return None

    def publish_core(
        self,
        subject: str,
        data: bytes = b"",
        *,
        headers: Mapping[str, str] | None = None,
        name: str | None = None,
    ) -> bool:
        """Publish with no ack, and wait until the server has read the message."""
        with self.measure("core", name or ROWS.name(subject), len(data)):
            self.connection.publish_core(subject, data, headers=headers)
            return True
        return False

    def append(
        self,
        stream: str,
        events: Sequence[Event],
        *,
        aggregate: str | None = None,
        expected_version: int | None = None,
        id: str | None = None,
        name: str | None = None,
    ) -> Appended | None:
        """Store events as one atomic batch. The row is named after the stream.

        The arguments are those of `jetray.client.Stream.append`. A conflict is a failure.
        """
        size_bytes = sum(len(each.data) for each in events)
        with self.measure("append", name or ROWS.name(stream), size_bytes):
            return self.connection.append(
                stream, events, aggregate=aggregate, expected_version=expected_version, id=id
            )
        return None

    def request(
        self,
        subject: str,
        data: bytes = b"",
        *,
        headers: Mapping[str, str] | None = None,
        name: str | None = None,
    ) -> Msg | None:
        """Send a request, and return its reply. The size that is reported is the reply's."""
        with self.measure("request", name or ROWS.name(subject)) as measured:
            reply = self.connection.request(subject, data, headers=headers)
            measured.size_bytes = len(reply.data)
            fields = reply.headers or {}
            if code := fields.get("Nats-Service-Error-Code"):
                raise ServiceError(f"code={code} {fields.get('Nats-Service-Error', '')}")
            return reply
        return None

    def fetch(
        self,
        stream: str,
        consumer: str,
        batch: int = 1,
        *,
        wait_s: float = 1,
        ack: bool = True,
        name: str | None = None,
    ) -> list[Msg]:
        """Return up to `batch` messages of a pull consumer, and ack them unless `ack` is false.

        If the consumer has none, wait up to `wait_s` for one. That time says nothing about the
        server, so such a fetch is counted with no latency, as `NAME (waited)` or `NAME (empty)`.
        """
        name = name or _consumer_row(stream, consumer)
        messages: list[Msg] = []
        with self.measure("fetch", name) as measured:
            messages = self.connection.fetch(stream, consumer, batch)
            if not messages:
                measured.is_timed = False
                messages = self.connection.wait_for_message(stream, consumer, wait_s)
                measured.name += " (waited)" if messages else " (empty)"
            measured.size_bytes = sum(len(each.data) for each in messages)
        if ack:
            self.ack(messages, name=name)
        return messages

    def ack(self, messages: Sequence[Msg], *, name: str | None = None) -> bool:
        """Ack fetched messages, and wait until the server has confirmed each."""
        if not messages:
            return True
        with self.measure("ack", name or _row_of(messages[0])):
            self.connection.ack(messages)
            return True
        return False

    def nak(self, messages: Sequence[Msg], delay_s: float = 0, *, name: str | None = None) -> bool:
        """Have fetched messages delivered again, and wait until the server has confirmed each."""
        if not messages:
            return True
        with self.measure("nak", name or _row_of(messages[0])):
            self.connection.nak(messages, delay_s)
            return True
        return False

    def measure(self, kind: str, name: str, size_bytes: int = 0) -> Measurement:
        """Report a `with` block as one request. An exception ends the block, as its failure."""
        if self._is_first:  # so that no latency includes the user's first connecting
            self._is_first = False
            with suppress(CannotConnect):
                self.connection.connect()
        return Measurement(self._user, kind, name, size_bytes)


class ServiceError(Exception):
    """A reply has the error headers of NATS's service API."""


def _consumer_row(stream: str, consumer: str) -> str:
    return ROWS.name(f"{stream}.{consumer}")


def _row_of(message: Msg) -> str:
    return _consumer_row(message.metadata.stream, message.metadata.consumer)
