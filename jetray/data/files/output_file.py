"""Writes an export's file: whole or not at all, and readable only by its owner."""

import fcntl
import glob
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from jetray import files

_SUFFIX = ".partial"


@contextmanager
def output_file(path: Path, overwrite: bool) -> Iterator[BinaryIO]:
    """Yield a hidden file beside `path`, and rename it if the block ends without an error."""
    _check_replaceable(path, overwrite)
    final = Path(os.path.realpath(path)) if path.is_symlink() else path
    prefix = f".{final.name[:50]}."
    _remove_leftovers(final.parent, prefix)
    try:
        descriptor, name = tempfile.mkstemp(_SUFFIX, prefix, final.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        with open(descriptor, "wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file
            file.flush()
            files.sync_now(descriptor)
            _check_replaceable(path, overwrite)
            os.replace(name, final)
        files.sync_directory(final.parent)
    except OSError as error:
        if error.errno and not isinstance(error, ConnectionError | TimeoutError):
            error.filename = str(path)
        raise
    finally:
        Path(name).unlink(missing_ok=True)


def _check_replaceable(path: Path, overwrite: bool) -> None:
    if path.exists() and not path.is_file():
        raise FileExistsError(f"{path} is not a regular file")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists already: pass --force to replace it")


def _remove_leftovers(directory: Path, prefix: str) -> None:
    """Remove the hidden files of exports that were killed. A running export has locked its own."""
    for leftover in directory.glob(f"{glob.escape(prefix)}????????{_SUFFIX}"):
        with suppress(OSError):  # it may be another user's
            if leftover.is_file() and not files.is_locked(leftover):
                leftover.unlink()
