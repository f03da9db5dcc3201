"""A read gives each message once and in order, up to a fixed end, and leaves nothing behind."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from jetray.client import Event, Refused, Stream, reading
from tests.client.rig import events, numbered
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="package")


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(reading, "PAGE_MESSAGES", 20)


async def filled(rig, count=100, **config):
    stream = await rig.create(**config)
    await stream.append(numbered(count))
    return stream


async def sequences(stream, *arguments, **options):
    return [event.sequence async for event in stream.read(*arguments, **options)]


async def has_no_consumer(rig):
    return (await rig.state()).consumer_count == 0


async def test_an_event_is_the_same_from_a_get_and_from_a_page(rig):
    stream, headers = await rig.create(), {"Status": "404", "Note": "é: ü"}
    await stream.append([Event("s.é", b"", headers)] * 12, expected_version=0, id="mine")
    read = [event async for event in stream.read("s.é")]
    assert [(event.subject, event.data) for event in read] == [("s.é", b"")] * 12
    assert [event.headers for event in read] == [*[headers] * 11, headers | {"Nats-Msg-Id": "mine"}]
    assert abs(read[0].time - datetime.now(UTC)) < timedelta(minutes=5)
    assert [event async for event in stream.read("s.é", after=10)] == read[10:]


@pytest.mark.parametrize(
    ("subject", "block", "expected"),
    [
        (b"s.\xff", b"NATS/1.0\r\n\r\n", ("s.\ufffd", {})),
        (b"s.a", b"junk", ("s.a", {})),
        (
            b"s.a",
            b"NATS/1.0 503\r\nA: 1\r\nA: \xff\r\nB C: 2\r\n\r\n",
            ("s.a", {"A": "\ufffd", "B C": "2"}),
        ),
    ],
    ids=["subject", "block", "fields"],
)
async def test_what_nats_py_cannot_decode_is_the_same_from_a_get_and_from_a_page(
    rig, subject, block, expected
):
    await rig.create()
    stream = await rig.proxied(timeout_s=20)
    frame = b"HPUB %b %d %d\r\n%b\r\n" % (subject, len(block), len(block), block)
    rig.proxy.links[0].writers["up"].write(frame * 9)

    async def is_stored():
        return (await rig.state()).messages == 9

    await eventually(is_stored)
    assert [(event.subject, event.headers) async for event in stream.read()] == [expected] * 9


async def test_a_filter_and_a_start_select_the_messages(rig):
    stream = await filled(rig, 300)
    assert await sequences(stream) == list(range(1, 301))
    assert await sequences(stream, "s.2.*", after=10) == list(range(17, 301, 7))
    assert await sequences(stream, "s.none") == await sequences(stream, after=300) == []
    assert await has_no_consumer(rig)


async def test_a_read_asks_for_its_first_and_its_last_message_at_once(rig):
    await filled(rig, 3)
    replied, asked = rig.proxy.at("down", b'"message"'), rig.proxy.at("up", b"next_by_subj")
    task = asyncio.create_task(sequences(await rig.proxied(), "s.>"))
    link, _ = await asyncio.gather(replied, asked)
    link.release("up")
    link.release("down")
    assert await task == [1, 2, 3]


async def test_a_long_read_takes_few_requests(rig):
    stream = await filled(rig, 1000)
    before = rig.client.stats["out_msgs"]
    assert len(await sequences(stream)) == 1000
    assert rig.client.stats["out_msgs"] - before < 200


async def test_the_end_is_fixed_though_messages_come_and_go(rig):
    stream, seen = await filled(rig), []
    async for event in stream.read("s.*.x"):
        seen.append(event.sequence)
        if event.sequence == 1:
            await stream.append(numbered(50))
            await rig.js.delete_msg("S", 100)
    assert seen == list(range(1, 100))


async def test_a_stream_whose_newest_message_was_deleted_is_read(rig):
    stream = await filled(rig, 30)
    await rig.js.delete_msg("S", 30)
    assert await sequences(stream) == await sequences(stream, "s.>") == list(range(1, 30))


async def test_a_page_is_bounded_in_bytes_and_a_larger_message_still_comes(rig, monkeypatch):
    monkeypatch.setattr(reading, "PAGE_BYTES", 3000)
    stream = await rig.create()
    await stream.append(Event("s.a", bytes(5000 if n == 20 else 1000)) for n in range(40))
    before, seen = rig.client.stats["in_bytes"], []
    async for event in stream.read():
        seen.append(event.sequence)
        if event.sequence == 7:
            assert rig.client.stats["in_bytes"] - before < 20_000
    assert seen == list(range(1, 41))


async def test_a_break_or_a_cancel_deletes_the_consumer(rig, monkeypatch):
    monkeypatch.setattr(reading, "CONSUMER_IDLE_S", 300)
    stream = await filled(rig)
    async for event in stream.read():
        if event.sequence == 10:
            assert not await has_no_consumer(rig)
            break
    await eventually(lambda: has_no_consumer(rig))

    proxied = await rig.proxied()
    for text in (b"consumer_create_response", b"$JS.ACK"):
        held = rig.proxy.at("down", text)
        task = asyncio.create_task(sequences(proxied))
        link = await held
        task.cancel()
        link.release("down")
        with pytest.raises(asyncio.CancelledError):
            await task
        assert await has_no_consumer(rig)


@pytest.mark.parametrize("fault", ["cut", "gap"])
async def test_a_fault_in_the_middle_of_a_page_skips_and_repeats_nothing(rig, impatient, fault):
    await filled(rig)
    held = rig.proxy.at("down", b"\r\n\r\n33\r\n")
    task = asyncio.create_task(sequences(await rig.proxied()))
    link = await held
    link.cut_client() if fault == "cut" else link.lose("down")
    assert await task == list(range(1, 101))


async def test_a_reader_that_outlasts_its_consumer_goes_on(rig, impatient):
    stream, seen = await filled(rig), []
    async for event in stream.read():
        seen.append(event.sequence)
        if event.sequence == 10:
            [consumer] = await rig.js.consumers_info("S")
            await rig.js.delete_consumer("S", consumer.name)
    assert seen == list(range(1, 101))


async def test_a_read_needs_no_consumer_and_removes_no_message(rig):
    stream = await filled(rig, 30, retention="workqueue")
    assert await sequences(stream) == await sequences(await rig.limited()) == list(range(1, 31))


@pytest.mark.parametrize("subject", [">", "s.1.*"])
async def test_a_read_never_mixes_a_stream_with_its_successor(rig, subject):
    stream = await rig.create()
    await stream.append(events(*"aaaa"))
    reader = stream.read(subject)
    await anext(reader)
    await rig.js.delete_stream("S")
    await (await rig.create()).append(events(*"bbbb"))
    with pytest.raises(Refused, match="deleted and created again"):
        await anext(reader)


async def test_a_missing_stream_is_not_an_empty_one(rig):
    with pytest.raises(Refused, match="stream not found"):
        await sequences(Stream(rig.client, "S"), "s.1.*")
    stream = await rig.create()
    assert await sequences(stream) == []
    await stream.append(events("a", "b", "c"))
    with pytest.raises(Refused, match="stream not found"):
        async for _ in stream.read():
            await rig.js.delete_stream("S")
