"""Keeps a member pulling as many messages as it has room for, and no more.

A new member pulls one message at a time until it gets one that is no suspect. So a message whose
mere receipt kills a worker ends up as a worker's only lease, and the group can blame it.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from typing import NoReturn

import nats.errors
from msgspec import Struct, json

from jetray.workers.gate import wait_at_most
from jetray.workers.group_client import PAUSE_S, GroupClient, GroupConfig

PULL_S = 2.5  # less than `GroupConfig.fresh_s`, so that a delivery can start without a renewal
LATE_S = 1.0  # after its expiry, a pull that has had no answer counts as lost

_log = logging.getLogger(__name__)


class _Pull(Struct, gc=False):
    sent_s: float
    left: int  # messages that it may still bring


class Puller:
    """Sends a member's pull requests, and tracks how much of them is outstanding."""

    def __init__(self, group: GroupClient, config: GroupConfig, run: Callable[[], int]) -> None:
        """`run()` gives the most messages of one key to ask for in one lease."""
        self.inbox = group.client.new_inbox()
        self._group = group
        self._in_group = config.is_group
        self._run = run
        self._leases = group.settings.leases_per_worker
        self._max_batch = config.max_batch
        self._expires_s = min(PULL_S, config.max_expires / 1e9 or PULL_S)
        self._requested = 0  # messages that the outstanding pulls may still bring
        self._pulls: deque[_Pull] = deque()
        self._maybe_late = 0  # so many deliveries may yet come for pulls that were given up
        self._held = 0  # messages that were delivered and are not finished
        self._pulls_expire_s = 0.0  # by when every pull will have been answered, unless it was lost
        self._refused = False
        self._one_at_a_time = True
        self._changed = asyncio.Event()

    @property
    def _capacity(self) -> int:
        return self._leases * self._run()

    @property
    def is_idle(self) -> bool:
        """Whether every delivery is finished, and a pull is outstanding."""
        return not self._held and self._requested > 0

    def on_delivery(self, suspect: bool) -> float:
        """Count a delivery, and return a time before which its lease cannot have begun.

        A delivery may have lain in the socket for long, while the process was blocked or paused.
        """
        pulled_s = self._pulls[0].sent_s if self._pulls and not self._maybe_late else 0.0
        if self._maybe_late:
            self._maybe_late -= 1
        self._count_answered(1)
        self._held += 1
        if self._one_at_a_time and not suspect:
            self._one_at_a_time = False
            self._changed.set()
        return pulled_s

    def wake(self) -> None:
        self._changed.set()

    def on_finished(self, count: int) -> None:
        """Free the room that `count` messages took up."""
        self._held -= count
        self._changed.set()

    def on_status(self, headers: dict[str, str]) -> None:
        """Count the end of a pull, or back off if the pull was refused."""
        if "Nats-Pending-Messages" in headers:
            self._count_answered(int(headers["Nats-Pending-Messages"]))
        else:
            if headers.get("Status") != "503":
                _log.warning("a pull was refused: %s", headers.get("Description"))
            self._abandon_pulls()
            self._refused = True
        self._changed.set()

    async def run(self, may_pull: Callable[[], bool]) -> NoReturn:
        """Pull whenever there is room and `may_pull()` is true. Call `wake` when it becomes so."""
        while True:
            if self._refused:
                await asyncio.sleep(PAUSE_S)
                self._refused = False
            self._changed.clear()
            if time.monotonic() >= self._pulls_expire_s:
                self._abandon_pulls()
            room = (1 if self._one_at_a_time else self._capacity) - self._held - self._requested
            if room > 0 and may_pull() and (not self._requested or 4 * room >= self._capacity):
                await self._pull(min(room, self._max_batch or room))
            else:
                await wait_at_most(self._changed, self._expires_s / 4)

    async def _pull(self, batch: int) -> None:
        self._requested += batch
        self._pulls.append(_Pull(time.monotonic(), batch))
        self._pulls_expire_s = time.monotonic() + self._expires_s + LATE_S
        fields: dict[str, object] = {"batch": batch, "expires": int(self._expires_s * 1e9)}
        if self._in_group:
            member, run = self._group.name, self._run()
            fields.update(jetray_member=member, jetray_run=run, jetray_supervised=True)
        body = json.encode(fields)
        try:
            await self._group.client.publish(self._group.pull_subject, body, self.inbox)
        except nats.errors.OutboundBufferLimitError:
            self._abandon_pulls()
            self._refused = True

    def _count_answered(self, count: int) -> None:
        """Count requested messages that have come, or that never will."""
        pulls = self._pulls
        self._requested = self._requested - count if self._requested > count else 0
        while pulls and pulls[0].left <= count:
            count -= pulls.popleft().left
        if pulls:
            pulls[0].left -= count

    def _abandon_pulls(self) -> None:
        """Stop waiting for the outstanding pulls, though their messages may still come."""
        most = 2 * max(self._capacity, self._requested)
        self._maybe_late = min(self._maybe_late + self._requested, max(most, self._maybe_late))
        self._count_answered(self._requested)
