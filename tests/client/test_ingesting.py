"""An ingest stores a prefix of its events, and says how long that is."""

import asyncio

import pytest

from jetray.client import Event, Ingested, IngestFailed, Refused, Stream, ingesting
from tests.client.rig import numbered
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="package")


def texts(count):
    return [str(n) for n in range(count)]


async def slowly(events):
    for event in events:
        if isinstance(event, Exception):
            raise event
        yield event


def quickly(events):
    for event in events:
        if isinstance(event, Exception):
            raise event
        yield event


sources = pytest.mark.parametrize("source", [quickly, slowly], ids=["sync", "async"])


@sources
async def test_events_are_stored_in_order_across_chunks(rig, monkeypatch, source):
    monkeypatch.setattr(ingesting, "CHUNK_EVENTS", 100)
    monkeypatch.setattr(ingesting, "ACK_EVERY", 10)
    stream = await rig.create()
    assert await stream.ingest(source([])) == Ingested(0, 0)
    assert await stream.ingest(source(numbered(301))) == Ingested(301, 301)
    assert await rig.stored() == texts(301)


async def test_a_source_that_stalls_has_its_events_stored_meanwhile(rig):
    stream, has_ended = await rig.create(), []

    async def source():
        try:
            yield numbered(1)[0]
            await asyncio.Future()
        finally:
            has_ended.append(True)

    task = asyncio.create_task(stream.ingest(source()))
    await eventually(rig.stored)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert has_ended


@sources
@pytest.mark.parametrize("bad", [OSError("no disk"), Event("s.*")], ids=["raises", "wildcard"])
async def test_a_failing_source_keeps_what_came_before(rig, source, bad):
    stream = await rig.create()
    with pytest.raises(IngestFailed, match="stopped with 5 stored: ") as raised:
        await stream.ingest(source([*numbered(5), bad, *numbered(5)]))
    assert isinstance(raised.value.__cause__, OSError | ValueError)
    assert await rig.stored() == texts(5)


async def test_ids_make_a_repeat_harmless(rig):
    stream = await rig.create()
    events = [Event("s.a", b"%d" % n, {"Nats-Msg-Id": str(n)}) for n in range(30)]
    await stream.ingest(events[:20])
    assert await stream.ingest(events) == Ingested(30, 30)
    assert (await stream.ingest(events)).count == 30
    assert await rig.stored() == texts(30)


@pytest.mark.parametrize(
    ("bad", "text"),
    [
        (Event("s.big", bytes(600)), "max_msg_size"),
        (Event("typo"), "does not store 'typo'"),
        (Event("other"), "does not store 'other'|Another stream"),
        (Event("s.secret.a"), "may not publish to 's.secret.a'"),
    ],
    ids=["large", "no stream", "other stream", "denied"],
)
async def test_a_refused_event_ends_it_exactly_there(rig, bad, text):
    await rig.create(max_msg_size=500)
    await rig.create("OTHER", subjects=["other"])
    stream, stored = await rig.limited(), []
    for place in 0, 5, 9:
        events = numbered(10)
        events[place] = bad
        with pytest.raises(IngestFailed, match=text) as raised:
            await stream.ingest(events)
        assert (raised.value.stored, raised.value.uncertain) == (place, 0)
        stored += texts(place)
        assert await rig.stored() == stored


async def test_a_full_stream_a_missing_one_and_a_missing_setting_are_named(rig):
    with pytest.raises(IngestFailed, match="0 stored: stream S: stream not found"):
        await Stream(rig.client, "S").ingest(numbered(3))
    plain = await rig.create("PLAIN", subjects=["plain"], allow_batched=False)
    with pytest.raises(IngestFailed, match=r"0 stored: .* --allow-fast"):
        await plain.ingest([Event("plain")] * 3)
    stream = await rig.create(max_msgs=20, discard="new")
    with pytest.raises(IngestFailed, match=r"20 stored: .*maximum messages") as raised:
        await stream.ingest(numbered(50))
    assert isinstance(raised.value.__cause__, Refused)


async def test_the_client_waits_for_acks_and_asks_for_those_that_are_lost(
    rig, impatient, monkeypatch
):
    monkeypatch.setattr(ingesting, "ACK_EVERY", 10)
    await rig.create()
    held, pinged = rig.proxy.at("down", b'"seq":10,'), rig.proxy.at("up", b".31.4.$FI")
    task = asyncio.create_task((await rig.proxied()).ingest(numbered(200)))
    link = await held
    await pinged
    assert (await rig.state()).messages <= 31
    link.lose("down")
    link.release("up")
    assert await task == Ingested(200, 200)
    assert await rig.stored() == texts(200)


async def test_a_gap_ends_it_and_the_rest_can_follow(rig, impatient):
    stream, events = await rig.create(), numbered(100)
    held = rig.proxy.at("up", b".41.1.$FI")
    task = asyncio.create_task((await rig.proxied()).ingest(events))
    (await held).cut_client()
    with pytest.raises(IngestFailed, match=r"40 stored: .*did not reach the stream") as raised:
        await task
    await stream.ingest(events[raised.value.stored :])
    assert await rig.stored() == texts(100)


async def test_without_the_last_ack_the_unconfirmed_events_are_uncertain(
    rig, impatient, monkeypatch
):
    monkeypatch.setattr(ingesting, "ACK_EVERY", 10)
    await rig.create()
    held = rig.proxy.at("down", b'"count":')
    task = asyncio.create_task((await rig.proxied()).ingest(numbered(25)))
    (await held).lose("down")
    with pytest.raises(IngestFailed, match="20 stored, and perhaps up to 5 more"):
        await task
    assert await rig.stored() == texts(25)
