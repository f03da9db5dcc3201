import asyncio
import json
import sys

from loadtest.brokers import ROOT, free_ports
from tests.support import tools

KINDS = ["publish", "batch", "request", "job", "keyed"]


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
    client = await server.raw()
    client.timeout_s = tools.RUN_TIMEOUT_S
    await client.sub("locust.jobs.>")

    async def copy_a_job():
        job = await client.next_msg()
        await client.pub(job.subject, job.data)

    (done, audit), _ = await asyncio.gather(run_locust(server, tmp_path), copy_a_job())

    assert (done.returncode, audit["doubled"]) == (1, 1)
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
