"""Keeps the ledger's workers running, as a pool does: one that ends is evicted and replaced."""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager, suppress

import psutil

from loadtest.brokers import ROOT
from tests.faults.admin import POLL_S, Failed
from tests.faults.ledger import CANNOT_SERVE

WORKERS = 2


class Workers:
    """Runs `ledger.py` in processes beside the clients, where no fault of a host reaches them."""

    def __init__(self, system, admin, log):
        self.started = 0
        self.crashes = []  # ends that neither a fault nor the lack of a server explains
        self._system = system
        self._admin = admin
        self._log = log
        self._processes = {}  # by name

    @asynccontextmanager
    async def running(self):
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._keep_one()) for _ in range(WORKERS)]
            yield
            for task in tasks:
                task.cancel()

    def choose(self, random):
        """Return a worker's name, and its process and then its watchdog's, as `Host.brokers` would.

        The name is empty if no worker is running.
        """
        for name in random.sample(sorted(self._processes), len(self._processes)):
            with suppress(psutil.NoSuchProcess):
                worker = psutil.Process(self._processes[name].pid)
                return name, [("worker", worker), *(("watchdog", p) for p in worker.children())]
        return "", []

    async def _keep_one(self):
        while self._admin.is_jetray:
            self.started += 1
            name = f"worker{self.started}"
            if (status := await self._run(name)) >= 0 and status != CANNOT_SERVE:
                self.crashes.append(f"{name} ended with status {status}: see {self._log.name}")
            with suppress(Failed):  # then its leases run out
                await self._admin.request("$JETRAY.GROUP.EVICT.PAYMENTS.LEDGER", {"member": name})

    async def _run(self, name):
        urls = map(self._system.url, self._system.nodes)
        command = [sys.executable, "-m", "tests.faults.ledger", name, *urls]
        with self._log.open("ab") as log:
            process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log)
        self._processes[name] = process
        try:
            while process.poll() is None:
                await asyncio.sleep(POLL_S)
        finally:
            del self._processes[name]
            process.kill()
        return process.wait()
