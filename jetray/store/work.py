"""Counts the work that a replica does, so that it can be bounded without reading a clock."""

from collections.abc import Iterator
from typing import Final

# Whole columns are handled in C, which is about this many times quicker for each value.
BULK_SPEEDUP: Final = 16
_BYTES_PER_UNIT: Final = 512


class WorkCounter:
    """A running total. A unit is one message or subject handled in Python: a microsecond or two."""

    def __init__(self) -> None:
        self.units = 0

    def add(self, count: int) -> None:
        self.units += count

    def add_bulk(self, count: int) -> None:
        """Count values that were handled as a column."""
        self.units += count // BULK_SPEEDUP + 1

    def add_read(self, size_bytes: int) -> None:
        """Count a file or an entry that was read, checked and decoded."""
        self.units += size_bytes // _BYTES_PER_UNIT + 2

    def run(self, steps: Iterator[None], units: int) -> bool:
        """Take steps until they have done so much work. Return True if none is left."""
        stop_units = self.units + units
        for _ in steps:  # noqa: SIM110 (compiled, a generator expression would take every step)
            if self.units >= stop_units:
                return False
        return True
