"""Starts jetray on the labelled hosts of a Ray that this process has joined, and stops it.

A first deployment changes nothing unless every host can hold a node. A later one goes on without a
host that cannot, so that one bad disk does not keep a cluster down.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import ray
from msgspec import msgpack

from jetray.actors.data_dir import auth_record
from jetray.actors.existing_ray import connection, host_tasks, supervisor_actor
from jetray.actors.existing_ray.connection import DeployError
from jetray.actors.existing_ray.host_tasks import Inspection, Settings
from jetray.actors.existing_ray.labelled_hosts import LabelledHosts, Placement
from jetray.actors.existing_ray.limits import HOSTS_AT_ONCE, KILL_WAIT_S, UNDEPLOY_REPORT_WAIT_S
from jetray.actors.existing_ray.supervisor_actor import Goal
from jetray.actors.hosts import host_dir
from jetray.actors.hosts.host_calls import HostError
from jetray.actors.hosts.known_hosts import RayNode
from jetray.actors.hosts.ray_client import kill_actor, living_raylets
from jetray.config.schema import Config, changed_keys

# Nodes that differ in these cannot reach each other, so a rolling restart cannot change them.
_FULL_STOP_KEYS = ("link_secret", "hosts.link_port", "hosts.link_tls")
_POLL_S = 0.2

T = TypeVar("T")


class Deployment:
    """The labelled hosts, and what a command has found wrong with each."""

    def __init__(self, placement: Placement) -> None:
        self.problems: dict[RayNode, str] = {}
        self._placement = placement
        self._hosts = LabelledHosts(placement)

    def labelled(self) -> list[RayNode]:
        """Return the hosts that have the label, and whose raylet answers."""
        return sorted((n for n in self._hosts.nodes() if n.state == "up"), key=lambda n: n.address)

    def describe_problems(self) -> list[str]:
        return [f"{node.address}: {problem}" for node, problem in self.problems.items()]

    def start(self, config: Config, nodes: int) -> None:
        """Check the hosts, give them the settings, and start the supervisor or replace it."""
        refuse_ray_up()
        labelled = self.labelled()
        found = self._on_each(labelled, host_tasks.inspect_host)
        running = _node_actors()
        self._check_running(running, found, config)
        self._check_certificates(list(found), config)
        self._check_ports_and_directories(found, config)
        usable = [node for node in found if node not in self.problems]
        is_first = not any(each.probe.cluster for each in found.values())
        if is_first:  # a cluster may be on those that do not answer
            silent = (node for node in self._hosts.nodes() if node.state != "up")
            self.problems |= dict.fromkeys(silent, "Ray lists it, but its raylet does not answer")
        if not usable or (is_first and self.problems):
            raise DeployError("\n".join(["nothing was deployed.", *self.describe_problems()]))

        revision = auth_record.next_revision(*(each.revision for each in found.values()))
        settings = msgpack.encode(Settings(revision, config))
        if not self._on_each(usable, host_tasks.save_settings, settings, None):
            raise DeployError("\n".join(["no host took the settings.", *self.describe_problems()]))
        _kill([supervisor_actor.NAME])
        for node in usable:
            if node.id in running and not found[node].listening:  # `jetray node stop` stopped it
                self._hosts.kill_node_actor(node.id)
        try:
            supervisor_actor.start(Goal(self._placement, nodes, revision))
        except ValueError as error:  # a label that Ray refuses, or a name that is taken again
            raise DeployError(f"Ray did not start the supervisor: {error}") from None

    def _check_running(
        self, running: set[str], found: dict[RayNode, Inspection], config: Config
    ) -> None:
        """Refuse a change that the nodes that run cannot follow."""
        undeploy = "run `jetray undeploy` first"
        labelled = {node.id for node in self._hosts.nodes()}
        for raylet in living_raylets():
            if raylet["NodeID"] in running - labelled:
                raise DeployError(
                    f"jetray runs on {raylet['NodeManagerAddress']}, which lacks the label"
                    f" {self._placement.label}. To change the label, {undeploy}"
                )
        for node, inspection in found.items():
            if node.id not in running:
                continue
            if inspection.probe.node is None:
                raise DeployError(
                    f"jetray runs on {node.address}, but not from {inspection.probe.data_dir}."
                    f" To change the directory, {undeploy}"
                )
            changed = changed_keys(inspection.config or config, config)
            if keys := [key for key in changed if key in _FULL_STOP_KEYS]:
                raise DeployError(f"to change {' and '.join(keys)}, {undeploy}")

    def _check_certificates(self, nodes: Sequence[RayNode], config: Config) -> None:
        """Refuse certificates that a host lacks, since its node could not apply the settings."""
        if config.tls.cert_file:
            checked = self._on_each(nodes, host_tasks.check_certificates, config.tls)
            if len(checked) < len(nodes):
                raise DeployError("\n".join(["nothing was changed.", *self.describe_problems()]))

    def _check_ports_and_directories(
        self, found: dict[RayNode, Inspection], config: Config
    ) -> None:
        """Find the hosts whose ports are taken, and those that share a data directory.

        Each host marks its directory. One that then finds another's mark has the same directory.
        """
        nodes = {node.id: node for node in found}
        run, check = self._hosts.run_on_host, host_tasks.check_ports_and_mark
        self._in_parallel(found, lambda n: run(n.id, check, config.hosts, n.address, n.id))
        marked = [node for node in found if node not in self.problems]
        for node, mark in self._on_each(marked, host_dir.read_mark).items():
            if mark != node.id:
                other = nodes[mark].address if mark in nodes else "another host"
                self.problems[node] = (
                    f"{found[node].probe.data_dir} is also the data directory of the Ray node on"
                    f" {other}. Each needs its own, on a local disk"
                )
        addresses = Counter(node.address for node in found)
        for node in found:
            if addresses[node.address] > 1 and not any(
                each.address == node.address for each in self.problems
            ):
                self.problems[node] = "two Ray nodes have this address, and would share its ports"

    def memory_replicas(self) -> tuple[list[str], list[str]]:
        """Return what the nodes keep in memory, and the addresses of those that could not say."""
        running = _hosts_with_actors()
        hosts = [node for node in self._hosts.nodes() if node.id in running]
        lists = self._on_each(hosts, host_tasks.list_memory)
        unknown = sorted(node.address for node in hosts if node not in lists)
        return sorted({name for names in lists.values() for name in names}), unknown

    def stop_nodes(self) -> None:
        """Stop the nodes in good order. `kill_all` ends whatever this leaves."""
        self.problems.clear()
        _kill([supervisor_actor.NAME])
        self._on_each(self.labelled(), host_tasks.stop_node)

    def _on_each(
        self, nodes: Iterable[RayNode], function: Callable[..., T], *arguments: Any
    ) -> dict[RayNode, T]:
        run = self._hosts.run_on_host
        return self._in_parallel(nodes, lambda node: run(node.id, function, *arguments))

    def _in_parallel(
        self, nodes: Iterable[RayNode], call: Callable[[RayNode], T]
    ) -> dict[RayNode, T]:
        """Return a call's result for each host. A host where it fails gets a problem instead."""
        with ThreadPoolExecutor(HOSTS_AT_ONCE) as threads:
            calls = {node: threads.submit(call, node) for node in nodes}
        results = {}
        for node, future in calls.items():
            try:
                results[node] = future.result()
            except HostError as error:
                self.problems[node] = str(error)
        return results


def refuse_ray_up() -> None:
    """Fail on a Ray that jetray has started for itself, whose actors have the same names."""
    if any(host_dir.HOST_RESOURCE in each["Resources"] for each in living_raylets()):
        raise DeployError("jetray's own `ray up` runs this Ray; use that, and `jetray down`")


def find_deployment() -> Deployment | None:
    """Return the deployment that the supervisor keeps, or None if no supervisor answers."""
    deadline_s = time.monotonic() + UNDEPLOY_REPORT_WAIT_S
    while (supervisor := connection.find_supervisor()) and time.monotonic() < deadline_s:
        try:
            goal = connection.fetch_goal(supervisor)
        except DeployError:
            return None
        if goal is not None:
            return Deployment(goal.placement)
        time.sleep(_POLL_S)
    return None


def describe_labels(key: str) -> str:
    """Say which values the living Ray nodes have for a label's key."""
    values = {each["Labels"][key] for each in living_raylets() if key in each["Labels"]}
    if values:
        return f"The values of {key} are {', '.join(sorted(values))}"
    return f"Start Ray on each storage host with --labels={key}=VALUE"


def own_actors() -> list[str]:
    """Return the names of jetray's actors: the supervisor, and those that are pinned to a host."""
    names = ray.util.list_named_actors()  # of this driver's namespace only
    return [name for name in names if name == supervisor_actor.NAME or "@" in name]


def addresses_with_actors() -> list[str]:
    pinned = _hosts_with_actors()
    return sorted(
        each["NodeManagerAddress"] for each in living_raylets() if each["NodeID"] in pinned
    )


def kill_all() -> None:
    """Kill jetray's actors. Each kind goes before those that it would replace."""
    _kill([supervisor_actor.NAME])
    _kill([name for name in own_actors() if name.startswith("node@")])
    while names := own_actors():  # a node actor may have asked for one just before it ended
        _kill(names)


def _hosts_with_actors() -> set[str]:
    return {name.rpartition("@")[2] for name in own_actors() if "@" in name}


def _node_actors() -> set[str]:
    return {name.removeprefix("node@") for name in own_actors() if name.startswith("node@")}


def _kill(names: Sequence[str]) -> None:
    """Kill actors, and wait until their names are free."""
    for name in names:
        kill_actor(name)
    deadline_s = time.monotonic() + KILL_WAIT_S
    while left := set(names) & set(own_actors()):
        if time.monotonic() > deadline_s:
            raise DeployError(f"Ray has not ended {', '.join(sorted(left))} in {KILL_WAIT_S:g} s")
        time.sleep(_POLL_S)
