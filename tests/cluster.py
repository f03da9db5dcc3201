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
import shutil
import signal
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import uvloop
from msgspec.structs import replace

from jetray.actors import reserve
from jetray.actors.actor import Actor
from jetray.actors.data_dir import bootstrap
from jetray.actors.node.node import run_node
from jetray.actors.replica.syncer import best_syncer
from jetray.cli.deploy import ports
from jetray.config import config_file
from loadtest.brokers import JetrayUp

__all__ = ["Cluster", "JetrayUp"]

POLL_S = 0.002
TIMEOUT_S = 60


class Machine:
    """The `Launcher` of one node, which runs its actors as asyncio tasks in place of Ray."""

    def __init__(self, cluster, spec):
        self.spec = spec
        self.node = None
        self.idle = True
        self.actors = {}
        self.tasks = {}
        self._cluster = cluster

    def boot(self):
        self.node = None
        self._run("node", run_node(self.spec, self, lambda node: setattr(self, "node", node)))

    def launch(self, spec):
        actor = self.actors[spec.id] = Actor(spec, self._cluster.syncer)
        self._run(spec.id, actor.run())

    def has_idle_core(self):
        return self.idle

    async def kill(self, names):
        tasks = [self.tasks[name] for name in names]
        for process in [self.node if name == "node" else self.actors[name] for name in names]:
            if process is not None:
                process.scope.ended = True  # so that no actor reacts to another's death
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks)

    def _run(self, name, work):
        def ended(task):
            del self.tasks[name]
            self.actors.pop(name, None)
            if name == "node":
                self.node = None
            if not task.cancelled() and task.exception():
                logging.error("an actor of %s failed", self.spec.name, exc_info=task.exception())
                self._cluster.failures.append(task.exception())
            elif not task.cancelled() and task.result():  # a node actor that asks to start again
                self.boot()

        self.tasks[name] = asyncio.create_task(work)
        self.tasks[name].add_done_callback(ended)


class Cluster:
    """Starts, stops and crashes the nodes of an in-process cluster. An async context manager."""

    def __init__(self, directory, nodes=1, config="", port=0):
        """`config` is a `Config`, or YAML text. Without a `port`, each node takes any free one."""
        self.directory = Path(directory)
        self.config = config_file.parse(config) if isinstance(config, str) else config
        if not port:  # the port at an offset from a random one may be in use
            self.config = replace(self.config, monitor_port_offset=0)
        self.machines = []
        self.failures = []
        self._count = nodes
        self._first_port = port
        self._reserved = ExitStack()
        self._link_ports = []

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
        return [machine for machine in self.machines if "node" in machine.tasks]

    async def __aenter__(self):
        self.directory.mkdir(parents=True, exist_ok=True)
        self.syncer = best_syncer()
        self._run_dir = Path(tempfile.mkdtemp(prefix="jetray-"))
        try:
            self._cluster_identity = bootstrap.load_or_create_cluster(self.directory, self._count)
            for _ in range(self._count):
                self._add_machine().boot()
            await self.ready()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_):
        await self.crash(*range(len(self.machines)))
        self.syncer.close()
        self._reserved.close()
        shutil.rmtree(self._run_dir)
        for machine in self.machines:  # or each test would leave that much behind
            Path(machine.spec.data_dir, reserve.FILE).unlink(missing_ok=True)
        self._raise_failures()

    async def ready(self):
        """Waits until the running nodes have joined, and their gateways know meta's leader."""
        await self._until(lambda: all(map(self._is_ready, self.running)), "the cluster to be ready")

    async def start(self, *nodes, wait=True):
        """Starts node actors that are down. Without a meta quorum, pass `wait=False`."""
        for node in nodes:
            self.machines[node].boot()
        await self._until(lambda: all(self._listens(self.machines[n]) for n in nodes), "gateways")
        if wait:
            await self.ready()

    async def add_node(self):
        """Starts a node with an empty directory, and returns its number."""
        self._add_machine()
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
        machines = [self.machines[node] for node in nodes]
        while any(machine.tasks for machine in machines):
            await asyncio.gather(*(machine.kill(list(machine.tasks)) for machine in machines))

    async def kill(self, node, kind):
        """Kills a node's actors of one kind. The node replaces them; a node actor needs `start`."""
        names = ["node"] if kind == "node" else [each.spec.id for each in self.actors(node, kind)]
        assert names, f"node {node} has no {kind} actor"
        await self.machines[node].kill(names)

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

    def _add_machine(self):
        index = len(self.machines)
        client_port = self._reserve(self._first_port and self._first_port + index)
        self._link_ports.append(self._reserve(0))
        spec = bootstrap.local_spec(
            index,
            self.directory,
            self._run_dir,
            self._cluster_identity,
            self.config,
            client_port,
            self._link_ports,
        )
        self.machines.append(Machine(self, spec))
        return self.machines[-1]

    def _reserve(self, port):
        return ports.reserve(bootstrap.LOOPBACK, port, self._reserved)

    def _listens(self, machine):
        gateways = machine.node.pool.of_kind("gateway") if machine.node else []
        return gateways and all(member.record.url for member in gateways)

    def _is_ready(self, machine):
        if not (machine.node and machine.node.ready and machine.node.pool.spares_ready):
            return False
        gateways = [actor.gateway.status() for actor in machine.actors.values() if actor.gateway]
        others = len(self.running) * self.config.actors.gateways - 1
        return gateways and all(each.routes and each.peers >= others for each in gateways)

    async def _until(self, condition, what):
        try:
            async with asyncio.timeout(TIMEOUT_S):
                while not condition():
                    self._raise_failures()
                    await asyncio.sleep(POLL_S)
        except TimeoutError:
            raise TimeoutError(f"waited for {what}: {await self.status()}") from None

    def _raise_failures(self):
        failures, self.failures = self.failures, []
        if failures:
            raise failures[0]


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
