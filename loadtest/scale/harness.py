"""What a case is given: a broker, a client, and the means to record figures."""

import asyncio
import os
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import nats
import psutil
from nats.aio.client import Client

from loadtest.bench.case import wait_for_spares
from loadtest.brokers import Broker, JetrayUp, NatsServer
from loadtest.client import api, connect
from loadtest.processes import MB, cpu_s, processes

TIMEOUT_S = 300
FILL_CHUNK = 2000  # messages for each ack
PROBE_GAP_S = 0.005

Measure = Callable[["Run"], Awaitable[None]]
MakeBroker = Callable[[str, Path, int], Broker]


def usual_broker(kind: str, directory: Path, nodes: int) -> Broker:
    """Return a broker with its default settings. `kind` is "jetray" or "nats-server"."""
    return JetrayUp(directory, nodes) if kind == "jetray" else NatsServer(directory, nodes)


@dataclass(frozen=True)
class Case:
    """One measurement, and the broker that it needs."""

    measure: Measure
    nodes: int
    make_broker: MakeBroker


CASES: dict[str, Case] = {}


def case(nodes: int = 1, make_broker: MakeBroker = usual_broker) -> Callable[[Measure], Measure]:
    """List a coroutine as a case, under its own name."""

    def register(measure: Measure) -> Measure:
        CASES[measure.__name__.replace("_", "-")] = Case(measure, nodes, make_broker)
        return measure

    return register


class Run:
    """One case on one running broker. `figures` has what it has measured, by name and unit."""

    def __init__(self, broker: Broker, client: Client, times: float) -> None:
        self.broker = broker
        self.client = client
        self.figures: dict[str, float] = {}
        self._times = times
        self._idle_mb = self.memory_mb()

    def size(self, usual: int) -> int:
        """Return one of the case's sizes, multiplied by `--times`."""
        return max(round(usual * self._times), 1)

    async def api(self, subject: str, body: object = None) -> Any:
        return await api(self.client, subject, body, TIMEOUT_S)

    async def create(self, name: str, subject: str, **config: object) -> None:
        await self.api(f"STREAM.CREATE.{name}", {"name": name, "subjects": [subject], **config})

    async def fill(
        self, subjects: Iterable[bytes], payload: bytes = b"x", header: bytes = b""
    ) -> None:
        """Publish a message on each subject, as fast as the broker stores them."""
        await asyncio.to_thread(_fill, self.broker.ports[0], iter(subjects), payload, header)

    async def await_spares(self) -> None:
        """Wait until jetray has replaced its used spare actors, at a second of CPU each."""
        await wait_for_spares(self.client, self.broker)

    async def stop(self) -> None:
        await self.client.close()
        self.broker.__exit__()

    async def start(self) -> None:
        """Start the broker again on its data, after `stop`."""
        self.broker.__enter__()
        self.client = await nats.connect(self.broker.urls[0])

    def cpu_s(self) -> float:
        """Return the CPU time that the broker's living processes have used."""
        return self._total(cpu_s)

    def memory_mb(self) -> float:
        """Return the proportional set size of all the broker's processes."""
        return self._total(lambda process: process.memory_full_info().pss) / MB

    def added_mb(self) -> float:
        """Return how much more memory the broker has than when it was new and idle."""
        return self.memory_mb() - self._idle_mb

    def written_mb(self) -> float:
        """Return what the broker's living processes have written to the disk."""
        return self._total(lambda process: process.io_counters().write_bytes) / MB

    def disk_mb(self) -> float:
        """Return the disk space of the broker's directory."""
        blocks = 0
        for folder, folders, files in os.walk(self.broker.directory):  # skips what is deleted
            for name in folders + files:
                with suppress(FileNotFoundError):
                    blocks += Path(folder, name).lstat().st_blocks
        return blocks * 512 / MB

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        """Record the wall time and the broker's CPU time of a block."""
        before_s, start_s = self.cpu_s(), time.perf_counter()
        yield
        self.figures[f"{name}, s"] = time.perf_counter() - start_s
        self.figures[f"{name}, CPU s"] = self.cpu_s() - before_s

    @asynccontextmanager
    async def probing(self, name: str, *subjects: str) -> AsyncIterator[None]:
        """Publish now and then on each subject during a block, and record the longest wait."""
        waits_s, done = [0.0], asyncio.Event()

        async def probe(subject: str) -> None:
            while not done.is_set():
                sent_s = time.perf_counter()
                await client.jetstream().publish(subject, b"probe", TIMEOUT_S)
                waits_s.append(time.perf_counter() - sent_s)
                await asyncio.sleep(PROBE_GAP_S)

        async with await nats.connect(self.broker.urls[0]) as client, asyncio.TaskGroup() as tasks:
            for subject in subjects:
                tasks.create_task(probe(subject))
            yield
            done.set()
        self.figures[f"{name}, s"] = max(waits_s)

    def _total(self, of: Callable[[psutil.Process], float]) -> float:
        total = 0.0
        for process in processes(self.broker):
            with suppress(psutil.NoSuchProcess):
                total += of(process)
        return total


def _fill(port: int, subjects: Iterator[bytes], payload: bytes, header: bytes) -> None:
    verb, tail = b"PUB ", b" %d\r\n%b\r\n" % (len(payload), payload)
    if header:
        whole = header + payload
        verb, tail = b"HPUB ", b" %d %d\r\n%b\r\n" % (len(header), len(whole), whole)
    with connect(port, b"SUB ack 1\r\n") as link:
        link.settimeout(TIMEOUT_S)
        lines = link.makefile("rb")
        while chunk := list(islice(subjects, FILL_CHUNK)):
            quiet = [verb + subject + tail for subject in chunk[:-1]]
            link.sendall(b"".join([*quiet, verb + chunk[-1] + b" ack" + tail]))
            _await_ack(link, lines)


def _await_ack(link: socket.socket, lines: Iterable[bytes]) -> None:
    for line in lines:
        if line.startswith(b"PING"):
            link.sendall(b"PONG\r\n")
        elif b'"error"' in line:
            raise RuntimeError(line.decode())
        elif line.startswith(b"{"):
            return
    raise ConnectionError("the broker closed the connection")
