"""One worker of the ledger: `python -m tests.faults.ledger NAME URL...`.

It is a real member with its watchdog, as a pool's actor would run it.
"""

import asyncio
import random
import sys
from hashlib import sha256

from jetray.workers import Message, Settings, WorkerError
from jetray.workers.logs import log_as
from jetray.workers.member import join

CANNOT_SERVE = 3  # the exit code of a worker that gives up, as it may with no server to reach


def payload(id):
    """The bytes that the Go clients accept for an id. See `payload` in clients/events.go."""
    digest = sha256(id).digest()
    return id + b" " + digest * (1 + digest[0] % 16)


async def add_payment(message: Message) -> None:
    """Add a payment's number to its account. A few calls are slow, and a few fail at the end."""
    id = message.data.partition(b" ")[0]
    total = b"%d" % (int(message.state or 0) + int(id.rpartition(b"-")[2]))
    message.set_state(total)
    message.publish("totals." + message.key.decode(), payload(id + b"=" + total))
    if random.random() < 0.3:
        await asyncio.sleep(random.uniform(0, 0.4))
    if random.random() < 0.03:
        raise RuntimeError("this call must have no effect")


async def serve(name, *servers):
    settings = Settings(
        stream="PAYMENTS", group="LEDGER", servers=servers, retry_s=0.05, max_retry_s=0.5
    )
    async with join(add_payment, settings, name) as member:
        await member.run(asyncio.Event())


if __name__ == "__main__":
    log_as(sys.argv[1])
    try:
        asyncio.run(serve(*sys.argv[1:]))
    except WorkerError as error:
        print(f"{sys.argv[1]} gives up: {error}")
        sys.exit(CANNOT_SERVE)
