"""Runs commands in real processes, forked from one that has paid for the imports."""

import asyncio
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from click.testing import CliRunner

from jetray.cli.main import main


class Launcher:
    """Runs one command at a time. A command that imports Ray ends with a traceback."""

    def __init__(self, parent):
        self._parent = parent
        self.export_without_pyarrow = self._read()

    @classmethod
    @contextmanager
    def open(cls):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [sys.executable, "-m", __name__]
        with subprocess.Popen(command, cwd=Path(__file__).parents[3], **pipes) as parent:
            yield cls(parent)

    @asynccontextmanager
    async def start(self, server, line, terminal=None):
        """Yields the process. Its errors go to `terminal`, if that is given."""
        with tempfile.NamedTemporaryFile() as output:
            env = os.environ | {"NATS_URL": server.url}
            request = [shlex.split(line), env, os.getcwd(), output.name, terminal or output.name]
            self._parent.stdin.write(json.dumps(request).encode() + b"\n")
            self._parent.stdin.flush()
            pid = await asyncio.to_thread(self._read)
            process = Process(pid, asyncio.create_task(asyncio.to_thread(self._read)), output)
            try:
                yield process
            finally:
                if not process.exit_code.done():
                    os.kill(pid, signal.SIGKILL)
                await process.exit_code

    def _read(self):
        return json.loads(self._parent.stdout.readline())


class Process:
    def __init__(self, pid, exit_code, output):
        self.pid, self.exit_code, self._output = pid, exit_code, output

    async def output(self):
        await self.exit_code
        text = self._output.read().decode()
        assert "Traceback" not in text, text
        return text


def _serve():
    sys.modules["pyarrow"] = None
    arguments = ["export", "S", "s.parquet", "-s", "nats://127.0.0.1:1"]
    print(json.dumps(CliRunner().invoke(main, arguments).output), flush=True)
    del sys.modules["pyarrow"]
    from jetray.data.files import csv_table, exporting, importing, parquet  # noqa: F401

    for line in sys.stdin:
        if not (pid := os.fork()):
            os._exit(_run(*json.loads(line)))
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


def _run(arguments, env, directory, *outputs):
    os.environ.update(env)
    os.chdir(directory)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOCTTY), descriptor)
    try:
        try:
            main(arguments)
        finally:
            assert "ray" not in sys.modules
    except SystemExit as end:
        return end.code
    except BaseException:
        traceback.print_exc()
        return 70


if __name__ == "__main__":
    _serve()
