"""Keeps a member asking for as many messages as it has room for, and no more."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import NoReturn

import nats.errors
from msgspec import json
from nats.aio.msg import Msg

from jetray.workers.group import Group, Terms
from jetray.workers.settings import Settings

PULL_S = 5.0
PAUSE_S = 0.25  # after a pull is refused, or finds no leader

_log = logging.getLogger(__name__)


class Intake:
    def __init__(self, group: Group, terms: Terms, settings: Settings, member: str) -> None:
        self.inbox = group.client.new_inbox()
        self._group = group
        self._capacity = settings.concurrency * settings.run
        self._max_batch = terms.max_batch or self._capacity
        self._expires_s = min(PULL_S, terms.max_expires_s or PULL_S)
        self._fields = {
            "expires": int(self._expires_s * 1e9),
            "jetray_member": member,
            "jetray_run": settings.run,
        }
        self._asked = 0
        self._held = 0
        self._lapses_s = 0.0  # by when every pull will have been answered, unless it was lost
        self._refused = False
        self._changed = asyncio.Event()

    def took(self) -> None:
        self._asked = max(0, self._asked - 1)
        self._held += 1

    def finished(self, count: int) -> None:
        self._held -= count
        self._changed.set()

    def status(self, status: Msg) -> None:
        headers = status.headers or {}
        if "Nats-Pending-Messages" in headers:
            self._asked = max(0, self._asked - int(headers["Nats-Pending-Messages"]))
        else:
            if headers.get("Status") != "503":
                _log.warning("a pull was refused: %s", headers.get("Description"))
            self._asked, self._refused = 0, True
        self._changed.set()

    async def run(self) -> NoReturn:
        while True:
            if self._refused:
                await asyncio.sleep(PAUSE_S)
                self._refused = False
            self._changed.clear()
            if time.monotonic() >= self._lapses_s:
                self._asked = 0
            room = self._capacity - self._held - self._asked
            if room > 0 and (not self._asked or 4 * room >= self._capacity):
                await self._pull(min(room, self._max_batch))
                continue
            with suppress(TimeoutError):
                async with asyncio.timeout(self._expires_s / 4):
                    await self._changed.wait()

    async def _pull(self, batch: int) -> None:
        self._asked += batch
        self._lapses_s = time.monotonic() + 1.2 * self._expires_s
        body = json.encode({"batch": batch, **self._fields})
        try:
            await self._group.client.publish(self._group.pull_subject, body, self.inbox)
        except nats.errors.OutboundBufferLimitError:
            self._asked, self._refused = 0, True
