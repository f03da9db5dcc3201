"""Pauses and resumes the reading of one client's stream.

The stream is read only while nothing pauses it, so a paused client has at most one read in memory.
A client is paused for its login, a full flow window, a slow subscriber, the limits on API calls, a
PING's barrier, and to give other clients a turn.
"""

from collections.abc import Callable

from jetray.gateway.client.writer import ClientWriter
from jetray.gateway.runtime import Scheduler


class ReadGate:
    """Counts a client's pauses. Each `pause` needs one `resume`."""

    def __init__(
        self, writer: ClientWriter, scheduler: Scheduler, on_resume: Callable[[], None]
    ) -> None:
        """`on_resume` processes what has been read already, before the stream is read again."""
        self.pauses = 0
        self._writer = writer
        self._scheduler = scheduler
        self._on_resume = on_resume

    def pause(self) -> None:
        self.pauses += 1
        if self._writer.open:
            self._writer.stream.pause_reading()

    def resume(self) -> None:
        """End one pause in the next loop turn, which makes this safe to call from anywhere."""
        self._scheduler.call_soon(self._end_pause)

    def _end_pause(self) -> None:
        self.pauses -= 1
        self._on_resume()
        if self._writer.open and not self.pauses:
            self._writer.stream.resume_reading()
