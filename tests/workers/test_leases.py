"""Crashes, timeouts and blocked loops, in real worker processes with their watchdogs."""

import asyncio
import json
import signal
from functools import partial

import pytest

from jetray.protocol import group_api
from jetray.workers import Settings
from tests.support.waiting import eventually
from tests.workers import process
from tests.workers.rig import ProcessWorker, Rig, is_gone


@pytest.fixture
def writes(tmp_path, monkeypatch):
    """Gives what the handlers have written, each as key, payload and delivery count."""
    monkeypatch.setattr(group_api, "MIN_SUPERVISED_LEASE_S", process.LEASE_S)
    monkeypatch.setenv("WRITES", str(path := tmp_path / "writes"))
    path.touch()
    return lambda: path.read_text().split()


async def is_asking(rig):
    reply = await rig.client.request("$JETRAY.GROUP.INFO.S.G", b"", 15)
    return any(member["asking"] for member in json.loads(reply.data)["members"])


async def test_a_key_that_crashes_its_worker_costs_one_dead_letter(jetray_server, writes):
    rig = await Rig.create(jetray_server, max_deliver=1)
    await rig.publish("abcdexfghij")
    async with rig.pool("one_key_crashes", max_workers=1):
        await eventually(rig.is_drained, 60)
    assert sorted(each[0] for each in writes()) == list("abcdefghij")
    assert (await rig.js.stream_info("DEAD")).state.messages == 1
    assert (await rig.js.get_msg("DEAD", 1)).headers["Jetray-Key"] == "x"


@pytest.mark.parametrize("handler", ["blocks_its_loop", "holds_the_gil"])
async def test_a_lease_lasts_while_its_handler_blocks_the_worker(jetray_server, writes, handler):
    rig = await Rig.create(jetray_server, ack_wait=1)
    await rig.publish("a", count=2)
    async with rig.pool(handler):
        await eventually(rig.is_drained, 60)
    assert writes() == ["a0/1", "a1/1"]


@pytest.mark.parametrize("handler", ["hangs", "hangs_in_a_thread", "blocks_its_loop_for_good"])
async def test_a_handler_that_outlasts_its_timeout_is_killed_before_the_retry(
    jetray_server, writes, handler
):
    rig = await Rig.create(jetray_server, ack_wait=1)
    await rig.publish("a", count=2)
    async with rig.pool(handler, handler_timeout_s=1):
        await eventually(lambda: rig.workers and writes(), 60)
        assert rig.workers[0].process.returncode == -signal.SIGKILL
        await eventually(rig.is_drained, 60)
    assert writes() == ["a0/2", "a1/1"]


async def test_a_timeout_counts_and_ends_the_handlers_children(jetray_server, writes, tmp_path):
    rig = await Rig.create(jetray_server, max_deliver=1)
    await rig.publish("ab")
    async with rig.pool("hangs_in_a_child", handler_timeout_s=1):
        await eventually(rig.is_drained, 60)
    assert writes() == ["b0/1"]
    assert (await rig.js.get_msg("DEAD", 1)).headers["Jetray-Deliveries"] == "1"
    await eventually(lambda: is_gone(int((tmp_path / "child").read_text())))


async def test_a_worker_that_is_cut_off_is_killed_while_its_lease_stands(jetray_server, writes):
    rig, cut, sockets = await Rig.create(jetray_server, ack_wait=4), False, []

    async def forward(reader, writer):
        sockets.append(writer)
        while data := await reader.read(1 << 16):
            if not cut:
                writer.write(data)

    async def relay(reader, writer):
        upstream = await asyncio.open_connection("127.0.0.1", jetray_server.ports[0])
        both = forward(reader, upstream[1]), forward(upstream[0], writer)
        await asyncio.gather(*both, return_exceptions=True)

    await rig.publish("a")
    async with await asyncio.start_server(relay, "127.0.0.1") as proxy:
        url = f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        worker = ProcessWorker(
            "starts_and_hangs", Settings(stream="S", group="G", servers=url), "w"
        )
        await eventually(writes, 60)
        cut = True
        await (await rig.js.pull_subscribe_bind("G", "S")).fetch(1, timeout=20)
        assert is_gone(worker.process.pid)
        assert await worker.task == -signal.SIGKILL
        for each in sockets:
            each.close()


async def test_a_paused_worker_does_not_start_a_message_whose_lease_has_ended(
    jetray_server, writes, capfd
):
    rig = await Rig.create(jetray_server, ack_wait=1)
    async with rig.pool("write", min_workers=1):
        await eventually(partial(is_asking, rig), 60)
        rig.workers[0].process.send_signal(signal.SIGSTOP)
        try:
            await rig.publish("a")
            other = await rig.js.pull_subscribe_bind("G", "S")
            (again,) = await other.fetch(1, timeout=20)
            await again.ack_sync(15)
        finally:
            rig.workers[0].process.send_signal(signal.SIGCONT)
        await rig.js.publish("s.a", b"1")
        await eventually(rig.is_drained, 60)
    assert (again.metadata.num_delivered, writes()) == (2, ["a1/1"])
    assert "message 1 was not started" in capfd.readouterr().err
