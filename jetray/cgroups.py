"""Finds a process's cgroups, and how many cores it may use.

Both versions of cgroups are read, and each ancestor's limit counts.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from math import ceil
from pathlib import Path

OWN_PROCESS = Path("/proc/self")


def usable_cores(process: Path = OWN_PROCESS) -> int:
    """Return how many cores this process can keep busy, by its affinity and its CPU quotas.

    A quota is rounded up, so the result is at least 1.
    """
    has_affinity = hasattr(os, "sched_getaffinity")  # macOS has none
    limits = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for directory, version in cgroups_of(process, "cpu"):
        with suppress(OSError):  # the root, and a cgroup without the controller, lack the files
            files = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            quota, period = " ".join((directory / name).read_text() for name in files).split()
            if quota not in ("max", "-1"):
                limits.append(ceil(int(quota) / int(period)))
    return min(limits)


def cgroups_of(process: Path, controller: str) -> list[tuple[Path, int]]:
    """List the directory and version of a process's cgroup, and of each mounted ancestor."""
    try:
        return list(_cgroups_of(process, controller))
    except OSError:  # only Linux has them
        return []


def _cgroups_of(process: Path, controller: str) -> Iterator[tuple[Path, int]]:
    paths: dict[str, Path] = {}
    for line in (process / "cgroup").read_text(errors="surrogateescape").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in (process / "mountinfo").read_text(errors="surrogateescape").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind, options = file_system.partition(" ")[0], file_system.rpartition(" ")[2].split(",")
        if kind not in paths or (kind == "cgroup" and controller not in options):
            continue
        root, point = (Path(_unescaped(each)) for each in mount.split(" ")[3:5])
        if paths[kind].is_relative_to(root):
            below = paths[kind].relative_to(root)
            for each in (below, *below.parents):
                yield point / each, 1 if kind == "cgroup" else 2


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)
