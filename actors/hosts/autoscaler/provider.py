"""Ray's node provider for a list of addresses. cluster.yaml names `HostList`.

Ray's own `local` provider remembers, on the machine that runs `ray up`, what it has done to the
head. That is wrong after a reinstall, and missing on any other machine. This one remembers nothing
there, so `ray up` always sets the head up, and `ray exec` works from anywhere.
"""

import threading
from collections.abc import Iterable
from typing import Any

import click
from ray.autoscaler import tags as ray_tags
from ray.autoscaler.node_provider import NodeProvider

from jetray.actors.hosts.host_agent import resolved
from jetray.actors.ray import autoscaler_compat

Tags = dict[str, str]


class HostList(NodeProvider):
    """The head, which is always in use, and the listed hosts. A host's id is its entry there."""

    def __init__(self, provider_config: dict[str, Any], cluster_name: str) -> None:
        super().__init__(provider_config, cluster_name)
        self._head: str = provider_config["head_ip"]
        self.listed: list[str] = provider_config["worker_ips"]
        self._in_use: dict[str, Tags] = {self._head: _head_tags(**provider_config["head"])}
        self._terminated: list[str] = []  # the latest last
        self._lock = threading.Lock()

    @staticmethod
    def bootstrap_config(cluster_config: dict[str, Any]) -> dict[str, Any]:
        """Check the addresses, and copy what the head's tags need into the `provider` section."""
        provider = cluster_config["provider"]
        head, workers = provider.get("head_ip"), provider.get("worker_ips")
        if not isinstance(workers, list) or not all(isinstance(at, str) for at in [head, *workers]):
            raise click.ClickException("`provider` needs a `head_ip` and a list of `worker_ips`")
        hosts = [head, *workers]
        if twice := [at for at in hosts if hosts.count(at) > 1]:
            raise click.ClickException(f"`provider` lists the host {twice[0]} twice")
        kind = cluster_config["head_node_type"]
        provider["head"] = {
            "node_type": kind,
            "node_config": cluster_config["available_node_types"][kind]["node_config"],
            "auth": dict(cluster_config["auth"]),
        }
        return cluster_config

    def spares(self) -> list[str]:
        """Return the listed hosts that are not in use. Those that were let go come last."""
        order = [at for at in self.listed if at not in self._terminated] + self._terminated
        return [at for at in order if at in self.listed and at not in self._in_use]

    def take(self, hosts: Iterable[str], node_type: str) -> None:
        """Put these very hosts in use, whether they are listed or not."""
        tags = {
            ray_tags.TAG_RAY_NODE_KIND: ray_tags.NODE_KIND_WORKER,
            ray_tags.TAG_RAY_USER_NODE_TYPE: node_type,
            ray_tags.TAG_RAY_NODE_STATUS: ray_tags.STATUS_UNINITIALIZED,
        }
        with self._lock:
            for host in hosts:
                self._in_use.setdefault(host, dict(tags))

    def create_node(self, node_config: dict[str, Any], tags: Tags, count: int) -> None:
        with self._lock:
            for host in self.spares()[:count]:
                self._in_use[host] = dict(tags)

    def terminate_node(self, node_id: str) -> None:
        if node_id == self._head:
            raise click.ClickException("`ray down` cannot stop these hosts; use `jetray down`")
        with self._lock:
            self._in_use.pop(node_id, None)
            self._terminated = [*(at for at in self._terminated if at != node_id), node_id]

    def non_terminated_nodes(self, tag_filters: Tags) -> list[str]:
        with self._lock:
            return [at for at, tags in self._in_use.items() if tag_filters.items() <= tags.items()]

    def is_running(self, node_id: str) -> bool:
        return node_id in self._in_use

    def is_terminated(self, node_id: str) -> bool:
        return node_id not in self._in_use

    def node_tags(self, node_id: str) -> Tags:
        with self._lock:
            return dict(self._in_use.get(node_id, {}))

    def set_node_tags(self, node_id: str, tags: Tags) -> None:
        with self._lock:
            self._in_use.get(node_id, {}).update(tags)

    def internal_ip(self, node_id: str) -> str:
        return resolved(node_id)

    def external_ip(self, node_id: str) -> str:
        outside: str | None = self.provider_config.get("external_head_ip")
        return outside if outside and node_id == self._head else self.internal_ip(node_id)


def _head_tags(node_type: str, node_config: dict[str, Any], auth: dict[str, Any]) -> Tags:
    """Return tags in which `ray up` finds no reason to replace the head.

    They depend on the ssh key's contents, so they cannot be part of the config that Ray caches.
    """
    try:
        launch_hash = autoscaler_compat.launch_hash(node_config, auth)
    except OSError as error:
        message = f"the ssh key {error.filename} cannot be read: {error.strerror}"
        raise click.ClickException(message) from None
    return {
        ray_tags.TAG_RAY_NODE_KIND: ray_tags.NODE_KIND_HEAD,
        ray_tags.TAG_RAY_USER_NODE_TYPE: node_type,
        ray_tags.TAG_RAY_NODE_STATUS: ray_tags.STATUS_UP_TO_DATE,
        ray_tags.TAG_RAY_LAUNCH_CONFIG: launch_hash,
    }
