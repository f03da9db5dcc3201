"""The examples with state, run by the commands that their docstrings give."""

import asyncio
import json
import os
import re
import shlex
import signal
import sys
from base64 import b64decode
from collections import Counter
from contextlib import asynccontextmanager

from examples import batched_inference, payments_ledger
from loadtest.brokers import ROOT
from tests.support.waiting import eventually

WAIT_S = 120


@asynccontextmanager
async def running(example, server, log):
    text = example.__doc__.replace("\\\n", "")
    script, pool = map(shlex.split, re.findall(r"^    (?:python|jetray) (.*)", text, re.MULTILINE))
    options = {"cwd": ROOT, "env": os.environ | {"NATS_URL": server.url}}
    assert (
        await (await asyncio.create_subprocess_exec(sys.executable, *script, **options)).wait() == 0
    )
    with log.open("w") as file:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "jetray.cli", *pool, "--max", "1"),
            stdout=file,
            stderr=file,
            **options,
        )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.send_signal(signal.SIGINT)
        assert await process.wait() == 0, log.read_text()


async def stored(js, stream):
    last = (await js.stream_info(stream)).state.last_seq
    return await asyncio.gather(*(js.get_msg(stream, n + 1) for n in range(last)))


async def until_finished(pool, client, stream, group):
    """An output may be a new input, so the stream's end is read after the outbox is seen empty."""

    async def is_finished():
        assert pool.returncode is None
        floor = (await client.jetstream().consumer_info(stream, group)).ack_floor.stream_seq
        reply = await client.request(f"$JETRAY.GROUP.INFO.{stream}.{group}", b"", 15)
        last = (await client.jetstream().stream_info(stream)).state.last_seq
        return floor == last and not json.loads(reply.data)["outputs"]

    await eventually(is_finished, WAIT_S, poll_s=0.2)


async def test_the_ledger_neither_loses_nor_makes_money(jetray_server, tmp_path):
    client = await jetray_server.connect()
    async with running(payments_ledger, jetray_server, tmp_path / "log") as pool:
        await until_finished(pool, client, "PAYMENTS", "ledger")
    balances, entries = Counter(), Counter()
    for each in await stored(client.jetstream(), "LEDGER"):
        (_, account, entry), line = each.subject.split("."), json.loads(each.data)
        balances[account] += {"credited": 1, "debited": -1, "declined": 0}[entry] * line["cents"]
        entries[entry] += 1
        assert line["balance"] == balances[account] >= 0
    assert entries["debited"] + entries["declined"] == 200
    assert entries["credited"] == entries["debited"] + 10 > 10
    reply = await client.request("$JETRAY.GROUP.STATE.LIST.PAYMENTS.ledger", b"", 15)
    values = {
        each["key"]: int(b64decode(each["value"])) for each in json.loads(reply.data)["values"]
    }
    assert values == dict(balances) and sum(values.values()) == 100_000


async def test_the_model_labels_all_but_the_bad_review(jetray_server, tmp_path):
    client, log = await jetray_server.connect(), tmp_path / "log"
    async with running(batched_inference, jetray_server, log) as pool:
        await until_finished(pool, client, "REVIEWS", "classify")
        await eventually(lambda: re.search(r"a batch of 3[12]", log.read_text()))
    labels = [(each.subject, each.data) for each in await stored(client.jetstream(), "LABELS")]
    assert sorted(labels) == sorted(
        (f"labels.{n}", b"negative" if n % 2 else b"positive") for n in range(1, 101) if n != 13
    )
    (dead,) = await stored(client.jetstream(), "REVIEWS_FAILED")
    assert dead.headers["Jetray-Key"] == "13"
    assert log.read_text().count("the model is ready") == 1
