"""Raft's InstallSnapshot: sends a checkpoint and its live messages to a peer that is far behind.

One chunk is in flight at a time. A follower never installs a snapshot whose last entry it already
has.
"""

from collections.abc import Callable
from math import inf

from jetray.raft.leader import RaftLeader
from jetray.raft.progress import ProgressState
from jetray.replica.local_peer import LocalPeer
from jetray.replica.transfer.wire import SnapshotAck, SnapshotChunk
from jetray.store.checkpoint.snapshot import SnapshotInstaller, SnapshotReader
from jetray.store.errors import Damaged


class _Transfer:
    """One snapshot on its way to one peer."""

    def __init__(self, source: SnapshotReader, transfer_id: int, now_s: float) -> None:
        self.source = source
        self.id = transfer_id
        self.number = 0
        self.chunk: SnapshotChunk | None = None  # sent and not yet acknowledged
        self.send_s = self.next_chunk_s = self.last_ack_s = now_s


class SnapshotSender:
    """Sends snapshots to the peers whose progress asks for one, during one term of leadership."""

    def __init__(self, local: LocalPeer, leader: RaftLeader) -> None:
        self.deadline_s = inf
        self._local = local
        self._leader = leader
        self._transfers: dict[int, _Transfer] = {}
        self._retry_s = -inf

    def first_needed_index(self) -> int:
        """Return the first index that an active peer has yet to be sent, so the log keeps it."""
        leader, now_s = self._leader, self._local.now_s
        indexes = [transfer.source.checkpoint.index for transfer in self._transfers.values()]
        indexes += [
            progress.match_index
            for peer, progress in leader.progress.items()
            if progress.state is not ProgressState.SNAPSHOT and leader.is_active(peer, now_s)
        ]
        return min(indexes, default=self._local.store.last_index) + 1

    def on_ack(self, ack: SnapshotAck) -> None:
        transfer, now_s = self._transfers.get(ack.source), self._local.now_s
        if transfer is None or (transfer.id, transfer.number) != (ack.transfer_id, ack.number):
            return
        if ack.more:
            transfer.number, transfer.chunk = transfer.number + 1, None
            transfer.send_s, transfer.last_ack_s = transfer.next_chunk_s, now_s
        else:
            self._end(ack.source, now_s)

    def flush(self, now_s: float) -> None:
        self.deadline_s = inf
        progress = self._leader.progress
        behind = [peer for peer, each in progress.items() if each.state is ProgressState.SNAPSHOT]
        if not behind and not self._transfers:
            return
        for peer in [peer for peer in self._transfers if peer not in behind]:
            self._end(peer, now_s)
        for peer in behind:
            if not progress[peer].reachable:
                self._end(peer, now_s)
            elif peer not in self._transfers and now_s < self._retry_s:
                self.deadline_s = min(self.deadline_s, self._retry_s)
            else:
                try:
                    self._advance(peer, now_s)
                except Damaged:  # the store has recorded it, and repair comes first
                    self._retry_s = now_s + self._local.limits.retry_s
                    self._end(peer, now_s)

    def close(self) -> None:
        for transfer in self._transfers.values():
            transfer.source.close()

    def _advance(self, peer: int, now_s: float) -> None:
        """Start a peer's snapshot, send or repeat its next chunk, or give it up."""
        local, limits = self._local, self._local.limits
        transfer = self._transfers.get(peer)
        if transfer is None:
            source, random = local.store.open_snapshot(), local.host_context.random
            transfer = self._transfers[peer] = _Transfer(source, random.getrandbits(62), now_s)
            local.store.keep_log_from(self.first_needed_index())
        if now_s - transfer.last_ack_s >= limits.snapshot_timeout_s:
            self._end(peer, now_s)
            return
        if now_s >= transfer.send_s:
            if transfer.chunk is None:
                data = transfer.source.next_chunk(limits.chunk_bytes)
                raft, checkpoint = local.raft, transfer.source.checkpoint
                header = raft.id, peer, raft.term, raft.hard_state.epoch, transfer.id
                last_included = checkpoint.term, checkpoint.index
                transfer.chunk = SnapshotChunk(*header, last_included, transfer.number, data)
                transfer.next_chunk_s = now_s + len(data or b"") / limits.transfer_bytes_per_s
            local.send_transfer(transfer.chunk)
            transfer.send_s = now_s + limits.retry_s
        self.deadline_s = min(self.deadline_s, transfer.send_s)

    def _end(self, peer: int, now_s: float) -> None:
        transfer = self._transfers.pop(peer, None)
        if transfer is not None:
            transfer.source.close()
        self._leader.on_snapshot_ended(peer, now_s)


class SnapshotReceiver:
    """Writes a leader's chunks to the store, and has the finished snapshot installed."""

    def __init__(self, local: LocalPeer, install: Callable[[SnapshotInstaller], None]) -> None:
        self.deadline_s = inf
        self._local = local
        self._install = install
        self._installer: SnapshotInstaller | None = None
        self._transfer_id = -1
        self._next_number = 0

    def on_chunk(self, chunk: SnapshotChunk) -> None:
        now_s = self._local.now_s
        if not self._local.raft.accept_leader(chunk.source, chunk.term, chunk.epoch, now_s):
            return
        if self._has_entry(*chunk.last_included):
            # Installing now could throw away later entries that have been acknowledged.
            self.close()
            self._send_ack(chunk, more=False)
            return
        if chunk.number == 0 and chunk.transfer_id != self._transfer_id:
            self.close()
            self._installer = self._local.store.begin_install()
            self._transfer_id, self._next_number = chunk.transfer_id, 0
        installer = self._installer if chunk.transfer_id == self._transfer_id else None
        if installer is None or chunk.number > self._next_number:
            self._send_ack(chunk, more=False)
        elif chunk.data is None:
            # The replica starts over from the snapshot, and says so when the chunk is repeated.
            self._installer = None
            self._install(installer)
        else:
            if chunk.number == self._next_number:
                installer.write(chunk.data)
                self._next_number += 1
            self.deadline_s = now_s + self._local.limits.snapshot_timeout_s
            self._send_ack(chunk, more=True)

    def close(self) -> None:
        if self._installer is not None:
            self._installer.abort()
        self._installer, self._transfer_id, self.deadline_s = None, -1, inf

    def _has_entry(self, term: int, index: int) -> bool:
        store, committed = self._local.store, index <= self._local.raft.commit_index
        return committed or (index <= store.last_index and store.term_at(index) == term)

    def _send_ack(self, chunk: SnapshotChunk, more: bool) -> None:
        raft = self._local.raft
        ack = SnapshotAck(raft.id, chunk.source, raft.term, chunk.transfer_id, chunk.number, more)
        self._local.send_transfer(ack)
