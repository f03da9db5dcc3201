"""The soak's load: steady traffic on streams that stay, and things that are made and deleted.

Every name, subject and key is new, and every stream that stays is bounded. So whatever the broker
keeps growing is a leak.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import nats
import nats.errors
from nats.aio.msg import Msg

from loadtest.client import cluster_of, connect, pub
from loadtest.scale.harness import Run

TIMEOUT_S = 60
SECOND_NS = 10**9
PAYLOAD = bytes(200)
BURST = 50  # messages in one round
KEPT = 2000  # messages in a stream that stays

Round = Callable[[int], Awaitable[None]]  # gets the round's number


class Load:
    """Each of `rounds` does one kind of work once, and raises if the broker fails it."""

    def __init__(self, run: Run) -> None:
        self._run, self._client = run, run.client
        self._js = run.client.jetstream(timeout=TIMEOUT_S)
        self._replicas = min(len(run.broker.ports), 3)
        self.rounds: dict[str, tuple[Round, float]] = {  # with the pause after each, in seconds
            "events": (self._events, 0.1),
            "jobs": (self._jobs, 0.2),
            "expiring messages": (self._expiring, 0.2),
            "keys": (self._keys, 0.1),
            "streams": (self._stream, 0.5),
            "consumers": (self._consumers, 0.3),
            "buckets": (self._bucket, 1),
            "watchers": (self._watcher, 0.2),
            "clients": (self._clients, 0.05),
            "leaders and replicas": (self._reshape, 2),
        }

    async def set_up(self) -> None:
        """Create the streams, consumers and subscriptions that stay."""
        create = partial(
            self._run.create, num_replicas=self._replicas, duplicate_window=5 * SECOND_NS
        )
        await create("EVENTS", "events.>", max_msgs=KEPT, allow_atomic=True)
        await create("JOBS", "jobs.>", retention="workqueue")
        await create(
            "EXPIRING", "expiring.>", storage="memory", max_age=5 * SECOND_NS, allow_msg_ttl=True
        )
        await create("MOVING", "moving.>", max_msgs=BURST)
        await self._durable("MOVING", "idle")
        await self._durable("EVENTS", "reader")
        await self._durable("JOBS", "workers", metadata={"jetray.group.key": "subject"})
        self._kv = await self._js.create_key_value(
            bucket="KEYS", history=3, ttl=10, replicas=self._replicas, direct=True
        )
        await self._js.subscribe("$KV.KEYS.>", cb=_ignore, ordered_consumer=True)
        await self._js.subscribe("expiring.>", cb=_ignore, durable="pushed")
        await self._client.subscribe("echo.*", cb=_echo)

    async def _events(self, number: int) -> None:
        await self._publish(f"events.{number}", with_ids=True)
        for message in await self._pull("EVENTS", "reader", BURST):
            await message.ack()

    async def _jobs(self, number: int) -> None:
        await self._publish(f"jobs.{number}")
        retried, *others = await self._pull("JOBS", "workers", BURST)
        await retried.nak()
        for message in others:
            await message.ack()
        await (await self._pull("JOBS", "workers", 1))[0].ack_sync(TIMEOUT_S)

    async def _expiring(self, number: int) -> None:
        await self._publish(f"expiring.{number}")
        await self._js.publish(f"expiring.{number}", PAYLOAD, headers={"Nats-TTL": "1s"})

    async def _keys(self, number: int) -> None:
        key = f"key.{number}"
        for _ in range(4):
            await self._kv.put(key, PAYLOAD)
        with suppress(nats.js.errors.KeyNotFoundError):  # nats-server's followers may lag
            await self._kv.get(key)
        await (self._kv.delete(key) if number % 2 else self._kv.purge(key))

    async def _stream(self, number: int) -> None:
        """Use a stream with a consumer and a mirror, and delete them with work unfinished."""
        name, storage = f"S{number}", "memory" if number % 2 else "file"
        replicas = self._replicas if number % 3 else 1
        await self._run.create(name, f"{name}.>", storage=storage, num_replicas=replicas)
        await self._run.api(
            f"STREAM.CREATE.M{name}", {"name": f"M{name}", "mirror": {"name": name}}
        )
        await self._durable(name, "c")
        await self._publish(name, with_ids=True)
        await self._pull(name, "c", BURST // 2)
        await self._run.api(f"STREAM.PURGE.{name}", {"keep": BURST // 2})
        for each in name, f"M{name}":
            await self._run.api(f"STREAM.DELETE.{each}")

    async def _consumers(self, number: int) -> None:
        """Use and delete a durable consumer, and abandon an ephemeral one."""
        await self._durable("EVENTS", f"d{number}")
        await (await self._pull("EVENTS", f"d{number}", 5))[0].ack_sync(TIMEOUT_S)
        await self._run.api(f"CONSUMER.DELETE.EVENTS.d{number}")
        config = {"name": f"e{number}", "ack_policy": "none", "inactive_threshold": SECOND_NS}
        await self._run.api(
            f"CONSUMER.CREATE.EVENTS.e{number}", {"stream_name": "EVENTS", "config": config}
        )

    async def _bucket(self, number: int) -> None:
        bucket = await self._js.create_key_value(bucket=f"B{number}", replicas=self._replicas)
        watcher: Any = await bucket.watchall()
        await bucket.put("key", PAYLOAD)
        while await watcher.updates(TIMEOUT_S) is None:
            pass
        await watcher.stop()
        await self._js.delete_key_value(f"B{number}")

    async def _watcher(self, number: int) -> None:
        """Read the bucket's present keys, and leave the watcher's consumer to expire."""
        watcher: Any = await self._kv.watch("key.*", inactive_threshold=5)
        await watcher.updates(TIMEOUT_S)
        await watcher.stop()

    async def _clients(self, number: int) -> None:
        """Have one client work and close, and another vanish with a pull and a batch open."""
        urls, ports = self._run.broker.urls, self._run.broker.ports
        client = await nats.connect(urls[number % len(urls)], connect_timeout=TIMEOUT_S)
        await client.subscribe(f"client.{number}.>")
        await client.subscribe(f"shared.{number}", f"queue{number}")
        await client.request(f"echo.{number}", PAYLOAD, TIMEOUT_S)
        await client.close()
        inbox = b"_INBOX.gone.%d" % number
        header = b"NATS/1.0\r\nNats-Batch-Id: %d\r\nNats-Batch-Sequence: 1\r\n\r\n" % number
        work = [
            b"SUB %b 1\r\n" % inbox,
            pub(b"$JS.API.CONSUMER.MSG.NEXT.MOVING.idle", inbox, b'{"batch":1}'),
            b"HPUB events.torn %d %d\r\n%b\r\n" % (len(header), len(header), header),
        ]
        await asyncio.to_thread(_vanish, ports[number % len(ports)], b"".join(work))

    async def _reshape(self, number: int) -> None:
        """Move a stream's and its consumer's leaders, and now and then scale them down and up."""
        if self._replicas == 1:
            return
        for replicas in (1, self._replicas) if number % 4 == 3 else ():
            config = (await self._run.api("STREAM.INFO.MOVING"))["config"]
            await self._run.api("STREAM.UPDATE.MOVING", config | {"num_replicas": replicas})
            await asyncio.sleep(2)
        async with asyncio.timeout(TIMEOUT_S):
            await cluster_of(self._client, "MOVING")
        for subject in "STREAM.LEADER.STEPDOWN.MOVING", "CONSUMER.LEADER.STEPDOWN.MOVING.idle":
            with suppress(RuntimeError, nats.errors.Error):  # refused during an election
                await self._client.request(f"$JS.API.{subject}", b"", 2)

    async def _durable(self, stream: str, name: str, **config: object) -> None:
        config |= {"durable_name": name, "ack_policy": "explicit"}
        body = {"stream_name": stream, "config": config}
        await self._run.api(f"CONSUMER.CREATE.{stream}.{name}", body)

    async def _publish(self, prefix: str, with_ids: bool = False) -> None:
        """Store a burst of messages, each on a subject of its own."""
        subjects = [f"{prefix}.{number}" for number in range(BURST)]
        ids = [{"Nats-Msg-Id": each} if with_ids else None for each in subjects]
        for subject, headers in zip(subjects[:-1], ids, strict=False):
            await self._client.publish(subject, PAYLOAD, headers=headers)
        await self._js.publish(subjects[-1], PAYLOAD, headers=ids[-1])

    async def _pull(self, stream: str, consumer: str, count: int) -> list[Msg]:
        inbox = await self._client.subscribe(self._client.new_inbox())
        body = json.dumps({"batch": count}).encode()
        subject = f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{consumer}"
        await self._client.publish(subject, body, inbox.subject)
        messages = [await inbox.next_msg(TIMEOUT_S) for _ in range(count)]
        await inbox.unsubscribe()
        return messages


async def _ignore(message: Msg) -> None:
    pass


async def _echo(message: Msg) -> None:
    await message.respond(message.data)


def _vanish(port: int, work: bytes) -> None:
    """Send commands, wait until the broker has read them, and close the socket."""
    with connect(port, work + b"PING\r\n") as link, link.makefile("rb") as lines:
        if b"PONG\r\n" not in lines:
            raise ConnectionError("the broker closed the connection")
