"""Blocking NATS operations for one greenlet or several. They raise errors, and report nothing."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeVar
from urllib.parse import urlsplit

from gevent.lock import Semaphore
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js.api import PubAck

from jetray.client import Appended, Event
from jetray.client.events import check_header
from jetray.locust import hosts
from jetray.locust.session import NO_TIMEOUT, Session
from jetray.login import MALFORMED_URL, CannotConnect, Login
from jetray.protocol.subjects import is_valid_literal

T = TypeVar("T")
# Takes a server's URL without its login, the seconds of an attempt, and its error if it failed.
OnConnect = Callable[[str, float, Exception | None], None]

TIMEOUT_S = 5.0
_FLUSH_TIMEOUT_S = 86_400  # `flush` insists on one


class Connection:
    """A connection to one of `host`'s servers. Each operation opens it, if it is not open.

    `host` is one or more URLs with commas between. They are tried in turn from number
    `first_server`, and after them any other servers that the cluster has named.
    """

    def __init__(
        self,
        host: str | None = None,
        login: Login | None = None,
        *,
        timeout_s: float = TIMEOUT_S,
        first_server: int = 0,
        on_connect: OnConnect | None = None,
    ) -> None:
        urls = hosts.split(host)
        first_server %= len(urls)
        self._urls = urls[first_server:] + urls[:first_server]
        self._is_malformed = hosts.without_logins(",".join(urls)) == hosts.MALFORMED
        self._login = login or Login.from_environment()
        self._timeout_s = timeout_s
        self._on_connect = on_connect or (lambda server, seconds, error: None)
        self._session: Session | None = None
        self._opening = Semaphore()

    def publish(
        self, subject: str, data: bytes = b"", *, headers: Mapping[str, str] | None = None
    ) -> PubAck:
        """Publish to a stream, and wait for its ack."""
        _check_subject(subject)
        fields = _copy(headers)
        session = self._open()
        return session.run(
            lambda _: session.jetstream.publish(subject, data, headers=fields), self._timeout_s
        )

    def publish_core(
        self, subject: str, data: bytes = b"", *, headers: Mapping[str, str] | None = None
    ) -> None:
        """Publish with no ack, and wait until the server has read the message."""
        _check_subject(subject)

        async def publish(client: Client) -> None:
            await client.publish(subject, data, headers=_copy(headers))
            while client.pending_data_size and client.is_connected:
                await asyncio.sleep(0)  # or the ping of `flush` would overtake the message
            await client.flush(_FLUSH_TIMEOUT_S)

        self.run(publish)

    def append(
        self,
        stream: str,
        events: Sequence[Event],
        *,
        aggregate: str | None = None,
        expected_version: int | None = None,
        id: str | None = None,
    ) -> Appended:
        """Store events as one atomic batch, as `jetray.client.Stream.append` does."""
        session = self._open()
        return session.run(
            lambda _: session.stream(stream).append(
                events, aggregate=aggregate, expected_version=expected_version, id=id
            ),
            self._timeout_s,
        )

    def request(
        self, subject: str, data: bytes = b"", *, headers: Mapping[str, str] | None = None
    ) -> Msg:
        """Send a request, and return its reply."""
        _check_subject(subject)
        fields = _copy(headers)
        return self.run(lambda client: client.request(subject, data, NO_TIMEOUT, headers=fields))

    def fetch(self, stream: str, consumer: str, batch: int = 1) -> list[Msg]:
        """Return up to `batch` of the messages that a pull consumer has now. It may have none."""
        _check_names(stream, consumer)
        if batch < 1:
            raise ValueError("batch must be 1 or more")
        session = self._open()
        return session.run(lambda _: session.pulls.ready(stream, consumer, batch), self._timeout_s)

    def wait_for_message(self, stream: str, consumer: str, wait_s: float) -> list[Msg]:
        """Return a pull consumer's next message, or none if it does not come within `wait_s`."""
        _check_names(stream, consumer)
        if wait_s <= 0:
            return []
        session = self._open()
        return session.run(
            lambda _: session.pulls.next(stream, consumer, wait_s), wait_s + self._timeout_s
        )

    def ack(self, messages: Sequence[Msg]) -> None:
        """Ack fetched messages, and wait until the server has confirmed each."""
        self._answer(messages, Msg.Ack.Ack)

    def nak(self, messages: Sequence[Msg], delay_s: float = 0) -> None:
        """Have fetched messages delivered again, and wait until the server has confirmed each."""
        delay = json.dumps({"delay": int(delay_s * 1e9)}).encode()
        self._answer(messages, b"%b %b" % (Msg.Ack.Nak, delay) if delay_s else Msg.Ack.Nak)

    def run(self, operation: Callable[[Client], Awaitable[T]], timeout_s: float | None = None) -> T:
        """Call an async function with the connected nats-py client, and return its result."""
        return self._open().run(operation, timeout_s or self._timeout_s)

    def connect(self) -> None:
        """Connect now, and not within the next operation. Raises `CannotConnect`."""
        self._open()

    def close(self) -> None:
        """Disconnect, without waiting. A later operation connects again."""
        if self._session:
            self._session.close()
            self._session = None

    def _answer(self, messages: Sequence[Msg], answer: bytes) -> None:
        async def send(client: Client) -> None:
            requests = (client.request(each.reply, answer, NO_TIMEOUT) for each in messages)
            for outcome in await asyncio.gather(*requests, return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome

        if messages:
            self.run(send)

    def _open(self) -> Session:
        if self._session and self._session.client.is_connected:
            return self._session
        with self._opening:
            if not (self._session and self._session.client.is_connected):
                self._session = self._connect()
            return self._session

    def _connect(self) -> Session:
        if self._is_malformed:
            raise CannotConnect(MALFORMED_URL)
        if self._session:
            self._session.close()
        errors = set()
        for url, tls_hostname in self._servers().items():
            session, server = Session(self._timeout_s, tls_hostname), hosts.without_logins(url)
            start_s = time.perf_counter()
            try:
                session.open(self._login, url, self._timeout_s)
            except (CannotConnect, TimeoutError) as cause:
                why = f"cannot connect to {server}: {cause}"
                error = cause if isinstance(cause, CannotConnect) else CannotConnect(why)
                errors.add(str(error))
                self._on_connect(server, time.perf_counter() - start_s, error)
            else:
                self._on_connect(server, time.perf_counter() - start_s, None)
                return session
        raise CannotConnect("; ".join(sorted(errors)))

    def _servers(self) -> dict[str, str | None]:
        """Return the URLs to try, each with the name on its certificate if that is another."""
        servers: dict[str, str | None] = dict.fromkeys(self._urls)
        if self._session:
            # A cluster names its servers by address. They share the given URL's login and name.
            given = urlsplit(self._urls[0])
            login = "".join(given.netloc.rpartition("@")[:2])
            for named in self._session.client.servers:
                url = f"{given.scheme}://{login}{named.netloc.rpartition('@')[2]}"
                servers.setdefault(url, given.hostname)
        return servers


def _copy(headers: Mapping[str, str] | None) -> dict[str, str] | None:
    if not headers:
        return None
    for name, value in headers.items():
        check_header(name, value)
    return dict(headers)


def _check_subject(subject: str) -> None:
    if not is_valid_literal(subject.encode()):
        raise ValueError("the subject has a wildcard, white space or an empty token")


def _check_names(stream: str, consumer: str) -> None:
    if not all(is_valid_literal(name.encode()) and "." not in name for name in (stream, consumer)):
        raise ValueError("the name of a stream or a consumer is one token, with no wildcard")
