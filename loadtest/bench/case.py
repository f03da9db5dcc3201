"""One row of the benchmark, and what a run of it yields."""

import functools
import subprocess
from dataclasses import dataclass
from pathlib import Path

from loadtest.brokers import ROOT, TOOLS, Broker

RUN_TIMEOUT_S = 1800


class RunError(Exception):
    """A client failed, so the run has no figure."""


@dataclass(frozen=True)
class Case:
    """One row of the benchmark: a workload with its parameters."""

    workload: str
    replicas: int
    size_bytes: int
    messages: int
    clients: int = 1
    batch: int = 100
    rounds: int = 7


@dataclass(frozen=True)
class Sample:
    """The figures of one run of a case."""

    per_s: float
    p50_us: float | None = None
    p99_us: float | None = None
    note: str = ""
    # The promises that the run saw broken.
    faults: tuple[str, ...] = ()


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
    """Builds loadtest/clients/<name>."""
    run("go", "-C", ROOT / "loadtest" / "clients" / name, "build", "-o", TOOLS / name)
    return TOOLS / name


def go_client(name: str, url: str, case: Case, **flags: object) -> str:
    """Runs one of loadtest/clients, and returns its line of JSON."""
    flags |= {"url": url, "replicas": case.replicas, "size": case.size_bytes}
    return run(_go_program(name), *(f"-{flag}={value}" for flag, value in flags.items()))


def nats_command(broker: Broker, *arguments: object) -> list[str]:
    cli: list[str | Path] = [TOOLS / "nats", "--no-context", "--timeout=30s"]
    return [str(part) for part in [*cli, "--server", broker.urls[0], *arguments]]


def nats(broker: Broker, *arguments: object) -> str:
    return run(*nats_command(broker, *arguments))


def delete_streams(broker: Broker) -> None:
    for name in nats(broker, "stream", "ls", "--all", "--names").split():
        nats(broker, "stream", "rm", "--force", name)
