"""Calls the handler on leased messages, and keeps the watchdog informed.

A handler starts only under a lease that is known to be live, and the watchdog then renews that
lease until the handler has ended or the process is gone.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress

from jetray.protocol.api.group_api import LeaseRenewal
from jetray.workers.gate import HandlerGate, wait_at_most
from jetray.workers.group_client import GroupClient, GroupConfig
from jetray.workers.handler import HandlerRunner, being_cancelled
from jetray.workers.leases.lease import Delivery, Lease, Outcome
from jetray.workers.leases.run_length import RUN_S, RunLength
from jetray.workers.message import Message
from jetray.workers.stats import WorkerStats
from jetray.workers.watchdog import LeaseReport
from jetray.workers.watchdog_process import WatchdogProcess

SLOW_S = 0.05  # after which the messages ahead of a slow one are committed without it

Spawn = Callable[[Coroutine[None, None, object]], asyncio.Task[object]]
# Is told of each failure of a handler or of its commit, with a phrase that says when it happened.
OnError = Callable[[BaseException, str], None]

_log = logging.getLogger(__name__)


class _Series:
    """A lease's next few messages, which one thread handles without going back to the loop.

    Each starts from the value that the one before it left. None starts after `RUN_S`.
    """

    def __init__(self, deliveries: list[Delivery], value: bytes | None) -> None:
        self.deliveries = deliveries
        self.value = value
        self.latencies_s: list[float] = []  # of the calls that have returned
        self.started_s = 0.0  # of the call that is running, or else 0
        self._end_s = time.monotonic() + RUN_S

    @property
    def current(self) -> Delivery:
        return self.deliveries[min(len(self.latencies_s), len(self.deliveries) - 1)]

    def advance(self) -> Message | None:
        """Note that the running call, if any, has returned. Returns the next call's message."""
        now_s, latencies_s = time.monotonic(), self.latencies_s
        if self.started_s:
            if effects := self.deliveries[len(latencies_s)].effects:
                effects.is_open, self.value = False, effects.value
            latencies_s.append(now_s - self.started_s)
            if len(latencies_s) == len(self.deliveries) or now_s > self._end_s:
                self.started_s = 0.0
                return None
        delivery, self.started_s = self.deliveries[len(latencies_s)], now_s
        if delivery.effects:
            delivery.effects.open(self.value)
        return delivery.message


class HandlerCalls:
    """Runs a member's handler on one lease's messages, or on a batch from several leases."""

    def __init__(
        self,
        runner: HandlerRunner,
        group: GroupClient,
        config: GroupConfig,
        watchdog: WatchdogProcess,
        gate: HandlerGate,
        spawn: Spawn,
        grace_s: float,
    ) -> None:
        """A handler that is still running `grace_s` after its timeout has its worker killed."""
        self.stats = WorkerStats()
        self.run_length = RunLength(config.max_ack_pending, group.settings.calls_per_worker)
        self.redact = runner.redact
        self._runner = runner
        self._group = group
        self._config = config
        self._watchdog = watchdog
        self._gate = gate
        self._spawn = spawn
        self._grace_s = grace_s
        self._timeout_s = group.settings.handler_timeout_s

    def report(self, lease: Lease) -> None:
        """Tell the watchdog a lease's present state, so that it renews the lease."""
        self._watchdog.report(
            LeaseReport(
                lease.name, lease.last.reply, lease.sequence, lease.renewed_s, lease.deadline_s
            )
        )

    def report_end(self, lease: Lease) -> None:
        self._watchdog.report(LeaseReport(lease.name))

    def may_start(self, lease: Lease) -> bool:
        """Whether a lease's next message may start without `confirm`."""
        return not lease.suspect and self._is_fresh(lease)

    async def confirm(self, lease: Lease) -> bool:
        """Renew a lease that may have ended while it waited, and accept the blame for a suspect.

        Returns whether the lease is live.
        """
        delivery = lease.waiting[0]
        while (renewed_s := await self._renew(delivery, lease.suspect)) is not None:
            lease.renewed_s = renewed_s
            if self._is_fresh(lease):
                return True
        sequence = delivery.message.sequence
        _log.warning("message %d was not started, since its lease has ended", sequence)
        lease.ended = True
        return False

    async def call_series(
        self, lease: Lease, answer_early: Callable[[Lease, Outcome], None]
    ) -> Outcome:
        """Handle the lease's next message, and in a group with state those that soon follow.

        If one of them is slow, `answer_early` gets those before it, and the result lacks them.
        A redelivered message is handled by itself, so that its crash or its refused commit is not
        held against another.
        """
        first, answered = lease.waiting[0], 0
        several = first.effects is not None and first.message.deliveries == 1
        series = _Series(lease.waiting[: None if several else 1], lease.value)
        deliveries, latencies_s = series.deliveries, series.latencies_s

        def on_slow() -> None:
            nonlocal answered
            if 0 < (count := len(latencies_s)) < len(deliveries):
                answered, lease.sequence = count, deliveries[count].message.sequence
                self.report(lease)
                answer_early(lease, Outcome(deliveries[:count]))

        slow, timeout_s, failure = None, self._timeout_s, None
        if len(deliveries) > 1:
            slow, timeout_s = (
                asyncio.get_running_loop().call_later(SLOW_S, on_slow),
                timeout_s + RUN_S,
            )
        try:
            await self._run_watched([lease], series.advance, timeout_s, lambda: series.current)
        except BaseException as error:
            if being_cancelled() or isinstance(error, GeneratorExit):
                raise
            failure = series.current, error
            _close([series.current])
            self.stats.count_call(time.monotonic() - (series.started_s or time.monotonic()))
        finally:
            if slow:
                slow.cancel()
        for latency_s in latencies_s:
            self.stats.count_call(latency_s)
        if latencies_s:
            self.run_length.measure(sum(latencies_s) / len(latencies_s))
        lease.value = series.value
        del lease.waiting[: len(latencies_s)]
        return Outcome(deliveries[answered : len(latencies_s)], failure)

    async def call_batch(self, leases: list[Lease]) -> object:
        """Call the handler on a list with each lease's next message, and return its result."""
        deliveries = [lease.waiting[0] for lease in leases]
        for lease, delivery in zip(leases, deliveries, strict=True):
            if delivery.effects:
                delivery.effects.open(lease.value)
        arguments = iter([[delivery.message for delivery in deliveries], None])
        culprit = deliveries[0] if len(deliveries) == 1 else None
        started_s = time.monotonic()
        try:
            return await self._run_watched(
                leases, arguments.__next__, self._timeout_s, lambda: culprit
            )
        finally:
            _close(deliveries)
            self.stats.count_call(time.monotonic() - started_s)

    async def _run_watched(
        self,
        leases: list[Lease],
        next_argument: Callable[[], object],
        timeout_s: float,
        culprit: Callable[[], Delivery | None],
    ) -> object:
        """Run the handler, and report its start and its end to the watchdog."""
        ended: list[asyncio.Event] = []

        def on_timeout() -> None:
            ended.append(asyncio.Event())
            self._spawn(self._on_handler_timeout(culprit(), ended[0]))

        timer = asyncio.get_running_loop().call_later(timeout_s, on_timeout)
        deadline_s = time.monotonic() + timeout_s + self._grace_s
        for lease in leases:
            lease.sequence, lease.deadline_s = lease.waiting[0].message.sequence, deadline_s
            self.report(lease)
        try:
            return await self._runner.run(next_argument, timeout_s, self._watchdog.flush)
        finally:
            timer.cancel()
            for event in ended:
                event.set()
            for lease in leases:
                lease.deadline_s = 0.0
                self.report(lease)  # it is flushed before any other handler can block the loop

    async def _on_handler_timeout(self, culprit: Delivery | None, ended: asyncio.Event) -> None:
        """Accept the blame, and start no other handler if this one goes on past its grace.

        The watchdog kills this process once the others have ended.
        """
        what = f"message {culprit.message.sequence}" if culprit else "a batch"
        _log.error("the handler of %s has timed out", what)
        blaming = None
        if culprit and self._config.is_group:
            blaming = self._spawn(self._renew(culprit, blame=True))
        await wait_at_most(ended, self._grace_s)
        self._gate.pause()
        await ended.wait()
        self._gate.resume()
        if blaming:
            blaming.cancel()

    def _is_fresh(self, lease: Lease) -> bool:
        return time.monotonic() - lease.renewed_s < self._config.fresh_s

    async def _renew(self, delivery: Delivery, blame: bool) -> float | None:
        delay_s = self._group.settings.retry_delay_s(delivery.message.deliveries) if blame else 0
        renewal = LeaseRenewal(blame, int(delay_s * 1e9))
        with suppress(TimeoutError):
            return await self._group.renew(delivery.reply, renewal, self._config.lease_s)
        return None


def _close(deliveries: Sequence[Delivery]) -> None:
    for delivery in deliveries:
        if delivery.effects:
            delivery.effects.is_open = False
