"""`jetray node`, `jetray rebalance` and `jetray recover`, against a cluster in this process."""

import asyncio

from click.testing import CliRunner

from jetray.cli.cluster.nodes import node
from jetray.cli.cluster.rebalance import rebalance
from jetray.cli.cluster.recover import recover
from tests.gateway.api.test_cluster import DURABLE, converged, running
from tests.gateway.api.test_streams import create
from tests.support.waiting import eventually


async def run(url, command, *arguments, answer=None):
    invoke = CliRunner().invoke
    arguments = [*arguments, "--server", url]
    return await asyncio.to_thread(invoke, command, arguments, answer, catch_exceptions=False)


async def test_drain_empties_a_node_and_rebalance_fills_it_again(tmp_path):
    async with running(tmp_path, 3) as (cluster, server):
        client, url = await server.raw(1), cluster.urls[1]
        for name in "STUV":
            await create(client, name, num_replicas=3)
        await client.api("CONSUMER.CREATE.S.C", DURABLE)
        await client.request("S", b"kept")
        await cluster.add_node()
        assert "n1 is empty" in (await run(url, node, "drain", "n1")).output
        assert not list((tmp_path / "n1").rglob("S*"))
        assert await converged(client, "CONSUMER.INFO.S.C", 3) == ["n2", "n3", "n4"]
        assert "drained" in (await run(url, node, "list")).output

        await run(url, node, "resume", "n1")
        assert "Nothing was moved" in (await run(url, rebalance, "--dry-run")).output
        assert "as even as they can be" in (await run(url, rebalance)).output
        view = (await client.request("$JETRAY.CLUSTER.INFO")).json()
        assert [4 <= each["replicas"] <= 5 for each in view["nodes"]] == [True] * 4
        assert (await client.request("$JS.API.CONSUMER.MSG.NEXT.S.C")).data == b"kept"


async def test_unknown_node_is_one_line(jetray_server):
    outcome = await run(jetray_server.url, node, "remove", "nobody")
    assert (outcome.exit_code, outcome.output) == (
        1,
        "Error: server is not a member of the cluster\n",
    )


async def test_one_node_of_three_recovers_meta_and_then_a_stream(tmp_path):
    async with running(tmp_path, 3) as (cluster, server):
        client, url = await server.raw(), cluster.urls[0]
        await create(client, "S", num_replicas=3)
        await client.api("CONSUMER.CREATE.S.C", DURABLE)
        await client.request("S", b"kept")

        async def everywhere():
            peers = (await client.api("STREAM.INFO.S"))["cluster"]["replicas"]
            return not any(peer.get("lag") for peer in peers)

        async def recovered(*arguments):
            return (await run(url, recover, *arguments, "--yes")).exit_code == 0

        async def decline_once_reported():
            """Recovery is refused until the survivor has told meta that it has no leader."""
            outcome = await run(url, recover, "S", answer="n")
            return None if "has not yet reported" in outcome.output else outcome

        await eventually(everywhere)
        await cluster.crash(1, 2)
        await eventually(lambda: recovered("--meta"))
        declined = await eventually(decline_once_reported)
        assert declined.exit_code == 1 and "It may lose acknowledged messages" in declined.output
        assert (await client.request("S", b"refused")).status == "503"
        await eventually(lambda: recovered("S"))
        assert (await client.api("CONSUMER.INFO.S.C"))["num_pending"] == 1
        assert (await client.request("S", b"new")).json()["seq"] == 2
        await cluster.start(1, 2)
        assert await converged(client, "STREAM.INFO.S", 3) == ["n1", "n2", "n3"]
        assert (await client.request("$JS.API.CONSUMER.MSG.NEXT.S.C")).data == b"kept"
