"""What a node knows for good. An update counts, and is acted on, only once it is on disk."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from jetray.actors.journal import Journal, Record, Started
from jetray.actors.limits import TICK_S
from jetray.meta.catalog import Catalog, Update

_log = logging.getLogger(__name__)

OffLoop = Callable[..., Awaitable[Any]]


class Records:
    def __init__(self, node: str, directory: Path, joined: bool) -> None:
        self.catalog = Catalog()
        self._node = node
        self._started: dict[str, int] = {}
        self._journal = Journal(directory)
        self._queue: list[Record] = []
        self._work = asyncio.Event()
        self._failing = False
        for record in self._journal.read():
            if isinstance(record, Started):
                self._started |= record.peers
            else:
                self.catalog.apply(record)
        self.accepted = self.catalog.revision  # with what is on its way to the disk
        self.lost = joined and self.accepted < 0  # until meta has sent the catalog again

    def accept(self, update: Update) -> bool:
        """False if it is old, or leaves a gap."""
        if update.revision <= self.accepted or update.base not in (None, self.accepted):
            return False
        self.accepted = update.revision
        self._add(update)
        return True

    def has_started(self, group: str, peer: int) -> bool:
        return self._started.get(group) == peer

    def mark_started(self, group: str, peer: int) -> None:
        if not self.has_started(group, peer):
            self._started[group] = peer
            self._add(Started({group: peer}))

    async def keep(self, off_loop: OffLoop, applied: Callable[[Update, list[str]], None]) -> None:
        """Write what comes, for ever. `applied` gets each update, and the groups it touched."""
        if self.catalog.revision >= 0:
            self._work.set()  # to mend a damaged copy
        while True:
            await self._work.wait()
            self._work.clear()
            records, self._queue = self._queue, []
            await self._write(off_loop, records)
            for record in records:
                if isinstance(record, Update):
                    groups = self.catalog.apply(record) or []
                    if self.lost:
                        self._assume_started()
                    applied(record, groups)
            if self._failing:
                asyncio.get_running_loop().call_later(TICK_S, self._work.set)

    async def _write(self, off_loop: OffLoop, records: list[Record]) -> None:
        try:
            if self._journal.wants_rewrite:
                await off_loop(self._journal.rewrite, self._snapshot() + records)
            elif records:
                await off_loop(self._journal.append, records)
        except OSError as error:
            # Go on all the same: the order that would make room on a full disk is an update too.
            if not self._failing:
                _log.error("cannot write the catalog, and will keep trying: %s", error)
            self._failing = True
        else:
            self._failing = False

    @property
    def durable(self) -> bool:
        return not self._failing

    def _assume_started(self) -> None:
        """Any of them may have voted before, so none may start as if it never had."""
        for group, peer in self.catalog.held_by(self._node).items():
            self.mark_started(group, peer)
        self.lost = self.catalog.revision == 0

    def _add(self, record: Record) -> None:
        self._queue.append(record)
        self._work.set()

    def _snapshot(self) -> list[Record]:
        if self.catalog.revision < 0:
            return []
        held = self.catalog.held_by(self._node)
        self._started = {group: peer for group, peer in self._started.items() if group in held}
        return [self.catalog.whole(), Started(dict(self._started))]
