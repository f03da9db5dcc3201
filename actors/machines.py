"""What makes an actor a meta, stream or consumer actor: the state machines that it can run."""

import mmap
import os
from pathlib import Path

from msgspec import msgpack

from jetray.actors.limits import MOST_OF_A_KIND
from jetray.actors.spec import NodeSpec
from jetray.consumer.machine import Consumer
from jetray.meta.machine import Meta
from jetray.protocol.roster import ConsumerSpec
from jetray.protocol.stream_api import decode_spec
from jetray.replica.assignment import Assignment, GroupKind
from jetray.replica.machine import Machine, MachineFactory, Port
from jetray.stream.machine import Stream
from jetray.stream.tally import Tally, Usage

TALLY_FILE = "tally"
_ROW_BYTES = 8 * len(Usage)


def shared_tally(spec: NodeSpec, row: int) -> Tally:
    """An emptied row of the table in which a node's stream actors count their open batches."""
    descriptor = os.open(Path(spec.run, TALLY_FILE), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        os.ftruncate(descriptor, MOST_OF_A_KIND * _ROW_BYTES)
        rows = max(row + 1, spec.config.actors.budget("stream"))
        return Tally(memoryview(mmap.mmap(descriptor, rows * _ROW_BYTES)).cast("q"), row)
    finally:
        os.close(descriptor)


def title_of(assignment: Assignment) -> str:
    """A group's name in logs, with its account and the id that its directory is named for."""
    if assignment.kind == "stream":
        stream = decode_spec(assignment.spec)
        name, account = stream.config.name, stream.account
    elif assignment.kind == "consumer":
        consumer = msgpack.decode(assignment.spec, type=ConsumerSpec)
        name, account = f"{consumer.stream} > {consumer.name}", consumer.account
    else:
        return "meta"
    return f"{assignment.kind} {name} (account {account}, id {assignment.group})"


class Machines:
    def __init__(self, spec: NodeSpec) -> None:
        self.row: int | None = None
        self.factories: dict[GroupKind, MachineFactory] = {
            "meta": self._meta,
            "stream": self._stream,
            "consumer": self._consumer,
        }
        self._spec = spec
        self._tally: Tally | None = None

    def use_row(self, row: int | None) -> None:
        if row != self.row:
            self.row = row
            self._tally = None if row is None else shared_tally(self._spec, row)

    def _meta(self, port: Port, assignment: Assignment) -> Machine:
        return Meta(port, assignment, self._spec.config.meta)

    def _stream(self, port: Port, assignment: Assignment) -> Machine:
        return Stream(port, assignment, self._spec.config.stream, self._tally)

    def _consumer(self, port: Port, assignment: Assignment) -> Machine:
        return Consumer(port, assignment, self._spec.config.consumer)
