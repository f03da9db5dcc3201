"""When pending messages fall due for another delivery.

First deliveries all wait as long as each other, so their runs fall due in order and need no timers
of their own. Only a message that is redelivered, refused or extended gets one.
"""

import heapq
from bisect import bisect_right
from collections.abc import Iterable
from math import inf

from jetray.consumer.state import Retry, Run
from jetray.consumer.steps import ACK_WAIT
from jetray.consumer.tenure import Tenure

_SPARE_TIMERS = 64


class Leases:
    def __init__(self, tenure: Tenure) -> None:
        self._tenure = tenure
        self._passed = 0  # the first delivery of the last run that needs no more watching
        self._timers: list[tuple[int, int, Retry]] = []  # void unless the retry still stands
        self._latest_ns = 0

    @property
    def end_s(self) -> float:
        """By when every message that is pending now has had its time."""
        state = self._tenure.state
        if not state.pending:
            return -inf
        run_ns = self._run_due_ns(state.runs[-1]) if state.runs else 0  # a replay is in no run
        return self._tenure.mono_s(max(self._latest_ns, run_ns))

    def rebuild(self) -> None:
        self._passed, self._timers, self._latest_ns = 0, [], 0
        self.retimed(self._tenure.state.retries)

    def retimed(self, seqs: Iterable[int]) -> None:
        config, retries = self._tenure.config, self._tenure.state.retries
        waits_ns = config.backoff or (config.ack_wait,)
        for seq in seqs:
            retry = retries[seq]
            delay_ns = retry.delay_ns
            if delay_ns == ACK_WAIT:
                delay_ns = waits_ns[min(retry.deliveries, len(waits_ns)) - 1]
            self._latest_ns = max(self._latest_ns, retry.at_ns + delay_ns)
            heapq.heappush(self._timers, (retry.at_ns + delay_ns, seq, retry))
        if len(self._timers) > 2 * len(retries) + _SPARE_TIMERS:
            self._timers = [timer for timer in self._timers if retries.get(timer[1]) is timer[2]]
            heapq.heapify(self._timers)

    def overdue(self, most: int) -> list[int]:
        """About so many of the messages whose time has come."""
        tenure, state = self._tenure, self._tenure.state
        if not state.pending:
            self._timers.clear()
            self._latest_ns = 0
            return []
        due: list[int] = []
        now_ns, timers, runs = tenure.clock_ns, self._timers, state.runs
        at = bisect_right(runs, self._passed, key=_first_delivery)
        while at < len(runs) and len(due) < most and self._run_due_ns(runs[at]) <= now_ns:
            due += (runs[at].seqs & state.pending) - state.retried
            self._passed, at = runs[at].first_delivery, at + 1
        while timers and len(due) < most and timers[0][0] <= now_ns:
            _, seq, retry = heapq.heappop(timers)
            if state.retries.get(seq) is retry:
                due.append(seq)
        return due

    def set_alarm(self) -> None:
        tenure, runs = self._tenure, self._tenure.state.runs
        at = bisect_right(runs, self._passed, key=_first_delivery)
        if at < len(runs):
            tenure.port.wake(tenure.mono_s(self._run_due_ns(runs[at])))
        if self._timers:
            tenure.port.wake(tenure.mono_s(self._timers[0][0]))

    def _run_due_ns(self, run: Run) -> int:
        return run.at_ns + self._tenure.config.ack_wait


def _first_delivery(run: Run) -> int:
    return run.first_delivery
