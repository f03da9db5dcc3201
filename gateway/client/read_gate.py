"""Pauses and resumes the reading of one client's socket.

The socket is read only while nothing pauses it, so a paused client has at most one read in memory.
A client is paused for a TLS handshake or a password check, a full flow window, a slow subscriber,
the limits on API calls, a PING's barrier, and to give other clients a turn.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from jetray.gateway.client.writer import ClientWriter


class ReadGate:
    """Counts a client's pauses. Each `pause` needs one `resume`."""

    def __init__(self, writer: ClientWriter, on_resume: Callable[[], None]) -> None:
        """`on_resume` processes what has been read already, before the socket is read again."""
        self.pauses = 0
        self._writer = writer
        self._on_resume = on_resume
        self._loop = asyncio.get_running_loop()

    def pause(self) -> None:
        self.pauses += 1
        if self._writer.open:
            self._writer.transport.pause_reading()

    def resume(self) -> None:
        """End one pause in the next loop turn, which makes this safe to call from anywhere."""
        self._loop.call_soon(self._end_pause)

    def pause_until(self, future: asyncio.Future[Any], action: Callable[[], None]) -> None:
        """Pause until the future is done, and then call `action` before reading goes on."""
        self.pause()
        future.add_done_callback(lambda _: self.resume())
        future.add_done_callback(lambda _: action())

    def _end_pause(self) -> None:
        self.pauses -= 1
        self._on_resume()
        if self._writer.open and not self.pauses and not self._writer.transport.is_closing():
            self._writer.transport.resume_reading()
