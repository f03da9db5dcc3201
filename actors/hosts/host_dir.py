"""One host's data directory, and the functions that the supervisor runs on a host.

Replicas are never deleted here: a removed node that still has any is set aside.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from jetray.actors.data_dir import identity
from jetray.actors.data_dir.bootstrap import CLUSTER_FILE, ClusterIdentity
from jetray.actors.data_dir.identity import DataDirError
from jetray.actors.spec import NodeSpec, save_spec
from jetray.files import lock_directory

# Set for every process that descends from `jetray host start`, to its data directory.
DATA_DIR_VARIABLE = "JETRAY_HOST_DATA"
HOST_RESOURCE = "jetray_host"  # Ray has one of these on each host that may hold a storage node


class HostDir:
    """The paths in one host's data directory."""

    def __init__(self, data: Path) -> None:
        self.data = data
        self.node = data / "node"
        self.spec = data / "node.spec"
        self.log = data / "host.log"
        # The cluster's identity: the head's own, or a storage host's copy for a new head.
        self.cluster_file = data / CLUSTER_FILE
        # On the head, what Ray must remember to take over the same actors after a restart.
        self.ray_state = data / "ray-state"


class HostProbe(Struct, frozen=True):
    """What the supervisor finds on a host's disk."""

    data_dir: str
    run_root: str  # holds a directory for the node's sockets
    node: str | None  # the id of the storage node on its disk
    cluster: ClusterIdentity | None


def run_root() -> Path:
    """Return the directory for sockets and certificates.

    It is not on the data disk, since actors must start and be found after that has failed.
    """
    return Path.home() / ".jetray"


def _own_dir() -> HostDir:
    return HostDir(Path(os.environ[DATA_DIR_VARIABLE]))


def probe() -> HostProbe:
    """Report which node and cluster this host's disk holds."""
    directory = _own_dir()
    own = identity.read(directory.node)
    cluster = None
    with suppress(DataDirError):  # it is only a copy, which `write_node_spec` writes again
        cluster = identity.read_json(directory.cluster_file, ClusterIdentity) if own else None
    return HostProbe(str(directory.data), str(run_root()), own.id if own else None, cluster)


def create_node(cluster: ClusterIdentity) -> HostProbe:
    """Make this host a storage node, if it is not one."""
    identity.load_or_create(_own_dir().node, cluster.id)
    return probe()


def write_node_spec(cluster: ClusterIdentity, spec: NodeSpec) -> None:
    """Write the spec that this host's node actor starts from, and the cluster's identity."""
    directory = _own_dir()
    identity.load_or_create(directory.node, cluster.id)
    identity.write_json(directory.cluster_file, cluster)
    save_spec(directory.spec, spec)


def remove_node(node: str) -> HostProbe:
    """Delete the directory of a removed node, or set it aside if it still has replicas."""
    directory = _own_dir()
    own = identity.read(directory.node)
    if own is None or own.id != node:
        raise DataDirError(f"{directory.node} no longer holds the node {node}")
    os.close(lock_directory(directory.node))
    aside = directory.node.rename(directory.data / f"removed-{node}")
    if not any(aside.glob("replicas/*")):
        shutil.rmtree(aside)
    shutil.rmtree(run_root() / node, ignore_errors=True)
    directory.spec.unlink(missing_ok=True)
    directory.cluster_file.unlink(missing_ok=True)
    return probe()
