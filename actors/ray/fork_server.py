"""A process that imports Ray and the actors once, and forks each Ray worker from itself.

A worker then starts without importing anything, and shares the memory of those modules with the
others. The raylet does not mind who a worker's parent is: it learns the pid when the worker
registers. A worker dies with the server, and the server with the process that started it.

Once a file of jetray or of an imported library has changed, each fork starts a new interpreter
instead. So a restarted node runs the code that is installed, as it does on any other Ray.

The server never connects to Ray and has one thread, so a fork copies no lock or connection. It is
for Linux only, since the system libraries of macOS do not survive a fork.
"""

import gc
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import time
from array import array
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from itertools import chain
from pathlib import Path

import jetray
from jetray.actors.ray import compat, fork_client
from jetray.actors.ray.die_with_parent import die_with

TITLE = "ray::ForkServer"

_FORK_RETRY_S = 1.0
_PACKAGE = os.path.dirname(jetray.__file__)


def start(path: Path, modules: Sequence[str]) -> subprocess.Popen[bytes]:
    """Start a server that imports `modules` and listens at `path`, and return at once.

    Requests wait in the socket's backlog until the imports are done.
    """
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        path.chmod(0o600)  # whoever connects can run code
        listener.listen(socket.SOMAXCONN)
        arguments = [str(os.getpid()), str(listener.fileno()), *modules]
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "SPT_NOENV": "1"},
            process_group=0,  # Ctrl-C is for the parent, which stops the actors in order
        )


def client_arguments(path: Path) -> list[str]:
    """Return what to put between the interpreter and a script, to have a server run that script."""
    return [*fork_client.ARGUMENTS, str(path)]


class _LoadedCode:
    """Remembers the files of jetray and of the imported modules, to tell when one has changed."""

    def __init__(self, import_began_ns: int) -> None:
        files = (getattr(module, "__dict__", {}).get("__file__") for module in sys.modules.values())
        self._files = [file for file in files if file and not file.startswith(_PACKAGE + os.sep)]
        self._times_ns, now_ns = self._change_times_ns(), time.time_ns()
        self._changed_in_import = any(import_began_ns <= each <= now_ns for each in self._times_ns)

    def is_current(self) -> bool:
        return not self._changed_in_import and self._change_times_ns() == self._times_ns

    def _change_times_ns(self) -> "array[int]":
        own = (
            os.path.join(folder, name)
            for folder, _, names in os.walk(_PACKAGE, followlinks=True)
            for name in names
            if name.endswith((".py", ".so"))
        )
        return array("q", map(_change_time_ns, chain(self._files, own)))


def _change_time_ns(file: str) -> int:
    try:
        return os.stat(file).st_ctime_ns
    except OSError:
        return 0


def _import(modules: Sequence[str]) -> _LoadedCode:
    """Import modules, and hide their objects from the collector, which would copy their pages."""
    began_ns = time.time_ns()
    gc.disable()
    for module in modules:
        with suppress(ImportError):  # a worker that needs it tries again, and reports the error
            import_module(module)
    code = _LoadedCode(began_ns)
    gc.freeze()
    gc.enable()
    return code


def _serve(listener: socket.socket) -> socket.socket:
    """Fork for each client. Returns only in a child, with the connection to its client."""
    server_pid = os.getpid()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that a dead worker leaves no zombie
    while True:
        client, _ = listener.accept()
        if _fork() == 0:
            die_with(server_pid)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.setpgid(0, 0)  # the raylet kills the process group of a worker that has ended
            return client
        client.close()


def _fork() -> int:
    """Fork, and keep trying while the system is out of processes or memory."""
    while True:
        try:
            return os.fork()
        except OSError as error:
            print(f"cannot start an actor, and will try again: {error.strerror}", file=sys.stderr)
            time.sleep(_FORK_RETRY_S)


def _take_place_of(client: socket.socket) -> None:
    """Take over a client's standard streams, arguments and environment."""
    _, streams, _, _ = socket.recv_fds(client, 1, len(fork_client.STREAMS))
    if not streams:  # it was killed before it could ask
        sys.exit()
    for received, stream in zip(streams, fork_client.STREAMS, strict=True):
        os.dup2(received, stream)
        os.close(received)
    with client, client.makefile("rb") as request:
        sys.argv, environment = json.load(request)
    os.environ.clear()
    os.environ.update(environment)


def _main(parent_pid: str, descriptor: str, *modules: str) -> None:
    die_with(int(parent_pid))
    compat.hide_optional_libraries()
    code = _import(modules)
    compat.set_process_title(TITLE)  # Ray finds the title's space by the unchanged environment
    with socket.socket(fileno=int(descriptor)) as listener:
        client = _serve(listener)
    _take_place_of(client)
    if not code.is_current():
        os.execv(sys.executable, [sys.executable, *sys.argv])
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _main(*sys.argv[1:])
