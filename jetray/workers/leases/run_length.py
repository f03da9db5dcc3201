"""How many messages of one key a member asks for in one lease, if its settings do not say.

A run saves commits and round trips, which only a quick handler notices. A slow one would just hold
messages that other workers could take.
"""

from jetray.workers.settings import DEFAULT_CONCURRENCY

RUN_S = 0.01  # of the handler's time, in one run
LONGEST_RUN = 64
_WEIGHT = 0.1  # of the latest measurement, in the mean


class RunLength:
    """Follows a handler's mean latency, and gives the run that takes it about `RUN_S`."""

    def __init__(self, max_ack_pending: int, calls: int) -> None:
        """A worker whose `calls` all hang in their runs leaves some of `max_ack_pending` free."""
        share = (max_ack_pending - 1) // max(calls, DEFAULT_CONCURRENCY)
        self.messages = 1
        self._longest = min(share, LONGEST_RUN) if max_ack_pending > 0 else LONGEST_RUN
        self._mean_s = 0.0

    def measure(self, latency_s: float) -> None:
        """Take account of the mean latency of a few calls."""
        self._mean_s += (latency_s - self._mean_s) * (_WEIGHT if self._mean_s else 1)
        fitting = int(RUN_S / max(self._mean_s, 1e-9))
        self.messages = max(1, min(fitting, 2 * self.messages, self._longest))
