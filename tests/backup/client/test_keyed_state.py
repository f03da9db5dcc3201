"""A group's values and waiting outputs go through every kind of backup and restore."""

import asyncio
import json
from base64 import b64decode
from functools import partial
from types import SimpleNamespace

import pytest

from jetray.backup.client.client import BackupClient
from jetray.backup.format import limits
from jetray.backup.format.compression import Decompressor, ExtensionBlock
from jetray.gateway.api.backup.group_snapshots import GroupSnapshots
from jetray.gateway.api.backup.restore import RestoreTransfer
from tests.backup.keyed_group import METADATA, KeyedGroup
from tests.backup.samples import offline, online
from tests.cluster import Cluster
from tests.support.servers import Server
from tests.support.waiting import eventually

MANY = {f"k{number}": b"value %d" % number for number in range(50)}


@pytest.fixture(autouse=True)
def _few_records_at_a_time(monkeypatch):
    monkeypatch.setattr(limits, "RUN_RECORDS", 8)


def around(monkeypatch, owner, name, before=None, after=None):
    """Run coroutines just before or after the first call of a method, which is left as it is."""
    method = getattr(owner, name)

    async def wrapped(self, *arguments):
        monkeypatch.setattr(owner, name, method)
        if before:
            await before()
        result = await method(self, *arguments)
        if after:
            await after()
        return result

    monkeypatch.setattr(owner, name, wrapped)


async def command(*arguments, fails=False):
    return await asyncio.to_thread(offline, *arguments, fails=fails)


async def test_values_lifetimes_outputs_and_a_parked_error_are_restored(jetray_cluster, tmp_path):
    hold = {"jetray.group.on_dead": "hold"}
    group = await KeyedGroup.create(jetray_cluster, "workqueue", hold, max_deliver=1)
    await group.put(MANY | {"empty": b"", "large": bytes(range(256)) * 2000})
    await group.put({"daily": b"d"}, ttl=86_400 * 10**9)
    await group.limit_target(1)
    for number in range(20):
        await group.put({"a": b"%d" % number}, "out.a", headers={"Number": str(number)})
    await group.js.publish("in.bad", b"1")
    (message,) = await group.fetch()
    await group.nc.request(message.reply, b'-NAK {"jetray_error": "KeyError: \'x\'"}', 30)
    await group.js.publish("in.a", b"100")
    await group.fetch()  # and its lease is never answered
    before = await group.values()

    await online(jetray_cluster, "create", "IN", tmp_path / "a")
    assert "54 values, 20 waiting outputs" in await command("verify", tmp_path / "a")
    await group.delete_by_force()
    output = await online(jetray_cluster, "restore", tmp_path / "a")
    assert "restored IN: 2 messages, 1 consumer, 54 values, 20 waiting outputs" in output

    assert await group.values() == before and "expires" in before["daily"]
    parked = (await group.call("KEYS"))["keys"][0]
    assert (parked["key"], parked["state"], parked["error"]) == ("bad", "parked", "KeyError: 'x'")
    assert await group.add_to_total((await group.fetch())[0], "out.a") == b"119"
    await group.limit_target(-1)
    stored = await group.stored(21)
    assert [each.data for each in stored] == [b"%d" % number for number in (*range(20), 119)]
    assert stored[7].headers == {"Number": "7"}


async def test_a_restored_value_still_expires(jetray_server, tmp_path):
    group = await KeyedGroup.create(jetray_server)
    await group.put({"stays": b"1"})
    await group.put({"goes": b"2"}, ttl=10**9)
    await online(jetray_server, "create", "IN", tmp_path / "a")
    await group.js.delete_stream("IN")
    await online(jetray_server, "restore", tmp_path / "a")

    async def is_removed():
        return (await group.call("INFO"))["values"] == 1

    await eventually(is_removed)
    assert await group.totals() == {"stays": b"1"}


@pytest.mark.parametrize("retention", ["limits", "interest", "workqueue"])
async def test_a_message_committed_during_the_backup_takes_effect_once(
    jetray_server, tmp_path, monkeypatch, retention
):
    group = await KeyedGroup.create(jetray_server, retention, filter_subjects=["in.a", "in.b"])
    await group.js.add_consumer("IN", durable_name="other", filter_subject="in.other")
    for subject, amount in [
        ("a", 1),
        ("a", 10),
        ("other", 0),
        ("a", 100),
        ("a", 1000),
        ("a", 10_000),
    ]:
        await group.js.publish(f"in.{subject}", b"%d" % amount)
    leased = await group.fetch()

    async def commit_two():
        await group.add_to_total((leased or await group.fetch()).pop())
        await group.add_to_total((await group.fetch())[0])

    around(monkeypatch, GroupSnapshots, "prepare", after=commit_two)  # and then messages are pinned
    around(monkeypatch, GroupSnapshots, "open", before=commit_two)
    await online(jetray_server, "create", "IN", tmp_path / "a")
    await group.js.delete_stream("IN")
    await online(jetray_server, "restore", tmp_path / "a")

    for _ in range(5 if retention == "limits" else 1):
        await group.add_to_total((await group.fetch())[0])
    assert await group.totals() == {"a": b"11111"}
    info = await group.js.consumer_info("IN", "G")
    assert (info.num_pending, info.num_ack_pending) == (0, 0)
    if retention != "limits":
        assert [each.subject for each in await group.stored(1, "IN")] == ["in.other"]


async def test_an_output_for_the_groups_own_work_queue_is_not_lost(
    jetray_server, tmp_path, monkeypatch
):
    group = await KeyedGroup.create(jetray_server, "workqueue")
    await group.js.publish("in.a", b"7")
    await group.js.publish("in.b", b"1")

    async def commit_and_give_the_output_time():
        await group.add_to_total((await group.fetch())[0], "in.next")
        await group.add_to_total((await group.fetch())[0], "out.b")
        await group.stored(1)

    around(monkeypatch, GroupSnapshots, "open", before=commit_and_give_the_output_time)
    await online(jetray_server, "create", "IN", tmp_path / "a")
    await group.stored(1, "IN")
    await group.js.delete_stream("IN")
    await online(jetray_server, "restore", tmp_path / "a", "--name", "NEW", "--active")
    (message,) = await KeyedGroup(group.nc, "NEW").fetch()
    assert (message.subject, message.data) == ("in.next", b"7")


async def test_nothing_is_delivered_or_sent_until_every_value_is_in(
    jetray_cluster, tmp_path, monkeypatch
):
    cluster, group = jetray_cluster.broker, await KeyedGroup.create(jetray_cluster)
    await group.limit_target(1)
    await group.put({"first": b"1"}, "out.a")
    await group.put(MANY | {"a": b"41"})
    await group.js.publish("in.a", b"1")
    before = await group.values()
    await online(jetray_cluster, "create", "IN", tmp_path / "a")
    await group.delete_by_force()
    await group.limit_target(-1)
    store, counts = RestoreTransfer._store_records, []

    async def store_and_disturb(self, records):
        await store(self, records)
        counts.append(len(records.values))
        if len(counts) in (2, 4):
            await cluster.kill(await cluster.leader_of("IN", "G"), "consumer")
        await group.nc.publish("$JS.API.CONSUMER.MSG.NEXT.IN.G", b"1", reply="pulled")
        assert "error" in await group.call("STATE.GET", key="first")
        assert (await group.js.stream_info("OUT")).state.messages == 0
        assert all(not each.data for each in pulled)

    async def note(message):
        pulled.append(message)

    pulled = []
    await group.nc.subscribe("pulled", cb=note)
    monkeypatch.setattr(RestoreTransfer, "_store_records", store_and_disturb)
    await online(jetray_cluster, "restore", tmp_path / "a")
    assert len(counts) > 5 and await group.values() == before
    assert await group.add_to_total((await group.fetch())[0]) == b"42"
    assert [each.data for each in await group.stored(1)] == [b"1"]


async def test_a_step_of_the_restore_that_comes_twice_counts_once(
    jetray_server, tmp_path, monkeypatch
):
    group = await KeyedGroup.create(jetray_server)
    await group.limit_target(1)
    await group.put(MANY, "out.a")
    await online(jetray_server, "create", "IN", tmp_path / "a")
    await group.delete_by_force()
    send = RestoreTransfer._request_with_retries

    async def send_twice(self, raft_group, query):
        await send(self, raft_group, query)
        return await send(self, raft_group, query)

    monkeypatch.setattr(RestoreTransfer, "_request_with_retries", send_twice)
    await online(jetray_server, "restore", tmp_path / "a")
    assert (await group.call("INFO"))["outputs"] == 50 and await group.totals() == MANY


async def test_an_interrupted_restore_leaves_no_group(jetray_server, tmp_path):
    group = await KeyedGroup.create(jetray_server)
    await group.put(MANY)
    await online(jetray_server, "create", "IN", tmp_path / "a")
    await group.js.delete_stream("IN")
    data = (tmp_path / "a" / "stream.arc.s2").read_bytes()
    config = json.loads((tmp_path / "a" / "backup.json").read_text())["config"]

    async def send_most():
        to = (await group.request("$JS.API.STREAM.RESTORE.IN", config=config))["deliver_subject"]
        assert (await group.nc.request(to, data[:-200], 30)).data == b""
        await jetray_server.broker.leader_of("IN", "G")
        assert (await group.call("INFO"))["error"]["description"] == "stream not found"
        return to

    refusal = await group.request(await send_most())
    assert "cut short" in refusal["error"]["description"]
    await send_most()  # and this one is abandoned
    await online(jetray_server, "restore", tmp_path / "a")
    assert await group.totals() == MANY
    streams = (await jetray_server.broker.status()).streams
    assert sorted((each.name, len(each.consumers)) for each in streams) == [("IN", 1), ("OUT", 0)]


async def test_a_backup_fails_if_the_groups_leader_changes(jetray_cluster, tmp_path, monkeypatch):
    group = await KeyedGroup.create(jetray_cluster)
    await group.put(MANY)

    async def step_down():
        assert (await group.request("$JS.API.CONSUMER.LEADER.STEPDOWN.IN.G"))["success"]

    around(monkeypatch, GroupSnapshots, "_read", after=step_down)
    output = await online(jetray_cluster, "create", "IN", tmp_path / "a", fails=True)
    assert "consumer G: its leader has changed" in output and not (tmp_path / "a").exists()


async def test_an_increment_and_its_merge_have_the_latest_values(jetray_server, tmp_path):
    group = await KeyedGroup.create(jetray_server)
    await group.put(MANY)
    await online(jetray_server, "create", "IN", tmp_path / "a")
    await group.put({"k1": b"new", "added": b"1"})
    await online(jetray_server, "create", "IN", tmp_path / "b", "--since", tmp_path / "a")
    await command("edit", tmp_path / "a", tmp_path / "b", tmp_path / "c", "--from-seq", 51)
    before = await group.values()
    for backup in [tmp_path / "a", tmp_path / "b"], [tmp_path / "c"]:
        await group.js.delete_stream("IN")
        await online(jetray_server, "restore", *backup)
        assert await group.values() == before


async def test_a_renamed_copy_keeps_values_and_sends_outputs_only_if_active(
    jetray_server, tmp_path
):
    group = await KeyedGroup.create(jetray_server)
    await group.limit_target(1)
    await group.put({"a": b"1"}, "out.a", headers={"Token": "secret", "Kept": "yes"})
    await online(jetray_server, "create", "IN", tmp_path / "a")
    await command("edit", tmp_path / "a", tmp_path / "b", "--drop-header", "token")
    await group.delete_by_force()
    await group.limit_target(-1)

    output = await online(jetray_server, "restore", tmp_path / "a", "--name", "X", "--subject", "x")
    assert "left out group G's outputs for OUT: 1 waited" in output
    copy = KeyedGroup(group.nc, "X")
    assert await copy.totals() == {"a": b"1"} and not (await copy.call("OUTBOX.INFO"))["targets"]
    await online(jetray_server, "restore", tmp_path / "b", "--name", "Y", "--active")
    assert [each.headers for each in await group.stored(1)] == [{"Kept": "yes"}]


async def test_an_obfuscated_group_keeps_its_shape_and_says_nothing(jetray_server, tmp_path):
    group = await KeyedGroup.create(jetray_server)
    await group.limit_target(1)
    await group.put({"customer": b"confidential"}, "out.private", headers={"Region": "northern"})
    await group.js.publish("in.customer", b"1")
    await online(jetray_server, "create", "IN", tmp_path / "a")
    await command("edit", tmp_path / "a", tmp_path / "b", "--obfuscate")

    def text_of(name):
        blocks = list(Decompressor().feed((tmp_path / name / "stream.arc.s2").read_bytes()))
        inner = b"".join(each for each in blocks if isinstance(each, ExtensionBlock))
        return b"".join([*blocks, *Decompressor().feed(inner)])

    for secret in b"customer", b"confidential", b"private", b"northern", b"OUT":
        assert secret in text_of("a") and secret not in text_of("b")
    await online(jetray_server, "restore", tmp_path / "b")
    shown = json.loads(await command("inspect", tmp_path / "b"))
    (name,) = shown["consumers"]
    member = await group.js.pull_subscribe_bind(name, shown["config"]["name"])
    (message,) = await member.fetch(1, timeout=30)
    assert len(b64decode(message.headers["Jetray-State"])) == len(b"confidential")


async def test_a_set_saves_a_producer_before_its_target(jetray_server, tmp_path, monkeypatch):
    """The target is a WorkQueue, which would otherwise go first."""
    group = await KeyedGroup.create(jetray_server)
    await group.js.add_stream(name="A", subjects=["a"], retention="workqueue")
    await group.put({"k": b"1"}, "a")
    await group.stored(1, "A")
    await group.js.publish("in.k", b"1")

    async def commit():
        await group.add_to_total((await group.fetch())[0], "a")
        await group.stored(2, "A")

    around(monkeypatch, BackupClient, "back_up", after=lambda: on_loop(commit()))
    loop = asyncio.get_running_loop()

    def on_loop(work):
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))

    await online(jetray_server, "create", "--all", tmp_path / "set")
    await jetray_server.delete_streams()
    output = await online(jetray_server, "restore", "--all", tmp_path / "set")
    assert output.index("restored A") < output.index("restored IN")
    await group.add_to_total((await group.fetch())[0], "a")
    assert [each.data for each in await group.stored(3, "A")] == [b"1", b"2", b"2"]


async def test_a_set_says_when_a_target_had_to_go_first(jetray_server, tmp_path, monkeypatch):
    group, loop = await KeyedGroup.create(jetray_server), asyncio.get_running_loop()
    await group.js.add_stream(name="A", subjects=["a.*"])
    await group.js.add_consumer("A", durable_name="G", metadata=METADATA)

    def first_output():
        work = asyncio.run_coroutine_threadsafe(group.put({"k": b"1"}, "a.k"), loop)
        return asyncio.wrap_future(work)

    around(monkeypatch, BackupClient, "back_up", after=first_output)
    output = await online(jetray_server, "create", "--all", tmp_path / "a", fails=True)
    assert "A: its backup may lack outputs that came from IN meanwhile" in output
    assert "may lack" not in await online(jetray_server, "create", "--all", tmp_path / "b")

    other = KeyedGroup(group.nc, "A")
    await other.add_to_total((await other.fetch())[0], "in.back")
    assert "in a cycle" in await online(jetray_server, "create", "--all", tmp_path / "c")


async def test_the_nats_cli_carries_state_and_never_loses_it_silently(
    jetray_server, nats_server, nats_cli, tmp_path
):
    group, url = await KeyedGroup.create(jetray_server), jetray_server.url
    await group.put(MANY | {"large": bytes(range(256)) * 2000})
    before = await group.values()
    await nats_cli(url, "backup", "stream", "IN", str(tmp_path / "a"))
    await nats_cli(url, "backup", "validate", str(tmp_path / "a"))
    await group.js.delete_stream("IN")
    await nats_cli(url, "backup", "restore", "stream", str(tmp_path / "a"))
    assert await group.values() == before
    await group.js.delete_stream("IN")

    refusal = await online(nats_server, "restore", tmp_path / "a", fails=True)
    assert "only jetray can restore the values of group G" in refusal
    await nats_cli(nats_server.url, "backup", "restore", "stream", str(tmp_path / "a"))
    await nats_cli(nats_server.url, "backup", "stream", "IN", str(tmp_path / "back"))
    await nats_cli(url, "backup", "edit", str(tmp_path / "a"), str(tmp_path / "edited"))
    for name, cause in ("back", "lacks its values"), ("edited", "has 0 of its 51 values"):
        path = tmp_path / name
        assert cause in await nats_cli(url, "backup", "restore", "stream", str(path), check=False)
        assert cause in await online(jetray_server, "restore", path, fails=True)
        output = await online(jetray_server, "restore", path, "--skip-consumer", "G")
        assert "restored IN: 51 messages\n" in output
        await group.js.delete_stream("IN")


async def test_a_user_moves_only_outputs_that_its_permissions_allow(tmp_path):
    config = """
    accounts:
      APP:
        users:
          full: {token: full}
          limited:
            token: limited
            permissions: {publish: {deny: [out.secret]}, subscribe: {deny: [out.secret]}}
    """
    async with (
        Cluster(tmp_path / "data", 1, config) as broker,
        Server(broker, is_jetray=True) as at,
    ):
        full, limited = (
            SimpleNamespace(url=at.url.replace("//", f"//{token}@"), urls=at.urls)
            for token in ("full", "limited")
        )
        full.connect = partial(at.connect, token="full")
        group = await KeyedGroup.create(full)
        await group.limit_target(1)
        await group.put({"a": b"1"}, "out.open")
        await online(full, "create", "IN", tmp_path / "open")
        await group.put({"a": b"2"}, "out.secret")
        await online(full, "create", "IN", tmp_path / "secret")
        assert "out.secret" in await online(limited, "create", "IN", tmp_path / "x", fails=True)
        await group.delete_by_force()

        assert "out.secret" in await online(limited, "restore", tmp_path / "secret", fails=True)
        await online(limited, "restore", tmp_path / "open")
        await group.delete_by_force()
        await group.js.update_stream(name="OUT", subjects=["elsewhere"])
        assert "must exist" in await online(limited, "restore", tmp_path / "open", fails=True)
