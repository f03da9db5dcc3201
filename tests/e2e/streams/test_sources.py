"""Sources, mirrors and expiring keys through stock clients."""

import pytest
from nats.js.api import StreamSource

from tests.support.waiting import eventually


async def holds(streams, name, count):
    async def reached():
        return (await streams.stream_info(name)).state.messages == count

    await eventually(reached)


async def test_a_source_goes_on_when_its_origin_is_recreated(jetray_cluster):
    streams = (await jetray_cluster.connect()).jetstream()
    await streams.add_stream(name="COPY", sources=[StreamSource("ORIGIN")], num_replicas=3)
    for count, total in ((5, 5), (6, 11)):
        await streams.add_stream(name="ORIGIN", subjects=["o"], num_replicas=3)
        for _ in range(count):
            await streams.publish("o")
        await holds(streams, "COPY", total)
        await streams.delete_stream("ORIGIN")


@pytest.mark.parametrize("retention", ["workqueue", "interest"])
async def test_a_mirror_drains_an_origin_through_a_visible_consumer(retention, server):
    client = await server.raw()
    streams = (await server.connect()).jetstream()
    await streams.add_stream(name="ORIGIN", subjects=["o"], retention=retention)
    await streams.add_stream(name="COPY", mirror=StreamSource("ORIGIN"))

    async def consumers():
        return (await client.api("CONSUMER.LIST.ORIGIN"))["consumers"]

    await eventually(consumers)
    for _ in range(3):
        await streams.publish("o")
    await holds(streams, "COPY", 3)
    await holds(streams, "ORIGIN", 0)
    (consumer,) = await consumers()
    assert consumer["name"].startswith("JS_MIRROR_")
    assert consumer["config"]["metadata"]["_nats.mirror.stream"] == "COPY"

    async def unclaimed():
        return not await consumers()

    await streams.delete_stream("COPY")
    await eventually(unclaimed)


async def test_a_cycle_is_refused_and_a_mirror_takes_its_origins_direct_gets(server):
    client = await server.raw()
    await client.api("STREAM.CREATE.A", {"name": "A", "allow_direct": True})
    mirror = await client.api("STREAM.CREATE.M", {"name": "M", "mirror": {"name": "A"}})
    assert mirror["config"]["mirror_direct"]
    update = await client.api("STREAM.UPDATE.A", {"name": "A", "sources": [{"name": "M"}]})
    assert update["error"]["description"] == "detected cycle"


async def test_a_key_expires_and_watchers_get_a_marker_once_an_update_allows_it(clustered_server):
    client, streams = await clustered_server.raw(), (await clustered_server.connect()).jetstream()
    config = {"name": "KV_B", "subjects": ["$KV.B.>"], "num_replicas": 3, "max_msgs_per_subject": 1}
    await client.api("STREAM.CREATE.KV_B", config)
    await client.api("STREAM.UPDATE.KV_B", config | {"subject_delete_marker_ttl": 60 * 10**9})
    watcher = await streams.subscribe("$KV.B.>", stream="KV_B", ordered_consumer=True)
    await streams.publish("$KV.B.key", b"value", headers={"Nats-TTL": "1s"})
    put, marker = await watcher.next_msg(10), await watcher.next_msg(10)
    assert (put.data, marker.data) == (b"value", b"")
    assert marker.headers == {
        "Nats-Marker-Reason": "MaxAge",
        "Nats-TTL": "1m0s",
        "Nats-Rollup": "sub",
    }


async def test_an_origins_limit_on_inactivity_spares_the_consumer_of_a_copy(jetray_server):
    client, limits = await jetray_server.raw(), {"inactive_threshold": 2 * 10**8}
    origin = {"name": "O", "retention": "interest", "consumer_limits": limits}
    await client.api("STREAM.CREATE.O", origin)
    config = {"name": "C", "sources": [{"name": "O"}], "discard": "new", "max_msgs": 1}
    await client.api("STREAM.CREATE.C", config)

    async def names():
        return (await client.api("CONSUMER.NAMES.O"))["consumers"]

    await eventually(names)
    for _ in range(3):
        await client.request("O")
    for name in ("idle", "later"):  # each lasts as long as the copy's consumer would
        consumer = {"durable_name": name, "ack_policy": "explicit", "deliver_policy": "new"}
        await client.api(f"CONSUMER.CREATE.O.{name}", {"stream_name": "O", "config": consumer})

        async def has_expired(name=name):
            return name not in await names()

        await eventually(has_expired)
    await client.api("STREAM.UPDATE.C", config | {"max_msgs": 10})
    await holds((await jetray_server.connect()).jetstream(), "C", 3)


async def test_deleting_a_source_that_was_a_mirror_frees_its_work_queue(jetray_server):
    client = await jetray_server.raw()
    await client.api("STREAM.CREATE.O", {"name": "O", "retention": "workqueue"})
    await client.api("STREAM.CREATE.C", {"name": "C", "mirror": {"name": "O"}})

    async def names():
        return (await client.api("CONSUMER.NAMES.O"))["consumers"]

    async def is_free():
        return not await names()

    await eventually(names)
    await client.api("STREAM.UPDATE.C", {"name": "C", "sources": [{"name": "O"}]})
    await client.api("STREAM.DELETE.C")
    await eventually(is_free)
