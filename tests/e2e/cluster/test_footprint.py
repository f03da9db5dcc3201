"""What keeps `jetray up` small and quick to start. Nothing here asserts how long it takes."""

import asyncio
import re
import sys
from collections import Counter
from pathlib import Path

import nats
import psutil
import pytest

from jetray.actors.admin_client import read_access
from jetray.actors.ray import agent_on_demand, fork_server
from loadtest.brokers import JetrayUp
from loadtest.processes import actor_kind, processes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fork server needs Linux")

FEW_MODULES = 10  # Ray looks for some optional libraries in each worker, and imports `colorsys`


async def test_actors_are_forked_with_all_their_modules_and_ray_runs_no_agent(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")  # which logs each import
    with JetrayUp(tmp_path, 1) as broker:
        command, *others = processes(broker)
        helpers = [each for each in others if not actor_kind(each)]
        [server] = (each for each in helpers if each.name() == fork_server.TITLE)
        idle = {"import signal; signal.pause()", agent_on_demand.__file__}
        programs = Counter("idle" if idle & {*each.cmdline()} else each.name() for each in helpers)
        assert programs == {fork_server.TITLE: 1, "gcs_server": 1, "raylet": 1, "idle": 2}
        assert {each.ppid() for each in others if actor_kind(each)} == {server.pid}
        assert server.num_threads() == 1

        async with await nats.connect(broker.urls[0]) as client:
            js = client.jetstream(timeout=30)
            await js.add_stream(name="A")
            await js.add_consumer("A", durable_name="C")
            await js.publish("A", b"x")
        logs = list(Path(read_access(broker.data).run_dir).glob("ray/*_latest/logs/worker-*.err"))
        imported = re.findall(r"import time:.*\| +(\S+)", "".join(map(Path.read_text, logs)))
        assert len(logs) >= 5 and "import time:" in broker.log.read_text()
        assert [name for name in imported if name.startswith(("jetray", "ray", "caio"))] == []
        assert len(set(imported)) <= FEW_MODULES, "add them to `local_ray.PRELOADED`"

        server.kill()
        assert await asyncio.to_thread(broker.processes[0].wait, 60) == 1
        assert "Ray has died" in broker.log.read_text()
        assert not any(map(psutil.Process.is_running, [command, *others]))
