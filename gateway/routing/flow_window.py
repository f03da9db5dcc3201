"""Back-pressure: how much has been taken for one leader or gateway and is not yet acknowledged.

A window is in `FlowWindows.full` exactly while its publishers must wait. Only this module changes
that.
"""

from collections.abc import Callable

from jetray.gateway.limits import MESSAGE_WEIGHT_BYTES, PROBES_PER_WINDOW


class FlowWindows:
    """The size of a gateway's windows, and those that are full now."""

    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        self.full: dict[FlowWindow, None] = {}  # nearly always empty, so routing checks no more


class FlowWindow:
    """Counts the bytes sent to one receiver, and the bytes that it has acknowledged."""

    def __init__(self, windows: FlowWindows, send_probe: Callable[[int], object]) -> None:
        """`send_probe` asks the receiver to acknowledge a mark, which is a count of bytes sent."""
        self._size_bytes, self._full = windows.size_bytes, windows.full
        self._send_probe = send_probe
        self._sent = self._probed = self._acked = 0
        self._stalled_ticks = 0
        self.waiters: list[Callable[[], None]] = []  # each is called once, when there is room

    def tick(self) -> int:
        """Count a tick, and return for how many the window has been full with no ack."""
        if self not in self._full:
            return 0
        self._stalled_ticks += 1
        return self._stalled_ticks

    def on_sent(self, size_bytes: int, messages: int) -> None:
        self._sent += size_bytes + messages * MESSAGE_WEIGHT_BYTES
        if (self._sent - self._probed) * PROBES_PER_WINDOW >= self._size_bytes:
            self.send_probe()
        if self._sent - self._acked >= self._size_bytes:
            self._full[self] = None

    def send_probe(self) -> None:
        self._probed = self._sent
        self._send_probe(self._sent)

    def wait(self, resume: Callable[[], None]) -> None:
        self.waiters.append(resume)

    def on_ack(self, mark: int) -> None:
        if self._acked < mark <= self._sent:
            self._acked, self._stalled_ticks = mark, 0
        if self._sent - self._acked < self._size_bytes:
            self._full.pop(self, None)
            waiters, self.waiters = self.waiters, []
            for resume in waiters:
                resume()

    def reset(self) -> None:
        """Count all that was sent as acknowledged, since the receiver has gone."""
        self._probed = self._sent
        self.on_ack(self._sent)
