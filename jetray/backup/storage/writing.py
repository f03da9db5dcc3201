"""Writes a backup's directory, whole or not at all.

A backup that is being replaced stays whole until the new one is. The step between the two is one
write, of the new summary under a name that ends in `PENDING_SUFFIX`; readers prefer that name. The
steps after it can each be repeated, and the next writer finishes them if this one does not.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from msgspec import json

from jetray.backup.format.compression import BadBackup
from jetray.backup.format.limits import CLEANUP_TIMEOUT_S
from jetray.backup.storage import names
from jetray.backup.storage.directory import BackupDirectory, BackupSummary, read_json
from jetray.backup.storage.location import Location, NewFile, StoreFailed


class BackupDraft:
    """A backup being written. Write the archive to `file`, and then call `finish`."""

    def __init__(self, file: NewFile, old: BackupDirectory | None) -> None:
        self.file = file
        self.summary = BackupSummary({}, {})
        self.old = old  # the backup that it will replace, if there is a readable one
        self.keeps_old = False

    def finish(self, summary: BackupSummary, keep_old: bool = False) -> None:
        """Set the summary. With `keep_old`, the old backup moves to `REPLACED_DIR` and stays."""
        self.summary, self.keeps_old = summary, keep_old


@asynccontextmanager
async def writing(
    path: Location, overwrite: bool, sources: Sequence[Location] = (), is_increment: bool = False
) -> AsyncIterator[BackupDraft]:
    """Yield a draft, and commit it to the directory if the block ends without an error."""
    if any(map(path.is_same, sources)):
        raise BadBackup(f"{path} is being read: write to another directory")
    if await path.entries([names.LISTING_FILE]):
        raise BadBackup(f"{path} holds a set of backups: write to another directory")
    summary_name, data_name = names.INCREMENT_FILES if is_increment else names.FULL_FILES
    async with path.lock():
        is_taken = bool(await path.entries([*names.PENDING_FILES, *names.ALL_FILES]))
        if is_taken and not overwrite:
            raise BadBackup(f"{path} already holds a backup: pass --force to replace it")
        await _finish_or_discard(path)
        old = None
        with suppress(BadBackup):
            old = await BackupDirectory.open(path)
        # An object appears whole, so with nothing to replace it can have its final name at once.
        if is_staged := is_taken or path.can_rename:
            summary_name, data_name = summary_name + names.PENDING_SUFFIX, names.NEW_DATA
        is_committing = False
        try:
            async with (path / data_name).create() as file:
                draft = BackupDraft(file, old)
                yield draft
            if draft.keeps_old:
                kept = list(await path.entries(names.ALL_FILES))
                await (path / names.TO_KEEP_FILE).write(json.encode(kept))
            draft.summary.data_checksum = file.checksum
            is_committing = True
            await (path / summary_name).write(json.format(json.encode(draft.summary)) + b"\n")
        except BaseException:
            # A summary whose write got no answer may yet appear, and would need its data.
            if path.can_rename or not is_committing:
                with suppress(StoreFailed, TimeoutError):  # the next writer tries again
                    async with asyncio.timeout(CLEANUP_TIMEOUT_S):
                        await (_finish_or_discard(path) if is_staged else path.delete([data_name]))
            raise
        try:
            if is_staged:
                await _finish_or_discard(path)
        except StoreFailed as error:
            raise StoreFailed(
                f"{error}. The new backup is whole, but only jetray can read it until the next"
                " --force gives its files their final names"
            ) from None


async def _finish_or_discard(path: Location) -> None:
    """Give a committed backup its final names, and delete the files of an uncommitted one."""
    found = await path.entries([*names.PENDING_FILES, names.NEW_DATA, names.TO_KEEP_FILE])
    for summary_name, data_name in (names.FULL_FILES, names.INCREMENT_FILES):
        if (pending := summary_name + names.PENDING_SUFFIX) in found:
            if entry := found.pop(names.TO_KEEP_FILE, None):
                await _keep(path, await read_json(path / names.TO_KEEP_FILE, entry, list[str]))
                await path.delete([names.TO_KEEP_FILE])
            if names.NEW_DATA in found:
                await path.delete(names.ALL_FILES)
                await (path / names.NEW_DATA).move(path / data_name)
            await (path / pending).move(path / summary_name)
    if names.TO_KEEP_FILE in found:
        await path.delete([names.TO_KEEP_FILE])
    if found or path.can_rename:
        await path.delete_leftovers()


async def _keep(path: Location, wanted: list[str]) -> None:
    """Move the replaced backup's files to `REPLACED_DIR`. Some may be there already."""
    kept, to_move = path / names.REPLACED_DIR, await path.entries(names.ALL_FILES)
    await kept.delete([name for name in names.ALL_FILES if name in to_move or name not in wanted])
    for name in reversed(to_move):
        await (path / name).move(kept / name)
