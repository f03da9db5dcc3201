"""`jetray group replay` through real gateways, as its user runs it."""

import asyncio

import pytest
from click.testing import CliRunner
from nats.js.api import SubjectTransform

from jetray.cli.main import main
from tests.e2e.consumers.test_groups import terminate
from tests.support.waiting import eventually

DEAD_LETTER = {"jetray.dead_letter": "dead.s"}


@pytest.fixture
async def broker(jetray_server):
    """JetStream with the stream DEAD, and a function that runs `jetray` against it."""
    js = (await jetray_server.connect()).jetstream()
    await js.add_stream(name="DEAD", subjects=["dead.>"])

    async def cli(command, exit_code=0):
        arguments = [*command.split(), "-s", jetray_server.urls[0]]
        result = await asyncio.to_thread(CliRunner().invoke, main, arguments)
        assert result.exit_code == exit_code, result.output
        return result.output

    return js, cli


async def member_of(js, stream="S", key=None):
    metadata = DEAD_LETTER | ({"jetray.group.key": key} if key else {})
    await js.add_consumer(stream, durable_name="G", metadata=metadata)
    return await js.pull_subscribe_bind("G", stream)


async def count_of(js, stream):
    return (await js.stream_info(stream)).state.messages


async def no_dead_letters(js):
    async def none():
        return await count_of(js, "DEAD") == 0

    await eventually(none)


async def dead_letter_error(js):
    async def shown():
        info = await js._api_request("$JS.API.CONSUMER.INFO.S.G")
        return info.get("jetray", {}).get("dead_letter_error")

    await eventually(shown)
    return await shown()


@pytest.mark.parametrize("key", [None, "subject"])
async def test_replay_leaves_an_aggregates_events_as_they_were(broker, key):
    js, cli = broker
    await js.add_stream(name="S", subjects=["account.*"])
    for amount in (b"+100", b"+50", b"-10"):
        await js.publish("account.1", amount)
    member = await member_of(js, key=key)
    await (await member.fetch(1))[0].ack_sync()
    await terminate(member)
    await (await member.fetch(1))[0].ack_sync()

    assert "queued for delivery: 1" in await cli("group replay S G")
    assert "unfinished replays" in await cli("group replay S G --republish", exit_code=1)
    (again,) = await member.fetch(1)
    assert (again.data, again.metadata.sequence.stream) == (b"+50", 2)
    assert again.headers["Jetray-Replay"] == "true"
    await again.ack_sync()
    await no_dead_letters(js)
    events = await (await js.pull_subscribe("account.*")).fetch(3)
    assert (sum(int(each.data) for each in events), await count_of(js, "S")) == (140, 3)


async def test_replay_leaves_a_buckets_newer_value(broker):
    js, cli = broker
    bucket = await js.create_key_value(bucket="B")
    member = await member_of(js, "KV_B")
    await bucket.put("k", b"old")
    await terminate(member)
    await bucket.put("k", b"new")
    await (await member.fetch(1))[0].ack_sync()
    await cli("group replay KV_B G")
    assert [each.data for each in await member.fetch(1)] == [b"old"]
    assert (await bucket.get("k")).value == b"new"


@pytest.mark.parametrize("option", ["", "--republish"])
@pytest.mark.parametrize(("listens", "stores"), [("a.>", "a.eu.>"), ("a.*", "a.eu.$1")])
async def test_subject_is_transformed_once(broker, option, listens, stores):
    js, cli = broker
    await js.add_stream(
        name="S", subjects=[listens], subject_transform=SubjectTransform(listens, stores)
    )
    member = await member_of(js, key="subject")
    await js.publish("a.k", b"job")
    await terminate(member)
    await cli(f"group replay S G {option}")
    (again,) = await member.fetch(1)
    assert (again.subject, again.data) == ("a.eu.k", b"job")


async def test_dead_letters_are_found_behind_their_streams_transform(broker):
    js, cli = broker
    transform = SubjectTransform(src="dead.>", dest="kept.>")
    await js.update_stream(name="DEAD", subjects=["dead.>"], subject_transform=transform)
    await js.add_stream(name="S", subjects=["s"])
    await js.publish("s", b"job")
    await terminate(await member_of(js))
    assert "queued for delivery: 1" in await cli("group replay S G")


@pytest.mark.parametrize("option", ["", "--republish"])
async def test_replay_is_refused_if_its_dead_letters_could_never_be_deleted(broker, option):
    js, cli = broker
    await js.update_stream(name="DEAD", subjects=["dead.>"], deny_delete=True)
    await js.add_stream(name="S", subjects=["s"], retention="workqueue")
    await js.publish("s", b"job")
    await terminate(await member_of(js))
    assert "does not permit deletes" in await cli(f"group replay S G {option}", exit_code=1)
    assert (await count_of(js, "S"), await count_of(js, "DEAD")) == (0, 1)


async def test_dead_letters_of_a_deleted_stream_can_only_be_republished(broker):
    js, cli = broker
    await js.add_stream(name="S", subjects=["s"])
    await js.publish("s", b"job")
    await terminate(await member_of(js))
    await js.delete_stream("S")
    await js.add_stream(name="S", subjects=["other"])
    member = await member_of(js)
    assert "left in their stream: 1" in await cli("group replay S G", exit_code=1)
    assert "does not listen to s" in await cli("group replay S G --republish", exit_code=1)
    await js.update_stream(name="S", subjects=["s"])
    await cli("group replay S G --republish")
    assert [each.data for each in await member.fetch(1)] == [b"job"]


@pytest.mark.parametrize("key", [None, "subject"])
async def test_replays_in_flight_at_a_backup_are_still_dead_letters(broker, tmp_path, key):
    js, cli = broker
    await js.add_stream(name="S", subjects=["s"], retention="workqueue")
    member = await member_of(js, key=key)
    for body in (b"delivered", b"waiting"):
        await js.publish("s", body)
        await terminate(member)
    await cli("group replay S G")
    await member.fetch(1)
    await cli(f"backup create S {tmp_path}/s")
    await js.delete_stream("S")
    await cli(f"backup restore {tmp_path}/s")

    assert "queued for delivery: 2" in await cli("group replay S G")
    for body in (b"delivered", b"waiting"):
        (again,) = await member.fetch(1)
        assert again.data == body
        await again.ack_sync()
    await no_dead_letters(js)


async def test_message_is_kept_until_its_dead_letter_would_be(broker):
    js, _ = broker
    await js.update_stream(name="DEAD", subjects=["dead.>"], retention="interest")
    await js.add_consumer("DEAD", durable_name="OTHER", filter_subject="dead.other")
    await js.add_stream(name="S", subjects=["s"], retention="workqueue")
    await js.publish("s", b"job")
    await (await (await member_of(js)).fetch(1))[0].term()
    assert "no consumer for dead.s" in await dead_letter_error(js)
    assert (await count_of(js, "S"), await count_of(js, "DEAD")) == (1, 0)

    async def moved():
        return (await count_of(js, "S"), await count_of(js, "DEAD")) == (0, 1)

    await js.add_consumer("DEAD", durable_name="AUDIT")
    await eventually(moved)


async def test_message_is_kept_if_its_dead_letter_alone_is_over_max_bytes(broker):
    js, _ = broker
    await js.update_stream(name="DEAD", subjects=["dead.>"], max_bytes=1000)
    await js.add_stream(name="S", subjects=["s"], retention="workqueue")
    member = await member_of(js)
    await js.publish("s", b"small")
    await terminate(member)
    await js.publish("s", bytes(900))
    await (await member.fetch(1))[0].term()
    assert "larger than the max_bytes of stream DEAD" in await dead_letter_error(js)
    assert (await count_of(js, "S"), await count_of(js, "DEAD")) == (1, 1)


async def test_dead_letter_is_not_republished_to_a_stream_that_would_drop_it(broker):
    js, cli = broker
    await js.add_stream(name="S", subjects=["s.*"], retention="interest")
    member = await member_of(js)
    await js.publish("s.a", b"job")
    await terminate(member)
    await js.add_consumer("S", durable_name="G", metadata=DEAD_LETTER, filter_subject="s.b")
    assert "no consumer for s.a" in await cli("group replay S G --republish", exit_code=1)
    assert "left in their stream: 1" in await cli("group replay S G", exit_code=1)
    assert await count_of(js, "DEAD") == 1
