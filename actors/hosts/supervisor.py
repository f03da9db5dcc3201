"""The supervisor, on the head: it founds the cluster, and keeps a node actor on each storage host.

It keeps nothing of its own but the charter and the record of logins, and no message waits for it.
"""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import DecodeError, Struct, json
from msgspec.structs import replace

from jetray.actors import identity, layout, logins_record
from jetray.actors.console import ACCESS_FILE, Access, Console
from jetray.actors.hosts import site as errands
from jetray.actors.hosts.fleet import Fleet, RayNode
from jetray.actors.hosts.limits import ERRAND_S, STEP_S
from jetray.actors.hosts.plan import Host, make_plan
from jetray.actors.hosts.site import Site, Survey
from jetray.actors.layout import Charter
from jetray.actors.spec import NodeSpec
from jetray.config import Config, NodeConfig
from jetray.link.directory import Endpoint
from jetray.protocol.operator_api import ClusterView

_log = logging.getLogger(__name__)


class _Known(Struct):
    ray_node: str
    survey: Survey
    # The revision of the logins in the spec that this supervisor gave it, and in its node actor.
    equipped: int | None = None
    reloaded: int | None = None


class Supervisor:
    def __init__(self, site: Site, config: Config, least: int, fleet: Fleet) -> None:
        self._site = site
        self._logins = logins_record.note_start(site.data, config, None)
        self._file_config = config
        self._config = self._logins.applied_to(config)
        self._least = max(least, 1)
        self._fleet = fleet
        self._charter = identity.read_file(site.charter, Charter)
        self._hosts: dict[str, _Known] = {}  # by address
        self._unreachable_s: dict[str, float] = {}  # since when, by Ray node
        self._view: ClusterView | None = None
        self._access: Access | None = None
        self._console: Console | None = None
        self._complaints: dict[str, str] = {}

    async def run(self) -> None:
        for line in logins_record.explain(self._site.data, self._logins):
            _log.warning("%s", line)
        while True:
            with self._attempt("look after the cluster"):
                await self._step()
            await asyncio.sleep(STEP_S)

    async def _step(self) -> None:
        running, reachable = self._look_at_hosts()
        charter = self._charter if self._charter and self._charter.founders else self._found()
        if charter is None:
            self._fleet.request(self._least)
            return
        self._follow_reloads()
        self._publish_access(charter)
        console = self._console = self._console or Console(charter.credentials(self._config))
        endpoints = list(map(self._endpoint, self._storage()))
        try:
            answer = await console.ask_meta(endpoints, "CLUSTER.INFO")
            self._view = json.decode(answer, type=ClusterView)
        except DecodeError:  # an error, or nothing
            self._view = None
        hosts = [self._describe(address, running) for address in self._hosts]
        absent = [each.tags for at, each in self._config.nodes.items() if at not in self._hosts]
        plan = make_plan(hosts, self._view, self._least, absent)
        if self._view is not None or plan.hosts >= self._least:
            self._fleet.request(plan.hosts)
        for host in hosts:
            if host.address not in reachable:
                continue
            if host.running:
                with self._attempt(f"give {host.address} its logins"):
                    await self._give_logins(host.address, charter, console)
            with self._attempt(f"look after {host.address}"):
                if host in plan.release:
                    await self._release(host, console)
                elif host in plan.start or host.running:
                    self._keep_running(host, charter)
        for node in plan.remove:
            _log.info("removing the node %s, which is drained", node)
            await console.ask_meta(endpoints, "NODE.REMOVE", json.encode({"node": node}))

    def _follow_reloads(self) -> None:
        with self._attempt("read the record of logins"):
            logins = logins_record.read(self._site.data)
            if logins.revision > self._logins.revision:
                self._logins, self._config = logins, logins.applied_to(self._file_config)

    async def _give_logins(self, address: str, charter: Charter, console: Console) -> None:
        known, revision = self._hosts[address], self._logins.revision
        if known.reloaded != revision:
            config = self._node_config(charter)
            if answer := await console.reload(self._endpoint(address), config, revision, False):
                if answer.refusal:
                    raise ValueError(answer.refusal)
                if answer.unapplied:
                    keys = ", ".join(answer.unapplied)
                    _log.warning("%s needs `jetray restart` to apply %s", address, keys)
                known.reloaded = revision

    def _node_config(self, charter: Charter) -> Config:
        return replace(self._config, token=self._config.token or charter.token)

    def _look_at_hosts(self) -> tuple[set[str], set[str]]:
        """Returns the Ray nodes that have a node actor, and the addresses that answer."""
        nodes = []
        for node in self._fleet.nodes():
            if self._is_dead(node):
                _log.warning("Ray on %s is %s", node.address, node.state)
                self._fleet.bury(node)
            else:
                nodes.append(node)
        living = {node.id for node in nodes}
        self._hosts = {at: each for at, each in self._hosts.items() if each.ray_node in living}
        for node in nodes:
            if node.state == "up" and node.address not in self._hosts:
                with self._attempt(f"read the disk of {node.address}"):
                    survey = self._fleet.run(node.id, errands.survey)
                    self._hosts[node.address] = _Known(node.id, survey)
                    _log.info("%s has joined Ray, with the node %s", node.address, survey.node)
        reachable = {node.address for node in nodes if node.state == "up"}
        return self._fleet.node_actors(living), reachable

    def _is_dead(self, node: RayNode) -> bool:
        """A host that only the head cannot reach is still serving, and is left alone.

        So is one that may have a memory stream's last copy, which its return to Ray would end.
        """
        if node.state != "unreachable":
            self._unreachable_s.pop(node.id, None)
            return node.state == "gone"
        now_s = time.monotonic()
        if now_s - self._unreachable_s.setdefault(node.id, now_s) < self._config.meta.node_grace_s:
            return False
        name = self._own(node.address).name
        return self._view is not None and all(
            each.health == "lost" and (each.state == "removed" or not each.last_copy_in_memory)
            for each in self._view.nodes
            if each.name == name
        )

    def _found(self) -> Charter | None:
        """Found a cluster once enough hosts are there, unless their disks show that one exists."""
        copies = [each.survey.charter for each in self._hosts.values() if each.survey.charter]
        if copies:
            return self._save(copies[0])
        if len(self._hosts) < self._least:
            return None
        charter = self._charter or self._save(layout.new_charter(beyond_loopback=True))
        first = [self._hosts[address] for address in sorted(self._hosts)[: self._least]]
        for host in first:
            host.survey = self._fleet.run(host.ray_node, errands.establish, charter)
        _log.info("founding a cluster of %d nodes", len(first))
        founders = layout.choose_founders([host.survey.node or "" for host in first])
        return self._save(replace(charter, founders=founders))

    def _save(self, charter: Charter) -> Charter:
        identity.write_file(self._site.charter, charter)
        self._charter = charter
        return charter

    def _own(self, address: str) -> NodeConfig:
        own = self._config.nodes.get(address, NodeConfig())
        return replace(own, name=own.name or address, advertise=own.advertise or address)

    def _describe(self, address: str, running: set[str]) -> Host:
        own, known = self._own(address), self._hosts[address]
        return Host(address, own.name, own.tags, known.survey.node, known.ray_node in running)

    def _keep_running(self, host: Host, charter: Charter) -> None:
        known = self._hosts[host.address]
        if host.node is None:
            known.survey = self._fleet.run(known.ray_node, errands.establish, charter)
        site = Site(Path(known.survey.data))
        if known.equipped != self._logins.revision:
            spec = self._spec(host.address, known.survey, charter)
            self._fleet.run(known.ray_node, errands.equip, charter, spec)
            known.equipped = self._logins.revision
        if not host.running:
            _log.info("starting the node %s on %s", known.survey.node, host.address)
            self._fleet.start_node(known.ray_node, site.spec)

    async def _release(self, host: Host, console: Console) -> None:
        known = self._hosts[host.address]
        _log.info("releasing %s, whose node has been removed", host.address)
        async with asyncio.timeout(ERRAND_S):
            await console.stop(self._endpoint(host.address), gently=True)
        self._fleet.kill_actors(known.ray_node)
        known.survey = self._fleet.run(known.ray_node, errands.retire, host.node)
        known.equipped = None

    def _spec(self, address: str, survey: errands.Survey, charter: Charter) -> NodeSpec:
        config, own = self._config, self._own(address)
        return NodeSpec(
            name=own.name,
            data=str(Site(Path(survey.data)).node),
            run=f"{survey.run}/{survey.node}",
            credentials=charter.credentials(config),
            config=self._node_config(charter),
            founders=charter.founders,
            seeds=tuple(map(self._endpoint, self._storage())),
            link_host=address,
            link_port=config.hosts.link_port,
            client_host=config.hosts.listen,
            client_port=config.hosts.port,
            advertise=own.advertise,
            tags=own.tags,
            zone=own.zone,
            logins_revision=self._logins.revision,
        )

    def _storage(self) -> list[str]:
        return sorted(address for address, each in self._hosts.items() if each.survey.node)

    def _endpoint(self, address: str) -> Endpoint:
        return Endpoint(address, self._config.hosts.link_port)

    def _publish_access(self, charter: Charter) -> None:
        config, addresses = self._config, self._storage()
        access = Access(
            identity.FORMAT,
            charter.credentials(config),
            list(map(self._endpoint, addresses)),
            [f"nats://{address}:{config.hosts.port}" for address in addresses],
            config.token or charter.token,
        )
        if addresses and access != self._access:
            identity.write_file(self._site.data / ACCESS_FILE, access)
            self._access = access

    @contextmanager
    def _attempt(self, what: str) -> Iterator[None]:
        """One host's trouble must not stop the care of the others. It is logged once."""
        try:
            yield
        except Exception as error:
            problem = repr(getattr(error, "cause", None) or error)
            if self._complaints.get(what) != problem:
                self._complaints[what] = problem
                _log.error("could not %s, and will try again: %s", what, problem)
        else:
            self._complaints.pop(what, None)
