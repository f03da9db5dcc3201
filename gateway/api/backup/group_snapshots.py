"""The gateway's side of backing up groups with state. See `consumer/api/state_backups.py`."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from msgspec import json, msgpack

from jetray.backup.format import limits
from jetray.backup.format.archive import ArchivedConsumer
from jetray.consumer.api.state_backups import StateBackups
from jetray.gateway.api.context import ApiContext
from jetray.gateway.api.leader_client import map_concurrently
from jetray.gateway.api.limits import RETRY_S
from jetray.gateway.api.outcomes import has_type
from jetray.gateway.api.replica_client import Query, raise_if_error
from jetray.protocol.api import errors, group_api
from jetray.protocol.api.backup_api import SNAPSHOT_FAILED
from jetray.protocol.api.errors import ApiError
from jetray.wire.api_call import ApiCall, Fields
from jetray.wire.restore import RecordsPage

T = TypeVar("T")


async def from_each_consumer(ask: Callable[[str], Awaitable[T]], names: list[str]) -> dict[str, T]:
    """Return each consumer's answer, but for those that have been deleted. Raises `ApiError`."""
    answers: dict[str, T] = {}

    async def ask_one(name: str) -> None:
        try:
            answers[name] = await ask(name)
        except ApiError as error:
            if not has_type(error, errors.CONSUMER_NOT_FOUND):
                raise _failure(name, error) from None

    try:
        await map_concurrently(ask_one, names)
    except* ApiError as failures:
        raise failures.exceptions[0] from None
    return {name: answers[name] for name in names if name in answers}


class GroupSnapshots:
    """Has the groups with state of one snapshot take their cuts, and reads their records."""

    def __init__(self, api: ApiContext, account: str, stream: str, id_: str) -> None:
        self._api, self._account, self._stream, self._id = api, account, stream, id_
        self._names: list[str] = []
        self._senders: dict[str, str] = {}  # what streams call each group, by its name
        self._renewed_s = time.monotonic()

    async def prepare(self, consumers: dict[str, ArchivedConsumer]) -> list[str]:
        """Return the senders whose output positions `open` needs. Call it before the pin."""
        self._names = [
            name
            for name, each in consumers.items()
            if each.config.get("metadata", {}).get(group_api.STATE) == "true"
        ]
        answers = await self._ask_all(StateBackups.prepare, Fields)
        self._senders = {name: each["sender"] for name, each in answers.items()}
        return list(self._senders.values())

    async def open(
        self, consumers: dict[str, ArchivedConsumer], positions: Fields
    ) -> dict[str, ArchivedConsumer]:
        """Return the consumers with each group as of its cut. Call it once messages are pinned."""

        def cut_of(name: str) -> Awaitable[ArchivedConsumer]:
            position = json.encode(positions.get(self._senders[name]))
            query = self._query(StateBackups.open, name, position)
            return self._api.leaders.consumer(query, ArchivedConsumer)

        cuts = await from_each_consumer(cut_of, list(self._senders))
        deleted, self._names = set(self._names) - cuts.keys(), list(cuts)
        return {name: each for name, each in (consumers | cuts).items() if name not in deleted}

    async def renew_if_due(self) -> None:
        if self._names and time.monotonic() > self._renewed_s + limits.RENEW_S:
            self._renewed_s = time.monotonic()
            await self._ask_all(StateBackups.renew, Fields)

    async def blocks(self) -> AsyncIterator[bytes]:
        """Yield every group's records as the archive has them. A busy group gets rests."""
        for name in self._names:
            page = await self._read(name, 1)
            yield page.blocks
            while page.next_seq:
                start_s, last_seq = time.monotonic(), page.last_seq
                page = await self._read(name, page.next_seq)
                if page.last_seq != last_seq:
                    pause_s = limits.BUSY_PAUSE_FACTOR * (time.monotonic() - start_s)
                    await asyncio.sleep(min(pause_s, RETRY_S))
                yield page.blocks

    async def close(self) -> None:
        """Release the cuts. A leader that does not hear of it does so after a timeout."""
        queries = [self._query(StateBackups.close, name) for name in self._names]
        claims = map(self._api.leaders.consumer_claim, queries)
        await self._api.leaders.gather(
            [(claim.raft_group, each) for claim, each in zip(claims, queries, strict=True) if claim]
        )

    async def _read(self, name: str, from_seq: int) -> RecordsPage:
        query = self._query(StateBackups.read, name, b"%d" % from_seq)
        try:
            body = await self._api.leaders.consumer(query, bytes)
            raise_if_error(body)
        except ApiError as error:
            raise _failure(name, error) from None
        return msgpack.decode(body, type=RecordsPage)

    async def _ask_all(self, step: ApiCall, kind: type[T]) -> dict[str, T]:
        def ask(name: str) -> Awaitable[T]:
            return self._api.leaders.consumer(self._query(step, name), kind)

        return await from_each_consumer(ask, self._names)

    def _query(self, step: ApiCall, name: str, body: bytes = b"") -> Query:
        return Query(step, self._account, [self._stream, name, self._id], body)


def _failure(name: str, error: ApiError) -> ApiError:
    cause = error.body.description.removeprefix(SNAPSHOT_FAILED("").body.description)
    return SNAPSHOT_FAILED(f"consumer {name}: {cause}")
