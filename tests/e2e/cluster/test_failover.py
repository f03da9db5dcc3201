"""kill -9 on a real `jetray up` under load: nothing acked is lost, doubled or reordered."""

import asyncio
import json
import subprocess
from contextlib import contextmanager, suppress

import msgspec
import psutil
import pytest

from loadtest import retrying
from loadtest.__main__ import LOCUST
from loadtest.brokers import JETRAY, ROOT, JetrayUp
from loadtest.scenarios.audit import AuditResult
from loadtest.scenarios.streams import EVENTS
from tests.support import tools
from tests.support.waiting import eventually

RECOVERY_TIMEOUT_S = 90
MESSAGES_BETWEEN_FAULTS = 600


@contextmanager
def publishers(urls, audit):
    """Single and batch publishers that never stop retrying, and a consumer."""
    options = f"--host={','.join(urls)}", f"--audit={audit}", "--batch=5", "--pause=0"
    load = "--headless", "--only-summary", "--users=4", "--spawn-rate=4"
    command = [*LOCUST, *load, *options, "Publisher", "BatchPublisher"]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.DEVNULL) as locust:
        try:
            yield locust
        finally:
            locust.kill()


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.timeout(400)
async def test_acked_messages_survive_the_leaders_node_and_then_every_process(tmp_path):
    audit = tmp_path / "audit.json"
    with JetrayUp(tmp_path) as broker, publishers(broker.urls, audit) as locust:
        client = await retrying.connect(broker.urls)

        async def events():
            return await retrying.api(client, f"STREAM.INFO.{EVENTS}")

        async def wait_for_writes():
            async def grown():
                return (await events())["state"]["last_seq"] >= goal

            goal = (await events())["state"]["last_seq"] + MESSAGES_BETWEEN_FAULTS
            await eventually(grown, RECOVERY_TIMEOUT_S)

        async def all_current():
            replicas = (await events())["cluster"]["replicas"]
            return [peer["current"] for peer in replicas] == [True, True]

        await wait_for_writes()

        status = await tools.run(JETRAY, "status", "--json", "--data", broker.data)
        nodes = {node["name"]: node for node in json.loads(status.stdout)["nodes"]}
        actors = nodes[(await events())["cluster"]["leader"]]["actors"]
        kill([psutil.Process(actor["pid"]) for actor in actors])
        await wait_for_writes()
        await eventually(all_current, RECOVERY_TIMEOUT_S)

        up = psutil.Process(broker.processes[0].pid)
        kill([up, *up.children(recursive=True)])
        broker.__exit__()
        await asyncio.to_thread(broker.__enter__)
        await wait_for_writes()
        await eventually(all_current, RECOVERY_TIMEOUT_S)
        await client.close()

        locust.terminate()
        assert await asyncio.to_thread(locust.wait) == 0, "a write or the audit failed"

    counts = msgspec.json.decode(audit.read_bytes(), type=AuditResult)
    assert counts.broken_promises() == {}
    assert counts.received == counts.acked >= 3 * MESSAGES_BETWEEN_FAULTS
