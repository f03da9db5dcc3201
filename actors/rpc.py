"""Requests over the links between actors, for callers that await the response.

Every request ends, with its response or with None: at its timeout, or when its link breaks.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from msgspec import msgpack

from jetray.actors import control
from jetray.actors.limits import STATUS_TIMEOUT_S
from jetray.link.transport import LinkTransport
from jetray.wire.envelope import Address, Channel, Envelope
from jetray.wire.gateway import ApiRequest
from jetray.wire.pending_requests import PendingRequests

T = TypeVar("T")
RequestFactory = Callable[[int], control.Control]  # builds a request from its id


class _Pending(NamedTuple):
    actor: Address | None  # None if the request went to several
    response: asyncio.Future[Any]

    def finish(self, result: object = None) -> None:
        if not self.response.done():  # it is cancelled if its caller was
            self.response.set_result(result)


class RpcClient:
    """Sends requests, and matches each response to the coroutine that awaits it."""

    def __init__(self, transport: LinkTransport) -> None:
        self._transport = transport
        self._loop = asyncio.get_running_loop()
        self._pending = PendingRequests[_Pending](self._loop.call_later, _Pending.finish)

    async def request(
        self, actor: Address | None, build: RequestFactory, kind: type[T], timeout_s: float
    ) -> T | None:
        """Send a control request, and await a response of the type `kind`.

        Returns None if there is no actor, its link breaks, or no such response comes in time.
        """
        if actor is None:
            return None
        pending = _Pending(actor, self._loop.create_future())
        control.send(self._transport, build(self._pending.add(pending, timeout_s)), actor)
        result = await pending.response
        return result if isinstance(result, kind) else None

    async def request_meta(self, replicas: Sequence[Address], action: str, body: bytes) -> str:
        """Send an API request to every meta replica. Returns the leader's JSON, or "" if none."""
        pending = _Pending(None, self._loop.create_future())
        id_ = self._pending.add(pending, STATUS_TIMEOUT_S)
        data = msgpack.encode(ApiRequest(id_, action, "", [], body))
        for replica in replicas:
            self._transport.send(Envelope(replica, self._transport.actor, Channel.CLIENT, data))
        return (await pending.response or b"").decode()

    def on_response(self, id_: int, result: object) -> None:
        """Finish a request. A result of None, from a replica that does not lead, is ignored."""
        if result is not None and (pending := self._pending.pop(id_)):
            pending.finish(result)

    def on_link_down(self, actor: Address) -> None:
        for pending in self._pending.pop_all(lambda pending: pending.actor == actor):
            pending.finish()
