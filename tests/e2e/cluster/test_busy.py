"""`jetray up` on a core that other processes keep busy. Nothing here asserts how long it takes."""

import asyncio
import os
from contextlib import contextmanager

import nats
import pytest

from loadtest.brokers import JetrayUp
from loadtest.client import api
from loadtest.scale.busy import spinning

PATIENCE_S = 400


@contextmanager
def one_core():
    """Confines the processes started meanwhile to one core, so that other tests keep the rest."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


@pytest.mark.timeout(2 * PATIENCE_S)
async def test_a_cluster_starts_and_no_request_fails_while_its_core_is_busy(tmp_path):
    broker = JetrayUp(tmp_path, 1)
    broker.waits_for_spares, broker.start_timeout_s = False, PATIENCE_S
    with one_core(), spinning(2), broker, spinning(8):
        async with await nats.connect(broker.urls[0], connect_timeout=PATIENCE_S) as client:

            async def call(subject, body=None):
                return await api(client, subject, body, PATIENCE_S)

            names = [f"S{number}" for number in range(25)]
            await asyncio.gather(*(call(f"STREAM.CREATE.{each}", {"name": each}) for each in names))
            await call(
                "CONSUMER.CREATE.S0.C", {"stream_name": "S0", "config": {"durable_name": "C"}}
            )
            await client.jetstream().publish("S0", b"x", PATIENCE_S)
            assert (await call("STREAM.PURGE.S0"))["purged"] == 1
            assert set((await call("STREAM.NAMES"))["streams"]) == set(names)
    assert "Traceback" not in broker.log.read_text()
