"""One job in two forms: add each amount to its key's total, and publish the new total once.

`total` is a handler for a jetray group with state. `KvTotals` does the same on nats-server, and is
run as `python -m loadtest.measure.totals_handlers URL CONSUMER`.
"""

import asyncio
import sys
from collections import deque
from contextlib import suppress

import nats
import nats.errors
import uvloop
from nats.aio.msg import Msg
from nats.js import JetStreamContext
from nats.js.errors import KeyNotFoundError, KeyWrongLastSequenceError
from nats.js.kv import KeyValue

from jetray.workers import Message

STREAM = "AMOUNTS"
BUCKET = "totals"
FETCH = 250  # a quarter of the default `max_ack_pending`, which bounds the work in hand
TIMEOUT_S = 30


def total(message: Message) -> None:
    assert message.key
    value = b"%d" % (int(message.state or 0) + int(message.data))
    message.set_state(value)
    message.publish("totals." + message.key.decode(), value)


class KvTotals:
    """Handles different keys at once, and each key's messages in order.

    A key's entry has its total, and the sequence of the last message in it, so that a redelivered
    message is not added twice.
    """

    def __init__(self, js: JetStreamContext, bucket: KeyValue) -> None:
        self._js = js
        self._bucket = bucket
        self._queues: dict[str, deque[Msg]] = {}

    async def run(self, consumer: str) -> None:
        pull = await self._js.pull_subscribe_bind(consumer, STREAM)
        async with asyncio.TaskGroup() as keys:
            while True:
                with suppress(nats.errors.TimeoutError, TimeoutError):
                    for message in await pull.fetch(FETCH, timeout=1):
                        key = message.subject.rpartition(".")[2]
                        if key not in self._queues:
                            self._queues[key] = deque()
                            keys.create_task(self._serve(key))
                        self._queues[key].append(message)

    async def _serve(self, key: str) -> None:
        while self._queues[key]:
            message = self._queues[key].popleft()
            sequence = int(message.reply.split(".")[5])
            if (value := await self._add(key, sequence, int(message.data))) is not None:
                await self._js.publish(
                    f"totals.{key}", value, headers={"Nats-Msg-Id": str(sequence)}
                )
            await message.ack()
        del self._queues[key]

    async def _add(self, key: str, sequence: int, amount: int) -> bytes | None:
        """Return the total with this message's amount, or None if a later one is in it too."""
        while True:
            try:
                entry = await self._bucket.get(key)
                revision, (last, so_far) = entry.revision, map(int, (entry.value or b"").split())
            except KeyNotFoundError:
                revision, last, so_far = 0, 0, 0
            if last >= sequence:
                return b"%d" % so_far if last == sequence else None
            with suppress(KeyWrongLastSequenceError):  # a replica that was behind gave the entry
                await self._bucket.update(key, b"%d %d" % (sequence, so_far + amount), revision)
                return b"%d" % (so_far + amount)


async def _main(url: str, consumer: str) -> None:
    js = (await nats.connect(url)).jetstream(timeout=TIMEOUT_S)
    await KvTotals(js, await js.key_value(BUCKET)).run(consumer)


if __name__ == "__main__":
    uvloop.run(_main(*sys.argv[1:]))
