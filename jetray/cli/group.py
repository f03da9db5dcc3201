"""`jetray group`: create and inspect message groups, and release or skip parked keys."""

import functools
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any

import click

from jetray.cli.tables import counted, print_table
from jetray.cli.target import ApiSession, Duration, RequestRefused, with_session
from jetray.protocol.api import group_api
from jetray.protocol.api.api_json import is_valid_name
from jetray.protocol.api.consumer_api import DEAD_LETTER
from jetray.protocol.api.errors import CONSUMER_NOT_FOUND, STREAM_NOT_FOUND
from jetray.protocol.api.group_api import KeyRequest, KeysPage, ReplayRequest, ReplayResponse
from jetray.terminal import plain


@click.group()
def group() -> None:
    """Message groups: each key's messages in order, over any number of members."""


def _valid_name(context: click.Context, parameter: click.Parameter, value: str) -> str:
    if not is_valid_name(value):
        raise click.BadParameter("a name has no spaces, and none of . * > / \\")
    return value


def _with_group_session(command: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Add the STREAM and GROUP arguments, and pass the command a session and `STREAM.GROUP`."""

    @click.argument("stream", callback=_valid_name)
    @click.argument("name", metavar="GROUP", callback=_valid_name)
    @with_session
    @functools.wraps(command)
    async def run(session: ApiSession, stream: str, name: str, **options: Any) -> None:
        try:
            await command(session, f"{stream}.{name}", **options)
        except RequestRefused as error:
            if error.message in (STREAM_NOT_FOUND.text, CONSUMER_NOT_FOUND.text):
                raise RequestRefused(f"group {stream}.{name}: {error.message}") from None
            raise

    return run


@group.command()
@_with_group_session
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
async def create(
    session: ApiSession,
    names: str,
    key: str,
    filters: tuple[str, ...],
    dead_letter: str | None,
    on_dead: str | None,
    max_deliver: int,
    ack_wait: float,
    max_leases: int,
) -> None:
    """Create a group on a stream."""
    stream, name = names.split(".")
    settings = {group_api.KEY: key, DEAD_LETTER: dead_letter, group_api.ON_DEAD: on_dead}
    config = {
        "durable_name": name,
        "ack_policy": "explicit",
        "ack_wait": round(ack_wait * 1e9),
        "max_deliver": max_deliver,
        "max_ack_pending": max_leases,
        "filter_subjects": filters,
        "metadata": {setting: value for setting, value in settings.items() if value is not None},
    }
    request = {"stream_name": stream, "config": config, "action": "create"}
    info = await session.request(f"$JS.API.CONSUMER.CREATE.{names}", dict[str, Any], request)
    waiting = counted(info["num_pending"], "message")
    click.echo(plain(f"Group {name} on {stream} has {waiting} waiting."))


@group.command()
@_with_group_session
async def members(session: ApiSession, names: str) -> None:
    """List the members that hold leases or are asking for work."""
    info = await session.request(f"$JETRAY.GROUP.INFO.{names}", group_api.GroupInfo)
    click.echo(
        f"Keys: {info.ready_keys:,} ready, {info.leased_keys:,} leased, {info.delayed_keys:,}"
        f" delayed, {info.parked_keys:,} parked. Messages waiting: {info.waiting_messages:,}."
    )
    if info.keyless_messages:
        click.echo(f"Messages with no key, which run in no order: {info.keyless_messages:,}.")
    rows = [(m.name, f"{m.leases:,}", f"{m.requested_messages:,}") for m in info.members]
    print_table(["Member", "Leases", "Asking for"], rows)


@group.command()
@_with_group_session
@click.option("--key", default="", help="Only this key, written as the list shows it.")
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
        )
        for each in page.keys
    ]
    click.echo(f"{len(rows):,} of {counted(page.total, 'key')}")
    print_table(["Key", "State", "Depth", "Age", "Sequence", "Tries", "Holder", "Why"], rows)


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


@group.command()
@_with_group_session
@click.argument("key", default="")
@_sequence_option
async def release(session: ApiSession, names: str, key: str, sequence: int) -> None:
    """Try a parked key's failed message again."""
    message = await _unpark(session, f"$JETRAY.GROUP.RELEASE.{names}", key, sequence)
    click.echo(f"Released {message}.")


@group.command()
@_with_group_session
@click.argument("key", default="")
@_sequence_option
async def skip(session: ApiSession, names: str, key: str, sequence: int) -> None:
    """Give up on a parked key's failed message, and go on with the next."""
    message = await _unpark(session, f"$JETRAY.GROUP.SKIP.{names}", key, sequence)
    click.echo(f"Skipped {message}.")


@group.command()
@_with_group_session
@click.option("--key", default="", help="Replay only the dead letters of this key.")
@click.option("--republish", is_flag=True, help="Store them as new messages, for every consumer.")
async def replay(session: ApiSession, names: str, key: str, republish: bool) -> None:
    """Deliver a consumer's dead letters to it again. Each is deleted once it is acked."""
    done, count, skipped = ReplayResponse(0, 1, 0), 0, 0
    try:
        while done.next_seq:
            request = ReplayRequest(key, done.next_seq, done.upto_seq, republish)
            done = await session.request(f"$JETRAY.GROUP.REPLAY.{names}", ReplayResponse, request)
            count, skipped = count + done.replayed, skipped + done.skipped
    except click.ClickException as error:
        # A request to republish moves messages one by one, so it may be refused partway.
        partway = republish and DEAD_LETTER not in error.message
        if isinstance(error, RequestRefused) and not (count or partway):
            raise
        advice = "Some may have been replayed already. Running this again is safe."
        raise click.ClickException(f"{error.message}\n{advice}") from None
    click.echo(f"Dead letters {'republished' if republish else 'queued for delivery'}: {count:,}.")
    if skipped:
        raise click.ClickException(
            f"Dead letters left in their stream: {skipped:,}. The consumer has their messages"
            " unfinished, or its filter leaves them out, or their sequences are not from this"
            " stream as it is now. Try again later, or use --republish."
        )
