"""What the streams of one node have open between them, for the limits that are per node."""

from collections.abc import MutableSequence
from enum import IntEnum


class Usage(IntEnum):
    BATCHES = 0
    STAGED_BYTES = 1
    FAST_BATCHES = 2


class BatchUsage:
    """A row of `len(Usage)` cells for each actor, which may be memory that the actors share.

    Each writes only its own row, so there is no lock; racing actors may pass a limit by one each.
    """

    def __init__(
        self, cells: MutableSequence[int] | memoryview | None = None, row: int = 0
    ) -> None:
        self._cells = [0] * len(Usage) if cells is None else cells
        self._row = row * len(Usage)
        for usage in Usage:
            self._cells[self._row + usage] = 0

    def total(self, usage: Usage) -> int:
        return sum(self._cells[usage :: len(Usage)])

    def add(self, usage: Usage, amount: int) -> None:
        self._cells[self._row + usage] += amount
