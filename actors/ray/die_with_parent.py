"""Runs the Python command line that follows, to be killed when the raylet that started it ends.

Left to themselves, Ray's agents spend a minute telling a dead head that their raylet has died, and
a worker that is still starting looks for the head nearly half as long.

This file runs as a script, without the installed packages.
"""

import ctypes
import os
import signal
import sys

ARGUMENTS = ["-I", "-S", __file__]  # to go between the interpreter and its own arguments

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != int(os.environ["RAY_RAYLET_PID"]):
        sys.exit("the raylet has ended")
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
