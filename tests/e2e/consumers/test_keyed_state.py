"""Keyed state through real gateways, spoken by nats-py with no help from jetray's worker."""

import json
from base64 import b64decode, b64encode

import pytest
from nats.js.errors import APIError

from tests.gateway.api.test_cluster import running
from tests.support.waiting import eventually

GROUP = {"jetray.group.key": "tokens:2", "jetray.group.state": "true"}


@pytest.fixture
async def ledger(jetray_cluster):
    """A connection, its JetStream, and a member of the group G of the stream IN."""
    nc = await jetray_cluster.connect()
    js = nc.jetstream()
    await js.add_stream(name="IN", subjects=["in.*"], num_replicas=3, retention="workqueue")
    await js.add_stream(name="OUT", subjects=["out.>"], num_replicas=3)
    await js.add_consumer("IN", durable_name="G", metadata=GROUP)
    return nc, js, await js.pull_subscribe_bind("G", "IN")


async def call(nc, action, **body):
    reply = await nc.request(f"$JETRAY.GROUP.{action}.IN.G", json.dumps(body).encode(), 15)
    return json.loads(reply.data)


async def commit(nc, message, value, subject="out.a"):
    text = b64encode(value).decode()
    options = {"state": text, "outputs": [{"subject": subject, "data": text}], "delay": 0}
    reply = await nc.request(message.reply, b"+COMMIT " + json.dumps(options).encode(), 15)
    return json.loads(reply.data)


async def has_messages(js, stream, count):
    return (await js.stream_info(stream)).state.messages == count


async def test_a_running_total_is_committed_with_its_outputs(ledger):
    nc, js, member = ledger
    for amount in (b"1", b"2", b"3"):
        await js.publish("in.a", amount, headers={"jetray-state": "OTk="})
    for seq in (1, 2, 3):
        (message,) = await member.fetch(1, timeout=15)
        assert (message.metadata.stream, message.metadata.sequence.stream) == ("IN", seq)
        assert "jetray-state" not in message.headers
        total = int(b64decode(message.headers.get("Jetray-State", "")) or 0) + int(message.data)
        for _ in range(2):
            assert await commit(nc, message, b"%d" % total) == {"outcome": "committed"}
    assert await has_messages(js, "IN", 0)
    assert b64decode((await call(nc, "STATE.GET", key="a"))["value"]) == b"6"
    assert [each["key"] for each in (await call(nc, "STATE.LIST"))["values"]] == ["a"]
    await eventually(lambda: has_messages(js, "OUT", 3))
    assert [(await js.get_msg("OUT", seq)).data for seq in (1, 2, 3)] == [b"1", b"3", b"6"]


async def test_an_output_that_no_stream_stores_fails_the_delivery(ledger):
    nc, js, member = ledger
    await js.publish("in.a", b"1")
    (message,) = await member.fetch(1, timeout=15)
    reason = "no stream stores the subject 'elsewhere'"
    assert await commit(nc, message, b"1", "elsewhere") == {"outcome": "refused", "reason": reason}
    (key,) = (await call(nc, "KEYS"))["keys"]
    assert key["error"] == f"commit refused: {reason}"

    await js.add_stream(name="LATE", subjects=["elsewhere"], num_replicas=3)
    (again,) = await member.fetch(1, timeout=15)
    assert (again.metadata.num_delivered, "Jetray-State" in again.headers) == (2, False)

    async def commits():
        return await commit(nc, again, b"1", "elsewhere") == {"outcome": "committed"}

    await eventually(commits)
    await eventually(lambda: has_messages(js, "LATE", 1))


async def test_in_an_account_with_a_storage_limit_groups_share_their_streams_max_bytes(tmp_path):
    account = {"users": {"u": {"token": "t"}}, "jetstream": {"max_storage": 10_000}}
    async with running(tmp_path, 1, json.dumps({"accounts": {"A": account}})) as (_, server):
        nc = await server.connect(token="t")
        js = nc.jetstream()
        await js.add_stream(name="IN", subjects=["in.*"], max_bytes=2000)
        await js.add_stream(name="OUT", subjects=["out.>"], max_bytes=2000)
        for name in "GH":
            await js.add_consumer("IN", durable_name=name, metadata=GROUP)
        member, replies = await js.pull_subscribe_bind("G", "IN"), []
        for key in "ab":
            await js.publish(f"in.{key}")
            (message,) = await member.fetch(1, timeout=15)
            replies.append(await commit(nc, message, bytes(1000)))
        assert [reply["outcome"] for reply in replies] == ["committed", "retry"]
        assert "has its 1000 bytes of the account's storage" in replies[1]["reason"]

        with pytest.raises(APIError, match="can not be lowered"):
            await js.update_stream(name="IN", subjects=["in.*"], max_bytes=1000)
        await js.update_stream(name="IN", subjects=["in.*"], max_bytes=8000)

        async def commits():
            return await commit(nc, message, bytes(1000)) == {"outcome": "committed"}

        await eventually(commits)
