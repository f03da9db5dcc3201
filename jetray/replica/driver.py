"""The loop that joins Raft, the store and a state machine: etcd's `Ready` loop.

It keeps Raft's rules: nothing is sent or applied while the hard state is unsaved, and an entry
counts as held only once it is synced. A restart, a snapshot or a loss of entries makes a new
driver.
"""

from collections.abc import Callable
from math import inf
from typing import Protocol

from msgspec import msgpack

from jetray.raft.entry import Entry, EntryKind
from jetray.raft.hard_state import HardState
from jetray.raft.leader import RaftLeader
from jetray.raft.members import Members, Membership, MembershipHistory
from jetray.raft.messages import AppendEntries, Heartbeat, RaftMessage, TimeoutNow
from jetray.raft.peer import RaftPeer
from jetray.replica.assignment import Assignment, FailureReport, MembershipReport
from jetray.replica.context import DriverContext
from jetray.replica.hosting.context import HostContext
from jetray.replica.limits import APPLY_BYTES, APPLY_ENTRIES, MAX_UNSENT_MESSAGES
from jetray.replica.peers.failure_detector import FailureDetector
from jetray.replica.peers.memory_loss import MemoryLossReporter
from jetray.replica.peers.reconfiguration import Reconfigurer
from jetray.replica.transfer.erasure import Eraser
from jetray.replica.transfer.repair import Repairer
from jetray.replica.transfer.snapshots import SnapshotReceiver, SnapshotSender
from jetray.replica.transfer.wire import (
    ErasureAck,
    ErasureQuery,
    RepairRequest,
    SnapshotAck,
    SnapshotChunk,
    TransferMessage,
)
from jetray.store.checkpoint.manifest import Checkpoint
from jetray.store.checkpoint.snapshot import SnapshotInstaller
from jetray.store.errors import Damaged
from jetray.store.store import Store
from jetray.wire.envelope import Address, Channel, Envelope
from jetray.wire.gateway import FlowProbe, ToReplica

_decode_raft: Callable[[bytes], RaftMessage] = msgpack.Decoder(RaftMessage).decode
_decode_client: Callable[[bytes], ToReplica] = msgpack.Decoder(ToReplica).decode
_decode_transfer: Callable[[bytes], TransferMessage] = msgpack.Decoder(TransferMessage).decode
_decode_report: Callable[[bytes], MembershipReport | FailureReport] = msgpack.Decoder(
    MembershipReport | FailureReport
).decode


class DriverOwner(Protocol):
    """What a driver needs from its `Replica`, which outlives it."""

    def persist(self, hard_state: HardState) -> bool:
        """Return whether the hard state is on disk. If not, save it and have a flush follow."""

    def is_persisted(self, hard_state: HardState) -> bool: ...

    def install_snapshot(self, sink: SnapshotInstaller) -> None:
        """Close the driver, finish the snapshot, and start a new driver from it."""


def initial_membership(assignment: Assignment) -> Membership:
    """Return the membership of a Raft group whose log has no membership entry yet."""
    return Membership(
        0, 0, Members({peer: node for node, peer in assignment.initial_peers.items()})
    )


class Driver:
    """Runs one replica from the opening of its store until that store is closed or replaced."""

    def __init__(
        self,
        host_context: HostContext,
        owner: DriverOwner,
        assignment: Assignment,
        hard_state: HardState,
        store: Store,
    ) -> None:
        checkpoint, group = store.checkpoint, assignment.raft_group
        history = MembershipHistory(
            msgpack.decode(checkpoint.members, type=Membership)
            if checkpoint
            else initial_membership(assignment)
        )
        history.extend(store.membership_entries())
        self.raft = raft = RaftPeer(
            hard_state,
            store,
            history,
            checkpoint.index if checkpoint else 0,
            assignment.in_memory,
            host_context.random,
            host_context.limits.raft,
            host_context.now.mono_s,
        )
        raft.set_abandoned_peers(assignment.abandoned_peers)
        self.memory_loss = MemoryLossReporter(host_context, assignment, raft)
        self.detector = FailureDetector(host_context, group, raft, self._on_time_changed)
        self._erasure = Eraser(host_context, raft, store, self._send_transfer, self._release_log)
        self.context = DriverContext(
            host_context, assignment, raft, store, self.detector, self._erasure
        )
        self._host_context = host_context
        self._owner = owner
        self._group = group
        self._store = store
        self._leader: RaftLeader | None = None
        self._leader_start_due = False  # the machine leads as soon as the group's time is known
        self._snapshot_sender: SnapshotSender | None = None
        self._snapshot_receiver = SnapshotReceiver(
            host_context, raft, store, self._send_transfer, owner.install_snapshot
        )
        self._repair = Repairer(raft, store, self._send_transfer, host_context.limits)
        self._closed = False
        self._syncing = False
        self._reported_sync_index = store.synced_index  # as Raft last heard it
        self._sync_began_s = 0.0
        self._idle_s = inf
        self._release_log_s = inf
        self._apply_deferred = False  # a follower has stored entries with no flush
        self._deferred_apply_s = inf
        self._machine_dirty = True
        self.machine = host_context.machines[assignment.kind](self.context, assignment)
        if checkpoint:
            self.machine.restore(checkpoint.state, store.read_parts())

    @property
    def deadline_s(self) -> float:
        context = self.context
        return min(
            self.raft.deadline_s,
            self.raft.leader.linger_until_s if self.raft.leader else inf,
            self._idle_s,
            self._release_log_s,
            self._deferred_apply_s,
            context.tick_s,
            context.reconfigurer.deadline_s if context.reconfigurer else inf,
            self._snapshot_sender.deadline_s if self._snapshot_sender else inf,
            self._snapshot_receiver.deadline_s,
            self._repair.deadline_s,
            self._erasure.deadline_s,
        )

    def on_assignment(self, assignment: Assignment) -> None:
        self.context.assignment = assignment
        self.raft.set_abandoned_peers(assignment.abandoned_peers)
        self._machine_dirty = True
        self.machine.on_assignment(assignment)

    def on_link_changed(self, address: Address, up: bool) -> None:
        self._machine_dirty = True
        self.machine.on_link_changed(address, up)

    def deliver(self, envelope: Envelope) -> None:
        """Pass an envelope to Raft, to a transfer or to the state machine, by its channel."""
        channel = envelope.channel
        if channel == Channel.RAFT:
            message = _decode_raft(envelope.data)
            if self._accept(message, envelope.sender) and self._step(message):
                return
        elif channel == Channel.TRANSFER:
            transfer = _decode_transfer(envelope.data)
            if self._accept(transfer, envelope.sender):
                self._on_transfer(transfer)
        else:
            self._machine_dirty = True
            if channel == Channel.CLIENT:
                self._on_gateway_message(envelope.sender, _decode_client(envelope.data))
            elif channel == Channel.MACHINE:
                self.machine.on_machine_message(envelope.sender, envelope.data)
            elif channel == Channel.REPORT:
                self.machine.on_report(envelope.sender, _decode_report(envelope.data))
        self._schedule_flush()

    def flush(self) -> None:
        """Do all that is due: tick, apply, flush the machine, append, send and sync."""
        raft, context, now_s = self.raft, self.context, self._host_context.now.mono_s
        self._deferred_apply_s = (
            now_s + self._host_context.limits.follower_apply_delay_s
            if self._apply_deferred
            else inf
        )
        self._apply_deferred = False
        if now_s >= raft.deadline_s:
            self.detector.stale = True  # a peer that does not answer may be in another actor by now
            self.detector.refresh(now_s)
            raft.tick(now_s)
            self.memory_loss.log_waiting()
            self._check_role()
        if self._owner.persist(raft.hard_state):
            self._apply()
        if now_s >= context.tick_s:
            context.tick_s, self._machine_dirty = inf, True
            self.machine.tick()
        if self._machine_dirty:
            self._machine_dirty = False
            self.machine.flush()
        self._replicate(now_s)
        self._check_role()
        self.detector.refresh(now_s)
        if raft.outbox and self._owner.is_persisted(raft.hard_state):
            self._send_outbox()
            self._host_context.send_queued()  # the followers' disks start no later than this one
        self._flush_transfers(now_s)
        self._sync(now_s)
        draining = context.reconfigurer is not None and context.reconfigurer.successor is not None
        self._host_context.announcer.set_claim(self._group, None if draining else context.claim)
        if self._owner.persist(raft.hard_state):
            if raft.outbox:
                self._send_outbox()
            leader = raft.leader
            if (
                self._machine_dirty
                or context.applied_index < raft.commit_index
                or (leader and context.reads.has_confirmed(leader, context.applied_index))
            ):
                self._schedule_flush()
        else:
            del raft.outbox[:-MAX_UNSENT_MESSAGES]

    def close(self) -> None:
        """Stop calling the machine, after a last `on_leader_stop` if it was leading."""
        self._closed = True
        self._end_term()
        self._snapshot_receiver.close()
        self.detector.close()
        self.context.close()

    def _step(self, message: RaftMessage) -> bool:
        """Step Raft with a message. Return True if no flush need follow.

        That spares a flush in the two commonest cases, which lie between a publish and its ack: a
        follower that only has to store entries, and a leader whose follower's response changes
        nothing.
        """
        raft, now_s = self.raft, self._host_context.now.mono_s
        hard_state, leader_id = raft.hard_state, raft.leader_id
        raft.step(message, now_s)
        if raft.hard_state is not hard_state or raft.leader_id != leader_id:
            self._check_role()
            return False
        if raft.outbox:
            return False
        if raft.leader is not None:
            return self._nothing_new() and raft.leader.has_sent_all(message.source)
        if raft.eager_commit or not isinstance(message, AppendEntries) or raft.diverged:
            return False
        self._sync(now_s)
        self._apply_deferred = True
        return self._deferred_apply_s != inf

    def _nothing_new(self) -> bool:
        """Whether a leader has nothing to apply, no read waiting and no membership to change."""
        context = self.context
        return (
            context.applied_index == self.raft.commit_index
            and not context.reads.waiting
            and context.reconfigurer is not None
            and context.reconfigurer.is_converged(context.assignment)
        )

    def _replicate(self, now_s: float) -> None:
        """Take any step of reconfiguration, and have Raft append and send what was proposed."""
        raft, context, base_index = self.raft, self.context, self._store.base_index
        try:
            if context.reconfigurer is not None:
                quiet = context.applied_index == raft.last_index and not context.reads.waiting
                secure = self._owner.is_persisted(raft.hard_state)
                context.reconfigurer.flush(context.assignment, quiet, secure, now_s)
            self.detector.refresh(now_s)
            raft.flush(now_s)
        except Damaged:
            if self._store.base_index == base_index:
                raise
            self._schedule_flush()  # the entry was below the checkpoint, so a snapshot takes its place

    def _on_time_changed(self) -> None:
        self._machine_dirty = True
        self._schedule_flush()

    def _release_log(self) -> None:
        """Recheck how much log the followers need, and whether a checkpoint is due."""
        self._release_log_s = self._host_context.now.mono_s
        self._schedule_flush()

    def _schedule_flush(self) -> None:
        self._host_context.dirty[self._group] = None

    def _accept(self, message: RaftMessage | TransferMessage, sender: Address) -> bool:
        """Whether a message is for this peer, and not from one that a forced recovery cut off."""
        recovery = self.context.assignment.recovery
        if message.target != self.raft.id or (
            recovery
            and recovery.survivor == self.raft.id
            and message.source < recovery.first_new_peer
        ):
            return False
        self.detector.record_address(message.source, sender)
        return True

    def _on_gateway_message(self, gateway: Address, message: ToReplica) -> None:
        if isinstance(message, FlowProbe):
            self.context.on_flow_probe(gateway, message.mark)
        else:
            self.machine.on_gateway_message(gateway, message)

    def _on_transfer(self, transfer: TransferMessage) -> None:
        now_s = self._host_context.now.mono_s
        if isinstance(transfer, SnapshotChunk):
            self._snapshot_receiver.on_chunk(transfer, now_s)
            self._check_role()
        elif isinstance(transfer, SnapshotAck):
            if self._snapshot_sender is not None:
                self._snapshot_sender.on_ack(transfer, now_s)
        elif isinstance(transfer, RepairRequest):
            self._repair.on_request(transfer)
        elif isinstance(transfer, ErasureQuery | ErasureAck):
            self._erasure.on_message(transfer)
        else:
            self._repair.on_response(transfer, now_s)

    def _flush_transfers(self, now_s: float) -> None:
        if self._snapshot_sender is not None:
            self._snapshot_sender.flush(now_s)
        if now_s >= self._snapshot_receiver.deadline_s:
            self._snapshot_receiver.close()
        self._repair.flush(now_s)
        self._erasure.flush(now_s)
        if now_s >= self._release_log_s:
            self._release_log_s = inf
            self._store.keep_log_from(
                self._snapshot_sender.first_needed_index() if self._snapshot_sender else None
            )
        if self._release_log_s == inf and self._store.waits_for_follower:
            # No further checkpoint may come, and what is kept may hold an erased message.
            self._release_log_s = now_s + self._host_context.limits.idle_s

    def _check_role(self) -> None:
        """End or begin a term of leadership, if Raft's role has changed."""
        leader = self.raft.leader
        if leader is self._leader:
            return
        self._end_term()
        self._leader = leader
        if leader is not None:
            self._snapshot_sender = SnapshotSender(
                self._host_context, self.raft, leader, self._store, self._send_transfer
            )
            if self.context.assignment.in_memory and self.raft.hard_state.epoch == leader.term:
                self.memory_loss.log_new_epoch(empty=leader.first_index == 1)

    def _end_term(self) -> None:
        context, self._leader_start_due = self.context, False
        if self._snapshot_sender is not None:
            self._snapshot_sender.close()
            self._snapshot_sender = None
        if context.is_leader:
            context.is_leader, context.reconfigurer, context.claim = False, None, None
            self._machine_dirty = True
            context.timed_index = 0
            context.reads.cancel_all()
            self._erasure.end_term()
            context.hold_flow_acks(False)
            self.machine.on_leader_stop()

    def _apply(self) -> None:
        """Apply a bounded batch of committed entries, and finish the reads that it allows."""
        raft, context = self.raft, self.context
        if context.applied_index < raft.commit_index:
            self._machine_dirty = True
            stop = min(raft.commit_index, context.applied_index + APPLY_ENTRIES) + 1
            for entry in self._store.entries(context.applied_index + 1, stop, APPLY_BYTES):
                self._apply_entry(entry)
        if self._leader_start_due and context.time_known:
            self._start_leading()
        if raft.leader and context.reads.has_confirmed(raft.leader, context.applied_index):
            self._machine_dirty = True
            context.reads.finish_confirmed(raft.leader, context.applied_index)
        if context.applied_index and self._store.checkpoint_due:
            self._checkpoint()

    def _apply_entry(self, entry: Entry) -> None:
        context = self.context
        if context.reads.waiting:
            context.reads.finish_before(entry.index)
        context.applied_index = entry.index
        self.machine.apply(entry)
        if entry.index == context.timed_index:
            context.timed_index = 0
            self._host_context.commit_latency.observe(
                self._host_context.now.mono_s - context.timed_since_s
            )
        if entry.kind == EntryKind.NOOP and self._leader and entry.term == self._leader.term:
            self._leader_start_due = True

    def _start_leading(self) -> None:
        context = self.context
        context.is_leader, self._leader_start_due, self._machine_dirty = True, False, True
        context.reconfigurer = Reconfigurer(
            self._host_context, context.address, self.raft, self._clocks_ahead, context.now.wall_ns
        )
        self.machine.on_leader_start()

    def _clocks_ahead(self) -> dict[int, bool] | None:
        return self.detector.time.clocks_ahead() if self.machine.has_expiring_data() else None

    def _checkpoint(self) -> None:
        store, history = self._store, self.raft.history
        snapshot = self.machine.snapshot()
        if snapshot.index < (store.checkpoint.index if store.checkpoint else 1):
            return
        store.keep_log_from(
            self._snapshot_sender.first_needed_index() if self._snapshot_sender else None
        )
        members = msgpack.encode(history.at(snapshot.index))
        history.compact(snapshot.index)
        checkpoint = Checkpoint(
            snapshot.index, store.term_at(snapshot.index), members, snapshot.state
        )
        store.save_checkpoint(checkpoint, snapshot.parts, self._schedule_flush)

    def _sync(self, now_s: float) -> None:
        """Start a sync if the log needs one, or let an idle store drop its caches."""
        store = self._store
        # The store also syncs for its own ends, and Raft does not hear of those.
        if (
            not self._syncing
            and not self._reported_sync_index == store.synced_index == store.last_index
        ):
            self._syncing = True
            self._idle_s = now_s + self._host_context.limits.idle_s
            self._sync_began_s = now_s
            store.sync(self._on_synced)
        elif now_s >= self._idle_s:
            self._idle_s = inf
            store.on_idle()
            self._schedule_flush()  # a checkpoint may have become due

    def _on_synced(self) -> None:
        raft, store = self.raft, self._store
        if self._closed:  # a snapshot has taken the place of this log
            return
        self._syncing = False
        self._host_context.sync_latency.observe(self._host_context.now.mono_s - self._sync_began_s)
        self._reported_sync_index = store.synced_index
        raft.on_synced()
        if store.synced_index < store.last_index or not self._owner.is_persisted(raft.hard_state):
            self._schedule_flush()
        elif raft.leader is None:
            self._send_outbox()
            self._host_context.send_queued()
        elif not self._nothing_new():
            self._schedule_flush()

    def _send_outbox(self) -> None:
        outbox, host_context, address = self.raft.outbox, self._host_context, self.context.address
        for message in outbox:
            # These make sense only after the entries that were sent before them.
            in_line = isinstance(message, AppendEntries | TimeoutNow) or (
                isinstance(message, Heartbeat) and not message.wants_response
            )
            host_context.send(
                address, self.detector.address(message.target), Channel.RAFT, message, not in_line
            )
        outbox.clear()

    def _send_transfer(self, transfer: TransferMessage) -> None:
        to = self.detector.address(transfer.target)
        self._host_context.send(self.context.address, to, Channel.TRANSFER, transfer)
