"""Gathers what one client is sent in a loop turn into one write, and detects slow consumers.

A client is reported as soon as more than `max_pending` bytes wait in its stream, or it has read
nothing for `write_deadline_s`. JetStream's replies and deliveries have an allowance on top of that.
"""

from collections.abc import Callable

from jetray.gateway.client.byte_stream import ByteStream
from jetray.gateway.client.context import ClientContext
from jetray.gateway.limits import WRITE_BYTES
from jetray.gateway.routing.flush_queue import Buffer


class ClientWriter(Buffer):
    """Writes to one client's stream, and tracks how far the client is behind."""

    def __init__(
        self, context: ClientContext, stream: ByteStream, on_slow_consumer: Callable[[str], None]
    ) -> None:
        self.open = True
        self.stream = stream
        self.limits = limits = context.limits
        self.on_slow_consumer = on_slow_consumer
        self.stall_bytes = limits.max_pending // 2  # with more waiting, publishers are stalled
        self.jetstream_bytes = 0  # at most this much of what is unread came from JetStream
        self._max_pending = limits.max_pending
        self._scheduler = context.runtime.scheduler
        self._queue = context.writers
        self._unsent: list[bytes | bytearray] = []
        self._unsent_bytes = 0
        self._written = 0
        self._was_behind = False  # at the last flush
        self._progress = (0, 0.0)  # how much the client had read, and when that last grew

    @property
    def pending_bytes(self) -> int:
        return self.stream.pending_bytes()

    @property
    def is_behind(self) -> bool:
        return self.open and self.pending_bytes > self.stall_bytes

    @property
    def unread_for_s(self) -> float:
        """How long the client has read nothing of its backlog."""
        return self._scheduler.time() - self._progress[1]

    def write(self, data: bytes | bytearray) -> bool:
        """Buffer the data, and return whether the client may be far enough behind to stall."""
        if not self.open:
            return False
        if not self._unsent:
            self._queue.add(self)
        self._unsent.append(data)
        self._unsent_bytes += len(data)
        if self._unsent_bytes >= WRITE_BYTES:
            self.flush()
        return self._was_behind

    def flush(self) -> None:
        unsent = self._unsent
        if not unsent:
            return
        self._written += self._unsent_bytes
        self._unsent, self._unsent_bytes = [], 0
        pending_bytes = self.stream.write(unsent[0] if len(unsent) == 1 else b"".join(unsent))
        self._was_behind = pending_bytes > self.stall_bytes
        if self.jetstream_bytes > pending_bytes:
            self.jetstream_bytes = pending_bytes
        if pending_bytes > self._max_pending:
            most = self._max_pending + min(self.jetstream_bytes, self.limits.max_jetstream_pending)
            if pending_bytes > most:
                self.on_slow_consumer(f"over {most:,} bytes were waiting for it")

    def send_error(self, text: str) -> None:
        self.write(b"-ERR '%b'\r\n" % text.encode())

    def start_deadline(self) -> None:
        self._progress = self._written - self.pending_bytes, self._scheduler.time()

    def check_deadline(self) -> None:
        """Restart the write deadline if the client has read anything, or report it when due."""
        if self._written - self.pending_bytes > self._progress[0]:
            self.start_deadline()
        elif self.unread_for_s >= self.limits.write_deadline_s:
            self.on_slow_consumer(f"it read nothing for {self.limits.write_deadline_s:g} s")

    def close(self) -> None:
        """Drop what is buffered, and every write from now on."""
        self.open, self._unsent = False, []
