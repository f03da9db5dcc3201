"""kill -9 on a real `jetray up` under load: nothing acked is lost, doubled or reordered."""

import asyncio
import json
from contextlib import suppress

import psutil
import pytest

from loadtest.brokers import JETRAY, JetrayUp
from loadtest.scenarios import traffic
from loadtest.scenarios.audit import Audit
from tests.support import tools
from tests.support.waiting import eventually

RECOVERY_TIMEOUT_S = 90
ACKS_BETWEEN_FAULTS = 200


class Load:
    """Single and batch producers that never stop retrying, and a consumer."""

    def __init__(self, client):
        self.client = client
        self.audit = Audit()
        self.acks = 0
        self._stopping = False
        self._reader = traffic.Reader(
            client, traffic.EVENTS, "audit", lambda fact, _: self.audit.record(fact)
        )

    async def run(self):
        await self._reader.create("locust.events.>")
        async with asyncio.TaskGroup() as tasks:
            reading = tasks.create_task(self._reader.run())
            await asyncio.gather(*map(self._produce, [None, None, None, 5]))
            await self._reader.drain()
            reading.cancel()

    async def _produce(self, batch_size):
        producer = traffic.Producer(self.client, "locust.events", 128, batch_size)
        while not self._stopping:
            self.audit.record(await producer.send())
            self.acks += 1

    async def wait_for_acks(self):
        goal = self.acks + ACKS_BETWEEN_FAULTS
        await eventually(lambda: self.acks >= goal, RECOVERY_TIMEOUT_S)

    def stop(self):
        self._stopping = True


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.timeout(400)
async def test_acked_messages_survive_the_leaders_node_and_then_every_process(tmp_path):
    with JetrayUp(tmp_path) as broker:
        client = await traffic.connect(traffic.Settings(broker.urls, None, 3, 128, 5))
        await traffic.create_streams(client, replicas=3)
        load = Load(client)

        async def cluster():
            return (await traffic.api(client, f"STREAM.INFO.{traffic.EVENTS}"))["cluster"]

        async def all_current():
            return [peer["current"] for peer in (await cluster())["replicas"]] == [True, True]

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(load.run())
            await load.wait_for_acks()

            status = await tools.run(JETRAY, "status", "--json", "--data", broker.data)
            nodes = {node["name"]: node for node in json.loads(status.stdout)["nodes"]}
            actors = nodes[(await cluster())["leader"]]["actors"]
            kill([psutil.Process(actor["pid"]) for actor in actors])
            await load.wait_for_acks()
            await eventually(all_current, RECOVERY_TIMEOUT_S)

            up = psutil.Process(broker.processes[0].pid)
            kill([up, *up.children(recursive=True)])
            broker.__exit__()
            await asyncio.to_thread(broker.__enter__)
            await load.wait_for_acks()
            await eventually(all_current, RECOVERY_TIMEOUT_S)
            load.stop()
        await client.close()

    verdict = load.audit.result()
    assert verdict.broken_promises() == {}
    assert verdict.received == verdict.acked >= 3 * ACKS_BETWEEN_FAULTS
