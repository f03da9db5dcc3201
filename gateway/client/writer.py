"""The writing half of a client's socket, and the detection of slow consumers.

A client is reported as soon as more than `max_pending` bytes wait for it, or it has read nothing
for `write_deadline_s`.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from jetray.gateway.limits import Limits


class ClientWriter:
    """Writes to one client's transport, and tracks how far the client is behind."""

    transport: asyncio.Transport  # from the first `attach` on
    ip: str  # the client's; likewise

    def __init__(self, limits: Limits, on_slow_consumer: Callable[[str], None]) -> None:
        self.open = False
        self.limits = limits
        self.on_slow_consumer = on_slow_consumer
        self.stall_bytes = limits.max_pending // 2  # with more waiting, publishers are stalled
        self._written = 0
        self._progress = (0, 0.0)  # how much the client had read, and when that last grew

    def attach(self, transport: asyncio.Transport) -> None:
        """Start writing to a transport: the accepted socket's, or the TLS one that wraps it."""
        self.transport, self.open = transport, True
        self.ip = (transport.get_extra_info("peername") or ("",))[0]

    def detach(self) -> asyncio.Transport:
        """Drop every write from now on, and return the transport."""
        self.open = False
        return self.transport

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
        """Write the data, and return whether the client is so far behind that publishers stall."""
        transport = self.transport
        if not self.open or transport.is_closing():
            return False
        self._written += len(data)
        transport.write(data)
        pending_bytes = transport.get_write_buffer_size()
        if pending_bytes > self.limits.max_pending:
            self.on_slow_consumer(f"over {self.limits.max_pending:,} bytes were waiting for it")
        return pending_bytes > self.stall_bytes

    def send_error(self, text: str) -> None:
        self.write(b"-ERR '%b'\r\n" % text.encode())

    def start_deadline(self) -> None:
        self._progress = self._written - self.pending_bytes, monotonic()

    def check_deadline(self) -> None:
        """Restart the write deadline if the client has read anything, or report it when due."""
        read, since_s = self._progress
        if self._written - self.pending_bytes > read:
            self.start_deadline()
        elif monotonic() - since_s >= self.limits.write_deadline_s:
            self.on_slow_consumer(f"it read nothing for {self.limits.write_deadline_s:g} s")

    def shut_down(self) -> None:
        """Stop writing, and half-close the socket where the transport can.

        A full close with input unread would reset the connection, and could lose the final `-ERR`.
        """
        if self.detach().is_closing():
            return
        self.transport.resume_reading()
        if self.transport.can_write_eof():
            with suppress(OSError):
                self.transport.write_eof()
        else:
            self.transport.close()
