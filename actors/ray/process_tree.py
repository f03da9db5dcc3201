"""Finds and kills the descendants of this process.

Processes are found by descent, never by name, so no other Ray on the machine is touched.
"""

import ctypes
import sys
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def become_subreaper() -> None:
    """Make every descendant whose parent ends a child of this process, from now on."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def child_names() -> set[str]:
    """Return the program names of the living children, and reap the dead ones."""
    names = set()
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            if child.status() == psutil.STATUS_ZOMBIE:
                child.wait(0)
            else:
                names.add(child.name())
    return names


def any_descendant_is_working() -> bool:
    """Whether the main thread of any descendant is running, or waits for a core or a disk."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP):
                return True
    return False


def kill_descendants() -> None:
    while processes := psutil.Process().children(recursive=True):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=0.2)
