"""Every use of a private API of Ray's autoscaler. Importing this module imports Ray.

`tests/actors/hosts/autoscaler` runs it against the Ray that is installed.
"""

import copy
import logging
from collections.abc import Callable, Collection
from typing import Any, Protocol

from ray.autoscaler._private import util
from ray.autoscaler._private.autoscaler import StandardAutoscaler
from ray.autoscaler._private.monitor import Monitor
from ray.autoscaler._private.providers import _get_node_provider
from ray.autoscaler._private.updater import NodeUpdater
from ray.autoscaler.node_provider import NodeProvider

Cluster = dict[str, Any]  # a cluster's YAML


class HostPolicy(Protocol):
    """What jetray adds to each round of Ray's autoscaler. Hosts go by their provider's ids."""

    def update(self, in_use: Collection[str], in_ray: Collection[str]) -> None:
        """Take note of the hosts other than the head, and of those that have a raylet."""

    def is_left_out(self, host: str) -> bool:
        """Whether Ray is to scale as if the host did not exist."""

    def reason_to_terminate(self, host: str) -> str | None:
        """Return a reason to ask `allow_termination` about the host, whatever Ray thinks of it."""

    def allow_termination(self, host: str, reason: str) -> bool:
        """Return whether Ray may terminate the host now. On True, Ray does."""


def provider_of(cluster: Cluster) -> NodeProvider:
    """Return the cluster's provider. Ray keeps one instance for each `provider` section."""
    provider: NodeProvider = _get_node_provider(cluster["provider"], cluster["cluster_name"])
    return provider


def launch_hash(node_config: dict[str, Any], auth: dict[str, Any]) -> str:
    """Return the tag that `ray up` expects on a head that it need not replace."""
    hash_launch: Callable[..., str] = util.hash_launch_conf
    return hash_launch(node_config, auth)


def run_autoscaler(gcs_address: str, cluster: Cluster, policy: HostPolicy) -> None:
    """Run Ray's autoscaler for ever. It asks the provider for hosts; the policy sets them up."""
    logging.getLogger("ray").setLevel(logging.WARNING)  # or each round would add lines
    scaling: Cluster = copy.deepcopy(cluster) | {"file_mounts": {}, "cluster_synced_files": []}

    class OwnMonitor(Monitor):
        def _initialize_autoscaler(self) -> None:
            self.autoscaler = Autoscaler(  # type: ignore[assignment]
                policy,
                lambda: scaling,
                self.load_metrics,
                self.gcs_client,
                self._session_name,
                event_summarizer=self.event_summarizer,
                prom_metrics=self.prom_metrics,
            )

    monitor: Any = OwnMonitor(gcs_address, lambda: scaling)
    monitor.run()


class Autoscaler(StandardAutoscaler):
    """Ray's autoscaler, without its updates of hosts. It asks a policy before it ends one."""

    def __init__(self, policy: HostPolicy, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._policy = policy
        self.disable_node_updaters = self.disable_launch_config_check = True
        self.worker_liveness_check = False

    def terminate_nodes_to_enforce_config_constraints(self, now: float) -> None:
        """Consult the policy. This is the first thing that Ray does with the hosts in a round."""
        assert self.non_terminated_nodes
        hosts = list(self.non_terminated_nodes.worker_ids)
        self._policy.update(hosts, {host for host in hosts if self.heartbeat_on_time(host, now)})
        for host in hosts:
            if reason := self._policy.reason_to_terminate(host):
                self.schedule_node_termination(host, reason, lambda _: None)
        self.terminate_scheduled_nodes()  # type: ignore[no-untyped-call]
        left_out = list(filter(self._policy.is_left_out, self.non_terminated_nodes.worker_ids))
        self.non_terminated_nodes.remove_terminating_nodes(left_out)  # for this round only
        super().terminate_nodes_to_enforce_config_constraints(now)

    def schedule_node_termination(
        self, node_id: str, reason_opt: str | None, logger_method: Callable[..., Any]
    ) -> None:
        if self._policy.allow_termination(node_id, reason_opt or ""):
            super().schedule_node_termination(node_id, reason_opt, logger_method)


def update_host(cluster: Cluster, host: str, process_runner: object, **steps: Any) -> None:
    """Do to a host what `ray up` does to the head. `steps` are arguments of Ray's `NodeUpdater`.

    Raises `click.ClickException` if a command fails, and `Exception` if ssh gets no answer.
    """
    nothing: dict[str, Any] = {
        "file_mounts": {},
        "initialization_commands": [],
        "setup_commands": [],
        "ray_start_commands": [],
    }
    updater: Any = NodeUpdater(
        node_id=host,
        provider_config=cluster["provider"],
        provider=provider_of(cluster),
        auth_config=cluster["auth"],
        cluster_name=cluster["cluster_name"],
        runtime_hash="none",  # no host is ever tagged with it, so no step is skipped
        file_mounts_contents_hash="",
        is_head_node=False,
        rsync_options={key: cluster.get(key) for key in ("rsync_exclude", "rsync_filter")},
        process_runner=process_runner,
        use_internal_ip=True,
        auth_mode=cluster.get("auth_mode"),
        **(nothing | steps),
    )
    updater.do_update()
