"""What acks, forgotten ids, erasures and many watchers cost."""

import asyncio
import json
from collections.abc import Iterator
from typing import Any

from nats.aio.msg import Msg

from loadtest.scale.harness import TIMEOUT_S, Run, case

SETTLE_S = 3
IDLE_S = 15  # longer than `replica.settle`
ID_WINDOW_S = 30
CHUNK = 1000  # messages for each round trip


def chunks(count: int) -> Iterator[range]:
    for start in range(0, count, CHUNK):
        yield range(start, min(start + CHUNK, count))


async def fetch(run: Run, count: int) -> list[Msg]:
    """Pull exactly `count` messages from the consumer `c` of the stream `I`."""
    inbox = await run.client.subscribe(run.client.new_inbox())
    body = json.dumps({"batch": count}).encode()
    await run.client.publish("$JS.API.CONSUMER.MSG.NEXT.I.c", body, inbox.subject)
    messages = [await inbox.next_msg(TIMEOUT_S) for _ in range(count)]
    await inbox.unsubscribe()
    return messages


async def ack_beside_unacked(run: Run, metadata: dict[str, str]) -> None:
    unacked, jetstream = run.size(100_000), run.client.jetstream()
    await run.create("I", "I.>", retention="interest")
    config = {"durable_name": "c", "ack_policy": "explicit", "max_ack_pending": -1}
    config |= {"ack_wait": 3600 * 10**9, "metadata": metadata}
    await run.api("CONSUMER.CREATE.I.c", {"stream_name": "I", "config": config})
    await run.fill(b"I.%d" % number for number in range(4 * unacked))
    for chunk in chunks(4 * unacked):
        *others, last = [each for n, each in enumerate(await fetch(run, len(chunk))) if n % 4]
        for message in others:
            await message.ack()
        await last.ack_sync(TIMEOUT_S)
    await asyncio.gather(run.await_spares(), asyncio.sleep(IDLE_S))
    before_mb = run.written_mb()
    with run.timed("300 publishes and acks"):
        for _ in range(300):
            await jetstream.publish("I.new", b"x", TIMEOUT_S)
            await (await fetch(run, 1))[0].ack_sync(TIMEOUT_S)
    await asyncio.sleep(SETTLE_S)
    run.figures["written, MB"] = run.written_mb() - before_mb
    if (held := (await run.api("STREAM.INFO.I"))["state"]["messages"]) != unacked:
        raise RuntimeError(f"the stream holds {held} messages, not {unacked}")


@case()
async def scattered_unacked(run: Run) -> None:
    """An interest stream with 100,000 scattered unacked; 300 single publishes and acks."""
    await ack_beside_unacked(run, {})


@case()
async def scattered_leases(run: Run) -> None:
    """The same for a message group, which is a plain consumer on nats-server."""
    await ack_beside_unacked(run, {"jetray.group.key": "subject"})


@case()
async def forgotten_ids(run: Run) -> None:
    """A million message ids with a 30 s window, and max_msgs 1,000; then idle."""
    await run.create("D", "D", max_msgs=1000, duplicate_window=ID_WINDOW_S * 10**9)
    empty_mb = run.disk_mb()  # with the file that a node sets aside for a full disk
    for chunk in chunks(run.size(1_000_000)):
        *others, last = ({"Nats-Msg-Id": f"order-{number:016}"} for number in chunk)
        for headers in others:
            await run.client.publish("D", b"x", headers=headers)
        await run.client.jetstream().publish("D", b"x", TIMEOUT_S, headers=last)
    run.figures["added on disk after the last publish, MB"] = run.disk_mb() - empty_mb
    run.figures["added memory after the last publish, MB"] = run.added_mb()
    await asyncio.sleep(ID_WINDOW_S + IDLE_S)
    run.figures["added on disk once idle, MB"] = run.disk_mb() - empty_mb
    run.figures["added memory once idle, MB"] = run.added_mb()


@case()
async def erasures(run: Run) -> None:
    """100 erasing deletes, 10 a second, spread over a stream of 100 MB."""
    messages = run.size(100_000)
    await run.create("E", "E.>")
    await run.fill((b"E.%d" % (number % 1000) for number in range(messages)), bytes(1000))
    await asyncio.gather(run.await_spares(), asyncio.sleep(SETTLE_S))
    before_mb = run.written_mb()
    with run.timed("100 erasures"):
        async with asyncio.TaskGroup() as tasks:
            for number in range(100):
                seq = 1 + (37 * number % 100) * messages // 100
                tasks.create_task(run.api("STREAM.MSG.DELETE.E", {"seq": seq}))
                await asyncio.sleep(0.1)
    run.figures["written, MB"] = run.written_mb() - before_mb


@case()
async def many_watchers(run: Run) -> None:
    """1,000 watchers of one bucket; 15 puts, one a second; then 15 s of idle heartbeats."""
    count, jetstream = run.size(1000), run.client.jetstream()
    bucket = await jetstream.create_key_value(bucket="B")
    config = (await run.api("STREAM.INFO.KV_B"))["config"]
    await run.api("STREAM.UPDATE.KV_B", config | {"max_consumers": count})
    await run.await_spares()
    with run.timed("idle with no watchers"):
        await asyncio.sleep(15)
    empty_mb = run.memory_mb()
    watchers: list[Any] = [await bucket.watchall() for _ in range(count)]
    for watcher in watchers:
        await watcher.updates(TIMEOUT_S)  # the end of its initial values
    await asyncio.sleep(IDLE_S)
    run.figures["the watchers' memory, MB"] = run.memory_mb() - empty_mb
    with run.timed("15 puts"):
        for number in range(15):
            revision = await bucket.put("key", b"%d" % number)
            for watcher in watchers:
                entry = await watcher.updates(TIMEOUT_S)
                if entry is None or entry.revision != revision:
                    raise RuntimeError(f"a watcher got {entry}, not revision {revision}")
            await asyncio.sleep(1)
    with run.timed("idle"):
        await asyncio.sleep(15)
