"""Proposes a stream leader's registry commands, and runs the callbacks that wait for them.

Callbacks run in the order of their commands, once no request can miss the command's effect. At most
one `Sweep` is in flight.
"""

from collections import deque

from jetray.replica.machine import Callback
from jetray.stream.context import StreamContext
from jetray.stream.limits import SWEEP_WAIT_S
from jetray.stream.state import entries
from jetray.stream.state.entries import (
    DropConsumer,
    PutConsumer,
    RegistryCommand,
    Sweep,
)


class RegistryProposer:
    """Proposes registry commands, and knows the consumers as they will be once those apply."""

    def __init__(self, stream: StreamContext) -> None:
        self._replica, self._contents = stream.replica, stream.contents
        self._registry = registry = stream.registry
        # The consumers as they will be once all that is proposed has applied, by name.
        self.proposed = {each.put.config.name: each.put for each in registry.consumers.values()}
        self._created = registry.created
        self._unapplied: deque[tuple[int, Callback]] = deque()
        self._unswept: deque[tuple[float, Callback]] = deque()
        self._sweep_index = 0

    def propose(self, command: RegistryCommand, done: Callback | None = None) -> int:
        """Propose a command. Call `done` once no request can miss its effect, sweeps included."""
        index = self._replica.propose(entries.CONSUMERS_PREFIX + entries.encode(command))
        if done is not None:
            self._unapplied.append((index, done))
        return index

    def next_raft_group(self, ephemeral: bool = False) -> str:
        """Return the next new consumer's Raft group. The epoch keeps it unique after a loss."""
        replica, separator = self._replica, "/" if ephemeral else "-"
        return f"{replica.address.mailbox}{separator}c{replica.epoch}-{self._created + 1}"

    def propose_put(self, put: PutConsumer) -> None:
        self._created += put.config.name not in self.proposed
        self.proposed[put.config.name] = put
        self.propose(put)

    def propose_drop(self, name: str) -> None:
        self.propose(DropConsumer(self.proposed.pop(name).raft_group))

    def when_swept(self, done: Callback) -> None:
        """Call `done` once no sweep is outstanding, or after `SWEEP_WAIT_S`."""
        if self._registry.unswept is None:
            done()
        else:
            self._unswept.append((self._replica.now.mono_s + SWEEP_WAIT_S, done))

    def finish_before_applying(self) -> None:
        """Send the answer to the removal that is about to apply. No request can come between."""
        self._finish_applied()
        self._replica.send_queued()

    def flush(self) -> None:
        replica, unswept = self._replica, self._registry.unswept
        self._finish_applied()
        while self._unswept and (unswept is None or self._unswept[0][0] <= replica.now.mono_s):
            self._unswept.popleft()[1]()
        if unswept is not None and replica.applied_index >= self._sweep_index:
            self._sweep_index = self.propose(self._next_sweep(*unswept))

    def resign(self) -> None:
        """Run the callbacks that wait only for a sweep, since their commands have committed."""
        for _, done in self._unswept:
            done()

    def _finish_applied(self) -> None:
        while self._unapplied and self._unapplied[0][0] <= self._replica.applied_index:
            self.when_swept(self._unapplied.popleft()[1])

    def _next_sweep(self, low: int, high: int) -> Sweep:
        live = self._contents.live
        stop = live.rank(low) + self._contents.slice_size
        return Sweep(low, min(high, live[stop]) if self.proposed and stop < len(live) else high)
