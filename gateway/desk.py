"""The contract between the gateway and the JetStream API's dispatch."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Protocol

from msgspec import Struct

from jetray.gateway.clients import Clients
from jetray.gateway.limits import REQUEST_TIMEOUT_S
from jetray.gateway.permissions import Permit
from jetray.gateway.routes import RouteTable
from jetray.gateway.settings import GatewayStatus
from jetray.protocol.letters import Address, Letter, Post
from jetray.protocol.traffic import Quota


class Call(Struct, frozen=True, gc=False):
    """A client's message on one of `router.CALL_PREFIXES`, but for pulls and events."""

    account: str
    client: int
    subject: bytes
    reply: bytes  # may be empty
    header: bytes
    body: bytes
    permit: Permit | None = None  # of a user with limited permissions


class Unanswered(Exception):
    """A request's link broke, or its time ran out. It may have been acted on."""


class Desk(Protocol):
    """What the gateway does for the API."""

    @property
    def address(self) -> Address: ...

    @property
    def post(self) -> Post: ...

    @property
    def routes(self) -> RouteTable: ...

    @property
    def clients(self) -> Clients: ...

    def status(self) -> GatewayStatus: ...

    def ask(
        self,
        to: str | Address,
        action: str,
        account: str,
        names: list[str],
        body: bytes,
        timeout_s: float = REQUEST_TIMEOUT_S,
    ) -> asyncio.Future[bytes | None]:
        """Send a `Request`, before returning, to a group's leader or to one replica.

        The result is None if it was not acted on: no leader is known, or the replica does not lead.
        The future may raise `Unanswered`.
        """

    async def everywhere(self, group: str, revision: int | None, timeout_s: float) -> bool:
        """Wait until the group's route has at least this revision or, for None, is gone.

        True if that came about here in time. Other gateways that answer are waited for as well.
        """

    def quota(self, account: str) -> Quota:
        """`ask` puts it in every request."""

    def has_subscriber(self, account: str, subject: bytes, wildcards: bool = False) -> bool:
        """Whether a client of any gateway has subscribed to this very subject, or to a filter."""

    def publish(
        self, account: str, subject: bytes, payload: bytes, header: bytes = b"", reply: bytes = b""
    ) -> None:
        """Route a reply or an advisory to subscribers and streams. An empty subject is ignored."""

    def no_responders(self, call: Call) -> None:
        """Answer with status 503, if the client asked for those."""


class Api(Protocol):
    def handle(self, call: Call) -> Coroutine[object, object, None] | None:
        """Start on a call, and return what remains to be done, which the gateway runs.

        A request that is sent before this returns keeps its place among the client's publishes.
        """

    def deliver(self, letter: Letter) -> None:
        """A letter on any channel but `TRAFFIC` and `GATEWAY`."""

    def link_changed(self, actor: Address, up: bool) -> None: ...


ApiFactory = Callable[[Desk], Api]
