"""What any released format wrote opens intact, and all that is written names its format."""

import json
import re
import shutil
from contextlib import suppress

import pytest
from msgspec import msgpack

from jetray.actors.data_dir import identity
from jetray.protocol.api.api_json import parse_time
from jetray.protocol.api.errors import ApiError
from jetray.store.format.records import FORMAT, unseal
from tests.backup.samples import online
from tests.cluster import Cluster
from tests.formats import fixture, records, schemas
from tests.support.servers import Server
from tests.support.waiting import eventually

ADD_A_FIXTURE = "run `python -m tests.formats fixture`, and commit what it writes"


def unpacked(archive, directory):
    shutil.unpack_archive(archive, directory, filter="data")
    return directory


@pytest.fixture(params=fixture.KEPT, ids=lambda archive: archive.name)
def kept(request, tmp_path):
    return unpacked(request.param, tmp_path)


def as_it_was(now, then, arrays_grow=False):
    """`now`, without the fields that it has gained since, and with its times spelled as then."""
    with suppress(ApiError, TypeError):
        if parse_time(now) == parse_time(then):
            return then
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: as_it_was(now[key], then[key], arrays_grow) for key in then if key in now}
    if arrays_grow and isinstance(now, list) and isinstance(then, list):
        return [as_it_was(*pair, arrays_grow) for pair in zip(now, then, strict=False)]
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(as_it_was, now, then))
    return now


async def check_orders_go_on(server):
    client = await server.connect()
    js = client.jetstream(timeout=30)
    again = await js.publish("orders.a", b"", headers={"Nats-Msg-Id": "id 3"})
    assert (again.duplicate, again.seq) == (True, 3)
    assert (await js.publish("orders.a", b"new")).seq == 32
    (key, *_) = json.loads((await client.request("$JETRAY.GROUP.KEYS.ORDERS.group", b"", 30)).data)[
        "keys"
    ]
    assert (key["key"], key["state"], key["sequence"]) == ("orders.b", "parked", 1)
    delivered = await (await js.pull_subscribe_bind("group", "ORDERS")).fetch(2, 30)
    assert sorted(message.metadata.sequence.stream for message in delivered) == [5, 6]
    return js


async def check_features_go_on(server):
    """Check that sources, timers, counters and groups resume where the fixture left them.

    Call it after `check_orders_go_on`, whose new order GATHERED must copy exactly once.
    """
    raw = await server.raw()

    async def holds(stream, subjects):
        async def has_them():
            info = await raw.api(f"STREAM.INFO.{stream}", {"subjects_filter": ">"})
            return info["state"].get("subjects") == subjects

        await eventually(has_them)

    await raw.request("tasks.a", b"new", headers={"Key": "key 0"})
    await raw.request("INBOUND", b"new")
    await holds("GATHERED", {"orders.a": 4, "copied.a": 7, "copied.b": 6, "INBOUND": 3})
    await holds("AGED", {"AGED": 1})
    assert (await raw.request("counts.a", headers={"Nats-Incr": "+1"})).json()["val"] == "4"

    async def timers_have_fired():
        info = await raw.api("STREAM.INFO.DUE", {"subjects_filter": ">"})
        return info["state"]["subjects"].keys() == {
            f"due.{name}" for name in ("stays", "often", "fired", "repeated")
        }

    await eventually(timers_have_fired)
    keys = (await raw.request("$JETRAY.GROUP.KEYS.TASKS.keyed")).json()["keys"]
    assert {key["key"]: key["state"] for key in keys} == {
        "key%200": "ready",
        "key%201": "dead_letter",
        "key%202": "delayed",
        "key%203": "leased",
    }


async def check_state_goes_on(server):
    """Check that a group has its values and errors, and that only its waiting outputs follow."""
    raw = await server.raw()

    async def call(action):
        return (await raw.request(f"$JETRAY.GROUP.{action}.LEDGER.totals")).json()

    async def has_values():
        values = (await call("STATE.LIST")).get("values", [])
        return {each["key"]: each["value"] for each in values} == {"a": "Mw==", "c": "NQ=="}

    async def has_sent_all():
        return not (await call("INFO"))["outputs"]

    await eventually(has_values)
    await raw.api("STREAM.UPDATE.TOTALS", {"name": "TOTALS", "discard": "new"})
    await eventually(has_sent_all)
    js = (await server.connect()).jetstream(timeout=30)
    assert (await js.stream_info("TOTALS")).state.messages == 6
    assert b"".join([(await js.get_msg("TOTALS", seq)).data for seq in range(1, 7)]) == b"123456"


async def test_a_data_directory_opens_intact(kept, caplog):
    seen = json.loads((kept / "seen.json").read_text())
    assert [len(seen[name]["messages"]) for name in ("ORDERS", "JOBS", "KV_settings")] == [29, 3, 6]
    for name, consumer in seen["LIMITED"]["consumers"].items():
        if name.startswith("JS_MIRROR_"):  # it loses this when its mirror next fetches
            consumer["config"].pop("inactive_threshold", None)
    async with (
        Cluster(kept / "data", fixture.NODES, fixture.CONFIG) as cluster,
        Server(cluster, is_jetray=True) as server,
    ):
        now = await fixture.describe(server)
        assert now.keys() == seen.keys() and as_it_was(now, seen) == seen
        js = await check_orders_go_on(server)
        assert (await (await js.key_value("settings")).get("key.2")).value == b"value 11"

        async def mirror_has_gone_on():
            return (await js.stream_info("COPY")).state.last_seq == 32

        await eventually(mirror_has_gone_on)
        await check_features_go_on(server)
        if "LEDGER" in seen:
            keys = await (await server.raw()).request("$JETRAY.GROUP.KEYS.LEDGER.totals")
            assert [key["error"] for key in keys.json()["keys"]] == ["KeyError: 'x'"]
            await check_state_goes_on(server)
    # So that the release which wrote it refuses it, now that it may have newer kinds of entry.
    assert identity.read(kept / "data" / "n1").format == identity.FORMAT
    # A replica that could not read its files would be repaired from its peers, and say so here.
    errors = [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]
    in_memory = re.compile(r".*(MEMORY|pinned).* has lost all that it kept in memory.*")
    assert [each for each in errors if not in_memory.fullmatch(each)] == []


async def test_a_backup_restores_intact(kept, jetray_cluster):
    seen = json.loads((kept / "seen.json").read_text())["ORDERS"]
    await online(jetray_cluster, "restore", kept / "backup", kept / "increment")
    now = (await fixture.describe(jetray_cluster))["ORDERS"]
    for part in "config", "state", "messages":
        assert as_it_was(now[part], seen[part]) == seen[part]
    js = await check_orders_go_on(jetray_cluster)
    delivered = await (await js.pull_subscribe_bind("plain", "ORDERS")).fetch(2, 30)
    assert [message.metadata.sequence.stream for message in delivered] == [7, 10]


async def test_a_set_of_backups_restores_intact(kept, tmp_path_factory):
    seen = json.loads((kept / "seen.json").read_text())
    async with (
        Cluster(tmp_path_factory.mktemp("empty"), fixture.NODES, fixture.CONFIG) as cluster,
        Server(cluster, is_jetray=True) as server,
    ):
        await online(server, "restore", "--all", kept / "set")
        now = await fixture.describe(server)
        if "LEDGER" in seen:
            await check_state_goes_on(server)
    assert now.keys() == seen.keys()
    for name, then in seen.items():
        assert (now[name]["messages"], now[name]["consumers"].keys()) == (
            then["messages"],
            then["consumers"].keys(),
        )
        assert as_it_was(now[name]["config"], then["config"]) == then["config"]


def test_every_stored_field_is_read(kept):
    for label, data in msgpack.decode((kept / "records.msgpack").read_bytes()).items():
        then = msgpack.decode(data)
        now = msgpack.decode(records.encode(records.decode(data, label)))
        assert as_it_was(now, then, arrays_grow=True) == then, label


def test_every_stored_field_is_set_in_the_newest_fixture(tmp_path):
    newest = msgpack.decode((unpacked(fixture.KEPT[-1], tmp_path) / "records.msgpack").read_bytes())
    assert newest == records.make(), ADD_A_FIXTURE
    for label, data in newest.items():
        held = schemas.structs_in(schemas.declared(schemas.STORED[label]))
        fields = {(cls, field.name) for cls, info in held.items() for field in info.fields}
        assert set(records.fields_set_in(records.decode(data, label))) == fields


def test_todays_formats_have_a_fixture(tmp_path):
    newest = json.loads((unpacked(fixture.KEPT[-1], tmp_path) / "formats.json").read_text())
    assert newest == fixture.FORMATS, ADD_A_FIXTURE


def format_of(path):
    data = path.read_bytes()
    if path.suffix == ".json":
        return json.loads(data)["format"]
    if path.stem == "catalog":
        return msgpack.decode(data[12 : 12 + int.from_bytes(data[:4])])["format"]
    if path.suffix == ".msg":
        return data[2]
    assert unseal(data) is not None, f"{path} is of no known kind"
    return FORMAT


async def test_every_file_that_a_cluster_writes_names_its_format(tmp_path):
    await fixture.make(tmp_path)
    files = [each for each in (tmp_path / "data").rglob("*") if each.is_file()]
    assert {each.suffix for each in files} >= {".json", ".log", ".idx", ".a", ".b"}
    # A crash may leave an empty file, and a tail mark is only its name.
    assert {format_of(each) for each in files if each.stat().st_size} <= {*fixture.FORMATS.values()}
