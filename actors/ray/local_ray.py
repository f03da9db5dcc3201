"""A Ray on loopback that belongs to this process, and ends with it.

It shares no port, directory or token with any other Ray. `ray stop` is never used, as that kills by
name. It has no API server, which is the part of Ray that looks for a cloud's metadata service.
"""

import logging
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct, field

from jetray.actors.data_dir import identity
from jetray.actors.data_dir.bootstrap import LOOPBACK
from jetray.actors.ray import compat, fork_server, process_tree, ray_settings
from jetray.cgroups import usable_cores
from jetray.files import HOST_LOCK_FILE, is_locked

ACCESS_FILE = "ray.json"
# What the fork server imports: all that an actor would, at its start or on taking a role.
PRELOADED = (
    *compat.WORKER_MODULES,
    "jetray.actors.ray.ray_actors",
    "jetray.gateway.monitor.http",
    "caio",
)

_OBJECT_STORE_BYTES = 80 << 20  # the least that Ray allows; no message goes through it
_OPTIONS = {
    "object_store_memory": _OBJECT_STORE_BYTES,
    "logging_level": logging.ERROR,
}

_fork_server: subprocess.Popen[bytes] | None = None


class RayAccess(Struct, frozen=True):
    """How to join the Ray of a running `jetray up`."""

    format: int = field(name="format")
    address: str = field(name="address")
    token: str = field(name="token")


@contextmanager
def start_local_ray(directory: Path, user_code: bool = False) -> Iterator[str]:
    """Start Ray, yield its id for this machine, and kill every descendant process at the end.

    A Ray for `user_code` shows its workers' output, and starts each worker as a new interpreter.
    One for jetray's own actors does neither.

    Use it on the main thread, in a process that has no other children: Ray's processes die with the
    thread that started them.
    """
    _set_environment(secrets.token_hex(32))
    if not user_code:
        compat.hide_optional_libraries()
    process_tree.become_subreaper()
    try:
        forks = sys.platform == "linux" and not user_code
        client = _start_fork_server(directory) if forks else None
        import ray  # while the fork server does the same

        compat.init_local(
            directory, LOOPBACK, user_code, client, num_cpus=usable_cores(), **_OPTIONS
        )
        yield ray.get_runtime_context().get_node_id()
    finally:
        process_tree.kill_descendants()


def write_access(data: Path) -> None:
    """Tell those who can read a data directory how to join the Ray that this process started."""
    import ray

    address, token = ray.get_runtime_context().gcs_address, os.environ["RAY_AUTH_TOKEN"]
    identity.write_json(data / ACCESS_FILE, RayAccess(identity.FORMAT, address, token))


def prepare_to_join(data: Path) -> str | None:
    """Return the address of the Ray that `jetray up` runs on a data directory, if it does.

    This process then has that Ray's settings and token.
    """
    if (access := _live_access(data)) is None:
        return None
    _set_environment(access.token)
    return access.address


def is_serving(data: Path) -> bool:
    """Whether `jetray up` has a Ray on a data directory."""
    return _live_access(data) is not None


def _live_access(data: Path) -> RayAccess | None:
    """Read the access file, unless a killed `jetray up` left it. Anyone may have that port now.

    The file is read after the lock is tested, since a new `jetray up` deletes the old one.
    """
    if not ((data / ACCESS_FILE).exists() and is_locked(data / HOST_LOCK_FILE)):
        return None
    if access := identity.read_json(data / ACCESS_FILE, RayAccess):
        host, _, port = access.address.rpartition(":")
        with suppress(ConnectionError), socket.create_connection((host, int(port))):
            return access
    return None


def _set_environment(token: str) -> None:
    assert "ray" not in sys.modules, "Ray reads its settings when it is imported"
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        del os.environ[name]
    os.environ.update(ray_settings.LOCAL, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token)


def is_running() -> bool:
    """Whether the raylet, the GCS and any fork server that this process started are all alive."""
    can_fork = _fork_server is None or _fork_server.poll() is None
    return can_fork and {"raylet", "gcs_server"} <= process_tree.child_names()


def _start_fork_server(directory: Path) -> list[str]:
    """Start the fork server, and return the interpreter's arguments for a worker that uses it."""
    global _fork_server
    directory.mkdir(0o700, parents=True, exist_ok=True)
    path = directory / "fork.sock"
    _fork_server = fork_server.start(path, PRELOADED)
    return fork_server.client_arguments(path)
