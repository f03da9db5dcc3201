"""`jetray status`: show a cluster's nodes, actors, streams and leaders."""

import asyncio
from collections.abc import Iterable, Sequence

import click

from jetray.actors.admin_client import AdminClient
from jetray.actors.status import ActorStatus, ClusterStatus, NodeStatus, RaftGroupStatus
from jetray.cli.tables import counted, print_json, print_table
from jetray.cli.target import Target, with_target


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print everything, as JSON.")
@click.option("--consumers", is_flag=True, help="List each consumer too.")
@with_target
def status(target: Target, as_json: bool, consumers: bool) -> None:
    """Show nodes, actors, streams and leaders."""
    cluster = asyncio.run(fetch(target))
    if as_json:
        print_json(cluster)
    else:
        show(cluster, consumers)


async def fetch(target: Target) -> ClusterStatus:
    """Get the cluster's status: from a node actor if its data directory is here, else over NATS."""
    if target.access is None:
        return await target.request("$JETRAY.STATUS", ClusterStatus)
    with AdminClient(target.access.credentials) as admin:
        if cluster := await admin.cluster_status(target.access.nodes):
            return cluster
        await admin.require_same_version(target.access)
    raise click.ClickException("no node of the cluster answers; is it running?")


def show(cluster: ClusterStatus, consumers: bool) -> None:
    up = sum(node.up for node in cluster.nodes)
    leader = cluster.meta and cluster.meta.leader
    meta = f"meta is led by {leader}" if leader else "meta has no leader"
    click.echo(f"{up} of {len(cluster.nodes)} nodes are up; {meta}")
    headings = ["Node", "State", "Version", "Clients connect to", "Memory", "Storage", "Tags"]
    print_table(headings, map(_node_row, cluster.nodes), wrap=False)
    actors = ([node.name, *_actor_row(each)] for node in cluster.nodes for each in _actors(node))
    print_table(["Node", "Actor", "PID", "Holds"], actors)
    if not cluster.streams:
        click.echo("\nNo streams.")
        return
    streams = ([each.name, *_group_row(each), str(len(each.consumers))] for each in cluster.streams)
    print_table(["Stream", "Leader", "Replicas", "Consumers"], streams)
    listed = [
        [f"{stream.name} > {consumer.name}", *_group_row(consumer)]
        for stream in cluster.streams
        for consumer in stream.consumers
        if consumers or not consumer.healthy
    ]
    if listed:
        print_table(["Consumer", "Leader", "Replicas"], listed)


def _node_row(node: NodeStatus) -> Sequence[str]:
    state = "down" if not node.up else "up" if node.ready else "starting"
    if node.state in ("draining", "removed"):
        state += f", {node.state}"
    if node.auth_behind:
        state += ", has not applied the last reload"
    url = node.url and f"nats://{node.url}"
    usage = _usage(node, True), _usage(node, False)
    return [node.name, state, node.version, url, *usage, ", ".join(node.tags)]


def _usage(node: NodeStatus, in_memory: bool) -> str:
    """Say how much a node's memory streams, or its file streams, use of their limit."""
    if node.limits is None:
        return ""
    used, limit = (_size(each.of(in_memory)) for each in (node.used, node.limits))
    return f"{used} of {limit}{', full' if node.full.of(in_memory) else ''}"


def _size(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:,.1f} GiB" if size_bytes >> 30 else f"{size_bytes >> 20} MiB"


def _actors(node: NodeStatus) -> Iterable[ActorStatus]:
    order = ["node", "gateway", "meta", "stream", "consumer", "spare"]
    return sorted(node.actors, key=lambda actor: order.index(actor.kind))


def _actor_row(actor: ActorStatus) -> Sequence[str]:
    holds = ""
    if actor.unresponsive:
        holds = "does not answer"
    elif actor.gateway:
        holds = counted(actor.gateway.connections, "connection")
    elif actor.replicas:
        leading = sum(replica.is_leader for replica in actor.replicas)
        holds = f"{counted(len(actor.replicas), 'replica')}, {leading} leading"
    return [actor.kind, str(actor.pid), holds]


def _group_row(group: RaftGroupStatus) -> Sequence[str]:
    peers = []
    for peer in group.replicas:
        # A follower learns of the last commit with the next entry, so one behind is current.
        behind = f"{peer.lag} behind" if peer.lag and peer.lag > 1 else ""
        remark = peer.problem or (behind if peer.running else "down")
        peers.append(f"{peer.node} ({remark})" if remark else peer.node)
    changing = "" if group.membership_stable else "; changing"
    return [group.leader or "none", ", ".join(peers) + changing]
