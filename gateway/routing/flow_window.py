"""Back-pressure: how much has gone to one leader or gateway that it has not yet dealt with."""

from collections.abc import Callable

from jetray.gateway.limits import MESSAGE_WEIGHT_BYTES, PROBES_PER_WINDOW


class FlowWindow:
    def __init__(
        self, size_bytes: int, probe: Callable[[int], None], full: set["FlowWindow"]
    ) -> None:
        """`probe` asks for a receipt of a mark. The window is in `full` while senders must wait."""
        self.stalled_ticks = 0  # since it filled, or since the last receipt
        self._size_bytes = size_bytes
        self._send_probe = probe
        self._full = full
        self._sent = self._probed = self._acked = 0
        self._waiters: list[Callable[[], None]] = []

    @property
    def waiter_count(self) -> int:
        return len(self._waiters)

    def on_sent(self, size_bytes: int, messages: int) -> None:
        self._sent += size_bytes + messages * MESSAGE_WEIGHT_BYTES
        if (self._sent - self._probed) * PROBES_PER_WINDOW >= self._size_bytes:
            self.send_probe()
        if self._sent - self._acked >= self._size_bytes:
            self._full.add(self)

    def send_probe(self) -> None:
        self._probed = self._sent
        self._send_probe(self._sent)

    def wait(self, resume: Callable[[], None]) -> None:
        self._waiters.append(resume)

    def on_ack(self, mark: int) -> None:
        if self._acked < mark <= self._sent:
            self._acked, self.stalled_ticks = mark, 0
        if self._sent - self._acked < self._size_bytes:
            self._full.discard(self)
            waiting, self._waiters = self._waiters, []
            for resume in waiting:
                resume()

    def reset(self) -> None:
        """No receipt will come for what was sent."""
        self._probed = self._sent
        self.on_ack(self._sent)
