"""Renews a worker's leases, and kills the worker rather than let a handler outlive its lease.

It runs in a process of its own, because a handler can block the worker's event loop or hold its
GIL. The worker reports each change to a lease through a pipe, before it acts on that change. Times
are from `time.monotonic`, which the two processes share.
"""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct, json

from jetray.protocol.api.group_api import LeaseRenewal
from jetray.workers.gate import wait_at_most
from jetray.workers.group_client import GroupClient

CHECK_S = 0.1  # between checks of the deadlines
GATHER_S = 0.01  # after a report, so that a busy worker does not cost a wake-up for each
LAST_ANSWERS_S = 1.0  # for the answers of finished handlers to be sent, before a kill
SAFE_SHARE = 0.9  # of a lease, within which a handler must be killed if no renewal is confirmed
READ_BYTES = 1 << 16


class LeaseReport(Struct, array_like=True, gc=False):
    """The present state of one of the worker's leases."""

    name: str
    reply: str = ""  # the subject that renews it; empty once the lease is over
    sequence: int = 0
    renewed_s: float = 0.0  # the server granted or renewed it at this time or later
    deadline_s: float = 0.0  # by when its running handler must end; 0 if none is running


_decoder = json.Decoder(LeaseReport)


class Watchdog:
    """Reads a worker's lease reports, renews the leases, and decides when to kill the worker."""

    def __init__(
        self, group: GroupClient, pipe: int, lease_s: float, renew_s: float, in_group: bool = True
    ) -> None:
        """`pipe` has a `LeaseReport` on each line. Leases are renewed when `renew_s` old.

        A plain consumer promises no message to one handler, so a lost lease is no reason to kill.
        """
        os.set_blocking(pipe, False)
        self._group = group
        self._pipe = pipe
        self._lease_s = lease_s
        self._renew_s = renew_s
        self._in_group = in_group
        self._unread = b""
        self._pipe_closed = False
        self._leases: dict[str, LeaseReport] = {}
        self._renewing: dict[str, asyncio.Task[None]] = {}
        self._refused: dict[str, str] = {}  # the reply whose renewal was refused, by lease
        self._last_end_s = 0.0  # when a handler last ended
        self._last_report_s = 0.0

    async def run(self, worker_lives: Callable[[], bool]) -> str | None:
        """Watch the worker. Returns why it must be killed at once, or None when it has ended."""
        check_s = 0.0
        try:
            while not self._pipe_closed and worker_lives():
                await self._await_reports()
                now_s = time.monotonic()
                self._read_reports()
                if now_s >= check_s and not self._pipe_closed:
                    check_s = now_s + CHECK_S
                    if reason := self._reason_to_kill(now_s):
                        return reason
                    self._start_renewals(now_s)
            return None
        finally:
            for task in self._renewing.values():
                task.cancel()

    async def _await_reports(self) -> None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._pipe, readable.set)
        try:
            await wait_at_most(readable, CHECK_S)
        finally:
            loop.remove_reader(self._pipe)
        await asyncio.sleep(GATHER_S)

    def _read_reports(self) -> None:
        with suppress(BlockingIOError):
            while data := os.read(self._pipe, READ_BYTES):
                lines, _, self._unread = (self._unread + data).rpartition(b"\n")
                for report in _decoder.decode_lines(lines):
                    self._on_report(report)
                if len(data) < READ_BYTES:
                    return
            self._pipe_closed = True

    def _on_report(self, report: LeaseReport) -> None:
        self._last_report_s = time.monotonic()
        if before := self._leases.pop(report.name, None):
            report.renewed_s = max(report.renewed_s, before.renewed_s)
            if before.deadline_s:
                self._last_end_s = self._last_report_s
        if report.reply:
            self._leases[report.name] = report
        else:
            self._refused.pop(report.name, None)

    def _reason_to_kill(self, now_s: float) -> str | None:
        running = [lease for lease in self._leases.values() if lease.deadline_s]
        for lease in running if self._in_group else ():
            if self._refused.get(lease.name) == lease.reply:
                return f"the lease of message {lease.sequence} has ended, and its handler has not"
            if now_s - lease.renewed_s > SAFE_SHARE * self._lease_s:
                return f"the server has not renewed the lease of message {lease.sequence} in time"
        ends_s = [lease.deadline_s for lease in running]
        if running and now_s > max(*ends_s, self._last_end_s + LAST_ANSWERS_S):
            return f"the handler of message {running[0].sequence} has timed out, and does not end"
        return None

    def _start_renewals(self, now_s: float) -> None:
        running = any(lease.deadline_s for lease in self._leases.values())
        if not running and now_s - self._last_report_s > self._lease_s:
            return  # the worker is stuck outside its handlers, so others may have its keys
        for name, lease in self._leases.items():
            due = now_s - lease.renewed_s >= self._renew_s
            if due and name not in self._renewing and self._refused.get(name) != lease.reply:
                self._renewing[name] = asyncio.create_task(self._renew(name, lease.reply))

    async def _renew(self, name: str, reply: str) -> None:
        renewal = LeaseRenewal() if self._in_group else None
        try:
            renewed_s = await self._group.renew(reply, renewal, self._lease_s)
        except TimeoutError:
            return
        finally:
            del self._renewing[name]
        if name in self._leases and renewed_s is None:
            self._refused[name] = reply
        elif name in self._leases and renewed_s is not None:
            self._leases[name].renewed_s = renewed_s
