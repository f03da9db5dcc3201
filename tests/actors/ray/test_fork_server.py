"""The fork server, with a plain script in place of Ray's worker. No test here starts Ray."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from jetray.actors.ray import fork_server
from tests.support.modes import is_open_to_others
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fork server needs Linux")

# Starts a server that imports `library`, and lives until its standard input closes.
PARENT = """
import sys
from pathlib import Path
from jetray.actors.ray import fork_server

sys.path.append(sys.argv[1])
server = fork_server.start(Path(sys.argv[1], "sock"), ["missing", "library"])
print(server.pid, flush=True)
sys.stdin.read()
"""
NOT_UTF8 = os.fsdecode(b"caf\xe9")
LIBRARY = "import os\nIMPORTED_BY = os.getpid()\nRELEASE = %r\n"
SCRIPT = """
import json, os, signal, sys
import library

seen = {
    "pid": os.getpid(),
    "imported by": library.IMPORTED_BY,
    "release": library.RELEASE,
    "arguments": sys.argv[1:],
    "variable": os.environ.get("VARIABLE"),
    "reaps children": signal.getsignal(signal.SIGCHLD) == signal.SIG_DFL,
}
print(json.dumps(seen), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def server(tmp_path):
    (tmp_path / "library.py").write_text(LIBRARY % "old")
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-c", PARENT, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        yield psutil.Process(int(parent.stdout.readline()))


@contextmanager
def worker(directory, *arguments, **variables):
    """Have the server run the script, and yield its process and what it saw."""
    command = [*fork_server.client_arguments(directory / "sock"), directory / "script.py"]
    with subprocess.Popen(
        [sys.executable, *command, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | variables,
    ) as client:
        seen = json.loads(client.stdout.readline())
        yield psutil.Process(seen["pid"]), seen
    assert client.returncode == 0


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_a_worker_has_the_servers_modules_and_its_clients_settings(server, tmp_path):
    with worker(tmp_path, "--flag", "two words", VARIABLE=NOT_UTF8) as (process, seen):
        assert seen["imported by"] == process.ppid() == server.pid
        assert (seen["arguments"], seen["variable"]) == (["--flag", "two words"], NOT_UTF8)
        assert seen["reaps children"] and os.getpgid(process.pid) == process.pid
        assert process.num_fds() == 3
    with worker(tmp_path) as (_, seen):
        assert seen["variable"] is None
    await eventually(lambda: server.children() == [])  # not even as zombies
    assert not is_open_to_others(tmp_path / "sock")


@pytest.mark.parametrize("text", [LIBRARY % "newer", None])
def test_a_worker_runs_the_code_that_is_installed_now(server, tmp_path, text):
    with worker(tmp_path) as (earlier, _):
        (tmp_path / "library.py").unlink()
        if text:
            (tmp_path / "library.py").write_text(text)
        else:  # as an upgrade that removes the file
            (tmp_path / "library").mkdir()
            (tmp_path / "library/__init__.py").write_text(LIBRARY % "newer")
        with worker(tmp_path) as (process, seen):
            assert (seen["release"], seen["imported by"]) == ("newer", process.pid)
        assert not has_ended(earlier)


async def test_the_server_and_its_workers_die_with_its_parent(server, tmp_path):
    with worker(tmp_path) as (forked, _):
        (tmp_path / "library.py").write_text(LIBRARY % "newer")
        with worker(tmp_path) as (executed, _):
            server.parent().kill()
            await eventually(lambda: all(map(has_ended, [server, forked, executed])))


def test_a_fork_that_fails_is_reported_and_tried_again(monkeypatch, capsys):
    results = iter([BlockingIOError(11, "no more processes"), 7])

    def fork():
        if isinstance(result := next(results), OSError):
            raise result
        return result

    monkeypatch.setattr(os, "fork", fork)
    monkeypatch.setattr(fork_server, "_FORK_RETRY_S", 0)
    assert fork_server._fork() == 7
    assert "no more processes" in capsys.readouterr().err
