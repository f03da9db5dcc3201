"""An append is stored once or not at all, and its caller is told which, on both servers."""

import asyncio
import copy
from contextlib import suppress

import pytest
from nats.js.api import StreamSource, SubjectTransform

from jetray.client import (
    Appended,
    Conflict,
    Event,
    OutcomeUnknown,
    Refused,
    Stream,
    Unavailable,
    api,
    appending,
)
from tests.client.rig import events
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="package")

ACK, COMMIT = b'"batch":', b"Nats-Batch-Commit"
NEW = {"aggregate": "s.1.*", "expected_version": 0}
either_way = pytest.mark.parametrize("expecting", [NEW, {}], ids=["versioned", "unversioned"])


async def lose_ack(rig, append):
    """Starts an append, and returns its task and its link once the ack is held in the proxy."""
    held = rig.proxy.at("down", ACK)
    task = asyncio.create_task(append)
    return task, await held


async def test_a_stale_version_of_a_wildcard_is_a_conflict_that_names_the_actual_one(rig):
    stream = await rig.create()
    assert await stream.append(events("a", "b"), **NEW) == Appended(2)
    await stream.append(events("other", order=2))
    with pytest.raises(Conflict, match=r"'s.1.\*' is at version 2, not 1") as raised:
        await stream.append(events("c", "d"), aggregate="s.1.*", expected_version=1)
    conflict = copy.copy(raised.value)
    assert (conflict.aggregate, conflict.expected, conflict.actual) == ("s.1.*", 1, 2)
    assert await stream.append(events("c"), aggregate="s.1.*", expected_version=2) == Appended(4)
    assert await rig.stored() == ["a", "b", "other", "c"]
    assert (await stream.version("s.1.*"), await stream.version("s.3.*")) == (4, 0)


async def test_the_aggregate_is_by_default_the_subject_of_the_events(rig):
    stream = await rig.create()
    await stream.append(events("b"))
    assert await stream.append(events("a", "a"), expected_version=0) == Appended(3)
    with pytest.raises(Conflict):
        await stream.append(events("a"), expected_version=0)


async def test_of_racing_writers_exactly_one_wins(rig):
    stream = await rig.create()
    appends = [stream.append(events("a", "b"), **NEW) for _ in range(20)]
    outcomes = await asyncio.gather(*appends, return_exceptions=True)
    assert sorted(type(each).__name__ for each in outcomes) == ["Appended", *["Conflict"] * 19]
    assert await rig.stored() == ["a", "b"]


@either_way
@pytest.mark.parametrize("names", [["a"], ["a", "b", "c"]], ids=["one", "three"])
async def test_a_lost_ack_is_success_even_after_another_writer(rig, impatient, expecting, names):
    direct, stream = await rig.create(), await rig.proxied()
    task, link = await lose_ack(rig, stream.append(events(*names), **expecting))
    await direct.append(events("later"))
    link.lose("down")
    assert await task == Appended(len(names), duplicate=True)
    assert await rig.stored() == [*names, "later"]


@either_way
async def test_a_try_that_arrives_after_its_retry_is_not_stored(rig, impatient, expecting):
    await rig.create()
    stream, held = await rig.proxied(), rig.proxy.at("up", COMMIT)
    task = asyncio.create_task(stream.append(events("a", "b"), **expecting))
    (link := await held).cut_client()
    assert (await task).version == 2
    link.hold("down")
    link.release("up")
    await eventually(lambda: b'"stream"' in link.held["down"])
    assert await rig.stored() == ["a", "b"]


async def test_a_lost_try_that_another_writer_overtook_is_a_conflict(rig, impatient):
    direct, stream = await rig.create(), await rig.proxied()
    held = rig.proxy.at("up", COMMIT)
    task = asyncio.create_task(stream.append(events("a", "b"), **NEW))
    link = await held
    await direct.append(events("x", "y"))
    link.cut_client()
    with pytest.raises(Conflict, match="at version 2"):
        await task
    assert await rig.stored() == ["x", "y"]


async def outlast_window(rig):
    """Waits until the stream has forgotten every id so far."""
    headers = {"Nats-Msg-Id": "clock"}
    await rig.js.publish("s.clock", headers=headers)

    async def is_forgotten():
        return not (await rig.js.publish("s.clock", headers=headers)).duplicate

    await eventually(is_forgotten)
    await rig.js.purge_stream("S", subject="s.clock")


async def test_past_the_window_a_version_still_finds_the_stored_batch(rig, impatient):
    await rig.create(duplicate_window=0.1)
    stream = await rig.proxied()
    task, link = await lose_ack(rig, stream.append(events("a", "b"), **NEW))
    await rig.js.publish("s.1.later", b"later")
    await outlast_window(rig)
    link.cut_client()
    assert await task == Appended(2, duplicate=True)
    assert await rig.stored() == ["a", "b", "later"]


async def test_past_the_window_an_unversioned_append_is_never_sent_again(rig, impatient):
    await rig.create(duplicate_window=0.1)
    stream = await rig.proxied()
    task, link = await lose_ack(rig, stream.append(events("a", "b")))
    await outlast_window(rig)
    link.cut_client()
    with pytest.raises(OutcomeUnknown, match=r"duplicate_window of stream S, 0\.1 s") as raised:
        await task
    with pytest.raises(OutcomeUnknown):
        await stream.append(events("a", "b"), id=raised.value.id)
    assert await rig.stored() == ["a", "b"]


async def test_a_version_is_no_guard_where_the_events_may_have_been_removed(rig, impatient):
    direct, stream = await rig.create(duplicate_window=0.1, max_msgs=2), await rig.proxied()
    task, link = await lose_ack(rig, stream.append(events("a", "b"), **NEW))
    for _ in range(2):
        await rig.js.publish("s.2.x")
    await outlast_window(rig)
    link.cut_client()
    with pytest.raises(OutcomeUnknown):
        await task
    assert await direct.version("s.1.*") == 0


async def test_a_stored_batch_whose_aggregate_was_purged_is_no_conflict(rig, impatient):
    direct, stream = await rig.create(duplicate_window=0.1), await rig.proxied()
    await direct.append(events("a"))
    task, link = await lose_ack(rig, stream.append(events("a"), expected_version=1))
    await rig.js.purge_stream("S")
    await outlast_window(rig)
    link.cut_client()
    with pytest.raises(OutcomeUnknown, match="may have lost them"):
        await task


async def test_a_retry_that_is_held_up_past_the_window_is_not_committed(
    rig, impatient, monkeypatch
):
    monkeypatch.setattr(appending, "BATCH_IDLE_S", 0.0)
    monkeypatch.setattr(api.Tries, "missed_reply", lambda tries: setattr(tries, "_wait_s", 10))
    await rig.create(duplicate_window=0.25)
    stream = await rig.proxied()
    task, link = await lose_ack(rig, stream.append(events("a", "b")))
    held = rig.proxy.at("up", b"Nats-Batch-Id")
    link.lose("down")
    await asyncio.wait([held, task], return_when=asyncio.FIRST_COMPLETED)
    await outlast_window(rig)
    if held.done():  # unless a busy machine has used up the window before the retry
        link.release("up")
    with suppress(OutcomeUnknown):
        await task
    assert await rig.stored() == ["a", "b"]


async def test_without_a_window_only_a_version_makes_a_retry_safe(rig, impatient):
    await rig.create("ORIGIN", subjects=["origin"])
    direct, stream = await rig.create(sources=[StreamSource("ORIGIN")]), await rig.proxied()
    assert not (await rig.js.stream_info("S")).config.duplicate_window
    with pytest.raises(Refused, match="duplicate_window of 0"):
        await direct.append(events("a"), id="mine")
    task, link = await lose_ack(rig, stream.append(events("a", "b"), **NEW))
    link.lose("down")
    assert await task == Appended(2, duplicate=True)
    task, link = await lose_ack(rig, stream.append(events("c")))
    link.lose("down")
    with pytest.raises(OutcomeUnknown):
        await task
    assert await rig.stored() == ["a", "b", "c"]


@either_way
async def test_the_id_of_an_unknown_outcome_settles_it_later(rig, expecting):
    direct, stream = await rig.create(), await rig.proxied()
    with pytest.raises(Conflict):  # which has it fetch the stream's config, in its own time
        await stream.append(events("a"), expected_version=1)
    stream._api.timeout_s = 0.05
    task, _ = await lose_ack(rig, stream.append(events("a", "b"), **expecting))
    with pytest.raises(OutcomeUnknown, match="repeat the append with id=") as raised:
        await task
    again = await direct.append(events("a", "b"), **expecting, id=raised.value.id)
    assert again == Appended(2, duplicate=True)
    assert await rig.stored() == ["a", "b"]


async def test_a_cancelled_append_can_be_repeated_with_its_id(rig):
    direct, stream = await rig.create(), await rig.proxied()
    task, _ = await lose_ack(rig, stream.append(events("a", "b"), **NEW, id="command"))
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert await direct.append(events("a", "b"), **NEW, id="command") == Appended(2, True)
    decided_again = {"aggregate": "s.1.*", "expected_version": 2, "id": "command"}
    assert await direct.append(events("b"), **decided_again) == Appended(2, True)
    assert await rig.stored() == ["a", "b"]


async def test_an_id_of_another_aggregate_is_refused(rig):
    stream = await rig.create()
    await stream.append(events("a"), **NEW, id="command")
    with pytest.raises(Refused, match=r"belongs to an append to 's\.1\.a'"):
        await stream.append(events("b", order=2), expected_version=0, id="command")
    assert await rig.stored() == ["a"]


async def test_a_version_is_refused_for_a_subject_that_the_stream_transforms(rig):
    stream = await rig.create(subject_transform=SubjectTransform(src="s.1.*", dest="t"))
    assert await stream.append(events("a", order=2), expected_version=0) == Appended(1)
    with pytest.raises(Refused, match=r"subject_transform for 's\.1\.b'"):
        await stream.append(events("b"), **NEW)
    assert await rig.stored() == ["a"]


async def test_the_replies_of_another_subscriber_are_not_taken_for_acks(rig):
    async def reply(message):
        if message.reply:
            await rig.client.publish(message.reply, b'{"count": 1}')

    stream = await rig.create(storage="file")
    await rig.client.subscribe("s.>", cb=reply)
    assert (await stream.append(events("a", "b"))).version == 2
    assert (await stream.ingest(events("c", "d", "e"))).count == 3
    assert await rig.stored() == list("abcde")


async def test_a_conflict_does_not_use_up_an_id(rig):
    stream = await rig.create(allow_rollup_hdrs=True)
    await stream.append(events("a"))
    with pytest.raises(Conflict):
        await stream.append(events("a"), **NEW, id="command")
    assert await stream.append(events("a"), expected_version=1, id="command") == Appended(2)
    assert await rig.stored() == ["a", "a"]


async def test_an_append_that_never_had_a_connection_is_not_sent_later(rig):
    await rig.create()
    stream = await rig.proxied(timeout_s=0.05)
    rig.proxy.is_down = True
    rig.proxy.links[0].cut_client()
    await eventually(lambda: rig.proxied_client.is_reconnecting)
    with pytest.raises(Unavailable, match="the connection is down"):
        await stream.append(events("a"))
    rig.proxy.is_down = False
    await eventually(lambda: rig.proxied_client.is_connected)
    assert await Stream(rig.proxied_client, "S").append(events("b")) == Appended(1)
    await rig.proxied_client.close()
    with pytest.raises(Unavailable, match="closed"):
        await stream.append(events("c"))


async def test_a_refusal_names_its_cause_and_stores_nothing(rig):
    async def refused(stream, batch, text):
        with pytest.raises(Refused, match=text):
            await stream.append(batch)

    await refused(Stream(rig.client, "S"), events("a"), "stream S: stream not found. Create it")
    stream = await rig.create(max_msg_size=500)
    plain = await rig.create("PLAIN", subjects=["plain"], allow_atomic=False)
    await refused(plain, [Event("plain")] * 2, "nats stream edit PLAIN --allow-batch")
    await refused(plain, events("a"), "Another stream stores that subject")
    await refused(stream, [Event("typo")], r"does not store 'typo': its subjects are \['s.>'\]")
    await refused(stream, [Event("typo"), *events("a")], "does not store 'typo'")
    await refused(stream, [*events("a"), Event("s.big", bytes(600)), *events("b")], "max_msg_size")
    await refused(stream, events("a") * 1001, "too large: 1000. Append fewer")
    assert await rig.stored() == []


@pytest.mark.parametrize("place", [0, 1])
async def test_a_missing_permission_is_named(rig, place):
    await rig.create()
    batch = events("a")
    batch.insert(place, Event("s.secret.X"))
    with pytest.raises(Refused, match=r"may not publish to 's\.secret\.X'"):
        await (await rig.limited()).append(batch)
    assert await rig.stored() == []


@pytest.mark.parametrize("ending", [Unavailable, asyncio.CancelledError])
async def test_a_socket_that_takes_no_data_does_not_hang_an_append(rig, ending):
    await rig.create()
    stream = await rig.proxied(timeout_s=0.05 if ending is Unavailable else 60)
    rig.proxy.is_reading.clear()
    task = asyncio.create_task(stream.append([Event("s.a", bytes(1_000_000))] * 100))
    if ending is asyncio.CancelledError:
        await eventually(lambda: rig.proxied_client.stats["out_msgs"] >= 3)
        task.cancel()
    with pytest.raises(ending):
        await task
    rig.proxy.is_reading.set()
    assert await Stream(rig.proxied_client, "S").version("s.a") == 0
