"""Deployed pools through upgrades, mistakes and failures. `make test-pools` runs these."""

import asyncio
import os
import re
import signal
import socket
import sys
import zipfile
from contextlib import asynccontextmanager

import pytest

from jetray.cgroups import usable_cores
from jetray.workers.pools.deployed.directory import PoolDirectory
from loadtest.brokers import free_ports
from tests.e2e.test_docs import blocks, page_text
from tests.support import tools
from tests.workers.pools.broker import ON_G, running_site, scrape, soon
from tests.workers.rig import is_gone

pytestmark = pytest.mark.timeout(600)

KEYS = "abcdefgh"
HALF_THE_CORES = f"--resource=CPU={usable_cores() / 2}"


@asynccontextmanager
async def steady_traffic(site):
    """Publish throughout the block. Then each message must have been handled once, in order."""
    stop, count = asyncio.Event(), 0

    async def publish():
        nonlocal count
        while not stop.is_set():
            for key in KEYS:
                await site.rig.js.publish(f"s.{key}", b"%d" % count, timeout=60)
            count += 1
            await asyncio.sleep(0.1)

    publishing = asyncio.create_task(publish())
    try:
        yield
    finally:
        stop.set()
        await publishing
    await soon(site.rig.is_drained)
    assert site.numbers_by_key() == {key: list(range(count)) for key in KEYS}


async def served_by(site, release):
    before = len(site.recorded())
    await soon(lambda: release in [each[2] for each in site.recorded()[before:]])


async def hold_a_message(site):
    site.hold.touch()
    await site.rig.publish("a")
    await soon(site.held.exists)


async def test_upgrades_on_a_full_machine_lose_and_reorder_nothing(tmp_path):
    options = "--min=3", "--max=3", "--concurrency=2", HALF_THE_CORES
    async with running_site(tmp_path, ack_wait=3600) as site, steady_traffic(site):
        site.write_recorder("first", 0.02)
        await site.deploy(*options)
        await soon(lambda: "2 running, 1 waiting for a CPU" in site.log())
        (site.project / "app.py").write_text(
            "class App:\n    def __init__(self): raise OSError('no model')\n"
            "    def __call__(self, message): ..."
        )
        assert "no model" in await site.deploy(*options, handler="app:App", fails=True)
        await soon(lambda: site.log().endswith("version 1: 2 running, 1 waiting for a CPU\n"))
        assert "does not have GPU=99" in await site.deploy("--resource=GPU=99", fails=True)
        await served_by(site, "first")
        site.write_recorder("second", 0.02)
        await site.deploy(*options[:-1], f"--resource=CPU={usable_cores()}")
        await served_by(site, "second")
        await soon(lambda: len(site.processes("ray::Worker")) == 1)


async def test_two_deploys_at_once_take_turns(tmp_path):
    async with running_site(tmp_path) as site:
        site.write_recorder("any")
        with (site.project / "app.py").open("a") as source:
            source.write("time.sleep(3)")
        said = await asyncio.gather(*(site.deploy("--min=1", f"--max={n}") for n in (1, 2)))
        versions = [int(re.search(r"Deployed version (\d)", each)[1]) for each in said]
        assert sorted(versions) == [1, 2] and "Waiting for another deploy" in "".join(said)
        assert (await site.listed())["p"]["max"] == versions.index(2) + 1
        await soon(lambda: len(site.processes("ray::Worker")) == 1)
        assert len(site.processes("ray::jetray.pool")) == 1


async def test_a_deploy_that_does_not_finish_changes_nothing(tmp_path):
    async with running_site(tmp_path) as site:
        site.write_recorder("first")
        await site.deploy("--idle=0s")
        (site.project / "app.py").write_text("import time; print('stuck'); time.sleep(999)")
        assert "no worker started in 3 s" in await site.deploy("--start-timeout=3s", fails=True)
        with socket.create_server(("127.0.0.1", 0)) as taken:
            refusal = await site.deploy(f"--metrics={taken.getsockname()[1]}", fails=True)
        assert "cannot serve metrics" in refusal
        for ending in (signal.SIGINT, signal.SIGKILL):
            await soon(lambda: not site.processes("ray::Worker"))
            async with site.in_background("deploy", "p", "app:handle", *ON_G) as (deploy, _):
                await soon(lambda: site.processes("ray::Worker.start"))
                deploy.send_signal(ending)
                await soon(lambda: not site.processes("ray::Worker"))
        await site.rig.publish("a")
        await soon(lambda: site.recorded() == [["a", "0", "first"]])
        pool = (await site.listed())["p"]
        assert pool["version"] == 1 and "stuck" in site.log()
        assert (await scrape(pool["metrics"]))["jetray_pool_up"] == 1

        async with site.in_background("deploy", "p", "app:handle", *ON_G) as (deploy, said):
            await soon(lambda: site.processes("ray::Worker.start"))
            await site.worker("stop", "p")
            assert await deploy.wait() == 1 and "stopped meanwhile" in said()
        assert await site.listed() == {}


async def test_the_metrics_move_only_once_the_new_version_has_started(tmp_path):
    async with running_site(tmp_path) as site:
        site.write_recorder("first")
        await site.deploy()
        url, [port] = (await site.listed())["p"]["metrics"], free_ports(1)
        with (site.project / "app.py").open("a") as source:
            source.write(f"while os.path.exists({str(site.hold)!r}): time.sleep(0.05)")
        site.hold.touch()
        deploy = "deploy", "p", "app:handle", *ON_G, f"--metrics={port}"
        async with site.in_background(*deploy) as (process, said):
            await soon(lambda: site.processes("ray::Worker.start"))
            assert (await scrape(url))["jetray_pool_up"] == 1
            site.hold.unlink()
            assert await process.wait() == 0 and f":{port}/metrics" in said()
        assert (await scrape(f"http://127.0.0.1:{port}/metrics"))["jetray_pool_up"] == 1

        (site.project / "app.py").write_text("open('weights')")
        assert "pass --working-dir" in await site.deploy(fails=True)


async def test_workers_outlive_their_controller_and_are_then_replaced(tmp_path):
    async with running_site(tmp_path, ack_wait=3600) as site, steady_traffic(site):
        site.write_recorder("first", 0.05)
        await site.deploy("--min=1", "--max=1")
        url = (await site.listed())["p"]["metrics"]
        [controller], [worker] = map(site.processes, ["ray::jetray.pool", "ray::Worker"])
        controller.kill()
        await soon(lambda: not worker.is_running())
        await served_by(site, "first")
        assert "controller had died" in site.log() and "handled alone" not in site.log()
        assert (await scrape(url))["jetray_pool_workers running"] == 1


async def test_a_pool_comes_back_with_its_cluster_on_new_ports(tmp_path):
    async with running_site(tmp_path, ack_wait=3600) as site:
        site.write_recorder("first")
        await site.deploy()
        await hold_a_message(site)
        site.broker.processes[0].terminate()
        await soon(lambda: "stopping version 1" in site.log())
        site.hold.unlink()
        await asyncio.to_thread(site.broker.__exit__)
        assert site.recorded() == [["a", "0", "first"]]
        assert "it starts with the cluster" in await site.worker("list")
        assert "`jetray up` is not running" in await site.deploy("-s", "127.0.0.1:1", fails=True)

        (site.project / "app.py").unlink()
        site.broker.ports = free_ports(1)
        await site.start()
        site.held.unlink()
        await hold_a_message(site)
        await soon(lambda: PoolDirectory(site.broker.data / "pools", "p").status().members)
        left = site.processes()
        site.broker.processes[0].kill()
        await soon(lambda: all(is_gone(each.pid) for each in left))
        site.hold.unlink()
        await site.start()
        await soon(lambda: len(site.recorded()) == 2)  # long before its lease would have run out


async def test_a_pool_outlasts_its_node_and_its_group(tmp_path):
    async with running_site(tmp_path) as site:
        site.write_recorder("first")
        await site.deploy("--min=1")
        for process, title in site.processes("ray::jetray.").items():
            if "pool" not in title:
                process.kill()
        await site.reconnect()
        await site.rig.publish("a")
        await soon(lambda: len(site.recorded()) == 1)

        config = (await site.rig.js.consumer_info("S", "G")).config
        await site.rig.js.delete_consumer("S", "G")
        await soon(lambda: "keeps trying" in site.log())
        assert re.search(r"\(failing\).*\np: .*not found", await site.worker("list"), re.S)
        await site.rig.js.add_consumer("S", config)
        await soon(lambda: len(site.recorded()) == 2)
        assert (await site.listed())["p"]["state"] == "running"


async def test_stop_waits_for_the_work_in_hand_unless_it_is_forced(tmp_path):
    async with running_site(tmp_path, ack_wait=3600) as site:
        site.write_recorder("first")
        await site.deploy()
        await hold_a_message(site)
        async with site.in_background("stop", "p") as (stop, said):
            await soon(lambda: "Waiting for the workers" in said())
            assert (await site.listed())["p"]["state"] == "stopping"
            await site.worker("stop", "p", "--force")
            assert await stop.wait() == 0
        assert site.recorded() == []
        site.hold.unlink()
        await site.deploy()
        await soon(lambda: site.recorded() == [["a", "0", "first"]])


async def test_a_class_gets_its_files_its_dependencies_and_batches_of_a_plain_consumer(tmp_path):
    wheel = tmp_path / "planted-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as files:
        files.writestr("planted.py", "ANSWER = 42")
        info = "planted-1.0.dist-info"
        files.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: planted\nVersion: 1.0\n")
        files.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        files.writestr(f"{info}/RECORD", "")
    async with running_site(tmp_path, "plain") as site:
        (site.project / "weights").write_bytes(os.urandom(5 << 20))
        (site.project / "app.py").write_text(
            "import planted, pyarrow, pydantic\n"
            "class Model:\n"
            "    def __enter__(self): self.size = len(open('weights', 'rb').read()); return self\n"
            "    def __call__(self, batch): print('batch', len(batch), self.size, planted.ANSWER)\n"
            "    def __exit__(self, *_): print('torn down')\n"
        )
        (site.project / "env.yaml").write_text(f"pip: [--no-index, {wheel}]")
        await site.rig.publish("ab", count=4)
        options = "--working-dir=.", "--batch=4", "--batch-wait=1s", "--max=1"
        await site.deploy(*options, "--runtime-env=env.yaml", handler="app:Model")
        await soon(lambda: site.log().count(f"batch 4 {5 << 20} 42") == 2)

        for agent in site.processes("ray::RuntimeEnvAgent"):
            agent.kill()
        broken = "--runtime-env", "{pip: [--no-index, --find-links=file://u:hunter22@/, absent]}"
        refusal = await site.deploy(*options, *broken, handler="app:Model", fails=True)
        assert "keeps version 1" in refusal and "file://***@" in refusal
        assert "hunter22" not in refusal + site.log()
        await site.worker("stop", "p")
        assert "torn down" in site.log() and await site.rig.is_drained()


async def test_a_handler_that_floods_its_output_has_a_bounded_log(tmp_path):
    async with running_site(tmp_path) as site:
        (site.project / "app.py").write_text(
            "def handle(message):\n"
            "    for _ in range(30_000 * (message.data == b'0')): print('x' * 2000)\n"
            "    print('done', message.data.decode())\n"
        )
        await site.deploy()
        await site.rig.publish("a", count=2)
        await soon(site.rig.is_drained)
        await site.rig.js.publish("s.a", b"last")
        await soon(lambda: "done last" in site.log())
        assert sum(each.stat().st_size for each in site.broker.data.glob("pools/p/*")) < 21 << 20
        assert (await site.worker("logs", "p", "-n", "1")).count("\n") == 1


async def test_the_guides_program_runs_a_pool_that_keeps_its_code(tmp_path):
    [program] = blocks(page_text("guides/pools"), "python")
    async with running_site(tmp_path) as site:
        await site.rig.js.add_stream(name="ORDERS")
        metadata = {"jetray.group.key": "subject"}
        await site.rig.js.add_consumer("ORDERS", durable_name="BILLING", metadata=metadata)
        site.write_recorder("first")
        (site.project / "app.py").rename(site.project / "billing.py")
        (site.project / "main.py").write_text(
            "import logging, os, pathlib\n"
            "from jetray.actors.ray import local_ray\n"
            "logging.basicConfig(level=logging.INFO)\n"
            "data = pathlib.Path(os.environ['JETRAY_DATA'])\n"
            "os.environ['RAY_ADDRESS'] = local_ray.prepare_to_join(data)\n"
            f"url = {site.broker.urls[0]!r}\n{program}"
        )
        async with site.in_background(program=[sys.executable, "main.py"]) as (pool, said):
            await soon(lambda: "serving ORDERS" in said())
            (site.project / "billing.py").write_text("syntax error(")
            await site.rig.js.publish("ORDERS", b"0")
            await soon(site.recorded)
        assert pool.returncode == 0


# Starts a Ray that jetray knows nothing of. It runs each line of its input as a command there.
OTHER_RAY = """
import subprocess, sys, tempfile
from pathlib import Path
from jetray.actors.ray.local_ray import start_local_ray

with tempfile.TemporaryDirectory(dir="/tmp") as path, start_local_ray(Path(path), user_code=True):
    import ray

    address = ray.get_runtime_context().gcs_address
    for line in sys.stdin:
        subprocess.run(line.replace("ADDRESS", address), shell=True, check=True)
    print(ray._private.state.jobs(), ray._private.state.actors())
    for file in Path(path).glob("session_latest/logs/*.*"):
        print(file.read_text(errors="replace"))
    ray.shutdown()
"""


async def test_a_pool_is_deployed_on_a_ray_by_its_address_and_shows_it_no_secret(tmp_path):
    async with running_site(tmp_path) as site:
        (site.project / "app.py").write_text(
            "import os\ndef handle(_): print(os.environ['A'][::-1], os.environ['B'][::-1])"
        )
        await site.rig.publish("a")
        del site.environment["JETRAY_DATA"]
        worker, url = f"{sys.executable} -m jetray.cli worker", site.broker.urls[0]
        secrets = "--env A=hunter22 --runtime-env '{env_vars: {B: hunter33}}'"
        login = f"--server {url.replace('//', '//me:hunter44@')}"
        commands = [
            f"{worker} deploy p app:handle {' '.join(ON_G)} --ray ADDRESS {login} {secrets}",
            f"until {worker} logs p | grep '22retnuh 33retnuh'; do sleep 1; done",
            f"{worker} list --json && {worker} stop p && {worker} list",
        ]
        done = await tools.run(
            *(sys.executable, "-c", OTHER_RAY),
            stdin="\n".join(commands),
            cwd=site.project,
            env=site.environment,
        )
        shown = done.stdout + done.stderr
        assert '"state": "running"' in shown and "No pool is deployed" in shown
        assert "@127.0.0.1/worker/G-" in shown and "hunter" not in shown


async def test_pools_of_one_name_from_two_directories_share_a_ray(tmp_path):
    async with running_site(tmp_path) as site:
        site.write_recorder("first")
        del site.environment["JETRAY_DATA"]
        worker, stale = f"{sys.executable} -m jetray.cli worker", tmp_path / "b/.jetray/pools/p"
        deploy = f"{worker} deploy p app:handle {' '.join(ON_G)} --ray ADDRESS --min 1"
        a, b = (f"HOME={tmp_path}/{home}" for home in "ab")
        commands = [
            f"mkdir -p {tmp_path}/a {stale} && {a} {deploy} --server {site.broker.urls[0]}",
            # A pool with no controller, whose `stop` therefore looks for its actors on the Ray.
            f"cp {tmp_path}/a/.jetray/pools/p/current.json {stale} && {b} {worker} stop p",
            f"{b} {deploy} --server {site.broker.urls[0]} --resource CPU=0",
            f"{b} {worker} stop p && {a} {worker} list --json && {a} {worker} logs p",
            f"{a} {worker} stop p",
        ]
        done = await tools.run(
            *(sys.executable, "-c", OTHER_RAY),
            stdin="\n".join(commands),
            cwd=site.project,
            env=site.environment,
        )
        assert '"state": "running"' in done.stdout and '"running": 1' in done.stdout
        assert "has ended" not in (tmp_path / "a/.jetray/pools/p/pool.log").read_text()
