"""Every call that the supervisor makes to Ray.

Each call blocks, but none waits for ever on a host that has gone.
"""

import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, TypeVar

import ray
from msgspec import Struct
from ray.autoscaler.sdk import request_resources

from jetray.actors.hosts.host_dir import HOST_RESOURCE
from jetray.actors.hosts.limits import HOST_TASK_TIMEOUT_S, PROBE_TIMEOUT_S
from jetray.actors.ray import compat, ray_actors

_NODE = "node"

T = TypeVar("T")


class RayNode(Struct, frozen=True):
    """A raylet that Ray lists as alive, and whether its port answers."""

    id: str
    address: str
    state: Literal["up", "gone", "unreachable"]


class RayClient:
    """The supervisor's connection to the Ray head."""

    def __init__(self, address: str) -> None:
        ray.init(address, namespace=ray_actors.NAMESPACE, log_to_driver=False)
        self._address = address
        self._requested: int | None = None
        self._listed: dict[str, dict[str, Any]] = {}

    def nodes(self) -> list[RayNode]:
        """List the hosts that Ray takes to be alive, and probe whether they are.

        Ray is told never to give up on a host, so it also lists the raylets of earlier boots.
        """
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        listed = [each for each in nodes if each["Alive"] and HOST_RESOURCE in each["Resources"]]
        self._listed = {each["NodeID"]: each for each in listed}
        with ThreadPoolExecutor(32) as threads:
            return list(threads.map(_probe, listed))

    def mark_dead(self, node: RayNode) -> None:
        """Tell Ray that a raylet is dead. Its autoscaler then starts Ray on that host again."""
        compat.unregister_node(self._address, node.id, f"it is {node.state}", HOST_TASK_TIMEOUT_S)

    def run_on_host(self, ray_node: str, function: Callable[..., T], *arguments: Any) -> T:
        """Run a function on one host as a Ray task. Raises `TimeoutError` if it gets no answer."""
        there = {"ray.io/node-id": ray_node}
        task: Any = ray.remote(num_cpus=0, max_calls=1, max_retries=0, label_selector=there)(_call)
        result = task.remote(function, *arguments)
        deadline_s = time.monotonic() + HOST_TASK_TIMEOUT_S
        while not ray.wait([result], timeout=PROBE_TIMEOUT_S)[0]:
            # Ray would wait for ever for a host that has gone, and hold up the other hosts.
            state = _probe(self._listed[ray_node]).state
            if state != "up" or time.monotonic() > deadline_s:
                ray.cancel(result, force=True)
                raise TimeoutError(f"{function.__name__} got no answer, and the host is {state}")
        outcome: T = ray.get(result)
        return outcome

    def node_actors(self, living: set[str]) -> set[str]:
        """Return the Ray nodes that have a node actor, and kill actors pinned to dead Ray nodes."""
        found = set()
        for name in ray.util.list_named_actors():
            role, pinned, ray_node = name.rpartition("@")
            if pinned and ray_node not in living:
                _kill(name)
            elif role == _NODE:
                found.add(ray_node)
        return found

    def start_node(self, ray_node: str, spec: Path) -> None:
        ray_actors.start_node(spec, _NODE, ray_node)

    def kill_actors(self, ray_node: str) -> None:
        """Kill every actor on a Ray node: the node actor first, or it would replace the others."""
        names = [name for name in ray.util.list_named_actors() if name.endswith(f"@{ray_node}")]
        for name in sorted(names, key=lambda name: not name.startswith(f"{_NODE}@")):
            _kill(name)

    def request_hosts(self, hosts: int) -> None:
        """Ask Ray's autoscaler to keep this many hosts."""
        if hosts != self._requested:
            request_resources(bundles=[{HOST_RESOURCE: 1}] * hosts)
            self._requested = hosts


def _call(function: Callable[..., T], *arguments: Any) -> T:
    return function(*arguments)


def _kill(name: str) -> None:
    try:
        actor = ray.get_actor(name)
    except ValueError:  # it has ended since it was listed
        return
    ray.kill(actor)


def _probe(listed: dict[str, Any]) -> RayNode:
    """Connect to a raylet's port. A refusal means that the host is up and the raylet is gone."""
    node, address = listed["NodeID"], listed["NodeManagerAddress"]
    try:
        socket.create_connection((address, listed["NodeManagerPort"]), PROBE_TIMEOUT_S).close()
    except OSError as error:
        refused = isinstance(error, ConnectionRefusedError)
        return RayNode(node, address, "gone" if refused else "unreachable")
    return RayNode(node, address, "up")
