"""Bounds the log files that Ray leaves behind for a pool's ended workers.

Each worker locks an empty file, named by its Ray worker id, in its pool's folder in Ray's session
directory. A file that is not locked thus stands for an ended worker of that pool on this machine.
"""

import fcntl
import hashlib
import logging
import os
from contextlib import suppress
from pathlib import Path

from jetray.actors.ray import compat
from jetray.workers.pools.limits import ENDED_WORKERS_WITH_LOGS

_log = logging.getLogger(__name__)


def register(session: Path, pool: str, worker_id: str) -> int | None:
    """Record a worker of a pool, and delete the logs of all but the last few that have ended.

    The worker counts as running until the returned descriptor is closed.
    """
    folder = session / f"jetray-pool-{hashlib.sha256(os.fsencode(pool)).hexdigest()[:16]}"
    try:
        folder.mkdir(0o700, exist_ok=True)
        for record in _ended(folder)[:-ENDED_WORKERS_WITH_LOGS]:
            for path in (*compat.worker_log_files(session, record.name), record):
                path.unlink(missing_ok=True)
        descriptor = os.open(folder / worker_id, os.O_WRONLY | os.O_CREAT, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    except OSError as error:
        _log.warning("Ray's logs of ended workers cannot be deleted: %s", error)
        return None
    return descriptor


def _ended(folder: Path) -> list[Path]:
    """List the records of ended workers, in the order in which they were found to have ended."""
    found_ns = {}
    for record in folder.iterdir():
        with suppress(BlockingIOError, FileNotFoundError), record.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if not os.fstat(file.fileno()).st_size:
                file.truncate(1)  # which sets its time, and needs no room on the disk
            found_ns[record] = os.fstat(file.fileno()).st_mtime_ns
    return sorted(found_ns, key=found_ns.__getitem__)
