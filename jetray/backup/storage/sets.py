"""A set of backups: a directory for each stream, a set for each other account, and their list.

A set is locked while it is written, and its listing is saved last. Until then an earlier listing
stays true, since each backup is replaced whole.
"""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from msgspec import Struct, field, json

from jetray.backup.format.compression import BadBackup
from jetray.backup.storage.directory import BackupChain, is_backup, read_json
from jetray.backup.storage.location import Location
from jetray.backup.storage.names import LISTING_FILE

_ACCOUNT = "account."  # no stream's name has a dot


class SetListing(Struct, omit_defaults=True):
    """The content of a set's `streams.json`."""

    streams: list[str] | None = field(name="streams")  # None until the first run has ended
    accounts: list[str] = field(name="accounts", default_factory=list)
    # Streams that could not be saved, and of which the set has no earlier backup.
    missing: list[str] = field(name="missing", default_factory=list)


Finish = Callable[[SetListing], None]


class BackupSet(Struct):
    """The backups in a set and in the sets of its other accounts, by paths relative to the set."""

    members: list[Path]
    missing: list[Path]
    unlisted: list[Path]  # backups from earlier runs, of streams or accounts that the last lacked

    @classmethod
    async def open(cls, root: Location) -> "BackupSet":
        found = await cls._read(root)
        if not found.members and not found.missing:
            raise BadBackup(f"{root} has no directory for any stream")
        return found

    @classmethod
    async def _read(cls, root: Location) -> "BackupSet":
        """Read a set. With no listing, as when `nats` has made it, each directory is a stream."""
        if await is_backup(root):
            raise BadBackup(f"{root} is the backup of one stream: leave out --all")
        found = set(await root.subdirectories())
        listing = SetListing(sorted(found))
        if entry := (await root.entries([LISTING_FILE])).get(LISTING_FILE):
            listing = await read_json(root / LISTING_FILE, entry, SetListing)
        if listing.streams is None:
            raise BadBackup(
                f"the backup into {root} was not finished: restore its streams one by one"
            )
        accounts = [account_directory(name) for name in listing.accounts]
        if absent := {*listing.streams, *accounts} - found:
            raise BadBackup(f"{root} lacks {min(absent)!r}, which was backed up into it")
        members, missing = list(map(Path, listing.streams)), list(map(Path, listing.missing))
        others = sorted(found - {*listing.streams, *accounts})
        unlisted = [Path(name) for name in others if await _holds_backups(root / name)]
        for name in accounts:
            inner = await cls._read(root / name)
            members += [name / each for each in inner.members]
            missing += [name / each for each in inner.missing]
            unlisted += [name / each for each in inner.unlisted]
        return cls(members, missing, unlisted)

    @property
    def has_other_accounts(self) -> bool:
        return any(len(member.parts) > 1 for member in self.members)


def account_directory(account: str) -> str:
    return _ACCOUNT + account


async def is_set(path: Location) -> bool:
    if await is_backup(path):
        return False
    if await path.entries([LISTING_FILE]):
        return True
    for name in await path.subdirectories():
        if await is_backup(path / name):
            return True
    return False


async def open_member(roots: Sequence[Location], member: Path) -> BackupChain:
    """A stream's backup in the last of these sets, with its bases back to a full backup."""
    return await BackupChain.open([root / member for root in roots], may_skip_earlier=True)


@asynccontextmanager
async def writing_set(root: Location, streams: list[str], overwrite: bool) -> AsyncIterator[Finish]:
    """Lock a set, and yield a function to which the block gives the listing to save at its end.

    An earlier listing stays until then. It remains true, since each backup is replaced whole.
    """
    async with root.lock():
        if await is_backup(root):
            raise BadBackup(f"{root} holds the backup of one stream: write to another directory")
        if not overwrite and await root.entries([LISTING_FILE, *streams]):
            raise BadBackup(f"{root} already holds backups: pass --force to replace them")
        if not (overwrite and await is_set(root)):
            await _write(root, SetListing(None))
        listings: list[SetListing] = []
        yield listings.append
        await _write(root, listings[-1])


async def _holds_backups(path: Location) -> bool:
    """Whether a directory is a backup or a set. False for one like `lost+found` that is closed."""
    with suppress(PermissionError):
        return await is_backup(path) or await (path / LISTING_FILE).is_file()
    return False


async def _write(root: Location, listing: SetListing) -> None:
    await (root / LISTING_FILE).write(json.encode(listing) + b"\n")
