"""Handlers that take a list."""

import asyncio
from collections import defaultdict

import pytest

from jetray.workers import Reject, Retry, WorkerError
from tests.support.waiting import eventually
from tests.workers.rig import Rig

FOREVER_S = 3600


@pytest.mark.parametrize("kind", ["group", "plain"])
async def test_a_full_batch_does_not_wait(jetray_server, kind):
    rig, batches = await Rig.create(jetray_server, kind), []
    await rig.publish(range(12))
    async with rig.pool(batches.append, batch=4, batch_wait_s=FOREVER_S, max_workers=1):
        await eventually(rig.is_drained)
    assert list(map(len, batches)) == [4, 4, 4]


async def test_a_batch_that_does_not_fill_starts_after_its_wait(jetray_server):
    rig, batches = await Rig.create(jetray_server), []
    await rig.publish("ab")
    async with rig.pool(batches.append, batch=100, batch_wait_s=0.05):
        await eventually(rig.is_drained)
    assert sorted(each.key for batch in batches for each in batch) == [b"a", b"b"]


@pytest.mark.parametrize("run", [1, 3])
async def test_each_key_keeps_its_order_and_is_once_in_a_batch(jetray_server, run):
    rig, done, failed, repeats = await Rig.create(jetray_server), defaultdict(list), set(), []
    await rig.publish(range(6), count=8)

    def handle(message):
        if message.sequence % 5 == 0 and message.sequence not in failed:
            failed.add(message.sequence)
            return KeyError("once")
        return done[message.key].append(int(message.data))

    async def handler(messages):
        repeats.append(len(messages) - len({each.key for each in messages}))
        await asyncio.sleep(0)
        return list(map(handle, messages))

    async with rig.pool(handler, batch=4, batch_wait_s=0.002, run=run, concurrency=2):
        await eventually(rig.is_drained)
    assert done == {b"%d" % key: list(range(8)) for key in range(6)}
    assert len(failed) == 9 and not any(repeats)


def returns_the_error(messages):
    return [KeyError("bad") if each.key == b"x" else 0.5 for each in messages]


def raises(messages):
    if any(each.key == b"x" for each in messages):
        raise KeyError("bad")


def rejects(messages):
    if any(each.key == b"x" for each in messages):
        raise Reject("bad")


@pytest.mark.parametrize("handler", [returns_the_error, raises, rejects])
async def test_one_bad_message_fails_alone(jetray_server, handler):
    rig = await Rig.create(jetray_server, max_deliver=1)
    await rig.publish("abcxefg")
    async with rig.pool(handler, batch=7, batch_wait_s=FOREVER_S):
        await eventually(rig.is_drained)
    (dead,) = await rig.stored("DEAD")
    assert dead.headers["Jetray-Key"] == "x" and "bad" in str(dead.headers)
    assert rig.workers[0].stats.handled == 6


async def test_retry_puts_off_a_whole_batch_in_one_call(jetray_server):
    rig, sizes = await Rig.create(jetray_server, max_deliver=1), []
    await rig.publish("abcd")

    def handler(messages):
        sizes.append(len(messages))
        if len(sizes) == 1:
            raise Retry(after=0)

    async with rig.pool(handler, batch=4, batch_wait_s=FOREVER_S):
        await eventually(rig.is_drained)
    assert sizes == [4, 4] and not await rig.stored("DEAD")


async def test_exceptions_that_match_no_message_stop_the_pool_and_ack_nothing(jetray_server):
    rig = await Rig.create(jetray_server, max_deliver=1)
    await rig.publish("ab")
    with pytest.raises(WorkerError, match="a list of 1 for a batch of 2"):
        async with rig.pool(lambda _: [KeyError()], batch=2, batch_wait_s=FOREVER_S) as (_, pool):
            await asyncio.wait([pool], timeout=20)
    assert (await rig.js.consumer_info("S", "G")).num_ack_pending == 2
    assert not await rig.stored("DEAD")


async def test_a_batch_that_raises_commits_nothing_twice(jetray_server):
    rig = await Rig.create(jetray_server, "state", max_deliver=1)
    await rig.publish("abxd", count=2)

    def handler(messages):
        for each in messages:
            each.set_state((each.state or b"") + each.data)
            each.publish(f"totals.{each.key.decode()}", each.state)
        raises([each for each in messages if each.data == b"0"])

    async with rig.pool(handler, batch=4, batch_wait_s=0.05):
        await eventually(rig.is_drained)
    assert await rig.values() == dict.fromkeys("abd", b"01") | {"x": b"1"}
    assert await rig.outputs() == {key: [b"0", b"01"] for key in "abd"} | {"x": [b"1"]}


async def test_a_task_that_a_failed_batch_left_running_changes_nothing(jetray_server):
    rig, retried = await Rig.create(jetray_server, "state", max_deliver=1), asyncio.Event()
    await rig.publish(["a", "bad"])

    async def add_one(message):
        if message.key == b"bad":
            raise ValueError("bad")
        await retried.wait()
        message.set_state(b"%d" % (int(message.state or 0) + 1))
        message.publish("totals.a", message.state)

    async def handler(messages):
        if len(messages) == 1:
            retried.set()
        await asyncio.gather(*map(add_one, messages))

    async with rig.pool(handler, batch=2, batch_wait_s=FOREVER_S, max_workers=1):
        await eventually(rig.values)
    assert (await rig.values(), await rig.outputs()) == ({"a": b"1"}, {"a": [b"1"]})
