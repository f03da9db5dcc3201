import asyncio
import itertools
import json
import re
import signal
import sys
from types import SimpleNamespace

import pytest

from loadtest.brokers import ROOT, free_ports
from loadtest.scenarios.settings import CannotRun, Settings
from loadtest.scenarios.streams import EVENTS, KEYED
from tests.locust.processes import locust
from tests.support import tools
from tests.support.waiting import eventually

KINDS = ["publish", "batch", "request", "job", "keyed"]
STAMP = "Loadtest-Stamp"


def start_locust(server, directory, *options):
    """Start a run with no time limit."""
    run = f"--locustfile={ROOT}/loadtest/locustfile.py", "--headless", "--spawn-rate=100"
    target = f"--host={server.url}", "--replicas=1", "--audit=audit.json"
    return locust(directory, "log", *run, *target, *options)


async def run_locust(server, directory, *options):
    done = await tools.run(
        *(sys.executable, "-m", "loadtest", "--host", ",".join(server.urls)),
        *("--users=10", "--run-time=3s", f"--replicas={len(server.urls)}"),
        *(f"--html={directory / 'report.html'}", f"--audit={directory / 'audit.json'}", *options),
        check=False,
        cwd=ROOT,
    )
    assert (directory / "audit.json").exists(), done.stderr
    return done, json.loads((directory / "audit.json").read_text())


async def test_distributed_run_accounts_for_every_message(jetray_cluster, tmp_path):
    [port] = free_ports(1)
    options = "--processes=2", f"--master-bind-port={port}", f"--master-port={port}"

    done, audit = await run_locust(jetray_cluster, tmp_path, *options)

    assert done.returncode == 0, done.stdout + done.stderr
    assert audit["received"] == audit["acked"] > 0
    report = (tmp_path / "report.html").read_text()
    assert all(f'"method": "{kind}"' in report for kind in KINDS)


async def test_run_fails_when_a_message_is_stored_twice_or_overtakes(server, tmp_path):
    client, jobs = await server.raw(), await server.raw()
    jobs.timeout_s = tools.RUN_TIMEOUT_S
    await jobs.sub("locust.jobs.>")

    async def has_redelivered():
        delivered = (await client.api(f"CONSUMER.INFO.{KEYED}.workers"))["delivered"]
        return delivered["consumer_seq"] - delivered["stream_seq"] >= 20

    with start_locust(server, tmp_path, "--users=10") as process:
        job = await jobs.next_msg()
        await client.pub(job.subject, job.data, headers={STAMP: job.headers[STAMP]})
        await eventually(has_redelivered, 60, 0.05)
        process.terminate()
        exit_code = await asyncio.to_thread(process.wait)

    audit = json.loads((tmp_path / "audit.json").read_text())
    assert (exit_code, audit["doubled"]) == (1, 1)
    assert (audit["overtaking"] == 0) == server.is_jetray


async def test_slow_start_does_not_use_up_the_run_time(jetray_server, tmp_path):
    slow = tmp_path / "slow.py"
    slow.write_text(
        "from gevent import get_hub, monkey\n"
        "from loadtest.locustfile import Publisher\n"
        "get_hub()\n"
        "monkey.get_original('time', 'sleep')(3)\n"
    )

    done, audit = await run_locust(jetray_server, tmp_path, f"--locustfile={slow}")

    assert done.returncode == 0, done.stdout + done.stderr
    assert audit["acked"] > 0


async def test_run_sends_the_given_subjects_and_payloads(jetray_server, tmp_path):
    payloads = ['{"item": "thé"}', '{"item": "jam\u2028"}']
    file = tmp_path / "payloads.jsonl"
    file.write_text(f"{payloads[0]}\n\n{payloads[1]}\n", encoding="utf-8-sig", newline="\r\n")
    seen, client = set(), await jetray_server.connect()

    async def note(message):
        if message.data:  # a retried batch ends with an empty commit
            seen.add((message.subject, message.data.decode()))

    await client.subscribe("orders.>", cb=note)
    options = "--subjects=orders.*.opened, orders.*.paid", "--ids=2", f"--payloads={file}", "-u2"

    subjects = [f"orders.{id}.{event}" for id in "01" for event in ("opened", "paid")]
    expected = set(itertools.product(subjects, payloads))

    with start_locust(jetray_server, tmp_path, *options, "Publisher", "BatchPublisher") as process:
        await eventually(lambda: seen >= expected, 60)
        process.send_signal(signal.SIGINT)
        assert await asyncio.to_thread(process.wait) == 0, (tmp_path / "log").read_text()

    audit = json.loads((tmp_path / "audit.json").read_text())
    assert audit["received"] == audit["acked"] > 0
    assert seen == expected
    assert await client.jetstream().streams_info() == []


@pytest.mark.parametrize(
    ("name", "reason"),
    [("ORDERS", "ORDERS takes messages on orders.*"), (EVENTS, "is not marked as a load test's")],
)
async def test_run_leaves_a_users_stream_alone(jetray_server, tmp_path, name, reason):
    js = (await jetray_server.connect()).jetstream()
    await js.add_stream(name=name, subjects=["orders.eu"])
    await js.publish("orders.eu", b"mine")

    done = await tools.run(
        *(sys.executable, "-m", "loadtest", "--host", jetray_server.url, "--replicas=1"),
        *("--subjects=orders.*", f"--html={tmp_path / 'report.html'}"),
        check=False,
        cwd=ROOT,
    )

    assert done.returncode == 1
    assert reason in done.stderr and "Traceback" not in done.stderr
    [stream] = await js.streams_info()
    assert (stream.config.name, stream.state.messages, stream.state.last_seq) == (name, 1, 1)


@pytest.mark.parametrize(
    ("option", "value", "reason"),
    [
        ("subjects", "a b", "is not a subject"),
        ("subjects", "a,", "is not a subject"),
        ("subjects", ">", "the server's own subjects"),
        ("subjects", "$JS.API.STREAM.PURGE.ORDERS", "the server's own subjects"),
        ("subjects", "a.*,a.b", "overlaps 'a.b'"),
        ("subjects", "locust.>", "overlaps 'locust.jobs.>'"),
        ("batch", 0, "--batch must be 1 or more"),
        ("payloads", "missing", "No such file"),
        ("payloads", "blank", "is empty"),
        ("payloads", "binary", "is not UTF-8"),
    ],
)
def test_a_bad_option_is_named(option, value, reason, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "blank").write_bytes(b"\xef\xbb\xbf\r\n")
    (tmp_path / "binary").write_bytes(b"\xff\xfe")
    options = {"replicas": 1, "batch": 1, "ids": 1, "size": 1, "pause": 0}
    options |= {"subjects": "", "payloads": "", option: value}

    with pytest.raises(CannotRun, match=re.escape(reason)):
        Settings.from_options(SimpleNamespace(**options))
