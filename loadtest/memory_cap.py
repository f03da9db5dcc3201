"""Runs a broker in a memory cgroup of its own, with a limit. It needs Linux, and usually root."""

import time
from collections.abc import Sequence
from pathlib import Path
from secrets import token_hex
from typing import Self

from loadtest.brokers import POLL_S, STOP_TIMEOUT_S, Broker

_MOUNT = Path("/sys/fs/cgroup")


def own_cgroup() -> Path:
    """Return the directory of this process's memory cgroup, of version 1 if there is one."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    paths = {controllers: path.lstrip("/") for _, controllers, path in lines}
    return _MOUNT / "memory" / paths["memory"] if "memory" in paths else _MOUNT / paths[""]


class MemoryCap:
    """A new cgroup below this process's. Entering it raises `OSError` where none can be made."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes

    def __enter__(self) -> Self:
        self.directory = own_cgroup() / f"jetray-{token_hex(4)}"
        self.directory.mkdir()
        self._is_v1 = (self.directory / "memory.limit_in_bytes").exists()
        try:
            limit = self.directory / ("memory.limit_in_bytes" if self._is_v1 else "memory.max")
            limit.write_text(str(self._limit_bytes))
        except OSError:
            self.directory.rmdir()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        deadline_s = time.monotonic() + STOP_TIMEOUT_S
        while (self.directory / "cgroup.procs").read_text() and time.monotonic() < deadline_s:
            time.sleep(POLL_S)
        self.directory.rmdir()

    def command(self, command: Sequence[str | Path]) -> list[str | Path]:
        """Return a command that joins the cgroup, and then runs `command`."""
        procs = self.directory / "cgroup.procs"
        return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', procs, *command]

    @property
    def kills(self) -> int:
        """How many of its processes the kernel has killed for lack of memory."""
        events = self.directory / ("memory.oom_control" if self._is_v1 else "memory.events")
        return int(dict(line.split() for line in events.read_text().splitlines())["oom_kill"])


class CappedBroker(Broker):
    """Another broker, with all its processes under one `MemoryCap`."""

    def __init__(self, broker: Broker, limit_bytes: int) -> None:
        super().__init__(broker.directory, broker.ports)
        self.cap = MemoryCap(limit_bytes)
        self._broker = broker

    def commands(self) -> list[list[str | Path]]:
        return [self.cap.command(each) for each in self._broker.commands()]

    def is_ready(self) -> bool:
        return self._broker.is_ready()

    def __enter__(self) -> Self:
        self.cap.__enter__()
        return super().__enter__()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self.cap.__exit__()
