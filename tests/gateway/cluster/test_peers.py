"""Clients of different gateways."""

from collections import Counter

import pytest

from jetray.gateway.limits import TURN_SUBSCRIPTIONS
from jetray.wire.gateway import Deliveries, Replies
from tests.gateway.client.test_connections import next_info
from tests.gateway.rig import ACCOUNT, Rig
from tests.support.waiting import eventually


async def until_end(subscriber):
    messages = []
    while (message := await subscriber.next_msg()).data != b"end":
        messages.append(message)
    return messages


async def has_responders(client, subject):
    inbox = await client.sub("inbox")
    await client.pub(subject, reply="inbox")
    await client.unsub(inbox)
    return not await client.received(inbox)


async def test_a_message_crosses_once_however_many_filters_want_it():
    async with Rig(3) as rig:
        publisher, subscriber = await rig.raw(0), await rig.raw(1)
        sids = [await subscriber.sub(subject) for subject in ("a.b", "a.*", "a.b")]
        await subscriber.sub("end")
        await publisher.pub("a.b", b"x", reply="r", headers={"K": "v"})
        await publisher.pub("end", b"end")
        got = await until_end(subscriber)
        assert sorted(message.sid for message in got) == sids
        assert {(each.reply, each.headers["K"], each.data) for each in got} == {("r", "v", b"x")}


async def test_nothing_crosses_to_a_gateway_that_does_not_want_it():
    async with Rig(2) as rig:
        publisher, subscriber = await rig.raw(0), await rig.raw(1)
        await subscriber.unsub(await subscriber.sub("a"))
        await subscriber.flush()
        rig.freeze(1)
        await publisher.pub("a")
        await publisher.flush()
        assert rig.queued_for(1) == []


async def test_an_inbox_made_with_its_request_is_known_when_the_answer_is_sent():
    async with Rig(2) as rig:
        asker, responder = await rig.raw(0), await rig.raw(1)
        await responder.sub("help")
        await asker.send(b"SUB inbox 1\r\nUNSUB 1 1\r\nPUB help inbox 0\r\n\r\n")
        await responder.pub((await responder.next_msg()).reply, b"here")
        assert (await asker.next_msg()).data == b"here"


async def test_a_queue_group_shares_by_member_and_not_by_gateway():
    async with Rig(3) as rig:
        publisher, clients = await rig.raw(0), [await rig.raw(node) for node in range(3)]
        for client, members in zip(clients, (1, 1, 4), strict=True):
            await client.sub("end")
            for _ in range(members):
                await client.sub("job.*", "workers")
        watcher = await clients[2].sub("job.>")
        await publisher.send(b"".join(b"PUB job.%d 0\r\n\r\n" % n for n in range(1800)))
        await publisher.pub("end", b"end")
        got = [(client, each) for client in clients for each in await until_end(client)]
        jobs = [
            (client, each) for client, each in got if (client, each.sid) != (clients[2], watcher)
        ]
        assert len(got) == 3600
        assert len({each.subject for _, each in jobs}) == len(jobs) == 1800
        shares = Counter((client, each.sid) for client, each in jobs)
        # Each end lies nine standard deviations from the mean.
        assert len(shares) == 6 and all(155 < share < 445 for share in shares.values())


async def test_pong_waits_until_the_other_gateways_know_of_a_subscription():
    async with Rig(2, pong_wait_s=3600) as rig:
        subscriber, neighbour = await rig.raw(0, protocol=0), await rig.raw(0)
        rig.freeze(1)
        await subscriber.send(b"SUB a 1\r\nPING\r\n")
        await eventually(lambda: rig.queued_for(1))
        await neighbour.pub("a")
        assert [await subscriber.line(), await subscriber.line()] == [b"MSG a 1 0", b""]
        rig.thaw(1)
        assert await subscriber.line() == b"PONG"


async def test_pong_comes_though_a_gateway_is_silent():
    async with Rig(2, pong_wait_s=0.01) as rig:
        subscriber = await rig.raw(0)
        rig.freeze(1)
        await subscriber.sub("a")
        assert not rig.running[0]._peers.barrier(pytest.fail, 3600), "it is not waited for again"


async def test_pong_comes_when_the_link_breaks():
    async with Rig(2, pong_wait_s=3600) as rig:
        subscriber = await rig.raw(0, protocol=0)
        rig.freeze(1)
        await subscriber.send(b"SUB a 1\r\nPING\r\n")
        await eventually(lambda: rig.queued_for(1))
        rig.break_link(0, 1)
        assert await subscriber.line() == b"PONG"


async def test_what_changed_while_a_link_was_broken_is_learned_when_it_is_back():
    async with Rig(2) as rig:
        publisher, subscriber = await rig.raw(0), await rig.raw(1)
        old, _ = await subscriber.sub("old"), await subscriber.sub("kept", "group")
        rig.break_link(0, 1)
        assert not await has_responders(publisher, "kept")
        await subscriber.unsub(old)
        count = 2 * TURN_SUBSCRIPTIONS
        await subscriber.send(b"".join(b"SUB new.%d %d\r\n" % (n, n) for n in range(count)))
        await subscriber.flush()
        rig.restore_link(0, 1)
        await rig.meshed()
        subjects = ("old", "kept", "new.0", f"new.{count - 1}")
        assert [await has_responders(publisher, each) for each in subjects] == [False] + [True] * 3


async def test_a_break_that_only_one_side_noticed_is_healed():
    async with Rig(2) as rig:
        publisher, subscriber = await rig.raw(0), await rig.raw(1)
        old = await subscriber.sub("old")
        rig.running[1].on_link_changed(rig.addresses[0], False)
        await subscriber.unsub(old)
        await subscriber.sub("new")
        await eventually(lambda: has_responders(publisher, "new"))
        assert not await has_responders(publisher, "old")


async def test_clients_are_notified_of_gateways_that_come_and_go():
    async with Rig() as rig:
        client = await rig.raw()
        await next_info(client)
        await rig.add()
        assert (await next_info(client))["connect_urls"] == [each.url for each in rig.running]
        rig.unlisted.add(rig.addresses[1])
        rig.directory_changed()
        assert "connect_urls" not in await next_info(client)


async def test_a_gateway_that_is_behind_holds_publishers_back_and_loses_nothing():
    async with Rig(2, window_bytes=10_000) as rig:
        publisher, subscriber = await rig.raw(0), await rig.raw(1)
        await subscriber.sub("a")
        rig.freeze(1)
        await publisher.pub("a", b"x" * 10_000)
        await publisher.flush()
        await publisher.pub("a", b"end")
        await eventually(lambda: rig.running[0].status().paused_connections)
        rig.thaw(1)
        assert len(await until_end(subscriber)) == 1


async def test_a_gateway_that_stalls_is_cut_off_until_it_answers():
    async with Rig(2, window_bytes=10_000) as rig:
        publisher, subscriber = await rig.raw(0), await rig.raw(1)
        await subscriber.sub("a")
        rig.freeze(1)
        await publisher.pub("a", b"x" * 10_000)
        await publisher.flush()
        assert (await publisher.request("a")).status == "503"
        rig.thaw(1)
        await eventually(lambda: has_responders(publisher, "a"))


async def test_replies_and_deliveries_reach_clients_of_other_gateways():
    async with Rig(2) as rig:
        replica, client = rig.consumer("S", "C"), await rig.raw(1)
        sids = [await client.sub("to", queue) for queue in ("", "group", "others")]
        replica.answer(Deliveries(ACCOUNT, b"to", [b"a"], [b"ack"], [b""], [b"1"]))
        replica.answer(Replies(ACCOUNT, [b"to"], [b"2"]))
        for sid in sids:
            first = await client.next_msg(sid)
            assert (first.subject, first.reply, first.data) == ("a", "ack", b"1")
            assert (await client.next_msg(sid)).data == b"2"


async def test_one_turns_messages_for_another_gateway_are_one_envelope():
    async with Rig(2) as rig:
        subscriber = await rig.logged_in(1, b"SUB a 1\r\nSUB a q 2\r\nSUB b 3\r\n")
        publishers = [await rig.logged_in(0) for _ in range(3)]
        rig.freeze(1)
        for publisher, subject in zip(publishers, [b"b", b"a", b"b"], strict=True):
            publisher.connection.on_data(b"PUB %b 0\r\n\r\n" % subject)
        await eventually(lambda: rig.queued_for(1))
        assert len(rig.queued_for(1)) == 1
        rig.thaw(1)
        rig.running[1].flush()
        got = subscriber.written.split(b" 0\r\n\r\n")
        assert got == [b"MSG b 3", b"MSG a 1", b"MSG a 2", b"MSG b 3", b""]
