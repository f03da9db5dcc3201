"""Clients that open an inbox for every pull."""

import random

import pytest

from jetray.gateway.client import connection, subscriptions
from jetray.gateway.limits import MANY_NEW_INBOXES
from jetray.wire.gateway import Deliveries, Pulls
from tests.gateway.rig import ACCOUNT, Rig
from tests.support.waiting import eventually

MANY_INBOXES = b"".join(b"SUB _INBOX.i%d %d\r\n" % (n, n) for n in range(MANY_NEW_INBOXES))


def random_operation(draw):
    subject = draw.choice(["_INBOX.a", "_INBOX.b", "_INBOX.c", "x"])
    sid, payload = draw.randrange(5), f"{draw.randrange(1000):03}"
    return draw.choices(
        [
            f"PUB {subject} 3\r\n{payload}\r\n",
            f"PUB nobody {subject} 3\r\n{payload}\r\n",
            f"SUB {subject}  {sid}\r\n",
            f"SUB {draw.choice(['_INBOX.*', '>'])} {sid}\r\n",
            f"UNSUB {sid} \r\n",
        ],
        [6, 6, 6, 1, 6],
    )[0]


async def test_reading_ahead_has_the_effect_of_one_operation_at_a_time(monkeypatch):
    async def effect(rig, script):
        client = await rig.raw()
        await client.send(b"SUB _INBOX.a 0\r\nSUB _INBOX.b 1\r\nSUB x 2\r\n" + script.encode())
        # A 503 goes to any one subscription that matches, after the messages of its batch.
        got = [
            (each.status or each.sid, each.subject, each.data) for each in await client.received()
        ]
        await client.close()
        await eventually(lambda: not rig.running[0].status().subscriptions)
        return sorted(got, key=lambda each: each[0])

    draw = random.Random(0)
    reads = ["".join(random_operation(draw) for _ in range(4)) for _ in range(600)]
    scripts = ["PONG\r\n".join(reads[at : at + 20]) for at in range(0, len(reads), 20)]
    async with Rig() as rig:
        ahead = [await effect(rig, script) for script in scripts]
        monkeypatch.setattr(connection, "TURN_INBOXES", 0)
        assert ahead == [await effect(rig, script) for script in scripts]
    assert all(ahead)


async def with_many_inboxes(rig):
    """A client of the first gateway, once that has taken in its inboxes and a pull."""
    consumer, client = rig.consumer("S", "C"), await rig.raw(0)
    consumer.claim()
    await client.send(MANY_INBOXES + b"PUB $JS.API.CONSUMER.MSG.NEXT.S.C _INBOX.i0 0\r\n\r\n")
    assert isinstance(await consumer.next(), Pulls)
    return consumer, client


async def test_other_gateways_are_sent_none_of_many_brief_inboxes():
    async with Rig(2) as rig:
        rig.freeze(1)
        consumer, client = await with_many_inboxes(rig)
        consumer.answer(Deliveries(ACCOUNT, b"_INBOX.i0", [b"s"], [b""], [b""], [b"job"]))
        assert (await client.next_msg()).data == b"job"
        await client.send(b"".join(b"UNSUB %d\r\n" % n for n in range(MANY_NEW_INBOXES)))
        await eventually(lambda: not rig.running[0].status().subscriptions)
        assert not any(b"_INBOX" in envelope.data for envelope in rig.queued_for(1))


@pytest.mark.parametrize("helper_node", [0, 1, None])
async def test_one_of_many_inboxes_is_advertised_by_a_flush_or_a_message_to_any_client(helper_node):
    async with Rig(2) as rig:
        helper, far = await rig.raw(helper_node or 0), await rig.raw(1)
        await helper.sub("help")
        _, client = await with_many_inboxes(rig)
        if helper_node is None:
            await client.flush()
        else:
            await client.pub("help", reply="_INBOX.i0")
            await helper.next_msg()
        await far.pub("_INBOX.i0", b"here")
        assert (await client.next_msg()).data == b"here"


async def test_one_of_many_inboxes_is_advertised_once_it_has_lasted(monkeypatch):
    monkeypatch.setattr(subscriptions, "INBOX_ADVERTISE_DELAY_S", 0.01)
    async with Rig(2) as rig:
        rig.freeze(1)
        await with_many_inboxes(rig)
        await eventually(lambda: any(b"_INBOX.i0" in each.data for each in rig.queued_for(1)))


async def test_a_pulls_inbox_is_advertised_only_by_a_flush_and_any_other_at_once():
    async with Rig(2) as rig:
        consumer, client = rig.consumer("S", "C"), await rig.raw(0)
        rig.freeze(1)

        def advertised(inbox):
            return any(inbox in each.data for each in rig.queued_for(1))

        pull = b"PUB $JS.API.CONSUMER.MSG.NEXT.S.C _INBOX.pull 0\r\n\r\n"
        await client.send(b"SUB _INBOX.pull 1\r\n%bSUB _INBOX.other 2\r\n" % pull)
        assert isinstance(await consumer.next(), Pulls)
        await eventually(lambda: advertised(b"_INBOX.other"))
        assert not advertised(b"_INBOX.pull")
        await client.send(b"PING\r\n")
        await eventually(lambda: advertised(b"_INBOX.pull"))


async def test_a_pulls_inbox_is_advertised_once_it_has_lasted(monkeypatch):
    monkeypatch.setattr(subscriptions, "INBOX_ADVERTISE_DELAY_S", 0.01)
    async with Rig(2) as rig:
        _, client = rig.consumer("S", "C"), await rig.raw(0)
        rig.freeze(1)
        await client.send(b"SUB _INBOX.a 1\r\nPUB $JS.API.CONSUMER.MSG.NEXT.S.C _INBOX.a 0\r\n\r\n")
        await eventually(lambda: any(b"_INBOX.a" in each.data for each in rig.queued_for(1)))
