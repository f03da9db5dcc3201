"""The event-sourced order service in examples/ loses and repeats no command."""

import asyncio
import sys

import pytest

from examples import order_service
from examples.order_service import Orders, Rejected, add_item, pay
from tests.support import tools


async def test_the_example_runs(jetray_server):
    done = await tools.run(sys.executable, order_service.__file__, jetray_server.url)
    assert done.stdout == "paid: cup, jam, tea for 2030 cents\n"


async def test_six_writers_on_three_nodes_lose_and_repeat_nothing(jetray_cluster):
    writers = [Orders(await jetray_cluster.connect(node=number % 3)) for number in range(6)]
    await writers[0].create_stream(replicas=3)

    async def shop(number, orders):
        for _ in range(3):
            await orders.execute("7", add_item(f"sku{number}", 10**number))

    await asyncio.gather(*(shop(*each) for each in enumerate(writers)))
    await writers[0].execute("7", pay)
    order = await writers[1].load("7")
    assert order.items == {f"sku{number}": 3 for number in range(6)}
    assert (order.total_cents, order.version) == (333_333, 1 + 18 * 2 + 1)
    with pytest.raises(Rejected, match="already paid"):
        await writers[2].execute("7", add_item("late", 1))


async def test_a_command_whose_ack_is_lost_takes_effect_once(jetray_server, monkeypatch):
    orders, send, acks = Orders(await jetray_server.connect()), Orders._send, []

    async def lose_the_first_ack(*args):
        acks.append(await send(*args))
        if len(acks) == 1:
            raise TimeoutError
        return acks[-1]

    monkeypatch.setattr(Orders, "_send", lose_the_first_ack)
    await orders.create_stream()
    await orders.execute("7", add_item("tea", 450))
    assert [ack.get("duplicate") for ack in acks] == [None, True]
    assert (await orders.load("7")).items == {"tea": 1}
