"""Runs the Python command line that follows, to be killed when the raylet that started it ends.

Left to itself, Ray's agent spends a minute telling a dead head that its raylet has died, and a
worker that is still starting looks for the head nearly half as long.

This file runs as a script, without the installed packages.
"""

import ctypes
import os
import signal
import sys

ARGUMENTS = ["-I", "-S", __file__]  # to go between the interpreter and its own arguments

_PR_SET_PDEATHSIG = 1


def die_with(parent_pid: int) -> None:
    """Have Linux kill this process when its parent ends, and exit if it has ended already."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent_pid:
        sys.exit("the parent process has ended")


if __name__ == "__main__":
    die_with(int(os.environ["RAY_RAYLET_PID"]))
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
