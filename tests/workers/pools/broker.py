"""A real `jetray up`, and the `jetray worker` commands as its user runs them."""

import asyncio
import json
import os
import signal
import sys
from collections import defaultdict
from contextlib import asynccontextmanager, suppress

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

from loadtest.brokers import JetrayUp
from tests.support import tools
from tests.support.servers import Server
from tests.support.waiting import eventually
from tests.workers.rig import Rig

SLOW_S = 90
WORKER = sys.executable, "-m", "jetray.cli", "worker"
ON_G = "--stream", "S", "--group", "G"
# Appends each message to a file beside the project, which stands for a user's database.
RECORDER = """
import os, pathlib, time

def handle(message):
    key, data = message.subject[2:], message.data.decode()
    while os.path.exists(%(hold)r):
        pathlib.Path(%(held)r).touch()
        time.sleep(0.05)
    time.sleep(%(pause_s)r)
    with open(%(writes)r, "a") as writes:
        print(key, data, %(release)r, file=writes)
"""


async def soon(condition):
    return await eventually(condition, SLOW_S, poll_s=0.2)


class Site:
    """A project's directory, and the cluster that its pools run on."""

    def __init__(self, directory):
        self.broker = JetrayUp(directory, 1)
        self.broker.waits_for_spares = False
        self.project, self.writes = directory / "project", directory / "writes"
        self.hold = directory / "hold"  # handlers wait while this exists
        self.held = directory / "held"  # and then create this
        self.project.mkdir()
        self.writes.touch()
        self.environment = os.environ | {
            "HOME": str(directory),
            "JETRAY_DATA": str(self.broker.data),
        }

    def write_recorder(self, release, pause_s=0):
        paths = {"writes": str(self.writes), "hold": str(self.hold), "held": str(self.held)}
        source = RECORDER % (paths | {"release": release, "pause_s": pause_s})
        (self.project / "app.py").write_text(source)

    def recorded(self):
        return [line.split() for line in self.writes.read_text().splitlines()]

    def numbers_by_key(self):
        found = defaultdict(list)
        for key, number, _ in self.recorded():
            found[key].append(int(number))
        return found

    async def worker(self, *arguments, fails=False):
        """Run `jetray worker ...` to its end, and return all that it printed."""
        done = await tools.run(
            *(*WORKER, *arguments),
            check=False,
            cwd=self.project,
            env=self.environment,
        )
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        return done.stdout + done.stderr

    async def deploy(self, *options, name="p", handler="app:handle", fails=False):
        return await self.worker("deploy", name, handler, *ON_G, *options, fails=fails)

    @asynccontextmanager
    async def in_background(self, *arguments, program=WORKER):
        """Run `jetray worker ...` until the block ends. Yields its process and its output."""
        log = self.project.with_name(f"output-{os.urandom(4).hex()}")
        with log.open("w") as file:
            process = await asyncio.create_subprocess_exec(
                *(*program, *arguments),
                cwd=self.project,
                env=self.environment,
                stdout=file,
                stderr=file,
            )
        try:
            yield process, log.read_text
        finally:
            with suppress(ProcessLookupError):
                process.send_signal(signal.SIGINT)
            await process.wait()
            print(log.read_text())

    async def listed(self):
        return {pool["name"]: pool for pool in json.loads(await self.worker("list", "--json"))}

    def log(self, name="p"):
        return (self.broker.data / "pools" / name / "pool.log").read_text()

    def processes(self, title=""):
        """The cluster's processes whose command lines begin with a title, with those lines."""
        found = {}
        for process in psutil.Process(self.broker.processes[0].pid).children(recursive=True):
            with suppress(psutil.Error):
                if (line := " ".join(process.cmdline())).startswith(title):
                    found[process] = line
        return found

    async def start(self):
        """Start the cluster, or start it again, and connect the rig to it."""
        await asyncio.to_thread(self.broker.__exit__)
        await asyncio.to_thread(self.broker.__enter__)
        await self.reconnect()

    async def reconnect(self):
        await soon(lambda: asyncio.to_thread(self.broker.is_ready))
        self.rig = Rig(self.rig.server, await self.rig.server.connect())


@asynccontextmanager
async def running_site(directory, kind="group", **config):
    """Yield a `Site` whose `rig` has the stream S and the consumer G."""
    site = Site(directory)
    with site.broker:
        async with Server(site.broker, is_jetray=True) as server:
            site.rig = await Rig.create(server, kind, **config)
            yield site


async def scrape(url):
    """Return each sample's value, by its name and then its `state` or `le`, if it has one."""
    async with aiohttp.ClientSession() as session, session.get(url) as response:
        families = text_string_to_metric_families(await response.text())
        return {
            " ".join([each.name, *(v for k, v in each.labels.items() if k != "pool")]): each.value
            for family in families
            for each in family.samples
        }
