import asyncio
import logging
import sys
import threading
from collections import defaultdict

import pytest

from jetray.workers import Pool, Reject, Settings, WorkerError
from tests.support.waiting import eventually
from tests.workers.rig import Rig


@pytest.mark.parametrize("run", [1, 4])
async def test_each_key_completes_in_order_through_failures(jetray_server, run):
    rig, done, busy = await Rig.create(jetray_server), defaultdict(list), set()
    await rig.publish(range(12), count=10)

    async def handler(message):
        done[message.key].append("overlap") if message.key in busy else busy.add(message.key)
        await asyncio.sleep(0)
        busy.discard(message.key)
        if message.sequence % 7 == 0 and message.sequence not in failed:
            failed.add(message.sequence)
            raise ValueError("try again")
        done[message.key].append(int(message.data))

    failed = set()
    async with rig.pool(handler, concurrency=4, run=run, max_workers=3):
        await eventually(rig.is_drained)
    assert done == {b"%d" % key: list(range(10)) for key in range(12)}
    assert len(failed) == 17


async def test_plain_handlers_run_side_by_side(jetray_server):
    rig, together = await Rig.create(jetray_server), threading.Barrier(4)
    await rig.publish("abcd")
    async with rig.pool(lambda message: together.wait(15), concurrency=4, max_workers=1):
        await eventually(rig.is_drained)
    assert not together.broken


async def test_a_failure_is_logged_and_a_rejection_is_a_dead_letter(jetray_server, caplog):
    rig = await Rig.create(jetray_server)
    await rig.publish("a")

    async def handler(message):
        raise Reject("no\r\nsuch card") if message.deliveries > 1 else KeyError("first")

    async with rig.pool(handler):
        await eventually(rig.is_drained)
    assert "Traceback" in caplog.text and "KeyError: 'first'" in caplog.text
    assert "no such card" in str((await rig.js.get_msg("DEAD", 1)).headers)


async def test_a_slow_handler_is_cancelled_at_the_timeout_and_then_retried(jetray_server):
    rig, events = await Rig.create(jetray_server, ack_wait=3600), []
    await rig.publish("a")

    async def handler(message):
        events.append(message.deliveries)
        try:
            if message.deliveries == 1:
                await asyncio.Event().wait()
        finally:
            events.append("ended")

    async with rig.pool(handler, handler_timeout_s=0.1):
        await eventually(rig.is_drained)
    assert events == [1, "ended", 2, "ended"]


async def test_the_pool_follows_keys_and_not_messages(jetray_server):
    rig, gate, held = await Rig.create(jetray_server), asyncio.Event(), []
    await rig.publish("a", count=200)

    async def handler(message):
        held.append(message.key)
        await gate.wait()

    async with rig.pool(handler, concurrency=2, idle_s=0):
        await eventually(lambda: held)
        assert len(rig.workers) == 1
        await rig.publish("bcdef")
        await eventually(lambda: len(held) == 6)
        assert len(rig.workers) == 3
        gate.set()
        await eventually(rig.is_drained)
        await eventually(lambda: not rig.alive)
    assert len(held) == 205


async def test_stopping_finishes_the_work_in_hand(jetray_server):
    rig, gate, started = await Rig.create(jetray_server), asyncio.Event(), asyncio.Event()
    await rig.publish("a")

    async def handler(message):
        started.set()
        await gate.wait()

    async with rig.pool(handler) as (stop, _):
        await started.wait()
        stop.set()
        await eventually(rig.workers[0]._stop.is_set)
        gate.set()
    assert await rig.is_drained()


async def test_a_crashed_worker_frees_its_keys_long_before_ack_wait(jetray_server):
    rig, deliveries = await Rig.create(jetray_server, ack_wait=3600), []
    await rig.publish("a")

    async def handler(message):
        deliveries.append(message.deliveries)
        if message.deliveries == 1:
            rig.workers[0].task.cancel()
            await asyncio.Event().wait()

    async with rig.pool(handler):
        await eventually(rig.is_drained)
    assert deliveries == [1, 2]


async def test_other_keys_get_another_worker_while_a_suspect_runs_alone(jetray_server):
    rig, seen, gate = await Rig.create(jetray_server), [], asyncio.Event()
    await rig.publish("a")

    async def handler(message):
        seen.append((message.key, message.deliveries))
        if seen == [(b"a", 1)]:
            rig.workers[0].task.cancel()
        if message.key == b"a":
            await gate.wait()

    async with rig.pool(handler, concurrency=2):
        try:
            await eventually(lambda: (b"a", 2) in seen)
            await rig.publish("bcd")
            await eventually(lambda: {b"c", b"d"} <= dict(seen).keys())
        finally:
            gate.set()


async def test_a_missing_group_is_named(jetray_server):
    rig = await Rig.create(jetray_server)
    with pytest.raises(WorkerError, match=r"S\.nope.*not found"):
        async with rig.pool(print, group="nope"):
            pass


async def test_a_pool_does_not_start_ray_by_itself():
    with pytest.raises(WorkerError, match=r"ray\.init"):
        await Pool(print, Settings(stream="S", group="G")).serve(asyncio.Event())


async def cancelled_inside(message):
    raise asyncio.CancelledError


@pytest.mark.parametrize("fail", [cancelled_inside, lambda _: next(iter(())), sys.exit])
async def test_whatever_a_handler_raises_is_a_failure_like_any_other(jetray_server, fail):
    rig = await Rig.create(jetray_server, max_deliver=2)
    await rig.publish("a")
    async with rig.pool(fail):
        await eventually(rig.is_drained)
    assert (await rig.js.get_msg("DEAD", 1)).headers["Jetray-Deliveries"] == "2"


async def test_a_key_that_is_not_text_is_handled_like_any_other(jetray_server):
    rig, seen = await Rig.create(jetray_server), []
    _, raw = await asyncio.open_connection("127.0.0.1", jetray_server.ports[0])
    raw.write(b'CONNECT {"verbose":false}\r\nPUB s.\xff 0\r\n\r\n')
    async with rig.pool(seen.append):
        await eventually(lambda: seen)
    raw.close()
    assert (seen[0].key, seen[0].subject) == (b"\xff", "s.\udcff")


async def test_a_status_line_that_is_not_text_hides_no_header(jetray_server):
    rig, seen = await Rig.create(jetray_server), []
    _, raw = await asyncio.open_connection("127.0.0.1", jetray_server.ports[0])
    block = b"NATS/1.0 \xff\r\nA: b\r\n\r\n"
    raw.write(b'CONNECT {"verbose":false,"headers":true}\r\n')
    raw.write(b"HPUB s.a %d %d\r\n%b\r\n" % (len(block), len(block), block))
    async with rig.pool(seen.append):
        await eventually(lambda: seen)
    raw.close()
    assert seen[0].headers == {"A": "b", "Jetray-Key": "a"}


async def test_what_a_handler_quotes_is_escaped_whatever_formats_the_log(jetray_server, caplog):
    rig = await Rig.create(jetray_server)
    await rig.js.publish("s.\x1b[2J", "\x1b]0;title\x07\x9b\nforged".encode())

    def handler(message):
        raise (Reject if message.deliveries > 1 else ValueError)(message.data.decode())

    async with rig.pool(handler):
        await eventually(rig.is_drained)
    log = "\n".join(map(logging.Formatter().format, caplog.records))
    assert log.count(r"\x1b]0;title\x07\x9b") == 2 and r"s.\x1b[2J" in log
    assert log.replace("\n", "").isprintable() and "\nforged" not in log


async def test_a_group_with_the_longest_name_gets_members(jetray_server):
    rig, name, seen = await Rig.create(jetray_server), "g" * 255, []
    await rig.js.add_consumer("S", durable_name=name, metadata={"jetray.group.key": "subject"})
    await rig.publish("a")
    async with rig.pool(seen.append, group=name):
        await eventually(lambda: seen)


async def test_a_failed_lease_is_not_confused_with_one_after_a_reset(jetray_server):
    rig, seen = await Rig.create(jetray_server, ack_wait=3600), []
    await rig.publish("a")

    async def handler(message):
        seen.append(message.deliveries)
        if len(seen) == 1:
            raise Reject("not yet")

    async with rig.pool(handler, run=2):
        await eventually(rig.is_drained)
        await rig.client.request("$JS.API.CONSUMER.RESET.S.G", b'{"seq":1}', 15)
        await eventually(lambda: seen == [1, 1])
