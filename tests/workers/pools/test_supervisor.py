import asyncio
from dataclasses import replace

import pytest

from jetray.workers import Settings, group_client
from jetray.workers.pools import supervisor
from jetray.workers.pools.resources import lacking
from jetray.workers.pools.supervisor import WorkerCounts
from tests.support.waiting import eventually
from tests.workers.rig import Rig, TaskWorker


@pytest.mark.parametrize("kind", ["group", "plain"])
async def test_a_paused_consumers_pool_shrinks_to_its_minimum_and_then_grows(jetray_server, kind):
    rig, gate = await Rig.create(jetray_server, kind), asyncio.Event()
    await rig.publish("abcdefgh")
    async with rig.pool(lambda _: gate.wait(), concurrency=1, min_workers=1, idle_s=0):
        await eventually(lambda: len(rig.alive) == 8)
        await rig.js.pause_consumer("S", "G", "2100-01-01T00:00:00Z")
        await rig.publish("ijk")
        gate.set()
        await eventually(lambda: len(rig.alive) == 1)
        assert not await rig.is_drained()
        gate.clear()
        await rig.js.resume_consumer("S", "G")
        try:
            await eventually(lambda: len(rig.alive) >= 3)
        finally:
            gate.set()


@pytest.mark.parametrize(
    ("needed", "short"),
    [
        ({"CPU": 2}, None),
        ({"CPU": 0, "GPU": 1}, None),
        ({"CPU": 3}, "CPU"),
        ({"CPU": 3, "disk": 1}, "disk"),
        ({"CPU": 3, "GPU": 1}, "CPU"),
    ],
)
def test_a_worker_needs_all_its_resources_on_one_node(needed, short):
    assert lacking(needed, [{"CPU": 2}, {"CPU": 1, "GPU": 1}]) == short


def test_counts_name_only_the_states_that_have_workers():
    assert str(WorkerCounts()) == "0 running"
    parts = [WorkerCounts(running=1, stopping=2), WorkerCounts(waiting=3, waiting_for="disk")]
    text = "1 running, 3 waiting for the resource disk, 2 stopping"
    assert str(WorkerCounts.total(parts)) == text


async def test_a_persistent_pool_keeps_its_running_worker_while_others_fail_to_start(
    jetray_server, monkeypatch
):
    monkeypatch.setattr(supervisor, "POLL_S", 0.002)
    rig, stop, seen = await Rig.create(jetray_server), asyncio.Event(), []
    settings = Settings(stream="S", group="G", servers=jetray_server.urls, min_workers=2)
    unreachable = replace(settings, servers="127.0.0.1:1")

    def launch(name):
        rig.workers.append(TaskWorker(seen.append, unreachable if rig.workers else settings, name))
        return rig.workers[-1]

    async with group_client.connect(settings, "pool") as group, asyncio.TaskGroup() as tasks:
        tasks.create_task(supervisor.PoolSupervisor(group, launch, persistent=True).run(stop))
        await eventually(lambda: len(rig.workers) > supervisor.FAILED_STARTS + 2)
        await rig.publish("a")
        await eventually(lambda: seen)
        stop.set()
