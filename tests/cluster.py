"""A complete cluster in this process: real actors, sockets and files, and no Ray.

    async with Cluster(tmp_path, nodes=3) as cluster:
        client = await nats.connect(cluster.urls[0])
        await cluster.crash(await cluster.leader_of("ORDERS"))

Nodes are numbered from 0 and named n1, n2, ... An exception in any actor ends that actor, as it
would a process, and is raised again when the cluster closes.

`python -m tests.cluster --nodes 3 --port 4222` runs one until it is interrupted. For a cluster on
Ray, started by `jetray up`, there is `JetrayUp`.
"""

import argparse
import asyncio
import logging
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

import uvloop
from msgspec.structs import replace

from jetray.actors import reserve
from jetray.actors.replica.syncer import best_syncer
from jetray.config import config_file
from jetray.testing.nodes import POLL_S, TaskCluster
from loadtest.brokers import JetrayUp

__all__ = ["Cluster", "JetrayUp"]

TIMEOUT_S = 60


class Cluster:
    """Starts, stops and crashes the nodes of an in-process cluster. An async context manager."""

    def __init__(self, directory, nodes=1, config="", port=0):
        """`config` is a `Config`, or YAML text. Without a `port`, each node takes any free one."""
        self.directory = Path(directory)
        self.config = config_file.parse(config) if isinstance(config, str) else config
        if not port:  # the port at an offset from a random one may be in use
            self.config = replace(self.config, monitor_port_offset=0)
        self._count = nodes
        self._first_port = port

    @property
    def ports(self):
        return [machine.spec.client_port for machine in self.machines]

    @property
    def urls(self):
        return [f"nats://127.0.0.1:{port}" for port in self.ports]

    @property
    def names(self):
        return [machine.spec.name for machine in self.machines]

    @property
    def running(self):
        return self._tasks.running

    @property
    def machines(self):
        return self._tasks.launchers

    async def __aenter__(self):
        self.directory.mkdir(parents=True, exist_ok=True)
        self._tasks = TaskCluster(self.directory, self.config, best_syncer())
        try:
            await self._tasks.start(self._count, self._first_port)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_):
        await self._tasks.close()
        for machine in self.machines:  # or each test would leave that much behind
            Path(machine.spec.data_dir, reserve.FILE).unlink(missing_ok=True)
        self._tasks.raise_failure()

    async def ready(self):
        """Waits until the running nodes have joined, and their gateways know meta's leader."""
        await self._tasks.ready()

    async def start(self, *nodes, wait=True):
        """Starts node actors that are down. Without a meta quorum, pass `wait=False`."""
        for node in nodes:
            self.machines[node].boot()
        machines = [self.machines[node] for node in nodes]
        await self._tasks.until(lambda: all(map(self._listens, machines)), "listening")
        if wait:
            await self.ready()

    async def add_node(self):
        """Starts a node with an empty directory, and returns its number."""
        self._tasks.add_node(self._first_port and self._first_port + len(self.machines))
        await self.start(len(self.machines) - 1)
        return len(self.machines) - 1

    async def stop(self, node, gently=False):
        """If `gently`, clients get the lame-duck notice and leaderships are handed over first."""
        machine = self.machines[node]
        machine.node.stop(gently)
        await asyncio.wait([machine.tasks["node"]])
        await self.crash(node)

    async def crash(self, *nodes):
        """Kills every actor of these nodes. They stay down until `start`."""
        await self._tasks.crash([self.machines[node] for node in nodes])

    async def kill(self, node, kind):
        """Kills a node's actors of one kind. The node replaces them; a node actor needs `start`."""
        names = ["node"] if kind == "node" else [each.spec.id for each in self.actors(node, kind)]
        assert names, f"node {node} has no {kind} actor"
        await self.machines[node].kill(names)

    def unused_port(self):
        """A port at which nothing listens while the cluster runs."""
        return self._tasks.reserve_port(0)

    def actors(self, node, kind):
        return [actor for actor in self.machines[node].actors.values() if actor.kind == kind]

    async def status(self):
        """What `jetray status` would show."""
        return await next(each.node for each in self.running if each.node).cluster_status()

    async def leader_of(self, stream=None, consumer=None):
        """Waits for a leader of a stream, a consumer, or else meta. Returns its node's number."""
        async with asyncio.timeout(TIMEOUT_S):
            while True:
                status = await self.status()
                groups = [each for each in status.streams if each.name == stream]
                if consumer:
                    groups = [c for each in groups for c in each.consumers if c.name == consumer]
                for group in groups if stream else filter(None, [status.meta]):
                    if group.leader:
                        return self.names.index(group.leader)
                await asyncio.sleep(POLL_S)

    def _listens(self, machine):
        gateways = machine.node.pool.of_kind("gateway") if machine.node else []
        return gateways and all(member.record.url for member in gateways)


async def _serve(options):
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    config = config_file.load(options.config) if options.config else ""
    with tempfile.TemporaryDirectory() as scratch:
        async with Cluster(options.data or scratch, options.nodes, config, options.port) as cluster:
            print("ready:", *cluster.urls, flush=True)
            await stop.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run a cluster in one process, without Ray.")
    parser.add_argument("--nodes", type=int, default=3)
    parser.add_argument("--port", type=int, default=4222)
    parser.add_argument("--data", type=Path, help="by default, a temporary directory")
    parser.add_argument("--config", type=Path)
    logging.basicConfig(level=logging.INFO)
    with suppress(KeyboardInterrupt):
        uvloop.run(_serve(parser.parse_args()))
