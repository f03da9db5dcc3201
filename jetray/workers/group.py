"""A pool's connection to its group, and the requests that it makes of it."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeVar

import nats.errors
from msgspec import Struct, json
from nats.aio.client import Client
from nats.aio.msg import Msg

from jetray.login import CannotConnect
from jetray.protocol.errors import ErrorBody
from jetray.workers.settings import Settings, WorkerError

REQUEST_S = 5.0

T = TypeVar("T")

_log = logging.getLogger(__name__)


class Unanswered(WorkerError):
    """There is no leader or no connection just now."""


class Load(Struct):
    ready_keys: int
    leased_keys: int


class _Config(Struct):
    ack_wait: int
    backoff: list[int] = []
    max_batch: int = 0
    max_expires: int = 0


class _Info(Struct):
    config: _Config


class _Outcome(Struct):
    error: ErrorBody | None = None


class Terms(Struct, frozen=True):
    """What the group's config asks of a member."""

    ack_wait_s: float  # the shortest that any delivery gets
    max_batch: int  # 0 if there is no limit
    max_expires_s: float


class _Client(Client):
    """nats-py stops reading at a subject that is not UTF-8, which would hold up every other key."""

    def _build_message(
        self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: dict[str, str] | None
    ) -> Msg:
        return Msg(self, subject.decode(errors="surrogateescape"), reply.decode(), data, headers)


class Group:
    def __init__(self, client: Client, settings: Settings) -> None:
        self.client = client
        self._names = f"{settings.stream}.{settings.group}"
        self.pull_subject = f"$JS.API.CONSUMER.MSG.NEXT.{self._names}"

    async def load(self) -> Load:
        return await self._ask("$JETRAY.GROUP.INFO", Load)

    async def terms(self) -> Terms:
        config = (await self._ask("$JS.API.CONSUMER.INFO", _Info)).config
        ack_wait_s = min([config.ack_wait, *config.backoff]) / 1e9
        return Terms(ack_wait_s, config.max_batch, config.max_expires / 1e9)

    async def evict(self, member: str) -> None:
        """End the leases of a member whose handlers are known to have stopped."""
        await self._ask("$JETRAY.GROUP.EVICT", _Outcome, json.encode({"member": member}))

    async def _ask(self, prefix: str, kind: type[T], body: bytes = b"") -> T:
        try:
            reply = await self.client.request(f"{prefix}.{self._names}", body, REQUEST_S)
        except nats.errors.Error as error:
            raise Unanswered(f"group {self._names} does not answer: {error}") from None
        if problem := json.decode(reply.data, type=_Outcome).error:
            failure = Unanswered if problem.code >= 500 else WorkerError
            raise failure(f"group {self._names}: {problem.description}")
        return json.decode(reply.data, type=kind)


@asynccontextmanager
async def connect(settings: Settings, name: str) -> AsyncIterator[Group]:
    """Fails at once if no server can be reached. Later it reconnects for as long as it takes."""
    client = _Client()

    def note(error: Exception) -> None:
        if client.is_reconnecting:
            _log.warning("%s is reconnecting: %s", name, error)

    try:
        await settings.login.connect(client, settings.servers, name, note)
    except CannotConnect as error:
        raise WorkerError(str(error)) from None
    client.options.update(max_reconnect_attempts=-1, reconnect_time_wait=0.5)
    try:
        yield Group(client, settings)
    finally:
        await client.close()
