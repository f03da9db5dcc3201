"""Sources and mirrors of streams on a real nats-server, and on another jetray."""

from base64 import b64decode
from contextlib import asynccontextmanager

import pytest

from loadtest.brokers import NatsServer
from tests.cluster import Cluster
from tests.support import tools
from tests.support.servers import Server
from tests.support.waiting import eventually

FAR = {"name": "ORIGIN", "external": {"api": "$JS.far.API"}}
REPEATED = b"NATS/1.0\r\nTag: one\r\nOther: \xc3\xa9\r\nTag: two\r\n\r\n"


@asynccontextmanager
async def jetray_with_remote(directory, url, nodes=1, login=""):
    config = f"accounts: {{$G: {{remotes: {{far: {{urls: ['{url}'], {login}}}}}}}}}"
    async with (
        Cluster(directory, nodes=nodes, config=config) as cluster,
        Server(cluster, is_jetray=True) as server,
    ):
        yield cluster, server


async def publish(client, first, last):
    for number in range(first, last + 1):
        assert "error" not in (await client.request("o.a", str(number), headers=REPEATED)).json()


async def holds(client, name, count):
    async def reached():
        return (await client.api(f"STREAM.INFO.{name}")).get("state", {}).get("messages") == count

    await eventually(reached)


async def reports_error(client, name, error):
    async def reported():
        info = await client.api(f"STREAM.INFO.{name}")
        return error in str(info.get("mirror") or info["sources"])

    await eventually(reported)


async def stored(client, name, seq):
    return (await client.api(f"STREAM.MSG.GET.{name}", {"seq": seq}))["message"]


@pytest.mark.parametrize("retention", ["limits", "workqueue"])
async def test_a_source_outlasts_a_nats_server_that_goes_away_and_a_change_of_leader(
    tmp_path, retention
):
    tools.pinned("nats-server")
    far = NatsServer(tmp_path / "nats")
    async with jetray_with_remote(tmp_path / "jetray", far.urls[0], nodes=3) as (_, server):
        here = await server.raw()
        await here.api("STREAM.CREATE.COPY", {"name": "COPY", "num_replicas": 3, "sources": [FAR]})
        for first, last in ((1, 50), (51, 100)):
            await reports_error(here, "COPY", "remote far: ")
            with far:
                async with Server(far, is_jetray=False) as origin:
                    there = await origin.raw()
                    config = {"name": "ORIGIN", "subjects": ["o.*"], "retention": retention}
                    await there.api("STREAM.CREATE.ORIGIN", config)
                    await publish(there, first, last - 25)
                    await holds(here, "COPY", last - 25)
                    await here.api("STREAM.LEADER.STEPDOWN.COPY")
                    await publish(there, last - 24, last)
                    await holds(here, "COPY", last)
                    await holds(there, "ORIGIN", last if retention == "limits" else 0)
        numbers = [
            int(b64decode((await stored(here, "COPY", seq))["data"])) for seq in range(1, 101)
        ]
        assert numbers == list(range(1, 101))


async def test_a_mirror_of_another_server_is_exact_and_can_take_over(tmp_path, server):
    there = await server.raw()
    await there.api("STREAM.CREATE.ORIGIN", {"name": "ORIGIN", "subjects": ["o.*"]})
    await publish(there, 1, 5)
    await there.api("STREAM.MSG.DELETE.ORIGIN", {"seq": 3})
    async with jetray_with_remote(tmp_path, server.url) as (_, near):
        here = await near.raw()
        mirror = FAR | {"opt_start_seq": 2}
        await here.api("STREAM.CREATE.ORIGIN", {"name": "ORIGIN", "mirror": mirror})
        for _ in range(5):
            await there.request("o.large", bytes(700_000))
        await holds(here, "ORIGIN", 8)
        for seq in (2, 4, 5, 10):
            assert await stored(here, "ORIGIN", seq) == await stored(there, "ORIGIN", seq)
        await here.api("STREAM.UPDATE.ORIGIN", {"name": "ORIGIN", "subjects": ["o.*"]})
        assert (await here.request("o.a")).json()["seq"] == 11


async def test_a_recreated_remote_origin_is_sourced_anew_and_stops_a_mirror(tmp_path, nats_server):
    there, config = await nats_server.raw(), {"name": "ORIGIN", "subjects": ["o.*"]}
    await there.api("STREAM.CREATE.ORIGIN", config)
    await publish(there, 1, 5)
    async with jetray_with_remote(tmp_path, nats_server.url) as (_, near):
        here = await near.raw()
        await here.api("STREAM.CREATE.COPY", {"name": "COPY", "sources": [FAR]})
        await here.api("STREAM.CREATE.MIRROR", {"name": "MIRROR", "mirror": FAR})
        await holds(here, "COPY", 5)
        await holds(here, "MIRROR", 5)
        await there.api("STREAM.DELETE.ORIGIN")
        await there.api("STREAM.CREATE.ORIGIN", config)
        await publish(there, 6, 11)
        await holds(here, "COPY", 11)
        await reports_error(here, "MIRROR", "recreated")


@pytest.mark.parametrize(
    ("token", "api", "error"),
    [
        ("right", "$JS.far.API", "remote far: stream not found"),
        ("wrong", "$JS.far.API", "Authorization Violation"),
        ("right", "$JS.other.API", "not among the account's remotes"),
    ],
)
async def test_stream_info_says_what_is_wrong_with_a_remote(tmp_path, token, api, error):
    async with (
        Cluster(tmp_path / "far", nodes=1, config="token: right") as far,
        jetray_with_remote(tmp_path / "near", far.urls[0], login=f"token: {token}") as (_, near),
    ):
        here, source = await near.raw(), {"name": "ORIGIN", "external": {"api": api}}
        await here.api("STREAM.CREATE.COPY", {"name": "COPY", "sources": [source]})
        await reports_error(here, "COPY", error)


async def consumers(client, name, count):
    async def reached():
        return (await client.api(f"STREAM.INFO.{name}"))["state"]["consumer_count"] == count

    await eventually(reached)


async def test_copies_of_one_name_in_two_clusters_each_hold_an_interest_origin(tmp_path, server):
    there, config = await server.raw(), {"name": "COPY", "sources": [FAR], "discard": "new"}
    origin = {"name": "ORIGIN", "subjects": ["o.*"], "retention": "interest"}
    await there.api("STREAM.CREATE.ORIGIN", origin)
    async with (
        jetray_with_remote(tmp_path / "east", server.url) as (_, east),
        jetray_with_remote(tmp_path / "west", server.url) as (_, west),
    ):
        quick, full = await east.raw(), await west.raw()
        await quick.api("STREAM.CREATE.COPY", config)
        await full.api("STREAM.CREATE.COPY", config | {"max_msgs": 2})
        await consumers(there, "ORIGIN", 2)
        await publish(there, 1, 10)
        await holds(quick, "COPY", 10)
        await holds(there, "ORIGIN", 8)
        await full.api("STREAM.UPDATE.COPY", config)
        await holds(full, "COPY", 10)
        await holds(there, "ORIGIN", 0)
        await quick.api("STREAM.DELETE.COPY")
        await full.api("STREAM.UPDATE.COPY", {"name": "COPY"})
        await consumers(there, "ORIGIN", 0)


async def test_a_remote_is_filtered_renamed_and_started_by_time(tmp_path, server):
    there = await server.raw()
    await there.api("STREAM.CREATE.ORIGIN", {"name": "ORIGIN", "subjects": ["o.*"]})
    for number in range(1, 10):
        await there.request(f"o.{'abc'[number % 3]}", str(number))
    rules = [{"src": "o.a", "dest": "here.a"}, {"src": "o.b", "dest": ""}]
    since = (await stored(there, "ORIGIN", 4))["time"]
    async with jetray_with_remote(tmp_path, server.url) as (_, near):
        here, source = await near.raw(), {"subject_transforms": rules, "opt_start_time": since}
        await here.api("STREAM.CREATE.COPY", {"name": "COPY", "sources": [FAR | source]})
        await holds(here, "COPY", 4)
        copied = [await stored(here, "COPY", seq) for seq in range(1, 5)]
    assert [(each["subject"], int(b64decode(each["data"]))) for each in copied] == [
        ("o.b", 4),
        ("here.a", 6),
        ("o.b", 7),
        ("here.a", 9),
    ]
    assert b"Nats-Stream-Source: ORIGIN:far 4 " in b64decode(copied[0]["hdrs"])


async def test_a_bucket_moves_off_nats_server_with_its_revisions(tmp_path, nats_server):
    """The steps of docs/guides/migrating.md. The removed last revision is not used again."""
    old = (await nats_server.connect()).jetstream()
    bucket, there = await old.create_key_value(bucket="B", history=2), await nats_server.raw()
    for key in ("a", "b", "a", "gone"):
        await bucket.put(key, key.encode())
    await there.api("STREAM.PURGE.KV_B", {"filter": "$KV.B.gone"})
    config = (await there.api("STREAM.INFO.KV_B"))["config"]
    async with jetray_with_remote(tmp_path, nats_server.url) as (_, near):
        here, mirror = await near.raw(), {"subjects": [], "mirror": FAR | {"name": "KV_B"}}
        await here.api("STREAM.CREATE.KV_B", config | mirror)

        async def caught_up():
            return (await here.api("STREAM.INFO.KV_B"))["state"]["last_seq"] == 4

        await eventually(caught_up)
        assert "error" not in await here.api("STREAM.UPDATE.KV_B", config)
        moved = await (await near.connect()).jetstream().key_value("B")
        assert [entry.revision for entry in await moved.history("a")] == [1, 3]
        assert await moved.update("a", b"new", last=3) == 5
