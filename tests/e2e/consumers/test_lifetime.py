"""Consumers last until they are deleted or unused. Tests with `server` run on both brokers."""

import json
from functools import partial

import pytest

from tests.e2e.consumers.test_consumers import SECOND, create, with_stream
from tests.gateway.api.test_cluster import converged, members, operate
from tests.support.waiting import eventually

NAMED = {"durable_name": "", "inactive_threshold": 3600 * SECOND}


async def next_seq(client, name):
    """Pulls a message, and acknowledges it."""

    async def answered():  # in a nats-server cluster, a new consumer is not reachable at once
        answer = await client.request(f"$JS.API.CONSUMER.MSG.NEXT.S.{name}")
        return answer.status != "503" and answer

    message = await eventually(answered)
    assert not message.status
    await client.request(message.reply)
    return int(message.reply.split(".")[5])


async def step_down(server):
    """Make the leader of stream S step down, until another node leads.

    nats-server may elect the same leader again, and answers nothing while it has none.
    """
    client = await server.connect()

    async def stream_api(subject):
        try:
            return json.loads((await client.request(f"$JS.API.STREAM.{subject}.S", b"", 0.5)).data)
        except TimeoutError:
            return {}

    async def leader():
        return (await stream_api("INFO")).get("cluster", {}).get("leader")

    async def replaced():
        await stream_api("LEADER.STEPDOWN")
        return await eventually(leader) != old

    old = await eventually(leader)
    await eventually(replaced)


async def test_named_consumers_keep_their_positions_when_the_stream_is_scaled_down(
    clustered_server,
):
    client, stream = await clustered_server.raw(), {"name": "S", "subjects": ["s.>"]}
    await client.api("STREAM.CREATE.S", stream | {"num_replicas": 3})
    for _ in range(2):
        await client.request("s.a")
    for name in "ABC":
        await create(client, name, NAMED)
        assert await next_seq(client, name) == 1
        if name != "C":
            await step_down(clustered_server)
    await client.api("STREAM.UPDATE.S", stream | {"num_replicas": 1})
    home = await converged(client, "STREAM.INFO.S", 1)
    assert (await client.api("CONSUMER.NAMES.S"))["consumers"] == ["A", "B", "C"]
    for name in "ABC":
        assert await converged(client, f"CONSUMER.INFO.S.{name}", 1) == home
        assert await next_seq(client, name) == 2


async def test_ephemeral_consumer_survives_a_peer_removal_a_drain_and_a_restart(jetray_cluster):
    cluster, client = jetray_cluster.broker, await with_stream(jetray_cluster)

    async def home():
        return members(await client.api("STREAM.INFO.S"))[0]

    async def moved_from(old):
        subjects = "STREAM.INFO.S", f"CONSUMER.INFO.S.{name}"
        return all([await converged(client, each, 1) != [old] for each in subjects])

    for _ in range(4):
        await client.request("s.a")
    body = {"stream_name": "S", "config": {"ack_policy": "explicit"}}
    name = (await client.api("CONSUMER.CREATE.S", body))["name"]
    assert await next_seq(client, name) == 1

    await client.api("STREAM.PEER.REMOVE.S", {"peer": (old := await home())})
    await eventually(partial(moved_from, old))
    assert await next_seq(client, name) == 2

    await operate(client, "NODE.DRAIN", {"node": (old := await home())})
    await eventually(partial(moved_from, old))
    assert await next_seq(client, name) == 3

    node = cluster.names.index(await home())
    await cluster.crash(node)
    await cluster.start(node)
    client = await jetray_cluster.raw()
    await client.api(f"CONSUMER.INFO.S.{name}")
    assert await next_seq(client, name) == 4


async def test_kv_watch_and_ordered_consumer_need_no_consumer_actor(jetray_server):
    js = (await jetray_server.connect()).jetstream()
    bucket = await js.create_key_value(bucket="B")
    await bucket.put("key", b"value")
    assert (await (await bucket.watchall()).updates()).value == b"value"
    ordered = await js.subscribe("$KV.B.>", ordered_consumer=True)
    assert (await ordered.next_msg()).data == b"value"
    as_nats_js = {"num_replicas": 1, "max_deliver": 1, "inactive_threshold": 300 * SECOND}
    body = {"stream_name": "KV_B", "config": as_nats_js}
    assert (await (await jetray_server.raw()).api("CONSUMER.CREATE.KV_B.J", body))["name"] == "J"
    assert jetray_server.broker.actors(0, "consumer") == []


@pytest.mark.parametrize("action", ["", "update"])
async def test_durable_sent_again_with_only_its_name_gets_no_threshold(server, action):
    client = await with_stream(server)
    await create(client, "c", {})
    for _ in range(2):
        info = await create(client, "c", {"durable_name": "", "name": "c"}, action=action)
        assert "inactive_threshold" not in info["config"]
    refusal = await create(client, "c", {"description": "other"}, action="create")
    assert refusal["error"]["err_code"] == 10148


async def test_named_consumer_can_be_made_durable_and_keeps_its_position(server):
    client = await with_stream(server)
    for _ in range(2):
        await client.request("s.a")
    await create(client, "c", {"durable_name": "", "name": "c"})
    assert await next_seq(client, "c") == 1
    config = (await create(client, "c", {}))["config"]
    assert config["durable_name"] == "c"
    assert await next_seq(client, "c") == 2
    if server.is_jetray:  # nats-server keeps the 5 s until the update is sent a second time
        assert "inactive_threshold" not in config


async def test_push_consumer_goes_with_its_subscriber_whatever_is_unacknowledged(server):
    client = await with_stream(server)
    await client.request("s.a")
    sid = await client.sub("out")
    config = {"deliver_subject": "out", "inactive_threshold": SECOND // 20, "ack_wait": 60 * SECOND}
    await create(client, "c", config)
    await client.next_msg(sid)
    await client.unsub(sid)

    async def gone():
        return not (await client.api("CONSUMER.NAMES.S"))["consumers"]

    await eventually(gone)
