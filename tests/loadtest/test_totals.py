"""The measurement of running totals gives a rate only for exact ones."""

import click
import pytest

from loadtest.measure import totals

JOB = totals.Job(messages=200, keys=7, replicas=1, workers=1)


async def test_the_kv_job_is_exact_and_a_repeated_output_is_caught(nats_server):
    client, broker = await nats_server.connect(), nats_server.broker
    await totals.prepare(client, JOB, is_jetray=False)
    await totals.work_off(client, broker, JOB)
    await totals.check(client, JOB, is_jetray=False)

    js = client.jetstream()
    await js.delete_consumer(totals.OUTPUTS, "check")
    await js.publish("totals.3", (await js.get_last_msg(totals.OUTPUTS, "totals.3")).data)
    with pytest.raises(click.ClickException, match="1 keys have wrong totals, such as 3"):
        await totals.check(client, JOB, is_jetray=False)
