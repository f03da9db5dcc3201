"""Measures running totals: a jetray worker with state, beside a client of nats-server's KV store.

Each side works off the same backlog. Its rate is taken from the times at which its first and last
outputs were stored, and counts only if every output is right, in its key's order, and there once.
"""

import asyncio
import json
import signal
import subprocess
import sys
import time
from base64 import b64decode
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from statistics import median
from typing import NamedTuple

import click
import nats
from nats.aio.client import Client
from nats.js.api import AckPolicy, ConsumerConfig

from loadtest.brokers import JETRAY, ROOT, Broker, JetrayUp, NatsServer, scratch_directory
from loadtest.client import TIMEOUT_S, api, cluster_of
from loadtest.measure import totals_handlers
from loadtest.measure.totals_handlers import BUCKET, STREAM

OUTPUTS = "TOTALS"
CHUNK = 2000  # messages for each ack while filling, and for each pull while checking
POLL_S = 0.25
STALL_S = 90  # with no new output, including the workers' start


class Job(NamedTuple):
    """The backlog, in which keys take turns, and who works it off."""

    messages: int
    keys: int
    replicas: int
    workers: int

    def amounts(self) -> Iterator[tuple[int, int]]:
        """Yield each message's key and amount."""
        return ((number % self.keys, number % 997 + 1) for number in range(self.messages))


async def prepare(client: Client, job: Job, is_jetray: bool) -> None:
    """Create and fill the streams. nats-server needs a consumer for each worker's share of keys."""
    js = client.jetstream(timeout=TIMEOUT_S)
    await js.add_stream(name=STREAM, subjects=["amounts.*.*"], num_replicas=job.replicas)
    await js.add_stream(name=OUTPUTS, subjects=["totals.*"], num_replicas=job.replicas)
    if not is_jetray:
        await js.create_key_value(bucket=BUCKET, replicas=job.replicas, direct=True)
        await cluster_of(client, f"KV_{BUCKET}")
    for stream in STREAM, OUTPUTS:
        await cluster_of(client, stream)
    for number, (key, amount) in enumerate(job.amounts(), 1):
        send = js.publish if number % CHUNK == 0 or number == job.messages else client.publish
        await send(f"amounts.{key % job.workers}.{key}", b"%d" % amount)
    if is_jetray:
        metadata = {"jetray.group.key": "tokens:3", "jetray.group.state": "true"}
        await js.add_consumer(STREAM, durable_name="totals", metadata=metadata)
    else:
        for share in range(job.workers):
            subject = f"amounts.{share}.*"
            await js.add_consumer(STREAM, durable_name=f"totals{share}", filter_subject=subject)


@contextmanager
def workers_of(broker: Broker, job: Job, log: Path) -> Iterator[list[subprocess.Popen[bytes]]]:
    """Run the job's workers. jetray's have the default settings, but for their number."""
    module, url, count = totals_handlers.__name__, broker.urls[0], str(job.workers)
    commands = [[sys.executable, "-m", module, url, f"totals{n}"] for n in range(job.workers)]
    if isinstance(broker, JetrayUp):
        names = ["--stream", STREAM, "--group", "totals", "--server", url]
        commands = [[str(JETRAY), "worker", "run", f"{module}:total", *names, "--max", count]]
    with ExitStack() as stack:
        output, processes = stack.enter_context(log.open("wb")), []
        for command in commands:
            process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output)
            processes.append(stack.enter_context(process))
            stack.callback(process.send_signal, signal.SIGTERM)
        yield processes


async def work_off(client: Client, broker: Broker, job: Job) -> None:
    log, stored, progress_s = broker.directory / "workers.log", 0, time.monotonic()
    with workers_of(broker, job, log) as processes:
        while stored < job.messages:
            await asyncio.sleep(POLL_S)
            before = stored
            stored = (await api(client, f"STREAM.INFO.{OUTPUTS}"))["state"]["messages"]
            if stored > before:
                progress_s = time.monotonic()
            exited = any(process.poll() is not None for process in processes)
            if exited or time.monotonic() - progress_s > STALL_S:
                raise click.ClickException(f"stopped at {stored:,} outputs:\n{log.read_text()}")


async def check(client: Client, job: Job, is_jetray: bool) -> None:
    """Check every output, and the value that some of the keys are left with."""
    expected: dict[str, list[int]] = defaultdict(list)
    for key, amount in job.amounts():
        totals = expected[str(key)]
        totals.append(totals[-1] + amount if totals else amount)
    js, found = client.jetstream(timeout=TIMEOUT_S), defaultdict(list)
    config = ConsumerConfig(ack_policy=AckPolicy.NONE, num_replicas=1)
    pull = await js.pull_subscribe("totals.*", "check", OUTPUTS, config)
    left = (await js.stream_info(OUTPUTS)).state.messages
    while left:
        for message in await pull.fetch(min(left, CHUNK), timeout=TIMEOUT_S):
            found[message.subject.partition(".")[2]].append(int(message.data))
            left -= 1
    wrong = {key for key in found.keys() | expected.keys() if found[key] != expected[key]}
    for name in list(expected)[:: max(job.keys // 100, 1)]:
        if await stored_total(client, name, is_jetray) != expected[name][-1]:
            wrong.add(name)
    if wrong:
        raise click.ClickException(f"{len(wrong):,} keys have wrong totals, such as {min(wrong)}")


async def stored_total(client: Client, key: str, is_jetray: bool) -> int:
    if is_jetray:
        subject, body = f"$JETRAY.GROUP.STATE.GET.{STREAM}.totals", json.dumps({"key": key})
        value = json.loads((await client.request(subject, body.encode(), TIMEOUT_S)).data)["value"]
    else:
        last = {"last_by_subj": f"$KV.{BUCKET}.{key}"}
        value = (await api(client, f"STREAM.MSG.GET.KV_{BUCKET}", last))["message"]["data"]
    return int(b64decode(value).split()[-1])


async def run_once(broker: Broker, job: Job) -> float:
    """Return the rate of one run, in messages a second."""
    is_jetray = isinstance(broker, JetrayUp)
    async with await nats.connect(broker.urls[0]) as client:
        await prepare(client, job, is_jetray)
        await work_off(client, broker, job)
        await check(client, job, is_jetray)
        state = (await api(client, f"STREAM.INFO.{OUTPUTS}"))["state"]
        for stream in [STREAM, OUTPUTS] + ([] if is_jetray else [f"KV_{BUCKET}"]):
            await api(client, f"STREAM.DELETE.{stream}")
    first, last = (datetime.fromisoformat(state[each]) for each in ("first_ts", "last_ts"))
    return (job.messages - 1) / (last - first).total_seconds()


@click.command()
@click.option("--messages", type=click.IntRange(min=1000), default=100_000, help="In each run.")
@click.option("--keys", "key_counts", multiple=True, type=click.IntRange(min=1), default=[1000])
@click.option("--replicas", type=click.IntRange(1, 5), default=3, help="And as many nodes.")
@click.option("--workers", type=click.IntRange(min=1), default=1, help="Processes, on each side.")
@click.option("--runs", type=click.IntRange(min=1), default=3, help="The median is shown.")
@click.option(
    "--sync-always", is_flag=True, help="Have nats-server sync each write, as jetray does."
)
def main(
    messages: int, key_counts: list[int], replicas: int, workers: int, runs: int, sync_always: bool
) -> None:
    """Time exact running totals: keyed state, against compare-and-set on nats-server."""
    jobs = [Job(messages, min(keys, messages), replicas, workers) for keys in key_counts]
    rates: list[list[float]] = []
    with scratch_directory() as home:
        ours = JetrayUp(home / "jetray", replicas)
        for broker in ours, NatsServer(home / "nats", replicas, sync_always=sync_always):
            with broker:
                each_run = [
                    [asyncio.run(run_once(broker, job)) for _ in range(runs)] for job in jobs
                ]
            rates.append(list(map(median, each_run)))
    for job, jetray, theirs in zip(jobs, *rates, strict=True):
        click.echo(
            f"{job.messages:,} messages, {job.keys:,} keys, R{replicas}: jetray {jetray:,.0f}/s,"
            f" nats-server {theirs:,.0f}/s, {jetray / theirs:.1f} times; all totals are exact"
        )
