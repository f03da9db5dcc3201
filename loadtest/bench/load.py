"""The workloads that run with a choice of client: their set-up, their timing and their checks.

A client only connects, waits for the start, and checks each reply. So every client finds the same
streams, and is held to the same count of stored messages.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import psutil
from nats.aio.client import Client

from loadtest.bench import python_client
from loadtest.bench.case import Case, RunError, Sample, go_command, on_connection, wait_for_spares
from loadtest.bench.python_client import CONSUMER, STREAM, SUBJECTS
from loadtest.brokers import Broker
from loadtest.client import api
from loadtest.processes import actor_kind, cpu_s, processes

CLIENTS = ("wire", "nats.go", "nats.py")
MAX_ACK_PENDING = 20_000
# A pause for new replicas and subscriptions to reach all nodes, and for the last run's files to go.
SETTLE_S = 1.0
# nats-server applies acks, and removes acked jobs, a little after it has confirmed them.
CHECK_TRIES = 100
CHECK_PAUSE_S = 0.05


class Load(NamedTuple):
    """What a workload needs on the broker, and what it leaves there."""

    # Its operations in a run, unless `--messages` says otherwise.
    messages: int
    streams: int = 1
    config: Mapping[str, object] = {}
    consumer: bool = False
    # From the number of operations: the messages stored before the run, the subjects that those
    # go to, and the messages stored after the run.
    before: Callable[[int], int] = lambda count: 0
    subjects: Callable[[int], int] = lambda count: SUBJECTS
    after: Callable[[int], int] = lambda count: count


_ATOMIC = {"allow_atomic": True}
_KEYS = Load(
    5_000,
    config={"allow_direct": True, "max_msgs_per_subject": 1},
    before=lambda count: SUBJECTS,
    after=lambda count: SUBJECTS,
)
LOADS = {
    "service": Load(20_000, consumer=True),
    "events": Load(
        5_000, config=_ATOMIC, consumer=True, after=lambda count: count * python_client.EVENTS
    ),
    "queue": Load(
        10_000,
        config={"retention": "workqueue"},
        consumer=True,
        before=lambda count: count,
        subjects=lambda count: count,
        after=lambda count: 0,
    ),
    "streams": Load(30_000, streams=SUBJECTS),
    "sync": Load(2_000),
    "pipeline": Load(1_500, consumer=True),
    "get": _KEYS,
    "get-local": _KEYS._replace(config={**_KEYS.config, "metadata": {"jetray.reads": "local"}}),
    "request": Load(10_000, streams=0),
    "async": Load(200_000),
    "atomic": Load(50_000, config=_ATOMIC),
    "consume": Load(100_000, consumer=True, before=lambda count: count),
    "large": Load(4_000),
    "core": Load(1_000_000, streams=0),
    "fanout": Load(50_000, streams=0),
}


def run(broker: Broker, case: Case) -> Sample:
    """Run one of `LOADS` on a broker without streams, and leave its streams there."""
    patience = max(1, case.messages / LOADS[case.workload].messages)
    return on_connection(broker, lambda admin: _run(admin, broker, case), patience)


async def _run(admin: Client, broker: Broker, case: Case) -> Sample:
    load = LOADS[case.workload]
    await _set_up(admin, broker, case, load)
    before_s: dict[psutil.Process, float] = {}

    async def before_start() -> None:
        await wait_for_spares(admin, broker)
        await asyncio.sleep(SETTLE_S)
        before_s.update((process, cpu_s(process)) for process in processes(broker))

    if case.client == "nats.py":
        sample = await python_client.run(broker.urls, case, before_start)
    else:
        sample = await _run_go_client(broker.urls, case, SUBJECTS, before_start)
    cpu_us = []
    for process in processes(broker):
        with suppress(psutil.NoSuchProcess):
            used_s = cpu_s(process) - before_s.get(process, 0)
            cpu_us.append((actor_kind(process), used_s * 1e6 / case.messages))
    await _check(admin, case, load)
    return replace(sample, cpu_us=tuple(cpu_us))


def _stored_by_stream(case: Case, load: Load) -> dict[str, int]:
    """Return the name of each stream, and how many messages it must hold after the run."""
    total = load.after(case.messages)
    if load.streams == 1:
        return {STREAM: total}
    used = range(min(load.streams, total))
    return {f"{STREAM}{n}": len(range(n, total, load.streams)) for n in used}


async def _set_up(admin: Client, broker: Broker, case: Case, load: Load) -> None:
    for name in _stored_by_stream(case, load):
        config = {"name": name, "subjects": [f"{name}.>"], "num_replicas": case.replicas}
        await api(admin, f"STREAM.CREATE.{name}", {**config, **load.config})
    if count := load.before(case.messages):
        fill = replace(case, workload="async", messages=count)
        fill = replace(fill, client="wire") if case.client == "nats.py" else fill
        subjects = load.subjects(case.messages)
        await _run_go_client(broker.urls, fill, subjects, lambda: asyncio.sleep(SETTLE_S / 4))
    if load.consumer:
        config = {
            "durable_name": CONSUMER,
            "ack_policy": "explicit",
            "max_ack_pending": MAX_ACK_PENDING,
        }
        request = {"stream_name": STREAM, "config": config}
        await api(admin, f"CONSUMER.CREATE.{STREAM}.{CONSUMER}", request)


async def _run_go_client(
    urls: Sequence[str], case: Case, subjects: int, before_start: Callable[[], Awaitable[None]]
) -> Sample:
    flags = {
        "workload": case.workload,
        "client": case.client,
        "messages": case.messages,
        "clients": case.clients,
        "subjects": subjects,
        "batch": case.batch,
        "trace-header": case.trace_header,
    }
    command, pipe = go_command("load", ",".join(urls), case, **flags), asyncio.subprocess.PIPE
    client = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, stderr=pipe)
    assert client.stdout
    try:
        if await client.stdout.readline():
            await before_start()
        outcome, complaint = await client.communicate(b"\n")
    finally:
        if client.returncode is None:
            client.kill()
            await client.wait()
    if client.returncode:
        raise RunError(complaint.decode().strip())
    return Sample(**json.loads(outcome))


async def _check(admin: Client, case: Case, load: Load) -> None:
    for _ in range(CHECK_TRIES):
        if not (problem := await _find_problem(admin, case, load)):
            return
        await asyncio.sleep(CHECK_PAUSE_S)
    raise RunError(problem)


async def _find_problem(admin: Client, case: Case, load: Load) -> str:
    """Say which stream has the wrong count or what the consumer has left, or return ""."""
    for name, wanted in _stored_by_stream(case, load).items():
        if (stored := (await api(admin, f"STREAM.INFO.{name}"))["state"]["messages"]) != wanted:
            return f"{name} holds {stored:,} messages, not {wanted:,}"
    if load.consumer:
        info = await api(admin, f"CONSUMER.INFO.{STREAM}.{CONSUMER}")
        if left := info["num_pending"] + info["num_ack_pending"]:
            return f"{left:,} messages were not acked"
    return ""
