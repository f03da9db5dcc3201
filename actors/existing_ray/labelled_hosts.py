"""The hosts of someone else's Ray that have a label, and jetray's calls to Ray about them.

It never asks the autoscaler for anything, and sees no actor outside jetray's namespace.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import Struct

from jetray.actors.existing_ray import encryption
from jetray.actors.hosts import host_calls, host_dir
from jetray.actors.hosts.known_hosts import RayNode
from jetray.actors.hosts.ray_client import RayClient
from jetray.actors.ray import ray_settings

T = TypeVar("T")

# Those of jetray's Ray settings that a worker process reads for itself. An actor passes its
# environment on to the actors that it starts.
_PER_PROCESS = (
    "RAY_worker_niceness",
    "RAY_worker_num_grpc_internal_threads",
    "RAY_start_python_gc_manager_thread",
    "OMP_NUM_THREADS",
    "MALLOC_MMAP_THRESHOLD_",
    "MALLOC_TRIM_THRESHOLD_",
)


class Placement(Struct, frozen=True):
    """Where the storage nodes go. It holds no secret, so Ray may keep it and show it."""

    key: str
    value: str
    data: str  # the data directory on each host

    @property
    def label(self) -> str:
        return f"{self.key}={self.value}"

    def runtime_env(self) -> dict[str, Any]:
        """Return the runtime environment of jetray's actors and tasks."""
        settings = {name: ray_settings.COMMON[name] for name in _PER_PROCESS}
        return {"env_vars": settings | {host_dir.DATA_DIR_VARIABLE: self.data}}


class LabelledHosts(RayClient):
    """A `RayClient` for the hosts that have a label. It encrypts arguments and answers."""

    def __init__(self, placement: Placement) -> None:
        super().__init__()
        self.placement = placement
        self._keys = encryption.KeyPair()
        self._host_keys: dict[str, bytes] = {}  # by Ray node

    def nodes(self) -> list[RayNode]:
        nodes = super().nodes()
        self._host_keys = {at: key for at, key in self._host_keys.items() if at in self._listed}
        return nodes

    def run_on_host(self, ray_node: str, function: Callable[..., T], *arguments: Any) -> T:
        if arguments and ray_node not in self._host_keys:
            self.run_on_host(ray_node, host_dir.read_mark)  # any answer has the host's key
        receiver = self._host_keys[ray_node] if arguments else None
        request = self._keys.encode(host_calls.encode_call(function, arguments), receiver)
        environment = self.placement.runtime_env()
        encoded = self._run_task(ray_node, encryption.answer, request, runtime_env=environment)
        answer, self._host_keys[ray_node] = self._keys.decode(encoded)
        return host_calls.decode_answer(function, answer)

    def request_hosts(self, hosts: int) -> None:
        """Do nothing: Ray keeps one request for the whole cluster, and that is its owner's."""

    def _may_hold_a_node(self, listed: dict[str, Any]) -> bool:
        return bool(listed["Labels"].get(self.placement.key) == self.placement.value)
