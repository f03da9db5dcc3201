"""The node actor, with real actors around it."""

import asyncio
import json
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import nats.errors
import nats.js.errors
import pytest

from jetray import version
from jetray.actors.admin_client import AdminClient, ClusterAccess
from jetray.actors.data_dir import identity
from jetray.actors.node import actor_pool
from jetray.actors.replica.runner import ReplicaRunner
from jetray.cli.cluster import restart
from jetray.wire.envelope import META_GROUP, Address, Channel, Envelope
from tests.cluster import Cluster
from tests.support.servers import Server
from tests.support.waiting import eventually

QUICK = {"reconnect_time_wait": 0.02, "max_reconnect_attempts": -1}


@asynccontextmanager
async def running(directory, nodes=3, config=""):
    async with (
        Cluster(directory, nodes, config) as cluster,
        Server(cluster, is_jetray=True) as server,
    ):
        yield cluster, (await server.connect(error_cb=ignore, **QUICK)).jetstream(timeout=10)


async def ignore(_):
    pass


async def publish(js, subject, name):
    """Tries until it is acked, and returns the sequence."""

    async def attempt():
        try:
            return await js.publish(subject, b"x", 1, headers={"Nats-Msg-Id": name})
        except (nats.errors.Error, nats.js.errors.Error):
            return None

    return (await eventually(attempt)).seq


def loads(cluster, node, kind):
    return sorted(len(actor.replicas.hosted) for actor in cluster.actors(node, kind))


def directories(cluster, node, groups="S*"):
    return sorted(
        path.name for path in Path(cluster.machines[node].spec.data_dir).glob(f"replicas/{groups}")
    )


async def healthy(cluster):
    async def check():
        status = await cluster.status()
        return status.ready and all(group.healthy for group in status.raft_groups)

    await eventually(check)


async def test_replicas_get_their_own_actors_up_to_the_budget_and_then_share(tmp_path):
    async with running(tmp_path, 1, "actors: {stream_actors: 2}") as (cluster, js):
        seen = []
        for name in "ABCD":
            await js.add_stream(name=name)
            await cluster.ready()
            seen.append(loads(cluster, 0, "stream"))
        assert seen == [[1], [1, 1], [1, 2], [2, 2]]

        await cluster.crash(0)
        await cluster.start(0)
        assert loads(cluster, 0, "stream") == [2, 2]


async def test_an_emptied_actor_is_a_spare_again_and_ends_when_it_is_one_too_many(tmp_path):
    async with running(tmp_path, 1, "actors: {spares: 1, spare_idle: 1ms}") as (cluster, js):
        await js.add_stream(name="A")
        await cluster.ready()
        assert len(cluster.machines[0].actors) == 4 and directories(cluster, 0)
        await js.delete_stream("A")
        await eventually(lambda: not directories(cluster, 0))
        await eventually(lambda: len(cluster.machines[0].actors) == 3)
        assert cluster.actors(0, "stream") == []
        await js.add_stream(name="A")
        assert await publish(js, "A", "1") == 1


@pytest.mark.parametrize("node", [0, 1], ids=["with meta", "with only a gateway"])
async def test_new_replicas_serve_from_running_actors_when_no_process_can_start(tmp_path, node):
    config = f"actors: {{spares: 0}}\nnodes: {{n{node + 1}: {{tags: here}}}}"
    async with running(tmp_path, 1, config) as (cluster, js):
        await cluster.add_node()
        machine = cluster.machines[node]
        machine.launch = lambda spec: None
        for name in "AB":
            await js.add_stream(name=name, placement=nats.js.api.Placement(tags=["here"]))
        subscription = await js.pull_subscribe("A", "C")
        await js.publish("A", b"x")
        await (await subscription.fetch())[0].ack_sync()
        assert (await (await js.subscribe("A", ordered_consumer=True)).next_msg()).data == b"x"
        hosted = {each.kind: len(each.replicas.hosted) for each in machine.actors.values()}
        assert hosted == [{"gateway": 0, "meta": 4}, {"gateway": 3}][node]

        await js.delete_stream("A")
        await js.delete_stream("B")
        await eventually(lambda: not directories(cluster, node))
        assert {each.kind for each in machine.actors.values()} == hosted.keys()


async def test_the_nodes_of_a_machine_divide_its_cores_for_spares(tmp_path, monkeypatch):
    monkeypatch.setattr(actor_pool, "usable_cores", lambda: 24)
    async with Cluster(tmp_path, 3) as cluster:  # each node knows only of those added before it
        spares = {m.spec.nodes_on_machine: m.node.pool.budget("spare") for m in cluster.machines}
    assert spares == {1: 6, 2: 3, 3: 2}


async def test_a_node_reports_the_version_that_it_started_with(tmp_path, monkeypatch):
    started_with = version.running()
    async with Cluster(tmp_path, 1) as cluster:
        monkeypatch.setattr(version, "running", lambda: "a later one")
        assert (await cluster.machines[0].node.status()).version == started_with


async def test_a_consumer_joins_a_stream_actor_when_the_streams_have_taken_the_spares(tmp_path):
    async with running(tmp_path, 1, "actors: {spares: 2}") as (cluster, js):
        cluster.machines[0].launch = lambda spec: None
        for name in "AB":
            await js.add_stream(name=name)
        await js.add_consumer("A", durable_name="C")
        assert loads(cluster, 0, "stream") == [1, 2]


async def test_the_replicas_of_a_dead_actor_join_neither_meta_nor_a_gateway(tmp_path, monkeypatch):
    monkeypatch.setattr("jetray.actors.node.reconciler.GUEST_WAIT_S", 0)
    async with running(tmp_path, 1, "actors: {spares: 1, spare_wait: 1h}") as (cluster, js):
        machine, asked = cluster.machines[0], []
        machine.idle, machine.launch = False, asked.append
        await js.add_stream(name="A")
        await cluster.kill(0, "stream")
        await eventually(lambda: asked)
        del machine.launch
        machine.launch(asked[0])
        assert await publish(js, "A", "1") == 1
        assert loads(cluster, 0, "stream") == loads(cluster, 0, "meta") == [1]


@pytest.mark.parametrize("kind", ["gateway", "meta", "stream", "consumer"])
async def test_a_killed_actor_is_replaced(tmp_path, kind):
    async with running(tmp_path, 1) as (cluster, js):
        await js.add_stream(name="A")
        await js.add_consumer("A", durable_name="C")
        assert await publish(js, "A", "1") == 1
        await cluster.kill(0, kind)
        await eventually(lambda: cluster.actors(0, kind))
        assert await publish(js, "A", "2") == 2
        await healthy(cluster)
        assert (await js.consumer_info("A", "C")).num_pending == 2


async def test_actors_work_without_their_node_actor_and_the_next_one_takes_them_over(tmp_path):
    async with running(tmp_path) as (cluster, js):
        await js.add_stream(name="A", num_replicas=3)
        await healthy(cluster)
        await cluster.ready()
        before = [set(machine.actors) for machine in cluster.machines]
        for node in range(3):
            await cluster.kill(node, "node")
        assert await publish(js, "A", "1") == 1
        await cluster.start(0, 1, 2)
        await healthy(cluster)
        assert [set(machine.actors) for machine in cluster.machines] == before
        await js.add_stream(name="B", num_replicas=3)


async def test_a_gateway_that_registers_late_keeps_its_port_and_its_clients(tmp_path, monkeypatch):
    monkeypatch.setattr("jetray.actors.limits.REGISTER_WAIT_S", 0.05)
    async with running(tmp_path, 1) as (cluster, js):
        [gateway], woken = cluster.actors(0, "gateway"), asyncio.Event()

        async def register_late(register=gateway._register):
            await woken.wait()
            await register()

        gateway._register = register_late
        await cluster.kill(0, "node")
        cluster.machines[0].boot()
        await eventually(lambda: len(cluster.actors(0, "gateway")) == 2)
        woken.set()
        await eventually(lambda: cluster.actors(0, "gateway") == [gateway])
        await healthy(cluster)
        await js.add_stream(name="A")


async def test_streams_serve_after_a_restart_without_a_meta_quorum(tmp_path):
    config = "nodes: {n1: {tags: here}}"
    async with running(tmp_path, 3, config) as (cluster, js):
        await js.add_stream(name="A", placement=nats.js.api.Placement(tags=["here"]))
        assert await publish(js, "A", "1") == 1
        await cluster.crash(0, 1, 2)
        await cluster.start(0, wait=False)
        assert await publish(js, "A", "2") == 2
        status = await cluster.status()
        assert [(node.name, node.up) for node in status.nodes] == [
            ("n1", True),
            ("n2", False),
            ("n3", False),
        ]


async def test_a_node_that_was_away_deletes_what_has_a_tombstone_and_nothing_else(tmp_path):
    async with running(tmp_path) as (cluster, js):
        await js.add_stream(name="A", num_replicas=3)
        await healthy(cluster)
        away = 1 if await cluster.leader_of() == 2 else 2
        await cluster.crash(away)
        Path(cluster.machines[away].spec.data_dir, "replicas/S999-0.1").mkdir()
        await js.delete_stream("A")
        await cluster.start(away)
        await eventually(lambda: directories(cluster, away) == ["S999-0.1"])


async def test_a_node_that_lost_its_catalog_gets_it_back_and_keeps_its_replicas(tmp_path):
    async with running(tmp_path) as (cluster, js):
        await js.add_stream(name="A", num_replicas=3)
        await publish(js, "A", "1")
        await healthy(cluster)
        await cluster.crash(2)
        before = directories(cluster, 2)
        for path in Path(cluster.machines[2].spec.data_dir).glob("catalog.*"):
            path.write_bytes(b"")
        await cluster.start(2)
        await healthy(cluster)
        assert directories(cluster, 2) == before


async def test_a_new_node_finds_the_others_and_takes_replicas(tmp_path):
    async with running(tmp_path, 1) as (cluster, js):
        await cluster.add_node()
        await cluster.add_node()
        await js.add_stream(name="A", num_replicas=3)
        assert await publish(js, "A", "1") == 1


async def test_gateways_share_a_port(tmp_path):
    async with Cluster(tmp_path, 1, "actors: {gateways: 2}") as cluster:
        async with Server(cluster, is_jetray=True) as server:

            async def both_used():
                await server.raw()
                return all(
                    each.gateway.status().connections for each in cluster.actors(0, "gateway")
                )

            await eventually(both_used)
        assert len(cluster.actors(0, "gateway")) == 2


async def test_a_rolling_restart_transfers_leaderships_first_and_loses_nothing(tmp_path):
    config = "actors: {lame_duck_grace: 1ms, lame_duck_spread: 1ms}"
    async with running(tmp_path, 3, config) as (cluster, js):
        await js.add_stream(name="A", num_replicas=3)
        spec = cluster.machines[-1].spec
        access = ClusterAccess(
            identity.FORMAT, spec.credentials, list(spec.seeds), cluster.urls, ""
        )
        rolling = asyncio.create_task(restart.rolling_restart(access, [], 60, force=False))
        sent = 0
        while not rolling.done():
            sent += 1
            assert await publish(js, "A", str(sent)) == sent
        await rolling
        assert [node.incarnation for node in (await cluster.status()).nodes] == [2, 2, 2]


@pytest.mark.interpreted
async def test_a_graceful_stop_leaves_every_group_with_a_leader(tmp_path):
    config = "actors: {lame_duck_grace: 1ms, lame_duck_spread: 1ms}"
    async with running(tmp_path, 3, config) as (cluster, js):
        await js.add_stream(name="A", num_replicas=3)
        await healthy(cluster)
        leader = await cluster.leader_of("A")
        [actor] = cluster.actors(leader, "stream")
        led_at_the_end = []
        shut_down = actor.replicas.shut_down

        def note():
            led_at_the_end.extend(each.is_leader for each in actor.replicas.host.status())
            shut_down()

        actor.replicas.shut_down = note
        await cluster.stop(leader, gently=True)
        assert led_at_the_end == [False]
        assert await cluster.leader_of("A") != leader


async def test_a_busy_machine_puts_off_spares_but_not_what_is_needed(tmp_path):
    async with running(tmp_path, 1, "actors: {spares: 1, spare_wait: 1h}") as (cluster, js):
        cluster.machines[0].has_idle_core = lambda: False
        await js.add_stream(name="A")
        await js.add_consumer("A", durable_name="C")
        assert cluster.actors(0, "spare") == []
        cluster.machines[0].has_idle_core = lambda: True
        await eventually(lambda: cluster.actors(0, "spare"))


@pytest.mark.interpreted
async def test_a_node_left_with_only_its_identity_starts_no_replica_as_new(tmp_path, monkeypatch):
    async with running(tmp_path) as (cluster, js):
        await js.add_stream(name="A", num_replicas=3)
        await healthy(cluster)
        await cluster.crash(2)
        data, fresh, real = Path(cluster.machines[2].spec.data_dir), [], ReplicaRunner.open
        shutil.rmtree(data / "replicas")
        for path in data.glob("catalog.*"):
            path.unlink()
        monkeypatch.setattr(ReplicaRunner, "open", lambda *a: (fresh.append(a[1].fresh), real(*a)))
        await cluster.start(2)
        await healthy(cluster)
        assert fresh[:2] == [False, False]  # meta then replaces them, under new ids


async def test_a_lone_node_rebuilds_its_catalog_from_its_own_meta_replica(tmp_path):
    async with running(tmp_path, 1) as (cluster, js):
        await js.add_stream(name="A")
        await publish(js, "A", "1")
        await cluster.crash(0)
        for path in tmp_path.glob("n1/catalog.*"):
            path.unlink()
        await cluster.start(0)
        assert await publish(js, "A", "2") == 2


async def test_an_operator_reaches_meta_through_any_node_actor(tmp_path):
    async with Cluster(tmp_path, 3) as cluster:
        spec, leader = cluster.machines[-1].spec, await cluster.leader_of()
        with AdminClient(spec.credentials) as admin:
            for node in spec.seeds:
                view = json.loads(await admin.request_meta([node], "CLUSTER.INFO"))
                assert view["leader"] == cluster.names[leader]
            await admin.request_meta(spec.seeds, "NODE.REMOVE", b'{"node": "n3"}')
        await eventually(lambda: directories(cluster, 2, "*") == [])
        await cluster.crash(2)

        async def forgotten():
            return [node.name for node in (await cluster.status()).nodes] == ["n1", "n2"]

        await eventually(forgotten)


async def test_a_tombstone_reaches_an_actor_that_registers_late(tmp_path, monkeypatch):
    monkeypatch.setattr("jetray.actors.limits.REGISTER_WAIT_S", 0)
    async with running(tmp_path) as (cluster, js):
        await js.add_stream(name="A", num_replicas=3)
        await healthy(cluster)
        [actor], go = cluster.actors(2, "stream"), asyncio.Event()
        register = actor._register

        async def late():
            await go.wait()
            await register()

        actor._register = late
        await cluster.kill(2, "node")
        await js.delete_stream("A")
        await cluster.start(2, wait=False)
        await eventually(lambda: cluster.machines[2].node._reconciler._tombstones)
        go.set()
        await eventually(lambda: directories(cluster, 2) == [])


@pytest.mark.parametrize("kind", ["gateway", "spare"])
async def test_an_actor_drops_what_was_meant_for_the_replicas_it_once_hosted(tmp_path, kind):
    async with running(tmp_path, 1) as (cluster, js):
        actor, node = cluster.actors(0, kind)[0], cluster.machines[0].node
        for channel in set(Channel) - {Channel.CONTROL, Channel.HEARTBEAT}:
            for mailbox in META_GROUP, "S1-0", "S1-0/ordered":
                to = Address(node.id, mailbox)
                actor.scope.deliver(Envelope(to, node.transport.actor, channel, b"\x90"))
        assert not actor.scope.ended
        await js.add_stream(name="A")


async def test_a_spare_drops_what_was_meant_for_a_gateway(tmp_path):
    async with running(tmp_path, 1) as (cluster, _):
        spare, sender = cluster.actors(0, "spare")[0], cluster.machines[0].node.transport.actor
        for channel in Channel.CLIENT, Channel.GATEWAY, Channel.MACHINE:
            spare.scope.deliver(Envelope(spare.transport.actor, sender, channel, b"\x90"))
        assert not spare.scope.ended


def test_an_actor_starts_without_the_slow_imports_that_few_need():
    code = "import sys, jetray.actors.actor, jetray.actors.node.node; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"aiohttp", "nats", "ray", "rich"} & set(loaded)
