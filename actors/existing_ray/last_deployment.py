"""Remembers which Ray this user last deployed on, so that later commands need no options."""

import subprocess
import sys
from pathlib import Path

from msgspec import Struct, field, json

from jetray.actors.admin_client import ClusterAccess
from jetray.actors.data_dir import identity
from jetray.actors.existing_ray.limits import ACCESS_TIMEOUT_S
from jetray.actors.hosts.host_dir import run_root
from jetray.files import make_private_directory


class _Record(Struct):
    format: int = field(name="format")
    ray: str = field(name="ray")
    data: str = field(name="data")


def _path() -> Path:
    return run_root() / "deployment.json"


def save(ray_address: str, data: str) -> None:
    make_private_directory(run_root())
    identity.write_json(_path(), _Record(identity.FORMAT, ray_address, data))


def forget(ray_address: str) -> None:
    """Delete the record, unless it names another Ray. `auto` may be any."""
    record = identity.read_json(_path(), _Record)
    if record and (record.ray == ray_address or "auto" in (record.ray, ray_address)):
        _path().unlink()


def is_recorded(data: Path | None) -> bool:
    """Whether jetray was deployed from here: with the directory `data`, if that is given."""
    return _find(data) is not None


def ray_address(data: Path | None) -> str | None:
    """Return the address of the Ray on which jetray was deployed from here, if it was."""
    record = _find(data)
    return record.ray if record else None


def _find(data: Path | None) -> _Record | None:
    record = identity.read_json(_path(), _Record)
    is_other = record and data and data.expanduser() != Path(record.data).expanduser()
    return None if is_other else record


def fetch_access(data: Path | None) -> ClusterAccess | None:
    """Ask the supervisor how to reach the nodes, if jetray was deployed from here with `data`.

    Another process asks, since Ray reads its settings when it is imported, and a command may go on
    to start a Ray of its own.
    """
    if (record := _find(data)) is None:
        return None
    command = [sys.executable, "-Pm", "jetray.actors.existing_ray.print_access", record.ray]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=ACCESS_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        why = f"Ray gave no answer in {ACCESS_TIMEOUT_S:g} s"
    else:
        if done.returncode == 0:
            return json.decode(done.stdout.splitlines()[-1], type=ClusterAccess)
        why = done.stderr.strip().rpartition("\n")[2]
    raise ConnectionError(
        f"{_path()} says that jetray was deployed on the Ray at {record.ray}, but {why}."
        " Use --server, or run this on a storage host with --data"
    )
