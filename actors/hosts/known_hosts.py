"""What the supervisor knows of each host, and which hosts it must not use. Nothing here does I/O.

A node is its disk. Its id and its name are read from there, so they follow it to any address.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Literal

from msgspec import Struct

from jetray.actors.hosts.host_dir import HostDir, HostProbe


class RayNode(Struct, frozen=True):
    """A raylet that Ray lists as alive, and whether its port answers."""

    id: str
    address: str
    state: Literal["up", "gone", "unreachable"]
    zone: str = ""  # from its labels


@dataclass(eq=False)
class KnownHost:
    """A host that has joined Ray, and what the supervisor has given it."""

    ray: RayNode
    probe: HostProbe
    running: bool = False  # Ray has a node actor for it
    refusal: str = ""  # why it gets no node actor
    compared: bool = False  # its directory has been compared with that of a host that runs its node
    # The auth revision in the spec that this supervisor gave it, and in its node actor.
    spec_revision: int | None = None
    reloaded_revision: int | None = None

    @property
    def address(self) -> str:
        return self.ray.address

    @property
    def up(self) -> bool:
        return self.ray.state == "up"


def has_moved(host: KnownHost, hosts: Iterable[KnownHost]) -> bool:
    """Whether a raylet is silent, and a working one has its address or its disk."""
    node = host.probe.node
    return not host.up and any(
        other.address == host.address
        or (node and other.probe.node == node and not other.probe.is_copy)
        for other in hosts
        if other.up
    )


def twins(host: KnownHost, hosts: Iterable[KnownHost]) -> list[KnownHost]:
    """Return the other working hosts whose disks show this one's node, except known copies."""
    others = (each for each in hosts if each is not host and each.up and not each.probe.is_copy)
    return [each for each in others if host.probe.node and each.probe.node == host.probe.node]


def refuse_conflicts(hosts: Sequence[KnownHost], cluster: str | None) -> None:
    """Set each host's `refusal`. `cluster` is the cluster's id, once it has one.

    Of two hosts that show one node, one that runs it carries on. A copy of its disk stays refused
    after it has stopped, since the copy lacks what the node has acknowledged since.
    """
    for host in hosts:
        host.refusal = _refusal(host, hosts, cluster) if host.up and not host.running else ""


def _refusal(host: KnownHost, hosts: Sequence[KnownHost], cluster: str | None) -> str:
    probe = host.probe
    if cluster and probe.node and probe.cluster_id != cluster and not probe.unused:
        return f"{probe.data_dir} holds a node of another cluster"
    if any(each is not host and each.up and each.address == host.address for each in hosts):
        return (
            f"two Ray nodes have this address, so they would share {probe.data_dir} and jetray's"
            " ports. A machine can hold one storage node"
        )
    if probe.is_copy:
        return (
            f"{probe.data_dir} is a copy of the node {probe.node}, which has run on another host"
            f" since. Empty it. If it is no copy, delete {HostDir(Path(probe.data_dir)).copy_file}"
        )
    if same := " and ".join(each.address for each in twins(host, hosts)):
        return (
            f"{probe.data_dir} holds the node {probe.node}, which is on {same} too. The directory"
            " is shared, as over NFS, or is a copy. Give each host a directory of its own"
        )
    return ""


def unused_name(name: str, taken: Collection[str]) -> str:
    """Return `name`, or if it is taken, the first of `name-2`, `name-3` and so on that is not."""
    if name not in taken:
        return name
    return next(f"{name}-{number}" for number in count(2) if f"{name}-{number}" not in taken)
