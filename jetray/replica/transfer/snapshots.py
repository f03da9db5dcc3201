"""Raft's InstallSnapshot: sends a checkpoint and its live messages to a peer that is far behind.

One chunk is in flight at a time. A follower never installs a snapshot whose last entry it already
has.
"""

from collections.abc import Callable
from math import inf

from jetray.raft.leader import RaftLeader
from jetray.raft.peer import RaftPeer
from jetray.raft.progress import ProgressState
from jetray.replica.hosting.context import HostContext
from jetray.replica.transfer.wire import SnapshotAck, SnapshotChunk, TransferMessage
from jetray.store.checkpoint.snapshot import SnapshotInstaller, SnapshotReader
from jetray.store.errors import Damaged
from jetray.store.store import Store


class _Transfer:
    """One snapshot on its way to one peer."""

    def __init__(self, source: SnapshotReader, transfer: int, now_s: float) -> None:
        self.source = source
        self.id = transfer
        self.number = 0
        self.chunk: SnapshotChunk | None = None  # sent and not yet taken
        self.send_s = self.next_chunk_s = self.last_ack_s = now_s


class SnapshotSender:
    """Sends snapshots to the peers whose progress asks for one, during one term of leadership."""

    def __init__(
        self,
        host_context: HostContext,
        raft: RaftPeer,
        leader: RaftLeader,
        store: Store,
        send: Callable[[TransferMessage], None],
    ) -> None:
        self.deadline_s = inf
        self._host_context = host_context
        self._raft = raft
        self._leader = leader
        self._store = store
        self._send = send
        self._transfers: dict[int, _Transfer] = {}
        self._retry_s = -inf

    def first_needed_index(self) -> int:
        """Return the first index that an active peer has yet to be sent, so the log keeps it."""
        leader, now_s = self._leader, self._host_context.now.mono_s
        held = [sending.source.checkpoint.index for sending in self._transfers.values()]
        held += [
            progress.match_index
            for peer, progress in leader.progress.items()
            if progress.state is not ProgressState.SNAPSHOT and leader.is_active(peer, now_s)
        ]
        return min(held, default=self._store.last_index) + 1

    def on_ack(self, taken: SnapshotAck, now_s: float) -> None:
        sending = self._transfers.get(taken.source)
        if sending is None or (sending.id, sending.number) != (taken.transfer_id, taken.number):
            return
        if taken.more:
            sending.number += 1
            sending.chunk, sending.send_s, sending.last_ack_s = None, sending.next_chunk_s, now_s
        else:
            self._end(taken.source, now_s)

    def flush(self, now_s: float) -> None:
        self.deadline_s = inf
        behind = [
            p for p, each in self._leader.progress.items() if each.state is ProgressState.SNAPSHOT
        ]
        if not behind and not self._transfers:
            return
        for peer in [peer for peer in self._transfers if peer not in behind]:
            self._end(peer, now_s)
        for peer in behind:
            if not self._leader.progress[peer].reachable:
                self._end(peer, now_s)
            elif peer not in self._transfers and now_s < self._retry_s:
                self.deadline_s = min(self.deadline_s, self._retry_s)
            else:
                try:
                    self._advance(peer, now_s)
                except Damaged:  # the store has noted it, and repair comes first
                    self._retry_s = now_s + self._host_context.limits.retry_s
                    self._end(peer, now_s)

    def close(self) -> None:
        for sending in self._transfers.values():
            sending.source.close()

    def _advance(self, peer: int, now_s: float) -> None:
        host_context, raft = self._host_context, self._raft
        sending = self._transfers.get(peer)
        if sending is None:
            sending = _Transfer(
                self._store.open_snapshot(), host_context.random.getrandbits(62), now_s
            )
            self._transfers[peer] = sending
            self._store.keep_log_from(self.first_needed_index())
        if now_s - sending.last_ack_s >= host_context.limits.snapshot_timeout_s:
            self._end(peer, now_s)
            return
        if now_s >= sending.send_s:
            if sending.chunk is None:
                data = sending.source.next_chunk(host_context.limits.chunk_bytes)
                checkpoint = sending.source.checkpoint
                sending.chunk = SnapshotChunk(
                    raft.id,
                    peer,
                    raft.term,
                    raft.hard_state.epoch,
                    sending.id,
                    (checkpoint.term, checkpoint.index),
                    sending.number,
                    data,
                )
                sending.next_chunk_s = (
                    now_s + len(data or b"") / host_context.limits.transfer_bytes_per_s
                )
            self._send(sending.chunk)
            sending.send_s = now_s + host_context.limits.retry_s
        self.deadline_s = min(self.deadline_s, sending.send_s)

    def _end(self, peer: int, now_s: float) -> None:
        sending = self._transfers.pop(peer, None)
        if sending is not None:
            sending.source.close()
        self._leader.on_snapshot_ended(peer, now_s)


class SnapshotReceiver:
    """Writes a leader's chunks to the store, and has the finished snapshot installed."""

    def __init__(
        self,
        host_context: HostContext,
        raft: RaftPeer,
        store: Store,
        send: Callable[[TransferMessage], None],
        install: Callable[[SnapshotInstaller], None],
    ) -> None:
        self.deadline_s = inf
        self._host_context = host_context
        self._raft = raft
        self._store = store
        self._send = send
        self._install = install
        self._sink: SnapshotInstaller | None = None
        self._transfer_id = -1
        self._next_number = 0

    def on_chunk(self, chunk: SnapshotChunk, now_s: float) -> None:
        if not self._raft.accept_leader(chunk.source, chunk.term, chunk.epoch, now_s):
            return
        if self._has_entry(*chunk.last_included):
            # Installing now could throw away later entries that have been acknowledged.
            self.close()
            self._send_ack(chunk, more=False)
            return
        if chunk.number == 0 and chunk.transfer_id != self._transfer_id:
            self.close()
            self._sink, self._transfer_id, self._next_number = (
                self._store.begin_install(),
                chunk.transfer_id,
                0,
            )
        sink = self._sink
        if (
            sink is None
            or chunk.transfer_id != self._transfer_id
            or chunk.number > self._next_number
        ):
            self._send_ack(chunk, more=False)
        elif chunk.data is None:
            # The replica starts over from the snapshot, and says so when the chunk is repeated.
            self._sink = None
            self._install(sink)
        else:
            if chunk.number == self._next_number:
                sink.write(chunk.data)
                self._next_number += 1
            self.deadline_s = now_s + self._host_context.limits.snapshot_timeout_s
            self._send_ack(chunk, more=True)

    def close(self) -> None:
        if self._sink is not None:
            self._sink.abort()
        self._sink, self._transfer_id, self.deadline_s = None, -1, inf

    def _has_entry(self, term: int, index: int) -> bool:
        store = self._store
        return index <= self._raft.commit_index or (
            index <= store.last_index and store.term_at(index) == term
        )

    def _send_ack(self, chunk: SnapshotChunk, more: bool) -> None:
        raft = self._raft
        self._send(
            SnapshotAck(raft.id, chunk.source, raft.term, chunk.transfer_id, chunk.number, more)
        )
