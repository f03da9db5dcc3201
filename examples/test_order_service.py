"""The order service's tests. Each gets a broker of its own, inside the test's process.

Run them with:

    pip install pytest pytest-asyncio
    pytest examples/test_order_service.py
"""

import asyncio
import json
from collections.abc import AsyncIterator
from datetime import timedelta

import nats
import pytest
import pytest_asyncio
from nats.aio.client import Client
from order_service import GROUP, RECEIPTS, STREAM, Orders, Rejected, add_item, pay, write_receipt

from jetray.client import Stream
from jetray.testing import Broker, with_state
from jetray.workers import Message


@pytest_asyncio.fixture
async def client(jetray_broker: Broker) -> AsyncIterator[Client]:
    async with await nats.connect(jetray_broker.url) as client:
        yield client


@pytest_asyncio.fixture
async def orders(client: Client) -> Orders:
    orders = Orders(client)
    await orders.set_up(replicas=3)
    return orders


@pytest.mark.asyncio
async def test_concurrent_commands_all_take_effect(orders: Orders) -> None:
    await asyncio.gather(*(orders.execute("7", add_item("tea", 10**n)) for n in range(4)))
    await orders.execute("7", pay)
    order = await orders.load("7")
    assert (order.status, order.items, order.total_cents) == ("paid", {"tea": 4}, 1111)
    with pytest.raises(Rejected, match="already paid"):
        await orders.execute("7", add_item("jam", 380))
    assert (await orders.load("*")).status == "new"  # an id is never a wildcard


@pytest.mark.asyncio
async def test_a_command_that_is_repeated_a_day_later_takes_effect_once(
    orders: Orders, jetray_broker: Broker
) -> None:
    await orders.execute("7", add_item("tea", 450), command_id="click-1")
    await orders.execute("8", add_item("jam", 380), command_id="click-1")
    await jetray_broker.advance(timedelta(days=1))
    await orders.execute("7", add_item("tea", 450), command_id="click-1")
    assert (await orders.load("7")).items == {"tea": 1}
    assert (await orders.load("8")).items == {"jam": 1}


@pytest.mark.asyncio
async def test_only_a_paid_order_gets_a_receipt(
    orders: Orders, client: Client, jetray_broker: Broker
) -> None:
    for order_id, sku, cents in ("7", "tea", 450), ("8", "jam", 380), ("7", "cup", 1200):
        await orders.execute(order_id, add_item(sku, cents))
    await orders.execute("7", pay)

    await jetray_broker.drain(write_receipt, stream=STREAM, group=GROUP)

    [receipt] = [event async for event in Stream(client, RECEIPTS).read()]
    assert receipt.subject == "receipts.7"
    assert json.loads(receipt.data) == {"items": ["tea", "cup"], "total_cents": 1650}
    baskets = orders.stream.group(GROUP)
    assert await baskets.state("7") is None
    assert await baskets.state("8") == b'{"items": ["jam"], "total_cents": 380}'


def test_a_new_price_replaces_the_old_one() -> None:
    event = Message(subject="shop.7.priced", data=b'{"total_cents": 5}', key=b"7")
    message = with_state(event, b'{"items": ["tea"], "total_cents": 3}')
    write_receipt(message)
    assert (message.state, message.outputs) == (b'{"items": ["tea"], "total_cents": 5}', [])
