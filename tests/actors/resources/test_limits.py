"""A node refuses writes and reservations at its limits, and takes them again once it has room."""

import json
import shutil
from base64 import b64encode
from itertools import count

import pytest

from jetray.actors.resources.system_memory import SystemMemory
from jetray.cli.cluster.status import show
from jetray.gateway.monitor.server_stats import MonitorOptions
from loadtest.brokers import JetrayUp
from loadtest.memory_cap import CappedBroker
from tests.cluster import Cluster
from tests.gateway.api.test_cluster import converged, running
from tests.gateway.api.test_streams import code, create
from tests.support.raw import RawClient
from tests.support.waiting import eventually

MIB = 1 << 20
PAYLOAD = bytes(MIB // 8)
SMALL = "resources: {max_memory: 4MB, max_storage: 4MB}\n"
TAGGED = "nodes: {n1: {tags: [n1]}, n2: {tags: [n2]}, n3: {tags: [n3]}}"
OTHER = {"memory": "file", "file": "memory"}


async def refusal(client, subject, payload=b""):
    return (await client.request(subject, payload)).json().get("error", {}).get("err_code")


async def fill(client, subject, payload=PAYLOAD):
    assert await eventually(lambda: refusal(client, subject, payload), poll_s=0.002) == 10023


async def until_accepted(client, subject):
    async def accepted():
        return not await refusal(client, subject)

    await eventually(accepted)


async def size_bytes(client, name):
    return (await client.api(f"STREAM.INFO.{name}"))["state"]["bytes"]


@pytest.mark.parametrize("storage", ["memory", "file"])
async def test_the_streams_of_all_actors_share_the_limit(tmp_path, storage, caplog):
    async with running(tmp_path, 1, SMALL) as (cluster, server):
        client = await server.raw()
        for name in "AB":
            await create(client, name, subjects=[name], storage=storage)
        assert len(cluster.actors(0, "stream")) == 2
        await create(client, "OTHER", subjects=["OTHER"], storage=OTHER[storage])
        for _ in range(24):
            assert not await refusal(client, "A", PAYLOAD)
        await fill(client, "B")
        await fill(client, "A", b"")
        assert MIB // 2 < await size_bytes(client, "B") < 3.5 * MIB
        assert not await refusal(client, "OTHER")
        assert f"this node is full, so its {storage} streams refuse writes" in caplog.text

        await client.api("STREAM.PURGE.A")
        await until_accepted(client, "B")
        await fill(client, "B")
        await client.api("STREAM.DELETE.B")
        await until_accepted(client, "A")


@pytest.mark.parametrize("storage", ["memory", "file"])
async def test_a_full_work_queue_can_be_drained_and_then_takes_publishes(tmp_path, storage):
    async with running(tmp_path, 1, SMALL) as (_, server):
        client, js = await server.raw(), (await server.connect()).jetstream()
        await create(client, "Q", subjects=["Q"], storage=storage, retention="workqueue")
        await fill(client, "Q")
        await js.delete_msg("Q", 1)
        jobs = await js.pull_subscribe("Q", "worker")
        for _ in range((await js.stream_info("Q")).state.messages):
            await (await jobs.fetch(1))[0].ack_sync()
        assert await size_bytes(client, "Q") == 0
        await until_accepted(client, "Q")


async def test_a_groups_values_count_towards_the_storage_limit(tmp_path):
    async with running(tmp_path, 1, SMALL) as (_, server):
        client, nc = await server.raw(), await server.connect()
        await create(client, "IN", subjects=["in.*"])
        js, metadata = nc.jetstream(), {"jetray.group.key": "subject", "jetray.group.state": "true"}
        await js.add_consumer("IN", durable_name="G", metadata=metadata)
        member, keys = await js.pull_subscribe_bind("G", "IN"), count()

        async def is_full():
            if await refusal(client, f"in.{next(keys)}"):
                return True
            (message,) = await member.fetch(1, timeout=15)
            commit = b'+COMMIT {"state":"%b"}' % b64encode(PAYLOAD)
            reply = json.loads((await nc.request(message.reply, commit, 15)).data)
            return "storage limit" in reply.get("reason", "")

        await eventually(is_full, poll_s=0.01)
        assert next(keys) > 3 * MIB // len(PAYLOAD)
        await fill(client, "in.more", b"")
        await js.delete_consumer("IN", "G")
        await until_accepted(client, "in.more")


async def test_a_mirror_waits_at_the_limit_and_loses_nothing(tmp_path):
    async with running(tmp_path, 1, SMALL + "actors: {stream_actors: 1}") as (_, server):
        client = await server.raw()
        await create(client, "ORIGIN", subjects=["ORIGIN"])
        await create(client, "FILLER", subjects=["FILLER"], storage="memory")
        await client.api(
            "STREAM.CREATE.M", {"name": "M", "storage": "memory", "mirror": {"name": "ORIGIN"}}
        )
        await fill(client, "FILLER")
        for _ in range(3):
            await client.request("ORIGIN", b"x")

        async def mirror():
            return await client.api("STREAM.INFO.M")

        async def waits():
            return (await mirror())["mirror"].get("error")

        async def caught_up():
            return (await mirror())["state"]["messages"] == 3

        assert "at the memory or storage limit" in (await eventually(waits))["description"]
        assert not await caught_up()
        await client.api("STREAM.PURGE.FILLER")
        await eventually(caught_up)


async def test_a_stream_above_a_lowered_limit_still_opens(tmp_path):
    async with running(tmp_path, 1) as (_, server):
        client = await server.raw()
        await create(client, "S", subjects=["S"], max_bytes=100 * MIB)
        await client.request("S", PAYLOAD)
    async with running(tmp_path, 1, SMALL) as (_, server):
        client = await server.raw()
        await converged(client, "STREAM.INFO.S", 1)
        assert (await client.request("S", b"")).json()["seq"] == 2
        too_large = {"name": "T", "max_bytes": 100 * MIB}
        assert code(await client.api("STREAM.CREATE.T", too_large)) == 10047
        await create(client, "T", subjects=["T"], max_bytes=MIB)


async def test_a_leader_refuses_writes_while_a_followers_node_is_full(tmp_path, capsys):
    async with running(tmp_path, 3, SMALL + TAGGED) as (cluster, server):
        client = await server.raw()
        await create(client, "R3", subjects=["R3"], storage="memory", num_replicas=3)
        follower = (await cluster.leader_of("R3") + 1) % 3
        there = {"tags": [cluster.names[follower]]}
        await create(client, "R1", subjects=["R1"], storage="memory", placement=there)
        await fill(client, "R1")
        await fill(client, "R3", b"")

        async def shown():
            show(await cluster.status(), consumers=False)
            return capsys.readouterr().out.count("of 4 MiB, full") == 1

        await eventually(shown)
        await client.api("STREAM.PURGE.R1")
        await until_accepted(client, "R3")

        await fill(client, "R1")
        await fill(client, "R3", b"")
        await cluster.crash(follower)  # and a node that is down holds nothing up
        await until_accepted(await server.raw((follower + 1) % 3), "R3")


async def test_a_stream_is_not_scaled_to_a_node_that_its_messages_would_fill(tmp_path):
    async with running(tmp_path, 2, SMALL) as (cluster, server):
        client = await server.raw()
        for name in "AB":
            await create(client, name, subjects=[name], storage="memory")
            for _ in range(20):
                await client.request(name, PAYLOAD)

        async def measured():
            return all(node.used.memory > 2.5 * MIB for node in (await cluster.status()).nodes)

        await eventually(measured)
        probe = {"name": "P", "storage": "memory", "max_bytes": 2 * MIB}

        async def known_to_meta():
            answer = await client.api("STREAM.CREATE.P", probe)
            await client.api("STREAM.DELETE.P")
            return "error" in answer

        await eventually(known_to_meta)
        scaled = {"name": "A", "subjects": ["A"], "storage": "memory", "num_replicas": 2}
        assert code(await client.api("STREAM.UPDATE.A", scaled)) == 10005
        await client.api("STREAM.DELETE.B")

        async def accepted():
            return "error" not in await client.api("STREAM.UPDATE.A", scaled)

        await eventually(accepted)
        assert await converged(client, "STREAM.INFO.A", 2) == ["n1", "n2"]


@pytest.mark.parametrize(("storage", "alone"), [("memory", 10028), ("file", 10047)])
async def test_a_reservation_beyond_the_machine_is_refused(
    server, clustered_server, storage, alone
):
    huge = {"name": "S", "storage": storage, "max_bytes": 1 << 60}
    for each, expected in (server, alone), (clustered_server, 10005):
        client = await each.raw()
        assert code(await client.api("STREAM.CREATE.S", huge)) == expected
        await client.api("STREAM.CREATE.S", huge | {"max_bytes": 1000})
        assert code(await client.api("STREAM.UPDATE.S", huge)) == alone
        await client.api("STREAM.DELETE.S")


async def test_the_nodes_of_one_machine_share_it_and_monitoring_shows_the_limits(tmp_path):
    async with Cluster(tmp_path, 2) as cluster:
        memory_bytes = SystemMemory().read().total_bytes // 4
        storage_bytes = shutil.disk_usage(tmp_path).total * 3 // 8
        limits = (await cluster.status()).nodes[1].limits
        assert (limits.memory, limits.storage) == (memory_bytes, storage_bytes)
        (gateway,) = cluster.actors(1, "gateway")
        config = (await gateway.api.stats.varz(MonitorOptions()))["jetstream"]["config"]
        assert (config["max_memory"], config["max_storage"]) == (memory_bytes, storage_bytes)


@pytest.mark.usefixtures("cgroups")
async def test_under_a_real_cap_no_process_dies_even_if_the_limit_is_set_too_high(tmp_path):
    settings = tmp_path / "jetray.yaml"
    settings.write_text("resources: {max_memory: 100GB}\nactors: {spares: 1}")
    with CappedBroker(JetrayUp(tmp_path, 1, "--config", str(settings)), 1024 * MIB) as broker:
        client = await RawClient.open(broker.ports[0])
        await create(client, "M", subjects=["M"], storage="memory")
        await fill(client, "M", bytes(MIB - 100))
        assert await size_bytes(client, "M") > 50 * MIB
        await client.api("STREAM.PURGE.M")
        await until_accepted(client, "M")
        await client.close()
        assert broker.cap.kills == 0
