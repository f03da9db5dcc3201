"""The group commands that list members and keys, and release or skip parked keys."""

from datetime import timedelta

import click

from jetray.cli.group.arguments import with_group_session
from jetray.cli.group.display import shortened
from jetray.cli.tables import counted, print_table
from jetray.cli.target import ApiSession
from jetray.protocol.api import group_api
from jetray.protocol.api.group_api import KeyRequest, KeysPage
from jetray.terminal import plain


@click.command()
@with_group_session
async def members(session: ApiSession, names: str) -> None:
    """List the members that hold leases or are asking for work."""
    info = await session.request(f"$JETRAY.GROUP.INFO.{names}", group_api.GroupInfo)
    click.echo(
        f"Keys: {info.ready_keys:,} ready, {info.leased_keys:,} leased, {info.delayed_keys:,}"
        f" delayed, {info.parked_keys:,} parked. Messages waiting: {info.waiting_messages:,}."
    )
    if info.keyless_messages:
        click.echo(f"Messages with no key, which run in no order: {info.keyless_messages:,}.")
    if info.values or info.outputs:
        click.echo(f"Values: {info.values:,}. Outputs waiting: {info.outputs:,}.")
    if info.paused:
        click.echo("The group is paused.")
    rows = [(m.name, f"{m.leases:,}", f"{m.requested_messages:,}") for m in info.members]
    print_table(["Member", "Leases", "Asking for"], rows)


@click.command()
@with_group_session
@click.option("--key", default="", help="Only this key, as the list shows it, with all its error.")
@click.option("--limit", type=click.IntRange(1, group_api.KEYS_PAGE), default=50, show_default=True)
@click.option("--offset", type=click.IntRange(min=0), default=0, help="How many keys to skip.")
async def keys(session: ApiSession, names: str, key: str, limit: int, offset: int) -> None:
    """List keys, parked ones first, and why they wait."""
    request = group_api.KeysRequest(key, offset, limit)
    page = await session.request(f"$JETRAY.GROUP.KEYS.{names}", KeysPage, request)
    rows = [
        (
            each.key or "(none)",
            each.state.replace("_", " "),
            f"{each.depth:,}",
            "" if each.age_ns is None else str(timedelta(seconds=each.age_ns // 10**9)),
            str(each.sequence),
            str(each.deliveries),
            each.holder,
            each.reason,
            each.error if key else shortened(each.error),
        )
        for each in page.keys
    ]
    click.echo(f"{len(rows):,} of {counted(page.total, 'key')}")
    headings = ["Key", "State", "Depth", "Age", "Sequence", "Tries", "Holder", "Why", "Error"]
    print_table(headings, rows)


_sequence_option = click.option(
    "--sequence",
    type=click.IntRange(0),
    default=0,
    help="Act only if KEY is parked at this sequence. Without KEY, act on this keyless message.",
)


async def _unpark(session: ApiSession, subject: str, key: str, sequence: int) -> str:
    """Release or skip a parked key's failed message, and return a description of that message."""
    if not key and not sequence:
        raise click.UsageError("Give a KEY, or --sequence for a message that has no key.")
    sequence = (await session.request(subject, dict, KeyRequest(key, sequence)))["sequence"]
    return plain(f"message {sequence} of key {key}" if key else f"keyless message {sequence}")


@click.command()
@with_group_session
@click.argument("key", default="")
@_sequence_option
async def release(session: ApiSession, names: str, key: str, sequence: int) -> None:
    """Try a parked key's failed message again."""
    message = await _unpark(session, f"$JETRAY.GROUP.RELEASE.{names}", key, sequence)
    click.echo(f"Released {message}.")


@click.command()
@with_group_session
@click.argument("key", default="")
@_sequence_option
async def skip(session: ApiSession, names: str, key: str, sequence: int) -> None:
    """Give up on a parked key's failed message, and go on with the next."""
    message = await _unpark(session, f"$JETRAY.GROUP.SKIP.{names}", key, sequence)
    click.echo(f"Skipped {message}.")
