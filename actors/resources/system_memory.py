"""Reads how much memory this process may use: the machine's, or less under a cgroup's limit.

Both versions of cgroups are read, and each ancestor's limit counts. The page cache counts as
available, since the kernel drops it before it kills a process.
"""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from jetray.cgroups import OWN_PROCESS, cgroups_of


class Memory(NamedTuple):
    """The memory of a machine or of a cgroup, and how much more of it can be allocated."""

    total_bytes: int
    available_bytes: int


class _Names(NamedTuple):
    """What one version of cgroups calls its files, and the page cache's rows in `memory.stat`."""

    limits: tuple[str, ...]
    usage: str
    cache: tuple[str, ...]


_NAMES_BY_VERSION = {
    1: _Names(
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
    2: _Names(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
}


class SystemMemory:
    """Finds a process's memory cgroups once, and then reads their limits and usage on demand."""

    def __init__(self, process: Path = OWN_PROCESS) -> None:
        found = cgroups_of(process, "memory")
        self._cgroups = [(directory, _NAMES_BY_VERSION[version]) for directory, version in found]

    def read(self) -> Memory:
        """Return the least total, and the least available, of the machine and the cgroups."""
        machine = psutil.virtual_memory()
        found = [Memory(machine.total, machine.available)]
        for directory, names in self._cgroups:
            with suppress(OSError):  # the root, and a cgroup without the controller, lack the files
                if (limit_bytes := _limit_bytes(directory, names)) < machine.total:
                    found.append(Memory(limit_bytes, limit_bytes - _used_bytes(directory, names)))
        return Memory(min(each[0] for each in found), min(each[1] for each in found))


def _limit_bytes(directory: Path, names: _Names) -> int:
    texts = [(directory / name).read_text().strip() for name in names.limits]
    return min((int(text) for text in texts if text != "max"), default=1 << 63)


def _used_bytes(directory: Path, names: _Names) -> int:
    rows = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
    cache_bytes = sum(int(rows.get(name, 0)) for name in names.cache)
    return int((directory / names.usage).read_text()) - cache_bytes
