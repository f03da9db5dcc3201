"""Nodes that return after meta was recovered without them, from an older catalog."""

import pytest

from jetray.actors.data_dir.catalog_store import CatalogStore
from jetray.actors.node.reconciler import ReplicaReconciler
from jetray.cli.cluster.recover import recover
from tests.cli.cluster.test_commands import run
from tests.gateway.api.test_cluster import converged, running
from tests.gateway.api.test_streams import create
from tests.support.waiting import eventually


class Outage:
    """The stream S is on one node. Another node, or that one, is the survivor of meta."""

    def __init__(self, cluster, server, home):
        self.cluster, self.server, self.home = cluster, server, home

    async def begin(self, survivor):
        """Take the survivor away, so that it misses what meta decides next. Returns a client."""
        self.survivor, self.lost = survivor, [each for each in range(3) if each != survivor]
        client = await self.server.raw(self.lost[0])
        await self.cluster.crash(survivor)
        await succeeds(client, "STREAM.CREATE.LATE", {"name": "LATE", "num_replicas": 2})
        return client

    async def recover_meta(self):
        async def recovered():
            url = self.cluster.urls[self.survivor]
            return (await run(url, recover, "--meta", "--yes")).exit_code == 0

        await self.cluster.start(self.survivor, wait=False)
        await eventually(recovered, 30)

    def catalog(self, node):
        return self.cluster.machines[node].node.catalog

    def running(self, kind):
        actors = [actor for node in self.lost for actor in self.cluster.actors(node, kind)]
        return {group for actor in actors for group in actor.replicas.hosted}


async def succeeds(client, subject, body):
    async def attempt():
        return "error" not in await client.api(subject, body)

    await eventually(attempt, 30)


@pytest.fixture
async def outage(tmp_path):
    async with running(tmp_path, 3) as (cluster, server):
        client = await server.raw()
        await create(client, "S", num_replicas=1)
        await client.request("S", b"kept")
        yield Outage(cluster, server, await cluster.leader_of("S"))


async def test_a_lost_stream_stops_and_keeps_its_files_while_other_replicas_go_on(outage, tmp_path):
    cluster, client = outage.cluster, await outage.begin((outage.home + 1) % 3)
    await client.request("LATE", b"only on the lost nodes")
    for stream in "S", "LATE":
        consumer = {"stream_name": stream, "config": {"durable_name": "C"}}
        await succeeds(client, f"CONSUMER.CREATE.{stream}.C", consumer)
    catalog = outage.catalog(outage.lost[0])
    stream = catalog.stream("$G", "S").raft_group
    [consumer] = catalog.consumers(stream)
    await eventually(lambda: len([*tmp_path.glob("n*/replicas/S*")]) == 6)
    directories = [*tmp_path.glob("n*/replicas/S*")]
    for kind in "node", "meta":  # the other actors live on, as they would behind a partition
        for node in outage.lost:
            await cluster.kill(node, kind)
    await outage.recover_meta()

    await cluster.start(*outage.lost)
    await eventually(lambda: outage.running("stream") == {stream})
    await eventually(lambda: outage.running("consumer") == {consumer.raft_group})
    assert (await client.request("LATE", b"would be gone after a restart")).status == "503"
    assert (await client.api("CONSUMER.INFO.S.C"))["num_pending"] == 1
    assert [each for each in directories if not each.exists()] == []


async def test_a_replica_that_only_the_lost_nodes_knew_of_makes_way(outage, tmp_path, caplog):
    cluster, client = outage.cluster, await outage.begin(outage.home)
    stream = outage.catalog(outage.lost[0]).stream("$G", "S").raft_group
    await client.pub("$JS.API.STREAM.UPDATE.S", b'{"name":"S","num_replicas":2}', reply="r")
    await eventually(lambda: stream in outage.running("stream"))
    directories = [*tmp_path.glob(f"n*/replicas/{stream}*")]
    for kind in "node", "meta":
        for node in outage.lost:
            await cluster.kill(node, kind)
    await outage.recover_meta()

    await cluster.start(*outage.lost)
    await eventually(lambda: not outage.running("stream"))
    assert "stopping a replica that meta has lost" in caplog.text
    client = await outage.server.raw(outage.survivor)
    await succeeds(client, "STREAM.UPDATE.S", {"name": "S", "num_replicas": 3})
    assert await converged(client, "STREAM.INFO.S", 3) == ["n1", "n2", "n3"]
    assert (await client.api("STREAM.INFO.S"))["state"]["messages"] == 1
    assert len(directories) == 2 and all(each.exists() for each in directories)


async def test_a_new_peer_takes_the_place_of_one_that_waits_for_an_actor(
    outage, tmp_path, monkeypatch
):
    cluster, client = outage.cluster, await outage.begin(outage.home)
    await client.pub("$JS.API.STREAM.UPDATE.S", b'{"name":"S","num_replicas":2}', reply="r")
    await eventually(lambda: len([*tmp_path.glob("n*/replicas/S*")]) == 4)
    await cluster.crash(*outage.lost)
    await outage.recover_meta()
    await eventually(lambda: cluster.actors(outage.survivor, "stream"))
    accept, place = CatalogStore.accept, ReplicaReconciler._place_waiting

    def has_three_peers(*nodes):
        return all(len(outage.catalog(each).stream("$G", "S").all_peers) == 3 for each in nodes)

    def accept_late(store, update):
        is_survivor = store.catalog is outage.catalog(outage.survivor)
        return (is_survivor or has_three_peers(outage.survivor)) and accept(store, update)

    def place_no_stream(reconciler, kind):
        return 0 if kind == "stream" else place(reconciler, kind)

    client = await outage.server.raw(outage.survivor)
    with monkeypatch.context() as patch:
        patch.setattr(CatalogStore, "accept", accept_late)
        patch.setattr(ReplicaReconciler, "_place_waiting", place_no_stream)
        await cluster.start(*outage.lost, wait=False)
        await succeeds(client, "STREAM.UPDATE.S", {"name": "S", "num_replicas": 3})
        await eventually(lambda: has_three_peers(*outage.lost))
    assert await converged(client, "STREAM.INFO.S", 3) == ["n1", "n2", "n3"]
    assert (await client.api("STREAM.INFO.S"))["state"]["messages"] == 1
