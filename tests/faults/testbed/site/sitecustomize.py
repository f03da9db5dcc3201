"""Shifts the wall clock of every Python process on a test host, by the nanoseconds in a file."""

import mmap
import time

with open("/tmp/clock", "rb") as _file:
    _shift_ns = memoryview(mmap.mmap(_file.fileno(), 8, access=mmap.ACCESS_READ)).cast("q")
_true_ns = time.time_ns

time.time_ns = lambda: _true_ns() + _shift_ns[0]
time.time = lambda: time.time_ns() / 1e9
