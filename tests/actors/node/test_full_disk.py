"""Nodes that share a real, small disk, whose last byte another file takes again and again."""

import asyncio
import logging
import shutil
from contextlib import suppress
from functools import partial

import pytest
from nats.js.errors import APIError

from jetray.actors import reserve
from jetray.actors.node.disk_space import DiskSpace
from jetray.actors.reserve import DiskReserve
from jetray.store.limits import MIB, Limits
from tests.actors.node.test_node import healthy, publish, running
from tests.support.resources import small_disk
from tests.support.waiting import eventually

CONFIG = "replica: {store: {reserve_bytes: 32MB, segment_bytes: 256KB}}"
RESERVE_BYTES = 4 * MIB
PAYLOAD = bytes(10_000)


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path) as disk:
        yield disk


async def refusal(js, subject):
    try:
        await js.publish(subject, PAYLOAD)
    except APIError as error:
        return error.err_code, error.description
    return None


def stored_bytes(node):
    total = 0
    for path in node.glob("replicas/S*/*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def test_a_reserve_that_was_copied_as_a_sparse_file_is_allocated_again(disk):
    with (disk.path / reserve.FILE).open("wb") as file:
        file.truncate(RESERVE_BYTES)
    DiskSpace(disk.path, Limits(reserve_bytes=8 * RESERVE_BYTES)).check()
    assert (disk.path / reserve.FILE).stat().st_blocks * 512 >= RESERVE_BYTES


async def test_a_leader_with_room_refuses_what_its_full_followers_would_need(
    disk, tmp_path_factory
):
    """Or it would fill their reserves, and then no purge could commit."""
    directory = tmp_path_factory.mktemp("cluster")
    for name in "n2", "n3":
        (disk.path / name).mkdir()
        (directory / name).symlink_to(disk.path / name)
    async with running(directory, 3, CONFIG) as (cluster, js):
        await js.add_stream(name="S", num_replicas=3)
        await healthy(cluster)
        if await cluster.leader_of("S") != 0:
            preferred = b'{"placement": {"preferred": "n1"}}'
            await js._nc.request("$JS.API.STREAM.LEADER.STEPDOWN.S", preferred, 10)
        await publish(js, "S", "before")
        disk.fill()
        answer = await eventually(partial(refusal, js, "S"), poll_s=0)
        assert answer == (10023, "insufficient resources: the disk is full")
        assert await js.purge_stream("S")
        assert (await js.stream_info("S")).state.messages == 0
        disk.free()
        await publish(js, "S", "after")
        assert await cluster.leader_of("S") == 0


@pytest.mark.parametrize(("nodes", "restart"), [(1, False), (3, True)])
async def test_a_full_disk_is_purged_and_drained(disk, caplog, nodes, restart):
    caplog.set_level(logging.INFO, "jetray")
    reserves = [DiskReserve(disk.path / f"n{number + 1}") for number in range(nodes)]
    async with running(disk.path, nodes, CONFIG) as (cluster, js):
        for name, retention in {"PURGED": "limits", "GONE": "limits", "Q": "workqueue"}.items():
            await js.add_stream(name=name, retention=retention, num_replicas=nodes)
            await asyncio.gather(*(js.publish(name, PAYLOAD) for _ in range(100)))
        await js.add_consumer("Q", durable_name="old")
        await healthy(cluster)
        disk.fill()
        assert shutil.disk_usage(disk.path).free == 0
        if restart:
            await cluster.crash(*range(nodes))
            disk.fill()
            await cluster.start(*range(nodes))
            await healthy(cluster)
            await eventually(lambda: js._nc.is_connected)
        answer = await eventually(partial(refusal, js, "PURGED"))
        assert answer == (10023, "insufficient resources: the disk is full")
        await eventually(lambda: "is full, so streams refuse publishes" in caplog.text)

        pulls = await js.pull_subscribe_bind("old", "Q")
        for _ in range(10):
            disk.fill()
            for message in await pulls.fetch(10, 10):
                await message.ack_sync(10)
        assert (await js.stream_info("Q")).state.messages == 0
        for request in (
            partial(js.delete_msg, "PURGED", 1),
            partial(js.purge_stream, "PURGED"),
            partial(js.delete_stream, "GONE"),
        ):
            disk.fill()
            assert await request()
        assert (await js.stream_info("PURGED")).state.messages == 0
        await eventually(lambda: stored_bytes(disk.path / "n1") < 10 * len(PAYLOAD))

        disk.free()
        assert await publish(js, "Q", "after") == 101
        await eventually(lambda: "has room again" in caplog.text)
        await eventually(lambda: {each.size_bytes for each in reserves} == {RESERVE_BYTES})
