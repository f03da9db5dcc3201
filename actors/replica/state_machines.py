"""Builds the meta, stream and consumer state machines for the replicas in an actor.

A node's actors count their open batches in one shared file. Each writes only its own row.
"""

import mmap
import os
from pathlib import Path

from msgspec import msgpack

from jetray.actors.spec import NodeSpec
from jetray.config.actor_limits import MAX_HOSTING_ACTORS
from jetray.consumer.machine import Consumer
from jetray.meta.machine import MetaMachine
from jetray.replica.assignment import Assignment, RaftGroupKind
from jetray.replica.machine import StateMachineFactory
from jetray.stream.machine import Stream
from jetray.stream.publish.batch_usage import BatchUsage, Usage
from jetray.wire.placement import ConsumerSpec
from jetray.wire.stream_spec import decode_spec

BATCH_USAGE_FILE = "tally"
_ROW_BYTES = 8 * len(Usage)


def map_batch_usage(spec: NodeSpec, row: int) -> BatchUsage:
    """Map the node's shared table of open batches into memory, and zero one actor's row."""
    descriptor = os.open(Path(spec.run_dir, BATCH_USAGE_FILE), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        os.ftruncate(descriptor, MAX_HOSTING_ACTORS * _ROW_BYTES)
        rows = max(row + 1, spec.config.actors.hosting_actors)
        return BatchUsage(memoryview(mmap.mmap(descriptor, rows * _ROW_BYTES)).cast("q"), row)
    finally:
        os.close(descriptor)


def display_name(assignment: Assignment) -> str:
    """Return a Raft group's name for logs, with its account and its directory's id."""
    if assignment.kind == "stream":
        stream = decode_spec(assignment.spec)
        name, account = stream.config.name, stream.account
    elif assignment.kind == "consumer":
        consumer = msgpack.decode(assignment.spec, type=ConsumerSpec)
        name, account = f"{consumer.stream} > {consumer.name}", consumer.account
    else:
        return "meta"
    return f"{assignment.kind} {name} (account {account}, id {assignment.raft_group})"


class StateMachineFactories:
    """Holds a factory for each kind of state machine, with the node's limits for it."""

    def __init__(self, spec: NodeSpec) -> None:
        self.usage_row: int | None = None
        config = spec.config
        self.factories: dict[RaftGroupKind, StateMachineFactory] = {
            "meta": lambda replica, assignment: MetaMachine(replica, assignment, config.meta),
            "stream": lambda replica, assignment: Stream(
                replica, assignment, config.stream, self._batch_usage
            ),
            "consumer": lambda replica, assignment: Consumer(replica, assignment, config.consumer),
        }
        self._spec = spec
        self._batch_usage: BatchUsage | None = None

    def set_usage_row(self, row: int | None) -> None:
        """Choose this actor's row in the shared table of open batches. None gives the row up."""
        if row != self.usage_row:
            self.usage_row = row
            self._batch_usage = None if row is None else map_batch_usage(self._spec, row)

    def close(self) -> None:
        """Unmap the table of open batches, whose descriptor would otherwise await the collector."""
        if self._batch_usage is not None:
            self._batch_usage.release()
