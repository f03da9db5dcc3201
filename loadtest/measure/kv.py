"""Measures a key-value bucket on three replicas as it grows."""

import asyncio
import json
import socket
import subprocess
import time
from pathlib import Path
from statistics import median
from typing import Any

import click
import nats

from loadtest.bench.case import Case, nats_command
from loadtest.bench.cli_workloads import kv_at_random
from loadtest.brokers import Broker, JetrayUp, NatsServer, scratch_directory
from loadtest.client import cluster_of
from loadtest.processes import actors_of

BUCKET = "benchbucket"
VALUE = bytes(100)
CHUNK = 2000  # keys for each ack, while filling
RUNS = 3
PROBE_GAP_S = 0.005
TIMEOUT_S = 60


def fill(broker: Broker, keys: range) -> None:
    line = b"PUB $KV.%b.%%d %%b%d\r\n%b\r\n" % (BUCKET.encode(), len(VALUE), VALUE)
    with socket.create_connection(("127.0.0.1", broker.ports[0]), TIMEOUT_S) as link:
        link.sendall(b'CONNECT {"verbose":false}\r\nSUB ack 1\r\n')
        lines = link.makefile("rb")
        for start in range(0, len(keys), CHUNK):
            *quiet, last = keys[start : start + CHUNK]
            link.sendall(b"".join([*(line % (key, b"") for key in quiet), line % (last, b"ack ")]))
            answer = next(each for each in lines if each.startswith(b"{"))
            if b'"error"' in answer:
                raise click.ClickException(answer.decode())


def rate(broker: Broker, verb: str, keys: int, count: int, clients: int) -> float:
    case = Case(f"kv-{verb}", 3, len(VALUE), count, clients)
    return median(kv_at_random(broker, case, verb, keys).per_s for _ in range(RUNS))


def watch(broker: Broker, keys: int) -> None:
    """Reads every key's value, as a client that starts to watch the whole bucket does."""
    command = nats_command(broker, "kv", "watch", BUCKET)
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
        assert watcher.stdout is not None
        seen = 0
        while seen < keys and (output := watcher.stdout.read1(1 << 20)):  # type: ignore[attr-defined]
            seen += output.count(b"\n")
        watcher.terminate()
    if seen < keys:
        raise click.ClickException(f"the watch ended after {seen:,} of {keys:,} keys")


async def watch_beside_puts(broker: Broker, keys: int) -> str:
    async with await nats.connect(broker.urls[0]) as client:
        before, waits_s = await cluster_of(client, f"KV_{BUCKET}"), []
        start_s = time.perf_counter()
        watching = asyncio.create_task(asyncio.to_thread(watch, broker, keys))
        while not watching.done():
            sent_s = time.perf_counter()
            await client.request(f"$KV.{BUCKET}.0", VALUE, TIMEOUT_S)
            waits_s.append(time.perf_counter() - sent_s)
            await asyncio.sleep(PROBE_GAP_S)
        await watching
        took_s, after = time.perf_counter() - start_s, await cluster_of(client, f"KV_{BUCKET}")
    elected = any(before[key] != after[key] for key in ("leader", "leader_since"))
    waits_s.sort()
    return (
        f"a full watch took {took_s:.1f} s, with {'an' if elected else 'no'} election; of"
        f" {len(waits_s):,} puts beside it, the median took {median(waits_s) * 1000:.1f} ms and the"
        f" slowest {waits_s[-1] * 1000:.0f} ms"
    )


def peak_mb(actor: dict[str, Any]) -> int:
    status = Path(f"/proc/{actor['pid']}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 // 10**6


@click.command()
@click.option(
    "--keys", "sizes", multiple=True, type=click.IntRange(min=1), default=[200_000, 2_000_000]
)
@click.option("--operations", type=click.IntRange(min=50), default=3000, help="In each run.")
@click.option("--clients", multiple=True, type=click.IntRange(min=1), default=[1, 32])
@click.option("--nats-server", is_flag=True, help="In jetray's place, with sync_interval: always.")
def main(sizes: list[int], operations: int, clients: list[int], nats_server: bool) -> None:
    """Time puts and gets of random keys at each size, and then watch the whole bucket."""
    with (
        scratch_directory() as home,
        NatsServer(home, 3, sync_always=True) if nats_server else JetrayUp(home, 3) as broker,
    ):
        rate(broker, "put", 1, 5, 1)  # creates the bucket
        stored = 0
        for keys in sorted(sizes):
            fill(broker, range(stored, keys))
            stored = keys
            for count in clients:
                total = operations * min(count, 4)
                puts, gets = (rate(broker, verb, keys, total, count) for verb in ("put", "get"))
                click.echo(
                    f"{keys:,} keys, {count} at a time: {puts:,.0f} puts/s, {gets:,.0f} gets/s"
                )
        click.echo(asyncio.run(watch_beside_puts(broker, stored)))
        if isinstance(broker, JetrayUp):
            actors = [each for node in ("n1", "n2", "n3") for each in actors_of(broker, node)]
            peaks = [peak_mb(each) for each in actors if each["kind"] == "stream"]
            click.echo(f"the stream actors' peak memory, in MB: {json.dumps(peaks)}")
