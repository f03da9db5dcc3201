"""Reading a range of a stream, in each of the three ways, without Ray."""

import asyncio
from contextlib import aclosing, asynccontextmanager
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jetray.data import limits
from jetray.data.connection import connect
from jetray.data.errors import StreamError
from jetray.data.ranges import StreamRange, resolve_range
from jetray.data.reader import read_messages, read_rows
from jetray.login import Login
from jetray.protocol.api.api_json import parse_time
from jetray.protocol.subjects import covers, is_valid_filter
from tests.client.proxy import Proxy
from tests.data.rig import WAYS, create, fill, numbers, read, state

every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@pytest.fixture(autouse=True)
def _small_pages(monkeypatch):
    monkeypatch.setattr(limits, "PAGE_MESSAGES", 10)
    monkeypatch.setattr(limits, "PAGE_BYTES", 100_000)


@asynccontextmanager
async def reading(urls):
    async with connect(urls, Login()) as connection:
        wanted = await resolve_range(connection, "S")
        async with aclosing(read_rows(connection, wanted)) as batches:
            yield batches


async def rest_of(batches):
    return [number async for batch in batches for number in numbers(batch)]


@every_way
async def test_a_read_gives_exactly_what_is_stored_and_selected(server, way):
    raw = await create(server, **way)
    assert len(await read(server.urls)) == 0
    await fill(raw, 60, lambda number: f"s.{number % 3}.{'rare' if number in (7, 59) else 'x'}")
    for sequence in 1, *range(20, 45), 60:
        await raw.api("STREAM.MSG.DELETE.S", {"seq": sequence, "no_erase": True})
    left = [*range(2, 20), *range(45, 60)]

    async def selected(*filters, **bounds):
        return numbers(await read(server.urls, *filters, **bounds))

    table = await read(server.urls)
    assert numbers(table) == table["sequence"].to_pylist() == left
    assert await selected("s.*.rare") == [7, 59]
    assert await selected("s.0.x", "s.*.rare") == [n for n in left if n % 3 == 0 or n in (7, 59)]
    assert await selected("s.1.>", "s.*.rare") == [n for n in left if n % 3 == 1 or n == 59]
    assert await selected("s.none") == await selected("other.>") == []
    assert await selected(start_sequence=18, end_sequence=46) == [18, 19, 45, 46]
    assert await selected(start_sequence=21, end_sequence=30) == []
    assert await selected(start_sequence=61) == await selected(end_sequence=0) == []

    await asyncio.sleep(0.002)  # a datetime has only microseconds
    middle = datetime.now(UTC)
    await fill(raw, 2)
    assert await selected(start_time=middle) == [1, 2]
    assert await selected(end_time=middle) == left
    assert await selected(start_time=datetime(2100, 1, 1, tzinfo=UTC)) == []
    ever = {"start_time": datetime(1000, 1, 1, tzinfo=UTC)}
    assert await selected(**ever, end_time=datetime.max.replace(tzinfo=UTC)) == [*left, 1, 2]

    found = await state(raw)
    assert (found["messages"], found["consumer_count"]) == (len(left) + 2, 0)


@every_way
async def test_every_part_of_a_message_is_kept(server, way):
    raw = await create(server, **way)
    fields = [("A", "1"), ("b", ""), ("A", " 2: é"), ("Nats-Subject", "x"), ("Nats-Sequence", "9")]
    block = "".join(["NATS/1.0\r\n", *(f"{name}: {value}\r\n" for name, value in fields), "\r\n"])
    payloads = [b"", b"\r\nMSG a 1 0\r\n\r\n\0", bytes(900_000), b"last"]
    for payload in payloads:
        await raw.request("s.ü�", payload, headers=block.encode() if not payload else None)
    rows = (await read(server.urls)).to_pylist()
    assert [row["data"] for row in rows] == payloads
    assert {row["subject"] for row in rows} == {"s.ü�"}
    assert [[tuple(each.values()) for each in row["headers"]] for row in rows] == [
        fields,
        [],
        [],
        [],
    ]
    first = (await raw.api("STREAM.MSG.GET.S", {"seq": 1}))["message"]
    assert rows[0]["time"].value == parse_time(first["time"])


@every_way
async def test_a_message_that_is_not_text_is_refused_by_its_sequence(jetray_server, way):
    raw, urls = await create(jetray_server, **way), jetray_server.urls
    await raw.send(b"PUB s.a 0\r\n\r\nPUB s.\xff 0\r\n\r\n")
    await raw.request("s.a", headers=b"NATS/1.0\r\nA: \xff\r\n\r\n")
    await raw.request("s.a", headers=b"NATS/1.0\r\nno colon\r\n\r\n")
    for sequence, reason in (2, "subject is not UTF-8"), (3, "header is not UTF-8"), (4, "lines"):
        with pytest.raises(StreamError, match=f"message {sequence} cannot be .*{reason}"):
            await read(urls, start_sequence=sequence, end_sequence=sequence)
    async with connect(urls, Login()) as connection:
        wanted = await resolve_range(connection, "S", start_sequence=3, end_sequence=3)
        (messages,) = [each async for each in read_messages(connection, wanted)]
    assert messages["header"].to_pylist() == [b"NATS/1.0\r\nA: \xff\r\n\r\n"]


@pytest.mark.parametrize("allow_direct", [False, True])
async def test_an_interest_stream_keeps_its_messages_and_gains_no_interest(server, allow_direct):
    raw = await create(server, retention="interest", allow_direct=allow_direct)
    config = {"durable_name": "C", "ack_policy": "explicit"}
    await raw.api("CONSUMER.CREATE.S.C", {"stream_name": "S", "config": config})
    await fill(raw, 25)
    async with reading(server.urls) as batches:
        first = numbers(await anext(batches))
        assert (await state(raw))["consumer_count"] == 1
        assert first + await rest_of(batches) == [*range(1, 26)]
    assert (await state(raw))["messages"] == 25


async def test_a_stream_at_its_limit_of_consumers_is_still_read(server):
    raw = await create(server, max_consumers=1)
    await raw.api("CONSUMER.CREATE.S.C", {"stream_name": "S", "config": {"durable_name": "C"}})
    await fill(raw, 25)
    assert numbers(await read(server.urls)) == [*range(1, 26)]


@every_way
async def test_later_messages_and_removed_ones_are_left_out(server, way):
    raw = await create(server, **way)
    await fill(raw, 40)
    async with reading(server.urls) as batches:
        await anext(batches)
        await raw.api("STREAM.PURGE.S", {"seq": 31})
        await fill(raw, 5)
        assert await rest_of(batches) == [*range(31, 41)]


@every_way
async def test_a_recreated_stream_fails_the_read(jetray_server, way):
    raw = await create(jetray_server, **way)
    await fill(raw, 40)
    async with reading(jetray_server.urls) as batches:
        await anext(batches)
        await raw.api("STREAM.DELETE.S")
        await fill(await create(jetray_server, **way), 40)
        with pytest.raises(StreamError, match="deleted and created again"):
            await anext(batches)


async def test_a_read_that_is_closed_or_cancelled_deletes_its_consumer(server):
    raw = await create(server)
    await fill(raw, 40)
    async with reading(server.urls) as batches:
        await anext(batches)
        assert (await state(raw))["consumer_count"] == 1
    assert (await state(raw))["consumer_count"] == 0

    async with Proxy(server.port) as proxy:
        held = proxy.at("down", b"$JS.ACK.")
        task = asyncio.create_task(read([proxy.url]))
        link = await held
        task.cancel()
        link.release("down")
        await asyncio.wait([task])
    assert task.cancelled() and (await state(raw))["consumer_count"] == 0


@every_way
@pytest.mark.parametrize("fault", ["cut", "lost"])
async def test_replies_that_never_arrive_leave_no_hole(jetray_server, way, fault, monkeypatch):
    monkeypatch.setattr(limits, "SILENCE_S", 0.3)
    await fill(await create(jetray_server, **way), 40, lambda number: f"s.n{number}")
    async with Proxy(jetray_server.port) as proxy:
        if fault == "lost":
            proxy.at("down", b"s.n15").add_done_callback(lambda held: held.result().lose("down"))
        else:
            proxy.at("down", b"s.n15").add_done_callback(lambda held: held.result().cut_client())
        assert numbers(await read([proxy.url])) == [*range(1, 41)]


async def test_reads_go_on_when_the_node_of_their_leader_and_connection_crashes(jetray_cluster):
    cluster, raw = jetray_cluster.broker, await create(jetray_cluster, num_replicas=3)
    await fill(raw, 40)
    leader = await cluster.leader_of("S")
    url = [cluster.urls[leader]]
    async with reading(url) as by_consumer, reading(url) as by_direct_get:
        first = numbers(await anext(by_consumer))
        config = {"name": "S", "subjects": ["s.>"], "num_replicas": 3, "allow_direct": True}
        await raw.api("STREAM.UPDATE.S", config)
        assert numbers(await anext(by_direct_get)) == first
        await cluster.crash(leader)
        for batches in by_consumer, by_direct_get:
            assert first + await rest_of(batches) == [*range(1, 41)]


async def test_bad_arguments_are_named(jetray_server):
    await create(jetray_server)
    for arguments, options, error, text in [
        ([], {"name": "T"}, StreamError, "stream T: stream not found"),
        ([], {"name": "S 0\r\n"}, ValueError, "not a stream's name"),
        (["s..a"], {}, ValueError, "not a subject filter"),
        ([], {"start_sequence": -1}, ValueError, "never negative"),
        ([], {"end_time": datetime(2026, 1, 1)}, ValueError, "end_time has no time zone"),
    ]:
        with pytest.raises(error, match=text):
            await read(jetray_server.urls, *arguments, **options)


FILTERS = st.lists(st.sampled_from("ab*>"), min_size=1, max_size=3).map(".".join)


@given(st.lists(FILTERS.filter(lambda text: is_valid_filter(text.encode())), min_size=1))
def test_the_common_filter_covers_each_filter(filters):
    common = StreamRange("S", "", 1, 1, tuple(filters), 0, 0).common_filter.encode()
    assert is_valid_filter(common) and all(covers(common, each.encode()) for each in filters)


@given(st.integers(1, 2**62), st.integers(0, 50), st.integers(0, 60))
def test_the_parts_of_a_range_cover_it_once(first, width, parts):
    found = StreamRange("S", "", first, first + width - 1, (), 0, 0).split(parts)
    assert found
    assert [n for each in found for n in range(each.first, each.last + 1)] == [
        *range(first, first + width)
    ]
