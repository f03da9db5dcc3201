"""Origins on other servers that are old, have tight limits, or come back changed."""

from contextlib import asynccontextmanager

import pytest
from xxhash import xxh32_hexdigest

from jetray.gateway.remote.client import RawClient
from jetray.gateway.remote.reader import RemoteReader
from jetray.wire.sources import SourceConsumer, SourceCursor, SourceFetch
from loadtest.brokers import NatsServer, free_ports
from tests.cluster import Cluster
from tests.e2e.streams.test_remote_sources import (
    FAR,
    consumers,
    holds,
    jetray_with_remote,
    publish,
    reports_error,
)
from tests.support import tools
from tests.support.servers import Server
from tests.support.waiting import eventually

ORIGIN = {"name": "ORIGIN", "subjects": ["o.*"]}
COPY = {"name": "COPY", "sources": [FAR]}
MIRROR = {"name": "MIRROR", "mirror": FAR}


@pytest.fixture
def old(tmp_path):
    """nats-server 2.9.10, not yet started."""
    return NatsServer(tmp_path / "old", program=tools.old_nats_server())


@asynccontextmanager
async def running(broker):
    with broker:
        async with Server(broker, is_jetray=False) as server:
            yield await server.raw()


async def reaches(client, name, last_seq):
    """Wait until a stream reaches `last_seq`, and return its message count by subject."""

    async def reached():
        state = (await client.api(f"STREAM.INFO.{name}", {"subjects_filter": ">"}))["state"]
        return state["last_seq"] >= last_seq and state["subjects"]

    return await eventually(reached)


async def read_after(url, cursor, stream="ORIGIN"):
    """Fetch from a remote stream what a source at `cursor` would get next."""
    client = RawClient()
    await client.connect(url)
    try:
        request = SourceFetch(
            "key", cursor, cursor, 0, None, [], SourceConsumer("h", {}), True, 1 << 20
        )
        return await RemoteReader(client, stream).fetch(request)
    finally:
        await client.close()


async def created(client):
    return (await client.api("STREAM.INFO.ORIGIN"))["created"]


async def test_an_origin_whose_created_changes_is_the_same_stream_until_it_is_recreated(
    tmp_path, old
):
    async with jetray_with_remote(tmp_path / "jetray", old.urls[0]) as (_, near):
        here = await near.raw()
        async with running(old) as there:
            await there.api("STREAM.CREATE.ORIGIN", ORIGIN)
            await publish(there, 1, 3)
            first_created = await created(there)
            for config in (COPY, MIRROR):
                await here.api(f"STREAM.CREATE.{config['name']}", config)
                await holds(here, config["name"], 3)
        async with running(old) as there:
            await there.api("STREAM.UPDATE.ORIGIN", ORIGIN | {"max_msgs": 100})
        async with running(old) as there:
            assert await created(there) != first_created
            await there.request("o.new")
            for name in ("COPY", "MIRROR"):
                assert await reaches(here, name, 4) == {"o.a": 3, "o.new": 1}
        async with running(old) as there:
            await there.api("STREAM.DELETE.ORIGIN")
            await there.api("STREAM.CREATE.ORIGIN", ORIGIN)
            for _ in range(5):
                await there.request("o.again")
            assert await reaches(here, "COPY", 9) == {"o.a": 3, "o.new": 1, "o.again": 5}
            await reports_error(here, "MIRROR", "recreated")


@pytest.mark.parametrize(
    ("known_time", "removed"), [(False, []), (True, [1, 3]), (True, [1, 2, 3])]
)
async def test_a_cursor_goes_on_after_created_has_changed(old, known_time, removed):
    """Format 1 stored no time in a cursor. With a time, the oldest messages may be gone."""
    async with running(old) as there:
        await there.api("STREAM.CREATE.ORIGIN", ORIGIN)
        cursor = SourceCursor(3, xxh32_hexdigest((await created(there)).encode()), 0)
        await publish(there, 1, 1)
    async with running(old) as there:
        await publish(there, 2, 4)
        copies = await read_after(old.urls[0], cursor)
        assert copies.batch.seqs == [4]
        cursor = copies.start if known_time else cursor
        await there.api("STREAM.UPDATE.ORIGIN", ORIGIN | {"max_msgs": 100})
        for seq in removed:
            await there.api("STREAM.MSG.DELETE.ORIGIN", {"seq": seq})
    async with running(old):
        copies = await read_after(old.urls[0], cursor)
    assert copies.start.identity != cursor.identity
    assert (copies.start.seq, copies.batch.seqs) == (3, [4])


async def test_a_recreated_origin_is_noticed_though_it_has_passed_the_cursor(server):
    there = await server.raw()
    await there.api("STREAM.CREATE.ORIGIN", ORIGIN)
    await publish(there, 1, 3)
    timeless = SourceCursor(2, xxh32_hexdigest((await created(there)).encode()), 0)
    timed = (await read_after(server.url, timeless)).start
    await there.api("STREAM.DELETE.ORIGIN")
    await there.api("STREAM.CREATE.ORIGIN", ORIGIN)
    await publish(there, 1, 4)
    for cursor in (timeless, timed):
        assert (await read_after(server.url, cursor)).batch.seqs == [1, 2, 3, 4]


async def test_a_memory_origin_that_has_forgotten_and_filled_again_is_read_from_its_start(tmp_path):
    async with Cluster(tmp_path, nodes=1) as far, Server(far, is_jetray=True) as server:
        there = await server.raw()
        await there.api("STREAM.CREATE.ORIGIN", ORIGIN | {"storage": "memory"})
        await publish(there, 1, 3)
        cursor = SourceCursor(2, xxh32_hexdigest((await created(there)).encode()), 0)
        cursor = (await read_after(server.url, cursor)).start
    async with Cluster(tmp_path, nodes=1) as far, Server(far, is_jetray=True) as server:
        there = await server.raw()
        await holds(there, "ORIGIN", 0)
        await publish(there, 1, 4)
        assert (await read_after(server.url, cursor)).batch.seqs == [1, 2, 3, 4]


@pytest.mark.parametrize("retention", ["workqueue", "interest"])
async def test_an_origin_that_cannot_reset_a_consumer_is_drained(tmp_path, old, retention):
    config = COPY | {"discard": "new", "max_msgs": 2}
    async with running(old) as there:
        await there.api("STREAM.CREATE.ORIGIN", ORIGIN | {"retention": retention})
        async with jetray_with_remote(tmp_path / "jetray", old.urls[0]) as (_, near):
            here = await near.raw()
            await here.api("STREAM.CREATE.COPY", config)
            await consumers(there, "ORIGIN", 1)
            for number in range(5):
                await there.request(f"o.{number}")
            await holds(there, "ORIGIN", 3)
        # Three messages have been delivered, and neither stored nor acknowledged.
        async with jetray_with_remote(tmp_path / "jetray", old.urls[0]) as (_, near):
            here = await near.raw()
            await holds(here, "COPY", 2)
            await here.api("STREAM.UPDATE.COPY", COPY)
            assert await reaches(here, "COPY", 5) == {f"o.{number}": 1 for number in range(5)}
            await holds(there, "ORIGIN", 0)
            await here.api("STREAM.UPDATE.COPY", {"name": "COPY"})
            await consumers(there, "ORIGIN", 0)


@pytest.mark.parametrize(
    ("retention", "filters"),
    [
        ("limits", ["o.b"]),
        ("limits", ["*.b"]),
        ("interest", ["o.b", "o.none"]),
        ("workqueue", ["o.b"]),
    ],
)
async def test_filters_hold_on_a_server_that_ignores_filter_subjects(
    tmp_path, old, retention, filters
):
    source = FAR | {"subject_transforms": [{"src": text} for text in filters]}
    async with running(old) as there, jetray_with_remote(tmp_path, old.urls[0]) as (_, near):
        here = await near.raw()
        await there.api("STREAM.CREATE.ORIGIN", ORIGIN | {"retention": retention})
        await here.api("STREAM.CREATE.COPY", {"name": "COPY", "sources": [source]})
        await consumers(there, "ORIGIN", 1)
        for subject in ("o.a", "o.b", "o.a", "o.b", "o.a"):
            await there.request(subject)
        assert await reaches(here, "COPY", 2) == {"o.b": 2}
        await holds(there, "ORIGIN", {"limits": 5, "interest": 0, "workqueue": 3}[retention])


async def test_several_filters_on_an_old_work_queue_are_refused_and_change_nothing(tmp_path, old):
    source = FAR | {"subject_transforms": [{"src": "o.a"}, {"src": "o.b"}]}
    async with running(old) as there, jetray_with_remote(tmp_path, old.urls[0]) as (_, near):
        here = await near.raw()
        await there.api("STREAM.CREATE.ORIGIN", ORIGIN | {"retention": "workqueue"})
        await there.request("o.c")
        await here.api("STREAM.CREATE.COPY", {"name": "COPY", "sources": [source]})
        await reports_error(here, "COPY", "make a source of each filter")
        state = (await there.api("STREAM.INFO.ORIGIN"))["state"]
        assert (state["messages"], state["consumer_count"]) == (1, 0)


@pytest.mark.parametrize("retention", ["limits", "workqueue"])
async def test_an_origin_with_small_limits_on_consumers_is_copied(tmp_path, retention):
    tools.pinned("nats-server")
    limits = "limits: {max_request_batch: 7, max_ack_pending: 5}"
    far = NatsServer(tmp_path / "far", config=f"jetstream: {{store_dir: '{tmp_path}', {limits}}}")
    own = {"consumer_limits": {"inactive_threshold": 10 * 10**9, "max_ack_pending": 3}}
    async with running(far) as there, jetray_with_remote(tmp_path / "j", far.urls[0]) as (_, near):
        here = await near.raw()
        await there.api("STREAM.CREATE.ORIGIN", ORIGIN | own | {"retention": retention})
        await publish(there, 1, 30)
        await here.api("STREAM.CREATE.COPY", COPY)
        await holds(here, "COPY", 30)
        (consumer,) = (await there.api("CONSUMER.LIST.ORIGIN"))["consumers"]
        assert consumer["config"]["max_batch"] == 7


async def test_a_message_above_the_origins_present_max_payload_is_copied(tmp_path):
    tools.pinned("nats-server")
    async with running(NatsServer(tmp_path / "far")) as there:
        await there.api("STREAM.CREATE.ORIGIN", ORIGIN)
        for size_bytes in (1, 200_000, 1):
            await there.request("o.a", bytes(size_bytes))
    far = NatsServer(tmp_path / "far", config="max_payload: 10000")
    async with running(far), jetray_with_remote(tmp_path / "j", far.urls[0]) as (_, near):
        here = await near.raw()
        await here.api("STREAM.CREATE.COPY", COPY)
        await holds(here, "COPY", 3)


async def test_subjects_and_headers_that_are_not_utf_8_are_copied_as_they_are(tmp_path, server):
    there, header = await server.raw(), b"NATS/1.0\r\nName: K\xf6ln\r\n\r\n"
    await there.api("STREAM.CREATE.ORIGIN", ORIGIN)
    await there.send(b"HPUB o.K\xf6ln %d %d\r\n%b\r\n" % (len(header), len(header), header))
    await there.request("o.after")
    async with jetray_with_remote(tmp_path, server.url) as (_, near):
        here = await near.raw()
        await here.api("STREAM.CREATE.MIRROR", MIRROR)
        await holds(here, "MIRROR", 2)
        copied = (await read_after(near.url, None, "MIRROR")).batch
    assert (copied.subjects, copied.headers) == ([b"o.K\xf6ln", b"o.after"], [header, b""])


async def test_changed_filters_keep_a_remote_interest_origins_backlog(tmp_path, nats_server):
    there, narrow = await nats_server.raw(), FAR | {"filter_subject": "o.a"}
    await there.api("STREAM.CREATE.ORIGIN", ORIGIN | {"retention": "interest"})
    async with jetray_with_remote(tmp_path, nats_server.url) as (_, near):
        here, full = await near.raw(), {"discard": "new", "max_msgs": 2}
        await here.api("STREAM.CREATE.COPY", {"name": "COPY", "sources": [narrow], **full})
        await consumers(there, "ORIGIN", 1)
        await publish(there, 1, 5)
        await holds(here, "COPY", 2)
        await here.api("STREAM.UPDATE.COPY", COPY)
        await holds(there, "ORIGIN", 0)
        await consumers(there, "ORIGIN", 1)
        assert await reaches(here, "COPY", 5) == {"o.a": 5}


async def test_a_message_that_comes_back_through_a_remote_holds_its_source_back(tmp_path):
    """The remote is the cluster itself, so A, B and C form a cycle that no config shows."""
    port = free_ports(1)[0]
    remotes = f"{{far: {{urls: ['nats://127.0.0.1:{port}']}}}}"
    settings = f"{{monitor_port_offset: 0, accounts: {{$G: {{remotes: {remotes}}}}}}}"
    async with (
        Cluster(tmp_path, 1, settings, port) as cluster,
        Server(cluster, is_jetray=True) as near,
    ):
        here = await near.raw()
        await here.api("STREAM.CREATE.B", {"name": "B", "sources": [FAR | {"name": "A"}]})
        await here.api("STREAM.CREATE.C", {"name": "C", "sources": [{"name": "B"}]})
        config = {"name": "A", "subjects": ["a"], "sources": [{"name": "C"}]}
        await here.api("STREAM.CREATE.A", config)
        await here.request("a")
        await reports_error(here, "A", "detected cycle")
        assert [await reaches(here, name, 1) for name in "ABC"] == [{"a": 1}] * 3
