"""Shifts the wall clock of every Python process on a test host, and idles the autoscaler."""

import mmap
import signal
import sys
import time

with open("/tmp/clock", "rb") as _file:  # the shift, in nanoseconds
    _shift_ns = memoryview(mmap.mmap(_file.fileno(), 8, access=mmap.ACCESS_READ)).cast("q")
_true_ns = time.time_ns

time.time_ns = lambda: _true_ns() + _shift_ns[0]
time.time = lambda: time.time_ns() / 1e9

# The test starts Ray on each host itself, so the head's autoscaler has nothing to do.
if "jetray.actors.hosts.autoscaler" in sys.orig_argv:
    signal.pause()
