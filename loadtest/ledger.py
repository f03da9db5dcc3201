"""What producers were told is stored, set against what consumers got.

A producer numbers its messages from 0, and sends each one, or each batch, again under the same ids
until it is acked. So the stream must hold every acked number once, and in order. Facts may reach
the ledger in any order, since they come from many processes.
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
    producer: str
    number: int
    batch_size: int
    sequence: int
    delivery: int = 0  # from a message group, whose key is the producer: the consumer sequence


Fact = Acked | Received


class Verdict(msgspec.Struct):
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
class _Account:
    acked: int = 0
    batch_size: int = 1
    redelivered: int = 0
    # By message number; 0 for one that has not been received.
    sequences: "array[int]" = field(default_factory=lambda: array("Q"))
    copies: set[int] = field(default_factory=set)
    deliveries: list[tuple[int, int]] = field(default_factory=list)  # and the number of each

    def receive(self, fact: Received) -> None:
        self.batch_size = fact.batch_size
        if fact.delivery:
            self.deliveries.append((fact.delivery, fact.number))
        self.sequences.extend(itertools.repeat(0, fact.number + 1 - len(self.sequences)))
        known = self.sequences[fact.number]
        if known == fact.sequence or fact.sequence in self.copies:
            self.redelivered += 1
        elif known:
            self.sequences[fact.number] = min(known, fact.sequence)
            self.copies.add(max(known, fact.sequence))
        else:
            self.sequences[fact.number] = fact.sequence

    def overtaking(self) -> int:
        numbers = (number for _, number in sorted(self.deliveries))
        return sum(later < first for first, later in itertools.pairwise(numbers))

    def torn_batches(self) -> int:
        """Those of which a part is missing, or that are not side by side in the stream."""
        size = self.batch_size
        batches = (self.sequences[at : at + size] for at in range(0, len(self.sequences), size))
        return sum(
            any(batch) and (not batch[0] or list(batch) != list(range(batch[0], batch[0] + size)))
            for batch in batches
        )


class Ledger:
    def __init__(self) -> None:
        self._accounts: defaultdict[str, _Account] = defaultdict(_Account)

    def record(self, fact: Fact) -> None:
        account = self._accounts[fact.producer]
        if isinstance(fact, Acked):
            account.acked = max(account.acked, fact.count)
        else:
            account.receive(fact)

    def verdict(self) -> Verdict:
        """Meaningful once the consumers have drained."""
        verdict = Verdict()
        for account in self._accounts.values():
            got = array("Q", filter(None, account.sequences))
            verdict.acked += account.acked
            verdict.received += len(got)
            verdict.redelivered += account.redelivered
            verdict.lost += account.acked - sum(map(bool, account.sequences[: account.acked]))
            verdict.doubled += len(account.copies)
            verdict.reordered += sum(later < first for first, later in itertools.pairwise(got))
            verdict.torn_batches += account.torn_batches()
            verdict.overtaking += account.overtaking()
        return verdict
