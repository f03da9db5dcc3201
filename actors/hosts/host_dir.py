"""One host's data directory, and the functions that the supervisor runs on a host.

Replicas are never deleted here: a removed node that still has any is set aside.
"""

import asyncio
import os
import shutil
from contextlib import suppress
from pathlib import Path

from msgspec import DecodeError, Raw, Struct, field, msgpack
from msgspec.structs import replace

from jetray.actors.admin_client import ACCESS_FILE, AdminClient
from jetray.actors.data_dir import bootstrap, identity
from jetray.actors.data_dir.bootstrap import CLUSTER_FILE, ClusterIdentity
from jetray.actors.data_dir.identity import DataDirError
from jetray.actors.hosts.limits import SOCKET_PATH_BYTES
from jetray.actors.limits import STOP_TIMEOUT_S
from jetray.actors.reserve import save_file
from jetray.actors.spec import load_spec
from jetray.files import lock_directory
from jetray.link.directory import Endpoint

# The data directory. It is set for every process that descends from `jetray host start`, and for
# the actors and tasks of `jetray deploy`.
DATA_DIR_VARIABLE = "JETRAY_HOST_DATA"
ADVERTISE_VARIABLE = "JETRAY_ADVERTISE"  # in a raylet's environment: where clients reach its node
HOST_RESOURCE = "jetray_host"  # Ray has one of these on each host that may hold a storage node


class HostDir:
    """The paths in one host's data directory."""

    def __init__(self, data: Path) -> None:
        self.data = data
        self.node = data / "node"
        self.name_file = self.node / "name.json"
        self.copy_file = self.node / "is-a-copy"  # of a node that was running elsewhere
        self.spec = data / "node.spec"
        self.mark = data / "mark"  # tells whether two hosts have one directory
        self.twin_mark = data / "twin-mark"  # the same, for two that show one node
        self.log = data / "host.log"
        # The cluster's identity: the head's own, or a storage host's copy for a new head.
        self.cluster_file = data / CLUSTER_FILE
        # On the head, what Ray must remember to take over the same actors after a restart.
        self.ray_state = data / "ray-state"


class HostProbe(Struct, frozen=True):
    """What the supervisor finds on a host's disk. A field that is added needs a default."""

    data_dir: str
    run_root: str  # holds a directory for the node's sockets
    node: str | None  # the id of the storage node on its disk
    cluster: ClusterIdentity | None
    cluster_id: str = ""  # of that node, even if the copy of the cluster's identity is missing
    name: str = ""  # that node's name, unless the settings give it another
    unused: bool = False  # that node was created, and never given a spec
    is_copy: bool = False  # that node was found running from another directory
    advertise: str = ""  # from the host's environment
    has_access: bool = False  # it has been told how to reach a cluster, which has not been stopped


class _SavedName(Struct):
    format: int = field(name="format")
    name: str = field(name="name")


class _SavedNodes(Struct):
    nodes: dict[str, Raw] = {}


class _SavedSpec(Struct):
    """The parts of a `NodeSpec` that tell the name of a node which has no file for it."""

    name: str
    link_host: str
    config: _SavedNodes


def run_root() -> Path:
    """Return the directory for sockets and certificates.

    It is not on the data disk, since actors must start and be found after that has failed.
    """
    return Path.home() / ".jetray"


def socket_path_problem() -> str:
    """Say why a node's sockets would not fit under `run_root`, or return "" if they would."""
    if len(os.fsencode(run_root() / "01234567/A0123456789.sock")) > SOCKET_PATH_BYTES:
        return f"{run_root()} is too long a path for the sockets in it"
    return ""


def has_running_actors(node: str) -> bool:
    """Whether any of the node's actors listens on this host."""
    return any(map(bootstrap.is_listening, (run_root() / node).glob("*.sock")))


async def stop_node(host: HostDir) -> None:
    """Stop the host's node, if it has one, without first moving its clients and leaderships."""
    if not host.spec.exists():
        return
    spec = load_spec(host.spec)
    with AdminClient(spec.credentials) as admin, suppress(TimeoutError):
        async with asyncio.timeout(STOP_TIMEOUT_S):
            await admin.stop(Endpoint(path=str(spec.node_socket)), graceful=False)


def own_dir() -> HostDir:
    """Return the data directory of the host that this process runs on."""
    return HostDir(Path(os.environ[DATA_DIR_VARIABLE]).expanduser())


def probe() -> HostProbe:
    """Report which node and cluster this host's disk holds."""
    directory, advertise = own_dir(), os.environ.get(ADVERTISE_VARIABLE, "")
    found = HostProbe(str(directory.data), str(run_root()), None, None, advertise=advertise)
    bootstrap.refuse_local_cluster(directory.data)
    own = identity.read(directory.node)
    if own is None:
        return replace(found, has_access=(directory.data / ACCESS_FILE).exists())
    with suppress(DataDirError):  # it is only a copy, which `write_node_spec` writes again
        found = replace(found, cluster=identity.read_json(directory.cluster_file, ClusterIdentity))
    unused = not (
        own.incarnation or directory.cluster_file.exists() or _has_replicas(directory.node)
    )
    found = replace(found, is_copy=directory.copy_file.exists())
    return replace(found, node=own.id, cluster_id=own.cluster, name=_name(directory), unused=unused)


def _name(directory: HostDir) -> str:
    """Read the node's name. A node of an earlier release has it only in its spec."""
    with suppress(DataDirError):
        if saved := identity.read_json(directory.name_file, _SavedName):
            return saved.name
    try:
        spec = msgpack.decode(directory.spec.read_bytes(), type=_SavedSpec)
    except (FileNotFoundError, DecodeError, UnicodeDecodeError):
        return ""
    return spec.link_host if spec.link_host in spec.config.nodes else spec.name


def _has_replicas(node: Path) -> bool:
    return any(node.glob("replicas/*"))


def write_mark(mark: str) -> None:
    """Leave a mark in this host's data directory, for another host to look for in its own."""
    save_file(own_dir().mark, mark.encode())


def read_mark() -> str:
    try:
        return own_dir().mark.read_text(errors="replace")
    except FileNotFoundError:
        return ""


def write_twin_mark(mark: str) -> None:
    save_file(own_dir().twin_mark, mark.encode())


def runs_from_another_directory(node: str, mark: str) -> bool:
    """Whether this host runs the node now, from a directory that lacks the other host's mark."""
    directory = own_dir()
    with suppress(FileNotFoundError):
        if directory.twin_mark.read_bytes() == mark.encode():
            return False
    return probe().node == node and has_running_actors(node)


def mark_as_copy(node: str) -> HostProbe:
    """Record that this host's directory is a copy of a running node's, so that it never starts."""
    save_file(_directory_of(node).copy_file, b"")
    return probe()


def create_node(cluster: ClusterIdentity, name: str = "") -> HostProbe:
    """Make this host a storage node, if it is not one."""
    directory, found = own_dir(), probe()
    if found.unused and found.cluster_id != cluster.id:  # from a founding that was interrupted
        shutil.rmtree(directory.node)
    identity.load_or_create(directory.node, cluster.id)
    if name and not directory.name_file.exists():
        identity.write_json(directory.name_file, _SavedName(identity.FORMAT, name))
    return probe()


def write_node_spec(cluster: ClusterIdentity, node: str, name: str, spec: bytes) -> None:
    """Write a node's name, the spec that its node actor starts from, and the cluster's identity.

    The spec is not decoded, since it may have fields for the release that this host gets next.
    """
    directory = _directory_of(node)
    identity.write_json(directory.name_file, _SavedName(identity.FORMAT, name))
    identity.write_json(directory.cluster_file, cluster)
    save_file(directory.spec, spec)


def _directory_of(node: str) -> HostDir:
    directory = own_dir()
    own = identity.read(directory.node)
    if own is None or own.id != node:
        raise DataDirError(f"{directory.node} no longer holds the node {node}")
    return directory


def remove_node(node: str) -> HostProbe:
    """Delete the directory of a removed node, or set it aside if it still has replicas."""
    directory = _directory_of(node)
    os.close(lock_directory(directory.node))
    aside = directory.node.rename(directory.data / f"removed-{node}")
    if not _has_replicas(aside):
        shutil.rmtree(aside)
    shutil.rmtree(run_root() / node, ignore_errors=True)
    directory.spec.unlink(missing_ok=True)
    directory.cluster_file.unlink(missing_ok=True)
    return probe()
