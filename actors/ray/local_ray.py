"""A Ray on loopback that belongs to this process, and ends with it.

It shares no port, directory or token with any other Ray. `ray stop` is never used, as that kills by
name. It has no API server, which is the part of Ray that looks for a cloud's metadata service.
"""

import logging
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jetray.actors.data_dir.bootstrap import LOOPBACK
from jetray.actors.ray import compat, fork_server, process_tree, ray_settings
from jetray.cgroups import usable_cores

# What the fork server imports: all that an actor would, at its start or on taking a role.
PRELOADED = (
    *compat.WORKER_MODULES,
    "jetray.actors.ray.ray_actors",
    "jetray.gateway.monitor.http",
    "caio",
)

_OBJECT_STORE_BYTES = 80 << 20  # the least that Ray allows; no message goes through it
_OPTIONS = {
    "num_gpus": 0,
    "object_store_memory": _OBJECT_STORE_BYTES,
    "logging_level": logging.ERROR,
}

_fork_server: subprocess.Popen[bytes] | None = None


@contextmanager
def start_local_ray(directory: Path, user_code: bool = False) -> Iterator[str]:
    """Start Ray, yield its id for this machine, and kill every descendant process at the end.

    A Ray for `user_code` shows its workers' output, can set up a `runtime_env`, and starts each
    worker as a new interpreter. One for jetray's own actors does without all three.

    Use it on the main thread, in a process that has no other children: Ray's processes die with the
    thread that started them.
    """
    assert "ray" not in sys.modules, "Ray reads its settings when it is imported"
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        del os.environ[name]
    os.environ.update(ray_settings.LOCAL)
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    if not user_code:
        compat.hide_pydantic()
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
