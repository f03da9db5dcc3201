"""The supervisor: it founds the cluster, and keeps a node actor on each storage host.

It stores only the cluster's identity and the auth record, and no NATS message waits for it.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from msgspec import DecodeError, json, msgpack
from msgspec.structs import replace

from jetray.actors.admin_client import ACCESS_FILE, AdminClient, ClusterAccess
from jetray.actors.data_dir import auth_record, bootstrap, identity
from jetray.actors.data_dir.bootstrap import ClusterIdentity
from jetray.actors.data_dir.identity import DataDirError
from jetray.actors.hosts import host_dir, known_hosts
from jetray.actors.hosts.host_calls import HostError
from jetray.actors.hosts.host_dir import HostDir
from jetray.actors.hosts.known_hosts import KnownHost, RayNode
from jetray.actors.hosts.limits import HOST_TASK_TIMEOUT_S, POLL_S
from jetray.actors.hosts.plan import HostPlan, HostView, make_plan
from jetray.actors.hosts.ray_client import RayClient
from jetray.actors.spec import NodeSpec
from jetray.config.schema import Config, NodeConfig
from jetray.link.directory import Endpoint
from jetray.meta.api.nodes import NodeApi
from jetray.protocol.api.operator_api import ClusterView, NodeRequest

REPROBE_S = 10.0  # before a disk that was refused, or could not be read, is read again

_log = logging.getLogger(__name__)

T = TypeVar("T")


class Supervisor:
    """Polls Ray and meta, makes a `HostPlan`, and carries it out."""

    def __init__(self, directory: HostDir, config: Config, min_nodes: int, ray: RayClient) -> None:
        self.problems: list[str] = []  # that the last look at the cluster found
        self._directory = directory
        self._auth = auth_record.record_start(directory.data, config, None)
        self._file_config = config
        self._config = self._auth.applied_to(config)
        self._min_nodes = max(min_nodes, 1)
        self._ray = ray
        self._cluster = identity.read_json(directory.cluster_file, ClusterIdentity)
        # These are by Ray node.
        self._hosts: dict[str, KnownHost] = {}
        self._probed_s: dict[str, float] = {}
        self._probe_errors: dict[str, str] = {}
        self._unreachable_s: dict[str, float] = {}  # since when
        self._running_unread: set[str] = set()  # addresses whose disks have not been read
        self._outside_ray: dict[str, str] = {}  # the address of each online node on no known host
        self._view: ClusterView | None = None
        self._access: ClusterAccess | None = None
        self._admin: AdminClient | None = None
        self._new_problems: list[str] = []

    async def run(self) -> None:
        for line in auth_record.explain(self._directory.data, self._auth):
            _log.warning("%s", line)
        while True:
            await self.step()
            await asyncio.sleep(POLL_S)

    async def step(self) -> None:
        """Take one look at the cluster, and act on it. A problem that persists is logged once."""
        self._new_problems = []
        with self._reporting_errors("check the cluster"):
            await self._reconcile()
        for problem in self._new_problems:
            if problem not in self.problems:
                _log.error("%s", problem)
        self.problems = self._new_problems

    async def _reconcile(self) -> None:
        await self._poll_hosts()
        cluster = self._cluster
        if cluster is None or not cluster.founders:
            cluster = await self._bootstrap()
        self._check_hosts()
        self._new_problems += [
            f"{host.address} gets no node: {host.refusal}"
            for host in self._hosts.values()
            if host.refusal
        ]
        if cluster is None:
            self._ray.request_hosts(self._min_nodes)
            return
        self._follow_reloads()
        admin = self._admin = self._admin or AdminClient(cluster.credentials(self._config))
        await self._poll_meta(admin)
        await self._publish_access(cluster)
        hosts = {host: self._describe(host) for host in self._usable()}
        plan = self._make_plan(list(hosts.values()))
        if self._view is not None or plan.hosts >= self._min_nodes:
            self._ray.request_hosts(plan.hosts)
        reachable = {host: view for host, view in hosts.items() if host.up}
        for host, view in reachable.items():  # one at a time, in case two share a directory
            if view in plan.start and host.probe.cluster_id != cluster.id:
                with self._reporting_errors(f"create a node on {host.address}"):
                    await self._create_node(host, cluster)
        await asyncio.gather(
            *(self._manage(host, view, plan, cluster, admin) for host, view in reachable.items())
        )
        for node in plan.remove:
            _log.info("removing the node %s, which is drained", node)
            body = json.encode(NodeRequest(node))
            await admin.request_meta(self._endpoints(), NodeApi.remove.action, body)

    def _make_plan(self, hosts: Sequence[HostView]) -> HostPlan:
        present = {key for host in self._usable() for key in (host.address, host.probe.name)}
        absent = [each.tags for key, each in self._config.nodes.items() if key not in present]
        return make_plan(hosts, self._view, self._min_nodes, absent)

    async def _poll_meta(self, admin: AdminClient) -> None:
        """Get meta's view, and the addresses of the nodes that serve from hosts outside Ray."""
        try:
            answer = await admin.request_meta(self._endpoints(), NodeApi.view.action)
            self._view = json.decode(answer, type=ClusterView)
        except DecodeError:  # an error, or nothing
            self._view = None
            return
        online = {node.id for node in self._view.nodes if node.health == "online"}
        unseen = online - {host.probe.node for host in self._hosts.values() if host.running}
        addresses = self._outside_ray
        if unseen - addresses.keys() and (status := await admin.cluster_status(self._endpoints())):
            addresses = {node.id: node.host for node in status.nodes}
        self._outside_ray = {node: at for node, at in addresses.items() if node in unseen and at}

    # The auth config.

    def _follow_reloads(self) -> None:
        with self._reporting_errors("read the record of config reloads"):
            record = auth_record.read(self._directory.data)
            if record.revision > self._auth.revision:
                self._auth, self._config = record, record.applied_to(self._file_config)

    async def _send_auth(
        self, host: KnownHost, cluster: ClusterIdentity, admin: AdminClient
    ) -> None:
        revision = self._auth.revision
        if host.reloaded_revision == revision:
            return
        config, endpoint = self._node_config(cluster), self._endpoint(host.address)
        if answer := await admin.reload(endpoint, config, revision, dry_run=False):
            if answer.refusal:
                raise HostError(answer.refusal)
            if keys := ", ".join(answer.unapplied):
                _log.warning("%s needs `jetray restart` to apply %s", host.address, keys)
            host.reloaded_revision = revision

    def _node_config(self, cluster: ClusterIdentity) -> Config:
        """Return the config that nodes get, which always has a token."""
        return replace(self._config, token=self._config.token or cluster.token)

    # The hosts.

    async def _poll_hosts(self) -> None:
        """Update the list of hosts, and read the disks of those that are new or refused."""
        nodes = {}
        for node in self._ray.nodes():
            if self._is_dead(node):
                _log.warning("Ray reports the host %s as %s", node.address, node.state)
                self._ray.mark_dead(node)
            else:
                nodes[node.id] = node
        tables: list[dict[str, Any]] = [self._hosts, self._probed_s, self._probe_errors]
        for table in tables:
            for ray_node in table.keys() - nodes.keys():
                del table[ray_node]
        await asyncio.gather(*(self._probe(node) for node in nodes.values() if node.state == "up"))
        self._new_problems += self._probe_errors.values()
        running = self._ray.node_actors(set(nodes))
        for ray_node, host in self._hosts.items():
            host.ray, host.running = nodes[ray_node], ray_node in running
        self._running_unread = {nodes[each].address for each in running - self._hosts.keys()}
        self._check_hosts()
        for host in self._hosts.values():
            host.compared &= bool(host.refusal)
            if host.refusal and not (host.compared or host.probe.is_copy):
                with self._reporting_errors(f"tell whether the disk of {host.address} is a copy"):
                    await self._compare_with_running_twin(host)

    async def _compare_with_running_twin(self, host: KnownHost) -> None:
        """Find whether a host has a copy of a running node's directory, or the directory itself.

        A new pod may mount a volume before the old one has ended, and can then take over.
        """
        for twin in known_hosts.twins(host, self._hosts.values()):
            if twin.running:
                node, mark = host.probe.node, host.ray.id
                await self._run(host.ray, host_dir.write_twin_mark, mark)
                if await self._run(twin.ray, host_dir.runs_from_another_directory, node, mark):
                    host.probe = await self._run(host.ray, host_dir.mark_as_copy, node)
                host.compared = True

    async def _probe(self, node: RayNode) -> None:
        known, last_s = self._hosts.get(node.id), self._probed_s.get(node.id)
        if (known and not known.refusal) or (last_s and time.monotonic() - last_s < REPROBE_S):
            return
        try:
            probe = await self._run(node, host_dir.probe)
        except HostError as error:
            self._probe_errors[node.id] = f"could not read the disk of {node.address}: {error}"
        else:
            self._probe_errors.pop(node.id, None)
            if known is None:
                _log.info("%s has joined Ray, with the node %s", node.address, probe.node)
            self._hosts.setdefault(node.id, KnownHost(node, probe)).probe = probe
        self._probed_s[node.id] = time.monotonic()

    def _check_hosts(self) -> None:
        cluster = self._cluster.id if self._cluster else None
        known_hosts.refuse_conflicts(list(self._hosts.values()), cluster)

    def _usable(self) -> list[KnownHost]:
        """Return the hosts that may run a node, in order of address."""
        hosts = self._hosts.values()
        usable = [
            each for each in hosts if not (each.refusal or known_hosts.has_moved(each, hosts))
        ]
        return sorted(usable, key=lambda host: host.address)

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
        known = self._hosts.get(node.id)
        if known and known_hosts.has_moved(known, self._hosts.values()):
            return True
        if self._view is None:
            return False
        if known:
            own = [each for each in self._view.nodes if each.id == known.probe.node]
        else:  # its disk has not been read, so it may have any node that no other host has
            placed = {host.probe.node for host in self._hosts.values()}
            own = [each for each in self._view.nodes if each.id not in placed]
        return all(
            each.health == "lost" and (each.state == "removed" or not each.last_copy_in_memory)
            for each in own
        )

    async def _run(self, node: RayNode, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.to_thread(self._ray.run_on_host, node.id, function, *arguments)

    # Founding.

    async def _bootstrap(self) -> ClusterIdentity | None:
        """Found a cluster once enough hosts are there, unless their disks show that one exists."""
        probes = [host.probe for host in self._hosts.values()]
        if copies := Counter(probe.cluster for probe in probes if probe.cluster):
            (cluster, most), *others = copies.most_common()
            if others and others[0][1] == most:
                ids = " and ".join(sorted(each.id for each in copies))
                raise DataDirError(f"the hosts' disks belong to different clusters, {ids}")
            return self._save(cluster)
        if used := [probe for probe in probes if probe.node and not probe.unused]:
            raise DataDirError(
                f"{used[0].data_dir} holds a node, but no host has an intact"
                f" {bootstrap.CLUSTER_FILE}; restore that file"
            )
        if told := [host.address for host in self._hosts.values() if host.probe.has_access]:
            raise DataDirError(
                f"{told[0]} belongs to a cluster whose nodes are on none of these hosts. Bring one"
                " back, or run `jetray undeploy` and then `jetray deploy` to found a new cluster"
            )
        first = self._founding_hosts([host for host in self._usable() if host.up])
        if len(first) < self._min_nodes or self._running_unread:
            return None
        cluster = self._cluster or self._save(bootstrap.new_cluster_identity(beyond_loopback=True))
        for host in first:
            with self._reporting_errors(f"create a node on {host.address}"):
                await self._create_node(host, cluster)
        if any(host.refusal or host.probe.cluster_id != cluster.id for host in first):
            return None
        _log.info("founding a cluster of %d nodes", len(first))
        founders = bootstrap.choose_founders([host.probe.node or "" for host in first])
        return self._save(replace(cluster, founders=founders))

    def _founding_hosts(self, hosts: list[KnownHost]) -> list[KnownHost]:
        return hosts[: self._min_nodes]

    def _save(self, cluster: ClusterIdentity) -> ClusterIdentity:
        identity.write_json(self._directory.cluster_file, cluster)
        self._cluster = cluster
        return cluster

    # Names. A node's key is its name unless the settings give it another, and is saved on its disk.

    def _key(self, host: KnownHost) -> str:
        others = [each for each in self._usable() if each is not host]
        taken = {each.probe.name for each in others}
        if not host.probe.name:
            return self._new_key(host, taken)
        # A disk may come back after a new node at its old address has been given its name.
        rivals = (each for each in others if each.probe.name == host.probe.name)
        if not host.running and any(e.running or e.address < host.address for e in rivals):
            return known_hosts.unused_name(host.probe.name, taken)
        return host.probe.name

    def _new_key(self, host: KnownHost, taken: Collection[str]) -> str:
        """Name a new node after its address. A silent node of that name has lost its disk."""
        nodes = self._view.nodes if self._view else []
        online = {n.name for n in nodes if n.health == "online" and n.id != host.probe.node}
        return known_hosts.unused_name(host.address, {*taken, *online})

    def _host_config(self, host: KnownHost) -> NodeConfig:
        """Return a node's own settings: those under its key, or else under its present address."""
        key, nodes = self._key(host), self._config.nodes
        own = nodes.get(key)
        if own is None and all(each.probe.name != host.address for each in self._usable()):
            own = nodes.get(host.address)
        own = own or NodeConfig()
        advertise = own.advertise or host.probe.advertise or host.address
        return replace(
            own, name=own.name or key, advertise=advertise, zone=own.zone or host.ray.zone
        )

    def _describe(self, host: KnownHost) -> HostView:
        own = self._host_config(host)
        return HostView(host.address, own.name, own.tags, host.probe.node, host.running)

    # One host's node.

    async def _create_node(self, host: KnownHost, cluster: ClusterIdentity) -> None:
        host.probe = await self._run(host.ray, host_dir.create_node, cluster, self._key(host))
        self._check_hosts()

    async def _manage(
        self,
        host: KnownHost,
        view: HostView,
        plan: HostPlan,
        cluster: ClusterIdentity,
        admin: AdminClient,
    ) -> None:
        if host.refusal or host.probe.cluster_id != cluster.id:
            return
        if host.running:
            with self._reporting_errors(f"send the auth config to {host.address}"):
                await self._send_auth(host, cluster, admin)
        with self._reporting_errors(f"manage the node on {host.address}"):
            if view in plan.elsewhere:
                raise HostError(f"another host still runs its node, {host.probe.node}")
            if view in plan.release:
                await self._release(host, admin)
            elif view in plan.start or host.running:
                await self._keep_running(host, cluster)

    async def _keep_running(self, host: KnownHost, cluster: ClusterIdentity) -> None:
        node, key = host.probe.node, self._key(host)
        if host.spec_revision != self._auth.revision or not host.running:
            if host.probe.name not in ("", key):
                _log.warning("renaming %s to %s: another node has its name", host.probe.name, key)
            spec = msgpack.encode(self._spec(host, cluster))
            await self._run(host.ray, host_dir.write_node_spec, cluster, node, key, spec)
            host.probe, host.spec_revision = replace(host.probe, name=key), self._auth.revision
        if not host.running:
            _log.info("starting the node %s on %s", node, host.address)
            self._ray.start_node(host.ray.id, HostDir(Path(host.probe.data_dir)).spec)
            host.running = True

    async def _release(self, host: KnownHost, admin: AdminClient) -> None:
        _log.info("releasing %s, whose node has been removed", host.address)
        async with asyncio.timeout(HOST_TASK_TIMEOUT_S):
            await admin.stop(self._endpoint(host.address), graceful=True)
        self._ray.kill_actors(host.ray.id)
        host.probe = await self._run(host.ray, host_dir.remove_node, host.probe.node)
        host.spec_revision = host.reloaded_revision = None

    def _spec(self, host: KnownHost, cluster: ClusterIdentity) -> NodeSpec:
        config, own, probe = self._node_config(cluster), self._host_config(host), host.probe
        return NodeSpec(
            name=own.name,
            data_dir=str(HostDir(Path(probe.data_dir)).node),
            run_dir=f"{probe.run_root}/{probe.node}",
            credentials=cluster.credentials(config),
            config=config,
            founders=cluster.founders,
            seeds=tuple(self._endpoints()),
            link_host=host.address,
            link_port=config.hosts.link_port,
            client_host=config.hosts.listen,
            client_port=config.hosts.port,
            advertise=own.advertise,
            tags=own.tags,
            zone=own.zone,
            auth_revision=self._auth.revision,
        )

    # How the nodes are reached.

    def _endpoints(self) -> list[Endpoint]:
        """Return the present endpoint of every node that is known to have one."""
        on_disks = {host.address for host in self._usable() if host.probe.node}
        addresses = {*on_disks, *self._running_unread, *self._outside_ray.values()}
        return list(map(self._endpoint, sorted(addresses)))

    def _endpoint(self, address: str) -> Endpoint:
        return Endpoint(address, self._config.hosts.link_port)

    async def _publish_access(self, cluster: ClusterIdentity) -> None:
        access = self._current_access(cluster)
        if access.nodes and access != self._access:
            identity.write_json(self._directory.data / ACCESS_FILE, access)
            self._access = access

    def _current_access(self, cluster: ClusterIdentity) -> ClusterAccess:
        config, nodes = self._node_config(cluster), self._endpoints()
        urls = [f"nats://{node.host}:{config.hosts.port}" for node in nodes]
        return ClusterAccess(
            identity.FORMAT, cluster.credentials(config), nodes, urls, config.token
        )

    @contextmanager
    def _reporting_errors(self, what: str) -> Iterator[None]:
        """Note an exception and carry on, so that one host's failure holds up no other."""
        try:
            yield
        except Exception as error:
            expected = isinstance(error, HostError | DataDirError)
            self._new_problems.append(f"could not {what}: {error if expected else repr(error)}")
