"""Counts what the streams of one node have open between them, for the per-node batch limits.

Each actor writes only its own row of the counters, so there is no lock.
"""

from collections.abc import MutableSequence
from enum import IntEnum
from typing import Final


class Usage(IntEnum):
    """The quantities that are limited per node."""

    BATCHES = 0
    STAGED_BYTES = 1
    FAST_BATCHES = 2


_ROW_CELLS: Final = len(Usage)


class BatchUsage:
    """Counters with one row for each actor, in memory that the node's actors may share.

    Each actor writes only its own row, so there is no lock. Racing actors may pass a limit by one
    each.
    """

    def __init__(
        self, cells: MutableSequence[int] | memoryview | None = None, row: int = 0
    ) -> None:
        self._cells = [0] * _ROW_CELLS if cells is None else cells
        self._row = row * _ROW_CELLS
        for usage in Usage:
            self._cells[self._row + usage] = 0

    def total(self, usage: Usage) -> int:
        return sum(self._cells[usage::_ROW_CELLS])

    def add(self, usage: Usage, amount: int) -> None:
        self._cells[self._row + usage] += amount

    def release(self) -> None:
        """Let go of the shared memory, and count in a table of its own from now on."""
        self._cells, self._row = [0] * _ROW_CELLS, 0
