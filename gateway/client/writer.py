"""The writing half of a client's socket, and the limits on a client that does not keep up."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from jetray.gateway.limits import Limits


class ClientWriter:
    def __init__(
        self,
        transport: asyncio.Transport,
        limits: Limits,
        too_slow: Callable[[str], None],
    ) -> None:
        self.transport = transport
        self.open = True
        self._limits = limits
        self.on_slow_consumer = too_slow
        self.stall_bytes = limits.max_pending // 2  # with more waiting, publishers are stalled
        self._written = 0
        self._progress = (0, 0.0)  # how much the client had read, and when that last grew

    @property
    def pending_bytes(self) -> int:
        return self.transport.get_write_buffer_size()

    @property
    def is_behind(self) -> bool:
        return self.open and self.pending_bytes > self.stall_bytes

    @property
    def unread_for_s(self) -> float:
        """How long the client has read nothing of its backlog."""
        return monotonic() - self._progress[1]

    def write(self, data: bytes | bytearray) -> bool:
        """Returns whether the client is now behind."""
        transport = self.transport
        if not self.open or transport.is_closing():
            return False
        self._written += len(data)
        transport.write(data)
        pending_bytes = transport.get_write_buffer_size()
        if pending_bytes > self._limits.max_pending:
            self.on_slow_consumer(f"over {self._limits.max_pending:,} bytes were waiting for it")
        return pending_bytes > self.stall_bytes

    def start_deadline(self) -> None:
        self._progress = self._written - self.pending_bytes, monotonic()

    def check_deadline(self) -> None:
        read, since_s = self._progress
        if self._written - self.pending_bytes > read:
            self.start_deadline()
        elif monotonic() - since_s >= self._limits.write_deadline_s:
            self.on_slow_consumer(f"it read nothing for {self._limits.write_deadline_s:g} s")

    def shut_down(self) -> None:
        """Closing with input unread would reset the connection, and could lose its last words."""
        self.open = False
        if self.transport.is_closing():
            return
        self.transport.resume_reading()
        if self.transport.can_write_eof():
            with suppress(OSError):
                self.transport.write_eof()
        else:
            self.transport.close()
