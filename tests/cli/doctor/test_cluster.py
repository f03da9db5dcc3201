"""`jetray doctor` on a running cluster, over NATS and over the links."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import threading

import nats
from click.testing import CliRunner
from msgspec.structs import replace

from jetray.actors.admin_client import ACCESS_FILE, ClusterAccess
from jetray.actors.data_dir import identity
from jetray.actors.resources import host_probe
from jetray.actors.spec import save_spec
from jetray.cli.main import main
from loadtest.brokers import ROOT
from tests.cluster import Cluster
from tests.support import tools
from tests.support.waiting import eventually

LOGINS = """
token: owner
accounts: {APP: {users: {app: {token: app}}}}
"""


async def doctor(*options):
    """Return the findings by node and check."""
    outcome = await asyncio.to_thread(
        CliRunner().invoke, main, ["doctor", "--json", *options], catch_exceptions=False
    )
    said = json.loads(outcome.output)
    assert said["checked"] == "cluster" and outcome.exit_code == (not said["ok"])
    found = {}
    for each in said["findings"]:
        key = each["node"], each["check"]
        found[key] = f"{found.get(key, '')}{each['result']}: {each['detail']}\n"
    return found


def through_data(cluster):
    """Write the file that `jetray up` would, and return the option that finds it."""
    spec = cluster.machines[-1].spec
    access = ClusterAccess(identity.FORMAT, spec.credentials, list(spec.seeds), cluster.urls, "")
    identity.write_json(cluster.directory / ACCESS_FILE, access)
    return f"--data={cluster.directory}"


async def test_only_an_operator_has_every_node_checked_and_a_node_that_is_down_fails(tmp_path):
    async with Cluster(tmp_path, 3, LOGINS) as cluster:
        server = f"--server={cluster.urls[1]}"
        found = await doctor(server, "--token=owner")
        assert all(
            found["", check].startswith("ok") for check in ("nodes", "versions", "clock skew")
        )
        for name in cluster.names:
            assert f"{tmp_path / name} is on" in found[name, "disk"]
            assert "median" in found[name, "sync latency"] and found[name, "ports"].startswith("ok")
        assert not list(tmp_path.glob("*/.doctor*"))

        client = await nats.connect(cluster.urls[0], token="app")
        assert json.loads((await client.request("$JETRAY.DOCTOR")).data)["error"]["code"] == 403
        await client.close()
        assert list(await doctor(server, "--token=app")) == [("", "nodes")]

        await cluster.crash(0)
        found = await doctor(through_data(cluster))
        assert found["n1", "nodes"] == "failure: it does not answer\n" and ("n3", "disk") in found
        await cluster.crash(1, 2)
        assert (
            "no node of the cluster answers" in (await doctor(through_data(cluster)))["", "nodes"]
        )


async def test_a_disk_that_hangs_is_a_failure_that_takes_one_thread_and_stops_nothing(
    tmp_path, monkeypatch
):
    released, calls = threading.Event(), []
    monkeypatch.setattr(host_probe, "sync_now", lambda _: (calls.append(1), released.wait(60)))
    monkeypatch.setattr(host_probe, "DISK_TIMEOUT_S", 0.2)
    async with Cluster(tmp_path, 1, LOGINS) as cluster:
        try:
            for _ in range(2):  # the node answers on this loop, while the thread is still blocked
                assert "no answer in 0.2 s" in (await doctor(through_data(cluster)))["n1", "disk"]
            await eventually(lambda: calls)
            assert len(calls) == 1
        finally:
            released.set()


async def test_a_node_with_another_clock_source_ray_limit_and_address_is_found(tmp_path):
    tools.require_program("faketime")
    other = tmp_path / "other"
    shutil.copytree(ROOT / "jetray", other / "jetray", ignore=shutil.ignore_patterns("*.so"))
    (other / "jetray/added.py").touch()
    (other / "ray-2.9.0.dist-info").mkdir()
    (other / "ray-2.9.0.dist-info/METADATA").write_text("Name: ray\nVersion: 2.9.0\n")
    env = {name: value for name, value in os.environ.items() if name != "JETRAY_COMPILED"}
    env |= {"PYTHONPATH": str(ROOT), "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    command = ["prlimit", "--nofile=2000", "faketime", "-m", "-f", "-90s", sys.executable]
    command += ["-m", "tests.cli.doctor.node_process", tmp_path / "spec"]

    async with Cluster(tmp_path / "data", 3) as cluster:
        await cluster.crash(2)
        spec = cluster.machines[2].spec
        unlistened = f"127.0.0.1:{cluster.unused_port()}"
        config = replace(spec.config, monitor_port_offset=65535)
        save_spec(tmp_path / "spec", replace(spec, advertise=unlistened, config=config))
        node = subprocess.Popen(command, cwd=other, env=env, process_group=0)
        try:

            async def is_ready():
                assert node.poll() is None
                return (await cluster.status()).ready

            await eventually(is_ready, 90, 0.1)
            found = await doctor(through_data(cluster))
        finally:
            os.killpg(node.pid, signal.SIGKILL)
            node.wait()

    result, seconds, rest = found["n3", "clock skew"].split(" ", 2)
    assert result == "failure:" and abs(float(seconds) - 90) < 5 and rest.startswith("s behind")
    assert ("n1", "clock skew") not in found and ("n2", "clock skew") not in found
    source, ray = found["", "versions"].splitlines()
    assert source.startswith("warning: jetray") and " on n1, n2; jetray " in source
    assert ray.startswith("failure: Ray") and ray.endswith("on n1, n2; Ray 2.9.0 on n3")
    assert found["n3", "open files"] == "warning: the hard limit is 2,000\n"
    assert found["n3", "compiled path"].startswith("warning: not built for this source")
    assert f"told of {unlistened}, which this machine cannot reach" in found["n3", "ports"]
    assert "it serves no monitoring" in found["n3", "ports"]
