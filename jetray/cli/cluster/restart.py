"""`jetray restart`: a rolling restart.

Unless it is forced, a node is stopped only while the others can carry on without it, and the next
only once it has caught up.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import click
from msgspec import Struct, json

from jetray import version
from jetray.actors.admin_client import AdminClient, ClusterAccess
from jetray.actors.status import ClusterStatus, NodeStatus, RaftGroupStatus
from jetray.cli.cluster.host_versions import HostVersions
from jetray.cli.target import Duration, Target, with_target
from jetray.link.directory import Endpoint
from jetray.meta.api.node_removal import summarize_reasons
from jetray.meta.api.nodes import NodeApi
from jetray.protocol.api import errors
from jetray.protocol.api.errors import ErrorBody
from jetray.protocol.api.operator_api import Move, MoveMemoryRequest
from jetray.terminal import plain

POLL_S = 0.5
EXPLAIN_S = 15.0  # between lines that say what is being waited for


@click.command()
@click.argument("nodes", nargs=-1)
@click.option("--wait", type=Duration(), default="10m", help="Time allowed for a node to catch up.")
@click.option("--force", is_flag=True, help="Go on even if a quorum or a memory stream is lost.")
@with_target
def restart(target: Target, nodes: tuple[str, ...], wait: float, force: bool) -> None:
    """Restart NODES, or all nodes, one at a time.

    A node's clients and leaderships move away first, and so does any stream or consumer whose only
    replica is in its memory. The new processes run the code that is installed now. It stops at the
    first node that does not come back. Run this on the head, or on the machine of `jetray up`.
    """
    if target.access is None:
        raise click.ClickException("run this on the cluster's head, or name its --data directory")
    hosts = HostVersions.of(target.access, click.get_current_context().params["data"])
    asyncio.run(rolling_restart(target.access, nodes, wait, force, hosts))


async def rolling_restart(
    access: ClusterAccess,
    names: Sequence[str],
    wait_s: float,
    force: bool,
    hosts: HostVersions | None = None,
) -> None:
    """Restart the named nodes, or all that are up, one at a time.

    With `hosts`, each node is switched to the version that its host has installed.
    """
    with AdminClient(access.credentials) as admin:
        await admin.require_same_version(access)
        cluster = await admin.cluster_status(access.nodes)
        if cluster is None:
            raise click.ClickException("no node of the cluster answers; is it running?")
        endpoints = {}
        for endpoint in access.nodes:
            if found := await admin.node_status(endpoint):
                endpoints[found.id] = endpoint
        silent = [node.name for node in cluster.nodes if node.up and node.id not in endpoints]
        if silent and not names:
            raise click.ClickException(
                plain(f"{silent[0]} is up, but does not answer this machine. Nothing was stopped")
            )
        chosen = _choose([node for node in cluster.nodes if node.id in endpoints], names)
        waiter = ClusterWaiter(admin, access, wait_s)
        for node in () if force else chosen:  # any refusal comes before anything is stopped
            if _alone_in_memory(node, cluster):
                await waiter.move_memory(node, dry_run=True)
        if hosts and not names:
            await asyncio.to_thread(_prepare_hosts, hosts, access.nodes, list(endpoints.values()))
        for index, node in enumerate(chosen):
            try:
                await _restart_node(node, endpoints[node.id], admin, waiter, force, hosts)
            except click.ClickException as error:
                left = plain(", ".join(each.name for each in chosen[index + 1 :]))
                rest = f". Not restarted: {left}" if left else ""
                raise click.ClickException(error.message + rest) from None
        if not names:
            _check_all(await waiter.until(lambda _: None), version.running() if hosts else None)
        click.echo("Done")


def _choose(up: Sequence[NodeStatus], names: Sequence[str]) -> list[NodeStatus]:
    """Return the nodes to restart. One that is not ready comes first, as the others need it."""
    if unknown := [name for name in names if not any(name in (n.name, n.id) for n in up)]:
        raise click.ClickException(f"no node named {unknown[0]} is up")
    chosen = [each for each in up if not names or {each.name, each.id} & set(names)]
    return sorted(chosen, key=lambda node: node.ready)


def _check_all(cluster: ClusterStatus, expected: str | None) -> None:
    """Name the nodes that are down, and fail if one runs another version than `expected`."""
    for node in (each for each in cluster.nodes if each.state != "removed"):
        if not node.up:
            click.echo(plain(f"{node.name} is down, and was not restarted"))
        elif expected and node.version != expected:
            advice = f"`jetray restart {node.name}` switches it to what its host has installed"
            raise click.ClickException(plain(f"{node.name} runs jetray {node.version}; {advice}"))


def _prepare_hosts(hosts: HostVersions, known: Sequence[Endpoint], up: Sequence[Endpoint]) -> None:
    """Require the head's version on each host whose node is up, and activate it on the others."""
    own = version.running()
    for endpoint in up:
        if (installed := hosts.installed(endpoint.host)) != own:
            raise click.ClickException(
                plain(f"the host {endpoint.host} has jetray {installed} installed, and the head")
                + f" has {own}. Run `ray up` again. Nothing has been stopped"
            )
    for endpoint in (each for each in known if each not in up):
        with suppress(click.ClickException):  # a host that is off starts on what it has installed
            hosts.activate(endpoint.host)


async def _restart_node(
    node: NodeStatus,
    endpoint: Endpoint,
    admin: AdminClient,
    waiter: "ClusterWaiter",
    force: bool,
    hosts: HostVersions | None,
) -> None:
    click.echo(f"Restarting {plain(node.name)}")
    if not force:
        await waiter.until(partial(why_needed, node), moving_off=node)
    elif last_copies := _last_in_memory(node, await waiter.until(lambda _: None)):
        click.echo(plain(f"This empties {summarize_reasons(last_copies)}"))
    installed = await asyncio.to_thread(hosts.activate, endpoint.host) if hosts else None
    await admin.stop(endpoint, graceful=True, restart=True)
    cluster = await waiter.until(partial(why_not_back, node, force))
    [runs] = [each.version for each in cluster.nodes if each.id == node.id]
    if installed and runs != installed:
        raise click.ClickException(
            plain(f"{node.name} came back on jetray {runs}, although its host has {installed}")
        )
    click.echo(plain(f"{node.name} is back, on jetray {runs}"))


class _Moves(Struct):
    """Meta's answer to `NODE.MOVE_MEMORY`."""

    moves: list[Move] = []
    error: ErrorBody | None = None


class ClusterWaiter:
    """Polls the cluster's status until a condition holds, and says what it is waiting for."""

    def __init__(self, admin: AdminClient, access: ClusterAccess, wait_s: float) -> None:
        self._admin = admin
        self._nodes = access.nodes
        self._wait_s = wait_s

    async def until(
        self, obstacle: Callable[[ClusterStatus], str | None], moving_off: NodeStatus | None = None
    ) -> ClusterStatus:
        """Wait until `obstacle` returns no reason to wait, and return the status at that time.

        Meanwhile, whatever only the memory of `moving_off` holds is moved to other nodes.
        """
        deadline_s = time.monotonic() + self._wait_s
        explain_s = time.monotonic() + EXPLAIN_S
        while True:
            cluster = await self._admin.cluster_status(self._nodes)
            why = obstacle(cluster) if cluster else "no node answers"
            if cluster and not why:
                return cluster
            if time.monotonic() > deadline_s:
                raise click.ClickException(plain(f"gave up after {self._wait_s:g} s: {why}"))
            if time.monotonic() > explain_s:
                explain_s += EXPLAIN_S
                click.echo(plain(f"Waiting, since {why}"))
            if cluster and moving_off and _alone_in_memory(moving_off, cluster):
                await self.move_memory(moving_off, dry_run=False)
            await asyncio.sleep(POLL_S)

    async def move_memory(self, node: NodeStatus, dry_run: bool) -> None:
        """Ask meta to move what only this node's memory holds. `until` repeats the request."""
        body = json.encode(MoveMemoryRequest(node.id, dry_run))
        text = await self._admin.request_meta(self._nodes, NodeApi.move_memory.action, body)
        answer = json.decode(text, type=_Moves) if text else _Moves()
        if answer.error and answer.error.err_code == errors.CLUSTER_NO_PEERS.err_code:
            raise click.ClickException(
                plain(f"{node.name} was not restarted, since {answer.error.description}.")
                + " Add a node or a replica, or pass --force to lose them"
            )
        for move in () if dry_run else answer.moves:
            click.echo(plain(f"Moving {move.asset}, which is in memory, to {move.onto[0]}"))


def why_needed(node: NodeStatus, cluster: ClusterStatus) -> str | None:
    """Return why a node cannot be stopped now, or None if it can.

    A Raft group of one or two on disk can never spare a node, so it is allowed to pause.
    """
    if last_copies := _last_in_memory(node, cluster):
        names = summarize_reasons(last_copies)
        return f"the memory of {node.name} may have the last copy of {names}"
    for title, group in _held_by(node, cluster):
        others = [name for name in group.current_nodes if name != node.name]
        if len(group.replicas) > 2 and 2 * len(others) <= len(group.replicas):
            return f"{title} would lose its quorum without {node.name}"
    return None


def why_not_back(node: NodeStatus, force: bool, cluster: ClusterStatus) -> str | None:
    """Return why a restarted node is not yet back in service, or None if it is."""
    now = next((each for each in cluster.nodes if each.id == node.id), None)
    if now is None or now.incarnation <= node.incarnation or not (now.ready and now.spares_ready):
        return f"{node.name} has not started again"
    for title, group in () if force else _held_by(now, cluster):
        if now.name not in group.current_nodes:
            return f"{title} has not caught up on {now.name}"
    return None


def _last_in_memory(node: NodeStatus, cluster: ClusterStatus) -> list[str]:
    in_memory = ((title, group) for title, group in _held_by(node, cluster) if group.memory)
    return [title for title, group in in_memory if not group.has_copy_outside(node.name)]


def _alone_in_memory(node: NodeStatus, cluster: ClusterStatus) -> bool:
    return any(group.memory and len(group.replicas) == 1 for _, group in _held_by(node, cluster))


def _held_by(node: NodeStatus, cluster: ClusterStatus) -> list[tuple[str, RaftGroupStatus]]:
    """List the Raft groups that have a replica on the node, each with its name for the operator."""
    groups = [("meta", cluster.meta)] if cluster.meta else []
    for stream in cluster.streams:
        groups.append((f"stream {stream.name}", stream))
        groups += [(f"consumer {stream.name} > {each.name}", each) for each in stream.consumers]
    return [each for each in groups if any(peer.node == node.name for peer in each[1].replicas)]
