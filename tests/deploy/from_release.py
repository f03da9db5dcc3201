"""Upgrades a `ray up` cluster from the last release, by the steps in CHANGELOG.md."""

import asyncio

from loadtest import retrying
from tests.deploy import checkout
from tests.deploy.deployment import Deployment, runs_ray
from tests.deploy.steps import STEP_TIMEOUT_S, until

MESSAGES, ACKED = 500, 200


async def connect(deployment):
    environment = await deployment.environment()
    urls, token = environment["NATS_URL"].split(","), environment["NATS_TOKEN"]
    client = await retrying.connect(urls, token)
    return client, client.jetstream(timeout=STEP_TIMEOUT_S), token


async def run(directory, log):
    deployment = Deployment(directory, installs=True)
    new_source = deployment.checkout.rename(directory / "new-source")
    checkout.extract_release(deployment.checkout)
    log(f"ray up on {checkout.RELEASE}")
    await deployment.up()
    before = await deployment.nodes()
    client, js, token = await connect(deployment)
    await js.add_stream(name="ORDERS", num_replicas=3)
    for number in range(MESSAGES):
        await js.publish("ORDERS", b"%d" % number)
    consumer = await js.pull_subscribe("ORDERS", "billing")
    for message in await consumer.fetch(ACKED, STEP_TIMEOUT_S):
        await message.ack_sync(STEP_TIMEOUT_S)
    await client.close()

    log("update the checkout, and forget to stop the cluster")
    checkout.copy_source(deployment.checkout, new_source)
    output = await deployment.launch("jetray upgrade cluster.yaml", succeeds=False)
    assert "run `jetray down`, then `ray up`" in output
    assert all(runs_ray(deployment.workers[name]) for name in before)

    log("jetray down, and ray up")
    assert "an older one cannot" in await deployment.launch("echo y | jetray down cluster.yaml")
    await until(lambda: not any(map(runs_ray, deployment.hosts)))
    await deployment.up()
    for host in deployment.workers.values():
        await asyncio.to_thread(host.run, "rm -rf ~/jetray.yaml ~/jetray-source")

    after = await deployment.serving()
    assert {at: node["id"] for at, node in after.items()} == {
        at: node["id"] for at, node in before.items()
    }
    assert len({node["version"] for node in after.values()} - {""}) == 1
    client, js, new_token = await connect(deployment)
    assert new_token == token
    consumer, rest = await js.pull_subscribe_bind("billing", "ORDERS"), []
    while len(rest) < MESSAGES - ACKED:
        rest += await consumer.fetch(MESSAGES - ACKED - len(rest), STEP_TIMEOUT_S)
    assert [int(message.data) for message in rest] == list(range(ACKED, MESSAGES))
    assert (await js.publish("ORDERS", b"new")).seq == MESSAGES + 1
    await client.close()
    await deployment.down()
    log(f"done: {MESSAGES} messages and the consumer's place are kept")
    return deployment
