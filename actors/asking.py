"""Questions about status that wait for their answers."""

import asyncio
from collections.abc import Callable
from itertools import count
from typing import Any, TypeVar

from jetray.actors.control import Answer, Ask, Control, tell
from jetray.link.post import LinkPost
from jetray.protocol.letters import Address

T = TypeVar("T")


class Asking:
    def __init__(self, post: LinkPost) -> None:
        self._post = post
        self._ids = count()
        self._open: dict[int, tuple[Address, asyncio.Future[Any]]] = {}

    async def ask(
        self, actor: Address, kind: type[T], timeout_s: float, cluster: bool = False
    ) -> T | None:
        return await self.put(actor, lambda number: Ask(number, cluster), kind, timeout_s)

    async def put(
        self, actor: Address, question: Callable[[int], Control], kind: type[T], timeout_s: float
    ) -> T | None:
        """None if the link breaks, or no answer comes in time."""
        number, answer = next(self._ids), asyncio.get_running_loop().create_future()
        self._open[number] = actor, answer
        tell(self._post, question(number), actor)
        try:
            await asyncio.wait([answer], timeout=timeout_s)
        finally:
            self._open.pop(number, None)
        status = answer.result() if answer.done() else None
        return status if isinstance(status, kind) else None

    def answered(self, answer: Answer) -> None:
        if answer.id in self._open:
            self._open.pop(answer.id)[1].set_result(answer.status)

    def link_lost(self, actor: Address) -> None:
        for number in [number for number, (asked, _) in self._open.items() if asked == actor]:
            self._open.pop(number)[1].set_result(None)
