"""Makes a fixture: a cluster's directory, backups, what clients saw, and each schema's record."""

import json
import shutil
from pathlib import Path

from msgspec import msgpack

from jetray.actors.data_dir import identity, journal
from jetray.backup.storage import directory
from jetray.consumer.state import commands
from jetray.meta.catalog import catalog
from jetray.store.format import records, run
from jetray.stream.state import state
from tests.backup.samples import online
from tests.cluster import Cluster
from tests.formats import features
from tests.formats import records as sample_records
from tests.formats.features import CENTURY_NS
from tests.support.servers import Server
from tests.support.waiting import eventually

FORMATS = {
    "identity": identity.FORMAT,
    "journal": journal.FORMAT,
    "catalog": catalog.FORMAT,
    "store": records.FORMAT,
    "run": run._VERSION,
    "stream": state._FORMAT,
    "consumer": commands._FORMAT[0],
    "increment": directory._FORMAT,
}
KEPT = sorted(Path(__file__).parent.glob("*.tar.xz"))
NODES = 3
# So that every replica has both a checkpoint and a log after it, and a subject table is saved.
CONFIG = """
nodes: {n1: {tags: [ssd], zone: east}, n2: {tags: [ssd], zone: west}, n3: {tags: [ssd]}}
replica:
  store: {segment_bytes: 2KB, checkpoint_entries: 6, zero_ahead_bytes: 64}
stream: {slice_size: 2}
"""
# Their messages expire or appear once the fixture has been made.
CHANGING = ("DUE", "AGED")


async def make(root):
    async with (
        Cluster(root / "data", NODES, CONFIG) as cluster,
        Server(cluster, is_jetray=True) as server,
    ):
        client = await server.connect()
        js = client.jetstream(timeout=30)
        await _fill_orders(js)
        await online(server, "create", "ORDERS", root / "backup")
        await js.publish("orders.a", b"after the backup")
        await js.delete_msg("ORDERS", 9)
        await online(server, "create", "ORDERS", root / "increment", "--since", root / "backup")
        await _fill_others(js, await server.raw())
        await _fill_many_subjects(js)
        await features.fill(await server.raw())
        await _move(cluster, await server.raw())
        await online(server, "create", "--all", root / "set")
        seen = await describe(server)
    (root / "seen.json").write_text(json.dumps(seen, indent=1))
    (root / "records.msgpack").write_bytes(msgpack.encode(sample_records.make()))
    (root / "formats.json").write_text(json.dumps(FORMATS))


async def pack(root, archive):
    await make(root)
    shutil.make_archive(str(archive).removesuffix(".tar.xz"), "xztar", root)


async def _fill_orders(js):
    await js.add_stream(
        name="ORDERS", subjects=["orders.*"], num_replicas=3, duplicate_window=CENTURY_NS / 1e9
    )
    for seq in range(1, 31):
        subject, headers = f"orders.{'abc'[seq % 3]}", {"Nats-Msg-Id": f"id {seq}"}
        await js.publish(subject, b"order %d " % seq * 8, headers=headers)
    await js.delete_msg("ORDERS", 20)
    await js.add_consumer("ORDERS", durable_name="plain", ack_wait=CENTURY_NS / 1e9)
    for message in await (await js.pull_subscribe_bind("plain", "ORDERS")).fetch(8, 30):
        if message.metadata.sequence.stream != 7:
            await message.ack_sync(30)
    group = {"jetray.group.key": "subject", "jetray.group.on_dead": "hold"}
    await js.add_consumer("ORDERS", durable_name="group", metadata=group)
    parked, *others = await (await js.pull_subscribe_bind("group", "ORDERS")).fetch(3, 30)
    await parked.term()
    for message in others:
        await message.ack_sync(30)


async def _fill_others(js, raw):
    await js.add_stream(name="JOBS", retention="workqueue", num_replicas=3, allow_atomic=True)
    for batch_seq in range(1, 6):
        headers = {"Nats-Batch-Id": "batch", "Nats-Batch-Sequence": batch_seq}
        await raw.request(
            "JOBS",
            b"job",
            headers=headers | {"Nats-Batch-Commit": 1} if batch_seq == 5 else headers,
        )
    for message in await (await js.pull_subscribe("JOBS", "worker")).fetch(2, 30):
        await message.ack_sync(30)

    bucket = await js.create_key_value(bucket="settings", history=2, replicas=3)
    for number in range(12):
        await bucket.put(f"key.{number % 3}", b"value %d" % number)
    await bucket.delete("key.0")

    await js.add_stream(name="COPY", mirror={"name": "ORDERS"}, compression="s2")
    await js.add_stream(name="GONE")
    await js.delete_stream("GONE")

    async def copied():
        return (await js.stream_info("COPY")).state.last_seq == 31

    await eventually(copied)


async def _fill_many_subjects(js):
    """Leaves a saved subject table, with one subject's sequences as a bitmap."""
    await js.add_stream(name="MANY", subjects=["many.*"])
    for number in range(600):
        await js.publish("many.often" if number % 10 else f"many.{number % 70}", b"")


async def _move(cluster, raw):
    """Leaves a move's steps in the catalog, and a replica that was made from a snapshot."""
    for count in 3, 2:
        config = {"name": "TIMED", **features.STREAMS["TIMED"], "num_replicas": count}
        assert "error" not in await raw.api("STREAM.UPDATE.TIMED", config)

        async def caught_up(count=count):
            (timed,) = [each for each in (await cluster.status()).streams if each.name == "TIMED"]
            return [peer.lag for peer in timed.replicas] == [0] * count

        await eventually(caught_up)


async def describe(server):
    """All that a client can see, but for what passes with time."""
    raw, seen = await server.raw(), {}
    for name in (await raw.api("STREAM.NAMES"))["streams"]:
        if name in CHANGING:
            continue
        info = await _answered(raw, f"STREAM.INFO.{name}")
        seqs = range(1, info["state"]["last_seq"] + 1)
        gets = [await raw.api(f"STREAM.MSG.GET.{name}", {"seq": seq}) for seq in seqs]
        consumers = (await raw.api(f"CONSUMER.NAMES.{name}"))["consumers"]
        seen[name] = {
            "config": _config(info),
            "created": info["created"],
            "state": info["state"],
            "messages": [each["message"] for each in gets if "message" in each],
            "consumers": {each: await _consumer(raw, name, each) for each in consumers},
        }
    return seen


async def _consumer(raw, stream, name):
    info = await _answered(raw, f"CONSUMER.INFO.{stream}.{name}")
    return {
        "config": _config(info),
        "counts": [info["num_pending"], info["num_ack_pending"], info["num_redelivered"]],
        "replays": info.get("jetray", {}).get("replays"),
        "places": [info[each]["stream_seq"] for each in ("delivered", "ack_floor")],
    }


def _config(info):
    metadata = {k: v for k, v in info["config"]["metadata"].items() if not k.startswith("_nats.")}
    return info["config"] | {"metadata": metadata}


async def _answered(raw, subject):
    """Repeat an API request until its Raft group has a leader, and return the reply."""
    answers = []

    async def has_leader():
        answers.append(await raw.api(subject))
        return answers[-1].get("error", {}).get("code") != 503

    await eventually(has_leader)
    return answers[-1]
