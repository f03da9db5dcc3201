"""What key-value and object stores rest on, through real gateways and disks."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

import pytest

from tests.gateway.api.test_cluster import running
from tests.gateway.api.test_streams import code, create
from tests.support.waiting import eventually


async def test_a_get_after_an_acked_put_is_never_stale_through_any_gateway(jetray_cluster):
    clients = [await jetray_cluster.connect(node) for node in range(3)]
    await clients[0].jetstream().create_key_value(bucket="B", replicas=3, direct=True)
    buckets = [await client.jetstream().key_value("B") for client in clients]
    for turn in range(90):
        revision = await buckets[turn % 3].put("key", b"%d" % turn)
        if turn % 30 == 15:
            await clients[0].request("$JS.API.STREAM.LEADER.STEPDOWN.KV_B", timeout=10)
        entries = await asyncio.gather(*(bucket.get("key") for bucket in buckets))
        assert {(entry.revision, entry.value) for entry in entries} == {(revision, b"%d" % turn)}


async def test_a_get_waits_out_the_death_of_its_leader(jetray_cluster):
    cluster = jetray_cluster.broker
    streams = (await jetray_cluster.connect()).jetstream()
    await (await streams.create_key_value(bucket="B", replicas=3, direct=True)).put("key", b"value")
    leader = await cluster.leader_of("KV_B")
    client = await jetray_cluster.raw((leader + 1) % 3)
    await client.sub("in")
    for _ in range(200):
        await client.pub("$JS.API.DIRECT.GET.KV_B.$KV.B.key", reply="in")
    await client.flush()
    await cluster.kill(leader, "stream")
    assert [(await client.next_msg()).data for _ in range(200)] == [b"value"] * 200


def holders(server, secret):
    """The nodes that have these bytes in any file."""
    found = set()
    for machine in server.broker.machines:
        for folder, _, names in os.walk(machine.spec.data_dir):
            for name in names:
                with suppress(FileNotFoundError):
                    if secret in Path(folder, name).read_bytes():
                        found.add(machine.spec.name)
    return found


async def test_an_erased_message_has_left_every_disk_at_the_answer(jetray_cluster):
    client, secret = await jetray_cluster.raw(), os.urandom(16).hex()
    await client.api("STREAM.CREATE.S", {"name": "S", "num_replicas": 3})
    for payload in ("before", secret, "after"):
        await client.request("S", payload.encode(), headers={"Nats-Msg-Id": payload})
    await eventually(lambda: len(holders(jetray_cluster, secret.encode())) == 3, poll_s=0.1)
    assert (await client.api("STREAM.MSG.DELETE.S", {"seq": 2}))["success"]
    assert not holders(jetray_cluster, secret.encode())
    kept = [await client.api("STREAM.MSG.GET.S", {"seq": seq}) for seq in (1, 2, 3)]
    assert ["message" in each for each in kept] == [True, False, True]


async def test_a_retry_of_an_erased_message_is_a_duplicate(server):
    client, headers = await server.raw(), {"Nats-Msg-Id": "once"}
    await client.api("STREAM.CREATE.S", {"name": "S"})
    await client.request("S", b"erased", headers=headers)
    assert (await client.api("STREAM.MSG.DELETE.S", {"seq": 1}))["success"]
    assert (await client.request("S", b"erased", headers=headers)).json()["duplicate"]
    guarded = await client.request("S", b"next", headers={"Nats-Expected-Last-Msg-Id": "once"})
    assert guarded.json()["seq"] == 2


async def test_purged_keys_and_deleted_streams_leave_every_disk(jetray_cluster):
    streams, secret = (await jetray_cluster.connect()).jetstream(), os.urandom(32)
    bucket = await streams.create_key_value(bucket="B", replicas=3)
    await streams.add_stream(name="PURGED", num_replicas=3)
    await streams.add_stream(name="DELETED", num_replicas=3)
    await bucket.put("kept", b"value")
    await bucket.put("key", secret)
    for name in ("PURGED", "DELETED"):
        await streams.publish(name, secret * 16_000)
    await eventually(lambda: len(holders(jetray_cluster, secret)) == 3, poll_s=0.1)
    await bucket.purge("key")
    await streams.purge_stream("PURGED")
    await streams.delete_stream("DELETED")
    await eventually(lambda: not holders(jetray_cluster, secret), poll_s=0.1)
    assert (await bucket.get("kept")).value == b"value"


async def test_gets_that_go_together_are_each_answered_as_one_alone_is(jetray_server):
    client, keys = await jetray_server.raw(), [f"s.{number}" for number in range(700)]
    await client.api("STREAM.CREATE.S", {"name": "S", "subjects": ["s.*"], "allow_direct": True})
    for number in (0, 1, 2, 3, 300, 699):
        await client.request(keys[number], bytes(600_000 * (number < 4)), headers={"N": number})
    await client.sub("in.>")
    lines = [f"PUB $JS.API.DIRECT.GET.S.{key} in.{key} 0\r\n\r\n" for key in keys]
    await client.send("".join(lines).encode())
    replies = [await client.next_msg() for _ in keys]
    together = {reply.subject: reply for reply in replies}
    for number in (0, 1, 2, 3, 4, 300, 698, 699):
        alone = await client.request("$JS.API.DIRECT.GET.S", {"last_by_subj": keys[number]})
        reply = together[f"in.{keys[number]}"]
        assert (reply.head, reply.data) == (alone.head, alone.data)
    assert len(together) == len(keys)


ACCOUNT = """
domain: hub
stream: {batch_messages: 2}
accounts:
  A:
    jetstream: {max_ack_pending: 10, storage_max_stream_bytes: 4KB}
    users:
      ann: {anonymous: true, permissions: {publish: {deny: ["$JS.API.STREAM.DELETE.*"]}}}
"""


async def test_a_domain_is_another_name_for_the_api_under_the_same_permissions(tmp_path):
    async with running(tmp_path, 1, ACCOUNT) as (_, server):
        client = await server.raw()
        config = {"name": "KV_B", "subjects": ["$KV.B.>"], "max_bytes": 4096}
        await client.request("$JS.hub.API.STREAM.CREATE.KV_B", config)
        assert (await client.request("$JS.hub.API.$KV.B.key", b"value")).json()["seq"] == 1
        assert (await client.request("$JS.hub.API.INFO")).json()["domain"] == "hub"
        assert (await client.request("$JS.other.API.INFO")).status == "503"
        with pytest.raises(ConnectionError, match="Permissions Violation"):
            await client.request("$JS.hub.API.STREAM.DELETE.KV_B")


async def test_configured_limits_bind_streams_consumers_and_batches(tmp_path):
    async with running(tmp_path, 1, ACCOUNT) as (_, server):
        client = await server.raw()
        sized = [
            await create(client, "S", allow_atomic=True, max_bytes=n) for n in (-1, 4097, 4096)
        ]
        assert list(map(code, sized)) == [10113, 10122, None]

        async def consumer(**config):
            body = {"stream_name": "S", "config": {"ack_policy": "explicit", **config}}
            return await client.api("CONSUMER.CREATE.S", body)

        assert (await consumer())["config"]["max_ack_pending"] == 10
        assert code(await consumer(ack_policy="none", deliver_subject="watcher")) is None
        assert code(await consumer(max_ack_pending=11)) == 10121
        parts = [{"Nats-Batch-Id": "b", "Nats-Batch-Sequence": seq} for seq in (1, 2, 3)]
        answers = [await client.request("S", headers=part) for part in parts]
        assert code(answers[-1].json()) == 10199
