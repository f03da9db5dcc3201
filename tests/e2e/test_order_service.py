"""The event-sourced order service in examples/ loses and repeats no command."""

import asyncio
import sys

from examples import order_service
from examples.order_service import Orders, add_item, pay
from tests.support import tools


async def test_the_example_runs_twice(jetray_server, capsys):
    done = await tools.run(sys.executable, order_service.__file__, jetray_server.url)
    await order_service.main(jetray_server.url)
    assert done.stdout == capsys.readouterr().out == "paid: cup, jam, tea for 2030 cents\n"


async def test_six_writers_on_three_nodes_lose_and_repeat_nothing(jetray_cluster):
    writers = [Orders(await jetray_cluster.connect(node=number % 3)) for number in range(6)]
    await writers[0].set_up(replicas=3)

    async def shop(number, orders):
        for _ in range(3):
            await orders.execute("7", add_item(f"sku{number}", 10**number))

    await asyncio.gather(*(shop(*each) for each in enumerate(writers)))
    await writers[0].execute("7", pay)
    order = await writers[1].load("7")
    assert order.items == {f"sku{number}": 3 for number in range(6)}
    assert (order.total_cents, order.version) == (333_333, 1 + 18 * 2 + 1)
