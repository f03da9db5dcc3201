"""Traffic between clients and the leaders of streams and consumers."""

import pytest

from jetray.gateway.cluster import pull_inboxes
from jetray.gateway.limits import TURN_DELIVERIES
from jetray.wire.gateway import (
    Acks,
    CancelPulls,
    Deliveries,
    FlowAck,
    FlowProbe,
    InboxesInUse,
    LeaderClaims,
    ListInboxes,
    MultiDeliveries,
    Publishes,
    Pulls,
    PushInterestUpdate,
    Replies,
    Undelivered,
    WatchPushInterest,
)
from tests.gateway.rig import ACCOUNT, Rig
from tests.support.waiting import eventually

NEXT = b"$JS.API.CONSUMER.MSG.NEXT.S.C"
ACK = b"$JS.ACK.S.C.1.1.1.1.0"


@pytest.fixture
async def rig():
    async with Rig(window_bytes=10_000) as rig:
        yield rig


async def leader_of(client, subject, *replicas):
    await client.pub(subject)
    await client.flush()
    return [replica for replica in replicas if replica.drain()]


async def fill_window(rig, stream):
    """Returns a publisher that is held back, and the mark that would free it."""
    client = await rig.raw()
    await client.pub("a", b"x" * 10_000)
    _, probe = await stream.next(), await stream.next()
    await client.pub("a", b"held", reply="inbox")
    await eventually(lambda: rig.running[0].status().paused_connections)
    return client, probe.mark


async def test_one_read_makes_one_envelope_for_each_stream_and_reaches_subscribers_too(rig):
    one, other, client = rig.stream("ONE", "a.*", "c"), rig.stream("OTHER", "b"), await rig.raw()
    await client.sub("a.2")
    await client.send(
        b"PUB a.1 r 1\r\n1\r\nPUB b 1\r\n2\r\nHPUB a.2 1 2\r\nh3\r\nPUB x 0\r\n\r\nPUB c 1\r\n4\r\n"
    )
    assert [message.data for message in await client.received()] == [b"3"]
    columns = [b"a.1", b"a.2", b"c"], [b"r", b"", b""], [b"", b"h", b""], [b"1", b"3", b"4"]
    assert one.drain() == [Publishes(*columns)]
    assert other.drain() == [Publishes([b"b"], [b""], [b""], [b"2"])]


async def test_without_a_leader_a_publish_gets_503(rig):
    stream, client = rig.stream("S", "a"), await rig.raw()
    stream.withdraw()
    assert (await client.request("a")).status == "503"


async def test_the_claim_with_the_higher_term_holds_whichever_came_first(rig):
    new, old = rig.stream("S", "a", node="n1", term=2), rig.stream("S", "a", node="n2", term=1)
    client = await rig.raw()
    assert await leader_of(client, "a", old, new) == [new]
    old.withdraw()
    assert await leader_of(client, "a", old, new) == [new]


async def test_a_recreated_stream_is_not_displaced_by_a_stale_claim_to_its_name(rig):
    new = rig.stream("S", "a", group="new", revision=9, term=1)
    old = rig.stream("S", "a", group="old", revision=4, term=7)
    assert await leader_of(await rig.raw(), "a", old, new) == [new]


@pytest.mark.parametrize("cause", ["link", "directory", "complete list"])
async def test_an_actors_claims_go_with_it_and_return_when_it_sends_them(rig, cause):
    (gateway,), stream, client = rig.running, rig.stream("S", "a"), await rig.raw()
    if cause == "link":
        gateway.on_link_changed(stream.actor, False)
    elif cause == "directory":
        rig.unlisted.add(stream.actor)
        rig.directory_changed()
    else:
        gateway.leader_table.update(stream.actor, LeaderClaims([], [], complete=True))
    assert await leader_of(client, "a", stream) == []
    stream.claim()
    assert await leader_of(client, "a", stream) == [stream]


async def test_an_update_changes_the_subjects(rig):
    rig.stream("S", "a")
    stream, client = rig.stream("S", "b", revision=1), await rig.raw()
    assert await leader_of(client, "a", stream) == []
    assert await leader_of(client, "b", stream) == [stream]


async def test_replies_reach_inboxes_streams_and_acks_but_never_the_api(rig):
    stream, consumer, client = rig.stream("S", "dead"), rig.consumer("S", "C"), await rig.raw()
    await client.sub("in.*")
    subjects = [b"in.1", b"dead", ACK, b"$JS.API.INFO", NEXT, b"in.2"]
    consumer.answer(Replies(ACCOUNT, subjects, [b"x"] * 6, None, [b"r"] * 6))
    consumer.answer(Replies("OTHER", subjects, [b"y"] * 6))
    assert [(each.subject, each.data) for each in await client.received()] == [
        ("in.1", b"x"),
        ("in.2", b"x"),
    ]
    assert stream.drain() == [Publishes([b"dead"], [b"r"], [b""], [b"x"])]
    assert consumer.drain() == [Acks([ACK], [b"r"], [b"x"])]
    assert rig.apis[0].calls == []


async def test_delivered_messages_keep_their_own_subjects(rig):
    consumer, client = rig.consumer("S", "C"), await rig.raw()
    one, other, _ = [await client.sub(subject) for subject in ("in.1", "in.2", "a")]
    consumer.answer(Deliveries(ACCOUNT, b"in.1", [b"a"], [ACK], [b""], [b"1"]))
    columns = [b"a", b"b"], [b"", b""], [b"", b""], [b"2", b"3"]
    consumer.answer(MultiDeliveries(ACCOUNT, [b"in.2", b"in.1"], *columns))
    got = [(each.sid, each.subject, each.data) for each in await client.received()]
    assert got == [(one, "a", b"1"), (other, "a", b"2"), (one, "b", b"3")]


async def test_a_reads_acks_go_before_its_pulls_and_a_pull_names_its_subscription(rig):
    consumer, client = rig.consumer("S", "C"), await rig.raw()
    await client.sub("in.*")
    other = await rig.raw()
    await other.sub("out")
    await other.flush()
    frames = [(NEXT, b"in.1"), (ACK, b""), (NEXT, b""), (NEXT, b"out"), (b"$JS.FC.S.C.x", b"")]
    await client.send(b"".join(b"PUB %b %b 1\r\n1\r\n" % frame for frame in frames))
    await client.flush()
    acks, pulls = consumer.drain()
    assert acks == Acks([ACK, b"$JS.FC.S.C.x"], [b"", b""], [b"1", b"1"])
    assert pulls == Pulls([client.info["client_id"]] * 2, [1, 0], [b"in.1", b"out"], [b"1", b"1"])
    assert rig.apis[0].calls == []


async def test_a_pull_whose_messages_nobody_would_get_is_dropped(rig):
    consumer, client = rig.consumer("S", "C"), await rig.raw()
    await client.unsub(await client.sub("in"))
    await client.pub(NEXT.decode(), reply="in")
    await client.flush()
    assert consumer.drain() == []


async def test_subscriptions_between_a_reads_pulls_do_not_cut_their_envelope(rig):
    consumer, client = rig.consumer("S", "C"), await rig.raw()
    fetch = b"SUB in.# #\r\nPUB %b in.# 0\r\n\r\nPUB %b 0\r\n\r\n" % (NEXT, ACK)
    await client.send(fetch.replace(b"#", b"1") + fetch.replace(b"#", b"2"))
    await client.flush()
    acks, pulls = consumer.drain()
    assert (acks.subjects, pulls.replies, pulls.subscriptions) == (
        [ACK] * 2,
        [b"in.1", b"in.2"],
        [1, 2],
    )


async def test_a_consumer_is_notified_when_an_inbox_loses_its_last_subscriber(rig):
    consumer, idle = rig.consumer("S", "C"), rig.consumer("S", "D")
    client, other = await rig.raw(), await rig.raw()
    sids = [await client.sub(subject) for subject in ("in.1", "in.2")]
    await other.sub("in.1")
    for inbox in ("in.1", "in.2"):
        await client.pub(NEXT.decode(), reply=inbox)
        await consumer.next()
    for sid in sids:
        await client.unsub(sid)
    assert await consumer.next() == CancelPulls([b"in.2"])
    await other.close()
    assert await consumer.next() == CancelPulls([b"in.1"])
    assert idle.drain() == []


async def test_an_inbox_that_is_opened_again_at_once_keeps_its_pulls(rig):
    consumer, client = rig.consumer("S", "C"), await rig.raw()
    pull = b"PUB %b in 0\r\n\r\n" % NEXT
    await client.send(b"SUB in 1\r\n%bUNSUB 1\r\nSUB in 2\r\n%b" % (pull, pull))
    await client.flush()
    await client.flush()
    assert {type(each) for each in consumer.drain()} == {Pulls}


async def test_a_wildcards_inboxes_are_forgotten_once_their_pulls_have_ended(rig, monkeypatch):
    monkeypatch.setattr(pull_inboxes, "SPARE_INBOXES", 3)
    consumer, client = rig.consumer("S", "C"), await rig.raw()
    sid = await client.sub("in.*")
    for inbox in ("in.ended", "in.waiting", "in.again", "in.again"):
        await client.pub(NEXT.decode(), reply=inbox)
        await client.flush()
    (question,) = [each for each in consumer.drain() if isinstance(each, ListInboxes)]
    consumer.answer(InboxesInUse(question.number, [b"in.waiting"]))
    await client.flush()
    await client.unsub(sid)
    assert sorted((await consumer.next()).inboxes) == [b"in.*", b"in.again", b"in.waiting"]


async def test_deliveries_that_nobody_takes_go_back_to_their_consumer(rig):
    consumer, client = rig.consumer("S", "C"), await rig.raw()
    await client.send(b"SUB in 1\r\nUNSUB 1 1\r\n")
    await client.flush()
    replies, absent = [ACK, ACK + b"2", b""], [b""] * 3
    consumer.answer(Deliveries(ACCOUNT, b"in", [b"a"] * 3, replies, absent, absent))
    assert await consumer.next() == Undelivered([b"in"], [ACK + b"2"])


async def test_a_watch_reports_literal_subscriptions_until_it_ends(rig):
    consumer, client = rig.consumer("S", "C"), await rig.raw()
    await client.sub("*")
    consumer.answer(WatchPushInterest(ACCOUNT, b"to"))
    sid = await client.sub("to")
    await client.sub("to", "q"), await client.sub("to", "q")
    await client.unsub(sid)
    await client.flush()
    states = [(False, []), (True, []), (True, [b"q"]), (False, [b"q"])]
    assert consumer.drain() == [PushInterestUpdate(b"to", *state) for state in states]
    consumer.answer(WatchPushInterest(ACCOUNT, b"to", on=False))
    await client.sub("to")
    assert consumer.drain() == []


async def test_a_full_window_holds_back_only_its_own_publishers_until_a_flow_ack(rig):
    stream, other = rig.stream("S", "a"), rig.stream("OTHER", "b")
    _, mark = await fill_window(rig, stream)
    assert await leader_of(await rig.raw(), "b", other) == [other]
    assert all(isinstance(each, FlowProbe) for each in stream.drain())
    stream.answer(FlowAck(mark))
    assert (await stream.next()).payloads == [b"held"]


async def test_a_lost_probe_is_sent_again(rig):
    stream = rig.stream("S", "a")
    _, mark = await fill_window(rig, stream)
    assert await stream.next() == FlowProbe(mark)


async def test_a_held_publish_goes_to_the_next_leader(rig):
    await fill_window(rig, rig.stream("S", "a", term=1))
    successor = rig.stream("S", "a", node="n1", term=2)
    assert (await successor.next()).payloads == [b"held"]


# Gathering. These clients are in memory, so that their reads fall into one loop turn.


def pub(subject, payload=b"", reply=b""):
    return b"PUB %b %b %d\r\n%b\r\n" % (subject, reply, len(payload), payload)


async def test_one_turns_messages_of_all_connections_are_one_envelope_of_each_kind(rig):
    stream, consumer = rig.stream("S", "a"), rig.consumer("S", "C")
    clients = [await rig.logged_in(then=b"SUB in.%d 1\r\n" % n) for n in range(3)]
    for n, client in enumerate(clients):
        client.connection.on_data(pub(NEXT, reply=b"in.%d" % n))
        client.connection.on_data(pub(ACK, b"%d" % n) + pub(b"a", b"%d" % n))
    assert stream.drain() == consumer.drain() == []
    rig.running[0].flush()
    (publishes,), (acks, pulls) = stream.drain(), consumer.drain()
    assert publishes.payloads == acks.payloads == [b"0", b"1", b"2"]
    assert pulls.replies == [b"in.0", b"in.1", b"in.2"]


async def test_a_window_is_charged_before_the_turn_ends(rig):
    stream, clients = rig.stream("S", "a"), [await rig.logged_in() for _ in range(30)]
    for client in clients:
        client.connection.on_data(pub(b"a", b"x" * 871))  # weighs a tenth of the window
    assert [client.paused for client in clients] == [False] * 10 + [True] * 20
    rig.running[0].flush()
    assert sum(len(each.payloads) for each in stream.drain() if isinstance(each, Publishes)) == 10


async def test_the_message_that_fills_an_envelope_ends_it():
    async with Rig(envelope_bytes=100) as rig:
        stream, client = rig.stream("S", "a"), await rig.logged_in()
        payloads = [b"%029d" % n for n in range(10)]
        await client.send(b"".join(pub(b"a", each) for each in payloads))
        sent = [each.payloads for each in stream.drain()]
        assert sent == [payloads[:4], payloads[4:8], payloads[8:]]


async def test_a_pull_that_fills_an_envelope_still_follows_the_acks_before_it():
    async with Rig(envelope_bytes=100) as rig:
        consumer, client = rig.consumer("S", "C"), await rig.logged_in(then=b"SUB in 1\r\n")
        await client.send(pub(ACK) + pub(NEXT, b" " * 100, b"in"))
        assert [type(each) for each in consumer.drain()] == [Acks, Pulls]


async def test_what_was_gathered_leaves_before_the_next_leader_is_sent_anything(rig):
    old, client = rig.stream("S", "a", term=1), await rig.logged_in()
    client.connection.on_data(pub(b"a", b"1"))
    new = rig.stream("S", "a", node="n1", term=2)
    assert [each.payloads for each in old.drain()] == [[b"1"]]
    await client.send(pub(b"a", b"2"))
    assert [each.payloads for each in new.drain()] == [[b"2"]]


@pytest.mark.parametrize("work", [pub(b"a"), pub(b"a") + pub(b"b"), b"SUB x 1\r\n", b"PING\r\n"])
async def test_a_busy_connection_gives_the_others_a_turn(work):
    async with Rig() as rig:
        stream, busy, quiet = rig.stream("S", "a"), await rig.logged_in(), await rig.logged_in()
        busy.connection.on_data(work * 2 * TURN_DELIVERIES + pub(b"a", b"busy"))
        assert busy.paused
        quiet.connection.on_data(pub(b"a", b"quiet"))
        await busy.send(b"")
        sent = [each for each in stream.drain() if isinstance(each, Publishes)]
        assert [data for each in sent for data in each.payloads if data] == [b"quiet", b"busy"]


async def test_each_client_gets_a_turns_replies_in_one_write(rig):
    stream = rig.stream("S", "a")
    clients = [await rig.logged_in(then=b"SUB in.%d.* 1\r\n" % n) for n in range(2)]
    for token in (b"x", b"y"):
        stream.answer(Replies(ACCOUNT, [b"in.0." + token, b"in.1." + token], [b"", b""]))
    rig.running[0].flush()
    frames = b"MSG in.#.x 1 0\r\n\r\nMSG in.#.y 1 0\r\n\r\n"
    assert [each.writes for each in clients] == [[frames.replace(b"#", n)] for n in (b"0", b"1")]
