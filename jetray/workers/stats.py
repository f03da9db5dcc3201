"""What a worker counts, for its pool to export."""

from bisect import bisect_left

from msgspec import Struct, field

LATENCY_BOUNDS_S = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class WorkerStats(Struct):
    """A worker's counts since it started. All are of messages, except where a comment says."""

    handled: int = 0  # their handler returned
    errors: int = 0  # their handler timed out, or raised anything but `Reject` or `Retry`
    rejected: int = 0
    postponed: int = 0  # their handler raised `Retry`
    commits_refused: int = 0  # commits, each of one or more messages
    # The handler's calls in each bucket alone. The last bucket has no bound.
    latency_counts: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BOUNDS_S) + 1))
    latency_sum_s: float = 0.0

    def count_call(self, latency_s: float) -> None:
        self.latency_counts[bisect_left(LATENCY_BOUNDS_S, latency_s)] += 1
        self.latency_sum_s += latency_s

    def add(self, other: "WorkerStats") -> None:
        """Add another worker's counts to these."""
        self.handled += other.handled
        self.errors += other.errors
        self.rejected += other.rejected
        self.postponed += other.postponed
        self.commits_refused += other.commits_refused
        pairs = zip(self.latency_counts, other.latency_counts, strict=True)
        self.latency_counts = list(map(sum, pairs))
        self.latency_sum_s += other.latency_sum_s
