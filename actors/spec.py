"""What an actor is told when it starts, and the little that a node actor asks of Ray.

A spec holds secrets, so it is passed in a private file and never as an argument of a Ray call.
"""

from pathlib import Path
from typing import Protocol

from msgspec import Struct, field, msgpack

from jetray.actors.reserve import save_file
from jetray.config.schema import Config
from jetray.link.directory import Endpoint
from jetray.link.handshake import Credentials


class NodeSpec(Struct, frozen=True, kw_only=True):
    """One node's settings, addresses and directories. All of its actors get the same."""

    name: str
    data_dir: str = field(name="data")
    run_dir: str = field(name="run")  # a directory with a short path, for its sockets
    credentials: Credentials
    config: Config
    founders: tuple[str, ...]  # the ids of the nodes that found, or once founded, the cluster
    seeds: tuple[Endpoint, ...]  # other node actors
    link_host: str
    link_port: int
    client_host: str
    client_port: int
    advertise: str = ""
    tags: tuple[str, ...] = ()
    zone: str = ""
    nodes_on_machine: int = 1  # which share its memory and its disk
    auth_revision: int = field(name="logins_revision", default=0)  # of `config.auth`

    @property
    def node_socket(self) -> Path:
        return Path(self.run_dir, "node.sock")

    def actor_socket(self, actor: str) -> Path:
        return Path(self.run_dir, f"{actor}.sock")

    def replica_directory(self, group: str, peer: int) -> Path:
        return Path(self.data_dir, "replicas", f"{group}.{peer}")


def save_spec(path: Path, spec: NodeSpec) -> None:
    save_file(path, msgpack.encode(spec))


def load_spec(path: Path) -> NodeSpec:
    return msgpack.decode(path.read_bytes(), type=NodeSpec)


class ActorSpec(Struct, frozen=True):
    """The id of an actor to start, and the node that it belongs to."""

    id: str
    node_id: str
    node: NodeSpec


class Launcher(Protocol):
    """Starts a node's actors: as Ray actors in production, and as tasks in tests."""

    def launch(self, spec: ActorSpec) -> None:
        """Start `Actor(spec)` on this node, and return at once. The actor registers by itself."""

    def has_idle_core(self) -> bool:
        """Whether a CPU core has been idle since the previous call, a moment ago."""
