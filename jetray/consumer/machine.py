"""The state machine of one consumer replica, as the replica driver sees it.

A follower only applies commands: it has no ack timers and no session with the stream. All other
state belongs to the `ConsumerLeader`, and is dropped when the leadership ends.
"""

from collections.abc import Iterator, Mapping
from math import inf

from msgspec import msgpack

from jetray.consumer import statuses
from jetray.consumer.context import LeaderContext
from jetray.consumer.delivery.orphaned_pulls import OrphanedPullNotifier
from jetray.consumer.leader import ConsumerLeader
from jetray.consumer.limits import MAX_RETRY_S, Limits
from jetray.consumer.state import commands
from jetray.consumer.state.delivery_state import DeliveryState
from jetray.consumer.state.record_store import RecordStore
from jetray.consumer.state.transitions import apply_entry
from jetray.raft.entry import Entry, EntryKind
from jetray.replica.assignment import Assignment, FailureReport, MembershipReport
from jetray.replica.leader_advisories import LeaderAdvisories
from jetray.replica.machine import ReplicaContext, Snapshot, StateMachine
from jetray.store.format.run import decode_head
from jetray.wire.consumer_feed import (
    CheckReady,
    ConsumerDeleted,
    OrphanedPulls,
    ReplicaReady,
    decode_to_consumer,
)
from jetray.wire.envelope import Address
from jetray.wire.gateway import ApiRequest, ApiResponse, Pulls, ToMachine
from jetray.wire.placement import ConsumerSpec
from jetray.wire.watchers import NewMessages, Packets

_DEFAULTS = Limits()


class Consumer(StateMachine):
    """Applies a consumer's log, and creates a `ConsumerLeader` for each term that it leads."""

    def __init__(
        self, replica: ReplicaContext, assignment: Assignment, limits: Limits = _DEFAULTS
    ) -> None:
        self.spec = spec = msgpack.decode(assignment.spec, type=ConsumerSpec)
        self.state = DeliveryState()
        self.record_store = RecordStore(replica.messages)  # empty unless it is a group with state
        self._replica = replica
        self._limits = limits
        self._local_stream = Address(replica.address.node, self.spec.stream_group)
        self._leader: ConsumerLeader | None = None
        self._deleted = False
        self._orphaned_pulls = OrphanedPullNotifier(replica, self.spec.account)
        self._check_ready_s = inf  # while this replica declines to lead
        self._advisories = LeaderAdvisories(
            replica, limits.quorum_lost_s, spec.account, stream=spec.stream, consumer=spec.name
        )

    def restore(self, state: bytes, parts: Mapping[str, bytes]) -> Iterator[None] | None:
        self.state = commands.decode(state, DeliveryState)
        return self.record_store.load() if self._replica.messages.live else None

    def snapshot(self) -> Snapshot:
        return Snapshot(self._replica.applied_index, commands.encode(self.state))

    def apply(self, entry: Entry) -> None:
        if entry.kind == EntryKind.NOOP:
            self._advisories.on_new_term()
            self._orphaned_pulls.forward_to_leader()
        elif entry.kind == EntryKind.COMMAND:
            self._apply_commands(entry.index, entry.data)
        elif entry.kind == EntryKind.MESSAGES:
            head = decode_head(entry.data)
            self.record_store.add(entry.index, head)
            if self._leader is not None and head.subjects:
                self._replica.messages.cache_last_run(entry.data)  # for the outputs' sender
            if head.metadata:  # a forced recovery may have found the records without it
                self._apply_commands(entry.index, head.metadata)

    def _apply_commands(self, index: int, data: bytes) -> None:
        # A leader sends first, since no request can come between. It has its own entry decoded.
        batch = None if self._leader is None else self._leader.context.on_committed(index)
        if batch is None:
            batch = commands.decode_entry(data)
        apply_entry(self.state, batch)
        if self._replica.messages.last_seq:
            self.record_store.apply(batch)

    def on_assignment(self, assignment: Assignment) -> None:
        """Do nothing, since a new assignment changes only a consumer's peers."""

    def has_expiring_data(self) -> bool:
        return self.record_store.next_removal_s != 0

    def has_sessions(self) -> bool:
        return self._leader is not None and not self._leader.is_idle

    def on_leader_start(self) -> None:
        if self._deleted:
            return
        replica = self._replica
        replica.watch_link(self._local_stream)
        context = LeaderContext(replica, self.spec, self.state, self.record_store, self._limits)
        self._leader = ConsumerLeader(context, self._step_aside)
        self._advisories.on_leader_start()

    def on_leader_stop(self) -> None:
        self._deleted |= self._replica.is_removed
        self._resign()
        if self._advisories.followers and not self._deleted:
            self._advisories.on_leader_stop()

    def on_gateway_message(self, gateway: Address, message: ToMachine) -> None:
        if self._leader is not None and self._leader.context.configured:
            self._leader.on_gateway_message(gateway, message)
        elif isinstance(message, ApiRequest):
            self._replica.send_to_gateway(gateway, ApiResponse(message.id, None))
        elif isinstance(message, Pulls):
            self._orphaned_pulls.add((gateway, reply) for reply in message.replies)
            if self._deleted:
                self._orphaned_pulls.send(statuses.DELETED)
            self._orphaned_pulls.forward_to_leader()

    def on_machine_message(self, sender: Address, data: bytes) -> None:
        message = decode_to_consumer(data)
        if isinstance(message, ConsumerDeleted):
            self._deleted, self._check_ready_s = True, inf
            self._resign()
            self._replica.withdraw_claim()
        elif isinstance(message, OrphanedPulls):
            self._orphaned_pulls.add(message.inboxes)
        elif isinstance(message, ReplicaReady):
            self._check_ready_s = inf
            self._replica.set_electable(True)
        elif self._leader is not None:
            self._leader.on_stream_reply(sender, message)

    def deliver_directly(
        self, session: int, results: int, new: NewMessages, packets: Packets
    ) -> bool:
        """See `Watcher.deliver_directly`."""
        direct = None if self._leader is None else self._leader.direct
        return direct is not None and direct.deliver(session, results, new, packets)

    def on_report(self, sender: Address, report: MembershipReport | FailureReport) -> None:
        """Do nothing, since reports go only to meta."""

    def on_link_changed(self, address: Address, up: bool) -> None:
        if self._leader is not None:
            self._leader.on_link_changed(address, up)

    def tick(self) -> None:
        replica, now_s = self._replica, self._replica.now.mono_s
        if now_s >= self._check_ready_s:
            self._check_ready_s = now_s + MAX_RETRY_S
            replica.send_to_machine(self._local_stream, CheckReady(self.state.stream_position))
        self._advisories.tick()
        if now_s >= self._orphaned_pulls.due_s:
            self._orphaned_pulls.send(statuses.LEADERSHIP_CHANGE)
        replica.schedule_tick(min(self._check_ready_s, self._orphaned_pulls.due_s))

    def flush(self) -> None:
        if self._leader is not None:
            self._leader.flush()
            if self._leader.context.configured:
                self._orphaned_pulls.send_next_turn()

    def _resign(self) -> None:
        """Drop the leader, if there is one, and take over the pulls that it leaves unanswered."""
        leader, self._leader = self._leader, None
        if leader is not None:
            self._orphaned_pulls.add(leader.resign())
            self._replica.discard(leader)
            self._replica.unwatch_link(self._local_stream)
        if self._deleted:
            self._orphaned_pulls.send(statuses.DELETED)

    def _step_aside(self) -> None:
        """Transfer the leadership, and stay out of elections until the local stream is ready."""
        if self._replica.step_down():
            self._replica.set_electable(False)
            self._check_ready_s = self._replica.now.mono_s + MAX_RETRY_S
            self._replica.schedule_tick(self._check_ready_s)
