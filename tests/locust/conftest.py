import asyncio
import json
import subprocess
import sys
import textwrap
from typing import NamedTuple

import pytest

from loadtest.brokers import ROOT
from tests.locust.processes import ENV


class Reported(NamedTuple):
    kind: str
    name: str
    ms: float | None
    size_bytes: int
    error: str | None


class Remote:
    """`await remote(code)` runs code in `tests.locust.remote`, and gives its last expression."""

    def __init__(self, process):
        self._process = process
        self.reported = []

    async def __call__(self, code):
        print(json.dumps(textwrap.dedent(code)), file=self._process.stdin, flush=True)
        answer = json.loads(await asyncio.to_thread(self._process.stdout.readline))
        assert "traceback" not in answer, answer["traceback"]
        self.reported = [Reported(*each) for each in answer["reported"]]
        return answer["value"]

    @property
    def rows(self):
        """The kind, name and error of what the last call reported, except for its connecting."""
        return [(r.kind, r.name, r.error) for r in self.reported if r.kind != "connect"]


@pytest.fixture(scope="package")
def _remote_process(tmp_path_factory):
    log = tmp_path_factory.mktemp("remote") / "stderr"
    with (
        log.open("w") as stderr,
        subprocess.Popen(
            [sys.executable, "-m", "tests.locust.remote"],
            cwd=ROOT,
            env=ENV,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        ) as process,
    ):
        yield process, log
        process.kill()


@pytest.fixture
async def remote(_remote_process):
    """A process that has imported Locust. It must log no traceback."""
    process, log = _remote_process
    start = len(log.read_text())
    remote = Remote(process)
    await remote("from jetray.locust.rows import ROWS; ROWS.clear()")
    yield remote
    assert "Traceback" not in log.read_text()[start:], log.read_text()[start:]
