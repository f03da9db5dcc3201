"""The supervisor, on the head: it founds the cluster, and keeps a node actor on each storage host.

It stores only the cluster's identity and the auth record, and no NATS message waits for it.
"""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import DecodeError, Struct, json
from msgspec.structs import replace

from jetray.actors.admin_client import ACCESS_FILE, AdminClient, ClusterAccess
from jetray.actors.data_dir import auth_record, bootstrap, identity
from jetray.actors.data_dir.bootstrap import ClusterIdentity
from jetray.actors.hosts import host_dir
from jetray.actors.hosts.host_dir import HostDir, HostProbe
from jetray.actors.hosts.limits import HOST_TASK_TIMEOUT_S, POLL_S
from jetray.actors.hosts.plan import HostView, make_plan
from jetray.actors.hosts.ray_client import RayClient, RayNode
from jetray.actors.spec import NodeSpec
from jetray.config.schema import Config, NodeConfig
from jetray.link.directory import Endpoint
from jetray.meta.api.nodes import NodeApi
from jetray.protocol.api.operator_api import ClusterView, NodeRequest

_log = logging.getLogger(__name__)


class _KnownHost(Struct):
    """A host that has joined Ray, and what the supervisor has given it."""

    ray_node: str
    probe: HostProbe
    # The auth revision in the spec that this supervisor gave it, and in its node actor.
    spec_revision: int | None = None
    reloaded_revision: int | None = None


class Supervisor:
    """Polls Ray and meta, makes a `HostPlan`, and carries it out."""

    def __init__(self, directory: HostDir, config: Config, min_nodes: int, ray: RayClient) -> None:
        self._directory = directory
        self._auth = auth_record.record_start(directory.data, config, None)
        self._file_config = config
        self._config = self._auth.applied_to(config)
        self._min_nodes = max(min_nodes, 1)
        self._ray = ray
        self._cluster = identity.read_json(directory.cluster_file, ClusterIdentity)
        self._hosts: dict[str, _KnownHost] = {}  # by address
        self._unreachable_s: dict[str, float] = {}  # since when, by Ray node
        self._view: ClusterView | None = None
        self._access: ClusterAccess | None = None
        self._admin: AdminClient | None = None
        self._last_errors: dict[str, str] = {}

    async def run(self) -> None:
        for line in auth_record.explain(self._directory.data, self._auth):
            _log.warning("%s", line)
        while True:
            with self._logging_errors("check the cluster"):
                await self._reconcile()
            await asyncio.sleep(POLL_S)

    async def _reconcile(self) -> None:
        running, reachable = self._poll_hosts()
        cluster = self._cluster if self._cluster and self._cluster.founders else self._bootstrap()
        if cluster is None:
            self._ray.request_hosts(self._min_nodes)
            return
        self._follow_reloads()
        self._publish_access(cluster)
        admin = self._admin = self._admin or AdminClient(cluster.credentials(self._config))
        endpoints = list(map(self._endpoint, self._storage_addresses()))
        try:
            answer = await admin.request_meta(endpoints, NodeApi.view.action)
            self._view = json.decode(answer, type=ClusterView)
        except DecodeError:  # an error, or nothing
            self._view = None
        hosts = [self._describe(address, running) for address in self._hosts]
        absent = [each.tags for at, each in self._config.nodes.items() if at not in self._hosts]
        plan = make_plan(hosts, self._view, self._min_nodes, absent)
        if self._view is not None or plan.hosts >= self._min_nodes:
            self._ray.request_hosts(plan.hosts)
        for host in hosts:
            if host.address not in reachable:
                continue
            if host.running:
                with self._logging_errors(f"send the auth config to {host.address}"):
                    await self._send_auth(host.address, cluster, admin)
            with self._logging_errors(f"manage the node on {host.address}"):
                if host in plan.release:
                    await self._release(host, admin)
                elif host in plan.start or host.running:
                    self._keep_running(host, cluster)
        for node in plan.remove:
            _log.info("removing the node %s, which is drained", node)
            await admin.request_meta(
                endpoints, NodeApi.remove.action, json.encode(NodeRequest(node))
            )

    def _follow_reloads(self) -> None:
        with self._logging_errors("read the record of config reloads"):
            record = auth_record.read(self._directory.data)
            if record.revision > self._auth.revision:
                self._auth, self._config = record, record.applied_to(self._file_config)

    async def _send_auth(self, address: str, cluster: ClusterIdentity, admin: AdminClient) -> None:
        known, revision = self._hosts[address], self._auth.revision
        if known.reloaded_revision == revision:
            return
        config = self._node_config(cluster)
        if answer := await admin.reload(self._endpoint(address), config, revision, dry_run=False):
            if answer.refusal:
                raise ValueError(answer.refusal)
            if keys := ", ".join(answer.unapplied):
                _log.warning("%s needs `jetray restart` to apply %s", address, keys)
            known.reloaded_revision = revision

    def _node_config(self, cluster: ClusterIdentity) -> Config:
        """Return the config that nodes get, which always has a token."""
        return replace(self._config, token=self._config.token or cluster.token)

    def _poll_hosts(self) -> tuple[set[str], set[str]]:
        """Update the list of hosts.

        Returns the Ray nodes that have a node actor, and the addresses that answer.
        """
        nodes = []
        for node in self._ray.nodes():
            if self._is_dead(node):
                _log.warning("Ray reports the host %s as %s", node.address, node.state)
                self._ray.mark_dead(node)
            else:
                nodes.append(node)
        living = {node.id for node in nodes}
        self._hosts = {at: each for at, each in self._hosts.items() if each.ray_node in living}
        for node in nodes:
            if node.state == "up" and node.address not in self._hosts:
                with self._logging_errors(f"read the disk of {node.address}"):
                    probe = self._ray.run_on_host(node.id, host_dir.probe)
                    self._hosts[node.address] = _KnownHost(node.id, probe)
                    _log.info("%s has joined Ray, with the node %s", node.address, probe.node)
        reachable = {node.address for node in nodes if node.state == "up"}
        return self._ray.node_actors(living), reachable

    def _is_dead(self, node: RayNode) -> bool:
        """Whether to tell Ray that a raylet is dead.

        A host that only the head cannot reach is still serving, and is left alone. So is one that
        may have a memory stream's last copy, which its return to Ray would end.
        """
        if node.state != "unreachable":
            self._unreachable_s.pop(node.id, None)
            return node.state == "gone"
        now_s = time.monotonic()
        if now_s - self._unreachable_s.setdefault(node.id, now_s) < self._config.meta.node_grace_s:
            return False
        name = self._host_config(node.address).name
        return self._view is not None and all(
            each.health == "lost" and (each.state == "removed" or not each.last_copy_in_memory)
            for each in self._view.nodes
            if each.name == name
        )

    def _bootstrap(self) -> ClusterIdentity | None:
        """Found a cluster once enough hosts are there, unless their disks show that one exists."""
        copies = [each.probe.cluster for each in self._hosts.values() if each.probe.cluster]
        if copies:
            return self._save(copies[0])
        if len(self._hosts) < self._min_nodes:
            return None
        cluster = self._cluster or self._save(bootstrap.new_cluster_identity(beyond_loopback=True))
        first = [self._hosts[address] for address in sorted(self._hosts)[: self._min_nodes]]
        for host in first:
            host.probe = self._ray.run_on_host(host.ray_node, host_dir.create_node, cluster)
        _log.info("founding a cluster of %d nodes", len(first))
        founders = bootstrap.choose_founders([host.probe.node or "" for host in first])
        return self._save(replace(cluster, founders=founders))

    def _save(self, cluster: ClusterIdentity) -> ClusterIdentity:
        identity.write_json(self._directory.cluster_file, cluster)
        self._cluster = cluster
        return cluster

    def _host_config(self, address: str) -> NodeConfig:
        own = self._config.nodes.get(address, NodeConfig())
        return replace(own, name=own.name or address, advertise=own.advertise or address)

    def _describe(self, address: str, running: set[str]) -> HostView:
        own, known = self._host_config(address), self._hosts[address]
        return HostView(address, own.name, own.tags, known.probe.node, known.ray_node in running)

    def _keep_running(self, host: HostView, cluster: ClusterIdentity) -> None:
        known = self._hosts[host.address]
        if host.node is None:
            known.probe = self._ray.run_on_host(known.ray_node, host_dir.create_node, cluster)
        if known.spec_revision != self._auth.revision:
            spec = self._spec(host.address, known.probe, cluster)
            self._ray.run_on_host(known.ray_node, host_dir.write_node_spec, cluster, spec)
            known.spec_revision = self._auth.revision
        if not host.running:
            _log.info("starting the node %s on %s", known.probe.node, host.address)
            self._ray.start_node(known.ray_node, HostDir(Path(known.probe.data_dir)).spec)

    async def _release(self, host: HostView, admin: AdminClient) -> None:
        known = self._hosts[host.address]
        _log.info("releasing %s, whose node has been removed", host.address)
        async with asyncio.timeout(HOST_TASK_TIMEOUT_S):
            await admin.stop(self._endpoint(host.address), graceful=True)
        self._ray.kill_actors(known.ray_node)
        known.probe = self._ray.run_on_host(known.ray_node, host_dir.remove_node, host.node)
        known.spec_revision = None

    def _spec(self, address: str, probe: HostProbe, cluster: ClusterIdentity) -> NodeSpec:
        config, own = self._node_config(cluster), self._host_config(address)
        return NodeSpec(
            name=own.name,
            data_dir=str(HostDir(Path(probe.data_dir)).node),
            run_dir=f"{probe.run_root}/{probe.node}",
            credentials=cluster.credentials(config),
            config=config,
            founders=cluster.founders,
            seeds=tuple(map(self._endpoint, self._storage_addresses())),
            link_host=address,
            link_port=config.hosts.link_port,
            client_host=config.hosts.listen,
            client_port=config.hosts.port,
            advertise=own.advertise,
            tags=own.tags,
            zone=own.zone,
            auth_revision=self._auth.revision,
        )

    def _storage_addresses(self) -> list[str]:
        return sorted(address for address, each in self._hosts.items() if each.probe.node)

    def _endpoint(self, address: str) -> Endpoint:
        return Endpoint(address, self._config.hosts.link_port)

    def _publish_access(self, cluster: ClusterIdentity) -> None:
        config, addresses = self._node_config(cluster), self._storage_addresses()
        credentials, nodes = cluster.credentials(config), list(map(self._endpoint, addresses))
        urls = [f"nats://{address}:{config.hosts.port}" for address in addresses]
        access = ClusterAccess(identity.FORMAT, credentials, nodes, urls, config.token)
        if addresses and access != self._access:
            identity.write_json(self._directory.data / ACCESS_FILE, access)
            self._access = access

    @contextmanager
    def _logging_errors(self, what: str) -> Iterator[None]:
        """Log an exception and carry on, so that one host's failure does not hold up the others.

        An error that repeats is logged once.
        """
        try:
            yield
        except Exception as error:
            problem = repr(getattr(error, "cause", None) or error)
            if self._last_errors.get(what) != problem:
                self._last_errors[what] = problem
                _log.error("could not %s, and will try again: %s", what, problem)
        else:
            self._last_errors.pop(what, None)
