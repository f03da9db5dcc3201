"""Changes that are slow, or whose leader is lost, get their true answers."""

import asyncio

import pytest

from jetray.gateway.api import outcomes, replica_client
from jetray.gateway.api.calls import consumers, streams
from jetray.protocol.api import errors
from jetray.wire.envelope import Channel
from tests.gateway.api.test_streams import code, create
from tests.support.waiting import eventually

pytestmark = pytest.mark.interpreted

DURABLE = {"stream_name": "S", "config": {"durable_name": "D", "ack_policy": "explicit"}}
NEW_CONFIG = {"name": "S", "max_msgs": 7}
# Each change, with its body, the kind of actor that takes it, and part of its true answer.
CHANGES = {
    "STREAM.CREATE.T": ({"name": "T"}, "meta", {"did_create": True}),
    "STREAM.UPDATE.S": (NEW_CONFIG, "meta", {}),
    "STREAM.DELETE.S": (None, "meta", {"success": True}),
    "CONSUMER.CREATE.S.D": (DURABLE, "stream", {"name": "D"}),
    "CONSUMER.DELETE.S.C": (None, "stream", {"success": True}),
    "STREAM.PURGE.S": (None, "stream", {"purged": 1}),
}


@pytest.fixture
async def client(jetray_server):
    """A client of a node that has the stream S, with one message and the consumer C."""
    client = await jetray_server.raw()
    await create(client, "S")
    await client.request("S", b"x")
    await client.api("CONSUMER.CREATE.S.C", {"stream_name": "S", "config": {"durable_name": "C"}})
    await jetray_server.broker.ready()
    return client


@pytest.fixture
def timeouts(client, jetray_server, monkeypatch):
    """Shortens the gateway's waits for a response and for a claim, and lists those that run out."""
    [gateway], ran_out = jetray_server.broker.actors(0, "gateway"), []
    pending, table = gateway.gateway._replicas._pending, gateway.gateway.leader_table
    time_out, end_wait = pending._time_out, table._end_wait

    def note_end(group, waiter, came_true):
        ran_out.extend([] if came_true else [group])
        end_wait(group, waiter, came_true)

    pending._time_out = lambda due: (ran_out.append(due), time_out(due))
    table._end_wait = note_end
    monkeypatch.setattr(replica_client, "REQUEST_TIMEOUT_S", 0.01)
    for module in streams, consumers:
        monkeypatch.setattr(module, "LEADER_WAIT_S", 0.01)
    return ran_out


def stall(actors):
    """Hold all that comes for these actors. Returns the function that lets it through."""
    held = []
    for actor in actors:
        actor._router.deliver = lambda envelope, actor=actor: held.append((actor, envelope))

    def resume():
        for actor in actors:
            del actor._router.deliver
        for actor, envelope in held:
            actor.scope.deliver(envelope)

    return resume


def lose_responses(cluster):
    """Drop the next API response that comes to the gateway. Returns a list that then holds it."""
    [actor], lost = cluster.actors(0, "gateway"), []
    deliver = actor._router.deliver

    def drop_one(envelope):
        if envelope.channel is Channel.CLIENT and b"Response" in envelope.data[:16] and not lost:
            lost.append(envelope)
        else:
            deliver(envelope)

    actor._router.deliver = drop_one
    return lost


@pytest.mark.parametrize(
    "subject, slow",
    [
        *((subject, kind) for subject, (_, kind, _) in CHANGES.items()),
        ("STREAM.CREATE.T", "spare"),
        ("STREAM.UPDATE.S", "stream"),
        ("CONSUMER.CREATE.S.D", "meta"),
    ],
)
async def test_a_change_that_outlasts_the_gateways_waits_gets_its_true_answer(
    jetray_server, client, timeouts, subject, slow
):
    body, _, expected = CHANGES[subject]
    resume = stall(jetray_server.broker.actors(0, slow))
    answer = asyncio.create_task(client.api(subject, body))
    await eventually(lambda: len(timeouts) >= 3 or answer.done())
    assert not answer.done()
    resume()
    assert not code(await answer) and answer.result().items() >= expected.items()


@pytest.mark.parametrize("subject", CHANGES)
async def test_a_change_whose_leader_dies_before_its_answer_is_never_called_unavailable(
    jetray_server, client, subject
):
    cluster, (body, kind, expected) = jetray_server.broker, CHANGES[subject]
    lost = lose_responses(cluster)
    answer = asyncio.create_task(client.api(subject, body))
    await eventually(lambda: lost)
    await cluster.kill(0, kind)
    if subject == "STREAM.PURGE.S":  # a second one might remove later messages
        assert code(await answer) == 10004
    else:
        assert not code(await answer) and answer.result().items() >= expected.items()


async def test_a_delete_whose_leader_dies_is_not_judged_by_a_catalog_that_lags(
    jetray_server, client, monkeypatch
):
    cluster = jetray_server.broker
    monkeypatch.setattr(cluster.actors(0, "gateway")[0]._catalog, "apply", lambda update: None)
    lost = lose_responses(cluster)
    answer = asyncio.create_task(client.api("STREAM.DELETE.S"))
    await eventually(lambda: lost)
    await cluster.kill(0, "meta")
    assert (await answer).get("success")


async def test_an_ephemeral_consumer_is_deleted_when_its_creation_is_answered_with_an_error(
    jetray_server, client, timeouts, monkeypatch
):
    monkeypatch.setattr(outcomes, "SLOW_CALL_S", 0.03)
    stall(jetray_server.broker.actors(0, "meta"))
    ephemeral = {"stream_name": "S", "config": {"inactive_threshold": 3600 * 10**9}}
    assert code(await client.api("CONSUMER.CREATE.S", ephemeral)) == 10004
    assert code(await client.api("CONSUMER.CREATE.S.D", DURABLE)) == 10004
    assert (await client.api("CONSUMER.NAMES.S"))["consumers"] == ["C", "D"]


async def test_a_request_waits_for_a_silent_leader_for_a_bounded_time(
    jetray_server, client, timeouts, monkeypatch
):
    monkeypatch.setattr(replica_client, "SLOW_CALL_S", 0.05)
    stall(jetray_server.broker.actors(0, "stream"))
    assert code(await client.api("STREAM.PURGE.S")) == 10004
    assert len(timeouts) == 5


async def test_a_change_is_not_sent_again_once_a_later_one_has_come():
    resender, first, resent = outcomes.Resender(), asyncio.Future(), []

    async def send(name):
        resent.append(name)

    earlier = asyncio.create_task(resender.outcome(("S",), first, lambda: send("earlier")))
    await asyncio.sleep(0)
    await resender.outcome(("S",), send("later"), None)
    first.set_exception(errors.OUTCOME_UNKNOWN())
    with pytest.raises(errors.ApiError, match="may yet take effect"):
        await earlier
    assert resent == ["later"]
