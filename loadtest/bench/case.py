"""One row of the benchmark, and what a run of it yields, and the steps that runs share."""

import asyncio
import fcntl
import functools
import json
import subprocess
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from nats import connect
from nats.aio.client import Client
from nats.errors import Error as NatsError

from loadtest.brokers import ROOT, TOOLS, Broker, JetrayUp
from loadtest.client import TIMEOUT_S, api

RUN_TIMEOUT_S = 1800
STEPS_TIMEOUT_S = 180
SPARES_POLL_S = 0.25
LARGE_BYTES = 64 << 10

T = TypeVar("T")


class RunError(Exception):
    """A client failed, so the run has no figure."""


@dataclass(frozen=True)
class Case:
    """One row of the benchmark: a workload with its parameters."""

    workload: str
    replicas: int
    size_bytes: int
    messages: int
    clients: int = 32
    batch: int = 100
    rounds: int = 7
    client: str = "wire"
    trace_header: bool = False

    @classmethod
    def usual(cls, workload: str, messages: int) -> Self:
        """Return a workload's case with the default parameters."""
        return cls(workload, 3, LARGE_BYTES if workload == "large" else 128, messages)


@dataclass(frozen=True)
class Sample:
    """The figures of one run of a case."""

    per_s: float
    p50_us: float | None = None
    p99_us: float | None = None
    note: str = ""
    # The promises that the run saw broken.
    faults: tuple[str, ...] = ()
    # For each process of the broker: its kind of actor, if any, and its CPU time per operation.
    cpu_us: tuple[tuple[str, float], ...] = ()
    # Of a message group: the rate of a plain consumer with the same client and messages.
    plain_per_s: float | None = None


def run(*command: object) -> str:
    try:
        done = subprocess.run(
            [str(part) for part in command], capture_output=True, text=True, timeout=RUN_TIMEOUT_S
        )
    except subprocess.TimeoutExpired as error:
        raise RunError(error) from None
    if done.returncode:
        raise RunError(done.stderr.strip())
    return done.stdout


@functools.cache
def _go_program(name: str) -> Path:
    """Build loadtest/clients/<name>. The lock keeps one process from replacing another's build."""
    source = ROOT / "loadtest" / "clients" / name
    with (source / "main.go").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        run("go", "-C", source, "build", "-buildvcs=false", "-o", TOOLS / name)
    return TOOLS / name


def go_command(name: str, url: str, case: Case, **flags: object) -> list[str]:
    flags |= {"url": url, "replicas": case.replicas, "size": case.size_bytes}
    return [str(_go_program(name)), *(f"-{flag}={value}" for flag, value in flags.items())]


def go_client(name: str, url: str, case: Case, **flags: object) -> str:
    """Runs one of loadtest/clients, and returns its line of JSON."""
    return run(*go_command(name, url, case, **flags))


def nats_command(broker: Broker, *arguments: object) -> list[str]:
    cli: list[str | Path] = [TOOLS / "nats", "--no-context", "--timeout=30s"]
    return [str(part) for part in [*cli, "--server", broker.urls[0], *arguments]]


def nats(broker: Broker, *arguments: object) -> str:
    return run(*nats_command(broker, *arguments))


def on_connection(
    broker: Broker, steps: Callable[[Client], Awaitable[T]], patience: float = 1
) -> T:
    """Run `steps` with a connection to the first node. Raise `RunError` if a request fails.

    The steps may take `patience` times `STEPS_TIMEOUT_S`.
    """

    async def connected() -> T:
        async with (
            asyncio.timeout(patience * STEPS_TIMEOUT_S),
            await connect(broker.urls[0], allow_reconnect=False) as admin,
        ):
            return await steps(admin)

    try:
        return asyncio.run(connected())
    except (NatsError, OSError, RuntimeError) as error:
        raise RunError(str(error) or repr(error)) from None


def delete_streams(broker: Broker) -> None:
    async def delete(admin: Client) -> None:
        for name in (await api(admin, "STREAM.NAMES"))["streams"] or ():
            await api(admin, f"STREAM.DELETE.{name}")

    on_connection(broker, delete)


async def wait_for_spares(admin: Client, broker: Broker) -> None:
    """Wait until jetray has no spare actor left to start, which would take CPU from a run."""
    while isinstance(broker, JetrayUp):
        status = json.loads((await admin.request("$JETRAY.STATUS", b"", TIMEOUT_S)).data)
        if all(node["warm"] for node in status["nodes"]):
            return
        await asyncio.sleep(SPARES_POLL_S)


@contextmanager
def start_jetray(directory: Path, nodes: int, config: str = "") -> Iterator[JetrayUp]:
    """Run jetray until the block ends. It keeps idle actors, so that few runs wait for new ones."""
    path = directory.with_suffix(".yaml")
    path.write_text(f"actors: {{spare_idle: 24h}}\n{config}")
    with JetrayUp(directory, nodes, "--config", str(path)) as broker:
        on_connection(broker, lambda admin: wait_for_spares(admin, broker))
        yield broker
