"""A client that publishes all the time, and can check that every acked message is still there."""

import asyncio
import itertools
import json
import shlex
from contextlib import suppress

import nats
import pytest
from nats.js.api import AckPolicy, ConsumerConfig

from tests.support.waiting import eventually

TIMEOUT_S = 300
POLL_S = 0.25
STREAM = "ORDERS"
PAUSE_S = 0.05
BATCH = 500


async def until(condition, timeout_s=TIMEOUT_S):
    return await eventually(condition, timeout_s, POLL_S)


def exports(output):
    """The variables in what `jetray env` printed."""
    return dict(word.split("=", 1) for word in shlex.split(output) if "=" in word)


def node_ids(status):
    """Each node's id by its name, from what `jetray status --json` printed."""
    return {node["name"]: node["id"] for node in json.loads(status)["nodes"]}


async def _ignore(error):
    pass


async def connect(url, token, **options):
    return await nats.connect(url.split(","), token=token, error_cb=_ignore, **options)


async def assert_refused(url, token):
    with pytest.raises(nats.errors.Error, match="Authorization Violation"):
        await connect(url, token, allow_reconnect=False)


class Publisher:
    """Keeps the address and the token that it was first given, through every restart."""

    def __init__(self):
        self.acked = {}  # the payload at each sequence
        self._numbers = itertools.count()

    async def start(self, env, replicas):
        url, token = env["NATS_URL"], env["NATS_TOKEN"]
        await assert_refused(url, None)
        self.client = await connect(
            url,
            token,
            max_reconnect_attempts=-1,
            reconnect_time_wait=POLL_S,
            ping_interval=2,  # to notice a peer that has gone without a word
        )
        await self.client.jetstream(timeout=60).add_stream(name=STREAM, num_replicas=replicas)
        self._task = asyncio.create_task(self._publish())
        await self.wait_for_acks()

    async def _publish(self):
        js = self.client.jetstream(timeout=2)
        for number in self._numbers:
            payload = b"order %d" % number
            with suppress(nats.errors.Error, TimeoutError, OSError):
                ack = await js.publish(STREAM, payload)
                assert self.acked.setdefault(ack.seq, payload) == payload, "a sequence was reused"
            await asyncio.sleep(PAUSE_S)

    async def wait_for_acks(self, timeout_s=TIMEOUT_S):
        wanted = len(self.acked) + 10
        await until(lambda: self._task.done() or len(self.acked) >= wanted, timeout_s)
        assert not self._task.done(), self._task.exception()

    async def check(self):
        """Waits until publishes are acked again, and reads back all that ever were."""
        await self.wait_for_acks()
        acked, stored = dict(self.acked), {}
        js = self.client.jetstream(timeout=60)
        config = ConsumerConfig(ack_policy=AckPolicy.NONE, num_replicas=1, inactive_threshold=60)
        reader = await js.pull_subscribe(STREAM, stream=STREAM, config=config)
        while max(stored, default=0) < max(acked):
            for message in await reader.fetch(BATCH, timeout=60):
                stored[message.metadata.sequence.stream] = message.data
        await js.delete_consumer(STREAM, message.metadata.consumer)
        await reader.unsubscribe()
        lost = [sequence for sequence, payload in acked.items() if stored.get(sequence) != payload]
        assert not lost, f"acked, and lost or changed: {lost}"

    async def close(self):
        self._task.cancel()
        with suppress(OSError, nats.errors.Error):
            await self.client.close()
