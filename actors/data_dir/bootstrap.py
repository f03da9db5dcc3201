"""Founds a cluster, and lays out the directories, ports and specs of one that `jetray up` runs.

A cluster's identity is on disk before any of its nodes is, and its founders never change.
"""

import errno
import os
import secrets
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from jetray.actors.data_dir import identity
from jetray.actors.data_dir.identity import FORMAT, DataDirError
from jetray.actors.spec import NodeSpec
from jetray.config.schema import Config, NodeConfig
from jetray.link import tls
from jetray.link.directory import Endpoint
from jetray.link.handshake import Credentials

LOOPBACK = "127.0.0.1"
LOCAL_DATA = Path("data")  # the default for `jetray up`
HOST_DATA = Path("~/jetray-data")  # and for the hosts of `ray up`
POOLS_FOLDER = "pools"  # in a data directory, for its deployed worker pools
LOCAL_NODES = 3  # the default for `jetray up`
MAX_LOCAL_NODES = 32
CLUSTER_FILE = "cluster.json"

_TEMP_PATH_BYTES = 18  # Ray adds up to 64 to its directory's, and a socket's path may have 103


class ClusterIdentity(Struct, frozen=True):
    """A cluster's id, secrets and founding nodes, which are fixed when it is founded."""

    format: int = field(name="format")
    id: str = field(name="id")
    secret: str = field(name="secret")
    founders: tuple[str, ...] = field(name="founders", default=())
    # For clients, if the cluster listens beyond loopback and the config gives none.
    token: str = field(name="token", default="")
    certificate: str = field(name="certificate", default="")  # for links between hosts

    def __repr__(self) -> str:
        return f"ClusterIdentity(id={self.id!r})"  # the rest holds secrets

    def credentials(self, config: Config) -> Credentials:
        """Return what the cluster's actors present to one another on their links."""
        certificate = self.certificate if config.hosts.link_tls else ""
        return Credentials(self.id, config.link_secret or self.secret, certificate)


def new_cluster_identity(beyond_loopback: bool = False) -> ClusterIdentity:
    """Generate a cluster's id and secret, and for one beyond loopback a token and certificate."""
    cluster = ClusterIdentity(FORMAT, secrets.token_hex(8), secrets.token_hex(32))
    if beyond_loopback:
        certificate = tls.new_certificate(cluster.id)
        return replace(cluster, token=_new_token(), certificate=certificate)
    return cluster


def choose_founders(nodes: Sequence[str]) -> tuple[str, ...]:
    """Choose meta's first replicas: three nodes, or one. Two would stop when either did."""
    return tuple(nodes[:3] if len(nodes) >= 3 else nodes[:1])


def node_name(index: int) -> str:
    return f"n{index + 1}"


def count_nodes(data: Path) -> int:
    return len(list(data.glob("n[0-9]*/node.json")))


def refuse_local_cluster(data: Path) -> None:
    """Raise `DataDirError` if `jetray up` has made the directory, which a host must not use."""
    if count_nodes(data):
        raise DataDirError(
            f"{data} holds the cluster of `jetray up`. Give the host another directory, and move"
            " the streams with `jetray backup`"
        )


def load_or_create_cluster(data: Path, nodes: int) -> ClusterIdentity:
    """Read the cluster's identity in `data`, or found a cluster there.

    It is safe to interrupt this and run it again.
    """
    if (data / "node/node.json").exists() or (data / "ray-state").exists():
        raise DataDirError(
            f"{data} belongs to a host of `ray up` or `jetray deploy`; choose another with --data"
        )
    path = data / CLUSTER_FILE
    cluster = identity.read_json(path, ClusterIdentity)
    if cluster is None:
        if count_nodes(data):
            raise DataDirError(f"{data} has nodes but no {CLUSTER_FILE}; restore that file")
        cluster = new_cluster_identity()
        identity.write_json(path, cluster)
    directories = (data / node_name(index) for index in range(nodes))
    ids = [identity.load_or_create(directory, cluster.id).id for directory in directories]
    if not cluster.founders:
        cluster = replace(cluster, founders=choose_founders(ids))
        identity.write_json(path, cluster)
    return cluster


def load_or_create_token(data: Path, cluster: ClusterIdentity) -> str:
    """Return the cluster's generated token, which is made and saved when it is first needed."""
    if not cluster.token:
        cluster = replace(cluster, token=_new_token())
        identity.write_json(data / CLUSTER_FILE, cluster)
    return cluster.token


def is_generated_token(data: Path, token: str) -> bool:
    """Whether this is the token that was generated for the cluster in `data`."""
    cluster = identity.read_json(data / CLUSTER_FILE, ClusterIdentity)
    return bool(token) and cluster is not None and token == cluster.token


def _new_token() -> str:
    return secrets.token_hex(24)


def short_temp_directory() -> str:
    """Return the system's directory for temporary files, or `/tmp` if sockets need a shorter."""
    usual = tempfile.gettempdir()
    return usual if len(os.fsencode(usual)) <= _TEMP_PATH_BYTES else "/tmp"


def is_listening(path: Path) -> bool:
    """Whether a process listens at a Unix socket."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(str(path)) in (0, errno.EAGAIN)


def local_spec(
    index: int,
    data: Path,
    run: Path,
    cluster: ClusterIdentity,
    config: Config,
    client_port: int,
    link_ports: Sequence[int],
) -> NodeSpec:
    """Build the spec of one node of a cluster on loopback."""
    name = node_name(index)
    own = config.nodes.get(name, NodeConfig())
    return NodeSpec(
        name=own.name or name,
        data_dir=str(data / name),
        run_dir=str(run / name),
        credentials=cluster.credentials(config),
        config=config,
        founders=cluster.founders,
        seeds=tuple(Endpoint(LOOPBACK, port) for port in link_ports),
        link_host=LOOPBACK,
        link_port=link_ports[index],
        client_host=LOOPBACK,
        client_port=client_port,
        advertise=own.advertise,
        tags=own.tags,
        zone=own.zone,
        nodes_on_machine=len(link_ports),
    )
