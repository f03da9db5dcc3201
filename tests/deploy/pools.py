"""The step that deploys a worker pool on the head, and follows it through its second day."""

import asyncio
import json

from loadtest import retrying
from tests.deploy.steps import until

SECRET = "a-planted-database-password"
HANDLER = """
import os
from pathlib import Path

RELEASE = %r


def handle(message):
    print(RELEASE, message.data.decode(), Path("note.txt").read_text(), os.environ["DATABASE"])
    (Path.home() / "ran-a-pool").write_text(str(len(os.environ["DATABASE"])))
    if message.data == b"crash" and message.deliveries == 1:
        print("last words")
        os._exit(1)
"""
DEPLOY = (
    f"DATABASE={SECRET} jetray worker deploy jobs jobs:handle --stream JOBS --group G"
    " --min 1 --env DATABASE --working-dir jobs"
)


async def deploy_a_pool(scenario):
    scenario.log("deploy a pool, crash its worker, replace it, and reboot the head")
    deployment, head = scenario.deployment, scenario.deployment.head
    config = {"durable_name": "G", "ack_policy": "explicit"}
    config["metadata"] = {"jetray.group.key": "subject"}
    await retrying.api(scenario.client, "STREAM.CREATE.JOBS", {"name": "JOBS"})
    await retrying.api(
        scenario.client, "CONSUMER.CREATE.JOBS.G", {"stream_name": "JOBS", "config": config}
    )

    async def deploy(source, ending=""):
        (head.home / "jobs/jobs.py").write_text(source)
        return await asyncio.to_thread(head.run, f"{DEPLOY} 2>&1{ending}")

    async def logged(text):
        async def is_logged():
            return text in await deployment.jetray("worker", "logs", "jobs")

        await until(is_logged)

    async def handled(data, release):
        await scenario.client.publish("JOBS", data.encode())
        await logged(f"{release} {data} copied $DATABASE")

    def workers():
        lines = [line for host in deployment.hosts for line in host.commands().values()]
        return sum(line.startswith("ray::Worker") for line in lines)

    (head.home / "jobs").mkdir()
    (head.home / "jobs/note.txt").write_text("copied")
    await deploy(HANDLER % "first")
    await handled("crash", "first")
    await logged("last words")
    assert "keeps version 1" in await deploy("raise SystemError('planted')", "; true")
    await handled("kept", "first")
    await deploy(HANDLER % "second")
    await until(lambda: workers() == 1)
    await handled("replaced", "second")

    head.cut_power()
    head.boot()
    await deployment.up()
    await logged("resuming version 2")
    await handled("resumed", "second")

    async def settled():
        [pool] = json.loads(await deployment.jetray("worker", "list", "--json"))
        return pool["workers"]["running"] == workers() == 1 and pool

    url = (await until(settled))["metrics"]
    scrape = f"import urllib.request as r; print(r.urlopen({url!r}).read().decode())"
    metrics = await asyncio.to_thread(head.run, f'python -c "{scrape}"')
    assert 'jetray_pool_workers{pool="jobs",state="running"} 1.0' in metrics
    marks = [host.home / "ran-a-pool" for host in deployment.workers.values()]
    assert {mark.read_text() for mark in marks if mark.exists()} == {str(len(SECRET))}
    assert not (head.home / "ran-a-pool").exists()
    assert not any(SECRET in line for host in deployment.hosts for line in host.commands().values())

    await deployment.jetray("worker", "stop", "jobs")
    await until(lambda: workers() == 0)
    await retrying.api(scenario.client, "STREAM.DELETE.JOBS")
