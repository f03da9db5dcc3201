"""The monitoring port, and its page in a real browser."""

import asyncio
import os
import re
import socket
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import aiohttp
import yaml
from prometheus_client.parser import text_string_to_metric_families

from jetray.gateway.auth.config import Account, AuthConfig, TlsConfig, User
from jetray.gateway.monitor.http import HttpMonitor
from jetray.workers.pools.metrics import PoolMetrics
from tests.gateway.api.test_cluster import DURABLE, running
from tests.gateway.api.test_streams import create
from tests.gateway.keys import Authority
from tests.gateway.monitor.test_system import ACCOUNTS
from tests.support import tools
from tests.support.waiting import eventually

HOSTILE = "<img/src=x>"
GROUP = {
    **DURABLE["config"],
    "metadata": {"jetray.group.key": "subject", "jetray.group.state": "true"},
}
ALERTS = Path(__file__).parents[3] / "examples/alerts.yaml"


@asynccontextmanager
async def monitor_of(cluster, node=0):
    """A session for a node's monitor, on loopback."""
    (gateway,) = cluster.actors(node, "gateway")
    monitor = HttpMonitor(gateway.api.stats)
    url = await monitor.serve(socket.create_server(("127.0.0.1", 0)))
    try:
        async with aiohttp.ClientSession(url) as session:
            yield url, session
    finally:
        await monitor.close()


async def get(session, path, **options):
    async with session.get(path, **options) as response:
        is_json = response.content_type == "application/json"
        return response.status, await (response.json() if is_json else response.text())


async def test_endpoints_describe_the_node(jetray_server):
    client = await jetray_server.raw(name="packer")
    await client.sub("orders.*")
    await create(client, "S")
    await client.request("S", b"x")
    async with monitor_of(jetray_server.broker) as (_, session):
        _, varz = await get(session, "/varz")
        assert (varz["server_name"], varz["connections"], varz["in_msgs"]) == ("n1", 1, 2)
        _, connz = await get(session, "/connz?subs=1")
        assert connz["connections"][0]["name"] == "packer"
        assert "orders.*" in connz["connections"][0]["subscriptions_list"]
        _, jsz = await get(session, "/jsz?streams=true")
        assert jsz["account_details"][0]["stream_detail"][0]["state"]["messages"] == 1
        assert (await get(session, "/connz?offset=x"))[0] == 400
        assert (await get(session, "/varz", headers={"Host": "other.example"}))[0] == 403


async def test_node_that_is_stopping_is_live_but_not_ready(jetray_server):
    cluster = jetray_server.broker
    async with monitor_of(cluster) as (_, session):
        assert await get(session, "/healthz") == (200, {"status": "ok", "status_code": 200})
        await cluster.actors(0, "gateway")[0].gateway.lame_duck(0, 0)
        assert (await get(session, "/healthz"))[0] == 503
        assert (await get(session, "/healthz?js-enabled-only=true"))[0] == 200


async def test_where_clients_need_a_login_only_operators_get_in(tmp_path):
    async with (
        running(tmp_path, 1, f"token: sesame\n{ACCOUNTS}") as (cluster, _),
        monitor_of(cluster) as (_, session),
    ):
        logins = {
            "": 401,
            "Basic !": 401,
            "Bearer wrong": 401,
            "Basic YW5uOnNlY3JldA==": 401,  # ann:secret
            "Basic YWRtaW46d3Jvbmc=": 401,  # admin:wrong
            "Basic YWRtaW46c2VjcmV0": 200,  # admin:secret
            "Basic OnNlc2FtZQ==": 200,  # :sesame
            "Bearer sesame": 200,
        }
        for path in ("/", "/overview", "/metrics", "/varz", "/connz", "/jsz"):
            for login, status in logins.items():
                answer = await get(session, path, headers={"Authorization": login})
                assert answer[0] == status, (path, login)
                assert "sesame" not in str(answer) and "secret" not in str(answer)
        assert (await get(session, "/healthz"))[0] == 200


async def test_a_reload_that_brings_the_first_user_closes_the_port_to_others(jetray_server):
    (actor,) = jetray_server.broker.actors(0, "gateway")
    accounts = {"A": Account(users={"guest": User(anonymous=True)})}

    async def status(url):
        with suppress(aiohttp.ClientError):  # the port closes its connections at a reload
            async with aiohttp.ClientSession(url) as session:
                return (await get(session, "/connz?subs=1"))[0]

    async with monitor_of(jetray_server.broker) as (url, _):
        assert await status(url) == 200
        actor.gateway.auth.configure(AuthConfig(accounts=accounts))
        assert await eventually(partial(status, url)) == 401


async def test_metrics_count_each_asset_once_and_cover_the_alerts(jetray_cluster):
    client, name = await jetray_cluster.raw(), 'a"b'
    await create(client, name, num_replicas=3)
    await client.api(f"CONSUMER.CREATE.{name}.C", {"stream_name": name, "config": GROUP})
    for _ in range(3):
        await client.request(name, b"x")
    samples = []
    for node in range(3):
        async with monitor_of(jetray_cluster.broker, node) as (_, session):
            families = text_string_to_metric_families((await get(session, "/metrics"))[1])
            samples += [sample for family in families for sample in family.samples]

    def values(metric, **labels):
        named = (each for each in samples if each.name == f"jetray_{metric}")
        return [each.value for each in named if labels.items() <= each.labels.items()]

    assert values("stream_messages", stream=name) == values("consumer_backlog", consumer="C") == [3]
    assert values("group_ready_keys") == [1]
    assert values("replica_up", kind="stream") == [1, 1, 1]
    assert sum(values("sync_seconds_count", kind="stream")) >= 6
    assert sum(values("commit_seconds_count", kind="stream")) >= 1
    rules = [
        rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]
    ]
    used = {metric for rule in rules for metric in re.findall(r"jetray_\w+", rule["expr"])}
    samples += [sample for family in PoolMetrics("p").collect() for sample in family.samples]
    assert used and used <= {sample.name for sample in samples}


async def browse(url, profile, *options):
    tools.require_program("chromium")
    quiet = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
    ]
    browser = await asyncio.create_subprocess_exec(
        *("chromium", *quiet, f"--user-data-dir={profile}", *options, url),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
    )
    return (await browser.communicate())[0].decode()


async def test_page_shows_the_cluster_and_keeps_names_as_text(tmp_path):
    async with running(tmp_path / "data", 3) as (cluster, server):
        client = await server.raw()
        await create(client, "<script", subjects=[f"{HOSTILE}.*"], num_replicas=3)
        config = GROUP | {"durable_name": "&amp;", "filter_subject": f"{HOSTILE}.<b>"}
        await client.api(
            "CONSUMER.CREATE.<script.&amp;", {"stream_name": "<script", "config": config}
        )
        await client.request(f"{HOSTILE}.<b>", b"x")
        await client.request(f"{HOSTILE}.<b>", b"y")
        pull = "$JS.API.CONSUMER.MSG.NEXT.<script.&amp;"
        delivery = await client.request(pull, {"batch": 1, "jetray_member": "<i>"})
        await client.request(delivery.reply, b'-NAK {"delay": 3600000000000}')
        await client.sub("waiting")
        await client.pub(pull, {"batch": 1, "jetray_member": "<i>"}, reply="waiting")
        await client.request("$JETRAY.NODE.DRAIN", {"node": "n3"})
        async with monitor_of(cluster) as (url, _):
            page = await browse(
                url, tmp_path / "profile", "--virtual-time-budget=3000", "--dump-dom"
            )
    assert "3 of 3 nodes are up" in page and "up, draining" in page
    assert "no suitable peers for placement" in page
    assert "&lt;script &gt; &amp;amp;" in page and "&lt;img/src=x&gt;.&lt;b&gt;" in page
    assert "&lt;i&gt; (0)" in page and ">delayed<" in page
    assert ">%3Cimg%2Fsrc%3Dx%3E.%3Cb%3E<" in page  # a key, as `jetray group` takes it
    assert "<img" not in page and "<b>" not in page and "<i>" not in page
    assert page.count("<polyline") == 4


async def test_a_reload_gives_the_port_its_new_certificate(jetray_server, tmp_path):
    (actor,) = jetray_server.broker.actors(0, "gateway")
    tls = TlsConfig(str(tmp_path / "server.pem"), str(tmp_path / "server.key"))

    async def answers(url, authority):
        with suppress(aiohttp.ClientError):
            async with aiohttp.ClientSession() as session:
                return await get(session, f"{url}/healthz", ssl=authority.client())

    async with monitor_of(jetray_server.broker) as (url, _):
        for _ in range(2):
            authority = Authority(tmp_path)
            actor.gateway.auth.configure(AuthConfig(tls=tls))
            await eventually(partial(answers, url.replace("http", "https"), authority))
        assert not await answers(url, authority)
