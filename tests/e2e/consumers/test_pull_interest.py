"""A pull lasts while its inbox has a subscriber. Tests with `server` run on both brokers."""

import pytest

from jetray.gateway.client.writer import ClientWriter
from tests.e2e.consumers.test_consumers import PRIORITY, SECOND, create, with_stream
from tests.gateway.api.test_cluster import running
from tests.support.waiting import eventually

NEXT = "$JS.API.CONSUMER.MSG.NEXT.S.C"
INBOX = "in.1"
SUBSCRIPTIONS = [(INBOX, ""), ("in.*", ""), (INBOX, "queue"), ("in.>", "queue")]


async def waiting(client, count):
    async def reached():
        return (await client.api("CONSUMER.INFO.S.C"))["num_waiting"] == count

    await eventually(reached)


async def leave(client, witness):
    """Closes a connection, and waits until the witness's server knows."""
    await client.sub("leaving")
    await client.close()

    async def gone():
        sid = await witness.sub("probe")
        await witness.pub("leaving", reply="probe")
        await witness.unsub(sid)
        return await witness.received(sid)

    await eventually(gone)


async def check_first_delivery(client, **options):
    """Publish a message, pull it and ack it, asserting that no earlier pull request got it."""
    seq = (await client.request("s.a")).json()["seq"]
    message = await client.request(NEXT, options)
    assert message.reply.split(".")[4:6] == ["1", str(seq)]
    await client.request(message.reply)


async def outlives_the_puller_and_ends_with_the_subscriber(server, subscription, own, options):
    nodes = len(server.ports)
    admin, puller, subscriber = [await server.raw(node % nodes) for node in (0, 0, 1)]
    sid = await subscriber.sub(*subscription)
    if own:
        await puller.sub(own)
    await puller.pub(NEXT, {"batch": 5, **options}, reply=INBOX)
    await waiting(admin, 1)
    await leave(puller, admin)
    await admin.request("s.a", "work")
    message = await subscriber.next_msg(sid)
    assert message.data == b"work"
    await subscriber.request(message.reply)
    await subscriber.unsub(sid)
    await waiting(admin, 0)
    await check_first_delivery(admin, **options)


@pytest.mark.parametrize("own", [None, INBOX, "in.*"])
async def test_pull_outlives_its_sender_and_ends_with_its_last_subscriber(server, own):
    await create(await with_stream(server), "C", {})
    for subscription in SUBSCRIPTIONS:
        await outlives_the_puller_and_ends_with_the_subscriber(server, subscription, own, {})


async def test_pull_follows_a_subscriber_on_another_node(jetray_cluster):
    await create(await with_stream(jetray_cluster), "C", {})
    for subscription in SUBSCRIPTIONS:
        for own in (None, INBOX, "in.*"):
            await outlives_the_puller_and_ends_with_the_subscriber(
                jetray_cluster, subscription, own, {}
            )


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (PRIORITY | {"priority_policy": "prioritized"}, {"group": "g", "priority": 3}),
        (PRIORITY | {"priority_policy": "overflow"}, {"group": "g"}),
        ({"metadata": {"jetray.group.key": "subject"}}, {}),
    ],
)
async def test_pull_of_a_group_follows_its_inbox(server, config, options):
    await create(await with_stream(server), "C", config)
    await outlives_the_puller_and_ends_with_the_subscriber(server, (INBOX, ""), None, options)


@pytest.mark.parametrize("options", [{}, {"no_wait": True, "expires": 60 * SECOND}])
async def test_pull_ends_when_the_subscriber_leaves_and_its_sender_stays(server, options):
    puller, subscriber = await with_stream(server), await server.raw()
    await create(puller, "C", {})
    await subscriber.sub(INBOX)
    await puller.pub(NEXT, options, reply=INBOX)
    await waiting(puller, 1)
    await subscriber.close()
    await waiting(puller, 0)
    await check_first_delivery(puller)


@pytest.mark.parametrize("metadata", [{}, {"jetray.group.key": "subject"}])
async def test_pull_of_an_ack_with_next_is_served_and_ends_with_its_inbox(server, metadata):
    client = await with_stream(server)
    await create(client, "C", {"metadata": metadata})
    for data in "12":
        await client.request("s.a", data)
    first, sid = await client.request(NEXT), await client.sub(INBOX)
    await client.pub(first.reply, '+NXT {"batch": 5}', reply=INBOX)
    second = await client.next_msg(sid)
    assert second.data == b"2"
    await client.request(second.reply)
    assert (await client.api("CONSUMER.INFO.S.C"))["num_ack_pending"] == 0
    await waiting(client, 1)
    await client.unsub(sid)
    await waiting(client, 0)
    await check_first_delivery(client)


async def test_messages_past_an_unsubscribes_count_go_to_the_next_pull(server):
    client = await with_stream(server)
    await create(client, "C", {"ack_wait": 60 * SECOND})
    for data in "123":
        await client.request("s.a", data)
    sid = await client.sub(INBOX)
    await client.send(f"UNSUB {sid} 1\r\n".encode())
    await client.pub(NEXT, {"batch": 5}, reply=INBOX)
    assert (await client.next_msg(sid)).data == b"1"
    await waiting(client, 0)
    rest = [await client.request(NEXT) for _ in range(2)]
    assert sorted(message.data for message in rest) == [b"2", b"3"]
    if server.is_jetray:  # nats-server counts a first delivery that reached nobody
        assert [message.reply.split(".")[4] for message in rest] == ["1", "1"]


async def test_pull_to_a_subject_that_only_a_stream_listens_to_uses_no_delivery(jetray_server):
    client = await with_stream(jetray_server)
    await client.api("STREAM.CREATE.T", {"name": "T", "subjects": [INBOX]})
    await create(client, "C", {"ack_policy": "none"})
    await client.pub(NEXT, reply=INBOX)
    assert (await client.api("CONSUMER.INFO.S.C"))["num_waiting"] == 0
    await check_first_delivery(client)


async def test_pull_through_a_mapping_or_the_domain_follows_its_inbox(tmp_path):
    config = f"domain: hub\nmappings: [{{src: next, dest: '{NEXT}'}}]"
    async with running(tmp_path, 1, config) as (_, server):
        puller, subscriber = await with_stream(server), await server.raw()
        await create(puller, "C", {})
        sid = await subscriber.sub(INBOX)
        for subject in ("next", NEXT.replace("$JS", "$JS.hub")):
            await puller.pub(subject, reply=INBOX)
        await waiting(puller, 2)
        await subscriber.unsub(sid)
        await waiting(puller, 0)


async def test_subscriber_is_told_when_the_gateway_of_its_pull_ends(jetray_cluster):
    subscriber, puller = await with_stream(jetray_cluster), await jetray_cluster.raw(1)
    await create(subscriber, "C", {})
    sid = await subscriber.sub(INBOX)
    await puller.pub(NEXT, reply=INBOX)
    await waiting(subscriber, 1)
    await jetray_cluster.broker.kill(1, "gateway")
    assert (await subscriber.next_msg(sid)).status == "409 Leadership Change"


async def test_pull_that_is_refused_for_its_size_is_not_pinned(server):
    client = await with_stream(server)
    await create(client, "C", PRIORITY)
    await client.request("s.a", bytes(500))
    refusal = await client.request(NEXT, {"group": "g", "max_bytes": 100})
    assert refusal.status == "409 Message Size Exceeds MaxBytes"
    assert (await client.request(NEXT, {"group": "g", "expires": SECOND})).data == bytes(500)


@pytest.mark.interpreted
async def test_messages_and_the_status_that_ends_their_pull_are_one_write(
    jetray_server, monkeypatch
):
    client, writes, write = await with_stream(jetray_server), [], ClientWriter.write
    await client.send(b"PUB s.a 0\r\n\r\n" * 1000)
    await create(client, "C", {"ack_policy": "none"})
    sid = await client.sub(INBOX)
    monkeypatch.setattr(
        ClientWriter, "write", lambda self, data: (writes.append(data), write(self, data))
    )
    for _ in range(30):
        await client.pub(NEXT, {"batch": 100, "max_bytes": 1100}, reply=INBOX)
        while not (await client.next_msg(sid)).status:
            pass
    assert [data.startswith(b"MSG s.a") and b" 409 " in data for data in writes] == [True] * 30


async def test_every_subscriber_beside_a_deliver_group_gets_a_copy(server):
    client = await with_stream(server)
    await create(client, "C", {"deliver_subject": "out", "deliver_group": "workers"})
    subscriptions = [("out", ""), ("*", ""), ("out", "others"), ("out", "workers")]
    sids = [await client.sub(*each) for each in subscriptions]
    await client.request("s.a", "work")
    assert [(await client.next_msg(sid)).data for sid in sids] == [b"work"] * 4
