"""How the gateway admits API calls, and what `ApiContext` and `ReplicaClient` do for handlers."""

import asyncio

import pytest

from jetray.gateway.api.replica_client import Query, Unanswered
from jetray.gateway.limits import API_BURST, API_CALLS_PER_CONNECTION, API_CALLS_PER_S
from jetray.stream.api.calls import StreamCalls
from jetray.wire.envelope import Channel, Envelope
from jetray.wire.gateway import ApiRequest, ApiResponse, Publishes
from tests.gateway.rig import ACCOUNT, Rig
from tests.support.waiting import eventually


@pytest.fixture
async def rig():
    async with Rig(2) as rig:
        yield rig


def request_info(rig, group, **options):
    return rig.apis[0].context.replicas.request(
        group, Query(StreamCalls.info, ACCOUNT, ["S"]), **options
    )


async def test_a_clients_publishes_and_requests_keep_their_order(rig):
    stream, client = rig.stream("S", "a"), await rig.raw()
    rig.apis[0].handler = lambda call: request_info(rig, "S") and None
    await client.send(b"PUB a 0\r\n\r\nPUB $JS.API.STREAM.INFO.S r 0\r\n\r\n" * 2)
    await client.flush()
    assert [type(each) for each in stream.drain()] == [Publishes, ApiRequest] * 2


async def test_a_call_is_answered_by_subject(rig):
    (api, _), stream, client = rig.apis, rig.stream("S"), await rig.raw()

    async def relay(call):
        api.context.publish(call.account, call.reply, await request_info(rig, "S"))

    api.handler = relay
    reply = asyncio.create_task(client.request("$JS.API.STREAM.INFO.S", b"?", headers={"A": "b"}))
    stream.answer(ApiResponse((await stream.next()).id, b"!"))
    assert (await reply).data == b"!"
    assert (api.calls[0].header, api.calls[0].body) == (b"NATS/1.0\r\nA: b\r\n\r\n", b"?")


async def test_pulls_and_events_are_no_calls(rig):
    client = await rig.raw()
    subjects = [b"$JS.API.CONSUMER.INFO.S.C.x", b"$JS.API.CONSUMER.MSG.NEXT.S.C"]
    subjects += [b"$JETRAY.NODE.LIST", b"$JETRAY.EVENT.X"]
    await client.send(b"".join(b"PUB %b 0\r\n\r\n" % subject for subject in subjects))
    await client.flush()
    assert [call.subject for call in rig.apis[0].calls] == subjects[::2]


async def test_a_request_ends_when_there_is_no_leader_no_link_or_no_answer(rig):
    assert await request_info(rig, "S") is None
    stream = rig.stream("S")
    with pytest.raises(Unanswered, match="no answer"):
        await request_info(rig, "S", timeout_s=0.001)
    stream.answer(ApiResponse((await stream.next()).id, b"too late"))
    asked = request_info(rig, "S")
    rig.running[0].on_link_changed(stream.actor, False)
    with pytest.raises(Unanswered, match="link"):
        await asked


async def test_a_handler_that_fails_is_logged_and_costs_the_client_nothing_more(rig, caplog):
    client = await rig.raw()
    rig.apis[0].handler = lambda call: 1 / 0
    await client.pub("$JS.API.INFO")
    await client.flush()
    assert "ZeroDivisionError" in caplog.text


async def test_a_flood_of_calls_waits_in_its_own_socket(rig):
    (api, _), flooder, other = rig.apis, await rig.raw(), await rig.raw()
    done, count = asyncio.Event(), 3 * API_CALLS_PER_CONNECTION
    api.handler = lambda call: done.wait()
    await flooder.send(b"PUB $JS.API.INFO 0\r\n\r\n" * count)
    await eventually(lambda: len(api.calls) >= API_CALLS_PER_CONNECTION)
    for _ in range(20):
        await other.flush()
    assert len(api.calls) < API_CALLS_PER_CONNECTION + 100
    done.set()
    await flooder.flush()
    assert len(api.calls) == count


async def test_calls_past_a_burst_come_at_a_steady_rate_and_in_order(rig):
    clock = rig.clock
    clock.now_s = 0.0
    (api, _), flooder, other = rig.apis, await rig.raw(), await rig.raw()
    subjects = [b"$JS.API.DIRECT.GET.S"] * 10
    subjects += [b"$JS.API.STREAM.INFO.%d" % n for n in range(API_BURST + API_CALLS_PER_S)]
    await flooder.send(b"".join(b"PUB %b 0\r\n\r\n" % subject for subject in subjects))
    for clock.now_s, allowed in ((0.0, 0), (0.5, API_CALLS_PER_S // 2)):
        await eventually(lambda allowed=allowed: len(api.calls) >= 9 + API_BURST + allowed)
        for _ in range(20):
            await other.flush()
        assert abs(len(api.calls) - (10 + API_BURST + allowed)) <= 1
    clock.now_s = 2.0
    await flooder.flush()
    assert [call.subject for call in api.calls] == subjects


@pytest.mark.parametrize("revision", [5, None])
async def test_a_leaders_claim_is_waited_for_on_every_gateway(rig, revision):
    stream, client = rig.stream("S", revision=5), await rig.raw()
    before, change = (
        (stream.withdraw, stream.claim) if revision else (stream.claim, stream.withdraw)
    )
    before()
    waiting = asyncio.create_task(rig.apis[0].context.wait_for_claim("S", revision, 3600))
    for node in range(2):
        await client.sub("a")  # a round trip to the other gateway
        assert not waiting.done()
        change([node])
    assert await waiting


async def test_a_leaders_claim_that_never_comes_is_given_up(rig):
    rig.stream("S", revision=4)
    assert not await rig.apis[0].context.wait_for_claim("S", 5, 0.001)


async def test_only_a_literal_subscription_counts_as_a_subscriber(rig):
    context, client = rig.apis[0].context, await rig.raw(1)
    await client.sub("in.*")
    assert not context.has_subscriber(ACCOUNT, b"in.1")
    await client.sub("in.1")
    assert context.has_subscriber(ACCOUNT, b"in.1")


async def test_envelopes_on_other_channels_go_to_the_api(rig):
    envelope = Envelope(rig.addresses[0], rig.addresses[1], Channel.MACHINE, b"x")
    rig.running[0].deliver(envelope)
    assert rig.apis[0].envelopes == [envelope]
