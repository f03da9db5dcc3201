"""Deleting a group with state, or its stream, loses no output unless it is forced."""

import asyncio

import pytest
from nats.js.errors import APIError

from jetray.gateway.api.calls import outbox_drain
from tests.backup.keyed_group import KeyedGroup
from tests.backup.samples import online
from tests.support.waiting import eventually

DELETIONS = ["$JS.API.CONSUMER.DELETE.IN.G", "$JS.API.STREAM.DELETE.IN"]

both = pytest.mark.parametrize("deletion", DELETIONS, ids=["group", "stream"])


@pytest.fixture
def patient(monkeypatch):
    """Deletions that should succeed do so on a busy machine too."""
    monkeypatch.setattr(outbox_drain, "DRAIN_S", 25.0)


async def refusal(group, deletion):
    error = (await group.request(deletion))["error"]
    assert (error["code"], error["err_code"]) == (409, 10051)
    assert "jetray group delete --force" in error["description"]
    return error["description"]


@both
async def test_a_deletion_closes_the_outbox_and_waits_for_it(jetray_cluster, patient, deletion):
    group = await KeyedGroup.create(jetray_cluster)
    await group.limit_target(1)
    await group.put({"a": b"first"}, "out.a")
    deleting, committed = asyncio.create_task(group.request(deletion)), [b"first"]

    async def is_closed():
        await group.js.publish("in.a", b"")
        value = b"%d" % len(committed)
        reply = await group.commit((await group.fetch())[0], value, "out.a")
        committed.extend([value] if reply["outcome"] == "committed" else [])
        return reply == {"outcome": "retry", "reason": "the group is being deleted"}

    await eventually(is_closed)
    assert not deleting.done()
    await group.limit_target(-1)
    assert (await deleting)["success"]
    assert (await group.js.stream_info("OUT")).state.messages == len(committed)
    assert [each.data for each in await group.stored(len(committed))] == committed
    assert "error" in await group.call("INFO")


async def test_stock_clients_are_told_why_before_they_time_out(jetray_server, nats_cli):
    group = await KeyedGroup.create(jetray_server)
    await group.limit_target(1)
    await group.put({"a": b"1"}, "out.a")
    by_cli = nats_cli(jetray_server.url, "stream", "rm", "IN", "-f", check=False)
    by_client = group.nc.jetstream().delete_consumer("IN", "G")
    output, error = await asyncio.gather(by_cli, by_client, return_exceptions=True)
    assert isinstance(error, APIError)
    for text in output, error.description:
        assert "group G has outputs waiting for stream OUT (1): the stream refuses" in text
    assert await group.totals() == {"a": b"1"}


@both
async def test_a_blocked_outbox_refuses_and_stays_open_until_forced(
    jetray_server, patient, deletion
):
    group = await KeyedGroup.create(jetray_server)
    await group.limit_target(1)
    await group.put({"a": b"1"}, "out.a")
    await group.js.delete_stream("OUT")
    await group.js.add_stream(name="OUT", subjects=["out.>"])

    async def is_blocked():
        return (await group.call("OUTBOX.INFO"))["targets"][0]["state"] == "blocked"

    await eventually(is_blocked)
    assert "Resume or drop them with `jetray group outputs IN G`" in await refusal(group, deletion)
    await group.put({"a": b"2"}, "out.a")
    assert "error" in await group.request(deletion, jetray_force=False)
    for body in {"jetray_force": "yes"}, {"force": True}:
        assert (await group.request(deletion, **body))["error"]["err_code"] == 10038
    assert (await group.request(deletion, jetray_force=True))["success"]
    assert "error" in await group.call("INFO")


@both
async def test_a_group_with_no_leader_needs_force(jetray_cluster, monkeypatch, deletion):
    monkeypatch.setattr(outbox_drain, "DRAIN_S", 0.3)
    cluster, group = jetray_cluster.broker, await KeyedGroup.create(jetray_cluster, num_replicas=1)
    lost = await cluster.leader_of("IN", "G")
    group = KeyedGroup(await jetray_cluster.connect((lost + 1) % 3))
    await cluster.stop(lost, gently=True)
    await cluster.ready()
    await group.js.stream_info("IN")
    assert "may have outputs waiting, and does not answer" in await refusal(group, deletion)
    assert (await group.request(deletion, jetray_force=True))["success"]


async def test_only_a_group_with_state_is_asked_to_drain(jetray_server, patient, monkeypatch):
    group = await KeyedGroup.create(jetray_server)
    await group.js.add_consumer("IN", durable_name="plain")
    await group.js.add_consumer("OUT", durable_name="G", metadata={"jetray.group.key": "subject"})
    with monkeypatch.context() as patch:
        patch.delattr(outbox_drain, "_Outboxes")
        assert await group.js.delete_consumer("IN", "plain")
        assert await group.js.delete_stream("OUT")
    assert await group.js.delete_consumer("IN", "G")
    assert await group.js.delete_stream("IN")


async def test_outputs_for_the_stream_itself_do_not_keep_it(jetray_server, patient, tmp_path):
    """No commit can make a stream refuse its own group's outputs, but a restore can."""
    group = await KeyedGroup.create(jetray_server)
    await group.limit_target(1)
    await group.put({"a": bytes(200)}, "out.a")
    await group.js.update_stream(name="IN", subjects=["in.*"], max_bytes=100, discard="new")
    await online(jetray_server, "create", "IN", tmp_path / "a")
    await group.delete_by_force()
    await group.js.delete_stream("OUT")
    await online(jetray_server, "restore", tmp_path / "a", "--name", "OUT", "--active")
    assert (await KeyedGroup(group.nc, "OUT").call("INFO"))["outputs"] == 1
    assert await group.js.delete_stream("OUT")


async def test_purging_an_account_waits_for_no_outbox(jetray_server):
    group = await KeyedGroup.create(jetray_server)
    await group.limit_target(1)
    await group.put({"a": b"1"}, "out.a")
    assert "error" not in await group.request("$JS.API.ACCOUNT.PURGE.$G")
    assert await group.js.streams_info() == []
