"""Measures backing up, editing and restoring a large stream."""

import json
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import click

from loadtest.bench.case import nats
from loadtest.brokers import JETRAY, JetrayUp, scratch_directory
from loadtest.client import connect, pub
from loadtest.processes import MemoryGrowth

WINDOW = 500
FLAT_OUT_S = 10.0
PROBE_S = 0.02
UNREPEATED_BYTES = 4 << 20  # of random payloads, so that no block of a backup can be compressed


class Publisher:
    """Publishes on a bare socket, and waits for the acks."""

    def __init__(self, client: socket.socket) -> None:
        self._client = client

    def send(self, messages: bytes, count: int) -> None:
        """Send `count` framed messages, and return once all are stored."""
        self._client.sendall(messages)
        answers = b""
        while answers.count(b'"seq"') < count:
            answers += (more := self._client.recv(1 << 20))
            if not more or b"error" in more or b"HMSG" in more:
                raise SystemExit(f"a publish failed: {more[:300]!r}")
        if b"PING" in answers:
            self._client.sendall(b"PONG\r\n")

    def fill(self, total_bytes: int, size_bytes: int) -> None:
        count = UNREPEATED_BYTES // size_bytes
        messages = _messages(count, size_bytes)
        for _ in range(-(-total_bytes // (count * size_bytes))):
            self.send(messages, count)

    def measure(self, going: Callable[[], bool], count: int, gap_s: float = 0) -> tuple[int, int]:
        """Publish while `going()`, and return messages a second and the longest wait in ms."""
        messages, waits_s = _messages(count, 128), []
        while going():
            start_s = time.perf_counter()
            self.send(messages, count)
            waits_s.append(time.perf_counter() - start_s)
            time.sleep(gap_s)
        return int(count * len(waits_s) / (sum(waits_s) or 1)), int(max([0, *waits_s]) * 1e3)


def _messages(count: int, size_bytes: int) -> bytes:
    subjects = (b"large.%d" % (number % 100) for number in range(count))
    return b"".join(pub(subject, b"acks", os.urandom(size_bytes)) for subject in subjects)


def _for(seconds: float) -> Callable[[], bool]:
    end_s = time.monotonic() + seconds
    return lambda: time.monotonic() < end_s


def step(
    broker: JetrayUp,
    *arguments: object,
    meanwhile: Callable[[Callable[[], bool]], None] | None = None,
) -> None:
    command, start_s = [str(each) for each in (JETRAY, "backup", *arguments)], time.monotonic()
    env = os.environ | {"NATS_URL": broker.urls[0]}
    with (
        MemoryGrowth(broker.processes[0].pid) as growth,
        subprocess.Popen(command, env=env) as process,
    ):
        growth.follow(process.pid, "the command, in all")
        if meanwhile:
            meanwhile(lambda: process.poll() is None)
    if process.returncode:
        raise SystemExit(f"{arguments[0]} failed")
    print(f"{arguments[0]}: {time.monotonic() - start_s:.1f} s; MB grown: {growth.by_kind_mb()}")


def measure(broker: JetrayUp, publisher: Publisher, home: Path) -> None:
    def publish(running: Callable[[], bool]) -> None:
        while running() and not any(each.stat().st_size for each in home.glob("saved/*")):
            opening_ms.append(publisher.measure(_for(PROBE_S), 1, PROBE_S)[1])
        flat_out = _for(FLAT_OUT_S)
        rate, wait_ms = publisher.measure(lambda: running() and flat_out(), WINDOW)
        wait_ms = max(wait_ms, publisher.measure(running, 1, PROBE_S)[1], *opening_ms)
        print(f"during the backup: {rate:,}/s ({rate / alone:.0%}), longest wait {wait_ms} ms")

    opening_ms = [0]
    alone, wait_ms = publisher.measure(_for(FLAT_OUT_S), WINDOW)
    print(f"before the backup: {alone:,}/s, longest wait {wait_ms} ms")
    step(broker, "create", "LARGE", home / "saved", meanwhile=publish)
    nats(broker, "stream", "rm", "--force", "LARGE")
    step(
        broker, "edit", home / "saved", home / "edited", "--from-seq=2", "--set-header=Edited: yes"
    )
    shutil.rmtree(home / "saved")
    step(broker, "restore", home / "edited")


@click.command()
@click.option("--gigabytes", default=5.0, help="In the stream.")
@click.option("--size", default=1024, help="Of a message, in bytes.")
@click.option("--replicas", default=1)
@click.option("--dir", "parent", default=".", help="Where to keep data meanwhile.")
def main(gigabytes: float, size: int, replicas: int, parent: str) -> None:
    """Back up, edit and restore a large stream, and show the cost in memory and to a publisher.

    It needs free disk for three times the stream, and once more for each further replica.
    """
    config = {"name": "LARGE", "subjects": ["large.*"], "num_replicas": replicas}
    with scratch_directory(parent) as home, JetrayUp(home / "jetray", replicas) as broker:
        nats(broker, "request", "$JS.API.STREAM.CREATE.LARGE", json.dumps(config))
        with connect(broker.ports[0], b"SUB acks 1\r\n") as client:
            publisher = Publisher(client)
            publisher.fill(int(gigabytes * 1e9), size)
            measure(broker, publisher, home)
