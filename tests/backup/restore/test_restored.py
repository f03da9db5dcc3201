"""A restored stream works as it did, and a renamed one acts on nothing else."""

import asyncio
import json
import time

import pytest
from nats.js.api import ConsumerConfig, RePublish, StreamSource

from jetray.backup.format.archive import (
    END_MARK,
    ArchivedConsumer,
    ArchivedConsumerState,
    ArchivedStreamState,
    ArchiveHead,
    SequencePair,
    encode_head,
)
from jetray.backup.storage.directory import BackupChain
from jetray.backup.storage.local import LocalPath
from tests.backup.client.test_online import ROWS, filled, publish
from tests.backup.samples import offline, online, write_backup
from tests.support.waiting import eventually

COPY = "--name", "COPY", "--subject", "copy.>"


def reaches(js, stream, **wanted):
    async def reached():
        state = (await js.stream_info(stream)).state
        return all(getattr(state, name) == value for name, value in wanted.items())

    return eventually(reached)


async def finish(js, stream, count):
    jobs = await (await js.pull_subscribe("", "worker", stream)).fetch(count, timeout=30)
    for job in jobs:
        await job.ack_sync(30)
    return [job.data for job in jobs]


@pytest.mark.parametrize("how", ["full", "increment", "folded", "nats"])
async def test_a_workqueue_does_not_source_its_finished_jobs_again(
    jetray_server, tmp_path, request, how
):
    server, (a, b, c) = jetray_server, (tmp_path / name for name in "abc")
    js = await filled(server, 0)
    await js.add_stream(name="JOBS", retention="workqueue", sources=[StreamSource("S")])
    await online(server, "create", "JOBS", a)
    await publish(js, [1, 2, 3])
    await reaches(js, "JOBS", messages=3)
    await finish(js, "JOBS", 3)
    if how == "nats":
        nats_cli = request.getfixturevalue("nats_cli")
        await nats_cli(server.url, "backup", "stream", "JOBS", str(b))
    else:
        await online(server, "create", "JOBS", b, *["--since", a] * (how != "full"))
    if how == "folded":
        await asyncio.to_thread(offline, "edit", a, b, c)
    await js.delete_stream("JOBS")
    await online(server, "restore", *{"increment": [a, b], "folded": [c]}.get(how, [b]))
    await js.publish("s.a", b"new")
    assert await finish(js, "JOBS", 1) == [b"new"]


async def test_the_copies_of_a_restored_origin_take_only_what_is_new(jetray_server, tmp_path):
    js = await filled(jetray_server, 3)
    await js.add_stream(name="AHEAD", sources=[StreamSource("S")])
    await js.add_stream(name="MIRROR", mirror=StreamSource("S", filter_subject="s.0"))
    await online(jetray_server, "create", "S", tmp_path / "a")
    await publish(js, [4, 5])
    await reaches(js, "AHEAD", messages=5)
    await reaches(js, "MIRROR", messages=1)
    await js.delete_stream("S")
    await online(jetray_server, "restore", tmp_path / "a")
    assert (await js.publish("s.0", b"new")).seq == 4
    await reaches(js, "AHEAD", messages=6)
    await reaches(js, "MIRROR", messages=2)
    assert (await js.get_msg("AHEAD", 6)).data == (await js.get_msg("MIRROR", 4)).data == b"new"


async def test_a_restored_source_reads_a_recreated_origin_from_its_start(jetray_server, tmp_path):
    js = await filled(jetray_server, 2)
    await js.add_stream(name="T", sources=[StreamSource("S")])
    await reaches(js, "T", messages=2)
    await online(jetray_server, "create", "T", tmp_path / "a")
    await jetray_server.delete_streams()
    await filled(jetray_server, 3)
    await online(jetray_server, "restore", tmp_path / "a")
    await reaches(js, "T", messages=5)


@pytest.mark.parametrize("retention", ["workqueue", "interest"])
async def test_nats_servers_backup_of_a_sourced_stream_restores_and_is_sourced_again(
    nats_server, jetray_server, tmp_path, retention
):
    old = await filled(nats_server, 0, retention=retention)
    full = {"max_msgs": 2, "discard": "new"}
    await old.add_stream(name="T", sources=[StreamSource("S")], **full)

    async def is_sourced():
        return (await (await nats_server.raw()).api("STREAM.INFO.T"))["sources"][0]["active"] >= 0

    await eventually(is_sourced)
    await publish(old, range(1, 6))
    await reaches(old, "T", messages=2)
    await online(nats_server, "create", "--all", tmp_path / "a")
    assert "JS_SRC_" in await asyncio.to_thread(offline, "inspect", tmp_path / "a" / "S")

    await online(jetray_server, "restore", "--all", tmp_path / "a")
    js = (await jetray_server.connect()).jetstream(timeout=30)
    await js.update_stream((await js.stream_info("T")).config, max_msgs=-1)
    await reaches(js, "T", messages=5)
    await reaches(js, "S", messages=0, consumer_count=1)


async def test_a_renamed_copys_push_consumer_starts_paused(server, tmp_path):
    js, raw = await filled(server, 3), await server.raw()
    await js.add_consumer("S", ConsumerConfig(durable_name="push", deliver_subject="to"))
    await online(server, "create", "S", tmp_path / "a")
    sid = await raw.sub("to")
    for _ in range(3):
        await raw.pub((await raw.next_msg(sid)).reply)
    assert "paused consumer push" in await online(server, "restore", tmp_path / "a", *COPY)
    info = await raw.api("CONSUMER.INFO.COPY.push")
    assert (info["paused"], info["num_pending"], await raw.received(sid)) == (True, 3, [])
    await raw.api("CONSUMER.PAUSE.COPY.push", {})
    assert (await raw.next_msg(sid)).reply.startswith("$JS.ACK.")


@pytest.mark.parametrize("link", ["sources", "mirror"])
async def test_a_renamed_copy_neither_reads_the_live_origin_nor_republishes(server, tmp_path, link):
    js, raw = await filled(server, 0, retention="workqueue"), await server.raw()
    origin = [StreamSource("S")] if link == "sources" else StreamSource("S")
    await js.add_stream(name="T", republish=RePublish(">", "out.>"), **{link: origin})
    await publish(js, [1])
    await reaches(js, "T", messages=1)
    await online(server, "create", "T", tmp_path / "a")
    said = await online(server, "restore", tmp_path / "a", *COPY)
    assert f"left out its {link}" in said and "left out its republish" in said
    sid = await raw.sub("out.>")
    await raw.flush()
    await js.publish("copy.a", b"a test")
    await js.publish("s.a", b"live")
    assert (await raw.next_msg(sid)).data == b"live"
    await reaches(js, "S", messages=0)
    config = (await js.stream_info("COPY")).config
    assert not (config.mirror or config.sources or config.republish)
    assert (await js.stream_info("COPY")).state.messages == 2 and await raw.received(sid) == []


async def test_a_renamed_workqueue_is_free_of_the_originals_readers(server, tmp_path):
    js = await filled(server, 0, retention="workqueue")
    await js.add_stream(name="T", sources=[StreamSource("S")], max_msgs=1, discard="new")
    await publish(js, [1, 2])
    await reaches(js, "T", messages=1)
    await online(server, "create", "S", tmp_path / "a")
    assert "left out consumer JS_SRC_" in await online(server, "restore", tmp_path / "a", *COPY)
    assert await finish(js, "COPY", 1)


async def test_a_renamed_copy_keeps_its_dead_letters_and_schedules_to_itself(
    jetray_server, tmp_path
):
    js = await filled(jetray_server, 1, allow_msg_schedules=True)
    await js.add_stream(name="DEAD", subjects=["dead"])
    group = {"jetray.group.key": "subject", "jetray.dead_letter": "dead"}
    await js.add_consumer("S", durable_name="c", metadata=group)
    every = {"Nats-Schedule": "@every 1s", "Nats-Schedule-Target": "s.fired"}
    await js.publish("s.timer", b"", headers=every)
    await online(jetray_server, "create", "S", tmp_path / "a")
    await js.purge_stream("S")
    assert "dead-letter subject" in await online(jetray_server, "restore", tmp_path / "a", *COPY)
    (message,) = await (await js.pull_subscribe_bind("c", "COPY")).fetch(1, timeout=30)
    await message.term()
    raw = await jetray_server.raw()

    async def parked_and_fired():
        parked = (await raw.request("$JETRAY.GROUP.INFO.COPY.c")).json()["parked_keys"]
        return parked and "message" in await raw.api(
            "STREAM.MSG.GET.COPY", {"last_by_subj": "s.fired"}
        )

    await eventually(parked_and_fired)
    assert [(await js.stream_info(name)).state.messages for name in ("S", "DEAD")] == [0, 0]


async def test_an_active_rename_takes_the_originals_place(jetray_server, tmp_path):
    js, raw = await filled(jetray_server, 1), await jetray_server.raw()
    await js.add_stream(name="T", sources=[StreamSource("S")])
    await js.add_consumer("T", ConsumerConfig(durable_name="push", deliver_subject="to"))
    await reaches(js, "T", messages=1)
    await online(jetray_server, "create", "T", tmp_path / "a")
    await js.delete_stream("T")
    await online(jetray_server, "restore", tmp_path / "a", "--name", "U", "--active")
    sid = await raw.sub("to")
    await js.publish("s.a", b"new")
    assert [(await raw.next_msg(sid)).data for _ in range(2)][1] == b"new"


async def test_a_renamed_bucket_has_its_keys_and_objects(server, tmp_path):
    js = (await server.connect()).jetstream(timeout=30)
    await (await js.create_key_value(bucket="old")).put("a.b", b"value")
    await (await js.create_object_store("old")).put("file", b"bytes")
    for kind in "KV_", "OBJ_":
        await online(server, "create", f"{kind}old", tmp_path / kind)
        await online(server, "restore", tmp_path / kind, "--name", f"{kind}new")
    bucket, found = await js.key_value("new"), await (await js.object_store("new")).get("file")
    assert ((await bucket.get("a.b")).value, await bucket.put("c", b"")) == (b"value", 2)
    assert (found.data, found.info.bucket) == (b"bytes", "new")


async def test_an_interest_stream_is_not_restored_only_to_be_emptied(server, tmp_path):
    js = await filled(server, 0, retention="interest")
    await js.add_consumer("S", durable_name="c")
    await publish(js, [1, 2])
    await online(server, "create", "S", tmp_path / "a", "--no-consumers")
    await js.delete_stream("S")
    assert "--retention limits" in await online(server, "restore", tmp_path / "a", fails=True)
    assert "2 messages" in await online(server, "restore", tmp_path / "a", "--retention", "limits")


async def test_messages_past_max_age_are_not_lost_in_silence(jetray_server, tmp_path):
    config = {"name": "S", "max_age": 3600 * 10**9}
    old = write_backup(tmp_path / "a", ROWS, config)
    assert "--max-age" in await online(jetray_server, "restore", old, fails=True)
    assert "S: 3 messages" in await online(jetray_server, "restore", old, "--max-age", 0)
    rows = [*ROWS, (9, time.time_ns(), b"s.a", b"", b"young")]
    mixed = write_backup(tmp_path / "b", rows, config | {"name": "T"})
    assert "removed 3 messages" in await online(jetray_server, "restore", mixed)


async def test_a_consumer_that_cannot_be_restored_is_named_and_can_be_skipped(
    jetray_server, tmp_path
):
    state = ArchivedConsumerState(SequencePair(), SequencePair())
    consumers = {
        "odd": ArchivedConsumer({"durable_name": "odd", "ack_policy": "flow_control"}, state),
        "c": ArchivedConsumer({"durable_name": "c", "ack_policy": "explicit"}, state),
    }
    (tmp_path / "set").mkdir()
    path = write_backup(tmp_path / "set" / "S", ROWS, consumers=consumers)
    said = await online(jetray_server, "restore", "--all", path.parent, fails=True)
    assert "nothing was restored" in said and "consumer 'odd'" in said
    assert "1 consumer" in await online(jetray_server, "restore", path, "--skip-consumer", "odd")


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 1)])
async def test_a_workqueues_consumers_follow_its_replicas(
    clustered_server, tmp_path, before, after
):
    config = {"durable_name": "c", "name": "c", "ack_policy": "explicit", "num_replicas": before}
    consumers = {
        "c": ArchivedConsumer(config, ArchivedConsumerState(SequencePair(), SequencePair()))
    }
    stream = {"name": "S", "retention": "workqueue", "storage": "file", "num_replicas": before}
    path = write_backup(tmp_path / "a", ROWS, stream, consumers)
    said = await online(clustered_server, "restore", path, "--replicas", after)
    assert said == "restored S: 3 messages, 1 consumer\n"


async def test_a_restore_cannot_close_a_cycle_of_sources(jetray_server, tmp_path):
    js = (await jetray_server.connect()).jetstream(timeout=30)
    await js.add_stream(name="T", sources=[StreamSource("S")])
    path = write_backup(tmp_path / "a", ROWS, {"name": "S", "sources": [{"name": "T"}]})
    assert "cycle" in await online(jetray_server, "restore", path, fails=True)


@pytest.mark.parametrize("key", ["S", "S s.* {{nonsense}}"])
async def test_a_place_that_names_no_possible_source_is_ignored(jetray_server, tmp_path, key):
    js, path = await filled(jetray_server, 1), tmp_path / "a"
    await js.add_stream(name="T", sources=[StreamSource("S")])
    await reaches(js, "T", messages=1)
    await online(jetray_server, "create", "T", path)
    await js.delete_stream("T")
    state = (await BackupChain.open([LocalPath(path)])).head.state
    (place,) = state.jetray_source_cursors.values()
    state = ArchivedStreamState(jetray_source_cursors={key: place})
    (path / "stream.arc.s2").write_bytes(encode_head(ArchiveHead(state, {}), 1) + END_MARK)
    config = {"name": "T", "sources": [{"name": "S"}]}
    (path / "backup.json").write_text(json.dumps({"config": config, "state": {}}))
    await online(jetray_server, "restore", path)
    await reaches(js, "T", messages=1)


async def test_a_mistyped_consumer_to_skip_is_refused(jetray_server, tmp_path):
    js = await filled(jetray_server, 1)
    await js.add_consumer("S", durable_name="mailer")
    await online(jetray_server, "create", "S", tmp_path / "a")
    await online(jetray_server, "create", "--all", tmp_path / "set")
    await js.delete_stream("S")
    for source in [tmp_path / "a"], ["--all", tmp_path / "set"]:
        arguments = "restore", *source, "--skip-consumer", "maler"
        assert "no consumer maler" in await online(jetray_server, *arguments, fails=True)
    assert not await js.streams_info()
