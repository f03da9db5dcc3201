"""Back-pressure: how much has gone to one leader or gateway that it has not yet dealt with."""

from collections.abc import Callable

from jetray.gateway.limits import MESSAGE_WEIGHT_BYTES, PROBES_PER_WINDOW


class Window:
    def __init__(self, size_bytes: int, probe: Callable[[int], None], full: set["Window"]) -> None:
        """`probe` asks for a receipt of a mark. The window is in `full` while senders must wait."""
        self.stalled_ticks = 0  # since it filled, or since the last receipt
        self._size_bytes = size_bytes
        self._probe = probe
        self._full = full
        self._sent = self._probed = self._received = 0
        self._waiting: list[Callable[[], None]] = []

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def spend(self, size_bytes: int, messages: int) -> None:
        self._sent += size_bytes + messages * MESSAGE_WEIGHT_BYTES
        if (self._sent - self._probed) * PROBES_PER_WINDOW >= self._size_bytes:
            self.probe()
        if self._sent - self._received >= self._size_bytes:
            self._full.add(self)

    def probe(self) -> None:
        self._probed = self._sent
        self._probe(self._sent)

    def wait(self, resume: Callable[[], None]) -> None:
        self._waiting.append(resume)

    def receive(self, mark: int) -> None:
        if self._received < mark <= self._sent:
            self._received, self.stalled_ticks = mark, 0
        if self._sent - self._received < self._size_bytes:
            self._full.discard(self)
            waiting, self._waiting = self._waiting, []
            for resume in waiting:
                resume()

    def reset(self) -> None:
        """No receipt will come for what was sent."""
        self._probed = self._sent
        self.receive(self._sent)
