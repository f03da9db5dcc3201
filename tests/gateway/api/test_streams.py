"""The API's answers about streams. Those with a `server` hold for nats-server too."""

import asyncio

import pytest

from jetray.gateway.api import dispatch
from jetray.meta.catalog import queries


def code(answer):
    return answer.get("error", {}).get("err_code")


async def create(client, name, **config):
    return await client.api(f"STREAM.CREATE.{name}", {"name": name, **config})


REFUSALS = [
    ("STREAM.CREATE.A", {"name": "A", "max_msgs": 5}, 10058),
    ("STREAM.CREATE.B", {"name": "B", "subjects": ["a.x"]}, 10065),
    ("STREAM.CREATE.B", {"name": "C"}, 10056),
    ("STREAM.CREATE.B", b"{", 10025),
    ("STREAM.CREATE.a/b", {"name": "a/b"}, 10128),
    ("STREAM.UPDATE.B", {"name": "B"}, 10059),
    ("STREAM.UPDATE.A", {"name": "A", "storage": "memory"}, 10052),
    ("STREAM.DELETE.B", None, 10059),
    ("STREAM.DELETE.A", {"x": 1}, 10038),
    ("STREAM.INFO.B", None, 10059),
    ("STREAM.PURGE.B", None, 10059),
    ("STREAM.MSG.GET.B", {"seq": 1}, 10059),
    ("STREAM.LIST", {"x": 1}, 10025),
    ("CONSUMER.INFO.B.C", None, 10059),
    ("CONSUMER.INFO.A.C", None, 10014),
    ("CONSUMER.DELETE.A.C", None, 10014),
    ("CONSUMER.NAMES.B", None, 10059),
    ("CONSUMER.LIST.B", None, 10059),
    ("CONSUMER.CREATE.A.a/b", {"stream_name": "A", "config": {"name": "a/b"}}, 10127),
]


async def test_bad_requests_get_their_codes_and_change_nothing(server):
    client = await server.raw()
    config = (await create(client, "A", subjects=["a.*"]))["config"]
    answers = [(subject, code(await client.api(subject, body))) for subject, body, _ in REFUSALS]
    assert answers == [(subject, expected) for subject, _, expected in REFUSALS]
    assert (await client.api("STREAM.NAMES"))["streams"] == ["A"]
    assert (await client.api("STREAM.INFO.A"))["config"] == config


async def test_api_level_that_is_too_high_is_refused(server):
    client = await server.raw()
    answers = [
        await client.api("STREAM.INFO.A", headers={"Nats-Required-Api-Level": level})
        for level in ("1", "99", "x")
    ]
    assert list(map(code, answers)) == [10059, 10185, 10185]


async def test_names_are_sorted_filtered_and_paged(server):
    client = await server.raw()
    assert (await client.api("STREAM.NAMES"))["streams"] is None
    for name in "CAB":
        await create(client, name, subjects=[f"{name == 'B'}.{name}"])
    pages = [{}, {"offset": 2}, {"offset": 9}, {"subject": "False.>"}]
    answers = [await client.api("STREAM.NAMES", page) for page in pages]
    assert [(each["total"], each["offset"], each["streams"] or []) for each in answers] == [
        (3, 0, ["A", "B", "C"]),
        (3, 2, ["C"]),
        (3, 3, []),
        (2, 0, ["A", "C"]),
    ]


async def test_list_stops_at_its_page_size(jetray_server, monkeypatch):
    monkeypatch.setattr(queries, "LIST_PAGE", 2)
    client = await jetray_server.raw()
    for name in "ABC":
        await create(client, name)
    pages = [await client.api("STREAM.LIST", {"offset": offset}) for offset in (0, 2)]
    assert [[s["config"]["name"] for s in page["streams"]] for page in pages] == [["A", "B"], ["C"]]


async def test_account_info_adds_up_its_streams(server):
    client = await server.raw()
    await create(client, "F", max_bytes=5000)
    await create(client, "M", storage="memory")
    await client.api("CONSUMER.CREATE.F.C", {"stream_name": "F", "config": {"durable_name": "C"}})
    for subject in "FFM":
        await client.request(subject, b"hello")
    sizes = [(await client.api(f"STREAM.INFO.{name}"))["state"]["bytes"] for name in "FM"]
    info = await client.api("INFO")
    assert [info["storage"], info["memory"]] == sizes
    assert (info["streams"], info["consumers"], info["reserved_storage"]) == (2, 1, 5000)
    assert info["api"]["level"] == 5


async def test_changes_are_announced_and_audited(server):
    client = await server.raw()
    actions = await client.sub("$JS.EVENT.ADVISORY.STREAM.*.A")
    audits = await client.sub("$JS.EVENT.ADVISORY.API")
    await create(client, "A")
    await client.api("STREAM.UPDATE.A", {"name": "A", "max_msgs": 1})
    await client.api("STREAM.DELETE.A")
    # nats-server answers before it audits, and from several threads, so its order varies.
    events = [(await client.next_msg(actions)).json()["action"] for _ in range(3)]
    audited = [(await client.next_msg(audits)).json() for _ in range(3)]
    requests = [(audit["subject"], audit.get("request", "")) for audit in audited]
    arrange = list if server.is_jetray else sorted
    assert arrange(events) == arrange(["create", "modify", "delete"])
    assert arrange(requests) == arrange(
        [
            ("$JS.API.STREAM.CREATE.A", '{"name": "A"}'),
            ("$JS.API.STREAM.UPDATE.A", '{"name": "A", "max_msgs": 1}'),
            ("$JS.API.STREAM.DELETE.A", ""),
        ]
    )


async def test_reply_means_that_every_gateway_sees_the_change(jetray_cluster):
    clients = [await jetray_cluster.raw(node) for node in range(3)]
    for turn in range(6):
        one, two, three = (clients[(turn + step) % 3] for step in range(3))
        await create(one, "S", num_replicas=3, subjects=["old"])
        assert (await two.request("old", b"")).json()["seq"] == 1
        config = {"stream_name": "S", "config": {"durable_name": "C"}}
        await one.api("CONSUMER.DURABLE.CREATE.S.C", config)
        assert (await three.request("$JS.API.CONSUMER.MSG.NEXT.S.C")).subject == "old"
        await two.api("STREAM.UPDATE.S", {"name": "S", "num_replicas": 3, "subjects": ["new"]})
        assert (await three.request("new", b"")).json()["seq"] == 2
        assert (await one.request("old", b"")).status == "503"
        await three.api("STREAM.DELETE.S")
        assert (await one.request("new", b"")).status == "503"
        assert code(await two.api("CONSUMER.INFO.S.C")) == 10059


async def test_request_keeps_its_place_behind_publishes(jetray_cluster):
    client = await jetray_cluster.raw()
    await create(client, "S", num_replicas=3)
    inbox = await client.sub("info")
    await client.send(b"PUB S 0\r\n\r\nPUB $JS.API.STREAM.PURGE.S info 0\r\n\r\nPUB S 0\r\n\r\n")
    assert (await client.next_msg(inbox)).json()["purged"] == 1


async def test_racing_creates_make_one_stream(jetray_cluster):
    clients = [await jetray_cluster.raw(node) for node in range(3)]
    racing = (create(client, "S", max_msgs=number) for number, client in enumerate(clients, 1))
    assert sorted(code(answer) or 0 for answer in await asyncio.gather(*racing)) == [
        0,
        10058,
        10058,
    ]


@pytest.mark.parametrize("subject", ["$JS.API.NOTHING", "$JS.API.STREAM.INFO", "$JETRAY.NOTHING"])
async def test_unknown_subject_has_no_responders(jetray_server, subject):
    assert (await (await jetray_server.raw()).request(subject)).status == "503"


async def test_calls_past_the_limit_are_refused(jetray_server, monkeypatch):
    monkeypatch.setattr(dispatch, "CALLS_IN_FLIGHT", 0)
    assert code(await (await jetray_server.raw()).api("STREAM.INFO.S")) == 10167
