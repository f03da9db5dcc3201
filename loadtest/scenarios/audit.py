"""Compares what producers were told is stored with what consumers received.

A producer numbers its messages from 0, and sends each one, or each batch, again under the same ids
until it is acked. So the stream must hold every acked number once, and in order. Observations may
reach the audit in any order, since they come from many processes.
"""

import itertools
from array import array
from collections import defaultdict
from dataclasses import dataclass, field

import msgspec


class Acked(msgspec.Struct, tag=True, array_like=True):
    """The producer's first `count` messages are stored."""

    producer: str
    count: int


class Received(msgspec.Struct, tag=True, array_like=True):
    """One delivery of a producer's message to a consumer."""

    producer: str
    number: int
    batch_size: int
    sequence: int
    delivery: int = 0  # from a message group, whose key is the producer: the consumer sequence


Observation = Acked | Received


class AuditResult(msgspec.Struct):
    """The counts of a whole run. `--audit` writes them as JSON."""

    acked: int = 0
    received: int = 0
    # Delivered again from the same sequence, which at-least-once delivery allows.
    redelivered: int = 0
    lost: int = 0
    doubled: int = 0
    reordered: int = 0
    torn_batches: int = 0
    # Delivered by a group while an earlier message of its key had a delivery still to come.
    overtaking: int = 0

    def broken_promises(self) -> dict[str, int]:
        counts = {
            "lost": self.lost,
            "doubled": self.doubled,
            "reordered": self.reordered,
            "torn batches": self.torn_batches,
            "overtaking": self.overtaking,
        }
        return {name: count for name, count in counts.items() if count}


@dataclass
class _ProducerHistory:
    acked: int = 0
    batch_size: int = 1
    redelivered: int = 0
    # By message number; 0 for one that has not been received.
    sequences: "array[int]" = field(default_factory=lambda: array("Q"))
    copies: set[int] = field(default_factory=set)
    deliveries: list[tuple[int, int]] = field(default_factory=list)  # and the number of each

    def receive(self, observation: Received) -> None:
        self.batch_size = observation.batch_size
        if observation.delivery:
            self.deliveries.append((observation.delivery, observation.number))
        self.sequences.extend(itertools.repeat(0, observation.number + 1 - len(self.sequences)))
        known = self.sequences[observation.number]
        if known == observation.sequence or observation.sequence in self.copies:
            self.redelivered += 1
        elif known:
            self.sequences[observation.number] = min(known, observation.sequence)
            self.copies.add(max(known, observation.sequence))
        else:
            self.sequences[observation.number] = observation.sequence

    def overtaking(self) -> int:
        numbers = (number for _, number in sorted(self.deliveries))
        return sum(later < first for first, later in itertools.pairwise(numbers))

    def torn_batches(self) -> int:
        """Count the batches that lack a message, or whose messages are not consecutive."""
        size = self.batch_size
        batches = (self.sequences[at : at + size] for at in range(0, len(self.sequences), size))
        return sum(
            any(batch) and (not batch[0] or list(batch) != list(range(batch[0], batch[0] + size)))
            for batch in batches
        )


class Audit:
    """Collects the observations of every process, by producer."""

    def __init__(self) -> None:
        self._histories: defaultdict[str, _ProducerHistory] = defaultdict(_ProducerHistory)

    def record(self, observation: Observation) -> None:
        history = self._histories[observation.producer]
        if isinstance(observation, Acked):
            history.acked = max(history.acked, observation.count)
        else:
            history.receive(observation)

    def result(self) -> AuditResult:
        """Count what was lost, doubled or reordered. Call it once the consumers have drained."""
        result = AuditResult()
        for history in self._histories.values():
            got = array("Q", filter(None, history.sequences))
            result.acked += history.acked
            result.received += len(got)
            result.redelivered += history.redelivered
            result.lost += history.acked - sum(map(bool, history.sequences[: history.acked]))
            result.doubled += len(history.copies)
            result.reordered += sum(later < first for first, later in itertools.pairwise(got))
            result.torn_batches += history.torn_batches()
            result.overtaking += history.overtaking()
        return result
