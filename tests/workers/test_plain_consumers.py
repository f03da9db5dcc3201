"""Pools on a pull consumer that is no group."""

import asyncio
import time

import pytest

from jetray.workers import WorkerError
from tests.support.waiting import eventually
from tests.workers.rig import Rig


async def test_one_subject_is_handled_in_parallel_by_as_many_workers_as_it_needs(jetray_server):
    rig, held, release = await Rig.create(jetray_server, "plain"), [], asyncio.Event()
    headers = {"Jetray-Key": "k", "Jetray-Lease": "x", "Jetray-Suspect": "true"}
    for _ in range(6):
        await rig.js.publish("s.a", headers=headers)

    async def handler(message):
        held.append(message)
        await release.wait()

    async with rig.pool(handler, concurrency=2, run=5, idle_s=0):
        try:
            await eventually(lambda: len(held) == 6)
        finally:
            release.set()
        await eventually(rig.is_drained)
        await eventually(lambda: not rig.alive)
    assert len(rig.workers) == 3
    assert [(each.key, each.headers) for each in held] == [(None, headers)] * 6


async def test_a_message_is_kept_in_progress_while_its_handler_runs(jetray_server, monkeypatch):
    monkeypatch.setattr("jetray.protocol.api.group_api.MIN_SUPERVISED_LEASE_S", 0.4)
    rig, release = await Rig.create(jetray_server, "plain", ack_wait=3600), asyncio.Event()
    await rig.publish("a")
    replies, started_s = (
        await (await jetray_server.connect()).subscribe("_INBOX.>"),
        time.monotonic(),
    )

    async def handler(message):
        await release.wait()

    async with rig.pool(handler):
        try:
            while (reply := await replies.next_msg(20)).data or reply.headers:
                assert time.monotonic() - started_s < 20, "no in-progress was confirmed"
            assert not await rig.is_drained()
        finally:
            release.set()
        await eventually(rig.is_drained)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"deliver_subject": "to"}, "it is a push consumer"),
        ({"ack_policy": "all"}, "policy is all"),
    ],
)
async def test_a_consumer_that_no_pool_can_serve_is_refused(jetray_server, config, words):
    rig = await Rig.create(jetray_server)
    await rig.js.add_consumer("S", durable_name="C", **config)
    with pytest.raises(WorkerError, match=words):
        async with rig.pool(print, group="C"):
            pass


async def test_a_worker_is_replaced_when_its_consumer_becomes_a_group_with_state(jetray_server):
    rig, keys = await Rig.create(jetray_server, "plain"), []
    metadata = {"jetray.group.key": "tokens:2", "jetray.group.state": "true"}
    async with rig.pool(lambda message: keys.append(message.key), min_workers=1):
        await rig.publish("a")
        await eventually(rig.is_drained)
        await rig.js.delete_consumer("S", "G")
        await rig.js.add_consumer("S", durable_name="G", max_deliver=1, metadata=metadata)
        await eventually(rig.is_drained)
    assert keys == [None, b"a"]
