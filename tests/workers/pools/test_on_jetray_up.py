"""Pools on the Ray of `jetray up`. `deployed/second_day.py` has the longer runs."""

import json
import re
from pathlib import Path

import psutil

from jetray.actors.admin_client import read_access
from jetray.actors.ray import compat, local_ray
from jetray.cgroups import usable_cores
from tests.support.modes import is_open_to_others
from tests.workers.pools.broker import ON_G, running_site, scrape, soon

SECRET = "postgres://me:hunter22@db/x"
LOGGER = """
import os, signal

signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # which only the main thread may do

def handle(message):
    print("got", message.data.decode(), os.environ["DATABASE_URL"][::-1], os.nice(0))
    if message.deliveries == 1 and message.data == b"1":
        raise KeyError(os.environ["DATABASE_URL"])
    if message.deliveries == 1 and message.data == b"0":
        print("last words", end="")
        os.kill(os.getpid(), signal.SIGKILL)
"""
LEAKER = """
import os
from jetray.workers import Reject

def handle(message):
    text = f"{os.environ['KEY']} {os.environ['RAY_AUTH_TOKEN']} x://me:hunter33@db"
    print("said", text)
    raise (Reject if message.key == b"a" else KeyError)(text)
"""


async def test_no_secret_reaches_a_dead_letter_or_the_terminal(tmp_path):
    async with running_site(tmp_path, max_deliver=1) as site:
        (site.project / "app.py").write_text(LEAKER)
        await site.rig.publish("ab")
        run = "run", "app:handle", *ON_G, "--ray=auto", r"--env=KEY=hunter\22"
        async with site.in_background(*run) as (_, output):
            await soon(site.rig.is_drained)
        hidden = "$KEY *** x://***@db"
        letters = [str((await site.rig.js.get_msg("DEAD", n)).headers) for n in (1, 2)]
        assert [each for each in letters if hidden not in each] == []
        assert f"said {hidden}" in output() and "hunter" not in output() + str(letters)

        # Ray's log files of the worker, which has ended, can be found in order to delete them.
        session = Path(read_access(site.broker.data).run_dir, "ray/session_latest")
        [record] = session.glob("jetray-pool-*/*")
        [pid] = set(re.findall(r"Worker pid=(\d+)", output()))
        files = set(session.glob(f"logs/**/*[-_]{pid}.*"))
        assert files and set(compat.worker_log_files(session, record.name)) == files


async def test_a_pool_in_a_terminal_uses_that_ray_and_the_code_that_it_started_with(tmp_path):
    async with running_site(tmp_path) as site:
        site.write_recorder("first")
        run = "run", "app:handle", *ON_G, "--ray", "auto", "--env", f"DATABASE_URL={SECRET}"
        async with site.in_background(*run, "--idle=0s") as (pool, output):
            await soon(lambda: re.search(r"1 stopping\n.*workers: 0 running\n", output()))
            (site.project / "app.py").write_text("syntax error(")
            site.hold.touch()
            await site.rig.publish("a")
            await soon(lambda: site.held.exists() and site.processes("ray::Worker"))
            assert "hunter22" not in " ".join(psutil.Process(pool.pid).cmdline())
            site.hold.unlink()
            await soon(site.rig.is_drained)
        assert (pool.returncode, site.recorded()) == (0, [["a", "0", "first"]])

        site.write_recorder("second")
        half = f"--resource=CPU={usable_cores() / 2}"
        async with (
            site.in_background(*run, "--min=8", "--max=8", half) as (pool, crowded),
            site.in_background(*run, "--resource=GPU=99") as (_, without_gpu),
        ):
            await soon(lambda: "workers: 2 running, 6 waiting for a CPU\n" in crowded())
            await soon(lambda: "workers: 0 running, 1 waiting for a GPU\n" in without_gpu())
            site.broker.processes[0].terminate()
            assert await pool.wait() == 1 and "`jetray up` has stopped" in crowded()


async def test_a_deployed_pool_is_listed_logged_scraped_kept_and_stopped(tmp_path):
    async with running_site(tmp_path, ack_wait=3600) as site:
        (site.project / "app.py").write_text(LOGGER)
        site.environment["DATABASE_URL"] = SECRET
        options = "--env=DATABASE_URL", "--retry=0s", "--max=1"
        assert "Deployed version 1 of p" in await site.deploy(*options)
        (site.project / "app.py").write_text("import missing")
        refusal = await site.deploy(*options, fails=True)
        assert "keeps version 1" in refusal and "No module named 'missing'" in refusal

        await site.rig.publish("a", count=2)
        await soon(site.rig.is_drained)
        pool = (await site.listed())["p"]
        assert (pool["state"], pool["version"], pool["env"]) == ("running", 1, ["DATABASE_URL"])

        async def counted():
            found = await scrape(pool["metrics"])
            return found["jetray_pool_handled_total"] == 2 and found

        metrics = await soon(counted)
        assert metrics["jetray_pool_errors_total"] == metrics["jetray_pool_crashes_total"] == 1
        assert metrics["jetray_pool_handler_seconds_bucket +Inf"] == 3
        assert metrics["jetray_pool_workers running"] == metrics["jetray_pool_up"] == 1

        ray_token = json.loads((site.broker.data / local_ray.ACCESS_FILE).read_text())["token"]
        files = [site.broker.data / local_ray.ACCESS_FILE, *site.broker.data.glob("pools/**/*")]
        assert list(filter(is_open_to_others, files)) == []
        command_lines = str(site.processes())
        assert "it has p" in await site.worker("stop", "q", fails=True)
        await site.worker("stop", "p")
        assert await site.listed() == {}
        await soon(lambda: not site.processes("ray::Worker") | site.processes("ray::jetray.pool"))

        log = await site.worker("logs", "p")
        assert re.search(rf"got 1 {re.escape(SECRET[::-1])} ([5-9]|1\d)\n", log)
        assert "last words\n" in log and "KeyError: '$DATABASE_URL'" in log
        left = [path.read_text() for path in site.broker.data.glob("pools/p/*")]
        shown = str([pool, command_lines, left])
        assert "hunter22" not in shown and ray_token not in shown
