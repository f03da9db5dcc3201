"""Every call that the supervisor makes to Ray.

Each call blocks, but none waits for ever on a host that has gone.
"""

import os
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.autoscaler.sdk import request_resources
from ray.exceptions import RayError

from jetray.actors.hosts import host_calls
from jetray.actors.hosts.host_calls import HostError
from jetray.actors.hosts.host_dir import HOST_RESOURCE
from jetray.actors.hosts.known_hosts import RayNode
from jetray.actors.hosts.limits import HOST_TASK_TIMEOUT_S, PROBE_TIMEOUT_S
from jetray.actors.ray import compat, ray_actors

_NODE = "node"
_ZONE_LABEL = "ray.io/availability-zone"

T = TypeVar("T")


class RayClient:
    """The supervisor's connection to the Ray head. With no address, it is connected already."""

    def __init__(self, address: str = "") -> None:
        if address:
            # Ray has workers look for modules in the driver's directory. If that were on a
            # data disk that has failed, no new actor there could import anything.
            with chdir(os.sep):
                ray.init(address, namespace=ray_actors.NAMESPACE, log_to_driver=False)
        self._address = address
        self._requested: int | None = None
        self._listed: dict[str, dict[str, Any]] = {}

    def nodes(self) -> list[RayNode]:
        """List the hosts that Ray takes to be alive, and probe whether they are.

        Ray may never give up on a host, and then also lists the raylets of earlier boots.
        """
        listed = [each for each in living_raylets() if self._may_hold_a_node(each)]
        self._listed = {each["NodeID"]: each for each in listed}
        with ThreadPoolExecutor(32) as threads:
            return list(threads.map(_probe, listed))

    def _may_hold_a_node(self, listed: dict[str, Any]) -> bool:
        return HOST_RESOURCE in listed["Resources"]

    def mark_dead(self, node: RayNode) -> None:
        """Tell Ray that a raylet is dead. Its autoscaler then starts Ray on that host again."""
        compat.unregister_node(self._address, node.id, f"it is {node.state}", HOST_TASK_TIMEOUT_S)

    def run_on_host(self, ray_node: str, function: Callable[..., T], *arguments: Any) -> T:
        """Run a function on one host as a Ray task. Raises `HostError` if it fails there."""
        request = host_calls.encode_call(function, arguments)
        answer = self._run_task(ray_node, host_calls.answer, request)
        return host_calls.decode_answer(function, answer)

    def _run_task(
        self, ray_node: str, handler: Callable[[bytes], bytes], request: bytes, **options: Any
    ) -> bytes:
        """Give a request to a handler on a host, in a new process, which has the installed code."""

        # Ray sends a nested function by value, so this runs whatever the host has installed.
        def jetray_task(name: str, request: bytes) -> bytes | str:
            import pkgutil
            import sys

            try:
                found = pkgutil.resolve_name(name)
            except (ImportError, AttributeError) as error:
                return f"jetray is not installed for {sys.executable}, or is too old: {error}"
            answer: bytes = found(request)
            return answer

        options["label_selector"] = {"ray.io/node-id": ray_node}
        task: Any = ray.remote(num_cpus=0, max_calls=1, max_retries=0, **options)(jetray_task)
        result = task.remote(f"{handler.__module__}:{handler.__name__}", request)
        deadline_s = time.monotonic() + HOST_TASK_TIMEOUT_S
        while not ray.wait([result], timeout=PROBE_TIMEOUT_S)[0]:
            # Ray would wait for ever for a host that has gone, and hold up the other hosts.
            state = _probe(self._listed[ray_node]).state
            if state != "up" or time.monotonic() > deadline_s:
                ray.cancel(result, force=True)
                raise HostError(f"a task got no answer, and the host is {state}")
        try:
            outcome: bytes | str = ray.get(result)
        except RayError as error:
            raise HostError(f"a task failed: {getattr(error, 'cause', None) or error!s}") from None
        if isinstance(outcome, str):
            raise HostError(outcome)
        return outcome

    def node_actors(self, living: set[str]) -> set[str]:
        """Return the Ray nodes that have a node actor, and kill actors pinned to dead Ray nodes."""
        found = set()
        for name in ray.util.list_named_actors():
            role, pinned, ray_node = name.rpartition("@")
            if pinned and ray_node not in living:
                kill_actor(name)
            elif role == _NODE:
                found.add(ray_node)
        return found

    def start_node(self, ray_node: str, spec: Path) -> None:
        ray_actors.start_node(spec, _NODE, ray_node)

    def kill_node_actor(self, ray_node: str) -> None:
        """Kill a node actor for good. The node's other actors carry on."""
        kill_actor(f"{_NODE}@{ray_node}")

    def kill_actors(self, ray_node: str) -> None:
        """Kill every actor on a Ray node: the node actor first, or it would replace the others."""
        self.kill_node_actor(ray_node)
        for name in ray.util.list_named_actors():
            if name.endswith(f"@{ray_node}"):
                kill_actor(name)

    def request_hosts(self, hosts: int) -> None:
        """Ask Ray's autoscaler to keep this many hosts."""
        if hosts != self._requested:
            request_resources(bundles=[{HOST_RESOURCE: 1}] * hosts)
            self._requested = hosts


def living_raylets() -> list[dict[str, Any]]:
    """Return Ray's record of each node that it takes to be alive."""
    return [each for each in ray.nodes() if each["Alive"]]  # type: ignore[no-untyped-call]


def kill_actor(name: str) -> None:
    """Kill one of jetray's actors, if it exists."""
    try:
        actor = ray.get_actor(name, ray_actors.NAMESPACE)
    except ValueError:
        return
    ray.kill(actor)


def _probe(listed: dict[str, Any]) -> RayNode:
    """Connect to a raylet's port. A refusal means that the host is up and the raylet is gone."""
    node, address = listed["NodeID"], listed["NodeManagerAddress"]
    zone = listed["Labels"].get(_ZONE_LABEL, "")
    try:
        socket.create_connection((address, listed["NodeManagerPort"]), PROBE_TIMEOUT_S).close()
    except OSError as error:
        refused = isinstance(error, ConnectionRefusedError)
        return RayNode(node, address, "gone" if refused else "unreachable", zone)
    return RayNode(node, address, "up", zone)
