"""One run of a replica: Raft, the store and a state machine, joined.

It keeps Raft's rules for its caller: nothing is sent or applied while a ballot is unsaved, and an
entry counts as held only once it is synced. A restart, a snapshot or a loss makes a new driver.
"""

from collections.abc import Callable
from math import inf
from typing import Protocol

from msgspec import msgpack

from jetray.protocol.letters import Address, Channel, Letter
from jetray.protocol.traffic import Probe, ToReplica
from jetray.raft.ballot import Ballot
from jetray.raft.entry import Entry, Kind
from jetray.raft.leader import Leader
from jetray.raft.members import History, Members, Membership
from jetray.raft.messages import Append, Heartbeat, Message, TakeOver
from jetray.raft.peer import Peer
from jetray.replica.assignment import Assignment, Broken, Report
from jetray.replica.erasure import Erasure
from jetray.replica.limits import APPLY_BYTES, APPLY_ENTRIES, HELD_MESSAGES
from jetray.replica.memory_loss import MemoryLoss
from jetray.replica.port import DriverPort
from jetray.replica.repair import Repair
from jetray.replica.site import Site
from jetray.replica.snapshots import Receiver, Sender
from jetray.replica.steering import Steering
from jetray.replica.ties import Ties
from jetray.replica.transfer import AskErased, AskRepair, Chunk, Erased, Taken, Transfer
from jetray.store.damage import Damaged
from jetray.store.store import Checkpoint, SnapshotSink, Store

_decode_raft: Callable[[bytes], Message] = msgpack.Decoder(Message).decode
_decode_traffic: Callable[[bytes], ToReplica] = msgpack.Decoder(ToReplica).decode
_decode_transfer: Callable[[bytes], Transfer] = msgpack.Decoder(Transfer).decode
_decode_report: Callable[[bytes], Report | Broken] = msgpack.Decoder(Report | Broken).decode


class Owner(Protocol):
    """What outlives a driver."""

    def secure(self, ballot: Ballot) -> bool:
        """Like `is_secure`, but has the ballot saved if it is not, and a flush follow."""

    def is_secure(self, ballot: Ballot) -> bool: ...

    def install(self, sink: SnapshotSink) -> None:
        """Close the driver, finish the snapshot, and start a new driver from it."""


def founding(assignment: Assignment) -> Membership:
    return Membership(0, 0, Members({peer: node for node, peer in assignment.founders.items()}))


class Driver:
    def __init__(
        self, site: Site, owner: Owner, assignment: Assignment, ballot: Ballot, store: Store
    ) -> None:
        checkpoint, group = store.checkpoint, assignment.group
        history = History(
            msgpack.decode(checkpoint.members, type=Membership)
            if checkpoint
            else founding(assignment)
        )
        history.extend(store.members_entries())
        self.raft = raft = Peer(
            ballot,
            store,
            history,
            checkpoint.index if checkpoint else 0,
            assignment.volatile,
            site.random,
            site.limits.raft,
            site.now.mono_s,
        )
        raft.given_up = assignment.given_up
        self.memory_loss = MemoryLoss(site, assignment, raft)
        self.ties = Ties(site, group, raft, self._time_changed)
        self._erasure = Erasure(site, raft, store, self._send_transfer, self._release_log)
        self.port = DriverPort(site, assignment, raft, store, self.ties, self._erasure)
        self._site = site
        self._owner = owner
        self._group = group
        self._store = store
        self._term_led: Leader | None = None
        self._lead_due = False  # the machine leads as soon as the group's time is known
        self._sender: Sender | None = None
        self._receiver = Receiver(site, raft, store, self._send_transfer, owner.install)
        self._repair = Repair(raft, store, self._send_transfer, site.limits)
        self._closed = False
        self._syncing = False
        self._counted_index = store.synced_index  # as Raft last heard it
        self._sync_began_s = 0.0
        self._idle_s = inf
        self._release_s = inf
        self._put_off = False  # a follower has stored entries with no flush
        self._catch_up_s = inf
        self._woken = True
        self.machine = site.machines[assignment.kind](self.port, assignment)
        if checkpoint:
            self.machine.restore(checkpoint.state, store.read_parts())

    @property
    def deadline_s(self) -> float:
        port = self.port
        return min(
            self.raft.deadline_s,
            self.raft.leader.linger_s if self.raft.leader else inf,
            self._idle_s,
            self._release_s,
            self._catch_up_s,
            port.wake_s,
            port.steering.deadline_s if port.steering else inf,
            self._sender.deadline_s if self._sender else inf,
            self._receiver.deadline_s,
            self._repair.deadline_s,
            self._erasure.deadline_s,
        )

    def assign(self, assignment: Assignment) -> None:
        self.port.assignment = assignment
        self.raft.given_up = assignment.given_up
        self._woken = True
        self.machine.assign(assignment)

    def link_changed(self, address: Address, up: bool) -> None:
        self._woken = True
        self.machine.link_changed(address, up)

    def deliver(self, letter: Letter) -> None:
        channel = letter.channel
        if channel == Channel.RAFT:
            message = _decode_raft(letter.data)
            if self._admit(message, letter.sender) and self._step(message):
                return
        elif channel == Channel.TRANSFER:
            transfer = _decode_transfer(letter.data)
            if self._admit(transfer, letter.sender):
                self._on_transfer(transfer)
        else:
            self._woken = True
            if channel == Channel.TRAFFIC:
                self._on_traffic(letter.sender, _decode_traffic(letter.data))
            elif channel == Channel.MACHINE:
                self.machine.receive(letter.sender, letter.data)
            elif channel == Channel.REPORT:
                self.machine.report(letter.sender, _decode_report(letter.data))
        self._touch()

    def flush(self) -> None:
        raft, port, now_s = self.raft, self.port, self._site.now.mono_s
        self._catch_up_s = now_s + self._site.limits.catch_up_s if self._put_off else inf
        self._put_off = False
        if now_s >= raft.deadline_s:
            self.ties.stale = True  # a peer that does not answer may be in another actor by now
            self.ties.refresh(now_s)
            raft.tick(now_s)
            self.memory_loss.log_waiting()
            self._follow_role()
        if self._owner.secure(raft.ballot):
            self._apply()
        if now_s >= port.wake_s:
            port.wake_s, self._woken = inf, True
            self.machine.tick()
        if self._woken:
            self._woken = False
            self.machine.flush()
        self._replicate(now_s)
        self._follow_role()
        self.ties.refresh(now_s)
        if raft.outbox and self._owner.is_secure(raft.ballot):
            self._send()
            self._site.push()  # the followers' disks start no later than this one
        self._flush_transfers(now_s)
        self._sync(now_s)
        draining = port.steering is not None and port.steering.successor is not None
        self._site.claims.set(self._group, None if draining else port.route)
        if self._owner.secure(raft.ballot):
            if raft.outbox:
                self._send()
            leader = raft.leader
            if (
                self._woken
                or port.applied < raft.commit
                or (leader and port.reads.ready(leader, port.applied))
            ):
                self._touch()
        else:
            del raft.outbox[:-HELD_MESSAGES]

    def close(self) -> None:
        """The machine hears no more; if it was leading, it may still say goodbye."""
        self._closed = True
        self._end_term()
        self._receiver.close()
        self.ties.close()
        self.port.close()

    def _step(self, message: Message) -> bool:
        """True if no flush need follow.

        That spares the two commonest cases, which lie between a publish and its ack: a follower
        that only has to store entries, and a leader that hears what changes nothing.
        """
        raft, now_s = self.raft, self._site.now.mono_s
        ballot, leader_id = raft.ballot, raft.leader_id
        raft.step(message, now_s)
        if raft.ballot is not ballot or raft.leader_id != leader_id:
            self._follow_role()
            return False
        if raft.outbox:
            return False
        if raft.leader is not None:
            return self._nothing_new() and raft.leader.has_sent_all(message.source)
        if raft.prompt or not isinstance(message, Append) or raft.outlived:
            return False
        self._sync(now_s)
        self._put_off = True
        return self._catch_up_s != inf

    def _nothing_new(self) -> bool:
        port = self.port
        return (
            port.applied == self.raft.commit
            and not port.reads.waiting
            and port.steering is not None
            and port.steering.is_done(port.assignment)
        )

    def _replicate(self, now_s: float) -> None:
        raft, port, base_index = self.raft, self.port, self._store.base_index
        try:
            if port.steering is not None:
                quiet = port.applied == raft.last_index and not port.reads.waiting
                secure = self._owner.is_secure(raft.ballot)
                port.steering.flush(port.assignment, quiet, secure, now_s)
            self.ties.refresh(now_s)
            raft.flush(now_s)
        except Damaged:
            if self._store.base_index == base_index:
                raise
            self._touch()  # the entry was below the checkpoint, so a snapshot takes its place

    def _time_changed(self) -> None:
        self._woken = True
        self._touch()

    def _release_log(self) -> None:
        """Look again at how much log the followers need, and at whether a checkpoint is due."""
        self._release_s = self._site.now.mono_s
        self._touch()

    def _touch(self) -> None:
        self._site.due[self._group] = None

    def _admit(self, message: Message | Transfer, sender: Address) -> bool:
        recovery = self.port.assignment.recovery
        if message.target != self.raft.id or (
            recovery
            and recovery.survivor == self.raft.id
            and message.source < recovery.first_new_peer
        ):
            return False
        self.ties.learn(message.source, sender)
        return True

    def _on_traffic(self, gateway: Address, message: ToReplica) -> None:
        if isinstance(message, Probe):
            self.port.probed(gateway, message.mark)
        else:
            self.machine.serve(gateway, message)

    def _on_transfer(self, transfer: Transfer) -> None:
        now_s = self._site.now.mono_s
        if isinstance(transfer, Chunk):
            self._receiver.take(transfer, now_s)
            self._follow_role()
        elif isinstance(transfer, Taken):
            if self._sender is not None:
                self._sender.taken(transfer, now_s)
        elif isinstance(transfer, AskRepair):
            self._repair.asked(transfer)
        elif isinstance(transfer, AskErased | Erased):
            self._erasure.take(transfer)
        else:
            self._repair.take(transfer, now_s)

    def _flush_transfers(self, now_s: float) -> None:
        if self._sender is not None:
            self._sender.flush(now_s)
        if now_s >= self._receiver.deadline_s:
            self._receiver.close()
        self._repair.flush(now_s)
        self._erasure.flush(now_s)
        if now_s >= self._release_s:
            self._release_s = inf
            self._store.keep_from(self._sender.needed_from() if self._sender else None)
        if self._release_s == inf and self._store.waits_for_follower:
            # No further checkpoint may come, and what is kept may hold an erased message.
            self._release_s = now_s + self._site.limits.idle_s

    def _follow_role(self) -> None:
        leader = self.raft.leader
        if leader is self._term_led:
            return
        self._end_term()
        self._term_led = leader
        if leader is not None:
            self._sender = Sender(self._site, self.raft, leader, self._store, self._send_transfer)
            if self.port.assignment.volatile and self.raft.ballot.epoch == leader.term:
                self.memory_loss.log_new_epoch(empty=leader.first_index == 1)

    def _end_term(self) -> None:
        port, self._lead_due = self.port, False
        if self._sender is not None:
            self._sender.close()
            self._sender = None
        if port.leading:
            port.leading, port.steering, port.route = False, None, None
            self._woken = True
            port.timed_index = 0
            port.reads.lose()
            self._erasure.end_term()
            port.hold_receipts(False)
            self.machine.follow()

    def _apply(self) -> None:
        raft, port = self.raft, self.port
        if port.applied < raft.commit:
            self._woken = True
            stop = min(raft.commit, port.applied + APPLY_ENTRIES) + 1
            for entry in self._store.entries(port.applied + 1, stop, APPLY_BYTES):
                self._apply_entry(entry)
        if self._lead_due and port.time_known:
            self._lead()
        if raft.leader and port.reads.ready(raft.leader, port.applied):
            self._woken = True
            port.reads.finish_confirmed(raft.leader, port.applied)
        if port.applied and self._store.checkpoint_due:
            self._checkpoint()

    def _apply_entry(self, entry: Entry) -> None:
        port = self.port
        if port.reads.waiting:
            port.reads.finish_before(entry.index)
        port.applied = entry.index
        self.machine.apply(entry)
        if entry.index == port.timed_index:
            port.timed_index = 0
            self._site.commits.observe(self._site.now.mono_s - port.timed_since_s)
        if entry.kind == Kind.LEADER and self._term_led and entry.term == self._term_led.term:
            self._lead_due = True

    def _lead(self) -> None:
        port = self.port
        port.leading, self._lead_due, self._woken = True, False, True
        port.steering = Steering(
            self._site, port.address, self.raft, self._clocks_ahead, port.now.wall_ns
        )
        self.machine.lead()

    def _clocks_ahead(self) -> dict[int, bool] | None:
        return self.ties.time.clocks_ahead() if self.machine.expires() else None

    def _checkpoint(self) -> None:
        store, history = self._store, self.raft.history
        image = self.machine.image()
        if image.index < (store.checkpoint.index if store.checkpoint else 1):
            return
        store.keep_from(self._sender.needed_from() if self._sender else None)
        members = msgpack.encode(history.at(image.index))
        history.compact(image.index)
        checkpoint = Checkpoint(image.index, store.term_at(image.index), members, image.state)
        store.save_checkpoint(checkpoint, image.parts, self._touch)

    def _sync(self, now_s: float) -> None:
        store = self._store
        # The store also syncs for its own ends, and Raft does not hear of those.
        if not self._syncing and not self._counted_index == store.synced_index == store.last_index:
            self._syncing = True
            self._idle_s = now_s + self._site.limits.idle_s
            self._sync_began_s = now_s
            store.sync(self._synced)
        elif now_s >= self._idle_s:
            self._idle_s = inf
            store.idle()
            self._touch()  # a checkpoint may have become due

    def _synced(self) -> None:
        raft, store = self.raft, self._store
        if self._closed:  # a snapshot has taken the place of this log
            return
        self._syncing = False
        self._site.syncs.observe(self._site.now.mono_s - self._sync_began_s)
        self._counted_index = store.synced_index
        raft.synced()
        if store.synced_index < store.last_index or not self._owner.is_secure(raft.ballot):
            self._touch()
        elif raft.leader is None:
            self._send()
            self._site.push()
        elif not self._nothing_new():
            self._touch()

    def _send(self) -> None:
        outbox, site, address = self.raft.outbox, self._site, self.port.address
        for message in outbox:
            # These make sense only after the entries that were sent before them.
            in_line = isinstance(message, Append | TakeOver) or (
                isinstance(message, Heartbeat) and not message.answer
            )
            site.send(
                address, self.ties.address(message.target), Channel.RAFT, message, not in_line
            )
        outbox.clear()

    def _send_transfer(self, transfer: Transfer) -> None:
        to = self.ties.address(transfer.target)
        self._site.send(self.port.address, to, Channel.TRANSFER, transfer)
