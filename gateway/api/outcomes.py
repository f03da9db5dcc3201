"""Finds out what became of a change that is slow, or whose leader was lost before it answered.

Once a change may have been taken, its client is never told that JetStream is unavailable.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from jetray.gateway.api.limits import RESENDS, RETRY_S, SLOW_CALL_S
from jetray.protocol.api import errors
from jetray.protocol.api.errors import ApiError, ErrorType
from jetray.wire.api_bodies import AssetLocation, ConsumerLocation

T = TypeVar("T")
Ask = Callable[[], Awaitable[T]]
NOT_FOUND = errors.STREAM_NOT_FOUND, errors.CONSUMER_NOT_FOUND


class Resender:
    """Sends a change of a stream or consumer again, to the successor of a leader that was lost.

    It does not once this gateway has a later change of the same one, which it might undo.
    """

    def __init__(self) -> None:
        self._latest: dict[tuple[str, ...], object] = {}  # the change under way, by its names

    async def outcome(self, names: tuple[str, ...], sent: Awaitable[T], again: Ask[T] | None) -> T:
        """Await a change's response. `again` must be safe even if the change was carried out."""
        self._latest[names] = sent
        try:
            for resends in range(RESENDS + 1):
                try:
                    return await (again() if resends and again else sent)
                except ApiError as error:
                    if resends and has_type(error, errors.CLUSTER_UNAVAILABLE):
                        break
                    if not has_type(error, errors.OUTCOME_UNKNOWN):
                        raise
                if again is None or self._latest.get(names) is not sent:
                    break
            raise errors.OUTCOME_UNKNOWN()
        finally:
            if self._latest.get(names) is sent:
                del self._latest[names]


async def once_available(ask: Ask[T]) -> T:
    """Ask for the effect of a change that has been taken, until a leader can show it."""
    loop = asyncio.get_running_loop()
    deadline_s = loop.time() + SLOW_CALL_S
    while loop.time() < deadline_s:
        try:
            return await ask()
        except ApiError as error:
            if not has_type(error, errors.CLUSTER_UNAVAILABLE):
                raise
        await asyncio.sleep(RETRY_S)
    raise errors.OUTCOME_UNKNOWN()


async def is_gone(raft_group: str, lookup: Awaitable[AssetLocation | ConsumerLocation]) -> bool:
    """Whether a lookup by name no longer finds this Raft group."""
    try:
        return (await lookup).raft_group != raft_group
    except ApiError as error:
        if not has_type(error, *NOT_FOUND):
            raise
        return True


def has_type(error: ApiError, *types: ErrorType) -> bool:
    return any(error.body.err_code == each.err_code for each in types)
