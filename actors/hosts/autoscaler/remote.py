"""What the autoscaler does on a host, over ssh: look at it, set it up, and start Ray."""

import shlex
import subprocess
from pathlib import Path
from typing import IO, Any

import click
from msgspec import Struct
from ray.autoscaler import tags as ray_tags

from jetray.actors.hosts import install, releases, ssh
from jetray.actors.hosts.autoscaler.provider import HostList
from jetray.actors.hosts.head_state import HEAD_ID_VARIABLE, RAY_TOKEN_FILE, HeadState
from jetray.actors.hosts.limits import SETUP_COMMAND_TIMEOUT_S
from jetray.actors.ray import autoscaler_compat
from jetray.actors.ray.autoscaler_compat import Cluster
from jetray.files import make_private_directory, open_private

_UPLOAD = "~/jetray-upload/"  # where cluster.yaml mounts the source
_HEAD_ONLY = ".head-only"
# It needs nothing installed, and works on the directory of any release.
_INSPECT = """
cd "${JETRAY_DATA:-$HOME/jetray-data}" 2>/dev/null || exit 0
if test -e node/node.json || test -e node/node.copy.json; then echo jetray-has-node; fi
if grep -qs jetray "/proc/$(cat host.pid 2>/dev/null || echo 0)/cmdline"; then echo jetray-runs; fi
"""


class HostError(Exception):
    """Something could not be done on a host. The message is for the operator."""


class Inspection(Struct, frozen=True):
    """What was found on a host."""

    has_node: bool  # on its disk
    runs_ray: bool  # for this head, or for an earlier one


class Remote:
    """Runs the commands of the cluster's YAML on hosts. A method that fails raises `HostError`."""

    def __init__(self, cluster: Cluster, head: HeadState, head_id: str, head_address: str) -> None:
        self._cluster = cluster
        self._head = head
        self._provider = autoscaler_compat.provider_of(cluster)
        self._mounts, variables = worker_mounts(cluster, head.token, releases.source())
        variables |= {"RAY_HEAD_IP": shlex.quote(head_address), HEAD_ID_VARIABLE: head_id}
        self._exports = "".join(f"export {name}={value}; " for name, value in variables.items())

    def inspect(self, host: str) -> Inspection:
        result = ssh.run(self._cluster["auth"], self._provider.internal_ip(host), _INSPECT)
        if problem := ssh.problem(result):
            raise HostError(problem)
        words = result.stdout.split()
        return Inspection("jetray-has-node" in words, "jetray-runs" in words)

    def set_up(self, host: str) -> None:
        self._run(
            host,
            "setup",
            file_mounts=self._mounts,
            cluster_synced_files=self._cluster.get("cluster_synced_files"),
            initialization_commands=self._commands(host, "initialization_commands"),
            setup_commands=self._commands(host, "worker_setup_commands"),
        )

    def start(self, host: str) -> None:
        # Listed hosts may differ from each other, so Ray finds out by itself what they have.
        kind = {} if isinstance(self._provider, HostList) else self._node_type(host)
        self._run(
            host,
            "start",
            ray_start_commands=self._commands(host, "worker_start_ray_commands"),
            node_resources=kind.get("resources"),
            node_labels=kind.get("labels"),
        )

    def _node_type(self, host: str) -> dict[str, Any]:
        name = self._provider.node_tags(host).get(ray_tags.TAG_RAY_USER_NODE_TYPE)
        kind: dict[str, Any] = self._cluster["available_node_types"].get(name, {})
        return kind

    def _commands(self, host: str, key: str) -> list[str]:
        commands = (self._cluster | self._node_type(host)).get(key, [])
        return [self._exports + command for command in commands]

    def _run(self, host: str, step: str, **steps: Any) -> None:
        path = self._head.host_log(self._provider.internal_ip(host), step)
        docker = (self._cluster.get("docker") or {}) | self._node_type(host).get("docker", {})
        make_private_directory(path.parent)
        with open(path, "wb", opener=open_private) as log:
            runner = _LoggingRunner(log)
            try:
                autoscaler_compat.update_host(
                    self._cluster, host, runner, docker_config=docker, **steps
                )
            except Exception as error:  # Ray raises no narrower one
                cause = _last_line(path) if isinstance(error, click.ClickException) else error
                raise HostError(f"its {step} failed: {cause} (see {path})") from None


def worker_mounts(
    cluster: Cluster, token: Path, source: Path | None
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the files to copy to hosts, by target, and the variables that their commands need.

    Each `ray up` overwrites the head's token and upload, even one that goes on to fail. So hosts
    get the token that the head has kept, and the `source` that it was installed from.
    """
    mounts = {to: own for to, own in cluster["file_mounts"].items() if not to.endswith(_HEAD_ONLY)}
    mounts[RAY_TOKEN_FILE] = str(token)
    if source is None:
        return mounts, {}
    target = f"~/{install.RELEASES}/{source.parent.name}/{install.SOURCE}"
    others = {to: own for to, own in mounts.items() if not to.startswith(_UPLOAD)}
    return others | {target: str(source)}, {"JETRAY_SOURCE": target}


class _LoggingRunner:
    """Stands in for the module `subprocess` in Ray's updater, and sends all output to a log."""

    DEVNULL = subprocess.DEVNULL

    def __init__(self, log: IO[bytes]) -> None:
        self._options: dict[str, Any] = {
            "stdin": subprocess.DEVNULL,
            "stderr": log,
            "timeout": SETUP_COMMAND_TIMEOUT_S,
        }

    def check_call(self, command: list[str], **_: object) -> int:
        return subprocess.check_call(command, stdout=self._options["stderr"], **self._options)

    def check_output(self, command: list[str]) -> bytes:
        output: bytes = subprocess.check_output(command, **self._options)
        return output


def _last_line(log: Path) -> str:
    """Return the last line of a log that is not ssh's notice of the closed connection."""
    lines = (line.strip() for line in click.unstyle(log.read_text(errors="replace")).splitlines())
    return ["no output", *(each for each in lines if each and not each.endswith(" closed."))][-1]
