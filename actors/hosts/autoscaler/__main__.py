"""Runs the autoscaler on the head: `python -m jetray.actors.hosts.autoscaler RAY_ADDRESS`.

The host agent starts it, and names the data directory and the head's id in its environment.
"""

import os
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

from jetray.actors import logs
from jetray.actors.admin_client import read_access
from jetray.actors.hosts import host_agent
from jetray.actors.hosts.autoscaler.hosts import Hosts
from jetray.actors.hosts.autoscaler.inventory import AwsInventory, Inventory, ListInventory
from jetray.actors.hosts.autoscaler.provider import HostList
from jetray.actors.hosts.autoscaler.remote import Remote
from jetray.actors.hosts.head_state import HEAD_ID_VARIABLE, HeadState, HostReport, Launch
from jetray.actors.hosts.host_dir import DATA_DIR_VARIABLE, HostDir
from jetray.actors.ray import autoscaler_compat
from jetray.actors.ray.autoscaler_compat import Cluster

_POLL_S = 0.1


class _Head:
    """Exchanges files in the head's data directory with the supervisor and `jetray wait`."""

    def __init__(self, directory: HostDir, launch: Launch) -> None:
        self._directory = directory
        self._launch = launch
        self.min_nodes = max(host_agent.min_nodes(launch.cluster), 1)

    def knows_cluster(self) -> bool:
        return self._directory.cluster_file.exists()

    def storage_addresses(self) -> set[str]:
        access = read_access(self._directory.data)
        return {node.host for node in access.nodes} if access else set()

    def publish(self, report: list[HostReport]) -> None:
        HeadState(self._directory).write_report(self._launch, report)


def main(gcs_address: str) -> None:
    logs.to_stderr("autoscaler")
    directory = HostDir(Path(os.environ[DATA_DIR_VARIABLE]))
    head = HeadState(directory)
    launch = head.launch()
    assert launch, "`jetray host start` records the launch before it starts this"
    cluster = launch.cluster
    if "worker_ips" in cluster["provider"]:  # Ray's `local` provider takes the same keys
        own = {"type": "external", "module": f"{HostList.__module__}.{HostList.__name__}"}
        cluster = HostList.bootstrap_config(cluster | {"provider": cluster["provider"] | own})

    head_address = gcs_address.rpartition(":")[0]
    remote = Remote(cluster, head, os.environ[HEAD_ID_VARIABLE], head_address)
    hosts = Hosts(_inventory(cluster, head), remote, _Head(directory, launch))
    while not hosts.inspect_spares():
        time.sleep(_POLL_S)
    # Ray's updater prints each of its steps. The commands' own output goes to `host-logs/`.
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        autoscaler_compat.run_autoscaler(gcs_address, cluster, hosts)


def _inventory(cluster: Cluster, head: HeadState) -> Inventory:
    provider = autoscaler_compat.provider_of(cluster)
    if isinstance(provider, HostList):
        kinds = sorted(cluster["available_node_types"], key=cluster["head_node_type"].__eq__)
        return ListInventory(provider, kinds[0], head)
    return AwsInventory(provider) if cluster["provider"]["type"] == "aws" else Inventory(provider)


if __name__ == "__main__":
    main(sys.argv[1])
