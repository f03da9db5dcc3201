"""Replacing damaged messages with a peer's copies.

Within one epoch a live sequence holds the same message on every replica, so any peer will do.
"""

from collections.abc import Callable
from contextlib import suppress
from math import inf

from pyroaring import BitMap64

from jetray.raft.peer import Peer
from jetray.replica.limits import Limits
from jetray.replica.transfer import AskRepair, Copies, Transfer
from jetray.store.damage import Damaged
from jetray.store.store import Store


class Repair:
    def __init__(
        self, raft: Peer, store: Store, send: Callable[[Transfer], None], limits: Limits
    ) -> None:
        self.deadline_s = inf
        self._raft = raft
        self._store = store
        self._send = send
        self._limits = limits
        self._turn = 0

    def flush(self, now_s: float) -> None:
        raft, store = self._raft, self._store
        if not store.flawed or not (damaged := store.damaged):
            self.deadline_s = inf
            return
        others = [peer for peer in raft.members.peers if peer != raft.id]
        if not others:
            self.deadline_s = inf
        elif self.deadline_s == inf or now_s >= self.deadline_s:
            self._turn += 1
            self.deadline_s = now_s + self._limits.retry_s
            peer = others[self._turn % len(others)]
            self._send(AskRepair(raft.id, peer, raft.term, raft.ballot.epoch, damaged.serialize()))

    def asked(self, ask: AskRepair) -> None:
        raft = self._raft
        if ask.epoch == raft.ballot.epoch:
            data = self._store.export(BitMap64.deserialize(ask.sequences), self._limits.chunk_bytes)
            self._send(Copies(raft.id, ask.source, raft.term, ask.epoch, data))

    def take(self, copies: Copies, now_s: float) -> None:
        if copies.epoch == self._raft.ballot.epoch:
            with suppress(Damaged):
                self._store.repair(copies.data)
            pause_s = len(copies.data) / self._limits.transfer_bytes_per_s
            if len(copies.data) >= self._limits.chunk_bytes // 2:  # there is probably more
                self.deadline_s = min(self.deadline_s, now_s + pause_s)
