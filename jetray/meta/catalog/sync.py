"""Brings each node's copy of the catalog up to the committed one.

Only committed updates are sent. A lost one is sent again when a heartbeat shows the gap.
"""

from collections import deque
from math import inf

from jetray.meta.catalog.catalog import Catalog, CatalogUpdate
from jetray.meta.limits import HISTORY_BYTES, HISTORY_UPDATES, RESEND_S
from jetray.replica.machine import ReplicaContext
from jetray.wire.envelope import NODE_MAILBOX, Address


class CatalogSync:
    """Sends nodes each new update, and the recent ones or the whole catalog if they are behind."""

    def __init__(self, replica: ReplicaContext, catalog: Catalog) -> None:
        self._replica = replica
        self._catalog = catalog
        self._history: deque[tuple[CatalogUpdate, int]] = deque()
        self._history_bytes = 0
        self._sent: dict[str, int] = {}  # the revision that a node has, if no update was lost
        self._resent: dict[str, tuple[int, float]] = {}

    def on_committed(self, update: CatalogUpdate, size_bytes: int) -> None:
        """Remember a committed update, and send it to the nodes that have the one before it."""
        self._history.append((update, size_bytes))
        self._history_bytes += size_bytes
        while self._history_bytes > HISTORY_BYTES or len(self._history) > HISTORY_UPDATES:
            self._history_bytes -= self._history.popleft()[1]
        for node, revision in self._sent.items():
            if revision == update.base:
                self._send(node, update)

    def catch_up(self, node: str, revision: int) -> None:
        """Send a node what it lacks after the revision in its heartbeat. For the leader only."""
        now_s = self._replica.now.mono_s
        if revision >= self._catalog.revision:
            self._sent[node] = revision
            return
        last_revision, last_s = self._resent.get(node, (-1, -inf))
        if revision == last_revision and now_s < last_s + RESEND_S:
            return
        self._resent[node] = revision, now_s
        missing = [update for update, _ in self._history if update.revision > revision]
        if not missing or missing[0].base != revision:
            missing = [self._catalog.full_update()]
        for update in missing:
            self._send(node, update)

    def stop(self) -> None:
        self._sent.clear()
        self._resent.clear()

    def _send(self, node: str, update: CatalogUpdate) -> None:
        self._sent[node] = update.revision
        self._replica.send_to_machine(Address(node, NODE_MAILBOX), update)
