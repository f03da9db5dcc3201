"""Requests over the links between actors, for callers that await the response.

Every request ends, with its response or with None: at its timeout, or when its link breaks.
"""

import asyncio
from collections.abc import Callable
from itertools import count
from typing import Any, TypeVar

from jetray.actors.control import Control, ControlResponse, StatusRequest, send
from jetray.link.transport import LinkTransport
from jetray.wire.envelope import Address

T = TypeVar("T")


class ControlRpc:
    """Sends requests, and matches each response to the coroutine that awaits it."""

    def __init__(self, transport: LinkTransport) -> None:
        self._transport = transport
        self._ids = count()
        self._open: dict[int, tuple[Address, asyncio.Future[Any]]] = {}

    async def request_status(
        self, actor: Address, kind: type[T], timeout_s: float, cluster: bool = False
    ) -> T | None:
        return await self.request(
            actor, lambda number: StatusRequest(number, cluster), kind, timeout_s
        )

    async def request(
        self, actor: Address, question: Callable[[int], Control], kind: type[T], timeout_s: float
    ) -> T | None:
        """Send the request that is built from an id, and await a response of the type `kind`.

        Returns None if the link breaks, or no such response comes in time.
        """
        number, answer = next(self._ids), asyncio.get_running_loop().create_future()
        self._open[number] = actor, answer
        send(self._transport, question(number), actor)
        try:
            await asyncio.wait([answer], timeout=timeout_s)
        finally:
            self._open.pop(number, None)
        status = answer.result() if answer.done() else None
        return status if isinstance(status, kind) else None

    def on_response(self, answer: ControlResponse) -> None:
        if answer.id in self._open:
            self._open.pop(answer.id)[1].set_result(answer.result)

    def on_link_down(self, actor: Address) -> None:
        for number in [number for number, (asked, _) in self._open.items() if asked == actor]:
            self._open.pop(number)[1].set_result(None)
