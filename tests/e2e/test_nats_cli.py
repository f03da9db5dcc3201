"""The `nats` CLI, as a user types it, against three nodes of each broker."""

import asyncio
import functools
import json
import re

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

    async def heard():
        await nats("pub", "news.today", "sunny", "--header=Source:window")
        return subscriber.done()

    await eventually(heard)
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
