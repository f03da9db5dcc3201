"""The driver's implementation of `ReplicaContext`. The calls are documented on that protocol.

Only `DriverContext` writes its own fields. The driver reads them, and changes them through the
methods under "For the driver".
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from jetray.raft.entry import Entry, EntryKind
from jetray.raft.leader import RaftLeader
from jetray.replica.assignment import Assignment
from jetray.replica.local_peer import LocalPeer
from jetray.replica.machine import (
    Callback,
    ClockStep,
    Now,
    PeerView,
    RaftGroupView,
    ReplicaContext,
    StateMachine,
)
from jetray.replica.peers.failure_detector import FailureDetector
from jetray.replica.peers.reconfiguration import Reconfigurer
from jetray.replica.read_index import ReadIndexQueue
from jetray.replica.transfer.erasure import Eraser
from jetray.wire.envelope import Address, Channel
from jetray.wire.gateway import FlowAck, LeaderClaim, ToGateway
from jetray.wire.histogram import observe


class DriverContext(ReplicaContext):
    """Serves one state machine's calls, and holds what they ask for until the driver acts on it."""

    def __init__(self, local: LocalPeer, detector: FailureDetector, eraser: Eraser) -> None:
        self.address = local.address
        self.random = local.host_context.random
        self.clock_hold_s = local.limits.clock_hold_s
        self.messages = local.store.messages
        self.applied_index = local.raft.commit_index
        self.is_leader = False
        self.is_removed = False
        self.reconfigurer: Reconfigurer | None = None
        self.reads = ReadIndexQueue()
        self.claim: LeaderClaim | None = None
        self.tick_s = inf
        self.draft: Callback | None = None
        self.wants_checkpoint = False
        self._flush_deferred = False
        self._timed_index = 0  # one entry at a time is timed, from its proposal until it applies
        self._timed_since_s = 0.0
        self._leader_since_ns = 0
        self._local = local
        self._host_context = local.host_context
        self._raft = local.raft
        self._detector = detector
        self._eraser = eraser
        self._time = detector.time
        self._holding_flow_acks = False
        self._held_flow_acks: dict[Address, int] = {}
        self._watched: dict[Address, None] = {}
        self._children: dict[str, None] = {}

    @property
    def now(self) -> Now:
        return self._host_context.now if self._time.matches_local_clock else self._time.now()

    @property
    def time_known(self) -> bool:
        return self._time.known

    @property
    def clock_step(self) -> ClockStep | None:
        return self._time.step

    @property
    def is_stepping_down(self) -> bool:
        return self.reconfigurer is not None and self.reconfigurer.successor is not None

    @property
    def is_current(self) -> bool:
        index = self._raft.caught_up_index
        caught_up = index is not None and self.applied_index >= index
        return self.is_leader or (caught_up and self.log_intact and self._time.known)

    @property
    def leader_node(self) -> str | None:
        peer = self._raft.leader_id
        return None if peer is None else self._local.address_of(peer).node

    @property
    def epoch(self) -> int:
        return self._raft.hard_state.epoch

    @property
    def log_intact(self) -> bool:
        return self._raft.hard_state.log_intact

    @property
    def disk_full(self) -> bool:
        leader = self._raft.leader
        return self._local.store.full or (leader is not None and leader.needs_full_disk)

    @property
    def refuses_messages(self) -> bool:
        return self._detector.any_node_full or self.disk_full

    def propose(self, data: bytes, kind: EntryKind = EntryKind.COMMAND) -> int:
        assert self.is_leader, "only a leader proposes"
        self.release_draft()
        index = self._raft.propose(kind, data)
        if not self._timed_index:
            self._timed_index, self._timed_since_s = index, self._host_context.now.mono_s
        return index

    def hold_draft(self, propose: Callback | None) -> None:
        assert self.is_leader, "only a leader proposes"
        self.draft = propose

    def defer_flush(self) -> None:
        self._flush_deferred = True

    def checkpoint_when_idle(self) -> None:
        self.wants_checkpoint = True
        self._local.schedule_flush()

    def release_draft(self) -> None:
        if (propose := self.draft) is not None:
            self.draft = None
            propose()

    def read_index(self, done: Callback, lost: Callback | None = None) -> None:
        leader = self._raft.leader
        assert self.is_leader and leader is not None, "only a leader reads"
        self.release_draft()
        self.reads.add(leader, self._raft.last_index, done, lost)

    def after_commit(self, done: Callback, lost: Callback | None = None) -> None:
        self.read_index(done, lost)

    def after_erasure(self, seq: int, done: Callable[[list[str]], None]) -> None:
        self._eraser.after_erasure(seq, done)

    def hold_flow_acks(self, on: bool) -> None:
        self._holding_flow_acks = on
        if not on:
            held, self._held_flow_acks = self._held_flow_acks, {}
            for gateway, mark in held.items():
                self.on_flow_probe(gateway, mark)

    def send_to_machine(self, to: Address, message: Struct) -> None:
        self._host_context.send(self.address, to, Channel.MACHINE, message)

    def send_to_gateway(self, gateway: Address, message: ToGateway) -> None:
        self._host_context.send(self.address, gateway, Channel.CLIENT, message)

    def send_queued(self) -> None:
        self._host_context.send_queued()

    def nodes_of(self, group: str) -> Sequence[str]:
        return self._host_context.transport.nodes_of(group)

    def gateways(self) -> Sequence[Address]:
        return self._host_context.announcer.reachable_gateways()

    def watch_link(self, address: Address) -> None:
        self._watched[address] = None
        self._host_context.link_watches.add(self.address.mailbox, address)

    def watch_gateway_links(self) -> None:
        self._host_context.link_watches.add_for_gateways(self.address.mailbox)

    def unwatch_link(self, address: Address) -> None:
        if address in self._watched:
            del self._watched[address]
            self._host_context.link_watches.remove(self.address.mailbox, address)

    def set_eager_commit(self, eager_commit: bool) -> None:
        self._raft.set_eager_commit(eager_commit)

    def announce_commit(self) -> None:
        if self._raft.leader is not None:
            self._raft.leader.stop_lingering()

    def schedule_tick(self, at_s: float) -> None:
        self.tick_s = min(self.tick_s, at_s)

    def announce_claim(self, claim: LeaderClaim) -> None:
        assert self.is_leader, "only a leader claims traffic"
        self.claim = replace(claim, term=self._raft.term)

    def withdraw_claim(self) -> None:
        self.claim = None

    def raft_group_view(self) -> RaftGroupView:
        node_name, leader = self._host_context.transport.node_name, self._raft.leader
        return RaftGroupView(
            self.address.mailbox,
            node_name(self.leader_node) if self.leader_node else "",
            self._leader_since_ns,
            [self._view_of(leader, peer) for peer in leader.progress] if leader else [],
            [node_name(node) for node in self._local.assignment.peers],
            self.reconfigurer.pending_step if self.reconfigurer else None,
        )

    def step_down(self, node: str | None = None) -> bool:
        return self.reconfigurer is not None and self.reconfigurer.start_transfer(node)

    def set_electable(self, electable: bool) -> None:
        self._raft.set_electable(electable, self.now.mono_s)

    def open_child(self, assignment: Assignment) -> None:
        assert assignment.raft_group.startswith(f"{self.address.mailbox}/")
        self._children[assignment.raft_group] = None
        self._host_context.deferred.append(lambda: self._host_context.open_child(assignment))

    def child_machine(self, group: str) -> StateMachine | None:
        return self._host_context.machine_of(group) if group in self._children else None

    def close_child(self, group: str) -> None:
        if group in self._children:
            del self._children[group]
            self._host_context.deferred.append(lambda: self._host_context.close_child(group))

    def discard(self, part: object) -> None:
        self._host_context.discard(part)

    # For the driver.

    def apply(self, entry: Entry, machine: StateMachine) -> None:
        """Finish the reads that precede a committed entry, and then have the machine apply it."""
        if self.reads.waiting:
            self.reads.finish_before(entry.index)
        self.applied_index = entry.index
        machine.apply(entry)
        if entry.index == self._timed_index:
            self._timed_index, host = 0, self._host_context
            observe(host.commit_latency, host.now.mono_s - self._timed_since_s)

    def begin_message(self) -> None:
        self._flush_deferred = False

    def may_defer_flush(self) -> bool:
        """Whether the machine has deferred its flush, and a commit is sure to bring the next."""
        raft = self._raft
        if not self._flush_deferred or self.reads.waiting or self.is_stepping_down:
            return False
        awaits_commit = raft.commit_index < raft.last_index == self._local.store.last_index
        return awaits_commit and self.tick_s > self._host_context.now.mono_s

    def clear_tick(self) -> None:
        self.tick_s = inf

    def on_flow_probe(self, gateway: Address, mark: int) -> None:
        send_ack = partial(self.send_to_gateway, gateway, FlowAck(mark))
        if not self.is_leader:
            send_ack()
        elif self._holding_flow_acks:
            self._held_flow_acks[gateway] = mark  # a later ack stands for the earlier ones
        else:
            self.after_commit(send_ack, send_ack)

    def start_leading(self, reconfigurer: Reconfigurer) -> None:
        self.is_leader, self.reconfigurer = True, reconfigurer
        self._leader_since_ns = self.now.wall_ns

    def stop_leading(self, removed: bool) -> None:
        """Drop the claim, and end every wait that only a leader can finish."""
        self.is_leader, self.is_removed = False, removed
        self.reconfigurer = self.claim = self.draft = None
        self._timed_index = self._leader_since_ns = 0
        self.reads.cancel_all()
        self._eraser.end_term()
        self.hold_flow_acks(False)

    def close(self) -> None:
        self._host_context.link_watches.remove_for_gateways(self.address.mailbox)
        for address in list(self._watched):
            self.unwatch_link(address)
        for group in list(self._children):
            self.close_child(group)
        self._host_context.announcer.set_claim(self.address.mailbox, None)

    def _view_of(self, leader: RaftLeader, peer: int) -> PeerView:
        raft, now_s = self._raft, self._local.now_s
        node, progress = raft.members.peers[peer], leader.progress[peer]
        active = leader.is_active(peer, now_s)
        heartbeat_s = self._detector.last_heartbeat_s(peer) if active else None
        # A peer that has been sent all that is committed is at most a window behind.
        sent_all = progress.sent_all or progress.next_index > raft.commit_index
        voter = peer in raft.members.voters
        if not voter and not progress.match_index:  # until it answers, `next_index` is a guess
            sent_all = False
        return PeerView(
            node,
            self._host_context.transport.node_name(node),
            voter=voter,
            current=sent_all and leader.is_replicating(peer, now_s),
            offline=not active,
            last_contact_ago_s=now_s - max(progress.last_response_s, heartbeat_s or -inf),
            lag=max(0, raft.commit_index - progress.match_index),
        )
