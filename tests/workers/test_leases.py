"""Crashes, timeouts and blocked loops, in real worker processes with their watchdogs.

No test races a lease or a timeout, so a busy machine only slows them. `test_watchdog.py` has the
exact times.
"""

import asyncio
import json
import os
import signal
import time
from contextlib import contextmanager
from functools import partial

import psutil
import pytest

from jetray.workers import Settings
from tests.support.waiting import eventually
from tests.workers import process
from tests.workers.rig import ProcessWorker, Rig, is_gone

WAIT_S = 60
LEASE_S = process.FOREVER_S  # it never runs out in a test
AT_ONCE = {"handler_timeout_s": 0.05}


@pytest.fixture
def writes(tmp_path, monkeypatch):
    """Gives what the handlers have written, each as key, payload and delivery count."""
    monkeypatch.setenv("WRITES", str(path := tmp_path / "writes"))
    path.touch()
    return lambda: path.read_text().split()


async def member_that_is(state, rig):
    reply = await rig.client.request("$JETRAY.GROUP.INFO.S.G", b"", 15)
    members = json.loads(reply.data)["members"]
    return next((each["name"] for each in members if each.get(state)), None)


@contextmanager
def paused(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def watchdog_of(worker):
    (watchdog,) = psutil.Process(worker.process.pid).children()
    return watchdog.pid


async def test_a_key_that_crashes_its_worker_costs_one_dead_letter(jetray_server, writes):
    rig = await Rig.create(jetray_server, max_deliver=1, ack_wait=LEASE_S)
    await rig.publish("abcdexfghij")
    async with rig.pool("one_key_crashes", max_workers=1):
        await eventually(rig.is_drained, WAIT_S)
    assert sorted(each[0] for each in writes()) == list("abcdefghij")
    assert (await rig.js.stream_info("DEAD")).state.messages == 1
    assert (await rig.js.get_msg("DEAD", 1)).headers["Jetray-Key"] == "x"


async def test_a_message_that_kills_on_receipt_costs_one_dead_letter(
    jetray_server, writes, monkeypatch
):
    monkeypatch.setattr("jetray.consumer.groups.supervised.UNCOUNTED_DELIVERIES", 1)
    rig = await Rig.create(jetray_server, max_deliver=1, ack_wait=LEASE_S)
    await rig.publish(["a", "fatal", "b"])
    async with rig.pool("write", max_workers=1):
        await eventually(rig.is_drained, WAIT_S)
    assert {each[0] for each in writes()} == {"a", "b"}
    assert (await rig.js.stream_info("DEAD")).state.messages == 1
    assert (await rig.js.get_msg("DEAD", 1)).headers["Jetray-Key"] == "fatal"


@pytest.mark.parametrize(
    ("handler", "kind"), [("blocks_its_loop", "group"), ("holds_the_gil", "state")]
)
async def test_a_lease_is_renewed_while_its_handler_blocks_the_worker(
    jetray_server, writes, tmp_path, handler, kind
):
    rig = await Rig.create(jetray_server, kind, ack_wait=LEASE_S)
    os.mkfifo(tmp_path / "release")
    await rig.publish("a", count=2)
    async with rig.pool(handler):
        await eventually((tmp_path / "blocked").exists, WAIT_S)
        try:
            replies, renewals = await (await jetray_server.connect()).subscribe("_INBOX.>"), 0
            async with asyncio.timeout(WAIT_S):
                while renewals < 3:
                    headers = (await replies.next_msg(WAIT_S)).headers or {}
                    renewals += headers.get("Description") == "Lease Renewed"
            assert not writes()
        finally:
            release = os.open(tmp_path / "release", os.O_RDWR)
        await eventually(rig.is_drained, WAIT_S)
    os.close(release)
    assert writes() == ["a0/1", "a1/1"]


@pytest.mark.parametrize("handler", ["hangs", "hangs_in_a_thread", "blocks_its_loop_for_good"])
async def test_a_handler_that_outlasts_its_timeout_is_killed_before_the_retry(
    jetray_server, writes, handler
):
    rig = await Rig.create(jetray_server, ack_wait=LEASE_S)
    await rig.publish("a", count=2)
    async with rig.pool(handler, first=AT_ONCE):
        await eventually(writes, WAIT_S)
        assert rig.workers[0].process.returncode == -signal.SIGKILL
        await eventually(rig.is_drained, WAIT_S)
    assert writes() == ["a0/2", "a1/1"]


async def test_a_timeout_counts_and_ends_the_handlers_children(jetray_server, writes, tmp_path):
    rig = await Rig.create(jetray_server, max_deliver=1, ack_wait=LEASE_S)
    (child := tmp_path / "child").touch()
    async with rig.pool("hangs_in_a_child", first=AT_ONCE, min_workers=1, max_workers=1):
        await eventually(partial(member_that_is, "asking", rig), WAIT_S)
        with paused(watchdog_of(rig.workers[0])):
            await rig.publish("a")
            await eventually(child.read_text, WAIT_S)
            await eventually(partial(member_that_is, "isolating", rig), WAIT_S)
        await eventually(rig.is_drained, WAIT_S)
    assert not writes()
    assert (await rig.js.get_msg("DEAD", 1)).headers["Jetray-Deliveries"] == "1"
    await eventually(lambda: is_gone(int(child.read_text())))


async def test_a_worker_that_is_cut_off_is_killed(jetray_server, writes, capfd):
    rig, cut, sockets = await Rig.create(jetray_server, ack_wait=1), False, []

    async def forward(reader, writer):
        sockets.append(writer)
        while data := await reader.read(1 << 16):
            if not cut:
                writer.write(data)

    async def relay(reader, writer):
        upstream = await asyncio.open_connection("127.0.0.1", jetray_server.ports[0])
        both = forward(reader, upstream[1]), forward(upstream[0], writer)
        await asyncio.gather(*both, return_exceptions=True)

    async with await asyncio.start_server(relay, "127.0.0.1") as proxy:
        url = f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        settings = Settings(stream="S", group="G", servers=url)
        worker = ProcessWorker("starts_and_hangs", settings, "w")
        await eventually(partial(member_that_is, "asking", rig), WAIT_S)
        with paused(watchdog_of(worker)):
            await rig.publish("a")
            await eventually(writes, WAIT_S)
            cut = True
        assert await asyncio.wait_for(worker.task, WAIT_S) == -signal.SIGKILL
        for each in sockets:
            each.close()
    assert "has not renewed the lease of message 1 in time" in capfd.readouterr().err


async def test_a_paused_worker_does_not_start_a_message_whose_lease_has_ended(
    jetray_server, writes, capfd
):
    rig = await Rig.create(jetray_server, ack_wait=LEASE_S)
    async with rig.pool("write", min_workers=1, max_workers=1, concurrency=1):
        name = await eventually(partial(member_that_is, "asking", rig), WAIT_S)
        with paused(rig.workers[0].process.pid):
            earliest_end_s = time.monotonic() + process.SHORTEST_LEASE_S
            await rig.publish("a")
            await eventually(partial(member_that_is, "leases", rig), WAIT_S)
            await eventually(lambda: time.monotonic() > earliest_end_s)
            evict = json.dumps({"member": name}).encode()
            await rig.client.request("$JETRAY.GROUP.EVICT.S.G", evict, 15)
            (again,) = await (await rig.js.pull_subscribe_bind("G", "S")).fetch(1, timeout=20)
            await again.ack_sync(15)
        await rig.js.publish("s.a", b"1")
        await eventually(rig.is_drained, WAIT_S)
    assert (again.metadata.num_delivered, writes()) == (2, ["a1/1"])
    assert "message 1 was not started" in capfd.readouterr().err
