"""An order pipeline: each order's events are handled in sequence, by an elastic pool of workers.

With `jetray up` running, from the checkout:

    source .venv/bin/activate
    python examples/order_pipeline.py
    jetray worker run examples.order_pipeline:handle --stream PIPELINE --group steps --max 4

The script makes the stream and the group, and publishes 50 orders. Order 13 has a bad card: its key
is parked, and no other order waits for it. `jetray group skip PIPELINE steps 13` makes its payment
a dead letter, and lets it go on.
"""

import asyncio
import json
import os

import nats

from jetray.client import Stream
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
    await js.add_stream(name="PIPELINE", subjects=["pipeline.*.*"])
    await js.add_stream(name="PIPELINE_FAILED", subjects=["failed.pipeline"])
    await Stream(client, "PIPELINE").create_group(
        "steps", key="tokens:2", dead_letter="failed.pipeline", on_dead="hold"
    )
    for step in STEPS:
        for order in range(1, orders + 1):
            event = {"card": "stolen" if order == 13 else "good"}
            await js.publish(f"pipeline.{order}.{step}", json.dumps(event).encode())
    await client.close()


if __name__ == "__main__":
    asyncio.run(place_orders(os.environ.get("NATS_URL", "nats://127.0.0.1:4222")))
