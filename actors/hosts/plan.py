"""Decides what the supervisor does next, from what it sees. Nothing here does I/O.

Any host can hold a storage node, and gets one only when one is needed. So hosts that Ray adds for
other work come and go freely, while a storage node's actors keep its host until it is drained.
"""

from collections.abc import Sequence

from msgspec import Struct

from jetray.protocol.api.operator_api import ClusterView


class HostView(Struct, frozen=True):
    """One host, as the supervisor sees it."""

    address: str
    name: str  # that a node on it has, or would have
    tags: tuple[str, ...] = ()
    node: str | None = None  # the id of the node on its disk
    running: bool = False  # Ray has a node actor for it


class HostPlan(Struct):
    """The supervisor's next actions."""

    start: list[HostView] = []  # a node actor, on a new node if the disk has none
    remove: list[str] = []  # drained nodes, from meta
    release: list[HostView] = []  # stop and clear away its node
    hosts: int = 0  # to ask of Ray's autoscaler


def make_plan(
    hosts: Sequence[HostView],
    view: ClusterView | None,
    min_nodes: int,
    absent: Sequence[tuple[str, ...]],
) -> HostPlan:
    """Decide which nodes to start, remove and release, and how many hosts to ask for.

    `view` is None while meta does not answer. `min_nodes` is the number of nodes to keep active.
    `absent` has the tags that the config gives to hosts that are not running.
    """
    plan = HostPlan()
    nodes = {node.id: node for node in view.nodes} if view else {}
    joining = 0
    for host in (host for host in hosts if host.node):
        node = nodes.get(host.node or "")
        joining += node is None
        if node and node.state == "removed" and not node.replicas:
            plan.release.append(host)
        elif not host.running:  # a removed node too, while a group still needs its replica
            plan.start.append(host)
    kept = [node for node in nodes.values() if node.state != "removed" and node.health != "lost"]
    plan.hosts = len(kept) + joining
    if view is None or joining:  # one at a time, since the newcomer may be all that is needed
        return plan

    blank = [host for host in hosts if host.node is None]
    online = {node.name for node in nodes.values() if node.health == "online"}
    missed = {node.name for node in nodes.values() if node.state == "active"} - online
    active = sum(node.state == "active" for node in kept)
    wanted = [set(tags) for tags in view.wanted_nodes] + [set()] * (active < min_nodes)
    new_disks = [host for host in blank if host.name in missed]
    fitting = [host for host in blank if any(tags <= set(host.tags) for tags in wanted)]
    if new_disks or fitting:
        plan.start.append([*new_disks, *fitting][0])
        plan.hosts += not new_disks
    elif any(tags <= set(offered) for tags in wanted for offered in [(), *absent]):
        plan.hosts = max(plan.hosts, len(hosts)) + 1
    elif active >= min_nodes:
        plan.remove = [node.id for node in kept if node.state == "drained"]
    return plan
