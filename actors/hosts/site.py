"""One host's data directory, and the errands that the supervisor runs there."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from jetray.actors import identity
from jetray.actors.files import lock_directory
from jetray.actors.identity import DataError
from jetray.actors.layout import CLUSTER_FILE, Charter
from jetray.actors.spec import NodeSpec, save_spec

# Set for every process that `jetray host start` brings about, to its data directory.
MARK = "JETRAY_HOST_DATA"
HOST_RESOURCE = "jetray_host"  # Ray has one of these on each host that may hold a storage node


class Site(Struct, frozen=True):
    data: Path

    @property
    def node(self) -> Path:
        return self.data / "node"

    @property
    def spec(self) -> Path:
        return self.data / "node.spec"

    @property
    def charter(self) -> Path:
        """The head's, or a storage host's copy, from which a new head takes it."""
        return self.data / CLUSTER_FILE

    @property
    def ray_state(self) -> Path:
        """On the head: what Ray must remember to take over the same actors after a restart."""
        return self.data / "ray-state"

    @property
    def log(self) -> Path:
        return self.data / "host.log"


class Survey(Struct, frozen=True):
    data: str
    run: str  # holds a directory for the node's sockets
    node: str | None  # the id of the storage node on its disk
    charter: Charter | None


def run_root() -> Path:
    """Not on the data disk, since actors must start and be found after that has failed."""
    return Path.home() / ".jetray"


def _here() -> Site:
    return Site(Path(os.environ[MARK]))


def survey() -> Survey:
    site = _here()
    own = identity.read(site.node)
    charter = None
    with suppress(DataError):  # it is only a copy, which `equip` writes again
        charter = identity.read_file(site.charter, Charter) if own else None
    return Survey(str(site.data), str(run_root()), own.id if own else None, charter)


def establish(charter: Charter) -> Survey:
    """Make this host a storage node, if it is not one."""
    identity.establish(_here().node, charter.id)
    return survey()


def equip(charter: Charter, spec: NodeSpec) -> None:
    site = _here()
    identity.establish(site.node, charter.id)
    identity.write_file(site.charter, charter)
    save_spec(site.spec, spec)


def retire(node: str) -> Survey:
    """Clear away a node that has been removed. If it still has replicas, they are set aside."""
    site = _here()
    own = identity.read(site.node)
    if own is None or own.id != node:
        raise DataError(f"{site.node} no longer holds the node {node}")
    os.close(lock_directory(site.node))
    aside = site.node.rename(site.data / f"removed-{node}")
    if not any(aside.glob("replicas/*")):
        shutil.rmtree(aside)
    shutil.rmtree(run_root() / node, ignore_errors=True)
    site.spec.unlink(missing_ok=True)
    site.charter.unlink(missing_ok=True)
    return survey()
