"""Appends, reads and ingests on three nodes, while the stream's leader crashes."""

import asyncio
from contextlib import suppress

from jetray.client import Conflict, Event, IngestFailed, Stream, ingesting, reading
from tests.client.rig import numbered
from tests.support.waiting import eventually

CONFIG = {"subjects": ["s.>"], "num_replicas": 3, "allow_atomic": True, "allow_batched": True}


async def connect_to_each(server):
    async def ignore(error):
        pass

    options = {"error_cb": ignore, "reconnect_time_wait": 0.05}
    clients = [await server.connect(node, **options) for node in range(3)]
    await clients[0].jetstream(timeout=60).add_stream(name="S", **CONFIG)
    return [Stream(client, "S", timeout_s=90) for client in clients], clients[0].jetstream(
        timeout=60
    )


async def count_up(stream, aggregate, name, is_done):
    """Appends pairs of events that each have the number of events before them."""
    appended = 0
    while not is_done(appended):
        read = [event async for event in stream.read(aggregate)]
        pair = [Event(aggregate.replace("*", name), b"%d" % (len(read) + n)) for n in range(2)]
        with suppress(Conflict):
            version = read[-1].sequence if read else 0
            await stream.append(pair, aggregate=aggregate, expected_version=version)
            appended += 2
    return appended


async def check_counts(stream, aggregate, total):
    assert [int(event.data) async for event in stream.read(aggregate)] == list(range(total))


async def test_writers_on_three_nodes_read_their_writes_and_lose_nothing(clustered_server):
    streams, _ = await connect_to_each(clustered_server)
    writers = [count_up(each, "s.1.*", str(n), lambda n: n == 8) for n, each in enumerate(streams)]
    await asyncio.gather(*writers)
    for stream in streams:
        await check_counts(stream, "s.1.*", 24)
    first = await streams[0].append(numbered(3), id="once")
    again = await streams[1].append(numbered(2), id="once")
    assert (again.version, again.duplicate) == (first.version, True)


async def check_crash(server, crash, monkeypatch):
    monkeypatch.setattr(reading, "PAGE_MESSAGES", 50)
    monkeypatch.setattr(ingesting, "ACK_EVERY", 10)
    streams, js = await connect_to_each(server)
    await streams[0].ingest(Event("s.old", b"%d" % n) for n in range(300))
    leader = int((await js.stream_info("S")).cluster.leader[1:]) - 1
    has_crashed, unversioned = False, []

    async def append_unversioned(stream):
        while not has_crashed:
            await stream.append([Event("s.free", b"%d" % (len(unversioned) + n)) for n in range(2)])
            unversioned.extend("ab")

    async def ingest(stream):
        def source():
            for number in range(10**7):
                if has_crashed:
                    return
                yield Event("s.bulk", b"%d" % number)

        try:
            return (await stream.ingest(source())).count, 0
        except IngestFailed as failure:
            return failure.stored, failure.uncertain

    monkeypatch.setattr(ingesting, "CHUNK_EVENTS", 200)
    readers = [stream.read("s.old") for stream in streams]
    read = [[await anext(reader) for _ in range(10)] for reader in readers]
    async with asyncio.TaskGroup() as tasks:
        counted = [
            tasks.create_task(count_up(stream, "s.1.*", str(n), lambda _: has_crashed))
            for n, stream in enumerate(streams)
        ]
        tasks.create_task(append_unversioned(streams[leader - 1]))
        ingested = tasks.create_task(ingest(streams[leader - 2]))
        await eventually(lambda: len(unversioned) > 4)
        await crash(leader)
        has_crashed = True
        for reader, events in zip(readers, read, strict=True):
            events += [event async for event in reader]
            assert [int(event.data) for event in events] == list(range(300))

    await check_counts(streams[0], "s.1.*", sum(task.result() for task in counted))
    await check_counts(streams[1], "s.free", len(unversioned))
    stored, uncertain = ingested.result()
    bulk = [int(event.data) async for event in streams[2].read("s.bulk")]
    assert bulk == list(range(len(bulk))) and stored <= len(bulk) <= stored + uncertain


async def test_a_crash_of_jetrays_leader_loses_and_repeats_nothing(jetray_cluster, monkeypatch):
    await check_crash(jetray_cluster, jetray_cluster.broker.crash, monkeypatch)
