"""Decides whether a backup that `--force` replaces is still needed.

A backup is still needed unless the new one continues the same history of the same stream. It is
also needed if it is full and the new one is not, or if an increment beside it builds on it.
"""

import asyncio
from contextlib import suppress
from pathlib import PurePath

from msgspec import convert

from jetray.backup.format.archive import ArchivedStreamState
from jetray.backup.format.compression import BadBackup
from jetray.backup.storage.directory import BackupDirectory, BackupSummary
from jetray.backup.storage.location import Location
from jetray.backup.storage.names import INCREMENT_FILES, LISTING_FILE, PENDING_SUFFIX
from jetray.protocol.api.api_json import parse_time

_LOOKUPS_IN_FLIGHT = 16


def has_started_over(then: ArchivedStreamState, now: ArchivedStreamState) -> bool:
    """Whether a stream uses sequences again, as a memory stream does after a restart."""
    overlaps = now.messages and now.first_seq <= then.last_seq
    newer = overlaps and parse_time(now.first_ts) > parse_time(then.last_ts)
    return bool(newer) or now.last_seq < then.last_seq


async def why_still_needed(old: BackupDirectory, new: BackupSummary) -> str:
    """Why the new backup cannot take the old one's place. Empty if it can."""
    then, now = (convert(each.state, ArchivedStreamState) for each in (old.summary, new))
    if old.summary.config.get("name") != new.config.get("name"):
        return "it is of another stream"
    if then.messages:
        if old.summary.created and parse_time(old.summary.created) != parse_time(new.created):
            return "the stream has been created or restored since"
        if has_started_over(then, now):
            return "the stream has started over since"
    if new.increment and not old.summary.increment:
        return "it is a full backup, and the new one is not"
    dependent = await increment_of(old)
    return f"{dependent} is an increment of it" if dependent else ""


async def increment_of(base: BackupDirectory) -> Location | None:
    """An increment of this backup in a directory beside it, or in a set beside its set."""
    top, within = base.path.resolved(), PurePath()
    neighbours: list[str] = []
    with suppress(PermissionError):
        while top.name and await (top.parent / LISTING_FILE).is_file():
            top, within = top.parent, top.name / within
    with suppress(PermissionError):
        neighbours = await top.parent.subdirectories()
    for start in range(0, len(neighbours), _LOOKUPS_IN_FLIGHT):
        paths = [
            top.parent / name / within for name in neighbours[start : start + _LOOKUPS_IN_FLIGHT]
        ]
        for path, base_id in zip(paths, await asyncio.gather(*map(_base_id, paths)), strict=True):
            if base_id == base.id:
                return path
    return None


async def _base_id(path: Location) -> str | None:
    """The id of the backup that the increment in a directory builds on, if there is one."""
    with suppress(BadBackup, OSError):  # most are no backups, and some are other users'
        for name in INCREMENT_FILES[0], INCREMENT_FILES[0] + PENDING_SUFFIX:
            if await (path / name).is_file():
                increment = (await BackupDirectory.open(path)).summary.increment
                return increment.base if increment else None
    return None
