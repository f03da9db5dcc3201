"""What happens to a group with state as its backup starts takes effect once after a restore."""

import pytest
from nats.js.api import StreamSource

from jetray.backup.format import limits
from jetray.consumer.keyed.output_sender import OutputSender
from jetray.gateway.api.backup.group_snapshots import GroupSnapshots
from tests.backup.client.test_keyed_state import around
from tests.backup.keyed_group import METADATA, KeyedGroup
from tests.backup.samples import online
from tests.support.waiting import eventually

STARTING = {"outcome": "retry", "reason": "a backup of the stream is starting"}


async def wait_for_empty_outbox(group):
    async def is_empty():
        return (await group.call("INFO"))["outputs"] == 0

    await eventually(is_empty)


@pytest.mark.parametrize("retention", ["workqueue", "interest"])
async def test_a_message_sourced_after_the_pin_takes_effect_once(
    jetray_server, tmp_path, monkeypatch, retention
):
    group, late = KeyedGroup(await jetray_server.connect()), []
    await group.js.add_stream(name="SRC", subjects=["in.*"])
    await group.js.add_stream(name="IN", retention=retention, sources=[StreamSource(name="SRC")])
    await group.js.add_consumer("IN", durable_name="G", metadata=METADATA)
    await group.js.publish("in.a", b"1")
    await group.add_to_total((await group.fetch())[0])

    async def try_to_commit():
        await group.js.publish("in.a", b"10")
        late.extend(await group.fetch())
        assert await group.commit(late[0], b"11") == STARTING

    around(monkeypatch, GroupSnapshots, "open", try_to_commit, lambda: group.add_to_total(late[0]))
    await online(jetray_server, "create", "IN", tmp_path / "a")
    await group.js.delete_stream("IN")
    await online(jetray_server, "restore", tmp_path / "a")
    assert await group.totals() == {"a": b"1"}
    assert await group.add_to_total((await group.fetch())[0]) == b"11"


async def test_commits_and_outputs_go_on_if_the_backup_stalls(jetray_server, tmp_path, monkeypatch):
    group = await KeyedGroup.create(jetray_server, "workqueue")
    monkeypatch.setattr(limits, "PREPARED_S", 0.3)

    async def stall():
        await group.js.publish("in.a", b"1")
        (message,) = await group.fetch()

        async def commits():
            return await group.commit(message, b"1", "in.next") == {"outcome": "committed"}

        await eventually(commits)
        await wait_for_empty_outbox(group)

    around(monkeypatch, GroupSnapshots, "open", before=stall)
    assert "too long" in await online(jetray_server, "create", "IN", tmp_path / "a", fails=True)


async def test_a_backup_fails_if_the_stream_begins_to_remove_acked_messages(
    jetray_server, tmp_path, monkeypatch
):
    group = await KeyedGroup.create(jetray_server)

    async def change():
        await group.js.update_stream(name="IN", subjects=["in.*"], retention="interest")

    around(monkeypatch, GroupSnapshots, "prepare", after=change)
    output = await online(jetray_server, "create", "IN", tmp_path / "a", fails=True)
    assert "retention has changed" in output


async def test_an_output_of_a_commit_after_the_cut_is_not_among_the_messages(
    jetray_server, tmp_path, monkeypatch
):
    group = await KeyedGroup.create(jetray_server)
    await group.js.publish("in.a", b"7")
    await group.js.publish("in.b", b"1")

    async def commit_and_give_the_output_time():
        await group.add_to_total((await group.fetch())[0], "in.next")
        await group.add_to_total((await group.fetch())[0], "out.b")
        await group.stored(1)

    around(monkeypatch, GroupSnapshots, "prepare", after=commit_and_give_the_output_time)
    await online(jetray_server, "create", "IN", tmp_path / "a")
    await group.stored(3, "IN")
    await group.js.delete_stream("IN")
    output = await online(jetray_server, "restore", tmp_path / "a")
    assert "restored IN: 2 messages" in output and await group.totals() == {}
    assert (await group.call("INFO"))["outputs"] == 0


@pytest.mark.parametrize("retention", ["limits", "workqueue"])
@pytest.mark.interpreted
async def test_an_output_in_flight_to_the_groups_own_stream_is_restored_once(
    jetray_server, tmp_path, monkeypatch, retention
):
    group = await KeyedGroup.create(jetray_server, retention, filter_subjects=["in.a"])
    await group.put({"a": b"confirmed"}, "in.next")
    await wait_for_empty_outbox(group)

    async def has_second_output():
        return (await group.js.stream_info("IN")).state.last_seq == 4

    with monkeypatch.context() as patch:
        patch.setattr(OutputSender, "on_reply", lambda self, reply: None)
        await group.put({"a": b"stored"}, "in.next")
        await eventually(has_second_output)
        patch.setattr(OutputSender, "flush", lambda self: None)
        await group.put({"a": b"unsent"}, "in.next")
        await online(jetray_server, "create", "IN", tmp_path / "a")
    await group.delete_by_force()
    await online(jetray_server, "restore", tmp_path / "a")
    await wait_for_empty_outbox(group)
    reader = await group.js.pull_subscribe("in.next", "reader", "IN")
    assert (await reader.consumer_info()).num_pending == 3
    assert [each.data for each in await reader.fetch(3)] == [b"confirmed", b"stored", b"unsent"]
