"""Sending a checkpoint and its live messages to a peer that the log no longer reaches."""

from collections.abc import Callable
from math import inf

from jetray.raft.leader import Leader
from jetray.raft.peer import Peer
from jetray.raft.progress import Mode
from jetray.replica.site import Site
from jetray.replica.transfer import Chunk, Taken, Transfer
from jetray.store.damage import Damaged
from jetray.store.store import SnapshotSink, SnapshotSource, Store


class _Sending:
    def __init__(self, source: SnapshotSource, transfer: int, now_s: float) -> None:
        self.source = source
        self.transfer = transfer
        self.number = 0
        self.chunk: Chunk | None = None  # sent and not yet taken
        self.send_s = self.next_s = self.progress_s = now_s


class Sender:
    """Lives for one term of leadership."""

    def __init__(
        self, site: Site, raft: Peer, leader: Leader, store: Store, send: Callable[[Transfer], None]
    ) -> None:
        self.deadline_s = inf
        self._site = site
        self._raft = raft
        self._leader = leader
        self._store = store
        self._send = send
        self._sending: dict[int, _Sending] = {}
        self._retry_s = -inf

    def needed_from(self) -> int:
        """The first entry that a working peer still has to be sent."""
        leader, now_s = self._leader, self._site.now.mono_s
        held = [sending.source.checkpoint.index for sending in self._sending.values()]
        held += [
            progress.durable
            for peer, progress in leader.progress.items()
            if progress.mode is not Mode.SNAPSHOT and leader.active(peer, now_s)
        ]
        return min(held, default=self._store.last_index) + 1

    def taken(self, taken: Taken, now_s: float) -> None:
        sending = self._sending.get(taken.source)
        if sending is None or (sending.transfer, sending.number) != (taken.transfer, taken.number):
            return
        if taken.more:
            sending.number += 1
            sending.chunk, sending.send_s, sending.progress_s = None, sending.next_s, now_s
        else:
            self._end(taken.source, now_s)

    def flush(self, now_s: float) -> None:
        self.deadline_s = inf
        behind = [p for p, each in self._leader.progress.items() if each.mode is Mode.SNAPSHOT]
        if not behind and not self._sending:
            return
        for peer in [peer for peer in self._sending if peer not in behind]:
            self._end(peer, now_s)
        for peer in behind:
            if not self._leader.progress[peer].reachable:
                self._end(peer, now_s)
            elif peer not in self._sending and now_s < self._retry_s:
                self.deadline_s = min(self.deadline_s, self._retry_s)
            else:
                try:
                    self._advance(peer, now_s)
                except Damaged:  # the store has noted it, and repair comes first
                    self._retry_s = now_s + self._site.limits.retry_s
                    self._end(peer, now_s)

    def close(self) -> None:
        for sending in self._sending.values():
            sending.source.close()

    def _advance(self, peer: int, now_s: float) -> None:
        site, raft = self._site, self._raft
        sending = self._sending.get(peer)
        if sending is None:
            sending = _Sending(self._store.open_snapshot(), site.random.getrandbits(62), now_s)
            self._sending[peer] = sending
            self._store.keep_from(self.needed_from())
        if now_s - sending.progress_s >= site.limits.abandon_s:
            self._end(peer, now_s)
            return
        if now_s >= sending.send_s:
            if sending.chunk is None:
                data = sending.source.next_chunk(site.limits.chunk_bytes)
                checkpoint = sending.source.checkpoint
                sending.chunk = Chunk(
                    raft.id,
                    peer,
                    raft.term,
                    raft.ballot.epoch,
                    sending.transfer,
                    (checkpoint.term, checkpoint.index),
                    sending.number,
                    data,
                )
                sending.next_s = now_s + len(data or b"") / site.limits.transfer_bytes_per_s
            self._send(sending.chunk)
            sending.send_s = now_s + site.limits.retry_s
        self.deadline_s = min(self.deadline_s, sending.send_s)

    def _end(self, peer: int, now_s: float) -> None:
        sending = self._sending.pop(peer, None)
        if sending is not None:
            sending.source.close()
        self._leader.snapshot_ended(peer, now_s)


class Receiver:
    def __init__(
        self,
        site: Site,
        raft: Peer,
        store: Store,
        send: Callable[[Transfer], None],
        install: Callable[[SnapshotSink], None],
    ) -> None:
        self.deadline_s = inf
        self._site = site
        self._raft = raft
        self._store = store
        self._send = send
        self._install = install
        self._sink: SnapshotSink | None = None
        self._transfer = -1
        self._next = 0

    def take(self, chunk: Chunk, now_s: float) -> None:
        if not self._raft.accept_leader(chunk.source, chunk.term, chunk.epoch, now_s):
            return
        if self._holds(*chunk.at):
            # Installing now could throw away later entries that have been acknowledged.
            self.close()
            self._answer(chunk, more=False)
            return
        if chunk.number == 0 and chunk.transfer != self._transfer:
            self.close()
            self._sink, self._transfer, self._next = self._store.begin_install(), chunk.transfer, 0
        sink = self._sink
        if sink is None or chunk.transfer != self._transfer or chunk.number > self._next:
            self._answer(chunk, more=False)
        elif chunk.data is None:
            # The replica starts over from the snapshot, and says so when the chunk is repeated.
            self._sink = None
            self._install(sink)
        else:
            if chunk.number == self._next:
                sink.write(chunk.data)
                self._next += 1
            self.deadline_s = now_s + self._site.limits.abandon_s
            self._answer(chunk, more=True)

    def close(self) -> None:
        if self._sink is not None:
            self._sink.abort()
        self._sink, self._transfer, self.deadline_s = None, -1, inf

    def _holds(self, term: int, index: int) -> bool:
        store = self._store
        return index <= self._raft.commit or (
            index <= store.last_index and store.term_at(index) == term
        )

    def _answer(self, chunk: Chunk, more: bool) -> None:
        raft = self._raft
        self._send(Taken(raft.id, chunk.source, raft.term, chunk.transfer, chunk.number, more))
