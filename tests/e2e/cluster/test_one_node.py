"""A cluster of one node answers as a standalone server does, and can still grow."""

from tests.gateway.api.test_cluster import converged, operate, running

TAGGED = {"name": "S", "placement": {"tags": ["ssd"]}}


async def test_any_placement_is_accepted(server):
    client = await server.raw()
    created = await client.api("STREAM.CREATE.S", TAGGED)
    assert created["config"]["placement"] == {"tags": ["ssd"]}
    elsewhere = {"cluster": "east", "tags": ["big"]}
    updated = await client.api("STREAM.UPDATE.S", {"name": "S", "placement": elsewhere})
    assert updated["config"]["placement"] == elsewhere
    assert (await client.request("S", b"stored")).json()["seq"] == 1
    assert "desired" not in (await client.api("STREAM.INFO.S")).get("cluster", {})


async def test_more_replicas_than_one_are_refused(server):
    client = await server.raw()
    await client.api("STREAM.CREATE.S", {"name": "S"})
    for action, name in [("CREATE", "T"), ("UPDATE", "S")]:
        answer = await client.api(f"STREAM.{action}.{name}", {"name": name, "num_replicas": 3})
        code, description = answer["error"]["err_code"], answer["error"]["description"]
        assert code == 10074
        assert description.startswith("replicas > 1 not supported in non-clustered mode")
        if server.is_jetray:
            assert description.endswith("3 replicas need 3 nodes, and this cluster has 1")


async def test_it_asks_for_the_nodes_that_it_lacks_and_uses_them_when_they_join(tmp_path):
    async with running(tmp_path, 1, "nodes: {n2: {tags: [ssd]}}") as (cluster, server):
        client, three = await server.raw(), {"name": "T", "num_replicas": 3}
        await client.api("STREAM.CREATE.S", TAGGED)
        await client.request("S", b"kept")
        await client.api("STREAM.UPDATE.S", TAGGED)
        await client.api("STREAM.CREATE.T", three)
        assert (await operate(client, "CLUSTER.INFO"))["wanted_nodes"] == [[], ["ssd"]]
        await cluster.add_node()
        assert await converged(client, "STREAM.INFO.S", 1) == ["n2"]
        assert (await client.api("STREAM.INFO.S"))["state"]["messages"] == 1
        error = (await client.api("STREAM.CREATE.T", three))["error"]
        assert error["err_code"] == 10005
        assert error["description"].endswith("3 replicas need 3 nodes, and this cluster has 2")
