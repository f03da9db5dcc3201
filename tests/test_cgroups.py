"""The cores that a process may use, under real limits and under copies of cgroups' files."""

import os
import subprocess
import sys
from pathlib import Path
from secrets import token_hex

import pytest

from jetray.cgroups import OWN_PROCESS, cgroups_of, usable_cores
from jetray.config.actor_limits import Limits
from tests.actors.resources.test_system_memory import write
from tests.support.tools import require

COUNT = [sys.executable, "-c", "from jetray.cgroups import *; print(usable_cores())"]


@pytest.fixture
def many_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))


def test_the_affinity_counts():
    core = str(min(os.sched_getaffinity(0)))
    assert subprocess.check_output(["taskset", "--cpu-list", core, *COUNT]) == b"1\n"


def test_a_real_quota_counts():
    found = sorted(cgroups_of(OWN_PROCESS, "cpu"), key=lambda each: each[1])
    require(found, "cgroups")
    directory, version = Path(found[0][0], f"jetray-{token_hex(4)}"), found[0][1]
    try:
        directory.mkdir()
    except OSError as error:
        require(False, f"a CPU cgroup of its own ({error})")
    try:
        quota = directory / ("cpu.max" if version == 2 else "cpu.cfs_quota_us")
        require(quota.exists(), "the CPU controller")
        quota.write_text("90000")
        joining = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', directory / "cgroup.procs"]
        assert subprocess.check_output([*joining, *COUNT]) == b"1\n"
    finally:
        directory.rmdir()


@pytest.mark.usefixtures("many_cores")
def test_the_least_quota_of_any_ancestor_counts_rounded_up(tmp_path):
    files = {
        "cgroup": "0::/pod/box/job",
        "mountinfo": f"1 0 0:1 / {tmp_path} rw - cgroup2 cgroup2 rw",
        "pod/cpu.max": "250000 100000",
        "pod/box/cpu.max": "400000 50000",
        "pod/box/job/cpu.max": "max 100000",
    }
    write(tmp_path, files)
    assert usable_cores(tmp_path) == 3


@pytest.mark.usefixtures("many_cores")
@pytest.mark.parametrize(("quota", "cores"), [(-1, 64), (1000, 1), (400_000, 4), (10**7, 64)])
def test_a_container_of_version_1_has_its_quota_at_the_mount(tmp_path, quota, cores):
    files = {
        "cgroup": "3:cpuset:/other\n2:cpu,cpuacct:/docker/c",
        "mountinfo": f"1 0 0:1 /docker/c {tmp_path} rw - cgroup cgroup rw,cpu,cpuacct",
        "cpu.cfs_quota_us": quota,
        "cpu.cfs_period_us": 100_000,
    }
    write(tmp_path, files)
    assert usable_cores(tmp_path) == cores


def test_the_budgets_of_a_large_machine_follow_the_usable_cores():
    program = """
import os
os.cpu_count, os.sched_getaffinity = lambda: 64, lambda _: range(4)
from jetray.cgroups import usable_cores
from jetray.config.actor_limits import Limits
print(Limits().budget("stream") == max(2, usable_cores()), Limits().hosting_actors)
"""
    most = sum(Limits().budget(kind, 64) for kind in ("stream", "consumer", "meta", "gateway"))
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == f"True {most}\n"
