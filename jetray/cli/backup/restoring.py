"""`jetray backup restore`: restore one stream, or every stream of a set.

Every stream of a set is checked before any is restored.
"""

import time
from collections.abc import Sequence

import click

from jetray.backup.client import preflight
from jetray.backup.client.client import BackupClient, ServerRefused
from jetray.backup.format.compression import BadBackup
from jetray.backup.restore.source import RestoreOptions, RestoreSource
from jetray.backup.storage.location import Location
from jetray.backup.storage.sets import open_member
from jetray.cli.backup import options
from jetray.cli.backup.accounts import ReachableAccounts, is_owner
from jetray.cli.backup.output import FAILURES, describe_error, failure, progress_bar, run, say, warn
from jetray.cli.backup.reading import BackupContents, check, keyed_counts, open_one, open_set
from jetray.cli.tables import counted
from jetray.cli.target import Duration, Target, with_target
from jetray.protocol.api.backup_api import RESTORE_NAME_IN_USE
from jetray.protocol.api.errors import STREAM_SUBJECT_OVERLAP

_ADVICE = {
    RESTORE_NAME_IN_USE.err_code: ": pass --name",
    STREAM_SUBJECT_OVERLAP.err_code: ": pass --subject",
}


@click.command()
@options.sources
@click.option("--all", "every", is_flag=True, help="Every stream that `create --all` saved.")
@click.option("--account", help="Into this account. Of a set of several, only its streams.")
@click.option("--skip-existing", is_flag=True, help="With --all, pass over streams that exist.")
@click.option("--name", help="Restore under this name, as a copy that acts on nothing else.")
@click.option("--active", is_flag=True, help="With --name, go on copying, pushing and publishing.")
@click.option("--subject", "subjects", multiple=True, help="Listen to these subjects instead.")
@click.option("--replicas", type=click.IntRange(1, 5), help="Restore with this many replicas.")
@click.option("--max-age", type=Duration(), help="Restore with this max_age; 0 is no limit.")
@click.option("--retention", type=click.Choice(["limits"]), help="Restore with this retention.")
@click.option("--skip-consumer", "skipped", multiple=True, metavar="NAME", help="Leave it out.")
@with_target
def restore(
    target: Target,
    directories: tuple[Location, ...],
    every: bool,
    account: str | None,
    skip_existing: bool,
    name: str | None,
    active: bool,
    subjects: tuple[str, ...],
    replicas: int | None,
    max_age: float | None,
    retention: str | None,
    skipped: tuple[str, ...],
) -> None:
    """Restore a backup, with its increments in order. The stream appears whole or not at all."""
    if every and (name or subjects or retention):
        raise click.UsageError("--name, --subject and --retention are for one stream, not --all")
    if skip_existing and not every:
        raise click.UsageError("--skip-existing is for --all")
    max_age_ns = None if max_age is None else round(max_age * 1e9)
    changes = RestoreOptions(name, subjects, replicas, retention, max_age_ns, skipped, active)
    if every:
        run(_restore_set(target, directories, account, changes, skip_existing))
    else:
        run(_restore_one(target, directories, account, changes))


async def _restore_one(
    target: Target, paths: Sequence[Location], account: str | None, changes: RestoreOptions
) -> None:
    backup = await open_one(paths, ", or pass --all")
    contents = await check(backup, changes.skipped_consumers)
    wanted = RestoreSource.of(backup, changes)
    wanted.check_messages_stay()
    _check_skipped(changes, [wanted])
    if changes.max_age_ns is None and _has_expired(wanted, contents):
        raise BadBackup(
            "every message is older than the stream's max_age, and would be deleted at once:"
            " pass --max-age, with 0 for no limit"
        )
    account = account or (backup.summary.account if is_owner(target) else "")
    accounts = await ReachableAccounts.find(target) if account else ReachableAccounts(target)
    accounts.check([account])
    title = accounts.title(account, wanted.outline.name)
    try:
        async with accounts.connect(account) as server:
            await _restore(server, wanted, contents, title)
    except ServerRefused as error:
        raise failure(f"{title}: {error}{_ADVICE.get(error.code, '')}") from None


async def _restore_set(
    target: Target,
    roots: Sequence[Location],
    account: str | None,
    changes: RestoreOptions,
    skip_taken: bool,
) -> None:
    """Checks every stream, and only then restores those that are not there yet."""
    found, accounts = await open_set(roots[-1]), await ReachableAccounts.find(target)
    wanted: dict[str, list[RestoreSource]] = {}
    contents: dict[tuple[str, str], BackupContents] = {}
    problems = []
    for member in found.members:
        try:
            backup = await open_member(roots, member)
            saved_from = backup.summary.account
            if found.has_other_accounts and account not in (None, saved_from):
                continue
            goes_back = found.has_other_accounts or is_owner(target)
            into = account or (saved_from if goes_back else "") or accounts.own
            read = await check(backup, changes.skipped_consumers)
            restoration = RestoreSource.of(backup, changes)
        except FAILURES as error:
            problems.append(f"{member}: {describe_error(error)}")
        else:
            contents[into, restoration.outline.name] = read
            wanted.setdefault(into, []).append(restoration)
    if not wanted and not problems and not found.missing:
        raise BadBackup(f"{roots[-1]} has no stream of account {account}")
    if not problems:
        _check_skipped(changes, [each for some in wanted.values() for each in some])
    accounts.check(sorted(wanted))

    plans = {}
    for into, restorations in wanted.items():
        async with accounts.connect(into) as server:
            plan = plans[into] = await preflight.plan(server, restorations, bool(accounts.own))
        taken = "it exists, and is not this backup's. Delete it, or pass --skip-existing"
        own = plan.problems + [f"{name}: {taken}" for name in plan.conflicting if not skip_taken]
        problems += [line if into == accounts.own else f"account {into}: {line}" for line in own]
    if problems:
        raise failure("nothing was restored", problems)

    for into, plan in plans.items():
        for name, messages in plan.restored.items():
            saved = contents[into, name].messages
            say(
                f"{accounts.title(into, name)} is there already, with"
                f" {counted(messages, 'message')}; the backup has {saved:,}"
            )
        for name in plan.conflicting:
            say(f"skipped {accounts.title(into, name)}, which exists")
        async with accounts.connect(into) as server:
            for each in plan.to_restore:
                title = accounts.title(into, each.outline.name)
                try:
                    await _restore(server, each, contents[into, each.outline.name], title)
                except FAILURES as error:
                    problems.append(f"{title}: {describe_error(error)}")
    again = ". Run this again to resume" if problems else ""
    problems += [f"{each}: it could not be saved, so the set lacks it" for each in found.missing]
    if problems:
        count = counted(len(problems), "stream")
        raise failure(f"{count} could not be restored; all others were{again}", problems)


async def _restore(
    server: BackupClient, wanted: RestoreSource, contents: BackupContents, title: str
) -> None:
    if wanted.head.keyed_states and not await server.is_jetray():
        raise ServerRefused(preflight.without_state(wanted))
    with progress_bar(f"Restoring {title}", wanted.backup.size_bytes) as show:
        state = (await server.restore(wanted, lambda size: show(advance=size)))["state"]
    messages, consumers = state["messages"], state["consumer_count"]
    if consumers < wanted.required_consumers:
        raise ServerRefused(
            f"it exists, but with {consumers} of {wanted.required_consumers} consumers"
        )
    parts = [counted(messages, "message"), *[counted(consumers, "consumer")] * bool(consumers)]
    say(f"restored {title}: {', '.join(parts + keyed_counts(wanted.head))}")
    if messages < contents.messages:
        gone = counted(contents.messages - messages, "message")
        warn(f"{title}: its age limits or its retention policy have already removed {gone}")
    for line in wanted.notes:
        warn(f"{title}: {line}")


def _check_skipped(changes: RestoreOptions, wanted: list[RestoreSource]) -> None:
    """Refuse an unknown `--skip-consumer`: a typo would let the unwanted consumer run."""
    for name in changes.skipped_consumers:
        if not any(name in each.backup.head.consumers for each in wanted):
            raise BadBackup(f"the backup has no consumer {name} to skip")


def _has_expired(wanted: RestoreSource, contents: BackupContents) -> bool:
    """Whether `max_age` would empty the stream. A message with a TTL of its own may outlive it."""
    stream = wanted.outline
    if not contents.messages or not stream.max_age or stream.allow_msg_ttl:
        return False
    return contents.newest_ns + stream.max_age < time.time_ns()
