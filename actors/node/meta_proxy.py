"""Puts an operator's request to meta from a node actor, so that it needs no gateway or login."""

import asyncio
from collections.abc import Sequence
from itertools import count

from msgspec import msgpack

from jetray.actors.limits import STATUS_TIMEOUT_S
from jetray.link.transport import LinkTransport
from jetray.wire.envelope import Address, Channel, Envelope
from jetray.wire.gateway import ApiRequest, ApiResponse


class MetaProxy:
    def __init__(self, transport: LinkTransport) -> None:
        self._transport = transport
        self._ids = count(1)
        self._open: dict[int, asyncio.Future[bytes]] = {}

    async def request(self, replicas: Sequence[Address], action: str, body: bytes) -> str:
        """The leader's JSON, or nothing. Every replica is asked, and only a leader acts."""
        number, answer = next(self._ids), asyncio.get_running_loop().create_future()
        self._open[number] = answer
        data = msgpack.encode(ApiRequest(number, action, "", [], body))
        for replica in replicas:
            self._transport.send(Envelope(replica, self._transport.actor, Channel.CLIENT, data))
        try:
            await asyncio.wait([answer], timeout=STATUS_TIMEOUT_S)
        finally:
            self._open.pop(number, None)
        return answer.result().decode() if answer.done() else ""

    def on_response(self, response: ApiResponse) -> None:
        if response.body is not None and response.id in self._open:
            self._open.pop(response.id).set_result(response.body)
