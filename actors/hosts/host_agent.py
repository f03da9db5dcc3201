"""The host agent: the process that owns Ray on one host, from `jetray host start` to `stop`.

All of Ray descends from it, so it can end exactly what it started. On the head it also runs the
supervisor and the autoscaler, and starts Ray again if that dies. Elsewhere it ends when Ray does:
the autoscaler either meant that, or will start it again.

It outlives upgrades, so the command lines of those two must stay valid in later releases.
"""

import asyncio
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import yaml

from jetray.actors.data_dir.bootstrap import LOOPBACK
from jetray.actors.hosts.head_state import HeadState
from jetray.actors.hosts.host_dir import DATA_DIR_VARIABLE, HOST_RESOURCE, HostDir, stop_node
from jetray.actors.hosts.limits import POLL_S, RAY_START_TIMEOUT_S, RAY_START_TRIES
from jetray.actors.limits import STOP_TIMEOUT_S
from jetray.actors.ray import compat, process_tree, ray_settings
from jetray.actors.reserve import save_file
from jetray.files import lock_across_hosts, lock_directory

RAY_PORT = 6379
_PID_FILE = "host.pid"  # written once Ray runs
_AUTOSCALER_SETTINGS = {
    "AUTOSCALER_UPDATE_INTERVAL_S": "2",
    "AUTOSCALER_NODE_START_WAIT_S": "30",  # for ssh, on a host that has just answered it
    "RAY_ENABLE_CLUSTER_STATUS_LOG": "0",
}

_log = logging.getLogger(__name__)


class RayCommand:
    """A `ray start ...` command line."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self.arguments = list(arguments)
        self.is_head = "--head" in arguments

    def option(self, name: str) -> str | None:
        """Return the value of an option, written as `--name value` or as `--name=value`."""
        for argument, following in zip(self.arguments, [*self.arguments[1:], None], strict=True):
            if argument == name:
                return following
            if argument.startswith(f"{name}="):
                return argument.removeprefix(f"{name}=")
        return None

    def cluster(self) -> dict[str, Any]:
        """Read the cluster's YAML as `ray up` wrote it to the head. It is empty on other hosts."""
        path = self.option("--autoscaling-config")
        return yaml.safe_load(Path(path).expanduser().read_bytes()) if path else {}

    def address(self) -> str | None:
        """Return this host's address, as the rest of the cluster knows it."""
        if given := self.option("--node-ip-address"):
            return given
        if self.is_head:
            head = self.cluster().get("provider", {}).get("head_ip")
            return head and socket.gethostbyname(head)
        with socket.socket(type=socket.SOCK_DGRAM) as probe:  # connecting sends nothing
            probe.connect(((self.option("--address") or "").rpartition(":")[0], RAY_PORT))
            address: str = probe.getsockname()[0]
            return address

    def head_address(self) -> str:
        """Return the address and port of Ray's head, if this is its command."""
        return f"{self.address() or LOOPBACK}:{self.option('--port') or RAY_PORT}"

    def worker_addresses(self) -> list[str] | None:
        """Return the listed hosts' addresses, resolved, or None if a cloud chooses them."""
        listed = self.cluster().get("provider", {}).get("worker_ips")
        return None if listed is None else list(map(resolved, listed))

    def with_defaults(self) -> list[str]:
        """Return the command line to run, with jetray's defaults for the options it leaves out."""
        defaults = {
            "--node-ip-address": self.address(),
            "--include-log-monitor": "false",
            "--resources": None if self.is_head else json.dumps({HOST_RESOURCE: 1}),
            "--object-store-memory": str(256 << 20),
        }
        added = [f"{k}={v}" for k, v in defaults.items() if v and self.option(k) is None]
        added += ["--no-monitor"] * self.is_head  # jetray runs the autoscaler
        dashboard = self.option("--include-dashboard") or ""
        no_dashboard = self.is_head and dashboard.lower() == "false"
        module = "jetray.actors.hosts.ray_head" if no_dashboard else compat.CLI_MODULE
        return [sys.executable, "-Pm", module, *self.arguments[1:], *added]


def resolved(name: str) -> str:
    """Return a host's address, or else its name."""
    try:
        return socket.gethostbyname(name)
    except OSError:  # a spare host may not exist yet
        return name


def min_nodes(cluster: dict[str, Any]) -> int:
    """Return the number of storage nodes that a cluster's YAML asks for."""
    kinds = cluster.get("available_node_types", {}).values()
    return sum(kind.get("min_workers", 0) for kind in kinds)


def is_running(host: HostDir) -> bool:
    """Whether this host has a host agent for the directory. Its Ray may still be starting.

    Raises `DirectoryLocked` if another host has one, as on a home directory that they share.
    """
    if any(_is_agent_of(host, process) for process in psutil.process_iter()):
        return True
    with suppress(FileNotFoundError):
        os.close(lock_across_hosts(host.data))
    return False


def _is_agent_of(host: HostDir, process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return "jetray.cli host run " in " ".join(process.cmdline()) and _belongs_to(host, process)
    return False


def find_process(host: HostDir) -> psutil.Process | None:
    """Return the host agent's process, once it has Ray running."""
    with suppress(FileNotFoundError, ValueError, psutil.Error):
        process = psutil.Process(int((host.data / _PID_FILE).read_text()))
        if _is_agent_of(host, process):
            return process
    return None


def _belongs_to(host: HostDir, process: psutil.Process) -> bool:
    return process.environ().get(DATA_DIR_VARIABLE) == str(host.data)


def kill_strays(host: HostDir) -> None:
    """Kill every process that was started for this directory, even if its host agent is dead."""
    own = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
    strays = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid not in own and _belongs_to(host, process):
                strays += [process, *process.children(recursive=True)]
    for process in strays:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(strays, STOP_TIMEOUT_S)


def run(host: HostDir, command: RayCommand, supervisor: Sequence[str]) -> None:
    """Be the host agent: start Ray and, on the head, the autoscaler and `supervisor`.

    SIGHUP restarts those two, and SIGTERM ends everything.
    """
    locks = [lock_across_hosts(host.data), lock_directory(host.data)]
    os.umask(0o077)  # Ray opens the directories of its logs and sockets to every user
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    process_tree.become_subreaper()
    kill_strays(host)
    os.environ.update(ray_settings.HOSTS)
    if command.is_head:
        os.environ.update(ray_settings.HEAD, RAY_gcs_storage_path=str(HeadState(host).gcs))
    try:
        while _start_ray(command):
            save_file(host.data / _PID_FILE, b"%d" % os.getpid())
            if not command.is_head:
                while "raylet" in process_tree.child_names():
                    time.sleep(POLL_S)
                _log.warning("Ray has ended on this host")
                break
            _supervise_head(command, supervisor)
            _log.error("Ray's head has died, and is being started again")
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        (host.data / _PID_FILE).unlink(missing_ok=True)
        asyncio.run(stop_node(host))
        process_tree.kill_descendants()
        for lock in locks:
            os.close(lock)


def _start_ray(command: RayCommand) -> bool:
    for _ in range(RAY_START_TRIES):
        process_tree.kill_descendants()
        with suppress(subprocess.TimeoutExpired):
            if subprocess.run(command.with_defaults(), timeout=RAY_START_TIMEOUT_S).returncode == 0:
                return True
    return False


def _supervise_head(ray: RayCommand, supervisor: Sequence[str]) -> None:
    """Keep the supervisor and the autoscaler running until Ray's head dies."""
    autoscaler = [sys.executable, "-Pm", "jetray.actors.hosts.autoscaler", ray.head_address()]
    commands = [supervisor, autoscaler] if ray.option("--autoscaling-config") else [supervisor]

    def start(command: Sequence[str]) -> subprocess.Popen[bytes]:
        return subprocess.Popen(command, env=_AUTOSCALER_SETTINGS | os.environ, process_group=0)

    def kill_all(*_: object) -> None:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with the autoscaler's ssh commands

    processes = list(map(start, commands))
    signal.signal(signal.SIGHUP, kill_all)
    while {"raylet", "gcs_server"} <= process_tree.child_names():
        for index, command in enumerate(commands):
            if processes[index].poll() is not None:
                processes[index] = start(command)
        time.sleep(POLL_S)
    signal.signal(signal.SIGHUP, lambda *_: None)
