"""A Ray on loopback that belongs to this process, and ends with it.

It shares no port, directory or token with any other Ray. `ray stop` is never used, as that kills by
name. It has no API server, which is the part of Ray that looks for a cloud's metadata service.
"""

import logging
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jetray.actors.data_dir.bootstrap import LOOPBACK
from jetray.actors.ray import compat, process_tree, ray_settings

_OBJECT_STORE_BYTES = 80 << 20  # the least that Ray allows; no message goes through it
_OPTIONS = {"num_cpus": os.cpu_count(), "num_gpus": 0, "object_store_memory": _OBJECT_STORE_BYTES}


@contextmanager
def start_local_ray(directory: Path, worker_logs: bool = False) -> Iterator[str]:
    """Start Ray, yield its id for this machine, and kill every descendant process at the end.

    Use it on the main thread, in a process that has no other children: Ray's processes die with the
    thread that started them.
    """
    assert "ray" not in sys.modules, "Ray reads its settings when it is imported"
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        del os.environ[name]
    os.environ.update(ray_settings.LOCAL)
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    process_tree.become_subreaper()
    try:
        import ray

        compat.init_local(directory, LOOPBACK, worker_logs, logging_level=logging.ERROR, **_OPTIONS)
        yield ray.get_runtime_context().get_node_id()
    finally:
        process_tree.kill_descendants()


def is_running() -> bool:
    """Whether the raylet and the GCS that this process started are both alive."""
    return {"raylet", "gcs_server"} <= process_tree.child_names()
