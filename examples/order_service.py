"""An event-sourced order service on nats-py.

    python examples/order_service.py [nats://127.0.0.1:4222]

An order is the events on `shop.<id>.*`. A command reads them, decides, and appends its events as
one atomic batch: all or none, and only if nobody else has written to that order meanwhile.
"""

import asyncio
import json
import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import nats
from nats.aio.client import Client
from nats.errors import NoRespondersError
from nats.js.errors import NotFoundError

STREAM = "SHOP"
ATTEMPTS = 100
WRONG_LAST_SEQUENCE, BATCH_INCOMPLETE = 10071, 10176

Event = tuple[str, dict[str, Any]]


class Rejected(Exception):
    """A command that the order's state does not allow."""


@dataclass
class Order:
    """One order, as its events have built it."""

    version: int = 0  # the stream sequence of its last event
    status: str = "new"
    items: dict[str, int] = field(default_factory=dict)
    total_cents: int = 0

    def apply(self, kind: str, data: dict[str, Any]) -> None:
        if kind == "item_added":
            self.items[data["sku"]] = self.items.get(data["sku"], 0) + 1
        elif kind == "priced":
            self.total_cents = data["total_cents"]
        else:
            self.status = kind


def add_item(sku: str, cents: int) -> Callable[[Order], list[Event]]:
    def decide(order: Order) -> list[Event]:
        if order.status == "paid":
            raise Rejected("the order is already paid")
        opened: list[Event] = [("opened", {})] if order.status == "new" else []
        total_cents = order.total_cents + cents
        return [*opened, ("item_added", {"sku": sku}), ("priced", {"total_cents": total_cents})]

    return decide


def pay(order: Order) -> list[Event]:
    if order.status != "opened":
        raise Rejected(f"the order is {order.status}")
    return [("paid", {})]


class Orders:
    """Loads orders from their events, and appends new events to the stream."""

    def __init__(self, client: Client) -> None:
        self._client = client

    async def create_stream(self, replicas: int = 1) -> None:
        await self._client.jetstream().add_stream(
            name=STREAM, subjects=["shop.*.*"], num_replicas=replicas, allow_atomic=True
        )

    async def load(self, order_id: str) -> Order:
        order, stream = Order(), self._client.jetstream()
        while True:
            try:
                event = await stream.get_msg(
                    STREAM, order.version + 1, f"shop.{order_id}.*", next=True
                )
            except NotFoundError:
                return order
            assert event.subject and event.data and event.seq
            order.apply(event.subject.rpartition(".")[2], json.loads(event.data))
            order.version = event.seq

    async def execute(self, order_id: str, decide: Callable[[Order], list[Event]]) -> None:
        """When another writer came first, decide again on what they wrote."""
        for _ in range(ATTEMPTS):
            order = await self.load(order_id)
            if await self._append(order_id, order.version, decide(order)):
                return
        raise TimeoutError(f"order {order_id} is too busy")

    async def _append(self, order_id: str, version: int, events: list[Event]) -> bool:
        """When the ack is lost, send the same message ids again: jetray stores them only once."""
        write_id = uuid.uuid4().hex
        for _ in range(ATTEMPTS):
            try:
                error = (await self._send(order_id, version, events, write_id)).get("error")
            except (TimeoutError, NoRespondersError):
                await asyncio.sleep(0.1)  # the stream is choosing a leader
                continue
            if error is None or error["err_code"] == WRONG_LAST_SEQUENCE:
                return error is None
            if error["err_code"] != BATCH_INCOMPLETE:
                raise RuntimeError(error["description"])
        raise TimeoutError(f"the stream {STREAM} does not answer")

    async def _send(
        self, order_id: str, version: int, events: list[Event], write_id: str
    ) -> dict[str, Any]:
        batch_id = uuid.uuid4().hex
        messages = [
            (
                f"shop.{order_id}.{kind}",
                json.dumps(data).encode(),
                {
                    "Nats-Batch-Id": batch_id,
                    "Nats-Batch-Sequence": str(number),
                    "Nats-Msg-Id": f"{write_id}-{number}",
                },
            )
            for number, (kind, data) in enumerate(events, 1)
        ]
        messages[0][2]["Nats-Expected-Last-Subject-Sequence"] = str(version)
        messages[0][2]["Nats-Expected-Last-Subject-Sequence-Subject"] = f"shop.{order_id}.*"
        for subject, payload, headers in messages[:-1]:
            await self._client.publish(subject, payload, headers=headers)
        subject, payload, headers = messages[-1]
        headers["Nats-Batch-Commit"] = "1"
        ack = await self._client.request(subject, payload, timeout=2, headers=headers)
        return dict(json.loads(ack.data))


async def main(url: str) -> None:
    async with await nats.connect(url) as client:
        orders, order_id = Orders(client), uuid.uuid4().hex[:8]
        await orders.create_stream()
        basket = {"tea": 450, "cup": 1200, "jam": 380}
        await asyncio.gather(
            *(orders.execute(order_id, add_item(*item)) for item in basket.items())
        )
        await orders.execute(order_id, pay)
        order = await orders.load(order_id)
        print(f"{order.status}: {', '.join(sorted(order.items))} for {order.total_cents} cents")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "nats://127.0.0.1:4222"))
