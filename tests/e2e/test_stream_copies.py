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
