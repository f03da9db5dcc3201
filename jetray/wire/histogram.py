"""A latency histogram that is cheap to add to, and that actors report for Prometheus.

Each duration is counted in one bucket only. The counts are not cumulative, as Prometheus's are.
"""

from typing import Final

from msgspec import Struct, field

BOUNDS_S: Final = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0]


class Histogram(Struct):
    """Counts of durations: one for each bound in `BOUNDS_S`, and a last one for longer ones."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS_S) + 1))
    total_s: float = 0.0


def observe(histogram: Histogram, duration_s: float) -> None:
    bucket = 0
    while bucket < len(BOUNDS_S) and BOUNDS_S[bucket] < duration_s:
        bucket += 1
    histogram.counts[bucket] += 1
    histogram.total_s += duration_s
