"""What a node does with replicas that its catalog no longer has, and that have no tombstone."""

import pytest

from jetray.actors.data_dir.catalog_store import CatalogStore
from jetray.actors.node.actor_pool import ActorPool
from jetray.cli.cluster.recover import recover
from tests.cli.cluster.test_commands import run
from tests.gateway.api.test_cluster import converged, running
from tests.gateway.api.test_streams import create
from tests.support.waiting import eventually


@pytest.mark.parametrize("slow_actors", [False, True])
async def test_returning_nodes_stop_the_replicas_that_a_recovered_meta_never_heard_of(
    tmp_path, monkeypatch, slow_actors
):
    async with running(tmp_path, 3) as (cluster, server):
        client = await server.raw(1)
        await create(client, "S", num_replicas=1)
        survivor = await cluster.leader_of("S")
        lost = [each for each in range(3) if each != survivor]
        client = await server.raw(lost[0])
        await client.request("S", b"kept")

        def replicas_of(group):
            return [*tmp_path.glob(f"n*/replicas/{group}.*")]

        async def late_is_created():
            late = {"name": "LATE", "num_replicas": 2}
            return "error" not in await client.api("STREAM.CREATE.LATE", late)

        async def meta_is_recovered():
            return (await run(cluster.urls[survivor], recover, "--meta", "--yes")).exit_code == 0

        async def is_scaled():
            scaled = {"name": "S", "num_replicas": 3}
            return "error" not in await client.api("STREAM.UPDATE.S", scaled)

        # While the survivor is away, meta adds a stream, and a second replica of S.
        await cluster.crash(survivor)
        await eventually(late_is_created, 30)
        await client.request("LATE", b"only on the lost nodes")
        await client.pub("$JS.API.STREAM.UPDATE.S", b'{"name":"S","num_replicas":2}', reply="r")
        await eventually(lambda: len(replicas_of("S*")) == 4)
        directories = replicas_of("S*")
        await cluster.crash(*lost)
        await cluster.start(survivor, wait=False)
        await eventually(meta_is_recovered, 30)

        def has_three_peers(*nodes):
            catalogs = [cluster.machines[each].node.catalog for each in nodes]
            return all(len(each.stream("$G", "S").all_peers) == 3 for each in catalogs)

        def accept_late(store, update):
            is_survivor = store.catalog is cluster.machines[survivor].node.catalog
            return (is_survivor or has_three_peers(survivor)) and accept(store, update)

        def assign_no_stream_actor(pool, kind):
            return None if kind == "stream" else assign(pool, kind)

        client = await server.raw(survivor)
        await eventually(lambda: cluster.actors(survivor, "stream"))
        accept, assign = CatalogStore.accept, ActorPool.assign_spare
        with monkeypatch.context() as patch:
            patch.setattr(CatalogStore, "accept", accept_late)
            if slow_actors:  # the old replicas still wait for an actor when the new catalog comes
                patch.setattr(ActorPool, "assign_spare", assign_no_stream_actor)
            await cluster.start(*lost, wait=False)
            await eventually(is_scaled)
            await eventually(lambda: has_three_peers(*lost))
        assert await converged(client, "STREAM.INFO.S", 3) == ["n1", "n2", "n3"]
        assert (await client.api("STREAM.INFO.S"))["state"]["messages"] == 1
        assert (await client.request("LATE", b"would be gone after a restart")).status == "503"
        assert [each for each in directories if not each.exists()] == []
