"""Replaces damaged messages with a peer's copies.

Within one epoch a live sequence holds the same message on every replica, so any peer will do.
"""

from collections.abc import Callable
from contextlib import suppress
from math import inf

from pyroaring import BitMap64

from jetray.raft.peer import RaftPeer
from jetray.replica.limits import Limits
from jetray.replica.transfer.wire import RepairRequest, RepairResponse, TransferMessage
from jetray.store.errors import Damaged
from jetray.store.store import Store


class Repairer:
    """Asks the peers in turn for this replica's damaged messages, and answers their requests."""

    def __init__(
        self, raft: RaftPeer, store: Store, send: Callable[[TransferMessage], None], limits: Limits
    ) -> None:
        self.deadline_s = inf
        self._raft = raft
        self._store = store
        self._send = send
        self._limits = limits
        self._turn = 0

    def flush(self, now_s: float) -> None:
        raft, store = self._raft, self._store
        if not store.may_have_damage or not (damaged := store.damaged):
            self.deadline_s = inf
            return
        others = [peer for peer in raft.members.peers if peer != raft.id]
        if not others:
            self.deadline_s = inf
        elif self.deadline_s == inf or now_s >= self.deadline_s:
            self._turn += 1
            self.deadline_s = now_s + self._limits.retry_s
            peer = others[self._turn % len(others)]
            self._send(
                RepairRequest(raft.id, peer, raft.term, raft.hard_state.epoch, damaged.serialize())
            )

    def on_request(self, request: RepairRequest) -> None:
        raft = self._raft
        if request.epoch == raft.hard_state.epoch:
            data = self._store.export_copies(
                BitMap64.deserialize(request.sequences), self._limits.chunk_bytes
            )
            self._send(RepairResponse(raft.id, request.source, raft.term, request.epoch, data))

    def on_response(self, response: RepairResponse, now_s: float) -> None:
        if response.epoch == self._raft.hard_state.epoch:
            with suppress(Damaged):
                self._store.repair(response.data)
            pause_s = len(response.data) / self._limits.transfer_bytes_per_s
            if len(response.data) >= self._limits.chunk_bytes // 2:  # there is probably more
                self.deadline_s = min(self.deadline_s, now_s + pause_s)
