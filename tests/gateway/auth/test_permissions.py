"""Accounts and permissions: what a user cannot read, write or have the server do."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jetray.gateway.api.call_table import effects_of
from jetray.gateway.api.replica_client import Query
from jetray.gateway.auth.authorizer import Authorizer
from jetray.gateway.auth.config import Permissions, SubjectRules
from jetray.gateway.auth.permissions import PermissionSet
from jetray.gateway.limits import TURN_CHECKS
from jetray.gateway.routing.sublist import Sublist
from jetray.meta.api.streams import StreamApi
from jetray.protocol.framing import MessageBatch
from jetray.protocol.subjects import matches
from jetray.wire.gateway import Deliveries
from loadtest.brokers import NatsServer
from tests.gateway.auth.test_authentication import auth_config, rig_of
from tests.gateway.client.test_against_nats import PUB, answer
from tests.gateway.rig import ACCOUNT
from tests.gateway.routing.test_router import filters, subjects
from tests.support import tools

RULES = {
    "publish": {"allow": ["a", "open.>", "$JS.>", "$JETRAY.>"], "deny": ["open.shut"]},
    "subscribe": {
        "allow": ["a", "open.>", "_INBOX.>", "news.>", "jobs v1.*"],
        "deny": ["open.secret.>", "_INBOX.theirs.>", "open.work q"],
    },
}
SERVICE = {"publish": {"allow": ["a"]}, "responses": {"max": 2}}


def users(rules=RULES):
    limited = {"token": "limited", "permissions": rules}
    accounts = {
        "$G": {"users": {"limited": limited, "free": {"token": "free"}}},
        "OTHER": {"users": {"other": {"token": "other"}}, "jetstream": {"max_streams": 3}},
        "SYS": {"system": True, "users": {"admin": {"token": "admin"}}},
    }
    return json.dumps({"accounts": accounts})


@pytest.fixture
async def rig():
    async with rig_of(users(), nodes=2) as rig:
        yield rig


SAME = {
    "publish": b"SUB open.* 1\r\nPUB open.x 0\r\n\r\nPUB b 0\r\n\r\nPUB open.shut 0\r\n\r\n",
    "publish with a reply of its own choice": b"SUB a 1\r\nPUB a anywhere 0\r\n\r\n",
    "no 503 for what is refused": b"SUB a 1\r\nPUB b a 0\r\n\r\n",
    "subscribe": b"SUB b 1\r\nSUB > 2\r\nSUB open.secret.* 3\r\nSUB a 4\r\n" + PUB,
    "denied part of a wildcard": b"SUB open.> 1\r\nPUB open.secret.x 0\r\n\r\nPUB open.y 0\r\n\r\n",
    "queues": b"SUB jobs 1\r\nSUB jobs v2.a 2\r\nSUB jobs v1.a 3\r\nSUB open.work q 4\r\n"
    + b"SUB open.work r 5\r\nSUB open.work 6\r\n",
}


@pytest.fixture(scope="module")
def nats_port(tmp_path_factory):
    tools.pinned("nats-server")
    people = [{"user": "u", "password": "p", "permissions": RULES}, {"user": "o", "password": "p"}]
    text = f"authorization: {json.dumps({'users': people})}\nno_auth_user: o".replace(
        '"$', '"\\x24'
    )
    with NatsServer(tmp_path_factory.mktemp("nats"), config=text) as broker:
        yield broker.ports[0]


@pytest.mark.parametrize("case", SAME)
async def test_the_answer_is_nats_servers(nats_port, case):
    data = (
        b'CONNECT {"verbose":false,"headers":true,"no_responders":true,"user":"u","pass":"p"}\r\n'
    )
    text = json.dumps(
        {"accounts": {"A": {"users": {"u": {"password": "p", "permissions": RULES}}}}}
    )
    async with rig_of(text) as rig:
        ours, theirs = [await answer(port, data + SAME[case]) for port in (rig.port, nats_port)]
    # Errors about a read's publishes come before its deliveries.
    assert sorted(ours.split(b"\r\n")) == sorted(theirs.split(b"\r\n"))


@settings(max_examples=200)
@given(st.lists(filters, max_size=3), st.lists(filters, max_size=2), st.lists(subjects, min_size=1))
def test_admitting_by_runs_is_judging_each_message(allow, deny, column):
    rules = SubjectRules(*(tuple(each.decode() for each in part) for part in (allow, deny)))
    refused, numbers, absent = [], [b"%d" % n for n in range(len(column))], [b""] * len(column)
    guard = Authorizer(
        PermissionSet(Permissions(rules)),
        Sublist(),
        lambda name: None,
        effects_of,
        refused.append,
        float,
    )
    expected = [
        number
        for number, subject in zip(numbers, column, strict=True)
        if all(subject.split(b"."))
        and any(matches(rule, subject) for rule in allow)
        and not any(matches(rule, subject) for rule in deny)
    ]
    assert (
        guard.filter_publishes(MessageBatch(column, absent, absent, numbers)).payloads == expected
    )
    assert len(refused) == len(column) - len(expected)


async def test_a_long_read_is_checked_whole_and_keeps_its_order(rig):
    client, listener = await rig.raw(auth_token="limited"), await rig.raw(auth_token="free")
    await listener.sub(">")
    count = 3 * TURN_CHECKS + 1
    await client.send(b"".join(b"PUB open.%d 0\r\n\r\nPUB b 0\r\n\r\n" % n for n in range(count)))
    assert len(await client.violations()) == count
    assert [each.subject for each in await listener.received()] == [
        f"open.{n}" for n in range(count)
    ]


@pytest.mark.parametrize("node", [0, 1])
async def test_nothing_shows_that_another_account_listens(rig, node):
    stream, listener = rig.stream("S", "stored"), await rig.raw(node, auth_token="free")
    consumer, other = rig.consumer("S", "C"), await rig.raw(auth_token="other")
    await listener.sub(">"), await listener.sub("a", "q")
    for subject in ("a", "stored", "$JS.ACK.S.C.1.1.1.1.1", "$JS.API.CONSUMER.MSG.NEXT.S.C"):
        assert (await other.request(subject)).status == "503"
    assert (await listener.received(), stream.drain(), consumer.drain()) == ([], [], [])


async def test_a_request_carries_its_accounts_quota(rig):
    stream = rig.stream("S")
    rig.apis[0].context.replicas.request("S", Query(StreamApi.create, "OTHER", []))
    assert (await stream.next()).quota.max_streams == 3


@pytest.mark.parametrize(
    "subject",
    [
        "$JS.API.META.LEADER.STEPDOWN",
        "$JS.API.SERVER.REMOVE",
        "$JS.API.ACCOUNT.PURGE.OTHER",
        "$JETRAY.NODE.DRAIN",
        "$JETRAY.NOT.YET.INVENTED",
        "$SYS.REQ.SERVER.PING",
    ],
)
async def test_only_the_system_account_operates_the_cluster(rig, subject):
    user, admin = await rig.raw(auth_token="free"), await rig.raw(auth_token="admin")
    assert (await user.request(subject)).json()["error"]["code"] == 403
    await admin.pub(subject)
    await admin.flush()
    assert [call.account for call in rig.apis[0].calls] == ["SYS"]


@pytest.mark.parametrize("node", [0, 1])
async def test_what_is_denied_does_not_come_by_wildcard_queue_or_consumer(rig, node):
    client, publisher = await rig.raw(node, auth_token="limited"), await rig.raw(auth_token="free")
    await client.sub("open.>"), await client.sub("open.>", "q")
    await publisher.send(b"PUB open.secret.x 0\r\n\r\nPUB open.work 0\r\n\r\n")
    await publisher.flush()
    shown, absent = [b"open.secret.x", b"open.end"], [b"", b""]
    rig.consumer("S", "C").answer(Deliveries(ACCOUNT, b"open.to", shown, absent, absent, absent))
    got = [(await client.next_msg()).subject for _ in range(3)]
    assert (got, await client.received()) == (["open.work", "open.end", "open.end"], [])


async def test_a_member_that_may_not_see_a_message_leaves_it_to_the_others(rig):
    barred, member = await rig.raw(auth_token="limited"), await rig.raw(auth_token="free")
    await barred.sub("open.>", "q"), await member.sub("open.>", "q")
    await member.send(b"PUB open.secret.x 0\r\n\r\n" * 50)
    assert len(await member.received()) == 50


def push(subject):
    return {"config": {"deliver_subject": subject}}


def dead(subject):
    return {"config": {"metadata": {"jetray.dead_letter": subject}}}


def republish(dest):
    return {"subjects": ["new.*"], "republish": {"src": "new.*", "dest": dest}}


HIDDEN = 'Subscription to "open.secret.>"'


@pytest.mark.parametrize(
    ("action", "body", "refusal"),
    [
        ("CONSUMER.CREATE.PLAIN.C", push("_INBOX.mine"), None),
        ("CONSUMER.CREATE.PLAIN.C", push("open.x"), None),
        ("CONSUMER.CREATE.PLAIN.C", push("news.x"), 'Publish to "news.x"'),
        ("CONSUMER.CREATE.PLAIN", push("_INBOX.theirs.1"), 'Publish to "_INBOX.theirs.1"'),
        ("CONSUMER.DURABLE.CREATE.PLAIN.C", push("open.shut"), 'Publish to "open.shut"'),
        ("CONSUMER.CREATE.PLAIN.C", dead("open.dead"), None),
        ("CONSUMER.CREATE.PLAIN.C", dead("_INBOX.x"), 'Publish to "_INBOX.x"'),
        ("STREAM.SNAPSHOT.PLAIN", {"deliver_subject": "b"}, 'Publish to "b"'),
        ("STREAM.CREATE.NEW", republish("open.copy.{{wildcard(1)}}"), None),
        ("STREAM.CREATE.NEW", republish("open.{{ Wildcard(1) }}"), 'Publish to "open.*"'),
        ("STREAM.CREATE.NEW", republish("open.{{split(1,.)}}.x"), 'Publish to "open.>"'),
        ("STREAM.RESTORE.NEW", {"config": republish("b.$1")}, 'Publish to "b.*"'),
        ("STREAM.CREATE.NEW", {"subjects": ["open.*.x"]}, HIDDEN),
        ("STREAM.CREATE.NEW", {"sources": [{"name": "PLAIN"}]}, None),
        ("STREAM.CREATE.NEW", {"sources": [{"name": "SECRET"}]}, HIDDEN),
        ("STREAM.CREATE.NEW", {"mirror": {"name": "NO_LEADER"}}, HIDDEN),
        ("STREAM.UPDATE.SECRET", {"subjects": ["new"]}, HIDDEN),
        ("STREAM.INFO.SECRET", None, None),
        ("STREAM.INFO.SECRET", {"subjects_filter": ">"}, HIDDEN),
        ("STREAM.MSG.GET.PLAIN", {"seq": 1}, None),
        ("STREAM.MSG.GET.SECRET", {"seq": 1}, HIDDEN),
        ("DIRECT.GET.SECRET.open.secret.x", None, HIDDEN),
        ("CONSUMER.CREATE.SECRET.C", {}, HIDDEN),
        ("CONSUMER.MSG.NEXT.SECRET.C", None, HIDDEN),
        ("CONSUMER.CREATE.PLAIN.C", {"Config": {"DELIVER_SUBJECT": "b"}}, 'Publish to "b"'),
        ("CONSUMER.CREATE.PLAIN.C", push("b") | {"Config": {"name": "C"}}, 'Publish to "b"'),
        ("CONSUMER.CREATE.PLAIN.C", push("b") | {"Config": None}, 'Publish to "b"'),
        ("STREAM.SNAPSHOT.PLAIN", {"Deliver_Subject": "b"}, 'Publish to "b"'),
        ("STREAM.RESTORE.NEW", {"CONFIG": {"RePublish": {"Dest": "b"}}}, 'Publish to "b"'),
        ("STREAM.CREATE.NEW", {"\u017fources": [{"Name": "SECRET"}]}, HIDDEN),
        ("STREAM.INFO.SECRET", {"Subjects_Filter": ">"}, HIDDEN),
        ("STREAM.CREATE.NEW", {"subjects": 1, "sources": [1], "mirror": []}, None),
        ("STREAM.CREATE.NEW", b"[" * 10_000, None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_jetstream_does_nothing_for_a_user_that_its_rules_forbid(rig, action, body, refusal):
    rig.stream("PLAIN", "plain"), rig.stream("SECRET", "open.secret.*")
    client = await rig.raw(auth_token="limited")
    await client.pub(f"$JS.API.{action}", body, reply="_INBOX.1")
    assert await client.violations() == ([refusal] if refusal else [])
    assert len(rig.apis[0].calls) == (refusal is None)


async def test_a_groups_keys_and_dead_letters_are_bound_too(rig):
    rig.stream("PLAIN", "plain"), rig.stream("OPEN", "a"), rig.stream("SECRET", "open.secret.*")
    client = await rig.raw(auth_token="limited")
    for action in ("KEYS.PLAIN", "KEYS.SECRET", "REPLAY.PLAIN", "REPLAY.OPEN"):
        await client.pub(f"$JETRAY.GROUP.{action}.C")
    assert await client.violations() == [HIDDEN, 'Publish to "plain"', HIDDEN]


async def test_replay_to_a_copy_is_held_to_the_subjects_of_its_origins(rig):
    rig.stream("PLAIN", "plain"), rig.stream("COPY", copied_streams=("PLAIN",))
    rig.stream("PART", "a", imported_subjects=(b"part",))
    client = await rig.raw(auth_token="limited")
    for stream in ("COPY", "PART"):
        await client.pub(f"$JETRAY.GROUP.REPLAY.{stream}.C")
    assert await client.violations() == ['Publish to "plain"', 'Publish to "part"']


@pytest.mark.parametrize("prefix", ["$JS.ACK", "$JS.FC"])
async def test_an_ack_that_asks_for_more_is_held_to_the_rules_for_a_pull(prefix):
    shut = "$JS.API.CONSUMER.MSG.NEXT.OPEN.SHUT"
    async with rig_of(users(RULES | {"publish": {"deny": [shut]}})) as rig:
        rig.stream("OPEN", "a"), rig.stream("SECRET", "open.secret.*")
        client = await rig.raw(auth_token="limited")
        for names in ("OPEN.C", "OPEN.SHUT", "SECRET.C"):
            for body in (b"+ACK", b"+NXT 5"):
                await client.pub(f"{prefix}.{names}.1.1.1.1.0", body, reply="_INBOX.1")
        assert await client.violations() == [f'Publish to "{shut}"', HIDDEN]


@pytest.mark.parametrize("subject", ["a", "$JS.API.INFO", "$JS.API.CONSUMER.MSG.NEXT.S.C"])
async def test_the_server_answers_only_where_the_user_could_publish_or_in_its_inbox(rig, subject):
    rig.stream("S", "a"), rig.consumer("S", "C")
    client = await rig.raw(auth_token="limited")
    for reply in ("_INBOX.mine", "open.x", "open.shut", "news.x", "_INBOX.theirs.1"):
        await client.pub(subject, reply=reply)
    refused = ("open.shut", "news.x", "_INBOX.theirs.1")
    assert await client.violations() == [f'Publish with Reply of "{each}"' for each in refused]


async def test_a_service_may_respond_so_many_times_and_cannot_grant_itself_leave():
    async with rig_of(users(SERVICE), nodes=2) as rig:
        service, asker = await rig.raw(auth_token="limited"), await rig.raw(1, auth_token="free")
        await service.sub("a"), await asker.sub("answer")
        await asker.pub("a", reply="answer")
        await service.next_msg()
        await service.send(b"PUB answer 0\r\n\r\n" * 3 + b"PUB a b 0\r\n\r\nPUB b 0\r\n\r\n")
        expected = ['Publish to "answer"', 'Publish with Reply of "b"', 'Publish to "b"']
        assert await service.violations() == expected
        assert [(await asker.next_msg()).subject for _ in range(2)] == ["answer"] * 2


async def test_leave_to_respond_expires():
    async with rig_of(users(SERVICE)) as rig:
        service, asker = await rig.raw(auth_token="limited"), await rig.raw(auth_token="free")
        await service.sub("a")
        await asker.pub("a", reply="answer")
        await service.next_msg()
        rig.clock.now_s = float("inf")
        await service.pub("answer")
        assert await service.violations() == ['Publish to "answer"']


async def test_a_reload_applies_to_subscriptions_that_exist(rig):
    client, publisher = await rig.raw(auth_token="limited"), await rig.raw(auth_token="free")
    await client.sub("a"), await client.sub("open.>")
    await rig.reload(**auth_config(users({"subscribe": {"deny": ["a", "open.now"]}})))
    assert await client.violations() == ['Subscription to "a"']
    for subject in ("a", "open.now", "open.secret.x"):
        await publisher.pub(subject)
    await publisher.flush()
    assert [each.subject for each in await client.received()] == ["open.secret.x"]


@pytest.mark.parametrize(
    ("source", "refusal"),
    [
        ({"name": "OURS"}, None),
        ({"name": "THEIRS"}, "$JS.API.CONSUMER.CREATE.THEIRS.>"),
        (
            {"name": "OURS", "external": {"api": "$JS.far.API"}},
            "$JS.far.API.CONSUMER.CREATE.OURS.>",
        ),
    ],
)
async def test_a_source_takes_leave_to_consume_its_origin(source, refusal):
    rules = {"publish": {"allow": ["$JS.API.>"], "deny": ["$JS.API.*.*.THEIRS.>"]}}
    async with rig_of(users(rules)) as rig:
        client = await rig.raw(auth_token="limited")
        await client.pub("$JS.API.STREAM.CREATE.COPY", {"sources": [source]})
        await client.pub("$JS.API.STREAM.RESTORE.COPY", {"config": {"mirror": source}})
        assert await client.violations() == ([f'Publish to "{refusal}"'] * 2 if refusal else [])


@pytest.mark.parametrize(
    ("name", "value", "refusal"),
    [
        ("Nats-Schedule-Target", "open.y", None),
        ("Nats-Schedule-Target", "open.shut", 'Publish to "open.shut"'),
        ("Nats-Scheduler", "open.shut", 'Publish to "open.shut"'),
        ("Nats-Schedule-Source", "open.secret.x", HIDDEN),
    ],
)
async def test_a_schedule_is_bound_like_its_publisher(rig, name, value, refusal):
    stream, client = rig.stream("S", "open.>"), await rig.raw(auth_token="limited")
    await client.pub("open.x", headers={name: value})
    assert await client.violations() == ([refusal] if refusal else [])
    assert len(stream.drain()) == (refusal is None)
