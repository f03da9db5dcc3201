"""Whole runs of the `locust` command."""

import asyncio
import json
import re
import shlex
import signal

import aiohttp

from jetray.login import DEFAULT_URL
from loadtest.brokers import free_ports
from tests.e2e.test_docs import blocks, page_text, shell_lines
from tests.locust.processes import locust, master_options
from tests.support.waiting import eventually

PUBLISHER = """
from locust import constant, events, task
from jetray.locust import Connection, NatsUser

@events.test_start.add_listener
def create_stream(environment, **_):
    connection = Connection(environment.host, timeout_s=60)
    connection.run(lambda nats: nats.jetstream(timeout=60).add_stream(name="S"))
    connection.close()

class Publisher(NatsUser):
    wait_time, timeout_s = constant(0.01), 60

    @task
    def publish(self):
        self.client.publish("S")
"""


async def test_the_guides_report_has_the_streams_own_counts(jetray_server, nats_cli, tmp_path):
    page, url = page_text("guides/locust"), jetray_server.url
    *setup, (_, *options) = map(shlex.split, shell_lines(page))
    for _, *arguments in setup:
        await nats_cli(url, *arguments)
    (tmp_path / "locustfile.py").write_text("\n".join(blocks(page, "python")))
    options = [each.replace(DEFAULT_URL, url).replace("30s", "5m") for each in options]
    raw = await jetray_server.raw()

    async def stored(subjects):
        info = await raw.api("STREAM.INFO.SHOP", {"subjects_filter": subjects})
        return sum(info["state"].get("subjects", {}).values())

    async def has_shipped():
        return (await raw.api("CONSUMER.INFO.SHOP.SHIPPING"))["ack_floor"]["consumer_seq"] > 10

    with locust(tmp_path, "log", *options, *master_options(), "--json") as process:
        await eventually(has_shipped, 60, 0.05)
        await eventually(lambda: "All users spawned" in (tmp_path / "log").read_text())
        process.send_signal(signal.SIGINT)
        assert await asyncio.to_thread(process.wait) == 0, (tmp_path / "log").read_text()

    output = (tmp_path / "log.out").read_text()
    rows, _ = json.JSONDecoder().raw_decode(output, output.index("[\n"))  # workers print "[]"
    counts = {(row["method"], row["name"]): row["num_requests"] for row in rows}
    assert counts["connect", url] == 20
    checks = counts["check", "stored"]
    assert await stored("shop.check.viewed") == checks
    assert await stored("shop.*.viewed") == counts["publish", "shop.*.viewed"] + checks
    assert await stored("shop.*.opened") == await stored("shop.*.paid") == counts["append", "SHOP"]
    consumer = await raw.api("CONSUMER.INFO.SHOP.SHIPPING")
    fetched_bytes = sum(row["total_content_length"] for row in rows if row["method"] == "fetch")
    assert fetched_bytes == len(b"250") * consumer["delivered"]["consumer_seq"] > 0
    assert consumer["num_ack_pending"] == 0


async def test_the_web_ui_stops_and_restarts_a_worker_and_shows_no_login(
    jetray_with_users, tmp_path
):
    (tmp_path / "locustfile.py").write_text(PUBLISHER)
    [port], ports, url = free_ports(1), master_options(), jetray_with_users.url
    host = url.replace("//", "//ordinary@")
    web = "--master", f"--host={host}", "--web-host=127.0.0.1", f"--web-port={port}"
    shown = []

    async def get(path):
        async with http.get(path) as response:
            shown.append(await response.text())
            return shown[-1]

    def logged(text):
        return (tmp_path / "master.log").read_text().count(text)

    async def stored():
        names = (await raw.api("STREAM.NAMES"))["streams"]
        return (await raw.api("STREAM.INFO.S"))["state"]["messages"] if names else 0

    async def has_grown():
        return await stored() > before + 10

    with (
        locust(tmp_path, "master.log", *web, *ports),
        locust(tmp_path, "worker.log", "--worker", *ports),
    ):
        raw = await jetray_with_users.raw(auth_token="ordinary")
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as http:
            await eventually(lambda: logged("reported as ready"), 60)
            assert url in await get("/")
            for runs, typed in enumerate([url, host.removeprefix("nats://")], 1):
                before = await stored()
                await http.post("/swarm", data={"user_count": 2, "spawn_rate": 2, "host": typed})
                await eventually(has_grown)
                await eventually(lambda runs=runs: logged("All users spawned") == runs)
                assert (await http.post("/stop")).ok
                await eventually(lambda runs=runs: logged("reported as ready") == runs + 1)
            assert json.loads(await get("/stats/requests"))["errors"] == []
            for page in "/", "/stats/report", "/stats/requests/csv", "/logs":
                await get(page)

    shown += [(tmp_path / log).read_text() for log in ("master.log", "worker.log")]
    assert re.findall("(?:ordinary@|Traceback .most).{,200}", "\n".join(shown)) == []
