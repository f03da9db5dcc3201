"""`jetray group outputs`: show a group's outbox, and resume or drop the outputs for one stream."""

import asyncio
from datetime import timedelta

import click

from jetray.cli.group.arguments import with_group_target
from jetray.cli.tables import counted, print_table
from jetray.cli.target import Target
from jetray.protocol.api.state_api import (
    TARGET_NOT_FOUND,
    OutboxInfo,
    TargetInfo,
    TargetRequest,
    TargetResponse,
)
from jetray.terminal import plain


@click.command()
@with_group_target
@click.option(
    "--resume",
    metavar="TARGET",
    help="Send the blocked outputs for this stream to the stream that has the name now.",
)
@click.option("--drop", metavar="TARGET", help="Give up the outputs that wait for this stream.")
@click.option("--first", is_flag=True, help="With --drop, give up only the oldest.")
@click.option("--yes", is_flag=True, help="Do not ask before dropping.")
def outputs(
    target: Target, names: str, resume: str | None, drop: str | None, first: bool, yes: bool
) -> None:
    """Show the outputs that wait for each stream and why, or resume or drop them."""
    if resume is not None and drop is not None:
        raise click.UsageError("Give --resume or --drop, and not both.")
    if first and drop is None:
        raise click.UsageError("--first goes with --drop.")
    if resume is not None:
        count = _decide(target, f"RESUME.{names}", TargetRequest(resume))
        resumed = f"Resumed {counted(count, 'output')} for stream {resume}."
        click.echo(plain(f"{resumed} Any that it had stored already may be stored twice."))
    elif drop is not None:
        if not yes:
            _confirm_drop(_targets(target, names), drop, first)
        count = _decide(target, f"DROP.{names}", TargetRequest(drop, first))
        click.echo(plain(f"Dropped {counted(count, 'output')} for stream {drop}."))
    else:
        _show(_targets(target, names))


def _targets(target: Target, names: str) -> list[TargetInfo]:
    return asyncio.run(target.request(f"$JETRAY.GROUP.OUTBOX.INFO.{names}", OutboxInfo)).targets


def _decide(target: Target, action: str, request: TargetRequest) -> int:
    subject = f"$JETRAY.GROUP.OUTBOX.{action}"
    return asyncio.run(target.request(subject, TargetResponse, request)).outputs


def _confirm_drop(targets: list[TargetInfo], stream: str, first: bool) -> None:
    found = next((each for each in targets if each.stream == stream), None)
    if found is None or not found.outputs:
        raise click.ClickException(plain(TARGET_NOT_FOUND.text.format(stream)))
    waiting = f"{counted(found.outputs, 'output')} for stream {stream}"
    click.echo(plain(f"The outbox has {waiting}: {found.reason or 'they are being stored'}."))
    which = "the oldest" if first else "all of them, and any that are committed meanwhile"
    click.confirm(f"A dropped output is lost for good. Drop {which}?", abort=True)


def _show(targets: list[TargetInfo]) -> None:
    click.echo(f"Outputs waiting: {sum(each.outputs for each in targets):,}.")
    rows = [
        (
            each.stream,
            f"{each.state}, full" if each.full else each.state,
            f"{each.outputs:,}",
            f"{each.bytes:,}",
            str(timedelta(seconds=each.age_ns // 10**9)) if each.outputs else "",
            each.reason,
        )
        for each in targets
    ]
    if rows:
        print_table(["Target", "State", "Outputs", "Bytes", "Oldest", "Why"], rows)
    if any(each.state == "blocked" for each in targets):
        click.echo(
            "\nBlocked outputs wait for you. --resume TARGET sends them, though some may then be"
            " stored twice. --drop TARGET gives them up."
        )
