"""`jetray up` on a real Ray: what it starts, what it touches, and what it leaves."""

import asyncio
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import nats
import psutil
import pytest
from click import ClickException
from msgspec.structs import replace

from jetray.actors.data_dir import auth_record
from jetray.actors.status import ActorStatus, NodeStatus
from jetray.cli.deploy import up as up_command
from jetray.config import config_file
from jetray.replica.replica import ReplicaStatus
from loadtest.brokers import JETRAY, ROOT, JetrayUp, free_ports
from tests.support import tools
from tests.support.modes import is_open_to_others
from tests.support.waiting import eventually

START_S = 150


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def status(*options):
    return json.loads((await tools.run(JETRAY, "status", "--json", *options)).stdout)


async def wait_until_ready(log):
    await eventually(lambda: "Press Ctrl-C" in log.read_text(), START_S, 0.1)


def refusal(*arguments, cwd=None):
    """Run a `jetray` command that must fail with one line, and return that line."""
    command = [JETRAY, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=cwd)
    assert done.returncode == 1 and done.stderr.count("\n") == 1, done
    return done.stderr


@pytest.mark.timeout(400)
async def test_killed_actors_return_and_a_killed_command_blocks_nothing(tmp_path):
    broker = JetrayUp(tmp_path, 1)

    async def pids():
        [node] = (await status("--data", broker.data))["nodes"]
        return {actor["kind"]: actor["pid"] for actor in node["actors"]} if node["ready"] else {}

    async def stored():
        client = await nats.connect(broker.urls[0])
        info = await client.jetstream(timeout=30).stream_info("A")
        await client.close()
        return info.state.messages

    with broker:
        await wait_until_ready(broker.log)
        client = await nats.connect(broker.urls[0])
        await client.jetstream().add_stream(name="A")
        await client.jetstream().publish("A", b"kept")
        await client.close()
        assert "in use by another jetray" in refusal("up", "--data", broker.data)
        assert (await status("--server", broker.urls[0]))["streams"][0]["leader"] == "n1"

        before = await pids()
        assert len(set(before.values())) == len(before) >= 5
        os.kill(before["stream"], signal.SIGKILL)

        async def replaced():
            return (await pids()).get("stream") not in (None, before["stream"])

        await eventually(replaced, START_S)
        assert await stored() == 1

        before = await pids()
        await tools.run(JETRAY, "restart", "--data", broker.data)
        assert not set(before.values()) & set((await pids()).values())
        assert await stored() == 1

        first = psutil.Process(broker.processes[0].pid).children(recursive=True)
        first_run = Path(json.loads((broker.data / "access.json").read_text())["run"])
        broker.processes[0].kill()
    with broker:
        assert await stored() == 1
        await eventually(lambda: not any(map(is_alive, first)))
        assert not first_run.exists()
        command = broker.processes[0]
        second = psutil.Process(command.pid).children(recursive=True)
    assert command.returncode == 0
    assert not any(map(is_alive, second))


@pytest.mark.timeout(400)
async def test_make_run_reads_the_settings_keeps_a_reload_and_shares_no_file(tmp_path):
    [port], data, log = free_ports(1), tmp_path / "data", tmp_path / "log"
    recipe = re.search(r"\$\(BIN\)/jetray (up .*) \$\(ARGS\)", (ROOT / "Makefile").read_text())[1]
    (tmp_path / "jetray.yaml").write_text("token: revoked\nhosts: {listen: 0.0.0.0}\n")
    # As a run with a reload would leave it, in directories that others may read.
    (data / "n1").mkdir(parents=True)
    for path in data / "ray.log", data / "n1/jetray.log", data / "cluster.json.new":
        path.touch()
    subprocess.run(["chmod", "-R", "go+rX", data], check=True)
    record = auth_record.record_start(data, config_file.load(tmp_path / "jetray.yaml"), None)
    reloaded = config_file.parse("token: sesame").auth
    auth_record.record_reload(data, reloaded, record.revision + 1, tmp_path / "new.yaml")

    with log.open("wb") as output:
        up = [JETRAY, *recipe.split(), "--nodes=1", f"--port={port}"]
        command = subprocess.Popen(up, cwd=tmp_path, stdout=output, stderr=output, umask=0)
    try:
        await wait_until_ready(log)
        client = await nats.connect(f"nats://127.0.0.1:{port}", token="sesame")
        await client.jetstream(timeout=30).add_stream(name="A")
        await client.jetstream(timeout=30).publish("A", b"private")
        await client.close()
        run = Path(json.loads((data / "access.json").read_text())["run"])
        paths = [*data.rglob("*"), run, *run.glob("n1*"), *run.glob("n1/*")]
        shared = [path for path in paths if is_open_to_others(path)]
        processes = psutil.Process(command.pid).children(recursive=True)
        arguments = " ".join(" ".join(each.cmdline()) for each in filter(is_alive, processes))
    finally:
        command.terminate()
        await asyncio.to_thread(command.wait)

    _, origin, unused, kept, *_ = log.read_text().splitlines()
    assert origin == f"Settings are from {tmp_path}/jetray.yaml"
    assert unused.startswith("hosts.listen has no effect") and f"{tmp_path}/new.yaml" in kept
    assert {".sock", ".log", ".json"} <= {path.suffix for path in paths} and shared == []
    assert "raylet" in arguments and "sesame" not in arguments + log.read_text()


async def test_nothing_outlives_a_killed_command(tmp_path):
    with JetrayUp(tmp_path, 1) as broker:
        command = psutil.Process(broker.processes[0].pid)
        run = Path(json.loads((broker.data / "access.json").read_text())["run"])
        [node] = (await status("--data", broker.data))["nodes"]
        before = command.children(recursive=True)
        [node_actor] = (actor for actor in node["actors"] if actor["kind"] == "node")
        os.kill(node_actor["pid"], signal.SIGKILL)
        # A worker that is still starting is the slowest to notice.
        await eventually(lambda: set(command.children(recursive=True)) - set(before))
        started = command.children(recursive=True)
        command.kill()
        await eventually(lambda: not any(map(is_alive, started)))
        shutil.rmtree(run)


async def test_a_restarted_actor_serves_however_long_it_takes_to_build():
    done = await tools.run(sys.executable, "-m", "tests.e2e.cluster.slow_constructor", check=False)
    assert "serving in incarnation 1" in done.stdout, done.stderr


@pytest.mark.timeout(400)
async def test_it_keeps_to_loopback_and_ctrl_c_leaves_nothing(tmp_path):
    tools.require_program("strace")
    home, log, trace, [port] = (
        tmp_path / "home",
        tmp_path / "log",
        tmp_path / "trace",
        free_ports(1),
    )
    home.mkdir()
    # As if the user had another Ray, which must not be joined.
    with socket.create_server(("127.0.0.1", 0)) as other, log.open("wb") as output:
        env = {"PATH": os.environ["PATH"], "HOME": str(home), "PYTHONDONTWRITEBYTECODE": "1"}
        env["RAY_ADDRESS"] = f"127.0.0.1:{other.getsockname()[1]}"
        calls = [
            "-f",
            "--seccomp-bpf",
            "-e",
            "trace=connect,bind,sendto,sendmmsg",
            "-s0",
            "-o",
            trace,
        ]
        up = [JETRAY, "up", "--nodes=1", f"--port={port}", f"--data={tmp_path / 'data'}"]
        # With -D the tracer stands aside, and the child is jetray itself.
        command = subprocess.Popen(
            ["strace", "-DD", *calls, *up], env=env, stdout=output, stderr=output, process_group=0
        )
        try:
            await wait_until_ready(log)
            started = psutil.Process(command.pid).children(recursive=True)
            run = Path(json.loads((tmp_path / "data/access.json").read_text())["run"])
        finally:
            os.killpg(command.pid, signal.SIGINT)  # as a terminal does
            await asyncio.to_thread(command.wait)
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()

    assert command.returncode == 0
    assert f"nats://127.0.0.1:{port}" in log.read_text() and "Traceback" not in log.read_text()
    assert len(started) > 5 and not any(map(is_alive, started))
    assert not run.exists() and list(home.iterdir()) == []
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace.read_text()))
    assert addresses - {"::1", "::ffff:127.0.0.1"} == {"127.0.0.1"}


def test_a_failure_of_ray_is_one_line_and_its_traceback_is_in_the_log(tmp_path):
    [port] = free_ports(1)
    program = """
from unittest.mock import patch
from jetray.cli.deploy.up import up
with patch("jetray.actors.ray.local_ray.start_local_ray", side_effect=OSError("timed out\\nmore")):
    up()
"""
    command = [sys.executable, "-c", program, "--nodes=1", f"--port={port}", f"--data={tmp_path}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert done.stderr == f"Error: the cluster has failed: timed out (see {tmp_path}/ray.log)\n"
    assert "Traceback" in (tmp_path / "ray.log").read_text()


@pytest.mark.parametrize(
    "url, is_working, stalls", [("", False, True), ("", True, False), ("host:1", False, False)]
)
async def test_only_an_idle_start_that_has_taken_no_clients_is_given_up(
    tmp_path, monkeypatch, url, is_working, stalls
):
    starting = NodeStatus("id", "n1", "host", (), None, url=url)
    meta = ActorStatus("A", "meta", 1, [ReplicaStatus("meta", "meta", 1, leader_node="id")])
    serving = replace(starting, url="host:1", ready=True, actors=[meta], spares_ready=False)
    admin = Mock(node_status=AsyncMock(side_effect=[*[starting] * 5, serving]))
    for name in "STALL_TIMEOUT_S", "POLL_S", "POLL_MAX_S":
        monkeypatch.setattr(up_command, name, 0.001)
    monkeypatch.setattr(up_command.local_ray, "is_running", lambda: True)
    monkeypatch.setattr(up_command.process_tree, "any_descendant_is_working", lambda: is_working)
    with pytest.raises(ClickException, match="n1 to take clients") if stalls else nullcontext():
        await up_command._wait_until_ready(admin, Mock(nodes=["n1"]), True, tmp_path)
    assert admin.node_status.await_count == (2 if stalls else 6)


def test_a_busy_port_is_one_line_and_makes_no_directory(tmp_path):
    first, second = free_ports(2)
    with socket.create_server(("127.0.0.1", second)):
        error = refusal("up", "--nodes", 2, "--port", first, "--data", tmp_path / "data")
    assert f"port {second} is in use" in error
    assert list(tmp_path.iterdir()) == []


def test_a_bad_config_is_one_line(tmp_path):
    (tmp_path / "c.yaml").write_text("gateway:\n  max_payloads: 1\n")
    assert "c.yaml:2: gateway.max_payloads" in refusal("up", "--config", "c.yaml", cwd=tmp_path)


def test_status_says_when_nothing_runs(tmp_path):
    [port] = free_ports(1)
    assert "no cluster is running" in refusal("status", "--data", tmp_path)
    assert "Connection refused" in refusal("status", "--server", f"127.0.0.1:{port}")
