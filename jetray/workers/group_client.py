"""A pool's or a worker's NATS connection, and the requests that it makes of its group.

Answers and renewals are sent again until the server confirms them, or their time runs out.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeVar

import nats.errors
from msgspec import Struct, json
from nats.aio.client import Client
from nats.aio.msg import Msg

from jetray.login import CannotConnect
from jetray.nats_compat import LenientClient
from jetray.protocol.api import group_api
from jetray.protocol.api.errors import ErrorBody
from jetray.protocol.headers import parse, status_of
from jetray.terminal import plain
from jetray.workers.settings import Settings, WorkerError

REQUEST_S = 5.0
ANSWER_S = 1.0  # for the reply to an answer or a renewal, before it is sent again
PAUSE_S = 0.25  # after a request is refused, or finds no leader

T = TypeVar("T")

_log = logging.getLogger(__name__)


class GroupUnavailable(WorkerError):
    """The group has no leader, or there is no connection, just now."""


class GroupLoad(Struct):
    """The part of the response to `$JETRAY.GROUP.INFO` that a pool is sized by."""

    ready_keys: int
    leased_keys: int
    members: list[group_api.MemberInfo]

    def keys_to_serve(self, concurrency: int) -> int:
        """Return how many keys the pool needs room for.

        A member that is handling a suspect has no room to spare, so its free slots count as keys.
        """
        unusable = sum(concurrency - each.leases for each in self.members if each.isolating)
        return self.ready_keys + self.leased_keys + unusable


class _Config(Struct):
    ack_wait: int
    backoff: list[int] = []
    max_batch: int = 0
    max_expires: int = 0


class _Info(Struct):
    config: _Config


class _Response(Struct):
    error: ErrorBody | None = None


class GroupConfig(Struct, frozen=True):
    """What the group's consumer config means for a member."""

    lease_s: float  # the shortest that any delivery gets
    max_batch: int  # 0 if there is no limit
    max_expires_s: float

    @property
    def renew_s(self) -> float:
        """The age at which a lease is renewed. It holds even if `ack_wait` is lowered later."""
        return group_api.MIN_SUPERVISED_LEASE_S / 4

    @property
    def fresh_s(self) -> float:
        """The age up to which a handler may start without a renewal."""
        return group_api.MIN_SUPERVISED_LEASE_S / 3


class _Client(LenientClient):
    """Reads any subject and headers, so that one odd message does not hold up every other key."""

    def decode_headers(self, block: bytes) -> dict[str, str]:
        fields = parse(block)
        if status := status_of(block):
            fields += [(b"Status", b"%d" % status[0]), (b"Description", status[1])]
        return {
            name.decode(errors="replace").strip(): value.decode(errors="replace")
            for name, value in fields
        }


class GroupClient:
    """Makes the requests of a pool, a member or a watchdog to one message group."""

    def __init__(self, client: Client, settings: Settings) -> None:
        self.client = client
        self._names = f"{settings.stream}.{settings.group}"
        self.pull_subject = f"$JS.API.CONSUMER.MSG.NEXT.{self._names}"

    async def load(self) -> GroupLoad:
        return await self._request("$JETRAY.GROUP.INFO", GroupLoad)

    async def config(self) -> GroupConfig:
        config = (await self._request("$JS.API.CONSUMER.INFO", _Info)).config
        ack_wait_s = min([config.ack_wait, *config.backoff]) / 1e9
        lease_s = max(ack_wait_s, group_api.MIN_SUPERVISED_LEASE_S)
        return GroupConfig(lease_s, config.max_batch, config.max_expires / 1e9)

    async def evict(self, member: str) -> None:
        """End the leases of a member whose handlers are known to have stopped."""
        await self._request("$JETRAY.GROUP.EVICT", _Response, json.encode({"member": member}))

    async def answer(self, reply: str, answer: bytes, within_s: float) -> None:
        """Send a delivery's ack, nak or term until it is confirmed. Raises `TimeoutError`."""
        await self._request_until_answered(reply, answer, within_s)

    async def renew(
        self, reply: str, renewal: group_api.LeaseRenewal, within_s: float
    ) -> float | None:
        """Renew a lease. Returns when the renewal was sent, or None if the lease has ended.

        Raises `TimeoutError` if the server says neither.
        """
        sent_s, response = await self._request_until_answered(
            reply, b"+WPI " + json.encode(renewal), within_s
        )
        return sent_s if (response.headers or {}).get("Status") == "200" else None

    async def _request_until_answered(
        self, subject: str, body: bytes, within_s: float
    ) -> tuple[float, Msg]:
        """Return when a request was last sent, and its response. Each try waits longer."""
        wait_s = ANSWER_S
        end_s = time.monotonic() + within_s
        while (sent_s := time.monotonic()) < end_s:
            try:
                return sent_s, await self.client.request(subject, body, wait_s)
            except nats.errors.TimeoutError:
                wait_s = min(2 * wait_s, REQUEST_S)
            except nats.errors.Error:
                await asyncio.sleep(PAUSE_S)
        raise TimeoutError

    async def _request(self, prefix: str, kind: type[T], body: bytes = b"") -> T:
        try:
            reply = await self.client.request(f"{prefix}.{self._names}", body, REQUEST_S)
        except nats.errors.Error as error:
            raise GroupUnavailable(f"group {self._names} does not answer: {error}") from None
        if problem := json.decode(reply.data, type=_Response).error:
            failure = GroupUnavailable if problem.code >= 500 else WorkerError
            raise failure(f"group {self._names}: {problem.description}")
        return json.decode(reply.data, type=kind)


@asynccontextmanager
async def connect(settings: Settings, name: str) -> AsyncIterator[GroupClient]:
    """Connect, or fail at once if no server can be reached. Reconnects are unlimited."""
    client = _Client()

    def note(error: Exception) -> None:
        if client.is_reconnecting:
            _log.warning("%s is reconnecting: %s", plain(name), error)

    try:
        await settings.login.connect(client, settings.servers, name, note)
    except CannotConnect as error:
        raise WorkerError(str(error)) from None
    client.options.update(max_reconnect_attempts=-1, reconnect_time_wait=0.5)
    try:
        yield GroupClient(client, settings)
    finally:
        await client.close()
