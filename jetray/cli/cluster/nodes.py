"""`jetray node`: list, drain, resume and remove nodes.

Meta carries out each change, so it goes on if the command is interrupted.
"""

import asyncio
from collections.abc import Sequence

import click

from jetray.cli.cluster.stop import stop
from jetray.cli.tables import print_table
from jetray.cli.target import ApiSession, with_session
from jetray.protocol.api import operator_api
from jetray.protocol.api.operator_api import ClusterView, Move, NodeRequest, NodeView
from jetray.terminal import plain

POLL_S = 0.25


@click.group()
def node() -> None:
    """List, drain, stop and remove nodes. A NODE is a name, or an id from `jetray node list`."""


node.add_command(stop)


@node.command("list")
@with_session
async def list_nodes(session: ApiSession) -> None:
    """Show each node, and the moves that are under way."""
    view = await cluster_view(session)
    click.echo(plain(f"Meta is on {', '.join(view.meta)}, and led by {view.leader}."))
    headings = ["Node", "State", "Health", "Replicas", "Zone", "Tags", "Id"]
    print_table(headings, map(_row, view.nodes))
    print_moves(view.moves)
    if view.moving > len(view.moves):
        click.echo(f"and {view.moving - len(view.moves)} more")


@node.command()
@click.argument("name", metavar="NODE")
@click.option("--no-wait", is_flag=True, help="Return once the drain has started.")
@with_session
async def drain(session: ApiSession, name: str, no_wait: bool) -> None:
    """Move every replica off NODE, and place no more on it.

    The drain goes on if this command is interrupted. `jetray node resume` ends it.
    """
    draining = await session.request("$JETRAY.NODE.DRAIN", NodeView, NodeRequest(name))
    click.echo(plain(f"Draining {draining.name}."))
    if not no_wait:
        await _follow_drain(session, draining.id)


@node.command()
@click.argument("name", metavar="NODE")
@with_session
async def resume(session: ApiSession, name: str) -> None:
    """Let a draining, drained or removed NODE hold replicas again."""
    resumed = await session.request("$JETRAY.NODE.RESUME", NodeView, NodeRequest(name))
    click.echo(plain(f"{resumed.name} takes replicas again."))


@node.command()
@click.argument("name", metavar="NODE")
@click.option("--force", is_flag=True, help="Remove it even if data depends on it.")
@with_session
async def remove(session: ApiSession, name: str, force: bool) -> None:
    """Give up a NODE that will not return, and rebuild its replicas now.

    It is refused if the node has the last copy of anything, is needed for a quorum, or would leave
    a stream to acknowledge writes on fewer nodes than its replica count promises.
    """
    request = operator_api.RemoveNodeRequest(name, force)
    removed = await session.request("$JETRAY.NODE.REMOVE", NodeView, request)
    click.echo(plain(f"Removed {removed.name}. `jetray node list` shows what is being rebuilt."))


async def cluster_view(session: ApiSession) -> ClusterView:
    return await session.request("$JETRAY.CLUSTER.INFO", ClusterView)


def print_moves(moves: Sequence[Move], heading: str = "Moving") -> None:
    if moves:
        rows = ([m.asset, ", ".join(m.off), ", ".join(m.onto), m.status] for m in moves)
        print_table([heading, "From", "To", "Status"], rows)


async def _follow_drain(session: ApiSession, node_id: str) -> None:
    shown = ""
    while True:
        view = await cluster_view(session)
        (watched,) = (each for each in view.nodes if each.id == node_id)
        # Under `ray up`, a node is removed as soon as it is drained.
        if watched.state == "drained" or (watched.state == "removed" and not watched.replicas):
            click.echo(plain(f"{watched.name} is empty, and can be stopped."))
            return
        if watched.state != "draining":
            message = f"the drain was ended: {watched.name} is {watched.state}"
            raise click.ClickException(plain(message))
        moves = [move for move in view.moves if watched.name in move.off]
        progress = f"{watched.replicas} left"
        for move in sorted(moves, key=lambda each: not each.blocked)[:1]:
            progress += f"; {move.asset}{' is blocked' if move.blocked else ''}: {move.status}"
        if progress != shown:
            click.echo(plain(shown := progress))
        await asyncio.sleep(POLL_S)


def _row(view: NodeView) -> list[str]:
    tags = ", ".join(view.tags)
    return [view.name, view.state, view.health, str(view.replicas), view.zone, tags, view.id]
