"""`jetray backup create`: back up one stream, or every stream as a set.

In a set, a stream that cannot be saved does not stop the others. The command fails at the end, and
names it.
"""

from collections.abc import Hashable
from contextlib import AsyncExitStack
from pathlib import Path

import click
from msgspec import Struct

from jetray.backup.client.client import BackupClient, BadBase, ServerRefused
from jetray.backup.format.compression import BadBackup
from jetray.backup.restore.outline import StreamOutline, in_backup_order
from jetray.backup.storage.directory import BackupDirectory, is_backup
from jetray.backup.storage.location import Location
from jetray.backup.storage.names import REPLACED_DIR
from jetray.backup.storage.replacing import why_still_needed
from jetray.backup.storage.sets import SetListing, account_directory, is_set, writing_set
from jetray.backup.storage.writing import writing
from jetray.cli.backup import options
from jetray.cli.backup.accounts import HOW_TO_REACH, ReachableAccounts
from jetray.cli.backup.output import FAILURES, describe_error, failure, progress_bar, run, say, warn
from jetray.cli.backup.reading import open_set
from jetray.cli.tables import counted
from jetray.cli.target import Target, with_target
from jetray.protocol.api.api_json import is_valid_name
from jetray.protocol.api.errors import STREAM_NOT_FOUND


@click.command()
@click.argument("arguments", nargs=-1, required=True, metavar="STREAM DIR")
@click.option("--all", "every", is_flag=True, help="Every stream, each into DIR/STREAM.")
@click.option("--account", help="Of this account only.")
@click.option(
    "--since",
    metavar="EARLIER_DIR",
    type=options.Directory(exists=True),
    help="Only what has changed since that backup or increment.",
)
@click.option("--consumers/--no-consumers", default=True, help="Include consumers.")
@options.force
@with_target
def create(
    target: Target,
    arguments: tuple[str, ...],
    every: bool,
    account: str | None,
    since: Location | None,
    consumers: bool,
    force: bool,
) -> None:
    """Back a stream up, as of one moment, while it goes on serving."""
    if len(arguments) != (1 if every else 2):
        raise click.UsageError("give a STREAM and a DIR, or --all and a DIR")
    path = options.Directory(exists=False).convert(arguments[-1], None, None)

    async def work() -> None:
        accounts = ReachableAccounts(target)
        if every or account:
            accounts = await ReachableAccounts.find(target)
        chosen = account or accounts.own
        accounts.check([chosen])
        saver = _Saver(accounts, consumers, force)
        if every:
            others = [] if account else _other_accounts(accounts)
            return await saver.save_all(chosen, others, path, since)
        if since and await is_set(since):
            raise BadBackup(f"{since} is a set of backups: pass --since {since / arguments[0]}")
        async with accounts.connect(chosen) as server:
            base = await BackupDirectory.open(since) if since else None
            await saver.save(server, arguments[0], path, base)

    run(work())


def _other_accounts(accounts: ReachableAccounts) -> list[str]:
    """Return the other accounts that have streams. Fails if this login cannot read them."""
    counts = accounts.stream_counts
    others = sorted(name for name, count in counts.items() if count and name != accounts.own)
    if others and accounts.target.access is None:
        raise failure(
            f"nothing was saved, since this login cannot read every account. {HOW_TO_REACH}."
            f" To save only its own, pass --account '{accounts.own}'. These would be left out:",
            [f"{name}: {counted(counts[name], 'stream')}" for name in others],
        )
    return others


class _Saver(Struct):
    """Saves the streams of one `create` command, and collects their failures."""

    accounts: ReachableAccounts
    consumers: bool
    force: bool
    saved: set[Hashable] = set()  # the identities of the directories
    failures: list[str] = []

    async def save(
        self, server: BackupClient, stream: str, path: Location, base: BackupDirectory | None
    ) -> None:
        if not is_valid_name(stream):
            raise BadBackup(f"{stream!r} is not a stream's name")
        async with writing(path, self.force, [base.path] if base else [], bool(base)) as draft:
            if base and draft.old and draft.old.id in base.lineage:
                raise BadBackup(f"{base.path} builds on {path}: write to another directory")
            with progress_bar(f"Backing up {stream}", None) as show:
                summary = await server.back_up(
                    stream, draft, base, self.consumers, lambda n, of: show(completed=n, total=of)
                )
            reason = await why_still_needed(draft.old, summary) if draft.old else ""
            draft.finish(summary, keep_old=bool(reason))
        count = counted(summary.state["messages"], "message")
        what = (
            f"an increment of {stream}, which has {count} in all" if base else f"{stream}, {count}"
        )
        say(f"{path}: {what}, up to sequence {summary.state['last_seq']}")
        if reason:
            warn(f"the earlier backup is kept in {path / REPLACED_DIR}, because {reason}")

    async def save_all(
        self, first: str, others: list[str], root: Location, since: Location | None
    ) -> None:
        """Save the first account's streams in `root`, and each other's in a set within it."""
        if since and not await is_set(since):
            raise BadBackup(f"{since} is not a set of backups, as `create --all` makes")
        if since and root.is_same(since):
            raise BadBackup(f"{root} is being read: write to another directory")
        places = {first: Path()} | {name: Path(account_directory(name)) for name in others}
        streams = {}
        for account in places:
            async with self.accounts.connect(account) as server:
                streams[account] = await server.stream_names()
        if not any(streams.values()):
            whose = f"account {first}" if first else "this login's account"
            raise BadBackup(f"nothing was saved, since {whose} has no streams")
        async with AsyncExitStack() as sets:
            for account, place in places.items():
                path, earlier, names = root / place, since and since / place, streams[account]
                finish = await sets.enter_async_context(writing_set(path, names, self.force))
                async with self.accounts.connect(account) as server:
                    saved, missing = await self._save_account(server, names, path, earlier)
                finish(SetListing(saved, others if account == first else [], missing))
        await open_set(root)  # which names the backups of streams that are gone
        if self.failures:
            count = counted(len(self.failures), "stream")
            raise failure(f"{count} could not be saved; all others were", self.failures)

    async def _save_account(
        self, server: BackupClient, streams: list[str], root: Location, since: Location | None
    ) -> tuple[list[str], list[str]]:
        """Save an account's streams. Return those that the set now has, and those that it lacks."""
        listed, missing = list[str](), list[str]()

        async def failed(stream: str, error: Exception) -> None:
            title, path = self.accounts.title(server.account, stream), root / stream
            if isinstance(error, ServerRefused) and error.code == STREAM_NOT_FOUND.err_code:
                return warn(f"{title} has been deleted meanwhile")
            has_earlier = _fits(root, stream) and await is_backup(path) and not self._has(path)
            (listed if has_earlier else missing).append(stream)
            earlier = "; its earlier backup stays" if has_earlier else ""
            self.failures.append(f"{title}: {describe_error(error)}{earlier}")

        outlines = []
        for stream in streams:
            try:
                outlines.append(StreamOutline.of((await server.info(stream))["config"]))
            except FAILURES as error:
                await failed(stream, error)
        targets, saved = await server.output_targets(), list[str]()
        for stream in in_backup_order(outlines, targets):
            try:
                await self._save_member(server, stream, root, since)
                head = await (await BackupDirectory.open(root / stream)).head()
            except FAILURES as error:
                await failed(stream, error)
            else:
                for target in filter(saved.__contains__, head.targets):
                    self._report_early(server, target, stream, target in targets.get(stream, ()))
                saved.append(stream)
        return sorted(listed + saved), missing

    def _report_early(self, server: BackupClient, target: str, source: str, known: bool) -> None:
        """Report a stream that was saved before one whose groups send it outputs."""
        title = self.accounts.title(server.account, target)
        problem = f"{title}: its backup may lack outputs that came from {source} meanwhile"
        if known:
            warn(f"{problem}, since outputs go round in a cycle. Pause a group in it first")
        else:
            self.failures.append(f"{problem}, since the first came only then. Run this again")

    async def _save_member(
        self, server: BackupClient, stream: str, root: Location, since: Location | None
    ) -> None:
        """Save one stream of a set: as an increment if the earlier set allows, or else whole."""
        if not _fits(root, stream):
            raise BadBackup("its name is not a valid directory name: back it up by itself")
        path = root / stream
        if self._has(path):  # as where file names ignore letter case
            raise BadBackup(f"{path} is also another stream's directory: back it up by itself")
        try:
            base = await _base(since, stream) if since else None
            await self.save(server, stream, path, base)
        except BadBase as error:
            warn(f"a full backup of {stream} follows, because {error.reason}")
            await self.save(server, stream, path, None)
        self.saved.add(path.identity())

    def _has(self, path: Location) -> bool:
        return path.identity() in self.saved


async def _base(since: Location, stream: str) -> BackupDirectory:
    if not since.allows(stream):
        raise BadBase(f"{since} cannot hold a directory of that name")
    try:
        return await BackupDirectory.open(since / stream)
    except BadBackup as error:
        exists = await since.entries([stream])
        raise BadBase(str(error) if exists else f"there is no {since / stream}") from None


def _fits(root: Location, stream: str) -> bool:
    """Whether the name is one that a directory within a set can have."""
    return is_valid_name(stream) and root.allows(stream)
