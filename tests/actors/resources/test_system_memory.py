"""The memory that a process may use, under real cgroups and under copies of their files."""

import subprocess
import sys

import psutil
import pytest

from jetray.actors.resources.system_memory import SystemMemory
from loadtest.memory_cap import MemoryCap

MIB = 1 << 20
READER = """
from jetray.actors.resources.system_memory import SystemMemory
system = SystemMemory()
before = system.read()
taken = b"x" * (64 << 20)
print(*before, *system.read())
"""


def write(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"{text}\n")


def version_2(path, limit, used_mib=0, high="max"):
    stat = f"anon 1\nactive_file {2 * MIB}\ninactive_file {3 * MIB}\nshmem {MIB}"
    files = {"max": limit, "high": high, "current": used_mib * MIB, "stat": stat}
    return {f"{path}/memory.{name}": text for name, text in files.items()}


@pytest.mark.usefixtures("cgroups")
def test_a_real_cgroup_limits_the_total_and_allocating_lowers_what_is_available():
    with MemoryCap(256 * MIB) as cap:
        output = subprocess.check_output(cap.command([sys.executable, "-c", READER]))
    total, before, _, after = map(int, output.split())
    assert total == 256 * MIB
    assert 60 * MIB < before - after < 70 * MIB


def test_every_ancestor_counts_and_the_page_cache_is_available(tmp_path):
    write(
        tmp_path,
        {
            "cgroup": "0::/pod/box/job",
            "mountinfo": rf"1 0 0:1 / {tmp_path}/a\040b rw shared:4 - cgroup2 cgroup2 rw",
            **version_2("a b/pod", 100 * MIB, used_mib=95),
            **version_2("a b/pod/box", "max", used_mib=20, high=60 * MIB),
            **version_2("a b/pod/box/job", "max"),
        },
    )
    assert SystemMemory(tmp_path).read() == (60 * MIB, 10 * MIB)


def test_a_container_of_version_1_sees_its_own_cgroup_as_the_mount(tmp_path):
    mounts = [
        f"1 0 0:1 /docker/c {tmp_path}/cpu rw - cgroup cgroup rw,cpu",
        f"2 0 0:2 /docker/c {tmp_path}/memory rw - cgroup cgroup rw,memory",
    ]
    write(
        tmp_path,
        {
            "cgroup": "4:memory:/docker/c\n1:cpu:/other\n0::/",
            "mountinfo": "\n".join(mounts),
            "memory/memory.limit_in_bytes": 50 * MIB,
            "memory/memory.usage_in_bytes": 30 * MIB,
            "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {4 * MIB}",
        },
    )
    assert SystemMemory(tmp_path).read() == (50 * MIB, 24 * MIB)


def test_without_cgroups_it_is_the_machines(tmp_path):
    assert SystemMemory(tmp_path).read().total_bytes == psutil.virtual_memory().total
