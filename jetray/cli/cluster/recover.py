"""`jetray recover`: force a stream, or meta, to go on without a majority of its replicas.

The second request carries the id of the plan that the operator saw, so no other plan is run.
"""

import asyncio

import click

from jetray.cli.target import Target, with_target
from jetray.protocol.api.api_json import is_valid_name
from jetray.protocol.api.operator_api import RecoverRequest, RecoveryPlan
from jetray.terminal import plain


@click.command()
@click.argument("stream", required=False)
@click.option("--meta", is_flag=True, help="Recover the meta group, not a stream.")
@click.option("--yes", is_flag=True, help="Do not ask before acting.")
@with_target
def recover(target: Target, stream: str | None, meta: bool, yes: bool) -> None:
    """Force STREAM and its consumers to go on after losing a majority of their replicas.

    This can lose acknowledged messages. It says what may be lost, and asks, before it acts.
    """
    if meta == (stream is not None):
        raise click.UsageError("name one stream, or give --meta")
    if stream is not None and not is_valid_name(stream):
        raise click.UsageError(plain(f"no stream can be named '{stream}'"))
    subject = "$JETRAY.META.RECOVER" if meta else f"$JETRAY.STREAM.RECOVER.{stream}"
    plan = asyncio.run(target.request(subject, RecoveryPlan, RecoverRequest("")))
    for group in plan.groups:
        click.echo(plain(f"{group.asset} will go on from {group.survivor} alone."))
        if group.abandoned:
            click.echo(plain(f"  Its replicas on {', '.join(group.abandoned)} will be deleted."))
        click.echo(plain(f"  It may lose {group.may_lose}."))
    if not yes:
        click.confirm("Nothing is lost if you bring those nodes back instead. Go on?", abort=True)
    asyncio.run(target.request(subject, RecoveryPlan, RecoverRequest(plan.id)))
    click.echo("Recovery has begun. `jetray node list` shows what is being rebuilt.")
