"""What Locust's users do, on stock nats-py connections.

Writes are retried through leader changes and restarts, as a careful application would, so an
outage shows as latency. Every stored message says who sent it and when.
"""

import asyncio
import json
import logging
import struct
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from loadtest.scenarios.audit import Acked, Received

EVENTS = "LOCUST_EVENTS"
JOBS = "LOCUST_JOBS"
KEYED = "LOCUST_KEYED"
WORKERS = "workers"
ECHO = "locust.echo"

ATTEMPT_S = 2
RETRY_PAUSE_S = 0.05
GIVE_UP_S = 60
ACK_WAIT_S = 5
# A consumer whose process has died is removed after this long.
INACTIVE_S = 3600
EVENTS_PER_FETCH = 256
KEYS_PER_FETCH = 8
# A group's member refuses one message in so many at first, which tempts the next to overtake it.
REFUSE_EVERY = 5
REFUSED_S = 0.1
STREAM_NOT_FOUND = 10059
# nats-server's answer to a batch that is sent again after it was stored.
BATCH_HAS_DUPLICATE = 10201

# Producer, number, batch size, and the time of sending.
STAMP = struct.Struct("!16sQId")
T = TypeVar("T")
log = logging.getLogger(__name__)


class RefusedError(nats.errors.Error):
    """JetStream answered with an error."""

    def __init__(self, error: dict[str, Any]) -> None:
        super().__init__(error.get("description"))


@dataclass(frozen=True)
class Settings:
    """The command-line options of a run."""

    urls: list[str]
    token: str | None
    replicas: int
    size_bytes: int
    batch_size: int


async def connect(settings: Settings) -> Client:
    async def note(error: Exception) -> None:
        log.debug("connection: %r", error)

    client = Client()
    async with asyncio.timeout(GIVE_UP_S):
        await client.connect(
            settings.urls,
            token=settings.token,
            error_cb=note,
            max_reconnect_attempts=-1,
            reconnect_time_wait=1,
            # A host that loses power closes no socket.
            ping_interval=2,
            max_outstanding_pings=3,
        )
    return client


async def retry(attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeat `attempt` until it succeeds, for `GIVE_UP_S` at most."""
    deadline = time.monotonic() + GIVE_UP_S
    while True:
        try:
            return await attempt()
        except (nats.errors.Error, TimeoutError):
            if time.monotonic() > deadline:
                raise
            await asyncio.sleep(RETRY_PAUSE_S)


def _decode(reply: Msg, tolerated: int = 0) -> dict[str, Any]:
    answer: dict[str, Any] = json.loads(reply.data)
    if "error" in answer and answer["error"].get("err_code") != tolerated:
        raise RefusedError(answer["error"])
    return answer


async def api(client: Client, subject: str, body: object = None, tolerated: int = 0) -> Any:
    async def attempt() -> dict[str, Any]:
        data = b"" if body is None else json.dumps(body).encode()
        return _decode(await client.request(f"$JS.API.{subject}", data, ATTEMPT_S), tolerated)

    return await retry(attempt)


async def delete_streams(client: Client) -> None:
    for name in EVENTS, JOBS, KEYED:
        await api(client, f"STREAM.DELETE.{name}", tolerated=STREAM_NOT_FOUND)


async def create_streams(client: Client, replicas: int) -> None:
    streams: dict[str, dict[str, object]] = {
        EVENTS: {"subjects": ["locust.events.>"], "allow_atomic": True},
        JOBS: {"subjects": ["locust.jobs.>"], "retention": "workqueue"},
        KEYED: {"subjects": ["locust.keyed.>"], "retention": "workqueue"},
    }
    for name, config in streams.items():
        common = {"name": name, "storage": "file", "num_replicas": replicas}
        await api(client, f"STREAM.CREATE.{name}", common | config)


class Producer:
    """Sends numbered messages, one or one batch at a time."""

    def __init__(
        self, client: Client, prefix: str, size_bytes: int, batch_size: int | None = None
    ) -> None:
        self._client = client
        self._id = uuid.uuid4()
        self._subject = f"{prefix}.{self._id.hex}"
        self._size_bytes = size_bytes
        self._batch_size = batch_size
        self._count = 0

    async def send(self) -> Acked:
        """Publish the next message or batch. After a failure, the next call sends it again."""
        size, now = self._batch_size or 1, time.time()
        messages = [
            (
                STAMP.pack(self._id.bytes, number, size, now).ljust(self._size_bytes),
                {"Nats-Msg-Id": f"{self._id.hex}-{number}"},
            )
            for number in range(self._count, self._count + size)
        ]
        await retry(lambda: self._attempt(messages))
        self._count += size
        return Acked(self._id.hex, self._count)

    async def _attempt(self, messages: list[tuple[bytes, dict[str, str]]]) -> None:
        if self._batch_size:
            batch = uuid.uuid4().hex
            for position, (_, headers) in enumerate(messages, 1):
                headers |= {"Nats-Batch-Id": batch, "Nats-Batch-Sequence": str(position)}
            messages[-1][1]["Nats-Batch-Commit"] = "1"
        for data, headers in messages[:-1]:
            await self._client.publish(self._subject, data, headers=headers)
        data, headers = messages[-1]
        reply = await self._client.request(self._subject, data, ATTEMPT_S, headers=headers)
        _decode(reply, BATCH_HAS_DUPLICATE)


class Reader:
    """Pulls from a durable consumer, and passes each message and its age to `on_message`."""

    def __init__(
        self, client: Client, stream: str, name: str, on_message: Callable[[Received, float], None]
    ) -> None:
        self._client = client
        self._stream = stream
        self._name = name
        self._on_message = on_message

    async def create(self, subjects: str) -> None:
        config = {
            "durable_name": self._name,
            "filter_subject": subjects,
            "ack_policy": "explicit",
            "ack_wait": ACK_WAIT_S * 10**9,
            "inactive_threshold": INACTIVE_S * 10**9,
            "max_ack_pending": -1,
            "max_waiting": 100_000,
            "metadata": {"jetray.group.key": "subject"} if self._stream == KEYED else {},
        }
        request = {"stream_name": self._stream, "config": config}
        await api(self._client, f"CONSUMER.CREATE.{self._stream}.{self._name}", request)

    async def run(self) -> None:
        batch = {JOBS: 1, KEYED: KEYS_PER_FETCH, EVENTS: EVENTS_PER_FETCH}[self._stream]
        pulls = await self._client.jetstream().pull_subscribe_bind(self._name, self._stream)
        while True:
            try:
                for message in await pulls.fetch(batch, ATTEMPT_S):
                    await self._handle(message)
            except (nats.errors.Error, TimeoutError):
                # Whatever was not acked comes again.
                await asyncio.sleep(RETRY_PAUSE_S)

    async def _handle(self, message: Msg) -> None:
        producer, number, size, sent = STAMP.unpack_from(message.data)
        observations, keyed = message.metadata, self._stream == KEYED
        delivery = observations.sequence.consumer if keyed else 0
        observation = Received(producer.hex(), number, size, observations.sequence.stream, delivery)
        self._on_message(observation, time.time() - sent)
        if keyed and observations.num_delivered == 1 and number % REFUSE_EVERY == 0:
            await message.nak(REFUSED_S)
        elif self._stream == JOBS:
            await message.ack_sync(ATTEMPT_S)
        else:
            await message.ack()

    async def drain(self) -> None:
        """Waits until everything is acked. What has not come by the limit will count as lost."""
        with suppress(TimeoutError):
            async with asyncio.timeout(GIVE_UP_S):
                while True:
                    info = await api(self._client, f"CONSUMER.INFO.{self._stream}.{self._name}")
                    if not info["num_pending"] and not info["num_ack_pending"]:
                        return
                    await asyncio.sleep(RETRY_PAUSE_S)


async def serve_echoes(client: Client) -> None:
    async def echo(request: Msg) -> None:
        await request.respond(request.data)

    await client.subscribe(ECHO, queue=WORKERS, cb=echo)
    await retry(client.flush)


async def request_echo(client: Client, size_bytes: int) -> None:
    question = uuid.uuid4().bytes.ljust(size_bytes)
    if (await client.request(ECHO, question, ATTEMPT_S)).data != question:
        raise ValueError("the reply belongs to another request")
