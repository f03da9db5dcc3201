"""Writing rows to a stream, through real losses of acks, connections and leaders, without Ray."""

import asyncio
from contextlib import asynccontextmanager

import pyarrow as pa
import pytest

from jetray.data import limits
from jetray.data.connection import connect
from jetray.data.errors import StreamError
from jetray.data.outgoing import to_messages
from jetray.data.publishing import publish_once
from jetray.data.writer import StreamWriter
from jetray.login import Login
from tests.client.proxy import Proxy
from tests.cluster import Cluster
from tests.data.rig import create, numbered, numbers, read, state, stored
from tests.support.waiting import eventually

SHORTEST_WINDOW = 100_000_000


@pytest.fixture(autouse=True)
def _small_rounds(monkeypatch):
    monkeypatch.setattr(limits, "ROUND_MESSAGES", 10)
    monkeypatch.setattr(limits, "BATCH_MESSAGES", 10)
    monkeypatch.setattr(limits, "ROUND_BYTES", 100_000)
    monkeypatch.setattr(limits, "TRANSIT_S", 0.3)


@asynccontextmanager
async def writing(urls, login=None):
    async with connect(urls, login or Login()) as connection:
        yield await StreamWriter.open(connection, "S")


async def write(urls, rows, login=None):
    async with writing(urls, login) as writer:
        await writer.write(rows)
    return writer


async def test_rows_are_stored_in_order_and_equal_rows_and_writes_are_all_stored(server):
    await create(server)
    data = [b"1", b"1", b"", bytes(900_000), *[b"\r\n"] * 30]
    rows = pa.record_batch({"subject": ["s.a"] * len(data), "data": data})
    for _ in range(2):
        assert (await write(server.urls, rows)).next_row == len(data)
    assert (await read(server.urls))["data"].to_pylist() == data * 2


async def test_headers_that_would_steer_the_stream_are_kept_under_another_name(server):
    raw = await create(server, allow_rollup_hdrs=True, allow_atomic=True, allow_msg_ttl=True)
    headers = {
        "Nats-Msg-Id": "same",
        "Nats-Expected-Stream": "OTHER",
        "Nats-Expected-Last-Sequence": "77",
        "Nats-Batch-Id": "b",
        "Nats-Batch-Sequence": "5",
        "Nats-Rollup": "all",
        "Nats-TTL": "1s",
        "Nats-Incr": "+1",
        "Nats-Schedule": "@every 1s",
        "Nats-Stream-Source": "OTHER 1",
    }
    await write(
        server.urls, numbered(3).append_column("headers", pa.array([headers | {"A": "1"}] * 3))
    )
    assert (await state(raw))["messages"] == 3
    lines = (await stored(raw, 1))[1].decode().split("\r\n")
    assert [line for line in lines if not line.startswith("Nats-")] == [
        "NATS/1.0",
        *(f"Jetray-Was-{name}: {value}" for name, value in headers.items()),
        *("A: 1", "", ""),
    ]


async def test_a_row_that_the_stream_cannot_take_is_refused_before_any_is_sent(server):
    raw = await create(server)
    await create(server, "OTHER")
    for subject, data, text in [
        ("other.a", b"", "S does not take the subject 'other.a': its subjects are s.>"),
        ("$JS.API.STREAM.DELETE.S", b"", "does not take the subject"),
        ("s.a", bytes(1 << 20), "and the server's max_payload is 1048576"),
    ]:
        with pytest.raises(StreamError, match=text):
            rows = pa.record_batch(
                {"subject": ["s.a"] * 20 + [subject], "data": [b""] * 20 + [data]}
            )
            await write(server.urls, rows)
    assert (await state(raw))["messages"] == (await state(raw, "OTHER"))["messages"] == 0


async def test_a_stream_that_cannot_be_written_safely_is_refused(server):
    raw = await create(server, "ORIGIN")
    for config, text in [
        ({"no_ack": True}, "has no_ack"),
        ({"subjects": [], "mirror": {"name": "ORIGIN"}}, "has no subjects"),
        ({"sources": [{"name": "ORIGIN"}]}, "duplicate_window of 0"),
        ({"max_msg_size": 20}, "stream's max_msg_size is 20"),
    ]:
        await create(server, **config)
        with pytest.raises(StreamError, match=text):
            await write(server.urls, numbered(1))
        await raw.api("STREAM.DELETE.S")


async def test_a_refusal_ends_the_write_with_the_streams_reason(server):
    await create(server, max_msgs=15, discard="new")
    async with writing(server.urls) as writer:
        with pytest.raises(StreamError, match=r"refused a message on 's\.a': maximum messages"):
            await writer.write(numbered(40))
    assert writer.next_row == 10
    assert numbers(await read(server.urls)) == [*range(1, 16)]


async def test_a_stream_that_is_deleted_or_recreated_ends_the_write(jetray_server):
    raw = await create(jetray_server)
    async with writing(jetray_server.urls) as writer:
        await writer.write(numbered(5))
        await raw.api("STREAM.DELETE.S")
        with pytest.raises(StreamError, match="stream not found"):
            await writer.write(numbered(5))
        await create(jetray_server)
        with pytest.raises(StreamError, match="created again"):
            await writer.write(numbered(5))


async def test_a_forbidden_subject_fails_at_once(tmp_path):
    config = "accounts: {APP: {users: {u: {token: t, permissions: {publish: {deny: [s.a]}}}}}}"
    async with Cluster(tmp_path, 1, config) as cluster:
        async with connect(cluster.urls, Login(token="t")) as connection:
            await connection.request("STREAM.CREATE.S", dict, {"name": "S", "subjects": ["s.>"]})
        with pytest.raises(StreamError, match="permissions violation"):
            await write(cluster.urls, numbered(1), Login(token="t"))


async def test_another_subscribers_replies_are_not_taken_for_acks(server):
    await create(server)
    client = await server.connect()

    async def answer(message):
        for reply in b"hello", b"{}", b"", b"[1]":
            await message.respond(reply)

    await client.subscribe("s.a", cb=answer)
    await client.flush()
    await write(server.urls, numbered(25))
    assert numbers(await read(server.urls)) == [*range(1, 26)]


async def test_the_fast_parser_of_acks_agrees_with_the_plain_one(server):
    raw, messages = await create(server, max_msgs=2990, discard="new"), to_messages(numbered(3000))
    async with connect(server.urls, Login()) as connection:
        plain = await publish_once(connection, messages)
        await raw.api("STREAM.DELETE.S")
        await create(server, max_msgs=2990, discard="new")
        assert await publish_once(connection, messages, "S") == plain
    assert [ack.seq for ack in plain] == [*range(1, 2991), *[0] * 10]


@pytest.mark.parametrize("window", [0, SHORTEST_WINDOW], ids=["in the window", "after it"])
@pytest.mark.parametrize("is_atomic", [False, True], ids=["plain", "atomic"])
async def test_cut_connections_double_and_lose_nothing(server, window, is_atomic):
    await create(server, duplicate_window=window, allow_atomic=is_atomic)
    async with Proxy(server.port) as proxy:
        for direction, text in ("up", b"\r\n15\r\n"), ("down", b'"seq":30'):
            proxy.at(direction, text).add_done_callback(lambda held: held.result().cut_client())
        await write([proxy.url], numbered(40))
        assert len(proxy.links) == 3
    assert numbers(await read(server.urls)) == [*range(1, 41)]


@pytest.mark.parametrize("is_atomic", [False, True], ids=["plain", "atomic"])
async def test_a_hole_in_a_round_changes_the_order_unless_it_is_a_batch(
    server, is_atomic, monkeypatch
):
    monkeypatch.setattr(limits, "SILENCE_S", 0.3)
    await create(server, allow_atomic=is_atomic)
    async with Proxy(server.port) as proxy, writing([proxy.url]) as writer:
        held = proxy.at("up", b"\r\n15\r\n")
        task = asyncio.create_task(writer.write(numbered(30)))
        link = await held
        await eventually(lambda: b"\r\n20\r\n" in link.held["up"])
        del link.held["up"][: link.held["up"].index(b"HPUB", 1)]
        link.release("up")
        await task
    found = numbers(await read(server.urls))
    assert sorted(found) == [*range(1, 31)]
    assert (found.index(15) + 1, writer.overtaken) == ((15, 0) if is_atomic else (20, 1))


async def test_publishes_that_arrive_late_are_not_stored_again(server, monkeypatch):
    monkeypatch.setattr(limits, "SILENCE_S", 0.3)
    raw = await create(server)
    async with Proxy(server.port) as proxy:
        held = proxy.at("up", b"\r\n15\r\n")
        await write([proxy.url], numbered(40))
        answered = proxy.at("down", b"duplicate")
        held.result().release("up")
        await answered
    assert (await state(raw))["messages"] == 40


async def test_a_write_fails_if_neither_the_window_nor_the_stream_can_tell(jetray_server):
    raw = await create(jetray_server, duplicate_window=SHORTEST_WINDOW)
    async with Proxy(jetray_server.port) as proxy:
        held = proxy.at("down", b'"seq":15}')
        task = asyncio.create_task(write([proxy.url], numbered(40)))
        link = await held

        async def has_the_round():
            return (await state(raw))["last_seq"] == 20

        await eventually(has_the_round)
        await raw.api("STREAM.PURGE.S", {"seq": 17})
        link.cut_client()
        with pytest.raises(StreamError, match=r"cannot tell whether \d rows were stored"):
            await task
    assert (await state(raw))["last_seq"] == 20


async def test_a_write_gives_up_on_a_server_that_stays_away(jetray_server, monkeypatch):
    monkeypatch.setattr(limits, "PATIENCE_S", 0.3)
    await create(jetray_server)
    async with Proxy(jetray_server.port) as proxy, writing([proxy.url]) as writer:
        proxy.is_down = True
        proxy.links[0].cut_client()
        with pytest.raises(StreamError, match=r"S has been unavailable for 0\.3 s"):
            await writer.write(numbered(1))


async def test_a_write_goes_on_when_the_node_of_its_leader_and_connection_crashes(jetray_cluster):
    await create(jetray_cluster, num_replicas=3)
    cluster = jetray_cluster.broker
    leader = await cluster.leader_of("S")
    async with writing([cluster.urls[leader]]) as writer:
        task = asyncio.create_task(writer.write(numbered(500)))
        await eventually(lambda: writer.next_row, poll_s=0)
        await cluster.crash(leader)
        assert not task.done()
        await task
    assert sorted(numbers(await read([cluster.urls[leader - 1]]))) == [*range(1, 501)]
