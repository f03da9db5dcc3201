"""`jetray rebalance`: ask meta for rounds of moves until replicas and leaders are even.

Moves that are not blocked end before the next round is asked for.
"""

import asyncio

import click

from jetray.cli.cluster.nodes import POLL_S, cluster_view, print_moves
from jetray.cli.target import ApiSession, with_session
from jetray.protocol.api.operator_api import RebalanceRequest, RebalanceResponse
from jetray.terminal import plain


@click.command()
@click.option("--dry-run", is_flag=True, help="Show the first round of moves, and make none.")
@with_session
async def rebalance(session: ApiSession, dry_run: bool) -> None:
    """Even out replicas over nodes and zones, and then leaders."""
    while True:
        request = RebalanceRequest(dry_run)
        outcome = await session.request("$JETRAY.CLUSTER.REBALANCE", RebalanceResponse, request)
        print_moves(outcome.moves, "Replica of")
        print_moves(outcome.leaders, "Leader of")
        if failed := sum(move.blocked for move in outcome.leaders):
            raise click.ClickException(f"{failed} of the leaders could not be moved")
        if not (outcome.moving or outcome.moves or (dry_run and outcome.leaders)):
            click.echo("Replicas and leaders are as even as they can be.")
            return
        if dry_run:
            click.echo("Other moves must end first." if outcome.moving else "Nothing was moved.")
            return
        await _wait_for_moves(session)


async def _wait_for_moves(session: ApiSession) -> None:
    shown = ""
    while True:
        await asyncio.sleep(POLL_S)
        moves = [move for move in (await cluster_view(session)).moves if not move.blocked]
        if not moves:
            return
        progress = f"{len(moves)} moving; {moves[0].asset}: {moves[0].status}"
        if progress != shown:
            click.echo(plain(shown := progress))
