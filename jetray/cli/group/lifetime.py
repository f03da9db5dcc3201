"""`jetray group create` and `jetray group delete`."""

import asyncio
from contextlib import suppress
from typing import Any, Literal

import click

from jetray.cli.group.arguments import with_group_target
from jetray.cli.tables import counted
from jetray.cli.target import Duration, RequestFailed, RequestRefused, Target
from jetray.client.groups import Settings
from jetray.protocol.api.errors import CONSUMER_EXISTS
from jetray.terminal import plain


@click.command()
@with_group_target
@click.option("--key", required=True, help="The key: subject, header:NAME or tokens:2,3.")
@click.option(
    "--filter",
    "filters",
    multiple=True,
    metavar="SUBJECT",
    help="A subject to consume. Give it again for more.",
)
@click.option("--dead-letter", metavar="SUBJECT", help="Where failed messages are published.")
@click.option(
    "--on-dead",
    type=click.Choice(["continue", "hold"]),
    help="Whether a failed message's key goes on, or is parked."
    "  [default: continue with --dead-letter, or hold]",
)
@click.option(
    "--max-deliver",
    default=0,
    help="How often a message is delivered at most.  [default: 5 with --dead-letter, or no limit]",
)
@click.option(
    "--ack-wait", type=Duration(), default="30s", show_default=True, help="How long a lease lasts."
)
@click.option("--max-leases", default=1000, show_default=True, help="The most messages in flight.")
@click.option(
    "--state", is_flag=True, help="Keep a value for each key. This cannot be changed later."
)
def create(
    target: Target,
    names: str,
    key: str,
    filters: tuple[str, ...],
    dead_letter: str | None,
    on_dead: Literal["continue", "hold"] | None,
    max_deliver: int,
    ack_wait: float,
    max_leases: int,
    state: bool,
) -> None:
    """Create a group on a stream."""
    stream, name = names.split(".")
    settings = Settings(
        key=key,
        filters=filters,
        state=state,
        dead_letter=dead_letter,
        on_dead=on_dead,
        max_deliver=max_deliver,
        ack_wait_s=ack_wait,
        max_leases=max_leases,
    )
    with suppress(RequestRefused):  # nats-server does not answer, and would make a plain consumer
        asyncio.run(target.request(f"$JETRAY.GROUP.INFO.{names}", dict[str, Any]))
    subject, body = f"$JS.API.CONSUMER.CREATE.{names}", settings.request(stream, name)
    try:
        info = asyncio.run(target.request(subject, dict[str, Any], body))
    except RequestRefused as error:
        if error.message != CONSUMER_EXISTS.text:
            raise
        raise RequestRefused(
            f"{error.message}, with other settings. `nats consumer edit` changes most of them, but"
            " --key and --state are fixed when a group is created."
        ) from None
    waiting = counted(info["num_pending"], "message")
    click.echo(plain(f"Group {name} on {stream} has {waiting} waiting."))


@click.command()
@with_group_target
@click.option("--force", is_flag=True, help="Lose the outputs that wait, and do not wait for them.")
@click.option("--yes", is_flag=True, help="Do not ask before acting.")
def delete(target: Target, names: str, force: bool, yes: bool) -> None:
    """Delete a group, with its values. Its outputs must first reach their streams."""
    stream, name = names.split(".")
    if not yes:
        click.echo(_losses(target, names, force))
        click.confirm(plain(f"Delete group {name} on {stream}?"), abort=True)
    body = {"jetray_force": True} if force else None
    asyncio.run(target.request(f"$JS.API.CONSUMER.DELETE.{names}", dict[str, Any], body))
    click.echo(plain(f"Deleted group {name} on {stream}."))


def _losses(target: Target, names: str, force: bool) -> str:
    """Say what would go with a group."""
    try:
        info = asyncio.run(target.request(f"$JS.API.CONSUMER.INFO.{names}", dict[str, Any]))
    except RequestRefused:
        raise
    except RequestFailed as error:
        return f"The group does not say what it holds: {error.message}"
    counts = info.get("jetray", {})
    unfinished = counted(info["num_pending"] + info["num_ack_pending"], "unfinished message")
    text = f"The group has {unfinished}."
    if values := counts.get("values"):
        text += f" Its {counted(values, 'value')} will be lost."
    if outputs := counts.get("outputs_waiting"):
        fate = "will be lost" if force else "must be stored first"
        text += f" Its {counted(outputs, 'waiting output')} {fate}."
    return text
