"""A bucket whose keys expire by the thousand, read through a stock client."""

import asyncio
import time
from contextlib import suppress

from nats.js.errors import KeyNotFoundError

from tests.support.waiting import eventually

SECOND = 10**9
KEYS = 2000
MAX_AGE_S = 2
# nats-server returns a value until a timer has removed it.
LATE_S = {"jetray_cluster": 0, "nats_cluster": 5}


async def test_no_get_or_delivery_returns_an_expired_value(clustered_server, request):
    oldest_s = MAX_AGE_S + LATE_S[request.node.callspec.params["clustered_server"]]
    raw, streams = await clustered_server.raw(), (await clustered_server.connect()).jetstream()
    config = {"name": "KV_B", "subjects": ["$KV.B.>"], "max_msgs_per_subject": 1, "num_replicas": 3}
    lifetimes = {"max_age": MAX_AGE_S * SECOND, "subject_delete_marker_ttl": 60 * SECOND}
    await raw.api("STREAM.CREATE.KV_B", config | lifetimes | {"allow_direct": True})
    bucket = await streams.key_value("B")
    consumer = await streams.pull_subscribe("$KV.B.>", "slow", stream="KV_B")
    for start in range(0, KEYS, 500):
        await asyncio.gather(*[bucket.put(f"k{n}", b"value") for n in range(start, start + 500)])
    stored_s = time.time()

    async def only_markers_are_left():
        asked_s, value = time.time(), None
        with suppress(KeyNotFoundError):
            value = (await bucket.get(f"k{KEYS - 1}")).value
        assert not value or asked_s - stored_s <= oldest_s
        asked_s = time.time()
        (message,) = await consumer.fetch(1, timeout=10)
        await message.ack()
        if message.data:
            assert asked_s - message.metadata.timestamp.timestamp() <= oldest_s
        return not value and not message.data

    await eventually(only_markers_are_left)

    async def each_key_has_a_marker():
        state = (await streams.stream_info("KV_B")).state
        return (state.messages, state.first_seq) == (KEYS, KEYS + 1)

    await eventually(each_key_has_a_marker)
