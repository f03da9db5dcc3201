"""An event-sourced order service on `jetray.client`, with a worker that writes its receipts.

With `jetray up` running, from the checkout:

    source .venv/bin/activate
    python examples/order_service.py [nats://127.0.0.1:4222]
    jetray worker run examples.order_service:write_receipt --stream SHOP --group receipts

An order is the events on `shop.<id>.*`. A command reads them, decides, and appends its events as
one atomic batch: all or none, and only if nobody else has written to that order meanwhile.

The worker keeps each unpaid order's basket as its key's state. When the order is paid, it stores
one receipt in the stream `RECEIPTS`. `test_order_service.py` tests both, with no cluster.
"""

import asyncio
import json
import sys
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import nats
from nats.aio.client import Client

from jetray.client import Conflict, Event, StoredEvent, Stream, token
from jetray.workers import Message

STREAM, RECEIPTS, GROUP = "SHOP", "RECEIPTS", "receipts"
ATTEMPTS = 100

Change = tuple[str, Mapping[str, str | int]]  # an event's kind, and its data


class Rejected(Exception):
    """A command that the order's state does not allow."""


@dataclass
class Order:
    """One order, as its events have built it."""

    version: int = 0  # the stream sequence of its last event
    status: str = "new"
    items: dict[str, int] = field(default_factory=dict)
    total_cents: int = 0
    commands: set[str] = field(default_factory=set)  # the ids of those that have taken effect

    def apply(self, event: StoredEvent) -> None:
        kind, data = event.subject.rpartition(".")[2], json.loads(event.data)
        if kind == "item_added":
            self.items[data["sku"]] = self.items.get(data["sku"], 0) + 1
        elif kind == "priced":
            self.total_cents = data["total_cents"]
        else:
            self.status = kind
        if command_id := event.headers.get("Nats-Msg-Id"):
            self.commands.add(command_id)
        self.version = event.sequence


Command = Callable[[Order], list[Change]]


def add_item(sku: str, cents: int) -> Command:
    def decide(order: Order) -> list[Change]:
        if order.status == "paid":
            raise Rejected("the order is already paid")
        opened: list[Change] = [("opened", {})] if order.status == "new" else []
        total_cents = order.total_cents + cents
        return [*opened, ("item_added", {"sku": sku}), ("priced", {"total_cents": total_cents})]

    return decide


def pay(order: Order) -> list[Change]:
    if order.status != "opened":
        raise Rejected(f"the order is {order.status}")
    return [("paid", {})]


class Orders:
    """Loads orders from their events, and appends new events to the stream."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self.stream = Stream(client, STREAM)

    async def set_up(self, replicas: int = 1) -> None:
        """Create the streams and the worker's group, unless they exist."""
        js = self._client.jetstream()
        await js.add_stream(
            name=STREAM, subjects=["shop.*.*"], num_replicas=replicas, allow_atomic=True
        )
        await js.add_stream(name=RECEIPTS, subjects=["receipts.*"], num_replicas=replicas)
        await self.stream.create_group(GROUP, key="tokens:2", state=True)

    async def load(self, order_id: str) -> Order:
        order = Order()
        async for event in self.stream.read(f"shop.{token(order_id)}.*"):
            order.apply(event)
        return order

    async def execute(self, order_id: str, decide: Command, command_id: str | None = None) -> None:
        """Run a command. With a `command_id`, it takes effect on this order only once."""
        prefix = f"shop.{token(order_id)}"
        if command_id is not None:  # an id must be unique in the stream, and not only in its order
            command_id = f"{prefix}.{token(command_id)}"
        for _ in range(ATTEMPTS):
            order = await self.load(order_id)
            if command_id in order.commands:
                return
            events = [
                Event(f"{prefix}.{kind}", json.dumps(data).encode()) for kind, data in decide(order)
            ]
            with suppress(Conflict):  # another writer came first, so decide again on what it wrote
                await self.stream.append(
                    events, aggregate=f"{prefix}.*", expected_version=order.version, id=command_id
                )
                return
        raise TimeoutError(f"order {order_id} is too busy")


def write_receipt(message: Message) -> None:
    """The worker's handler. It gets each order's events in sequence."""
    _, order, kind = message.subject.split(".")
    basket = json.loads(message.state or b'{"items": [], "total_cents": 0}')
    if kind == "paid":
        message.publish(f"receipts.{order}", json.dumps(basket).encode())
        message.delete_state()
        return
    if kind == "item_added":
        basket["items"].append(json.loads(message.data)["sku"])
    elif kind == "priced":
        basket["total_cents"] = json.loads(message.data)["total_cents"]
    message.set_state(json.dumps(basket).encode())


async def main(url: str) -> None:
    async with await nats.connect(url) as client:
        orders, order_id = Orders(client), uuid.uuid4().hex[:8]
        await orders.set_up()
        basket = {"tea": 450, "cup": 1200, "jam": 380}
        await asyncio.gather(
            *(orders.execute(order_id, add_item(*item)) for item in basket.items())
        )
        await orders.execute(order_id, pay)
        order = await orders.load(order_id)
        print(f"{order.status}: {', '.join(sorted(order.items))} for {order.total_cents} cents")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "nats://127.0.0.1:4222"))
