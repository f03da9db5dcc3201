"""The supervisor on someone else's Ray: it gives every labelled host a node.

It keeps nothing that outlasts it, and reads the cluster's identity and settings from the hosts.
"""

import asyncio
from collections.abc import Collection, Sequence
from itertools import count

from msgspec import Struct, msgpack
from msgspec.structs import replace

from jetray.actors.admin_client import ClusterAccess
from jetray.actors.data_dir import auth_record, identity
from jetray.actors.data_dir.bootstrap import ClusterIdentity, node_name
from jetray.actors.existing_ray import host_tasks
from jetray.actors.existing_ray.host_tasks import Settings
from jetray.actors.hosts.host_dir import HostDir
from jetray.actors.hosts.known_hosts import KnownHost, RayNode
from jetray.actors.hosts.plan import HostPlan, HostView, plan_for_every_host
from jetray.actors.hosts.ray_client import RayClient
from jetray.actors.hosts.supervisor import Supervisor
from jetray.config.schema import Config


def node_config(config: Config, token: str) -> Config:
    """Return the config that nodes get: it has the generated token unless it has logins."""
    return config if config.auth.auth_required else replace(config, token=token)


class Report(Struct, frozen=True):
    """How far the supervisor has got. A field that is added needs a default."""

    problems: list[str] = []
    access: ClusterAccess | None = None  # once the cluster is founded
    hosts: int = 0  # that can hold a node
    # The nodes that run, and have been given the settings. Each such host has `access` too.
    configured: list[str] = []


class LabelledSupervisor(Supervisor):
    """A `Supervisor` that leaves it to Ray's owner to add hosts, and to Ray to declare them dead.

    `directory` is a temporary one.
    """

    def __init__(self, directory: HostDir, settings: bytes, min_nodes: int, ray: RayClient) -> None:
        decoded = msgpack.decode(settings, type=Settings)
        record = auth_record.for_start(directory.data, decoded.config)
        record = replace(record, revision=decoded.revision)
        identity.write_json(directory.data / auth_record.FILE, record)
        super().__init__(directory, decoded.config, min_nodes, ray)
        self.report = Report()
        self._settings = settings
        self._saved: dict[str, ClusterAccess] = {}  # what each Ray node's disk has been given

    async def step(self) -> None:
        await super().step()
        hosts = [host for host in self._usable() if host.up]
        self._saved = {at: access for at, access in self._saved.items() if at in self._hosts}
        configured = [
            host.probe.node
            for host in hosts
            if host.probe.node
            and host.spec_revision == host.reloaded_revision == self._auth.revision
            and self._saved.get(host.ray.id) == self._access
        ]
        self.report = Report(self.problems, self._access, len(hosts), configured)

    def _is_dead(self, node: RayNode) -> bool:
        return False

    def _make_plan(self, hosts: Sequence[HostView]) -> HostPlan:
        return plan_for_every_host(hosts, self._view)

    def _founding_hosts(self, hosts: list[KnownHost]) -> list[KnownHost]:
        return hosts

    def _node_config(self, cluster: ClusterIdentity) -> Config:
        return node_config(self._config, cluster.token)

    def _new_key(self, host: KnownHost, taken: Collection[str]) -> str:
        """Name a new node `n1`, `n2` and so on, or after its address if `nodes` has that key."""
        used = {*taken, *(node.name for node in (self._view.nodes if self._view else []))}
        used |= {key for key, own in self._config.nodes.items() if own.name in used}
        if host.address in self._config.nodes and host.address not in used:
            return host.address
        return next(name for name in map(node_name, count()) if name not in used)

    async def _publish_access(self, cluster: ClusterIdentity) -> None:
        """Give each host the settings, and what the commands that are run there need."""
        access = self._access = replace(self._current_access(cluster), deployed=True)

        async def save(host: KnownHost) -> None:
            with self._reporting_errors(f"save the settings on {host.address}"):
                await self._run(host.ray, host_tasks.save_settings, self._settings, access)
                self._saved[host.ray.id] = access

        hosts = (each for each in self._usable() if each.up)
        await asyncio.gather(*(save(h) for h in hosts if self._saved.get(h.ray.id) != access))
