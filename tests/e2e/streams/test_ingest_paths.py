"""Each way into a stream transforms a subject once and obeys the stream's config.

Every test runs on nats-server too, unless it takes `jetray_server`.
"""

from base64 import b64decode

import pytest

from tests.backup.samples import online
from tests.gateway.api.test_cluster import running
from tests.support.waiting import eventually

# Applying this transform twice gives another subject than applying it once.
INTO_EU = {"src": "a.>", "dest": "a.eu.>"}
PAST = "@at 2020-01-01T00:00:00Z"


async def create(client, name, **config):
    answer = await client.api(f"STREAM.CREATE.{name}", {"name": name, **config})
    assert "error" not in answer, answer
    return answer


async def state_at(client, name, last_seq):
    """Wait until a stream reaches `last_seq`, and return its state."""

    async def reached():
        state = (await client.api(f"STREAM.INFO.{name}", {"subjects_filter": ">"}))["state"]
        return state["last_seq"] >= last_seq and state

    return await eventually(reached)


def copying(kind, **source):
    source = {"name": "O", **source}
    return {kind: source if kind == "mirror" else [source]}


async def by_publish(client):
    await client.request("a.k", headers={"Nats-Expected-Stream": "S"})


async def by_plain_publish(client):
    await client.request("a.k")


async def by_atomic_batch(client):
    headers = {"Nats-Batch-Id": "b", "Nats-Batch-Sequence": 1, "Nats-Batch-Commit": 1}
    await client.request("a.k", headers=headers)


async def by_fast_ingest(client):
    await client.sub("in.>")
    await client.pub("a.k", reply="in.f.10.fail.1.2.$FI")


async def by_schedule(client):
    await client.request("plan", headers={"Nats-Schedule": PAST, "Nats-Schedule-Target": "a.k"})


async def by_republish(client):
    await create(client, "O", subjects=["o.>"], republish={"src": "o.>", "dest": "a.>"})
    await client.request("o.k")


@pytest.mark.parametrize(
    "way",
    [by_publish, by_plain_publish, by_atomic_batch, by_fast_ingest, by_schedule, by_republish],
)
async def test_a_subject_is_transformed_once_and_then_republished(server, way):
    client = await server.raw()
    await create(
        client,
        "S",
        subjects=["a.>", "plan"],
        subject_transform=INTO_EU,
        republish={"src": "a.>", "dest": "out.>"},
        allow_atomic=True,
        allow_batched=True,
        allow_msg_schedules=True,
    )
    out = await client.sub("out.>")
    await way(client)
    assert (await client.next_msg(out)).subject == "out.eu.k"
    assert (await state_at(client, "S", 1))["subjects"] == {"a.eu.k": 1}


@pytest.mark.parametrize("kind", ["mirror", "sources"])
async def test_a_copy_applies_its_sources_transform_and_then_its_own(server, kind):
    client = await server.raw()
    await create(client, "O", subjects=["a.>"])
    source = copying(kind, subject_transforms=[{"src": "a.>", "dest": "a.o.>"}])
    republish = {"src": "a.>", "dest": "out.>"}
    await create(client, "S", **source, subject_transform=INTO_EU, republish=republish)
    out = await client.sub("out.>")
    await client.request("a.k")
    assert (await client.next_msg(out)).subject == "out.eu.o.k"
    assert (await state_at(client, "S", 1))["subjects"] == {"a.eu.o.k": 1}


async def test_a_delete_marker_keeps_the_subject_that_expired(jetray_server):
    client = await jetray_server.raw()
    expiry = {"max_age": 10**8, "subject_delete_marker_ttl": 60 * 10**9}
    republish = {"src": "a.>", "dest": "out.>"}
    await create(
        client, "S", subjects=["a.>"], subject_transform=INTO_EU, republish=republish, **expiry
    )
    out = await client.sub("out.>")
    await client.request("a.k")
    await client.next_msg(out)
    marker = await client.next_msg(out)
    assert (marker.subject, marker.headers["Nats-Marker-Reason"]) == ("out.eu.k", "MaxAge")


async def test_a_dead_letter_is_transformed_once_and_rolls_nothing_up(jetray_server):
    client = await jetray_server.raw()
    await create(client, "S", subjects=["a.>"], subject_transform=INTO_EU, allow_rollup_hdrs=True)
    await create(client, "O", allow_rollup_hdrs=True)
    config = {"ack_policy": "explicit", "metadata": {"jetray.dead_letter": "a.k"}}
    await client.api("CONSUMER.CREATE.O.c", {"stream_name": "O", "config": config | {"name": "c"}})
    await client.request("a.k")
    await client.request("O", headers={"Nats-Rollup": "all"})
    await client.pub((await client.request("$JS.API.CONSUMER.MSG.NEXT.O.c")).reply, "+TERM")
    assert (await state_at(client, "S", 2))["subjects"] == {"a.eu.k": 2}


async def test_a_restore_neither_transforms_nor_republishes_again(server, tmp_path):
    client, republish = await server.raw(), {"src": "a.>", "dest": "out.>"}
    await create(client, "S", subjects=["a.>"], subject_transform=INTO_EU, republish=republish)
    await client.request("a.k")
    await online(server, "create", "S", tmp_path / "backup")
    await client.api("STREAM.DELETE.S")
    out = await client.sub("out.>")
    await online(server, "restore", tmp_path / "backup")
    await client.request("a.new")
    assert (await client.next_msg(out)).subject == "out.eu.new"
    assert (await state_at(client, "S", 2))["subjects"] == {"a.eu.k": 1, "a.eu.new": 1}


async def test_a_mapping_applies_to_a_publish_and_not_to_what_is_republished(tmp_path):
    async with running(tmp_path, 1, "mappings: [{src: a.>, dest: a.m.>}]") as (_, server):
        client = await server.raw()
        await create(client, "S", subjects=["a.>"], subject_transform=INTO_EU)
        await client.request("a.k")
        await by_republish(client)
        assert (await state_at(client, "S", 2))["subjects"] == {"a.eu.m.k": 1, "a.eu.k": 1}


@pytest.mark.parametrize(
    ("setting", "last"),
    [
        ({"max_msg_size": 1}, b"large"),
        ({"discard": "new", "max_msgs": 1}, b""),
        ({"sealed": True}, b""),
    ],
)
async def test_no_kind_of_publish_passes_a_streams_limits(server, setting, last):
    client = await server.raw()
    config = {"name": "S", "subjects": ["a.>"], "allow_atomic": True, "allow_batched": True}
    await client.api("STREAM.CREATE.S", config)
    await client.request("a.first")
    await client.api("STREAM.UPDATE.S", config | setting)
    batch = {"Nats-Batch-Id": "b", "Nats-Batch-Sequence": 1, "Nats-Batch-Commit": 1}
    for headers in (None, {"Nats-Expected-Stream": "S"}, batch):
        assert "error" in (await client.request("a.k", last, headers=headers)).json()
    answers = await client.sub("in.>")
    await client.pub("a.k", last, reply="in.f.10.fail.1.2.$FI")
    assert "error" in (await client.next_msg(answers)).json()
    assert (await state_at(client, "S", 1))["subjects"] == {"a.first": 1}


async def test_a_schedule_may_not_publish_onto_itself_through_the_transform(jetray_server):
    client = await jetray_server.raw()
    await create(client, "S", subjects=["a.>"], subject_transform=INTO_EU, allow_msg_schedules=True)
    headers = {"Nats-Schedule": "@hourly", "Nats-Schedule-Target": "a.k"}
    assert (await client.request("a.k", headers=headers)).json()["error"]["err_code"] == 10190


@pytest.mark.parametrize("kind", ["mirror", "sources"])
@pytest.mark.parametrize("rollup", ["sub", "all"])
async def test_a_rollup_takes_effect_only_in_a_copy_that_allows_it(server, kind, rollup):
    client = await server.raw()
    await create(client, "O", subjects=["a.>"], allow_rollup_hdrs=True)
    copies = {"DENY": {"deny_purge": True}, "PLAIN": {}, "ALLOW": {"allow_rollup_hdrs": True}}
    for name, config in copies.items():
        await create(client, name, **copying(kind), **config)
    for seq, headers in enumerate([None, {"Nats-Rollup": rollup}], 1):
        await client.request("a.k", headers=headers)
        counts = [(await state_at(client, name, seq))["messages"] for name in copies]
    assert counts[:2] == [2, 2]

    async def rolled_up():
        return (await state_at(client, "ALLOW", 2))["messages"] == 1

    await eventually(rolled_up)


async def test_one_sources_rollup_leaves_the_messages_of_the_others(server):
    client = await server.raw()
    for name in "AB":
        await create(client, name, subjects=[name], allow_rollup_hdrs=True)
    await create(client, "S", sources=[{"name": "A"}, {"name": "B"}])
    await client.request("B")
    await state_at(client, "S", 1)
    await client.request("A", headers={"Nats-Rollup": "all"})
    assert (await state_at(client, "S", 2))["subjects"] == {"A": 1, "B": 1}


@pytest.mark.parametrize("way", ["source", "schedule"])
async def test_a_short_ttl_is_raised_to_that_of_delete_markers(server, way):
    client, markers = await server.raw(), {"subject_delete_marker_ttl": 60 * 10**9}
    if way == "source":
        await create(client, "O", subjects=["a.>"], allow_msg_ttl=True)
        await create(client, "S", **copying("sources"), **markers)
        await client.request("a.k", headers={"Nats-TTL": "30"})
    else:
        await create(client, "S", subjects=["a.>"], allow_msg_schedules=True, **markers)
        headers = {"Nats-Schedule": PAST, "Nats-Schedule-Target": "a.k", "Nats-Schedule-TTL": "30"}
        await client.request("a.plan", headers=headers)

    async def stored():
        return (await client.api("STREAM.MSG.GET.S", {"last_by_subj": "a.k"})).get("message")

    assert b"Nats-TTL: 60\r\n" in b64decode((await eventually(stored))["hdrs"])


async def test_an_interest_stream_republishes_only_what_it_stores(server):
    client, republish = await server.raw(), {"src": "a.>", "dest": "out.>"}
    await create(client, "S", subjects=["a.>"], retention="interest", republish=republish)
    out = await client.sub("out.>")
    await client.request("a.wanted", "no consumer")
    config = {"durable_name": "c", "ack_policy": "explicit", "filter_subject": "a.wanted"}
    await client.api("CONSUMER.CREATE.S.c", {"stream_name": "S", "config": config})
    await client.request("a.other", "no match")
    await client.request("a.wanted", "stored")
    assert (await client.next_msg(out)).data == b"stored"


async def test_a_stored_message_is_not_republished_as_an_ack_or_an_advisory(server):
    client = await server.raw()
    await create(client, "S", subjects=["a.>"], republish={"src": "a.>", "dest": "$JS.>"})
    out = await client.sub("$JS.*.x")
    for token in ("ACK", "EVENT", "mine"):
        await client.request(f"a.{token}.x")
    assert (await client.next_msg(out)).subject == "$JS.mine.x"


async def test_only_the_info_of_a_source_has_its_sequence(server):
    client = await server.raw()
    await create(client, "O", subjects=["a.>"])
    await create(client, "M", **copying("mirror"))
    await client.request("a.k")
    await state_at(client, "M", 1)
    assert (await client.api("STREAM.INFO.M"))["mirror"].keys() == {"name", "lag", "active"}


@pytest.mark.parametrize("kind", ["mirror", "sources"])
async def test_a_start_time_spelled_differently_changes_nothing(server, kind):
    client = await server.raw()
    await create(client, "O", subjects=["a.>"])
    await client.request("a.k")
    await create(client, "S", **copying(kind, opt_start_time="2020-01-01T00:00:00.000Z"))
    await state_at(client, "S", 1)
    respelled = copying(kind, opt_start_time="2020-01-01T00:00:00Z")
    await create(client, "S", **respelled)
    assert "error" not in await client.api("STREAM.UPDATE.S", {"name": "S", **respelled})
    await client.request("a.last")
    assert (await state_at(client, "S", 2))["subjects"] == {"a.k": 1, "a.last": 1}


async def test_a_consumers_times_spelled_differently_change_nothing(server):
    client = await server.raw()
    await create(client, "S")
    for fraction, action in ((".000", "create"), ("", "create"), (".0", "update")):
        config = {
            "durable_name": "c",
            "deliver_policy": "by_start_time",
            "opt_start_time": f"2020-01-01T00:00:00{fraction}Z",
            "pause_until": f"2100-01-01T00:00:00{fraction}Z",
        }
        request = {"stream_name": "S", "config": config, "action": action}
        assert "error" not in await client.api("CONSUMER.CREATE.S.c", request)
