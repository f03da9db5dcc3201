"""`jetray restart`: one node at a time, and only while the others can carry on without it."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial

import click

from jetray.actors.console import Access, Console
from jetray.actors.status import ClusterStatus, GroupStatus, NodeStatus
from jetray.cli.tables import plain
from jetray.cli.target import Duration, Target, with_target

POLL_S = 0.5
CURRENT_ENTRIES = 100  # a replica under load is always a few behind


@click.command()
@click.argument("nodes", nargs=-1)
@click.option("--wait", type=Duration(), default="10m", help="For each node to catch up.")
@click.option("--force", is_flag=True, help="Go on even if a stream would lose its quorum.")
@with_target
def restart(target: Target, nodes: tuple[str, ...], wait: float, force: bool) -> None:
    """Restart NODES, or all, in turn: clients and leaderships move away first.

    The new processes run the code that is installed now. Run it on the head, or beside `jetray up`.
    """
    if target.access is None:
        raise click.ClickException("run this on the cluster's head, or name its --data directory")
    asyncio.run(roll(target.access, nodes, wait, force))


async def roll(access: Access, names: Sequence[str], wait_s: float, force: bool) -> None:
    with Console(access.credentials) as console:

        async def until(obstacle: Callable[[ClusterStatus], str | None]) -> ClusterStatus:
            deadline_s = time.monotonic() + wait_s
            while True:
                cluster = await console.cluster_status(access.nodes)
                why = obstacle(cluster) if cluster else "no node answers"
                if cluster and not why:
                    return cluster
                if time.monotonic() > deadline_s:
                    raise click.ClickException(plain(f"gave up after {wait_s:g} s: {why}"))
                await asyncio.sleep(POLL_S)

        cluster = await console.cluster_status(access.nodes)
        if cluster is None:
            raise click.ClickException("no node of the cluster answers; is it running?")
        endpoints = {}
        for endpoint in access.nodes:
            if found := await console.node_status(endpoint):
                endpoints[found.id] = endpoint
        up = [node for node in cluster.nodes if node.id in endpoints]
        if unknown := [name for name in names if not any(name in (n.name, n.id) for n in up)]:
            raise click.ClickException(f"no node named {unknown[0]} is up")
        for node in [each for each in up if not names or {each.name, each.id} & set(names)]:
            click.echo(f"Restarting {plain(node.name)}")
            if not force:
                await until(partial(needed_by, node))
            await console.stop(endpoints[node.id], gently=True, again=True)
            await until(partial(not_back, node, force))
        click.echo("Done")


def needed_by(node: NodeStatus, cluster: ClusterStatus) -> str | None:
    """Why a node cannot be spared. Groups of one or two never can, so waiting would not help."""
    for group in cluster.groups:
        if len(group.replicas) > 2 and any(peer.node == node.name for peer in group.replicas):
            others = [name for name in _current(group) if name != node.name]
            if 2 * len(others) <= len(group.replicas):
                return f"{group.name} would lose its quorum without {node.name}"
    return None


def not_back(node: NodeStatus, force: bool, cluster: ClusterStatus) -> str | None:
    now = next((each for each in cluster.nodes if each.id == node.id), None)
    if now is None or now.life <= node.life or not (now.ready and now.warm):
        return f"{node.name} has not started again"
    for group in () if force else cluster.groups:
        if now.name in {peer.node for peer in group.replicas}.difference(_current(group)):
            return f"{group.name} has not caught up on {now.name}"
    return None


def _current(group: GroupStatus) -> list[str]:
    return [
        peer.node
        for peer in group.replicas
        if peer.whole and peer.lag is not None and peer.lag <= CURRENT_ENTRIES
    ]
