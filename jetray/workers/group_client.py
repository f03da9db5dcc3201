"""A pool's or a worker's NATS connection, and the requests that it makes of its group.

Answers and renewals are sent again until the server confirms them, or their time runs out.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import count
from typing import TypeVar

import nats.errors
from msgspec import Struct, json

from jetray.login import CannotConnect
from jetray.nats_compat import LenientClient
from jetray.protocol.api import group_api
from jetray.protocol.api.errors import ErrorReply
from jetray.protocol.api.group_api import LeaseRenewal
from jetray.protocol.headers import parse, status_of
from jetray.terminal import plain
from jetray.workers.settings import Settings, UnusableHandler, WorkerError

REQUEST_S = 5.0
ANSWER_S = 1.0  # for the reply to an answer or a renewal, before it is sent again
PAUSE_S = 0.25  # after a request is refused, or finds no leader

T = TypeVar("T")

_log = logging.getLogger(__name__)


class GroupUnavailable(WorkerError):
    """The group has no leader, or there is no connection, just now."""


class GroupLoad(Struct):
    """The part of the response to `$JETRAY.GROUP.INFO` that a pool is sized by.

    On a plain consumer, each message counts as a key.
    """

    ready_keys: int
    leased_keys: int
    members: list[group_api.MemberInfo]
    paused: bool = False

    def keys_to_serve(self, keys_per_worker: int) -> int:
        """Return how many keys the pool needs room for.

        A member that is handling a suspect has no room to spare, so its free slots count as keys.
        """
        isolating = (each for each in self.members if each.isolating)
        unusable = sum(max(keys_per_worker - each.leases, 0) for each in isolating)
        return (0 if self.paused else self.ready_keys) + self.leased_keys + unusable


class Reply(Struct, gc=False):
    """The message that answers a request."""

    data: bytes
    headers: dict[str, str]


class GroupConfig(Struct, frozen=True):
    """The part of the group's consumer config that a member needs. Durations are in nanoseconds."""

    ack_wait: int
    backoff: tuple[int, ...] = ()
    max_batch: int = 0  # 0 if there is no limit, as for `max_expires`
    max_expires: int = 0
    max_ack_pending: int = 0  # not positive if there is no limit
    ack_policy: str = "explicit"
    deliver_subject: str = ""
    priority_groups: tuple[str, ...] = ()
    metadata: dict[str, str] = {}

    @property
    def is_group(self) -> bool:
        return group_api.KEY in self.metadata

    @property
    def has_state(self) -> bool:
        return self.metadata.get(group_api.STATE) == "true"

    @property
    def lease_s(self) -> float:
        """The shortest lease that any delivery gets."""
        ack_wait_s = min([self.ack_wait, *self.backoff]) / 1e9
        return max(ack_wait_s, group_api.MIN_SUPERVISED_LEASE_S if self.is_group else 0)

    @property
    def renew_s(self) -> float:
        """The age at which a lease is renewed. In a group, it holds if `ack_wait` is lowered."""
        return min(self.lease_s, group_api.MIN_SUPERVISED_LEASE_S) / 4

    @property
    def fresh_s(self) -> float:
        """The age up to which a handler may start without a renewal."""
        return group_api.MIN_SUPERVISED_LEASE_S / 3 if self.is_group else math.inf

    @property
    def problem(self) -> str:
        """Why no pool can serve the consumer, or else an empty string."""
        if self.deliver_subject:
            return "it is a push consumer"
        if self.ack_policy != "explicit":
            return f"its ack_policy is {self.ack_policy}, not explicit"
        return "it has priority groups" if self.priority_groups else ""


class _Info(Struct):
    config: GroupConfig
    num_pending: int = 0
    num_ack_pending: int = 0
    paused: bool = False

    @property
    def load(self) -> GroupLoad:
        """A plain consumer's load. Pending messages count, since some may await redelivery."""
        ready = self.num_pending
        if (most := self.config.max_ack_pending) > 0:
            ready = min(ready, max(most - self.num_ack_pending, 0))
        return GroupLoad(ready + self.num_ack_pending, 0, [], self.paused)


class _Client(LenientClient):
    """Reads any subject and headers, so that one odd message does not hold up every other key."""

    _last: tuple[bytes, dict[str, str]] = b"", {}

    def decode_headers(self, block: bytes) -> dict[str, str]:
        if block != self._last[0]:  # the messages of a run often have the same
            fields = parse(block)
            if status := status_of(block):
                fields += [(b"Status", b"%d" % status[0]), (b"Description", status[1])]
            headers = {
                name.strip().decode(errors="replace"): value.decode(errors="replace")
                for name, value in fields
            }
            self._last = block, headers
        return self._last[1].copy()


class GroupClient:
    """Makes the requests of a pool, a member or a watchdog to one group or plain consumer."""

    def __init__(self, client: LenientClient, settings: Settings, name: str) -> None:
        self.client = client
        self.settings = settings
        self.name = name  # of the connection; a member's is its name in the group
        self._names = f"{settings.stream}.{settings.group}"
        self._is_group = False  # as the last consumer info said
        self._inbox = client.new_inbox()
        self._request_numbers = count()
        self._responses: dict[str, asyncio.Future[Reply | None]] = {}  # by inbox
        self.pull_subject = f"$JS.API.CONSUMER.MSG.NEXT.{self._names}"

    async def listen(self) -> None:
        """Subscribe to the responses to `request`."""
        await self.client.subscribe_directly(f"{self._inbox}.*", self._on_response)

    async def load(self) -> GroupLoad:
        if not self._is_group:
            info = await self._info()
            if not info.config.is_group:
                return info.load
        return await self.call("$JETRAY.GROUP.INFO", GroupLoad)

    async def config(self) -> GroupConfig:
        return (await self._info()).config

    async def evict(self, member: str) -> None:
        """End the leases of a member whose handlers are known to have stopped.

        A plain consumer does not know its members, so their messages wait for `ack_wait`.
        """
        if self._is_group or (await self.config()).is_group:
            await self.call("$JETRAY.GROUP.EVICT", ErrorReply, json.encode({"member": member}))

    async def renew(
        self, reply: str, renewal: LeaseRenewal | None, within_s: float
    ) -> float | None:
        """Renew a lease. Returns when the renewal was sent, or None if the lease has ended.

        Raises `TimeoutError` if the server says neither. A plain consumer takes no `renewal`, and
        never says that a lease has ended.
        """
        if renewal is None:
            return (await self.answer(reply, b"+WPI", within_s))[0]
        sent_s, response = await self.answer(reply, b"+WPI " + json.encode(renewal), within_s)
        return sent_s if response.headers.get("Status") == "200" else None

    async def request(self, subject: str, body: bytes, timeout_s: float) -> Reply:
        """Do as `Client.request` does. This avoids its random inbox and its `wait_for`."""
        loop, inbox = asyncio.get_running_loop(), f"{self._inbox}.{next(self._request_numbers)}"
        response = self._responses[inbox] = loop.create_future()
        timer = loop.call_later(timeout_s, _resolve, response, None)
        try:
            await self.client.publish(subject, body, inbox)
            message: Reply | None = await response
        finally:
            timer.cancel()
            del self._responses[inbox]
        if message is None:
            raise nats.errors.TimeoutError
        if message.headers.get("Status") == "503":
            raise nats.errors.NoRespondersError
        return message

    async def answer(self, reply: str, body: bytes, within_s: float) -> tuple[float, Reply]:
        """Send an ack, nak, term or renewal until it is confirmed. Each try waits longer.

        Returns when it was last sent, and the response. Raises `TimeoutError`.
        """
        wait_s, end_s = ANSWER_S, time.monotonic() + within_s
        while (sent_s := time.monotonic()) < end_s:
            try:
                return sent_s, await self.request(reply, body, wait_s)
            except nats.errors.TimeoutError:
                wait_s = min(2 * wait_s, REQUEST_S)
            except nats.errors.Error:
                await asyncio.sleep(PAUSE_S)
        raise TimeoutError

    def _on_response(self, subject: str, reply: str, data: bytes, headers: dict[str, str]) -> None:
        if response := self._responses.get(subject):
            _resolve(response, Reply(data, headers))

    async def _info(self) -> _Info:
        info = await self.call("$JS.API.CONSUMER.INFO", _Info)
        if problem := info.config.problem:
            raise UnusableHandler(f"a pool cannot serve the consumer {self._names}: {problem}")
        self._is_group = info.config.is_group
        return info

    async def call(self, prefix: str, kind: type[T], body: bytes = b"") -> T:
        """Make an API call about the group, and decode its response. Raises `WorkerError`."""
        try:
            reply = await self.request(f"{prefix}.{self._names}", body, REQUEST_S)
        except nats.errors.Error as error:
            raise GroupUnavailable(f"group {self._names} does not answer: {error}") from None
        if problem := json.decode(reply.data, type=ErrorReply).error:
            failure = GroupUnavailable if problem.code >= 500 else WorkerError
            raise failure(f"group {self._names}: {problem.description}")
        return json.decode(reply.data, type=kind)


def _resolve(response: asyncio.Future[Reply | None], message: Reply | None) -> None:
    if not response.done():
        response.set_result(message)


@asynccontextmanager
async def connect(settings: Settings, name: str) -> AsyncIterator[GroupClient]:
    """Connect, or fail at once if no server can be reached. Reconnects are unlimited."""
    client, logged = _Client(), set[tuple[int, str]]()

    def on_error(error: Exception) -> None:
        if client.is_reconnecting:
            outage = client.stats["reconnects"]
            if (outage, str(error)) not in logged:
                logged.difference_update([each for each in logged if each[0] != outage])
                logged.add((outage, str(error)))
                _log.warning("%s is reconnecting: %s", plain(name), error)
        elif client.is_connected:  # such as a subject that the login may not use
            _log.warning("the connection of %s reports: %s", plain(name), plain(str(error)))

    try:
        await settings.login.connect(client, settings.servers, name, on_error)
    except CannotConnect as error:
        raise WorkerError(str(error)) from None
    client.options.update(max_reconnect_attempts=-1, reconnect_time_wait=0.5)
    try:
        group = GroupClient(client, settings, name)
        await group.listen()
        yield group
    finally:
        await client.close()
