"""A node's durable copy of the catalog, and its record of which replicas it has started.

An update is applied, and acted on, only once it has been written. The exception is a failing disk:
the update that would make room on it must still be applied.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from jetray.actors.data_dir.journal import CatalogJournal, JournalRecord, StartedReplicas
from jetray.actors.limits import TICK_S
from jetray.meta.catalog.catalog import Catalog, CatalogUpdate

_log = logging.getLogger(__name__)

RunInThread = Callable[..., Awaitable[Any]]


class CatalogStore:
    """Holds the node's catalog in memory, and writes each update to the journal first."""

    def __init__(self, node: str, directory: Path, joined: bool) -> None:
        self.catalog = Catalog()
        self._node = node
        self._started: dict[str, int] = {}
        self._journal = CatalogJournal(directory)
        self._queue: list[JournalRecord] = []
        self._wakeup = asyncio.Event()
        self.durable = True  # everything that has been applied is on disk
        for record in self._journal.read():
            if isinstance(record, StartedReplicas):
                self._started |= record.peers
            else:
                self.catalog.apply(record)
        self.accepted_revision = self.catalog.revision  # counting updates that await a write
        # The journal was lost, and meta has yet to send the catalog again.
        self.lost = joined and self.accepted_revision < 0

    def accept(self, update: CatalogUpdate) -> bool:
        """Queue an update to be written. Returns False if it is old, or would leave a gap."""
        accepted = self.accepted_revision
        if update.revision <= accepted or update.base not in (None, accepted):
            return False
        self.accepted_revision = update.revision
        self._add(update)
        return True

    def has_started(self, group: str, peer: int) -> bool:
        """Whether a replica has run here before, and so may have voted."""
        return self._started.get(group) == peer

    def mark_started(self, group: str, peer: int) -> None:
        if not self.has_started(group, peer):
            self._started[group] = peer
            self._add(StartedReplicas({group: peer}))

    async def run(
        self, in_thread: RunInThread, applied: Callable[[CatalogUpdate, list[str]], None]
    ) -> None:
        """Write and apply queued records for ever.

        `applied` is called with each update, and the Raft groups that it changed.
        """
        if self.catalog.revision >= 0:
            self._wakeup.set()  # to repair a damaged copy
        while True:
            await self._wakeup.wait()
            self._wakeup.clear()
            records, self._queue = self._queue, []
            await self._write(in_thread, records)
            for record in records:
                if isinstance(record, CatalogUpdate):
                    groups = self.catalog.apply(record) or []
                    if self.lost:
                        self._assume_started()
                    applied(record, groups)
            if not self.durable:
                asyncio.get_running_loop().call_later(TICK_S, self._wakeup.set)

    async def _write(self, in_thread: RunInThread, records: list[JournalRecord]) -> None:
        try:
            if self._journal.needs_rewrite:
                await in_thread(self._journal.rewrite, self._snapshot() + records)
            elif records:
                await in_thread(self._journal.append, records)
        except OSError as error:
            # Go on anyway: the tombstone that would make room on a full disk is an update too.
            if self.durable:
                _log.error("cannot write the catalog, and will keep trying: %s", error)
            self.durable = False
        else:
            self.durable = True

    def _assume_started(self) -> None:
        """Mark every replica as started, after the journal was lost: any of them may have voted."""
        for group, peer in self.catalog.replicas_on(self._node).items():
            self.mark_started(group, peer)
        self.lost = self.catalog.revision == 0

    def _add(self, record: JournalRecord) -> None:
        self._queue.append(record)
        self._wakeup.set()

    def _snapshot(self) -> list[JournalRecord]:
        if self.catalog.revision < 0:
            return []
        held = self.catalog.replicas_on(self._node)
        self._started = {group: peer for group, peer in self._started.items() if group in held}
        return [self.catalog.full_update(), StartedReplicas(dict(self._started))]
