"""`jetray doctor` on a host with nothing running. Each problem is really caused."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from jetray.cli.deploy import ports
from loadtest.brokers import JETRAY
from tests.support import tools


@pytest.fixture
def port():
    with ExitStack() as held:
        return ports.reserve_for_nodes("127.0.0.1", 0, 1, 4000, held)[0][0]


@pytest.fixture
def doctor(tmp_path, port):
    """Runs the command after a shell's `setup`, and returns its findings by check."""

    def run(*options, setup=":", under=(), **env):
        command = [JETRAY, "doctor", "--json", "--nodes=1", f"--port={port}", *options]
        shell = [*under, "sh", "-ec", f'{setup}; exec "$@"', "sh", *command]
        done = subprocess.run(
            shell, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True, timeout=60
        )
        assert done.stdout, done.stderr
        said = json.loads(done.stdout)
        results = {each["result"] for each in said["findings"]}
        assert done.returncode == ("failure" in results) == (not said["ok"])
        assert all(bool(each["advice"]) == (each["result"] != "ok") for each in said["findings"])
        found = {}
        for each in said["findings"]:
            found[each["check"]] = (
                f"{found.get(each['check'], '')}{each['result']}: {each['detail']}\n"
            )
        return found

    (tmp_path / "data").mkdir()
    return run


@pytest.fixture
def own_mounts():
    tools.require_root()
    return ["unshare", "--mount"]


def test_a_sound_host_passes_and_is_left_as_it_was(doctor, tmp_path):
    found = doctor("--data=data/new/deeper")
    assert all(found[check].startswith("ok") for check in ("versions", "ports"))
    assert "syncs" in found["sync latency"] and list(tmp_path.rglob("*")) == [tmp_path / "data"]


def test_busy_ports_a_low_file_limit_and_another_ray_are_found(doctor, tmp_path, port):
    (tmp_path / "ray-2.9.0.dist-info").mkdir()
    (tmp_path / "ray-2.9.0.dist-info/METADATA").write_text("Name: ray\nVersion: 2.9.0\n")
    with (
        socket.create_server(("127.0.0.1", port)),
        socket.create_server(("127.0.0.1", port + 4000)),
    ):
        found = doctor(setup="ulimit -n 512", PYTHONPATH=str(tmp_path), JETRAY_COMPILED="0")
    client, monitoring = found["ports"].splitlines()
    assert (
        client.startswith(f"failure: port {port} is in use") and f"process {os.getpid()}" in client
    )
    assert monitoring.startswith(f"warning: the monitoring port {port + 4000} is in use")
    assert found["open files"] == "failure: the hard limit is 512\n"
    assert found["versions"].startswith("failure") and "Ray 2.9.0" in found["versions"]
    assert found["compiled path"].startswith("warning: turned off by JETRAY_COMPILED=0")


def test_the_settings_of_a_file_are_what_memory_is_held_to(doctor, tmp_path):
    (tmp_path / "c.yaml").write_text("resources: {memory_reserve: 1000000GB}")
    found = doctor("--config=c.yaml", "--listen=192.0.2.1", setup="ulimit -n 1024")
    assert found["memory"].startswith("failure") and found["open files"].startswith("warning")
    assert found["ports"] == "failure: this machine has no address 192.0.2.1\n"


@pytest.mark.parametrize(
    ("options", "check", "expected"),
    [
        ("size=8m", "free space", "failure: 8 MiB free of 8 MiB"),
        ("size=270m", "free space", "warning: 270 MiB free"),
        ("size=300m,nr_inodes=100", "free space", "warning: 300 MiB free of 300 MiB, but room for"),
        ("size=300m,ro", "sync latency", "failure: cannot write to"),
    ],
)
def test_a_disk_in_memory_and_its_lack_of_room_are_found(
    doctor, own_mounts, options, check, expected
):
    found = doctor(setup=f"mount -t tmpfs -o {options} none data", under=own_mounts)
    assert found["disk"].startswith("failure") and "tmpfs, which a reboot empties" in found["disk"]
    assert found[check].startswith(expected)
    assert ("not measured" in found["sync latency"]) == (options == "size=8m")


def test_a_containers_own_file_system_is_found(doctor, own_mounts):
    setup = (
        "mkdir o; mount -t tmpfs -o size=8m none o; mkdir o/l o/u o/w;"
        " mount -t overlay -o lowerdir=o/l,upperdir=o/u,workdir=o/w none data"
    )
    assert "overlay, which ends with its container" in doctor(setup=setup, under=own_mounts)["disk"]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [("delay_exit=20ms", "warning: median"), ("error=EIO", "failure: cannot write to")],
)
def test_slow_and_failing_syncs_are_found(doctor, tmp_path, fault, expected):
    tools.require_program("strace")
    strace = ["strace", "-f", "--seccomp-bpf", "-etrace=fdatasync", f"-einject=fdatasync:{fault}"]
    assert doctor(under=strace)["sync latency"].startswith(expected)
    assert list((tmp_path / "data").iterdir()) == []


def test_the_table_is_followed_by_advice_and_totals(tmp_path):
    command = [sys.executable, "-m", "jetray.cli", "doctor", "--listen=192.0.2.1"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    table, advice = done.stdout.split("What to do:\n")
    assert done.returncode == 1 and "failure  this machine has no address" in table
    assert (
        advice.startswith("- ports: Use --listen 0.0.0.0") and "failure" in advice.splitlines()[-1]
    )
