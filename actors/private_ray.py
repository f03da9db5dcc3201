"""A Ray on loopback that belongs to this process, and ends with it.

It shares no port, directory or token with any other Ray, and `ray stop` is never used, as that kills
by name. It has no API server, which is the part of Ray that looks for a cloud's metadata service.
"""

import ctypes
import logging
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from jetray.actors import ray_settings
from jetray.actors.layout import LOOPBACK

_OBJECT_STORE_BYTES = 80 << 20  # the least that Ray allows; no message goes through it
_PR_SET_CHILD_SUBREAPER = 36


@contextmanager
def private_ray(directory: Path) -> Iterator[str]:
    """Yields Ray's id for this machine. Use it on the main thread, in a process with no children:
    Ray's processes die with the thread that started them, and every descendant is killed at the end.
    """
    assert "ray" not in sys.modules, "Ray reads its settings when it is imported"
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        del os.environ[name]
    os.environ.update(ray_settings.PRIVATE)
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    if sys.platform == "linux":  # a worker whose raylet has died stays a descendant
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield _start(directory)
    finally:
        _kill_descendants()


def _start(directory: Path) -> str:
    import ray

    unwanted: Any = dict.fromkeys(
        ["start_api_server", "start_monitor", "start_log_monitor"], mock.DEFAULT
    )
    with (
        mock.patch.multiple("ray._private.node.Node", **unwanted),
        # The dashboard's agent cannot be left out, but this makes it load next to nothing.
        mock.patch("ray._private.utils.get_dashboard_dependency_error", return_value=ImportError()),
    ):
        ray.init(
            address="local",
            num_cpus=os.cpu_count(),
            num_gpus=0,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _node_ip_address=LOOPBACK,
            _temp_dir=str(directory),
        )
    node: str = ray.get_runtime_context().get_node_id()
    return node


def is_running() -> bool:
    """Whether the raylet and the GCS both live. Also buries the dead that were left to us."""
    names = set()
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if child.status() == psutil.STATUS_ZOMBIE:
                child.wait(0)
            else:
                names.add(child.name())
    return {"raylet", "gcs_server"} <= names


def _kill_descendants() -> None:
    while processes := psutil.Process().children(recursive=True):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=0.2)
