"""An order pipeline: each order's events are handled in sequence, by an elastic pool of workers.

With `jetray up` running, from the checkout:

    python examples/order_pipeline.py
    jetray worker run examples.order_pipeline:handle --stream ORDERS --group pipeline --max 4

The first makes the stream and the group, and publishes 50 orders. One of them has a bad card: its
key is parked, its payment becomes a dead letter, and no other order waits for it.
"""

import asyncio
import json
import os

import nats

from jetray.workers import Message, Reject

STEPS = ("placed", "paid", "packed", "shipped")


async def handle(message: Message) -> None:
    _, order, step = message.subject.split(".")
    if step == "paid" and json.loads(message.data)["card"] == "stolen":
        raise Reject("the card was refused")
    await asyncio.sleep(0.05)  # the real work
    print(f"order {order} {step}", flush=True)


async def place_orders(url: str, orders: int = 50) -> None:
    client = await nats.connect(url)
    js = client.jetstream()
    await js.add_stream(name="ORDERS", subjects=["orders.*.*"])
    await js.add_stream(name="FAILED_ORDERS", subjects=["failed.orders"])
    await js.add_consumer(
        "ORDERS",
        durable_name="pipeline",
        metadata={
            "jetray.group.key": "tokens:2",
            "jetray.dead_letter": "failed.orders",
            "jetray.group.on_dead": "hold",
        },
    )
    for step in STEPS:
        for order in range(1, orders + 1):
            event = {"card": "stolen" if order == 13 else "good"}
            await js.publish(f"orders.{order}.{step}", json.dumps(event).encode())
    await client.close()


if __name__ == "__main__":
    asyncio.run(place_orders(os.environ.get("NATS_URL", "nats://127.0.0.1:4222")))
