"""Which hosts there are, and which hold a node: for a list of addresses, and for a cloud."""

import logging
import time
from collections.abc import Collection
from typing import Any

from ray.autoscaler import tags as ray_tags
from ray.autoscaler.node_provider import NodeProvider

from jetray.actors.hosts.autoscaler.provider import HostList
from jetray.actors.hosts.head_state import HeadState
from jetray.actors.hosts.limits import HOST_AWAY_S

NODE_TAG = "jetray-has-node"

_log = logging.getLogger(__name__)


class Inventory:
    """The hosts of a cloud, which makes them as they are needed, and keeps their tags."""

    has_fixed_hosts = False
    has_stopped_nodes = False  # on instances that are neither in use nor spares

    def __init__(self, provider: NodeProvider) -> None:
        self._provider = provider

    def address(self, host: str) -> str:
        return self._provider.internal_ip(host)

    def has_node(self, host: str) -> bool:
        """Whether the host had a node on its disk when that was last known."""
        return self._provider.node_tags(host).get(NODE_TAG) == "true"

    def set_has_node(self, host: str, has_node: bool) -> None:
        self._provider.set_node_tags(host, {NODE_TAG: str(has_node).lower()})

    def listed(self) -> list[str]:
        """Return the hosts that the cluster's YAML names."""
        return []

    def is_listed(self, host: str) -> bool:
        """Whether the cluster's YAML allows this host."""
        return True

    def spares(self) -> list[str]:
        """Return the hosts that ssh may reach, but that are not in use."""
        return []

    def take(self, host: str) -> None:
        """Put one of `spares` in use."""
        raise LookupError(f"{host} is not a spare")

    def on_round(self, in_use: Collection[str]) -> None:
        """Do this inventory's periodic work. Each round of the autoscaler calls it."""


class ListInventory(Inventory):
    """The hosts of `worker_ips`, and those that were in use when they were taken off it."""

    has_fixed_hosts = True

    def __init__(self, provider: HostList, node_type: str, head: HeadState) -> None:
        super().__init__(provider)
        self._list = provider
        self._node_type = node_type
        self._head = head
        self._saved = head.hosts_in_use()
        listed = set(map(self.address, provider.listed))  # a name may have replaced an address
        provider.take((host for host in self._saved if self.address(host) not in listed), node_type)

    def listed(self) -> list[str]:
        return self._list.listed

    def is_listed(self, host: str) -> bool:
        return host in self._list.listed

    def spares(self) -> list[str]:
        return self._list.spares()

    def take(self, host: str) -> None:
        self._list.take([host], self._node_type)

    def on_round(self, in_use: Collection[str]) -> None:
        if sorted(in_use) != self._saved:
            self._head.save_hosts_in_use(sorted(in_use))
            self._saved = sorted(in_use)


class AwsInventory(Inventory):
    """EC2 instances. It starts the stopped ones that hold a node.

    Ray would pick any stopped instance, and none that was made from another `node_config`.
    """

    def __init__(self, provider: Any) -> None:
        super().__init__(provider)
        self._ec2 = provider.ec2
        self._next_check_s = float("-inf")
        self.on_round([])

    def on_round(self, in_use: Collection[str]) -> None:
        if time.monotonic() < self._next_check_s:
            return
        self._next_check_s = time.monotonic() + HOST_AWAY_S
        wanted = {
            "instance-state-name": "stopped",
            f"tag:{ray_tags.TAG_RAY_CLUSTER_NAME}": self._provider.cluster_name,
            f"tag:{NODE_TAG}": "true",
        }
        filters = [{"Name": name, "Values": [value]} for name, value in wanted.items()]
        stopped = list(self._ec2.instances.filter(Filters=filters))
        self.has_stopped_nodes = bool(stopped)
        for instance in stopped:
            _log.info("starting the instance %s, which holds a node", instance.id)
            try:
                instance.start()
            except self._ec2.meta.client.exceptions.ClientError as error:
                _log.warning("the instance %s will be tried again; %s", instance.id, error)
