"""Gives a process's free memory back to the system while the process is quiet.

Logs, caches and connections come and go, and the heap would stay as large as it has ever been.
"""

import asyncio
import gc
import sys
from time import thread_time

from jetray.actors import limits
from jetray.actors.resources.garbage import trim_heap


class IdleHeap:
    """Trims the heap after each quiet spell. A small heap has its cycles collected first."""

    def __init__(self) -> None:
        self._first_blocks = sys.getallocatedblocks()
        self._cpu_s = thread_time()
        self._wait_s = limits.QUIET_S

    def start(self) -> None:
        asyncio.get_running_loop().call_later(self._wait_s, self._on_timer)

    def _on_timer(self) -> None:
        self.check()
        self.start()

    def check(self) -> None:
        """Free memory if little CPU time has been used since the last check."""
        began_s = thread_time()
        if began_s - self._cpu_s < self._wait_s * limits.QUIET_CPU_SHARE:
            if sys.getallocatedblocks() - self._first_blocks < limits.QUIET_COLLECT_BLOCKS:
                gc.collect()
            trim_heap()
        self._cpu_s = thread_time()
        self._wait_s = max(limits.QUIET_S, (self._cpu_s - began_s) * limits.QUIET_PAUSE)
