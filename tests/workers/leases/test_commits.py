"""Handlers with state: each message's value and outputs take effect exactly once."""

import asyncio
import threading
from itertools import accumulate

import pytest

from jetray.protocol.api.commit_api import VALUE_BYTES
from jetray.workers import WorkerError
from jetray.workers.leases import run_length
from tests.cluster import Cluster
from tests.support.servers import Server
from tests.support.waiting import eventually
from tests.workers.rig import Rig


def total(message):
    value = b"%d" % (int(message.state or 0) + int(message.data))
    message.set_state(value)
    message.publish("totals." + message.key.decode(), value)


def totals_of(amounts):
    return [b"%d" % each for each in accumulate(amounts)]


async def assert_exact(rig, keys, amounts):
    assert await rig.outputs() == {str(key): totals_of(amounts) for key in keys}
    assert await rig.values() == {str(key): b"%d" % sum(amounts) for key in keys}


@pytest.fixture
def whole_runs(monkeypatch):
    """However busy the machine is, a run is not cut short."""
    monkeypatch.setattr("jetray.workers.leases.calls.RUN_S", 3600)


@pytest.mark.parametrize(("run", "is_async"), [(None, False), (1, False), (7, True)])
async def test_totals_are_exact_though_handlers_fail_after_their_changes(
    jetray_server, run, is_async
):
    rig, failed = await Rig.create(jetray_server, "state"), set()
    await rig.publish(range(5), count=20)

    def handler(message):
        total(message)
        if message.sequence % 13 == 0 and message.sequence not in failed:
            failed.add(message.sequence)
            raise KeyError("once")

    async def async_handler(message):
        await asyncio.sleep(0)
        handler(message)

    async with rig.pool(async_handler if is_async else handler, run=run, concurrency=2):
        await eventually(rig.is_drained)
    await assert_exact(rig, range(5), range(20))
    assert len(failed) == 7


async def test_a_run_has_one_commit(jetray_server, whole_runs):
    rig = await Rig.create(jetray_server, "state")
    await rig.publish("a", count=21)
    answers = await (await jetray_server.connect()).subscribe("_INBOX.>")
    async with rig.pool(total, run=20):
        await eventually(rig.is_drained)
    replies = [(await answers.next_msg()).data for _ in range(answers.pending_msgs)]
    assert 2 <= replies.count(b'{"outcome":"committed"}') <= 3  # the first pull is of one message
    await assert_exact(rig, "a", range(21))


async def test_a_value_may_be_empty_deleted_or_given_a_lifetime(jetray_server):
    rig, seen = await Rig.create(jetray_server, "state"), []
    steps = [
        lambda message: message.set_state(b""),
        lambda message: message.publish("totals.a", headers={"Trace": "t 1"}),
        lambda message: message.delete_state(),
        lambda message: message.set_state(b"brief", ttl=0.05),
    ]
    await rig.publish("a", count=len(steps))

    def handler(message):
        seen.append(message.state)
        steps[int(message.data)](message)

    async def has_expired():
        return not await rig.values()

    async with rig.pool(handler, run=1):
        await eventually(rig.is_drained)
    await eventually(has_expired)
    assert seen == [None, b"", b"", None] and await rig.outputs() == {"a": [b""]}
    assert (await rig.js.get_msg("OUT", 1)).headers["Trace"] == "t 1"


async def test_a_run_that_is_too_large_for_one_commit_takes_several(jetray_server, whole_runs):
    rig, sizes = await Rig.create(jetray_server, "state"), []
    await rig.publish("a", count=6)

    def handler(message):
        sizes.append(len(message.state or b""))
        message.set_state(message.data * VALUE_BYTES)
        message.publish("totals.a", message.data * 200_000)

    async with rig.pool(handler, run=6):
        await eventually(rig.is_drained)
    assert sizes == [0, *[VALUE_BYTES] * 5]
    assert await rig.outputs() == {"a": [b"%d" % n * 200_000 for n in range(6)]}


async def test_a_refused_commit_fails_only_the_message_at_fault(jetray_server, whole_runs, caplog):
    rig = await Rig.create(jetray_server, "state", max_deliver=1)
    await rig.publish("a", count=8)

    def handler(message):
        total(message)
        if message.data == b"4":
            message.publish("no.stream")

    async with rig.pool(handler, run=8, max_workers=1):
        await eventually(rig.is_drained)
    await assert_exact(rig, "a", [0, 1, 2, 3, 5, 6, 7])
    (dead,) = await rig.stored("DEAD")
    assert dead.data == b"4" and "no.stream" in dead.headers["Jetray-Error"]
    assert "the commit of message 5 was refused" in caplog.text
    assert rig.workers[0].stats.commits_refused == 2


async def test_a_slow_message_does_not_hold_back_the_commits_before_it(jetray_server):
    rig, release = await Rig.create(jetray_server, "state"), threading.Event()
    await rig.publish("a", count=6)

    def handler(message):
        if message.data == b"4":
            release.wait(60)
        total(message)

    async def has_committed_four():
        return await rig.values() == {"a": b"6"}

    async with rig.pool(handler, run=6):
        try:
            await eventually(has_committed_four)
        finally:
            release.set()
        await eventually(rig.is_drained)
    await assert_exact(rig, "a", range(6))


async def test_a_worker_that_crashes_in_a_run_leaves_no_trace(jetray_server):
    rig = await Rig.create(jetray_server, "state", ack_wait=3600)
    await rig.publish("ab", count=8)

    async def handler(message):
        total(message)
        if message.sequence == 9 and len(rig.workers) == 1:
            rig.workers[0].task.cancel()
            await asyncio.Event().wait()

    async with rig.pool(handler, run=8, max_workers=1):
        await eventually(rig.is_drained)
    await assert_exact(rig, "ab", range(8))
    assert len(rig.workers) == 2


async def test_a_commit_is_sent_again_until_the_group_has_a_leader(tmp_path):
    async with Cluster(tmp_path, nodes=3) as cluster, Server(cluster, is_jetray=True) as server:
        rig, calls = await Rig.create(server, "state", replicas=3, ack_wait=3600), []
        await rig.publish("a", count=4)

        async def handler(message):
            calls.append(message.sequence)
            total(message)
            if len(calls) == 2:
                await cluster.kill(await cluster.leader_of("S", "G"), "consumer")
                killed.set()

        killed = asyncio.Event()
        async with rig.pool(handler, run=1):
            await killed.wait()
            await eventually(lambda: len(calls) >= 4, 60)
        await assert_exact(rig, "a", range(4))
        assert calls == [1, 2, 3, 4]


async def test_a_commit_waits_for_a_full_outbox_and_uses_up_no_delivery(tmp_path, caplog):
    cluster = Cluster(tmp_path, 1, "consumer: {outbox_bytes: 1048576}")
    async with cluster, Server(cluster, is_jetray=True) as server:
        rig, calls = await Rig.create(server, "state", max_deliver=1), []
        await rig.js.update_stream(name="OUT", subjects=["totals.*"], max_msgs=1, discard="new")
        await rig.publish("a", count=6)

        def handler(message):
            calls.append(message.sequence)
            message.publish("totals.a", message.data * 400_000)

        async with rig.pool(handler):
            try:
                await eventually(lambda: "waits, and is sent again" in caplog.text)
            finally:
                await rig.js.update_stream(name="OUT", subjects=["totals.*"])
            await eventually(rig.is_drained)
        assert await rig.outputs() == {"a": [b"%d" % n * 400_000 for n in range(6)]}
        assert calls == [1, 2, 3, 4, 5, 6] and "full" in caplog.text


async def test_a_handler_that_outlives_its_group_takes_no_effect_in_the_next(jetray_server, caplog):
    rig, recreated, calls = await Rig.create(jetray_server, "state"), asyncio.Event(), []
    config = (await rig.js.consumer_info("S", "G")).config
    await rig.publish("a")

    async def handler(message):
        calls.append(message.sequence)
        await recreated.wait()
        total(message)

    async with rig.pool(handler, min_workers=1):
        try:
            await eventually(lambda: calls)
            await rig.js.delete_consumer("S", "G")
            await rig.js.add_consumer("S", config)
        finally:
            recreated.set()
        await eventually(rig.is_drained)
        await eventually(lambda: "may not have taken effect" in caplog.text)
    await assert_exact(rig, "a", [0])
    assert calls == [1, 1]


async def test_a_worker_that_is_stopping_gives_up_a_commit_that_must_wait(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("jetray.workers.leases.answers.STOPPING_S", 0)
    cluster = Cluster(tmp_path, 1, "consumer: {outbox_bytes: 1048576}")
    async with cluster, Server(cluster, is_jetray=True) as server:
        rig, calls = await Rig.create(server, "state"), []
        await rig.js.update_stream(name="OUT", subjects=["totals.*"], max_bytes=1, discard="new")
        await rig.publish("a", count=3)

        def handler(message):
            calls.append(message.sequence)
            message.set_state(message.data)
            message.publish("totals.a", message.data * 600_000)

        async with rig.pool(handler, run=1):
            await eventually(lambda: 3 in calls)
        assert "the worker stops without the commit of message 3" in caplog.text
        assert await rig.values() == {"a": b"1"}


async def test_leases_are_handed_back_when_a_quick_handler_hangs(jetray_server, monkeypatch):
    monkeypatch.setattr(run_length, "RUN_S", 3600)
    monkeypatch.setattr("jetray.workers.member.SURPLUS_S", 0.05)
    rig, release = await Rig.create(jetray_server, "state", max_deliver=1), asyncio.Event()

    async def handler(message):
        if message.key == b"hangs":
            await release.wait()
        total(message)

    async def has_delivered_both():
        return (await rig.js.consumer_info("S", "G")).delivered.stream_seq == 42

    async def asks_for_many():
        return any(each.get("asking", 0) > 8 for each in (await rig.ask("INFO"))["members"])

    async with rig.pool(handler, concurrency=1, max_workers=1):
        try:
            await rig.publish("a", count=40)
            await eventually(rig.is_drained)
            await eventually(asks_for_many)
            await rig.publish(["hangs", "b"])
            other = await rig.js.pull_subscribe_bind("G", "S")
            await eventually(has_delivered_both)
            (message,) = await other.fetch(1, timeout=20)
            await message.ack_sync(15)
        finally:
            release.set()
    assert message.subject == "s.b" and not await rig.stored("DEAD")


@pytest.mark.parametrize(("max_ack_pending", "longest"), [(-1, 64), (1000, 62), (10, 1)])
def test_a_run_grows_for_a_quick_handler_and_shrinks_at_once_for_a_slow_one(
    max_ack_pending, longest
):
    length, lengths = run_length.RunLength(max_ack_pending, calls=1), []
    for latency_s in [1e-5] * 7 + [1.0]:
        length.measure(latency_s)
        lengths.append(length.messages)
    assert lengths == [min(each, longest) for each in (2, 4, 8, 16, 32, 64, 64, 1)]


async def test_a_change_after_the_handler_has_ended_raises(jetray_server):
    rig, seen = await Rig.create(jetray_server, "state"), []
    await rig.publish("a")
    async with rig.pool(seen.append):
        await eventually(rig.is_drained)
    with pytest.raises(RuntimeError, match="handler has ended"):
        seen[0].set_state(b"late")


@pytest.mark.parametrize("name", ["Jetray-State", "Jetray-State ", "Jetray-State\xa0"])
async def test_a_publishers_header_is_never_taken_for_the_value(jetray_server, name):
    rig, seen = await Rig.create(jetray_server, "state"), []
    _, raw = await asyncio.open_connection("127.0.0.1", jetray_server.ports[0])
    block = f"NATS/1.0\r\n{name}: Nw==\r\n\r\n".encode()
    raw.write(b'CONNECT {"verbose":false,"headers":true}\r\n')
    raw.write(b"HPUB s.a %d %d\r\n%b\r\n" % (len(block), len(block), block))
    async with rig.pool(lambda message: seen.append(message.state)):
        await eventually(lambda: seen)
    raw.close()
    assert seen == [None]


async def test_state_on_a_message_without_a_key_fails_that_message(jetray_server):
    rig = await Rig.create(jetray_server, "state", max_deliver=1)
    await rig.js.publish("s", b"1")
    async with rig.pool(total):
        await eventually(rig.is_drained)
    assert "has no key" in (await rig.js.get_msg("DEAD", 1)).headers["Jetray-Error"]


@pytest.mark.parametrize("kind", ["group", "plain"])
async def test_state_on_a_consumer_without_it_stops_the_pool_and_loses_nothing(jetray_server, kind):
    rig = await Rig.create(jetray_server, kind, max_deliver=1)
    await rig.js.publish("s.a", b"1", headers={"Jetray-State": "Nw=="})
    with pytest.raises(WorkerError, match=r"message\.state needs a group with state"):
        async with rig.pool(total) as (_, running):
            await asyncio.wait([running], timeout=20)
    assert not await rig.is_drained() and not await rig.stored("DEAD")
