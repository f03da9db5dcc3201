"""A stream leader's proposals about its consumers, and what waits for them."""

from collections import deque
from collections.abc import Callable

from msgspec import msgpack

from jetray.replica.machine import Port
from jetray.stream.contents import Contents
from jetray.stream.entries import FEED
from jetray.stream.feed_limits import SWEEP_WAIT_S
from jetray.stream.feed_registry import Change, Drop, Put, Registry, Sweep

Callback = Callable[[], None]


class FeedWriter:
    def __init__(self, port: Port, contents: Contents, registry: Registry) -> None:
        # The consumers as they will be once all that is proposed has applied, by name.
        self.puts = {each.put.config.name: each.put for each in registry.members.values()}
        self.created = registry.created
        self._port = port
        self._contents = contents
        self._registry = registry
        self._unapplied: deque[tuple[int, Callback]] = deque()
        self._unswept: deque[tuple[float, Callback]] = deque()
        self._sweep_index = 0

    def propose(self, change: Change, done: Callback | None = None) -> int:
        """`done` is called once it has applied, and the messages that it frees are gone."""
        index = self._port.propose(FEED + msgpack.encode(change))
        if done is not None:
            self._unapplied.append((index, done))
        return index

    def next_group(self, guest: bool = False) -> str:
        """The id for the next new consumer. The epoch keeps it unique if entries are ever lost."""
        port = self._port
        return f"{port.address.box}{'/' if guest else '-'}c{port.epoch}-{self.created + 1}"

    def put(self, put: Put) -> None:
        self.created += put.config.name not in self.puts
        self.puts[put.config.name] = put
        self.propose(put)

    def drop(self, name: str) -> None:
        self.propose(Drop(self.puts.pop(name).group))

    def when_swept(self, done: Callback) -> None:
        if self._registry.unswept is None:
            done()
        else:
            self._unswept.append((self._port.now.mono_s + SWEEP_WAIT_S, done))

    def flush(self) -> None:
        port, unswept = self._port, self._registry.unswept
        while self._unapplied and self._unapplied[0][0] <= port.applied:
            self.when_swept(self._unapplied.popleft()[1])
        while self._unswept and (unswept is None or self._unswept[0][0] <= port.now.mono_s):
            self._unswept.popleft()[1]()
        if unswept is not None and port.applied >= self._sweep_index:
            self._sweep_index = self.propose(self._next_sweep(*unswept))

    def resign(self) -> None:
        """What has committed is still answered."""
        for _, done in self._unswept:
            done()

    def _next_sweep(self, low: int, high: int) -> Sweep:
        live = self._contents.live
        stop = live.rank(low) + self._contents.slice_size
        return Sweep(low, min(high, live[stop]) if self.puts and stop < len(live) else high)
