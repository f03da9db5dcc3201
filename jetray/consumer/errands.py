"""A consumer's requests to its stream's leader, each repeated until it is done."""

from collections.abc import Callable

from msgspec import Struct

from jetray.consumer.limits import RETRY_S
from jetray.protocol.letters import Address
from jetray.replica.machine import Port
from jetray.stream.feed_letters import Done, Errand, Position, Task


class _Open(Struct):
    errand: Errand
    done: Callable[[Position], None]
    retry_s: float


class Errands:
    def __init__(self, port: Port, beside: Address) -> None:
        self._port = port
        self._beside = beside
        self._leader = beside  # whoever answered last
        self._open: dict[int, _Open] = {}
        self._number = port.random.getrandbits(48)  # apart from those of earlier leaders

    def send(self, task: Task, done: Callable[[Position], None]) -> int:
        self._number += 1
        errand = Errand(self._port.address, self._number, task)
        self._open[self._number] = _Open(errand, done, self._port.now.mono_s + RETRY_S)
        self._port.tell(self._leader, errand)
        return self._number

    def cancel(self, number: int) -> None:
        self._open.pop(number, None)

    def finish(self, sender: Address, done: Done) -> None:
        finished = self._open.pop(done.number, None)
        if finished is not None:
            self._leader = sender
            finished.done(done.position)

    def flush(self) -> None:
        port, now_s = self._port, self._port.now.mono_s
        for each in self._open.values():
            if now_s >= each.retry_s:
                self._leader, each.retry_s = self._beside, now_s + RETRY_S
                port.tell(self._leader, each.errand)
            port.wake(each.retry_s)
