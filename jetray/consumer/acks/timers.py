"""The `ack_wait`, backoff and nak-delay timers of pending messages.

All first deliveries wait equally long, so their runs time out in order and need no timers of their
own. Only a message that is redelivered, nak'ed or extended gets one.
"""

import heapq
from bisect import bisect_right
from collections.abc import Iterable
from math import inf
from operator import attrgetter
from typing import Final

from jetray.consumer.context import LeaderContext
from jetray.consumer.state.commands import ACK_WAIT
from jetray.consumer.state.delivery_state import DeliveryRun, Redelivery

_SPARE_TIMERS: Final = 64  # stale timers that are always tolerated before the heap is rebuilt

_first_consumer_seq: Final = attrgetter("first_consumer_seq")


class AckTimers:
    """Finds the pending messages whose wait for an ack, or for a retry, is over."""

    def __init__(self, context: LeaderContext) -> None:
        self._context = context
        self._expired_upto = 0  # the first consumer sequence of the last run that timed out
        # A timer is stale once its `Redelivery` is replaced.
        self._timers: list[tuple[int, int, Redelivery]] = []
        self._latest_ns = 0

    @property
    def last_deadline_s(self) -> float:
        """The time by which the timer of every message that is now pending will have run out."""
        state = self._context.state
        if not state.pending:
            return -inf
        run_ns = self._run_due_ns(state.runs[-1]) if state.runs else 0  # a replay is in no run
        return self._context.to_mono_s(max(self._latest_ns, run_ns))

    def rebuild(self) -> None:
        self._expired_upto, self._timers, self._latest_ns = 0, [], 0
        self.restart(self._context.state.retries)

    def restart(self, seqs: Iterable[int]) -> None:
        """Set the timers of these messages from their changed `Redelivery` in the state."""
        config, retries = self._context.config, self._context.state.retries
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

    def pop_overdue(self, most: int) -> list[int]:
        """Return about `most` of the messages whose timers have run out, each only once."""
        context, state = self._context, self._context.state
        if not state.pending:
            self._timers.clear()
            self._latest_ns = 0
            return []
        due: list[int] = []
        now_ns, timers, runs = context.clock_ns, self._timers, state.runs
        at = bisect_right(runs, self._expired_upto, key=_first_consumer_seq)
        while at < len(runs) and len(due) < most and self._run_due_ns(runs[at]) <= now_ns:
            due += (runs[at].seqs & state.pending) - state.retried
            self._expired_upto, at = runs[at].first_consumer_seq, at + 1
        while timers and len(due) < most and timers[0][0] <= now_ns:
            _, seq, retry = heapq.heappop(timers)
            if state.retries.get(seq) is retry:
                due.append(seq)
        return due

    def schedule_tick(self) -> None:
        context, runs = self._context, self._context.state.runs
        at = bisect_right(runs, self._expired_upto, key=_first_consumer_seq)
        if at < len(runs):
            context.replica.schedule_tick(context.to_mono_s(self._run_due_ns(runs[at])))
        if self._timers:
            context.replica.schedule_tick(context.to_mono_s(self._timers[0][0]))

    def _run_due_ns(self, run: DeliveryRun) -> int:
        return run.at_ns + self._context.config.ack_wait
