"""Reads how much memory this process may use: the machine's, or less under a cgroup's limit.

Both versions of cgroups are read, and each ancestor's limit counts. The page cache counts as
available, since the kernel drops it before it kills a process.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class Memory(NamedTuple):
    """The memory of a machine or of a cgroup, and how much more of it can be allocated."""

    total_bytes: int
    available_bytes: int


class _Names(NamedTuple):
    """What one version of cgroups calls its files, and the page cache's rows in `memory.stat`."""

    limits: tuple[str, ...]
    usage: str
    cache: tuple[str, ...]


_NAMES_BY_MOUNT_TYPE = {
    "cgroup": _Names(
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
    "cgroup2": _Names(
        ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")
    ),
}


class SystemMemory:
    """Finds a process's memory cgroups once, and then reads their limits and usage on demand."""

    def __init__(self, process: Path = Path("/proc/self")) -> None:
        self._cgroups: list[tuple[Path, _Names]] = []
        with suppress(OSError):  # only Linux has them
            self._cgroups = list(_cgroups_of(process))

    def read(self) -> Memory:
        """Return the least total, and the least available, of the machine and the cgroups."""
        machine = psutil.virtual_memory()
        found = [Memory(machine.total, machine.available)]
        for directory, names in self._cgroups:
            with suppress(OSError):  # the root, and a cgroup without the controller, lack the files
                if (limit_bytes := _limit_bytes(directory, names)) < machine.total:
                    found.append(Memory(limit_bytes, limit_bytes - _used_bytes(directory, names)))
        return Memory(min(each[0] for each in found), min(each[1] for each in found))


def _cgroups_of(process: Path) -> Iterator[tuple[Path, _Names]]:
    """Yield the directory of the process's memory cgroup, and of each ancestor that is mounted."""
    paths: dict[str, Path] = {}
    for line in (process / "cgroup").read_text(errors="surrogateescape").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in (process / "mountinfo").read_text(errors="surrogateescape").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind, options = file_system.partition(" ")[0], file_system.rpartition(" ")[2].split(",")
        if kind not in paths or (kind == "cgroup" and "memory" not in options):
            continue
        root, point = (Path(_unescaped(each)) for each in mount.split(" ")[3:5])
        if paths[kind].is_relative_to(root):
            below = paths[kind].relative_to(root)
            for each in (below, *below.parents):
                yield point / each, _NAMES_BY_MOUNT_TYPE[kind]


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)


def _limit_bytes(directory: Path, names: _Names) -> int:
    texts = [(directory / name).read_text().strip() for name in names.limits]
    return min((int(text) for text in texts if text != "max"), default=1 << 63)


def _used_bytes(directory: Path, names: _Names) -> int:
    rows = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
    cache_bytes = sum(int(rows.get(name, 0)) for name in names.cache)
    return int((directory / names.usage).read_text()) - cache_bytes
