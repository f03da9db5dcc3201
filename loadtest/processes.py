"""Finds a broker's processes, and measures their CPU time and memory."""

import json
import subprocess
import threading
from contextlib import suppress
from typing import Any, Self

import psutil

from loadtest.brokers import JETRAY, Broker, JetrayUp

SAMPLE_S = 0.1
MB = 1_000_000


class MemoryGrowth:
    """Samples how far the resident memory of the actors below a process rises."""

    def __init__(self, pid: int) -> None:
        self._names: dict[psutil.Process, str] = {}
        self._first: dict[psutil.Process, int] = {}
        self._peak: dict[psutil.Process, int] = {}
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample)
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                if kind := actor_kind(process):
                    self._first[process], self._names[process] = process.memory_info().rss, kind

    def follow(self, pid: int, name: str) -> None:
        """Sample one more process. All of its memory counts as growth."""
        self._names[psutil.Process(pid)] = name

    def by_kind_mb(self) -> dict[str, int]:
        """Return the most that any one process of each kind grew."""
        grown: dict[str, int] = {}
        for process, peak in list(self._peak.items()):
            name, more = self._names[process], peak - self._first.get(process, 0)
            grown[name] = max(grown.get(name, 0), more // MB)
        return dict(sorted(grown.items()))

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        for process in self._first:  # a spare may have become something else
            with suppress(psutil.Error):
                self._names[process] = actor_kind(process) or self._names[process]

    def _sample(self) -> None:
        while not self._done.wait(SAMPLE_S):
            for process in list(self._names):
                with suppress(psutil.Error):
                    self._peak[process] = max(self._peak.get(process, 0), process.memory_info().rss)


def actor_kind(process: psutil.Process) -> str:
    """Return the kind of actor that a process's title names, or "" for any other process."""
    return " ".join(process.cmdline()).partition("ray::jetray.")[2].partition(" ")[0]


def processes(broker: Broker) -> list[psutil.Process]:
    roots = [psutil.Process(each.pid) for each in broker.processes]
    return [each for root in roots for each in (root, *root.children(recursive=True))]


def cpu_s(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def actors_of(broker: JetrayUp, node: str) -> list[dict[str, Any]]:
    """Return a node's actors, as `jetray status --json` lists them."""
    command = [str(JETRAY), "status", "--json", "--data", str(broker.data)]
    nodes = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["nodes"]
    return [actor for each in nodes if each["name"] == node for actor in each["actors"]]
