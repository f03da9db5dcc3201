"""What a failure tells the server and the log."""

import asyncio
import time

import pytest

from jetray.workers import Reject, Retry
from tests.support.waiting import eventually
from tests.workers.rig import Rig


def fails(message):
    raise KeyError("card")


@pytest.mark.parametrize("kind", ["group", "plain"])
async def test_the_last_failure_reaches_the_dead_letter_and_the_log(jetray_server, kind, caplog):
    rig = await Rig.create(jetray_server, kind, max_deliver=2)
    await rig.publish("a")
    async with rig.pool(fails):
        await eventually(rig.is_drained)
    assert (await rig.js.get_msg("DEAD", 1)).headers["Jetray-Error"] == "KeyError: 'card'"
    assert [line for line in caplog.messages if line.startswith("message 1 ")] == [
        "message 1 on 's.a' failed in delivery 1",
        "message 1 is retried in 0 s",
        "message 1 on 's.a' failed in delivery 2",
        "message 1 has used up its deliveries, and becomes a dead letter: KeyError: 'card'",
    ]


async def test_the_last_failure_reaches_the_parked_key(jetray_server, caplog):
    rig, metadata = await Rig.create(jetray_server), {"jetray.group.key": "subject"}
    await rig.js.delete_consumer("S", "G")
    await rig.js.add_consumer("S", durable_name="G", metadata=metadata, max_deliver=1)
    await rig.publish("a")
    async with rig.pool(fails):
        await eventually(lambda: "and is parked: KeyError: 'card'" in caplog.text)
    (key,) = (await rig.ask("KEYS"))["keys"]
    assert (key["state"], key["error"]) == ("parked", "KeyError: 'card'")


@pytest.mark.parametrize("kind", ["group", "plain"])
async def test_retry_waits_and_uses_up_no_delivery(jetray_server, kind, caplog):
    rig, times_s = await Rig.create(jetray_server, kind, max_deliver=1, ack_wait=3600), []
    await rig.publish("a")

    async def handler(message):
        times_s.append(time.monotonic())
        if len(times_s) < 4:
            raise Retry("the bank is down", after=0.1)

    async with rig.pool(handler):
        await eventually(rig.is_drained)
    assert len(times_s) == 4 and times_s[-1] - times_s[0] > 0.25
    assert not await rig.stored("DEAD")
    assert "message 1 is put off for 0.1 s by Retry: the bank is down" in caplog.text


async def test_a_worker_counts_each_outcome_and_times_each_call(jetray_server):
    rig = await Rig.create(jetray_server)
    await rig.publish("abcd")

    async def handler(message):
        await asyncio.sleep(0.03)
        errors = {b"a": Reject(), b"b": Retry(after=0), b"c": KeyError()}
        if message.deliveries == 1 and message.key in errors:
            raise errors[message.key]

    async with rig.pool(handler, max_workers=1):
        await eventually(rig.is_drained)
    stats = rig.workers[0].stats
    assert (stats.handled, stats.errors, stats.rejected, stats.postponed) == (3, 1, 1, 1)
    assert sum(stats.latency_counts[4:]) == 6 and stats.latency_sum_s > 6 * 0.025
