"""The API's answers about leaders, peers and nodes, and what it does without them."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

from jetray.gateway.api import leader_client
from tests.cluster import Cluster
from tests.gateway.api.test_streams import code, create
from tests.support.servers import Server
from tests.support.waiting import eventually

DURABLE = {"stream_name": "S", "config": {"durable_name": "C", "ack_policy": "explicit"}}


@asynccontextmanager
async def running(directory, nodes, config=""):
    async with (
        Cluster(directory, nodes, config) as cluster,
        Server(cluster, is_jetray=True) as server,
    ):
        yield cluster, server


def members(info):
    cluster = info["cluster"]
    return sorted([cluster["leader"], *(peer["name"] for peer in cluster.get("replicas", ()))])


async def converged(client, subject, count):
    async def done():
        info = await client.api(subject)
        return "desired" not in info["cluster"] and len(members(info)) == count and members(info)

    return await eventually(done)


async def operate(client, subject, body=None):
    return (await client.request(f"$JETRAY.{subject}", body)).json()


async def test_impossible_changes_get_their_codes(clustered_server):
    client = await clustered_server.raw()
    peer = (await create(client, "S", num_replicas=3))["cluster"]["leader"]
    await client.api("CONSUMER.CREATE.S.C", DURABLE)
    far = {"name": "S", "placement": {"tags": ["far"]}}
    refusals = [
        ("STREAM.CREATE.T", {"name": "T", "num_replicas": 5}, 10005),
        ("STREAM.UPDATE.S", {"name": "S", "num_replicas": 5}, 10005),
        ("STREAM.UPDATE.S", far | {"num_replicas": 3}, 10005),
        ("STREAM.UPDATE.S", far | {"num_replicas": 1}, 10123),
        ("STREAM.CANCEL_MOVE.S", None, 10129),
        ("STREAM.PEER.EVACUATE.S", {"peer": peer}, 10075),
        ("STREAM.PEER.REMOVE.S", {"peer": "nobody"}, 10040),
        ("STREAM.PEER.REMOVE.S", None, 10003),
        ("CONSUMER.PEER.EVACUATE.S.C", {"peer": "nobody"}, 10040),
        ("CONSUMER.PEER.EVACUATE.S.D", {"peer": peer}, 10014),
    ]
    answers = [(subject, code(await client.api(subject, body))) for subject, body, _ in refusals]
    assert answers == [(subject, expected) for subject, _, expected in refusals]


async def test_step_down_answers_once_the_preferred_node_leads(jetray_cluster):
    client = await jetray_cluster.raw()
    await create(client, "S", num_replicas=3)
    await client.api("CONSUMER.CREATE.S.C", DURABLE)
    for kind, names in (("STREAM", "S"), ("CONSUMER", "S.C")):

        async def current(kind=kind, names=names):
            peers = (await client.api(f"{kind}.INFO.{names}"))["cluster"]["replicas"]
            return all(peer["current"] for peer in peers) and peers[0]["name"]

        wanted = {"preferred": await eventually(current)}
        assert (await client.api(f"{kind}.LEADER.STEPDOWN.{names}", {"placement": wanted}))[
            "success"
        ]
        assert (await client.api(f"{kind}.INFO.{names}"))["cluster"]["leader"] == wanted[
            "preferred"
        ]
    before = (await operate(client, "CLUSTER.INFO"))["leader"]
    assert (await client.api("META.LEADER.STEPDOWN"))["success"]
    assert (await operate(client, "CLUSTER.INFO"))["leader"] != before


async def test_scaling_under_load_loses_nothing(jetray_cluster):
    client, publisher = await jetray_cluster.raw(), await jetray_cluster.raw(1)
    await create(client, "S")
    await client.api("CONSUMER.CREATE.S.C", DURABLE)
    acked, scaling = [], True

    async def publish():
        while scaling:
            reply = await publisher.request("S", b"%d" % len(acked))
            if reply.status != "503":
                acked.append(reply.json()["seq"])

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(publish())
        for count in (3, 1, 3, 2, 3):
            await client.api("STREAM.UPDATE.S", {"name": "S", "num_replicas": count})
            nodes = await converged(client, "STREAM.INFO.S", count)
            assert await converged(client, "CONSUMER.INFO.S.C", count) == nodes
        scaling = False
    assert acked and acked == list(range(1, len(acked) + 1))
    assert (await client.api("CONSUMER.INFO.S.C"))["num_pending"] == len(acked)


async def test_info_shows_a_move_that_waits_and_where_it_began(tmp_path):
    config = "nodes: {n1: {tags: [old]}, n2: {tags: [new]}}"
    async with running(tmp_path, 3, config) as (cluster, server):
        client = await server.raw()
        await create(client, "S", placement={"tags": ["old"]})
        await operate(client, "NODE.DRAIN", {"node": "n1"})

        async def desired():
            return (await client.api("STREAM.INFO.S"))["cluster"].get("desired")

        status = (await eventually(desired))["status"]
        assert status["type"] == "blocked" and "tags not matched ['old']" in status["description"]
        await operate(client, "NODE.RESUME", {"node": "n1"})
        cluster.machines[1].node._reconciler._any_actor = lambda kind: None  # n2 opens no stream
        await client.api("STREAM.UPDATE.S", {"name": "S", "placement": {"tags": ["new"]}})
        moving = await eventually(desired)
        assert [peer["name"] for peer in moving["replicas"]] == ["n2"]
        assert moving["origin"] == {"replicas": 1, "placement": {"tags": ["old"]}}
        undone = await client.api("ACCOUNT.STREAM.CANCEL_MOVE.$G.S")
        assert undone["config"]["placement"] == {"tags": ["old"]}
        assert await converged(client, "STREAM.INFO.S", 1) == ["n1"]


async def test_the_nats_cli_moves_a_stream_off_a_peer_and_the_api_off_a_node(tmp_path, nats_cli):
    async with running(tmp_path, 3) as (_, server):
        client = await server.raw()
        first = (await create(client, "S"))["cluster"]["leader"]
        await client.api("CONSUMER.CREATE.S.C", DURABLE)
        await client.request("S", b"kept")
        await client.api("STREAM.UPDATE.S", {"name": "S", "num_replicas": 2})
        await converged(client, "CONSUMER.INFO.S.C", 2)
        await nats_cli(server.url, "stream", "cluster", "evacuate", "S", first, "--force")
        second, third = await converged(client, "STREAM.INFO.S", 2)
        assert first not in (second, third)
        assert (await client.api("SERVER.EVACUATE", {"peer": second}))["success"]

        async def moved():
            return await converged(client, "CONSUMER.INFO.S.C", 2) == sorted([first, third])

        await eventually(moved)
        assert (await client.request("$JS.API.CONSUMER.MSG.NEXT.S.C")).data == b"kept"


async def test_streams_serve_without_meta_even_after_a_restart(tmp_path, monkeypatch):
    monkeypatch.setattr(leader_client, "LEADER_WAIT_S", 0.3)
    async with running(tmp_path, 3, "nodes: {n1: {tags: [here]}}") as (cluster, server):
        client = await server.raw()
        await create(client, "S", placement={"tags": ["here"]})
        await client.api("CONSUMER.CREATE.S.C", DURABLE)
        await cluster.crash(0, 1, 2)
        await cluster.start(0, wait=False)
        client = await server.raw()

        async def serving():
            return not code(await client.api("CONSUMER.INFO.S.C"))

        await eventually(serving)
        assert (await client.request("S", b"x")).json()["seq"] == 1
        assert (await client.request("$JS.API.CONSUMER.MSG.NEXT.S.C")).data == b"x"
        assert (await client.api("STREAM.NAMES"))["streams"] == ["S"]
        assert (await client.api("INFO"))["streams"] == 1
        assert code(await client.api("STREAM.INFO.T")) == 10059
        assert code(await create(client, "T")) == 10008
        other = {"stream_name": "S", "config": {"durable_name": "D"}}
        assert code(await client.api("CONSUMER.CREATE.S.D", other)) == 10008
        assert (await client.api("CONSUMER.NAMES.S"))["consumers"] == ["C"]


async def test_list_names_the_streams_that_have_no_leader(tmp_path):
    async with running(tmp_path, 3, "nodes: {n3: {tags: [far]}}") as (cluster, server):
        client = await server.raw()
        await create(client, "FAR", placement={"tags": ["far"]})
        await create(client, "NEAR", placement={"tags": ["!far"]})
        await cluster.crash(2)
        page = await client.api("STREAM.LIST")
        assert [each["config"]["name"] for each in page["streams"]] == ["NEAR"]
        assert page["missing"] == ["FAR"]


async def test_rebalance_evens_out_leaders(jetray_cluster):
    client = await jetray_cluster.raw()

    async def leaders():
        streams = (await client.api("STREAM.LIST"))["streams"]
        return Counter(each["cluster"]["leader"] for each in streams)

    async def gathered():
        for name in "ABC":
            await client.api(f"STREAM.LEADER.STEPDOWN.{name}", {"placement": {"preferred": "n1"}})
        return await leaders() == {"n1": 3}

    for name in "ABC":
        await create(client, name, num_replicas=3)
    await eventually(gathered)
    assert len((await operate(client, "CLUSTER.REBALANCE"))["leaders"]) == 2
    assert await leaders() == {"n1": 1, "n2": 1, "n3": 1}


async def test_purging_an_account_deletes_its_streams(jetray_server):
    client = await jetray_server.raw()
    for name in "AB":
        await create(client, name)
    assert (await client.api("ACCOUNT.PURGE.$G"))["initiated"]
    assert (await client.api("STREAM.NAMES"))["total"] == 0
