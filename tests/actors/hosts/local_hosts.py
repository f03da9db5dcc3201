"""Hosts in this process, for a real supervisor: real disks, nodes and links, and no Ray.

Each host has a loopback address of its own.
"""

import os
import secrets
import shutil
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from jetray.actors import reserve
from jetray.actors.admin_client import AdminClient
from jetray.actors.hosts import host_calls, host_dir
from jetray.actors.hosts.known_hosts import RayNode
from jetray.actors.replica.syncer import best_syncer
from jetray.actors.spec import load_spec
from jetray.testing.nodes import TaskLauncher
from tests.support.waiting import eventually

TIMEOUT_S = 60
POLL_S = 0.05


@dataclass
class Raylet:
    node: RayNode
    disk: Path
    home: Path
    machine: TaskLauncher | None = None  # while it has a node actor


class LocalHosts:
    """Stands in for the supervisor's `RayClient`. An async context manager."""

    def __init__(self, directory):
        self.directory = directory
        self.raylets = {}
        self.failures = []
        self.marked_dead = []
        self._subnet = f"127.{1 + secrets.randbelow(254)}.{secrets.randbelow(256)}"
        self._environment_lock = threading.Lock()

    async def __aenter__(self):
        self.syncer = best_syncer()
        self._homes = Path(tempfile.mkdtemp(prefix="jetray-", dir="/tmp"))  # short, for sockets
        return self

    async def __aexit__(self, *_):
        for raylet in list(self.raylets.values()):
            await self.cut_power(raylet)
        self.syncer.close()
        shutil.rmtree(self._homes)
        for path in self.directory.glob(f"*/node/{reserve.FILE}"):  # which is large
            path.unlink()
        assert self.failures == []

    def address(self, number):
        return f"{self._subnet}.{number}"

    def boot(self, disk, number, zone=""):
        """Starts a raylet on the disk with this name, at the address that ends in `number`."""
        node = RayNode(secrets.token_hex(4), self.address(number), "up", zone)
        raylet = self.raylets[node.id] = Raylet(node, self.directory / disk, self._homes / node.id)
        return raylet

    async def cut_power(self, raylet):
        """Ends a host's actors. Ray still lists its raylet, as it does under `ray up`."""
        raylet.node = replace(raylet.node, state="unreachable")
        if raylet.machine:
            await raylet.machine.kill(list(raylet.machine.tasks))

    async def step_until(self, supervisor, condition):
        async def stepped():
            await supervisor.step()
            return condition()

        return await eventually(stepped, TIMEOUT_S, POLL_S)

    def serving(self):
        """Returns the id, name and address of each node that is ready, by its disk's name."""
        nodes = {
            each.disk.name: each.machine.node for each in self.raylets.values() if _is_ready(each)
        }
        return {
            disk: (node.id, node.spec.name, node.spec.link_host) for disk, node in nodes.items()
        }

    async def cluster_status(self, access):
        with AdminClient(access.credentials) as admin:
            return await admin.cluster_status(access.nodes)

    # What the supervisor calls.

    def nodes(self):
        return [raylet.node for raylet in self.raylets.values()]

    def mark_dead(self, node):
        self.marked_dead.append(node.address)
        del self.raylets[node.id]

    def run_on_host(self, ray_node, function, *arguments):
        raylet = self.raylets[ray_node]
        own = {host_dir.DATA_DIR_VARIABLE: str(raylet.disk), "HOME": str(raylet.home)}
        with self._environment_lock:
            before = dict(os.environ)
            os.environ.update(own)
            try:
                answer = host_calls.answer(host_calls.encode_call(function, arguments))
            finally:
                del os.environ[host_dir.DATA_DIR_VARIABLE]
                os.environ.update(before)
        return host_calls.decode_answer(function, answer)

    def node_actors(self, living):
        return {ray_node for ray_node in living if self.raylets[ray_node].machine}

    def start_node(self, ray_node, path):
        spec = load_spec(path)
        config = replace(spec.config, monitor_port_offset=0)
        spec = replace(spec, client_host=spec.link_host, client_port=0, config=config)
        machine = self.raylets[ray_node].machine = TaskLauncher(spec, self.syncer, self.failures)
        machine.boot()

    def request_hosts(self, hosts):
        """Does nothing: a test boots the hosts itself."""


def _is_ready(raylet):
    return raylet.machine and raylet.machine.node and raylet.machine.node.ready
