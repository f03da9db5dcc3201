"""The worker actor, which runs a user's handler as one member of a message group.

A worker takes no message until the pool knows that it has started, so one that has not started may
simply be killed. The member runs in a thread of its own, so the pool's polls are answered whatever
a handler does to its event loop. All that may hold a secret crosses Ray encrypted.
"""

import asyncio
import gc
import os
import shutil
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil
import ray
import uvloop
from msgspec import Struct, msgpack

from jetray.actors.existing_ray.encryption import KeyPair
from jetray.actors.ray import compat
from jetray.workers.handler import Redact, UnusableHandler, load_handler
from jetray.workers.logs import log_as
from jetray.workers.member import GroupMember, join
from jetray.workers.message import Handler
from jetray.workers.pools import code, limits, ray_logs
from jetray.workers.pools.environment import Environment, Redactor
from jetray.workers.pools.output import STDERR, STDOUT, Output, OutputFile
from jetray.workers.pools.saved_settings import SavedSettings
from jetray.workers.settings import Settings, WorkerError
from jetray.workers.stats import WorkerStats

Capture = Literal["separate", "merged"]  # how stdout and stderr are sent to the pool
Command = Literal["wait", "go", "stop"]


class Setup(Struct, frozen=True):
    """What a worker needs besides its handler and its code."""

    settings: SavedSettings
    variables: dict[str, str]
    capture: Capture | None
    unpack: bool = False  # run in a copy of the code, as opposed to importing it in place
    cwd: str = ""


class Placement(Struct, frozen=True):
    """Where a worker is, and the public key for what it is sent."""

    node: str
    pid: int
    directory: str  # for its output and its copy of the code
    key: bytes


class Report(Struct, frozen=True):
    """A worker's answer to a poll."""

    joined: bool
    ended: bool  # and all its output is here
    error: str | None
    unusable: bool  # the error is an `UnusableHandler`
    stats: WorkerStats | None
    output: list[Output]


class _MemberThread:
    """Runs a member in a thread of its own, and keeps what the actor's polls ask about."""

    def __init__(self, name: str) -> None:
        self.member: GroupMember | None = None  # once it has joined
        self.has_ended = False
        self.error: BaseException | None = None
        self.changed = threading.Event()  # it has joined or ended
        self._name = name
        self._go = asyncio.Event()
        self._stop = asyncio.Event()

    def start(self, handler: Handler, settings: Settings, redact: Redact) -> None:
        serving = self._serve(handler, settings, redact)
        threading.Thread(target=uvloop.run, args=[serving], daemon=True).start()

    def obey(self, command: Command) -> None:
        if self.member is None and command == "stop":  # it has no message yet
            self.has_ended = True
        elif self.member is not None and command != "wait":
            with suppress(RuntimeError):  # the loop has closed
                for event in (self._stop, self._go) if command == "stop" else (self._go,):
                    self._loop.call_soon_threadsafe(event.set)

    def end(self, error: BaseException | None) -> None:
        self.error, self.has_ended = error, True
        self.changed.set()

    async def _serve(self, handler: Handler, settings: Settings, redact: Redact) -> None:
        self._loop = asyncio.get_running_loop()
        try:
            async with join(handler, settings, self._name, redact) as self.member:
                _tune_collector()
                self.changed.set()
                await self._go.wait()
                if not self._stop.is_set():
                    await self.member.run(self._stop)
        except BaseException as error:
            self.end(error)
        else:
            self.end(None)


class Worker:
    """The Ray actor. Its pool calls `place`, `receive`, `prepare` and `start`, and then polls it.

    It has no async method, since Ray would then run all its methods away from the main thread.
    """

    def __init__(self, name: str, pool: str) -> None:
        bound_ray_logs(pool)
        self._name = name
        self._redactor = ray_redactor()
        self._keys = KeyPair()
        self._directory = Path(tempfile.mkdtemp(prefix="jetray-", dir=compat.session_directory()))
        self._received = bytearray()
        self._outputs: list[OutputFile] = []
        self._thread = _MemberThread(name)

    def place(self) -> bytes:
        node = ray.get_runtime_context().get_node_id()
        return msgpack.encode(Placement(node, os.getpid(), str(self._directory), self._keys.public))

    def receive(self, chunk: bytes) -> None:
        self._received += self._keys.decode(chunk)[0]

    def prepare(self, encrypted: bytes) -> None:
        """Set up the process with the code that was received, before any of it is imported."""
        setup = msgpack.decode(self._keys.decode(encrypted)[0], type=Setup)
        files = msgpack.decode(self._received, type=code.Code)
        self._received, self._settings = bytearray(), setup.settings.load()
        runtime_env = dict(ray.get_runtime_context().runtime_env)
        self._redactor.add_pool(self._settings, Environment(setup.variables, runtime_env))
        self._capture(setup.capture)
        _yield_to_the_broker()
        compat.reveal_optional_libraries()
        os.environ.update(setup.variables)
        if setup.unpack:
            code.unpack(files, self._directory / "code")
        elif files.root:
            code.import_in_place(files)
        if setup.cwd:
            os.chdir(setup.cwd)

    def start(self, handler: Handler | str) -> None:
        """Import the handler, here on the main thread as modules expect, and start the member."""
        try:
            loaded = load_handler(handler) if isinstance(handler, str) else handler
        except BaseException as error:
            self._thread.end(error)
        else:
            log_as(self._name)
            self._thread.start(loaded, self._settings, self._redactor.redact)

    def poll(self, command: Command, key: bytes) -> bytes:
        """Obey a command, wait a little for news, and return a `Report`, encrypted to `key`."""
        self._thread.obey(command)
        self._await_news()
        ended, error, member = self._thread.has_ended, self._thread.error, self._thread.member
        output = [each.read(limits.CHUNK_BYTES // len(self._outputs)) for each in self._outputs]
        # A thread that the handler has left behind may never stop printing.
        if ended := ended and sum(len(each.data) for each in output) < limits.CHUNK_BYTES // 2:
            shutil.rmtree(self._directory, ignore_errors=True)
        text = str(error) if isinstance(error, WorkerError) else repr(error) if error else None
        unusable = isinstance(error, UnusableHandler)
        stats = member.stats if member else None
        report = Report(member is not None, ended, text, unusable, stats, output)
        return self._keys.encode(msgpack.encode(report), key)

    def _await_news(self) -> None:
        deadline_s = time.monotonic() + limits.REPORT_S
        while not self._thread.has_ended and self._unread_bytes() < limits.CHUNK_BYTES // 2:
            if self._thread.changed.wait(limits.OUTPUT_DELAY_S):
                return self._thread.changed.clear()
            if self._unread_bytes() or time.monotonic() > deadline_s:
                return

    def _unread_bytes(self) -> int:
        return sum(each.unread_bytes for each in self._outputs)

    def _capture(self, capture: Capture | None) -> None:
        def limit() -> None:
            while True:
                time.sleep(limits.REPORT_S)
                for output in self._outputs:
                    output.enforce_limit()

        if capture:
            files = [(STDOUT, STDERR)] if capture == "merged" else [(STDOUT,), (STDERR,)]
            self._outputs = [OutputFile(self._directory, *streams) for streams in files]
            threading.Thread(target=limit, daemon=True).start()


def ray_redactor() -> Redactor:
    """Return a `Redactor` that hides Ray's token."""
    redactor = Redactor()
    redactor.add(compat.auth_token_in_use())
    return redactor


def bound_ray_logs(pool: str) -> None:
    """Count this process among a pool's, whose logs are deleted some time after they have ended."""
    worker_id = ray.get_runtime_context().get_worker_id()
    ray_logs.register(Path(compat.session_directory()), pool, worker_id)


def _tune_collector() -> None:
    """Keep the cycle collector from walking all modules, and each message in hand, so often."""
    gc.freeze()
    gc.set_threshold(limits.YOUNG_OBJECTS, *gc.get_threshold()[1:])


def _yield_to_the_broker() -> None:
    """Have this process get less CPU than a broker's actors, and be killed first for memory."""
    # On Linux each thread has a niceness of its own, which those that it starts inherit.
    threads = [each.id for each in psutil.Process().threads()] if sys.platform == "linux" else [0]
    for thread in threads:
        with suppress(OSError):
            niceness = max(limits.WORKER_NICENESS, os.getpriority(os.PRIO_PROCESS, thread))
            os.setpriority(os.PRIO_PROCESS, thread, niceness)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
