"""Decides what the supervisor does next, from what it sees. Nothing here does I/O.

Under `ray up`, any host can hold a storage node, and gets one only when one is needed. So hosts
that Ray adds for other work come and go freely, while a node keeps its host until it is drained.
"""

from collections.abc import Sequence

from msgspec import Struct

from jetray.protocol.api.operator_api import ClusterView

Tags = tuple[str, ...]


class HostView(Struct, frozen=True):
    """One host, as the supervisor sees it."""

    address: str
    name: str  # the name that its node has, or would have
    tags: Tags = ()
    node: str | None = None  # the id of the node on its disk
    running: bool = False  # Ray has a node actor for it


class HostPlan(Struct):
    """The supervisor's next actions."""

    start: list[HostView] = []  # hosts that get a node actor, and a node if they lack one
    remove: list[str] = []  # drained nodes to remove from meta
    release: list[HostView] = []  # hosts whose removed node is to be stopped and deleted
    hosts: int = 0  # how many to ask Ray's autoscaler for
    elsewhere: list[HostView] = []  # hosts that are not started, since their node runs already


def make_plan(
    hosts: Sequence[HostView], view: ClusterView | None, min_nodes: int, absent: Sequence[Tags]
) -> HostPlan:
    """Decide which nodes to start, remove and release, and how many hosts to ask for.

    `view` is None while meta does not answer. `min_nodes` is the number of nodes to keep active.
    `absent` has the tags that the config gives to hosts that are not running.
    """
    plan, joining = _plan_for_disks(hosts, view)
    nodes = {node.id: node for node in view.nodes} if view else {}
    kept = [node for node in nodes.values() if node.state != "removed" and node.health != "lost"]
    plan.hosts = len(kept) + joining
    if view is None or joining:  # one at a time, since the newcomer may be all that is needed
        return plan

    blank = [host for host in hosts if host.node is None]
    online = {node.name for node in nodes.values() if node.health == "online"}
    offline = {node.name for node in nodes.values() if node.state == "active"} - online
    active = sum(node.state == "active" for node in kept)
    wanted = [set(tags) for tags in view.wanted_nodes] + [set()] * (active < min_nodes)
    # A blank host with the name of an offline node has had its disk replaced.
    new_disks = [host for host in blank if host.name in offline]
    fitting = [host for host in blank if any(tags <= set(host.tags) for tags in wanted)]
    if new_disks or fitting:
        plan.start.append([*new_disks, *fitting][0])
        plan.hosts += not new_disks
    elif any(tags <= set(offered) for tags in wanted for offered in [(), *absent]):
        plan.hosts = max(plan.hosts, len(hosts)) + 1
    elif active >= min_nodes:
        plan.remove = [node.id for node in kept if node.state == "drained"]
    return plan


def plan_for_every_host(hosts: Sequence[HostView], view: ClusterView | None) -> HostPlan:
    """Decide as `make_plan` does, where the operator chooses the hosts and each gets a node.

    A drained node is not removed, since its host would get another.
    """
    plan, _ = _plan_for_disks(hosts, view)
    if view is not None:  # which has the names that are taken
        plan.start += [host for host in hosts if host.node is None][:1]
    return plan


def _plan_for_disks(hosts: Sequence[HostView], view: ClusterView | None) -> tuple[HostPlan, int]:
    """Start or release the nodes that exist. Also returns how many meta does not list yet."""
    plan, joining = HostPlan(), 0
    nodes = {node.id: node for node in view.nodes} if view else {}
    for host in (host for host in hosts if host.node):
        node = nodes.get(host.node or "")
        joining += node is None
        if node and not host.running and node.health == "online":
            plan.elsewhere.append(host)
        elif node and node.state == "removed" and not node.replicas:
            plan.release.append(host)
        elif not host.running:  # a removed node too, while a group still needs its replica
            plan.start.append(host)
    return plan, joining
