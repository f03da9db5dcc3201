"""A payments ledger: each account's balance is its key's state, and each payment counts once.

With `jetray up` running, from the checkout:

    source .venv/bin/activate
    python examples/payments_ledger.py
    jetray worker run examples.payments_ledger:handle --stream PAYMENTS --group ledger

The script makes the streams and the group, opens 10 accounts with 100.00 each, and publishes 200
transfers between them. `jetray group state` then shows the balances, which add up to 1,000.00, and
the stream `LEDGER` has each account's entries in order.

A transfer is two steps, each on its own account's key. The debit publishes the credit in its own
commit, so no crash can lose money between the two, or make any.
"""

import asyncio
import json
import os
import random

import nats

from jetray.client import Stream
from jetray.workers import Message, Reject

OPENING_CENTS = 10_000


def handle(message: Message) -> None:
    _, account, kind = message.subject.split(".")
    payment = json.loads(message.data)
    cents, balance = payment["cents"], int(message.state or 0)
    if type(cents) is not int or cents <= 0:
        raise Reject(f"{cents!r} is not a positive number of cents")

    if kind == "credit":
        entry, balance = "credited", balance + cents
    elif kind != "transfer":
        raise Reject(f"{kind} is not a kind of payment")
    elif not str(payment["to"]).isalnum():
        raise Reject(f"{payment['to']!r} is not an account")
    elif cents > balance:
        entry = "declined"
    else:
        entry, balance = "debited", balance - cents
        message.publish(f"payments.{payment['to']}.credit", message.data)

    message.set_state(b"%d" % balance)
    line = {"id": payment["id"], "cents": cents, "balance": balance}
    message.publish(f"ledger.{account}.{entry}", json.dumps(line).encode())


async def make_payments(url: str, accounts: int = 10, transfers: int = 200) -> None:
    client = await nats.connect(url)
    js = client.jetstream()
    await js.add_stream(name="PAYMENTS", subjects=["payments.*.*"])
    await js.add_stream(name="LEDGER", subjects=["ledger.*.*"])
    await js.add_stream(name="PAYMENTS_FAILED", subjects=["failed.payments"])
    await Stream(client, "PAYMENTS").create_group(
        "ledger", key="tokens:2", state=True, dead_letter="failed.payments"
    )

    async def pay(subject: str, payment_id: str, **fields: object) -> None:
        data = json.dumps({"id": payment_id, **fields}).encode()
        await js.publish(subject, data, headers={"Nats-Msg-Id": payment_id})

    names = [f"account{number}" for number in range(accounts)]
    for name in names:
        await pay(f"payments.{name}.credit", f"opening-{name}", cents=OPENING_CENTS)
    for number in range(transfers):
        payer, payee = random.sample(names, 2)
        cents = random.randint(1, OPENING_CENTS // 2)
        await pay(f"payments.{payer}.transfer", f"transfer-{number}", cents=cents, to=payee)
    await client.close()


if __name__ == "__main__":
    asyncio.run(make_payments(os.environ.get("NATS_URL", "nats://127.0.0.1:4222")))
