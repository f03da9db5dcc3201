"""Starts a worker's watchdog as a child process, and is that process's program.

The child reads its settings from the first line of its input, which keeps the login off its command
line. It writes one line: empty once it is connected, or else the error.
"""

import asyncio
import logging
import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from io import BufferedWriter
from typing import NoReturn, cast

import psutil
from msgspec import Struct, json

from jetray.login import Login
from jetray.terminal import plain
from jetray.workers import group_client
from jetray.workers.logs import log_as
from jetray.workers.settings import Settings, WorkerError
from jetray.workers.watchdog import LeaseReport, Watchdog

_log = logging.getLogger(__name__)
_encode_lines = json.Encoder().encode_lines


class WatchdogSettings(Struct, frozen=True):
    """What a worker sends its watchdog on the first line."""

    stream: str
    group: str
    servers: list[str]
    login: Login
    worker: str
    lease_s: float
    renew_s: float
    in_group: bool


class WatchdogProcess:
    """A worker's end of the pipes to its watchdog."""

    def __init__(self, reports: BufferedWriter, output: asyncio.StreamReader) -> None:
        self._reports = reports
        self._output = output
        self._unsent: dict[str, LeaseReport] = {}  # the last of each lease
        self._flush_due = False

    def report(self, report: LeaseReport) -> None:
        """Buffer a report. It is sent in the next loop turn, or at a `flush` before that."""
        self._unsent[report.name] = report
        if not self._flush_due:
            self._flush_due = True
            asyncio.get_running_loop().call_soon(self._flush_when_due)

    def flush(self) -> None:
        if self._unsent and not self._reports.closed:
            unsent, self._unsent = self._unsent, {}
            self._reports.write(_encode_lines(unsent.values()))
            self._reports.flush()

    def _flush_when_due(self) -> None:
        self._flush_due = False
        self.flush()

    async def watch(self) -> NoReturn:
        """Wait for the watchdog to end, and then raise `WorkerError`."""
        await self._output.read()
        raise WorkerError("its watchdog has ended")


@asynccontextmanager
async def start_watchdog(settings: WatchdogSettings) -> AsyncIterator[WatchdogProcess]:
    """Start a watchdog for this process, wait until it is connected, and kill it at the end."""
    program = f"from {__name__} import main; main({os.getpid()})"
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    reports, output = cast(BufferedWriter, process.stdin), asyncio.StreamReader()
    try:
        await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(output), process.stdout
        )
        reports.write(json.encode(settings, enc_hook=os.fspath) + b"\n")
        reports.flush()
        if (line := await output.readline()) != b"\n":
            raise WorkerError(f"its watchdog cannot start: {line.decode().strip() or 'it exited'}")
        yield WatchdogProcess(reports, output)
    finally:
        process.kill()
        process.wait()
        with suppress(BrokenPipeError):
            reports.close()


def main(worker_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, handlers go on until they finish
    settings = json.decode(sys.stdin.buffer.readline(), type=WatchdogSettings)
    log_as(settings.worker)
    try:
        asyncio.run(_watch(settings, psutil.Process(worker_pid)))
    except WorkerError as error:
        print(plain(str(error)), flush=True)


async def _watch(settings: WatchdogSettings, worker: psutil.Process) -> None:
    pool = Settings(
        stream=settings.stream, group=settings.group, servers=settings.servers, login=settings.login
    )
    async with group_client.connect(pool, f"{settings.worker}-watchdog") as connected:
        print(flush=True)
        times_s = settings.lease_s, settings.renew_s
        watchdog = Watchdog(connected, sys.stdin.fileno(), *times_s, settings.in_group)
        # The pipe alone would not do: a process that a handler has forked keeps it open.
        if reason := await watchdog.run(lambda: os.getppid() == worker.pid):
            _kill(worker, reason)


def _kill(worker: psutil.Process, reason: str) -> None:
    """Kill the worker's children and then the worker, whose exit frees its keys for others."""
    with suppress(psutil.NoSuchProcess):
        worker.suspend()
        _log.error("killing the worker: %s", reason)
        for child in worker.children(recursive=True):
            if child.pid != os.getpid():
                with suppress(psutil.Error):
                    child.kill()
        worker.kill()
