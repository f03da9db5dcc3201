"""Measures what one actor's streams and keyed state use, and stops writes on a full node.

It runs on a timer, so a publish pays nothing for it. The less room is left, the sooner it measures
again. A node passes a limit by what its streams take in between two measurements.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from heapq import nlargest
from itertools import compress
from operator import itemgetter
from time import monotonic, thread_time

from jetray.actors import control, limits
from jetray.actors.replica.runner import ReplicaRunner
from jetray.actors.resources.garbage import trim_heap
from jetray.actors.resources.system_memory import Memory, SystemMemory
from jetray.actors.task_scope import TaskScope
from jetray.config.resource_limits import Limits
from jetray.consumer.machine import Consumer
from jetray.replica.replica import Replica
from jetray.replica.resources import UNLIMITED, UNLIMITED_BYTES, Full, Resources
from jetray.stream.footprint import index_bytes
from jetray.stream.machine import Stream

_log = logging.getLogger(__name__)


class UsageMeter:
    """Compares an actor's streams with its node's limits, and with the memory that is left."""

    def __init__(
        self,
        settings: Limits,
        replicas: ReplicaRunner,
        scope: TaskScope,
        schedule_flush: Callable[[], None],
        report: Callable[[control.Control], None],
    ) -> None:
        self.budget = control.Budget(UNLIMITED, Resources())  # until the node actor sends one
        self.usage = control.UsageReport(Resources(), Full(), {})  # as last reported
        self._settings = settings
        self._replicas = replicas
        self._host = replicas.host
        self._scope = scope
        self._schedule_flush = schedule_flush
        self._report = report
        self._system = SystemMemory()
        self._memory = Memory(UNLIMITED_BYTES, UNLIMITED_BYTES)
        self._timer: asyncio.TimerHandle | None = None
        self._due_s = 0.0
        self._peak_bytes = 0  # of the memory streams, since the heap was last trimmed
        self._next_log_s = 0.0

    def on_budget(self, budget: control.Budget) -> None:
        self.budget = budget
        if self._replicas.hosted:
            self.measure_soon()

    def measure_soon(self) -> None:
        self._measure_within(limits.MEASURE_MIN_S)

    def _measure_within(self, delay_s: float) -> None:
        if self._timer is not None:
            if self._due_s <= monotonic() + delay_s:
                return
            self._timer.cancel()
        self._due_s = monotonic() + delay_s
        self._timer = self._scope.call_later(delay_s, self._measure)

    def _measure(self) -> None:
        self._timer, began_s = None, thread_time()
        streams = [each for each in self._host.assigned() if _is_stream(each)]
        sizes = {each.assignment.raft_group: _size_bytes(each) for each in streams}
        in_memory = [each.assignment.raft_group for each in streams if each.assignment.in_memory]
        memory_bytes = sum(sizes[group] for group in in_memory)
        record_bytes = sum(map(_record_bytes, self._host.assigned()))
        used = Resources(memory_bytes, sum(sizes.values()) - memory_bytes + record_bytes)
        room = self._room(used) if streams or record_bytes else UNLIMITED
        cost_s = thread_time() - began_s

        full = Full(room.memory <= 0, room.storage <= 0)
        if full != self.usage.full:
            self._set_full(full, used)
        usage = control.UsageReport(used, full, _largest(sizes))
        if usage != self.usage:
            self.usage = usage
            self._report(usage)
        self._trim_if_shrunk(memory_bytes)
        if self._replicas.hosted:
            room_bytes = min(room.memory if in_memory else UNLIMITED_BYTES, room.storage)
            fill_s = room_bytes / limits.FILL_BYTES_PER_S
            delay_s = max(fill_s, limits.MEASURE_MIN_S, cost_s * limits.MEASURE_PAUSE)
            self._measure_within(min(delay_s, limits.TICK_S))

    def _room(self, used: Resources) -> Resources:
        """Return how much more the memory streams, and the file streams, may take."""
        with suppress(OSError):  # such as a lack of file descriptors
            self._memory = self._system.read()
        room = self.budget.limits - self.budget.others - used
        reserve_bytes = self._settings.reserve_bytes(self._memory.total_bytes)
        if not reserve_bytes:
            return room
        return Resources(
            min(room.memory, self._memory.available_bytes - reserve_bytes),
            min(room.storage, self._memory.available_bytes - reserve_bytes // 4),
        )

    def _set_full(self, full: Full, used: Resources) -> None:
        self._replicas.update_time()
        self._host.set_full(full)
        self._schedule_flush()
        if full != Full() and monotonic() >= self._next_log_s:
            self._next_log_s = monotonic() + limits.FULL_LOG_S
            total, most = self.budget.others + used, self.budget.limits
            _log.warning(
                "this node is full, so its %s streams refuse writes: %d of %d MiB of"
                " resources.max_memory and %d of %d MiB of resources.max_storage are used, and"
                " %d MiB of memory is available",
                " and ".join(compress(("memory", "file"), (full.memory, full.storage))),
                *(each >> 20 for each in (total.memory, most.memory, total.storage, most.storage)),
                self._memory.available_bytes >> 20,
            )

    def _trim_if_shrunk(self, memory_bytes: int) -> None:
        """Give the system back the memory of messages that were purged or have expired."""
        self._peak_bytes = max(self._peak_bytes, memory_bytes)
        if self._peak_bytes - memory_bytes >= limits.TRIM_BYTES:
            self._peak_bytes = memory_bytes
            trim_heap()


def _is_stream(replica: Replica) -> bool:
    return replica.assignment.kind == "stream"


def _size_bytes(replica: Replica) -> int:
    """Return the memory that a memory stream takes, or a file stream's size as NATS counts it."""
    stream = replica.driver.machine if replica.driver else None
    if not isinstance(stream, Stream):
        return replica.log_memory_bytes
    if replica.assignment.in_memory:
        return replica.log_memory_bytes + index_bytes(stream.state)
    return stream.contents.size_bytes


def _record_bytes(replica: Replica) -> int:
    """Return the size of the values and the outbox of a group with state."""
    consumer = replica.driver.machine if replica.driver else None
    return consumer.record_store.size_bytes if isinstance(consumer, Consumer) else 0


def _largest(sizes: dict[str, int]) -> dict[str, int]:
    large = [(group, size) for group, size in sizes.items() if size >= limits.REPORTED_STREAM_BYTES]
    return dict(nlargest(limits.REPORTED_STREAMS, large, key=itemgetter(1)))
