"""Writes a backup's directory: whole or not at all, and readable only by its owner.

A backup that is being replaced stays whole until the new one is. The step between the two is one
rename, which gives the new summary a name that ends in `PENDING_SUFFIX`; readers prefer that name.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path

import aiofiles
from aiofiles.threadpool.binary import AsyncBufferedIOBase
from msgspec import json

from jetray import files
from jetray.backup.format.compression import BadBackup
from jetray.backup.storage import names
from jetray.backup.storage.directory import BackupDirectory, BackupSummary, is_backup

_NEW_SUMMARY = "summary.partial"
_LEFTOVERS = ("data*.partial", "summary*.partial")  # of a command that was killed

_private = partial(os.open, mode=0o600)


class BackupDraft:
    """A backup being written. Write the archive to `file`, and then call `finish`."""

    def __init__(self, file: AsyncBufferedIOBase, old: BackupDirectory | None) -> None:
        self.file = file
        self.summary = BackupSummary({}, {})
        self.old = old  # the backup that it will replace, if there is a readable one
        self.keeps_old = False

    def finish(self, summary: BackupSummary, keep_old: bool = False) -> None:
        """Set the summary. With `keep_old`, the old backup moves to `REPLACED_DIR` and stays."""
        self.summary, self.keeps_old = summary, keep_old


@asynccontextmanager
async def writing(
    path: Path, overwrite: bool, sources: Sequence[Path] = ()
) -> AsyncIterator[BackupDraft]:
    """Yield a draft, and commit it to the directory if the block ends without an error."""
    if path.exists() and any(map(path.samefile, sources)):
        raise BadBackup(f"{path} is being read: write to another directory")
    if (path / names.LISTING_FILE).exists():
        raise BadBackup(f"{path} holds a set of backups: write to another directory")
    with locked_directory(path):
        if not overwrite and (is_backup(path) or any((path / n).exists() for n in names.ALL_FILES)):
            raise BadBackup(f"{path} already holds a backup: pass --force to replace it")
        _finish_or_discard(path)
        old = None
        with suppress(BadBackup):
            old = await BackupDirectory.open(path)
        try:
            async with aiofiles.open(path / names.NEW_DATA, "wb", opener=_private) as file:
                draft = BackupDraft(file, old)
                yield draft
            async with aiofiles.open(path / _NEW_SUMMARY, "wb", opener=_private) as file:
                await file.write(json.format(json.encode(draft.summary)) + b"\n")
            await asyncio.to_thread(_sync, path / names.NEW_DATA)
            _commit(path, draft)  # not in a thread, where an interrupt would leave it running
        finally:
            _finish_or_discard(path)


@contextmanager
def locked_directory(path: Path) -> Iterator[None]:
    """Create a directory if need be, and lock it. If it is new and stays empty, it is removed."""
    is_new = not path.exists()
    files.make_directory(path.absolute())
    lock = files.lock_directory(path)
    try:
        yield
    finally:
        if is_new and not any(path.iterdir()):
            path.rmdir()
        os.close(lock)


def _commit(path: Path, draft: BackupDraft) -> None:
    kept = path / names.REPLACED_DIR
    if draft.keeps_old:
        files.make_directory(kept)
    _sync(path / _NEW_SUMMARY)
    files.sync_directory(path)
    summary_name, _ = names.INCREMENT_FILES if draft.summary.increment else names.FULL_FILES
    (path / _NEW_SUMMARY).replace(path / (summary_name + names.PENDING_SUFFIX))
    files.sync_directory(path)
    if draft.keeps_old:
        for name in names.ALL_FILES:
            (kept / name).unlink(missing_ok=True)
        for name in reversed(names.ALL_FILES):
            if (path / name).exists():
                (path / name).replace(kept / name)
        files.sync_directory(kept)


def _finish_or_discard(path: Path) -> None:
    """Give a committed backup its final names, and delete the files of an uncommitted one."""
    for summary_name, data_name in (names.FULL_FILES, names.INCREMENT_FILES):
        if (pending := path / (summary_name + names.PENDING_SUFFIX)).exists():
            if (path / names.NEW_DATA).exists():
                for name in names.ALL_FILES:
                    (path / name).unlink(missing_ok=True)
                files.sync_directory(path)
                (path / names.NEW_DATA).replace(path / data_name)
                files.sync_directory(path)
            pending.replace(path / summary_name)
            files.sync_directory(path)
    for pattern in _LEFTOVERS:
        for leftover in path.glob(pattern):
            leftover.unlink()


def _sync(path: Path) -> None:
    with path.open("rb+") as file:
        files.sync_now(file.fileno())
