"""Direct gets, from the clients to the replicas that the test plays."""

import asyncio

import pytest

from jetray.gateway.api.dispatch import ApiDispatcher
from jetray.gateway.api.limits import GETS_PER_REQUEST, QUERY_S
from jetray.gateway.limits import API_CALLS_PER_CONNECTION
from jetray.protocol.api import errors
from jetray.wire.api_call import encode_result
from jetray.wire.gateway import ApiRequest, ApiResponse, GetResults, Gets, Publishes
from tests.gateway.api.test_streams import create
from tests.gateway.rig import Rig
from tests.support.waiting import eventually

GET = b"$JS.API.DIRECT.GET.S"


def get(subject=b".k", body=b"", reply=b"in.1"):
    return b"PUB %b%b %b %d\r\n%b\r\n" % (GET, subject, reply, len(body), body)


def stream_of(rig, *subjects, **fields):
    return rig.stream("S", *subjects, group="s1", **fields)


def answer(replica, gets, *payloads):
    replica.answer(GetResults(gets.id, [b""] * len(payloads), list(payloads)))


@pytest.fixture
async def rig():
    async with Rig(listening=False) as rig:
        rig.apis[0].handler = ApiDispatcher(rig.apis[0].context).handle
        yield rig


@pytest.fixture
async def client(rig):
    return await rig.logged_in(then=b"SUB in.* 1\r\n")


@pytest.fixture
def replicas(rig):
    """A follower on the gateway's node, and a leader elsewhere that allows local reads."""
    follower = stream_of(rig, node="n0")
    follower.withdraw()
    return follower, stream_of(rig, node="n1", local_reads=True)


async def test_a_turns_gets_are_one_request_behind_the_publishes_and_take_no_task(rig, client):
    stream, other = stream_of(rig, "k"), await rig.logged_in(then=b"SUB out 1\r\n")
    tasks = asyncio.all_tasks()
    client.connection.on_data(get(b".a.b"))
    other.connection.on_data(b"PUB k 0\r\n\r\n" + get(reply=b"out"))
    rig.running[0].flush()
    publishes, gets = stream.drain()
    assert (type(publishes), gets.subjects) == (Publishes, [b"a.b", b"k"])
    assert asyncio.all_tasks() == tasks
    answer(stream, gets, b"1"), answer(stream, gets, b"2")
    rig.running[0].flush()
    assert (client.written, other.written) == (b"MSG in.1 1 1\r\n1\r\n", b"MSG out 1 1\r\n2\r\n")


@pytest.mark.parametrize("request_", [get(b""), get(b".*"), get(b".a.>"), get(body=b"{}")])
async def test_any_other_get_is_an_api_request(rig, client, request_):
    stream = stream_of(rig)
    await client.send(request_)
    assert [type(each) for each in stream.drain()] == [ApiRequest]


@pytest.mark.parametrize(("level", "sent"), [(1, [Gets]), (999, [])])
async def test_a_get_that_requires_too_high_an_api_level_is_refused(rig, client, level, sent):
    stream, header = stream_of(rig), b"NATS/1.0\r\nNats-Required-Api-Level: %d\r\n\r\n" % level
    await client.send(b"HPUB %b.k in.1 %d %d\r\n%b\r\n" % (GET, len(header), len(header), header))
    assert [type(each) for each in stream.drain()] == sent
    assert (b" 412 " in client.written) == (not sent)


@pytest.mark.parametrize("cause", ["declined", "link"])
async def test_the_unanswered_gets_go_to_the_next_leader(rig, client, cause):
    old = stream_of(rig, term=1)
    await client.send(get(b".a") + get(b".b", reply=b"in.2"))
    gets = await old.next()
    answer(old, gets, b"1")
    new = stream_of(rig, node="n1", term=2)
    if cause == "link":
        rig.running[0].on_link_changed(old.actor, False)
    else:
        old.answer(ApiResponse(gets.id, None))
    again = await new.next()
    assert again.subjects == [b"b"]
    answer(old, gets, b"late"), answer(new, again, b"2")
    rig.running[0].flush()
    assert client.written == b"MSG in.1 1 1\r\n1\r\nMSG in.2 1 1\r\n2\r\n"


async def test_an_overloaded_replica_gives_each_get_429(rig, client):
    stream = stream_of(rig)
    await client.send(get() * 2)
    stream.answer(ApiResponse((await stream.next()).id, encode_result(errors.TOO_MANY_REQUESTS())))
    await eventually(lambda: client.written.count(b" 429 ") == 2)


async def test_a_get_whose_leader_stays_silent_ends_with_no_responders(rig, client):
    stream, rig.clock.now_s = stream_of(rig), float("-inf")
    await client.send(get())
    rig.clock.now_s = None
    await eventually(lambda: b"NATS/1.0 503" in client.written)
    assert GET + b".k" in client.written and len(stream.drain()) == 1


async def test_a_flood_of_gets_waits_in_its_own_socket(rig, client):
    stream, count = stream_of(rig), 3 * API_CALLS_PER_CONNECTION
    client.connection.on_data(get() * count)
    for _ in range(50):
        await asyncio.sleep(0)
    waiting = stream.drain()
    in_flight = sum(len(each.subjects) for each in waiting)
    assert API_CALLS_PER_CONNECTION <= in_flight <= API_CALLS_PER_CONNECTION + GETS_PER_REQUEST + 1
    while count:
        gets = waiting.pop() if waiting else await stream.next()
        assert len(gets.subjects) <= GETS_PER_REQUEST
        answer(stream, gets, *gets.subjects)
        count -= len(gets.subjects)
    await eventually(lambda: not client.paused)


async def test_without_local_reads_only_the_leader_is_asked(rig, client, replicas):
    leader = stream_of(rig, node="n1")
    await client.send(get() + get(b"", b'{"seq":1}'))
    assert (len(replicas[0].drain()), len(leader.drain())) == (0, 2)


@pytest.mark.parametrize("request_", [get(), get(b"", b'{"seq":1}')])
@pytest.mark.parametrize("cause", ["declined", "link"])
async def test_the_local_replica_is_asked_first_and_then_the_leader(
    rig, client, replicas, request_, cause
):
    follower, leader = replicas
    await client.send(request_)
    (asked,) = follower.drain()
    assert leader.drain() == []
    if cause == "link":
        rig.running[0].on_link_changed(follower.actor, False)
    else:
        follower.answer(ApiResponse(asked.id, None))
    assert type(await leader.next()) is type(asked)


async def test_a_local_replica_that_stays_silent_is_given_up_for_the_leader(rig, client, replicas):
    rig.clock.now_s = rig.clock.time()
    await client.send(get())
    rig.clock.now_s += QUERY_S
    assert (await replicas[1].next()).subjects == [b"k"]


async def test_a_batch_that_the_local_replica_may_have_begun_is_not_repeated(rig, client, replicas):
    follower, leader = replicas
    await client.send(get(b"", b'{"seq":1,"batch":5}'))
    rig.running[0].on_link_changed(follower.actor, False)
    await eventually(lambda: b"NATS/1.0 503" in client.written)
    assert (len(follower.drain()), leader.drain()) == (1, [])


async def test_the_local_replica_is_not_asked_while_its_link_is_down(rig, client, replicas):
    for up, asked in (False, [0, 1]), (True, [1, 0]):
        rig.running[0].on_link_changed(replicas[0].actor, up)
        await client.send(get())
        assert [len(each.drain()) for each in replicas] == asked


async def test_every_node_of_a_real_cluster_answers_local_reads(jetray_cluster):
    clients = [await jetray_cluster.raw(node) for node in range(3)]
    config = {"subjects": ["k"], "num_replicas": 3, "allow_direct": True}
    await create(clients[0], "S", metadata={"jetray.reads": "local"}, **config)
    await clients[0].request("k", b"value")

    async def all_read_it():
        asked = (f"{GET.decode()}.k", b""), (GET.decode(), b'{"seq":1}')
        answers = [await client.request(*each) for client in clients for each in asked]
        return all(each.data == b"value" for each in answers)

    await eventually(all_read_it)
