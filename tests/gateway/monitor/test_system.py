"""`$SYS.REQ.` requests, and the `nats` commands that make them."""

import json

from tests.gateway.api.test_cluster import DURABLE, running
from tests.gateway.api.test_streams import create

ACCOUNTS = """
accounts:
  SYS: {system: true, users: {admin: {password: secret}}}
  SHOP: {users: {ann: {password: secret}}}
nodes: {n2: {tags: [ssd]}}
"""


def login(user):
    return {"user": user, "pass": "secret"}


async def ask_servers(client, subject, body, count):
    inbox = await client.sub(f"answers.{subject}")
    await client.pub(f"$SYS.REQ.SERVER.{subject}", body, reply=f"answers.{subject}")
    answers = [(await client.next_msg(inbox)).json() for _ in range(count)]
    await client.unsub(inbox)
    return {answer["server"]["name"]: answer for answer in answers}


async def test_every_node_answers_for_itself(tmp_path):
    async with running(tmp_path, 3, ACCOUNTS) as (_, server):
        admin, ann = await server.raw(**login("admin")), await server.raw(2, **login("ann"))
        await create(ann, "S", placement={"tags": ["ssd"]})
        await ann.api("CONSUMER.CREATE.S.C", DURABLE)
        await ann.request("S", b"x")

        pings = await ask_servers(admin, "PING", None, 3)
        assert {name: each["statsz"]["connections"] for name, each in pings.items()} == {
            "n1": 1,
            "n2": 0,
            "n3": 1,
        }
        jsz = await ask_servers(admin, "PING.JSZ", {"consumer": True}, 3)
        assert [jsz[name]["data"]["messages"] for name in ("n1", "n2", "n3")] == [0, 1, 0]
        (account,) = jsz["n2"]["data"]["account_details"]
        assert account["name"] == "SHOP"
        assert account["stream_detail"][0]["consumer_detail"][0]["num_pending"] == 1

        assert list(await ask_servers(admin, "PING.VARZ", {"tags": ["SSD"]}, 1)) == ["n2"]
        connz = await ask_servers(admin, f"{pings['n3']['server']['id']}.CONNZ", None, 1)
        assert [each["authorized_user"] for each in connz["n3"]["data"]["connections"]] == ["ann"]


async def test_other_accounts_learn_only_who_they_are(tmp_path):
    async with running(tmp_path, 1, ACCOUNTS) as (_, server):
        ann = await server.raw(**login("ann"))
        user = (await ann.request("$SYS.REQ.USER.INFO")).json()["data"]
        assert (user["user"], user["account"]) == ("ann", "SHOP")
        assert list((await ann.request("$SYS.REQ.SERVER.PING.CONNZ")).json()) == ["error"]


async def test_bad_options_get_an_error(jetray_server):
    client = await jetray_server.raw()
    assert (await client.request("$SYS.REQ.SERVER.PING.CONNZ", {"offset": -1})).json()["error"]
    assert (await client.request("$SYS.REQ.SERVER.PING.NOTHING")).status == "503"


async def test_nats_cli_lists_servers_and_reports(jetray_cluster, nats_cli):
    url = jetray_cluster.url
    await create(await jetray_cluster.raw(), "S", num_replicas=3)
    listed = json.loads(await nats_cli(url, "server", "list", "3", "--json"))
    assert sorted(each["server"]["name"] for each in listed) == ["n1", "n2", "n3"]
    report = await nats_cli(url, "server", "report", "jetstream", "3")
    assert all(word in report for word in ("n1", "n2", "n3", "RAFT Meta Group"))
    assert "$G" in await nats_cli(url, "account", "info")


async def test_traffic_is_counted_in_headers_and_payloads(jetray_server):
    talker, asker = await jetray_server.raw(name="talker"), await jetray_server.raw()
    await talker.sub("echo")
    await talker.pub("echo", b"12345", headers=b"NATS/1.0\r\nA: b\r\n\r\n")
    await talker.pub("nobody", b"123")
    await talker.flush()
    totals = (await asker.request("$SYS.REQ.SERVER.PING.VARZ")).json()["data"]
    listed = (await asker.request("$SYS.REQ.SERVER.PING.CONNZ")).json()["data"]["connections"]
    counts = [listed[0][key] for key in ("in_msgs", "in_bytes", "out_msgs", "out_bytes")]
    assert (counts, totals["in_bytes"], totals["out_bytes"]) == ([2, 26, 1, 23], 26, 23)
