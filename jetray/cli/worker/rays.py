"""Finds and joins the Ray that a pool is to run on."""

import logging
import os
from contextlib import chdir
from pathlib import Path
from typing import Any, NamedTuple

from jetray.actors.admin_client import read_access
from jetray.actors.data_dir import bootstrap
from jetray.actors.data_dir.bootstrap import POOLS_FOLDER
from jetray.actors.existing_ray import last_deployment
from jetray.actors.hosts import ray_tls
from jetray.actors.hosts.host_dir import HostDir, run_root
from jetray.actors.ray import compat, local_ray, ray_settings
from jetray.cli.target import data_directories
from jetray.files import HOST_LOCK_FILE
from jetray.workers import WorkerError

_HEAD_WAIT_S = 5.0


class ChosenRay(NamedTuple):
    """A Ray to join, and where the pools that are deployed on it from here are kept."""

    address: str
    pools: Path
    is_local: bool = False  # it is that of `jetray up`


def pool_folders(data: Path | None) -> list[Path]:
    """List the folders on this machine that may hold deployed pools."""
    own = [each for each in data_directories(data) if (each / HOST_LOCK_FILE).exists()]
    if data and not own and not last_deployment.is_recorded(data):
        raise WorkerError(f"{data} is not the data directory of a cluster")
    return [each / POOLS_FOLDER for each in (own if data and own else [*own, run_root()])]


def choose(address: str | None, data: Path | None) -> ChosenRay:
    """Find the Ray that an address stands for. Call this before Ray is imported.

    `auto` is the Ray of the cluster whose data directory is on this machine, or with no such
    directory any that runs here. No address is the same, or else the Ray that `jetray deploy` was
    last run on.
    """
    other = ChosenRay(address or "auto", run_root() / POOLS_FOLDER)
    if other.address != "auto":
        return other
    stopped = None
    for directory in data_directories(data):
        if local := local_ray.prepare_to_join(directory):
            return ChosenRay(local, directory / POOLS_FOLDER, is_local=True)
        if bootstrap.count_nodes(directory):
            stopped = stopped or directory
        elif HostDir(directory).ray_state.is_dir() and read_access(directory):
            other = ChosenRay("auto", directory / POOLS_FOLDER)
            break
    else:
        recorded = None if address else last_deployment.ray_address(data)
        if stopped and (data or not recorded):
            raise not_running(stopped)
        other = other._replace(address=recorded or "auto")
    os.environ.update(ray_tls.for_driver())
    return other


def not_running(data: Path) -> WorkerError:
    return WorkerError(
        f"`jetray up` is not running on {data}. Start it, or name another Ray with --ray HOST:PORT"
    )


def join(chosen: ChosenRay, entrypoint: str, **options: Any) -> None:
    """Join a Ray as a driver."""
    for name in ("RAY_COLOR_PREFIX", "RAY_DEDUP_LOGS"):  # how Ray shows what it has to say
        os.environ[name] = ray_settings.COMMON[name]
    from jetray.actors.existing_ray import connection

    if chosen.address != "auto" and "://" not in chosen.address and ":" in chosen.address:
        connection.await_head(chosen.address, _HEAD_WAIT_S)
    try:
        compat.connect(chosen.address, entrypoint, logging_level=logging.ERROR, **options)
    except Exception as error:
        why = str(error).strip().partition("\n")[0] or type(error).__name__
        if chosen.address == "auto" and isinstance(error, ConnectionError):
            raise WorkerError(
                "no Ray runs on this machine. Name the data directory of `jetray up` with --data,"
                " run this on the head of `ray up`, or pass --ray HOST:PORT"
            ) from None
        raise WorkerError(f"cannot join the Ray at {chosen.address}: {why}") from None


def join_to_deploy(chosen: ChosenRay) -> None:
    """Join a Ray in such a way that its workers get nothing from this process's surroundings."""
    if "://" in chosen.address:
        raise WorkerError("deploy from a machine of the Ray cluster, with --ray auto or HOST:PORT")
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    with chdir(os.sep):  # Ray has workers look for modules in their driver's directory
        join(chosen, "jetray worker deploy", log_to_driver=False)


def check_runtime_env(runtime_env: dict[str, Any]) -> dict[str, Any]:
    """Return a runtime environment with the files that it names read in, once Ray accepts it."""
    from ray.runtime_env import RuntimeEnv

    if unknown := sorted(runtime_env.keys() - RuntimeEnv.known_fields):
        raise WorkerError(f"--runtime-env has a field that Ray does not know: {unknown[0]}")
    for field in ("working_dir", "py_modules"):
        given = runtime_env.get(field) or []
        if any("://" not in str(each) for each in (given if isinstance(given, list) else [given])):
            raise WorkerError(
                f"{field} in --runtime-env takes only URIs; send local files with --working-dir"
            )
    try:
        return dict(RuntimeEnv(**runtime_env).to_dict())
    except (TypeError, ValueError, OSError) as error:
        raise WorkerError(f"Ray refuses --runtime-env: {error}") from None
