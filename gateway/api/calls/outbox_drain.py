"""Drains the outboxes of groups with state before they, or their stream, are deleted.

Whoever decides a deletion knows which groups have state, with or without their leaders. It deletes
none of them unless the request names it as drained. So an ordinary deletion takes one request, and
no path can skip the drain.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from jetray.consumer.api.state_calls import StateCalls
from jetray.consumer.limits import OUTBOX_CLOSED_S
from jetray.gateway.api.context import ApiContext
from jetray.gateway.api.leader_client import map_concurrently
from jetray.gateway.api.limits import DRAIN_S, RETRY_S, SHORTEST_DRAIN_S
from jetray.gateway.api.outcomes import NOT_FOUND, has_type
from jetray.gateway.api.replica_client import Query
from jetray.protocol.api.deletion import FORCED, NOT_DRAINED
from jetray.protocol.api.errors import ApiError
from jetray.protocol.api.state_api import OutboxInfo, TargetInfo
from jetray.wire.api_call import ApiCall

T = TypeVar("T")


def delete_once_drained(
    api: ApiContext,
    call: Query,
    send: Callable[[Query], Awaitable[T]],
    undrained: Callable[[T], dict[str, str]],
) -> Awaitable[T]:
    """Send a deletion now, and again once the groups that its response names are drained."""
    loop, first = asyncio.get_running_loop(), send(call)
    deadline_s = loop.time() + DRAIN_S

    async def outcome() -> T:
        response = await first
        while groups := undrained(response):
            outboxes = _Outboxes(api, call, list(groups))
            await outboxes.drain(max(deadline_s, loop.time() + SHORTEST_DRAIN_S))
            closing = asyncio.create_task(outboxes.keep_closed())
            try:
                response = await send(replace(call, names=[*call.names, *groups.values()]))
            finally:
                closing.cancel()
        return response

    return outcome()


class _Outboxes:
    """The outboxes that one deletion waits for."""

    def __init__(self, api: ApiContext, call: Query, groups: list[str]) -> None:
        self._api, self._account, self._stream = api, call.account, call.names[0]
        self._deletes_stream = len(call.names) == 1
        # The targets that each group last had outputs for, or None until it has answered.
        self._waiting: dict[str, list[TargetInfo] | None] = dict.fromkeys(groups)
        self._closed = False

    async def drain(self, deadline_s: float) -> None:
        """Close the outboxes, and wait until they are empty. Raises `NOT_DRAINED`.

        None is closed before all have answered that nothing blocks them, so a deletion that cannot
        succeed holds up no commit.
        """
        groups, is_drained = list(self._waiting), False
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline_s):
                await self._ask(StateCalls.outbox, groups)
                while not self._blocked() and not is_drained:
                    if self._closed:
                        await asyncio.sleep(RETRY_S)
                    self._closed = True
                    await self._ask(StateCalls.close, groups)
                    groups = [name for name in groups if self._waiting[name]]
                    is_drained = not groups
        if not is_drained:
            raise self._refusal(groups)

    async def keep_closed(self) -> None:
        """Close the outboxes again and again, for as long as the deletion takes."""
        while True:
            await asyncio.sleep(OUTBOX_CLOSED_S / 3)
            await self._ask(StateCalls.close, list(self._waiting))

    async def _ask(self, step: ApiCall, groups: list[str]) -> None:
        """Note each group's waiting outputs. One that has no leader is asked until it has."""

        async def ask(name: str) -> None:
            query = Query(step, self._account, [self._stream, name])
            while True:
                try:
                    info = await self._api.leaders.consumer(query, OutboxInfo)
                except ApiError as error:
                    if has_type(error, *NOT_FOUND):
                        self._waiting[name] = []
                        return
                    await asyncio.sleep(RETRY_S)
                else:
                    self._waiting[name] = list(filter(self._would_be_lost, info.targets))
                    return

        await map_concurrently(ask, groups)

    def _would_be_lost(self, target: TargetInfo) -> bool:
        return target.outputs > 0 and not (self._deletes_stream and target.stream == self._stream)

    def _targets(self) -> list[tuple[str, TargetInfo]]:
        return [(name, each) for name, targets in self._waiting.items() for each in targets or ()]

    def _blocked(self) -> list[tuple[str, TargetInfo]]:
        return [(name, each) for name, each in self._targets() if each.state == "blocked"]

    def _refusal(self, groups: list[str]) -> ApiError:
        """Name one thing that is in the way, and what to do about it."""
        if found := self._blocked() or self._targets():
            name, target = found[0]
            reason = target.reason or "they are still being sent"
            cause = f"group {name} has outputs waiting for stream {target.stream}"
            cause += f" ({target.outputs}): {reason}"
            advice = "Resume" if target.state == "blocked" else "Try again once they are stored,"
            advice += f" or drop them with `jetray group outputs {self._stream} {name}`"
        else:
            name = next((name for name in groups if self._waiting[name] is None), groups[0])
            cause = f"group {name} may have outputs waiting, and does not answer"
            advice = "If it or its stream has no leader, try again once both have one"
        closed = f" Commits with outputs wait for {OUTBOX_CLOSED_S:g} s." if self._closed else ""
        return NOT_DRAINED(
            f"{cause}. {advice}. To give the outputs up, use `jetray group delete --force`, or send"
            f" this request with the body {FORCED.decode()}.{closed}"
        )
