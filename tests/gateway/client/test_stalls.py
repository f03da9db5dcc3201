"""Publishers wait for a subscriber that is behind, on their own gateway or on another."""

import asyncio

import pytest

from jetray.gateway.client import stalls
from tests.e2e.test_slow_subscribers import PUB, burst, connect, publish, read
from tests.gateway.client.test_connections import never_reading
from tests.gateway.rig import Rig
from tests.support.waiting import eventually

SMALL = {"max_pending": 8 << 20, "window_bytes": 1 << 20, "write_deadline_s": 3600}
COUNT = 2_048  # 34 MB


async def test_a_burst_reaches_a_slower_subscriber_on_another_gateway():
    async with Rig(2, **SMALL) as rig:
        assert await burst(*rig.ports, COUNT, 40e6) == COUNT


async def test_many_publishers_are_slowed_together():
    async with Rig(**SMALL) as rig:
        subscriber = await asyncio.to_thread(connect, rig.port, b"SUB burst 1")
        publishers = [await asyncio.to_thread(connect, rig.port) for _ in range(4)]
        received, *_ = await asyncio.gather(
            asyncio.to_thread(read, subscriber, COUNT, 40e6),
            *(asyncio.to_thread(publish, each, COUNT // 4) for each in publishers),
        )
        for each in (subscriber, *publishers):
            each.close()
    assert received == COUNT


@pytest.mark.parametrize("node", [0, 1])
async def test_a_stuck_subscriber_is_cut_off(node):
    async with Rig(2, **SMALL, max_stall_s=0.5) as rig:
        publisher = await rig.raw(0)
        with never_reading(rig.ports[node], b"burst"):
            await eventually(lambda: rig.running[node].status().subscriptions == 1)
            await (await rig.raw(node)).sub("other")
            await publisher.send(PUB * COUNT)
            await eventually(lambda: rig.running[node].status().slow_consumers == 1)


@pytest.mark.parametrize("node", [0, 1])
async def test_only_its_own_publishers_wait_for_a_subscriber_until_it_leaves(node, monkeypatch):
    monkeypatch.setattr(stalls, "STALL_BYTES_PER_S", 1)
    async with Rig(2, **SMALL, max_stall_s=3600) as rig:
        publisher, bystander, listener = await rig.raw(0), await rig.raw(0), await rig.raw(node)
        with never_reading(rig.ports[node], b"burst"):
            await eventually(lambda: rig.running[node].status().subscriptions == 1)
            await listener.sub("other")
            sending = asyncio.create_task(publisher.send(PUB * COUNT))
            await eventually(lambda: rig.running[0].status().paused_connections)
            await bystander.pub("other", b"x")
            assert (await listener.next_msg()).data == b"x"
            assert not sending.done()
        await sending
        await publisher.flush()
        assert rig.running[node].status().slow_consumers == 0


async def test_with_no_max_stall_publishers_never_wait():
    async with Rig(**SMALL, max_stall_s=0) as rig:
        assert await burst(rig.port, rig.port, COUNT, 10e6) < COUNT
        assert rig.running[0].status().slow_consumers == 1


async def test_of_the_clients_in_one_envelope_only_the_subscribers_publisher_waits(monkeypatch):
    monkeypatch.setattr(stalls, "STALL_BYTES_PER_S", 1)
    async with Rig(2, **SMALL, max_stall_s=3600) as rig:
        slow = await rig.logged_in(1, b"SUB slow 1\r\n")
        await rig.logged_in(1, b"SUB fast 1\r\n")
        slow.write = lambda _: slow.pending_bytes()
        slow.pending_bytes = lambda: SMALL["max_pending"]
        slow.connection.on_backlog()
        await slow.send(b"PING\r\n")
        clients = [await rig.logged_in(0) for _ in range(3)]
        for client, subject in zip(clients, [b"fast", b"slow", b"fast"], strict=True):
            client.connection.on_data(b"PUB %b 0\r\n\r\n" % subject)
        await eventually(lambda: clients[1].paused)
        assert [client.paused for client in clients] == [False, True, False]
