"""A restore gives a group with state nothing that its commits could not have."""

import json
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from jetray.backup.format import archive, limits
from jetray.backup.format.group_records import (
    ArchivedKeyedState,
    ArchivedOutput,
    ArchivedValue,
    GroupRecords,
    encode_records,
)
from tests.backup.keyed_group import METADATA, KeyedGroup
from tests.backup.samples import online
from tests.cluster import Cluster
from tests.support.servers import Server
from tests.support.waiting import eventually


async def restore(group, values=(), outputs=(), stream=None, consumer=None):
    """Restore IN from an archive that has only these records. Return the error, or nothing."""
    state = archive.ArchivedConsumerState(archive.SequencePair(0, 0), archive.SequencePair(0, 0))
    state.jetray_keyed = ArchivedKeyedState(len(values), dict(Counter(x.stream for x in outputs)))
    config = {"durable_name": "G", "ack_policy": "explicit", "metadata": METADATA}
    consumers = {"G": archive.ArchivedConsumer(config | (consumer or {}), state)}
    head = archive.ArchiveHead(archive.ArchivedStreamState(consumer_count=1), consumers)
    records = encode_records(GroupRecords("G", list(values), list(outputs)))
    data = archive.encode_head(head, time.time_ns()) + records + archive.END_MARK
    config = {"name": "IN", "subjects": ["in.*"]} | (stream or {})
    to = (await group.request("$JS.API.STREAM.RESTORE.IN", config=config))["deliver_subject"]
    for at in [*range(0, len(data), 500_000), len(data)]:
        if reply := (await group.nc.request(to, data[at : at + 500_000], 30)).data:
            break
    return json.loads(reply).get("error", {}).get("description", "")


async def test_outputs_have_the_bounds_of_a_commit(jetray_server):
    group, most = KeyedGroup(await jetray_server.connect()), 1 << 20
    for cause, outputs in [
        ("max_payload", [("OUT", b"a", b"", bytes(most + 1))]),
        ("max_payload", [("OUT", b"a", b"NATS/1.0\r\nA: b\r\n\r\n", bytes(most))]),
        ("subject of over 2048 bytes", [("OUT", b"a" * 2049, b"", b"")]),
        ("no valid stream", [("é" * 128, b"a", b"", b"")]),
        ("no valid stream", [("A.B", b"a", b"", b"")]),
        ("256 streams at most", [(f"S{n}", b"a", b"", b"") for n in range(257)]),
    ]:
        assert cause in await restore(group, outputs=[ArchivedOutput(*each) for each in outputs])
        assert not await group.js.streams_info()
    largest = ArchivedOutput("x" * 255, b"a" * 2048, b"", bytes(most))
    assert await restore(group, outputs=[largest]) == ""


@pytest.mark.parametrize("retention", ["limits", "interest"])
async def test_a_sources_consumer_with_values_is_refused(jetray_server, retention):
    group, values = KeyedGroup(await jetray_server.connect()), [ArchivedValue(b"k", b"1", 1, 0)]
    for field in "direct", "sourcing":
        error = await restore(group, values, [], {"retention": retention}, {field: True})
        assert "consumer 'G' has values, and serves a source or mirror" in error


@pytest.mark.parametrize("limit", ["max_storage", "storage_max_stream_bytes"])
async def test_records_count_against_the_accounts_limit(tmp_path, limit):
    config = "accounts: {APP: {jetstream: {" + limit + ": 100000}, users: {u: {token: u}}}}"
    async with (
        Cluster(tmp_path / "data", 1, config) as broker,
        Server(broker, is_jetray=True) as at,
    ):
        group, stream = KeyedGroup(await at.connect(token="u")), {"max_bytes": 1000}
        values = [ArchivedValue(b"k%d" % n, bytes(500_000), 1, 0) for n in range(7)]
        outputs = [ArchivedOutput("OUT", b"a", b"", bytes(500_000))] * 7
        assert "more than max_bytes" in await restore(group, values, [], stream)
        assert "more than max_bytes" in await restore(group, [], outputs, stream)


async def test_groups_that_filled_their_shares_one_after_another_are_restored(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(limits, "UNCOUNTED_RECORD_BYTES", 0)
    config = """
    gateway: {max_payload: 4096}
    accounts: {APP: {jetstream: {max_storage: 100000}, users: {u: {token: u}}}}
    """
    async with (
        Cluster(tmp_path / "data", 1, config) as broker,
        Server(broker, is_jetray=True) as at,
    ):
        group = KeyedGroup(await at.connect(token="u"))
        await group.js.add_stream(name="IN", subjects=["in.*"], max_bytes=60_000)
        for number in range(40):
            await group.js.publish(f"in.{number}", b"")
        counts = {}
        for name in "GH":
            await group.js.add_consumer("IN", durable_name=name, metadata=METADATA)
            member, counts[name] = await group.js.pull_subscribe_bind(name, "IN"), 0
            for message in await member.fetch(40, timeout=30):
                reply = await group.commit(message, bytes(2500))
                counts[name] += reply["outcome"] == "committed"
            assert "account's storage" in reply["reason"]
        assert sum(counts.values()) * 2500 > 80_000
        user = SimpleNamespace(url=at.url.replace("//", "//u@"), urls=at.urls)
        await online(user, "create", "IN", tmp_path / "a")
        await group.js.delete_stream("IN")
        assert f"{sum(counts.values())} values" in await online(user, "restore", tmp_path / "a")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"mirror": {"name": "SRC"}}, "mirror"),
        ({"subjects": ["out.>"], "allow_msg_counter": True}, "counter"),
        ({"subjects": ["out.>"]}, "sealed"),
    ],
)
async def test_outputs_wait_if_their_streams_name_is_now_one_that_takes_none(
    jetray_server, config, cause
):
    group = KeyedGroup(await jetray_server.connect())
    await group.js.add_stream(name="SRC", subjects=["src"])
    await group.request("$JS.API.STREAM.CREATE.OUT", name="OUT", **config)
    if cause == "sealed":
        await group.request("$JS.API.STREAM.UPDATE.OUT", name="OUT", sealed=True, **config)
    assert await restore(group, outputs=[ArchivedOutput("OUT", b"out.a", b"", b"output")]) == ""

    async def says_why():
        return cause in json.dumps((await group.call("OUTBOX.INFO"))["targets"])

    await eventually(says_why)
    assert (await group.call("INFO"))["outputs"] == 1
    assert (await group.js.stream_info("OUT")).state.messages == 0
    if cause == "mirror":
        await group.js.publish("src", b"1")
        assert [(each.seq, each.data) for each in await group.stored(1)] == [(1, b"1")]
