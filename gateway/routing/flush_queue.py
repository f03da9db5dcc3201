"""Holds back what a loop turn sends, so that each receiver gets it in one piece.

Nothing waits for a timer: a buffer is flushed at the end of the turn in which it was filled.
"""

from collections.abc import Callable


class Buffer:
    """What has been gathered for one receiver."""

    def flush(self) -> None:
        """Send what has been gathered, which may be nothing."""
        raise NotImplementedError


class FlushQueue:
    """The buffers that wait for the end of the loop turn."""

    def __init__(self, schedule_flush: Callable[[], None]) -> None:
        self.buffers: list[Buffer] = []
        self._schedule_flush = schedule_flush

    def add(self, buffer: Buffer) -> None:
        """Queue a buffer that was empty until now."""
        if not self.buffers:
            self._schedule_flush()
        self.buffers.append(buffer)

    def flush(self) -> None:
        """Flush the buffers in the order in which they were queued."""
        while self.buffers:
            buffers, self.buffers = self.buffers, []
            for buffer in buffers:
                buffer.flush()
