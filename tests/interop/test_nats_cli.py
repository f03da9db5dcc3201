"""The `nats` CLI, as a user types it, against three nodes of each broker."""

import asyncio
import functools
import json
import re
from random import Random

import pytest

from tests.support.waiting import eventually


@pytest.fixture
def nats(clustered_server, nats_cli):
    return functools.partial(nats_cli, clustered_server.url)


@pytest.fixture
async def orders(nats):
    await nats("stream", "add", "ORDERS", "--subjects=orders.>", "--replicas=3", "--defaults")
    for item in "tea", "milk":
        await nats("pub", "--jetstream", f"orders.{item}", item)


async def test_stream_info_shows_messages_and_replicas(nats, orders):
    info = json.loads(await nats("stream", "info", "ORDERS", "--json"))
    shown = await nats("stream", "info", "ORDERS")

    assert (info["state"]["messages"], len(info["cluster"]["replicas"])) == (2, 2)
    assert re.search(rf"Leader: {info['cluster']['leader']}\b", shown)


async def test_stream_report_has_a_row_for_the_stream(nats, orders):
    assert re.search(r"ORDERS +│ File +│.*│ 0 +│ 2 +│", await nats("stream", "report"))


async def test_stream_is_read_purged_and_removed(nats, orders):
    assert "milk" in await nats("stream", "get", "ORDERS", "2")
    assert "First Sequence: 3" in await nats("stream", "purge", "ORDERS", "--force")
    await nats("stream", "rm", "ORDERS", "--force")
    assert "ORDERS" not in await nats("stream", "ls")


async def test_consumer_next_gives_messages_in_order_and_acks_them(nats, orders):
    await nats("consumer", "add", "ORDERS", "packer", "--pull", "--defaults")

    got = await nats("consumer", "next", "ORDERS", "packer", "--count=2", "--raw")

    async def acked():
        info = json.loads(await nats("consumer", "info", "ORDERS", "packer", "--json"))
        return info["ack_floor"]["stream_seq"] == 2

    assert got.split() == ["tea", "milk"]
    await eventually(acked)
    assert "packer" in await nats("consumer", "report", "ORDERS")


async def test_sub_prints_what_pub_sends(nats):
    subscriber = asyncio.create_task(nats("sub", "news.*", "--count=1"))

    async def received():
        await nats("pub", "news.today", "sunny", "--header=Source:window")
        return subscriber.done()

    await eventually(received)
    assert re.search(r'Received on "news.today"\s+Source: window\s+sunny', await subscriber)


async def test_request_prints_the_reply(nats, clustered_server):
    responder = await clustered_server.connect()

    async def shout(request):
        await request.respond(request.data.upper())

    await responder.subscribe("shout", cb=shout)
    await responder.flush()

    assert (await nats("request", "shout", "hello", "--raw")).strip() == "HELLO"
    assert "No responders" in await nats("request", "nobody", "hello")


async def test_account_info_counts_the_stream(nats, orders):
    assert re.search(r"Streams: 1\b", await nats("account", "info"))


@pytest.fixture
def nats_on_jetray(jetray_cluster, nats_cli):
    """A nats-server cluster may answer a get from a replica that lags."""
    return functools.partial(nats_cli, jetray_cluster.url)


async def test_a_bucket_is_written_read_and_compacted(nats_on_jetray):
    nats = nats_on_jetray
    await nats("kv", "add", "prices", "--history=3", "--replicas=3")
    await nats("kv", "create", "prices", "tea", "1")
    await nats("kv", "update", "prices", "tea", "2", "1")
    assert "wrong last sequence: 2" in await nats(
        "kv", "update", "prices", "tea", "9", "1", check=False
    )
    await nats("kv", "put", "prices", "jam", "3")
    await nats("kv", "del", "prices", "jam", "--force")

    assert await nats("kv", "get", "prices", "tea", "--raw") == "2"
    assert await nats("kv", "get", "prices", "tea", "--raw", "--revision=1") == "1"
    assert re.search(r"jam +│ +4 +│ DELETE", await nats("kv", "history", "prices", "jam"))
    assert (await nats("kv", "ls", "prices")).split() == ["tea"]
    await nats("kv", "purge", "prices", "tea", "--force")
    assert "Values Stored: 3" in await nats("kv", "info", "prices")


async def test_an_object_is_stored_fetched_and_sealed(nats_on_jetray, tmp_path):
    nats, original, fetched = nats_on_jetray, tmp_path / "original", tmp_path / "fetched"
    original.write_bytes(Random(0).randbytes(3_000_000))
    await nats("object", "add", "files", "--replicas=3", "--compress")
    await nats("object", "put", "files", original, "--name=photo", "--no-progress")
    await nats("object", "seal", "files", "--force")
    await nats("object", "get", "files", "photo", f"--output={fetched}", "--no-progress")

    assert fetched.read_bytes() == original.read_bytes()
    assert "photo" in await nats("object", "ls", "files")
    assert "sealed" in await nats("object", "del", "files", "photo", "--force", check=False)


async def test_stream_info_shows_sources_and_mirrors(nats, orders):
    await nats("stream", "add", "ALL", "--source=ORDERS", "--defaults")
    await nats("stream", "add", "COPY", "--mirror=ORDERS", "--defaults")

    async def copied():
        shown = [await nats("stream", "info", name) for name in ("ALL", "COPY")]
        return all("Messages: 2" in each and "Stream Name: ORDERS" in each for each in shown)

    await eventually(copied)
