"""A message id stays in the duplicate window after its message has been removed."""

from tests.support.waiting import eventually


async def test_an_id_is_a_duplicate_after_its_work_queue_message_is_gone(clustered_server):
    stream = (await clustered_server.connect()).jetstream()
    await stream.add_stream(name="JOBS", subjects=["jobs"], retention="workqueue", num_replicas=3)
    await stream.publish("jobs", b"once", headers={"Nats-Msg-Id": "1"})
    (job,) = await (await stream.pull_subscribe("jobs", "worker")).fetch(1)
    await job.ack_sync()

    async def emptied():
        return (await stream.stream_info("JOBS")).state.messages == 0

    await eventually(emptied)
    again = await stream.publish("jobs", b"twice", headers={"Nats-Msg-Id": "1"})
    assert (again.seq, again.duplicate) == (1, True)
    assert await emptied()
