"""A cluster whose nodes share one machine: what its directory holds, and each node's spec."""

import errno
import os
import secrets
import socket
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from jetray.actors import identity
from jetray.actors.identity import FORMAT, DataError
from jetray.actors.spec import NodeSpec
from jetray.config import Config, NodeConfig
from jetray.link import tls
from jetray.link.directory import Endpoint
from jetray.link.handshake import Credentials

LOOPBACK = "127.0.0.1"
LOCAL_DATA = Path("data")  # the default for `jetray up`
HOST_DATA = Path("~/jetray-data")  # and for the hosts of `ray up`
CLUSTER_FILE = "cluster.json"


class Charter(Struct, frozen=True):
    """What is settled when a cluster is founded."""

    format: int = field(name="format")
    id: str = field(name="id")
    secret: str = field(name="secret")
    founders: tuple[str, ...] = field(name="founders", default=())
    # For clients, if it listens beyond loopback and the config gives none.
    token: str = field(name="token", default="")
    certificate: str = field(name="certificate", default="")  # for links between hosts

    def __repr__(self) -> str:
        return f"Charter(id={self.id!r})"  # the rest holds secrets

    def credentials(self, config: Config) -> Credentials:
        certificate = self.certificate if config.hosts.link_tls else ""
        return Credentials(self.id, config.link_secret or self.secret, certificate)


def new_charter(beyond_loopback: bool = False) -> Charter:
    charter = Charter(FORMAT, secrets.token_hex(8), secrets.token_hex(32))
    if beyond_loopback:
        certificate = tls.new_certificate(charter.id)
        return replace(charter, token=secrets.token_hex(24), certificate=certificate)
    return charter


def choose_founders(nodes: Sequence[str]) -> tuple[str, ...]:
    """Three, or one: two would stop when either did."""
    return tuple(nodes[:3] if len(nodes) >= 3 else nodes[:1])


def node_name(index: int) -> str:
    return f"n{index + 1}"


def found(data: Path, nodes: int) -> Charter:
    """Read the charter in `data`, or found a cluster there. It can be cut short and run again."""
    path = data / CLUSTER_FILE
    charter = identity.read_file(path, Charter)
    if charter is None:
        if any(data.glob("n*/node.json")):
            raise DataError(f"{data} has nodes but no {CLUSTER_FILE}; restore that file")
        charter = new_charter()
        identity.write_file(path, charter)
    ids = [identity.establish(data / node_name(index), charter.id).id for index in range(nodes)]
    if not charter.founders:
        charter = replace(charter, founders=choose_founders(ids))
        identity.write_file(path, charter)
    return charter


def reserve_port(port: int = 0) -> socket.socket:
    """Bind without listening. The kernel then gives the port to no one who does not name it."""
    holder = socket.socket()
    try:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((LOOPBACK, port))
        if os.uname().sysname != "Linux":  # elsewhere, a bound socket would shut the node out too
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    except OSError:
        holder.close()
        raise
    return holder


def answers(path: Path) -> bool:
    """Whether a process listens at a Unix socket."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(str(path)) in (0, errno.EAGAIN)


def local_spec(
    index: int,
    data: Path,
    run: Path,
    charter: Charter,
    config: Config,
    client_port: int,
    link_ports: Sequence[int],
) -> NodeSpec:
    name = node_name(index)
    own = config.nodes.get(name, NodeConfig())
    return NodeSpec(
        name=own.name or name,
        data=str(data / name),
        run=str(run / name),
        credentials=charter.credentials(config),
        config=config,
        founders=charter.founders,
        seeds=tuple(Endpoint(LOOPBACK, port) for port in link_ports),
        link_host=LOOPBACK,
        link_port=link_ports[index],
        client_host=LOOPBACK,
        client_port=client_port,
        advertise=own.advertise,
        tags=own.tags,
        zone=own.zone,
    )
