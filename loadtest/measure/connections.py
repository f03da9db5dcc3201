"""Measures a publisher's latency alone, and then among many other connections.

Most of those are idle. One never reads, one trickles bytes, and one floods the API.
"""

import json
import multiprocessing
import resource
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

import click

from loadtest.brokers import JetrayUp, scratch_directory
from loadtest.client import connect, pub
from loadtest.processes import MemoryGrowth

STREAM = b'{"name":"LOAD","subjects":["load.stored"]}'
PAYLOAD = b"x" * 128


def never_read(port: int) -> None:
    """Publish 10 MB a second to a subscription that is never read, and reconnect when cut off."""
    while True:
        with suppress(OSError), connect(port, b"SUB load.unread 1\r\n") as client:
            while True:
                client.sendall(pub(b"load.unread", b"", bytes(100_000)))
                time.sleep(0.01)


def trickle(port: int) -> None:
    with connect(port) as client:
        while True:
            for byte in pub(b"load.trickled", b"", bytes(1_000_000)):
                client.send(bytes([byte]))
                time.sleep(0.0005)


def flood(port: int) -> None:
    def drain() -> None:
        while client.recv(1 << 20):
            pass

    with connect(port, b"SUB load.flooded 1\r\n") as client:
        threading.Thread(target=drain, daemon=True).start()
        while True:
            client.sendall(pub(b"$JS.API.STREAM.NAMES", b"load.flooded", b"") * 1000)


def latency(request: Callable[[bytes, bytes], None], seconds: float) -> dict[str, int]:
    waits_s: list[float] = []
    end_s = time.perf_counter() + seconds
    while (start_s := time.perf_counter()) < end_s:
        request(b"load.stored", PAYLOAD)
        waits_s.append(time.perf_counter() - start_s)
    waits_s.sort()
    return {f"p{rank}_us": int(waits_s[len(waits_s) * rank // 100] * 1e6) for rank in (50, 99)}


def measure(port: int, pid: int, connections: int, seconds: float) -> None:
    with ExitStack() as stack:
        client = stack.enter_context(connect(port, b"SUB load.acks 1\r\n"))
        lines = client.makefile("rb")

        def request(subject: bytes, payload: bytes) -> None:
            client.sendall(pub(subject, b"load.acks", payload))
            while not (line := next(lines)).startswith(b"MSG"):
                if line == b"PING\r\n":
                    client.sendall(b"PONG\r\n")
            if error := json.loads(next(lines)).get("error"):
                raise SystemExit(error["description"])

        request(b"$JS.API.STREAM.CREATE.LOAD", STREAM)
        latency(request, 2)  # while a spare actor starts
        print("alone:", latency(request, seconds))
        with MemoryGrowth(pid) as growth:
            misbehaving = [
                multiprocessing.Process(target=each, args=(port,))
                for each in (never_read, trickle, flood)
            ]
            for process in misbehaving:
                process.start()
                stack.callback(process.kill)
            for number in range(connections):
                stack.enter_context(connect(port, b"SUB load.%d 1\r\n" % number)).recv(4096)
            for _ in range(2):
                print(
                    "among the others:", latency(request, seconds), "MB grown:", growth.by_kind_mb()
                )
        if not all(process.is_alive() for process in misbehaving):
            raise SystemExit("one of the three stopped early")


@click.command()
@click.option("--connections", default=10_000, help="How many idle ones to open.")
@click.option("--seconds", default=10.0, help="For each measurement.")
def main(connections: int, seconds: float) -> None:
    """Measure a publisher's latency among many idle connections and three that misbehave."""
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    with scratch_directory() as home, JetrayUp(home, 1) as broker:
        measure(broker.ports[0], broker.processes[0].pid, connections, seconds)
