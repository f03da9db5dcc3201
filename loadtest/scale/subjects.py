"""Streams with very many subjects: their memory, their restart, and searches by filter."""

import asyncio
import json
import subprocess
import time
from contextlib import suppress
from itertools import cycle, islice

import nats.errors

from loadtest.bench.case import nats_command
from loadtest.client import cluster_of
from loadtest.scale.harness import TIMEOUT_S, Run, case

SETTLE_S = 3
VALUE = bytes(100)


async def create_consumer(run: Run, stream: str, name: str, expected: int, *filters: str) -> None:
    """Create a durable consumer, and check how many messages it has pending."""
    config = {"durable_name": name, "ack_policy": "explicit", "filter_subjects": filters}
    body = {"stream_name": stream, "config": config}
    pending = (await run.api(f"CONSUMER.CREATE.{stream}.{name}", body))["num_pending"]
    if pending != expected:
        raise RuntimeError(f"{name} has {pending} messages pending, not {expected}")


async def fill_bucket(run: Run, keys: int, rounds: int = 1) -> None:
    """Make the bucket `B`, and put each key `rounds` times."""
    await run.client.jetstream().create_key_value(bucket="B", history=1, direct=True)
    for _ in range(rounds):
        await run.fill((b"$KV.B.k.%d" % key for key in range(keys)), VALUE)


@case()
async def many_filters(run: Run) -> None:
    """500,000 subjects like H.t1.d2.e3, and consumers with 16 and 128 filters H.*.*.eN."""
    tenants = run.size(50)
    await run.create("H", "H.>")
    await run.fill(
        b"H.t%d.d%d.e%d" % (tenant, device, event)
        for tenant in range(tenants)
        for device in range(50)
        for event in range(200)
    )
    await create_consumer(run, "H", "first", 1, "H.t0.d0.e0")
    await asyncio.sleep(SETTLE_S)
    for count in (16, 128):
        filters = [f"H.*.*.e{event}" for event in range(count)]
        with run.timed(f"create with {count} filters"):
            await create_consumer(run, "H", f"c{count}", tenants * 50 * count, *filters)


@case()
async def long_histories(run: Run) -> None:
    """50,000 subjects publish in turn, up to 13 million messages; a restart; a durable on T.>."""
    subjects = [b"T.device.%d" % number for number in range(run.size(50_000))]
    await run.create("T", "T.>")
    for each, more in ((250, 250), (260, 10)):
        with run.timed(f"fill to {each} each"):
            await run.fill(islice(cycle(subjects), more * len(subjects)))
        await asyncio.sleep(SETTLE_S)
        run.figures[f"added memory at {each} each, MB"] = run.added_mb()
    await run.stop()
    start_s = time.perf_counter()
    await run.start()
    while True:
        with suppress(RuntimeError, nats.errors.Error):
            await run.api("STREAM.MSG.GET.T", {"last_by_subj": subjects[0].decode()})
            break
        await asyncio.sleep(0.05)
    run.figures["restart until a get is answered, s"] = time.perf_counter() - start_s
    run.figures["restart, CPU s"] = run.cpu_s()
    await asyncio.sleep(SETTLE_S)
    run.figures["added memory after the restart, MB"] = run.added_mb()
    with run.timed("a durable on T.>"):
        await create_consumer(run, "T", "all", 260 * len(subjects), "T.>")


@case(nodes=3)
async def scale_out(run: Run) -> None:
    """An overwritten bucket of 2 million keys goes from 1 to 3 replicas, beside four streams."""
    quiet = [f"Q{number}" for number in range(4)]
    await fill_bucket(run, run.size(2_000_000), rounds=2)
    for name in quiet:
        await run.create(name, name, num_replicas=3)
    config = (await run.api("STREAM.INFO.KV_B"))["config"]
    await run.await_spares()
    async with run.probing("the other streams' longest wait", *quiet):
        with run.timed("scaling"):
            await run.api("STREAM.UPDATE.KV_B", config | {"num_replicas": 3})
            while len((await cluster_of(run.client, "KV_B")).get("replicas", ())) < 2:
                await asyncio.sleep(0.2)
        await asyncio.sleep(SETTLE_S)
    run.figures["added memory, MB"] = run.added_mb()


@case()
async def watch_all(run: Run) -> None:
    """20 watchers of a bucket of 200,000 keys start at once."""
    keys = run.size(200_000)
    await fill_bucket(run, keys)
    await asyncio.sleep(SETTLE_S)
    config = {
        "deliver_policy": "last_per_subject",
        "ack_policy": "none",
        "filter_subject": "$KV.B.>",
        "flow_control": True,
        "idle_heartbeat": 5 * 10**9,
        "mem_storage": True,
        "num_replicas": 1,
    }

    async def create(number: int) -> None:
        body = {"stream_name": "KV_B", "config": config | {"deliver_subject": f"to.{number}"}}
        if (pending := (await run.api("CONSUMER.CREATE.KV_B", body))["num_pending"]) != keys:
            raise RuntimeError(f"a watcher has {pending} of {keys} keys pending")

    with run.timed("until all are created"):
        await asyncio.gather(*map(create, range(20)))


@case()
async def large_bucket(run: Run) -> None:
    """A bucket of 2 million keys: nats kv ls, and direct gets of 100 by a wildcard."""
    keys = run.size(2_000_000)
    await fill_bucket(run, keys)
    await asyncio.sleep(SETTLE_S)
    run.figures["added memory, MB"] = run.added_mb()
    inbox = await run.client.subscribe(run.client.new_inbox())
    with run.timed("five pages of a direct get"):
        for page in range(5):
            body = json.dumps({"seq": 1 + 100 * page, "batch": 100, "next_by_subj": "$KV.B.*.*"})
            await run.client.publish("$JS.API.DIRECT.GET.KV_B", body.encode(), inbox.subject)
            for _ in range(100):
                if (message := await inbox.next_msg(TIMEOUT_S)).data != VALUE:
                    raise RuntimeError(f"a direct get failed: {message.headers}")
            await inbox.next_msg(TIMEOUT_S)
    with run.timed("nats kv ls"):
        command = nats_command(run.broker, "kv", "ls", "B")
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, check=True)
    if (listed := done.stdout.count(b"\n")) != keys:
        raise RuntimeError(f"nats kv ls listed {listed} of {keys} keys")
