"""Publishes numbered messages without pause, and checks that every acknowledged one is stored."""

import asyncio
from contextlib import suppress

import nats
from nats.js.api import AckPolicy, ConsumerConfig

from tests.support.waiting import eventually

STREAM = "LOAD"
PAUSE_S = 0.02
TIMEOUT_S = 3
FLOW_MESSAGES = 100
FLOW_TIMEOUT_S = 300
FETCH_MESSAGES = 1000


class Publisher:
    """`addresses` returns the hosts' present addresses, as a Service or a DNS name would."""

    def __init__(self, addresses, token):
        self.acked = {}  # each message's number, by its sequence
        self._addresses = addresses
        self._token = token
        self._sent = 0
        self._task = None

    async def connect(self):
        async def ignore(_):
            pass

        return await nats.connect(
            [f"nats://{address}:4222" for address in self._addresses()],
            token=self._token,
            allow_reconnect=False,
            max_reconnect_attempts=1,
            connect_timeout=TIMEOUT_S,
            error_cb=ignore,
        )

    async def start(self):
        async with await self.connect() as client:
            await client.jetstream(timeout=FLOW_TIMEOUT_S).add_stream(name=STREAM, num_replicas=3)
        self._task = asyncio.create_task(self._publish())

    async def _publish(self):
        while True:
            with suppress(nats.errors.Error, OSError):
                async with await self.connect() as client:
                    js = client.jetstream(timeout=TIMEOUT_S)
                    while True:
                        self._sent += 1
                        ack = await js.publish(STREAM, b"%d" % self._sent)
                        assert self.acked.setdefault(ack.seq, self._sent) == self._sent, ack
                        await asyncio.sleep(PAUSE_S)
            await asyncio.sleep(PAUSE_S * 10)

    async def wait_for_traffic(self):
        goal = len(self.acked) + FLOW_MESSAGES
        await eventually(lambda: len(self.acked) >= goal or self._task.done(), FLOW_TIMEOUT_S, 0.1)
        assert not self._task.done(), self._task.exception()

    async def stop_and_audit(self):
        self._task.cancel()
        stored = {}
        async with await self.connect() as client:
            js = client.jetstream(timeout=FLOW_TIMEOUT_S)
            config = ConsumerConfig(ack_policy=AckPolicy.NONE)
            reader = await js.pull_subscribe(STREAM, stream=STREAM, config=config)
            last = (await js.stream_info(STREAM)).state.last_seq
            while last not in stored:
                for message in await reader.fetch(FETCH_MESSAGES, timeout=30):
                    stored[message.metadata.sequence.stream] = int(message.data)
        lost = {seq: number for seq, number in self.acked.items() if stored.get(seq) != number}
        assert self.acked and not lost, lost
        return f"{len(self.acked)} acknowledged, {len(stored)} stored, none lost"
