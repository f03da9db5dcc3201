"""The driver's implementation of `ReplicaContext`."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from random import Random

from msgspec import Struct
from msgspec.structs import replace

from jetray.raft.entry import EntryKind
from jetray.raft.peer import RaftPeer
from jetray.raft.progress import ProgressState
from jetray.replica.assignment import Assignment
from jetray.replica.hosting.context import HostContext
from jetray.replica.machine import ClockStep, Now, PeerView, RaftGroupView
from jetray.replica.peers.failure_detector import FailureDetector
from jetray.replica.peers.reconfiguration import Reconfigurer
from jetray.replica.read_index import ReadIndexQueue
from jetray.replica.transfer.erasure import Eraser
from jetray.store.messages.live import LiveMessages
from jetray.store.store import Store
from jetray.wire.envelope import Address, Channel
from jetray.wire.gateway import FlowAck, LeaderClaim, ToGateway


class DriverContext:
    """Serves one state machine's calls."""

    def __init__(
        self,
        host_context: HostContext,
        assignment: Assignment,
        raft: RaftPeer,
        store: Store,
        detector: FailureDetector,
        erasure: Eraser,
    ) -> None:
        self.assignment = assignment
        self.address = Address(host_context.node, assignment.raft_group)
        self.random: Random = host_context.random
        self.messages: LiveMessages = store.messages
        self.applied_index = raft.commit_index
        self.is_leader = False
        self.is_removed = False
        self.reconfigurer: Reconfigurer | None = None
        self.reads = ReadIndexQueue()
        self.claim: LeaderClaim | None = None
        self.tick_s = inf
        self.timed_index = 0  # one entry at a time is timed until it applies
        self.timed_since_s = 0.0
        self._host_context = host_context
        self._raft = raft
        self._store = store
        self._detector = detector
        self._erasure = erasure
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
    def clock_hold_s(self) -> float:
        return self._host_context.limits.clock_hold_s

    @property
    def leader_node(self) -> str | None:
        peer = self._raft.leader_id
        return None if peer is None else self._detector.address(peer).node

    @property
    def epoch(self) -> int:
        return self._raft.hard_state.epoch

    @property
    def log_intact(self) -> bool:
        return self._raft.hard_state.log_intact

    @property
    def disk_full(self) -> bool:
        return self._store.full

    def propose(self, data: bytes, kind: EntryKind = EntryKind.COMMAND) -> int:
        assert self.is_leader, "only a leader proposes"
        index = self._raft.propose(kind, data)
        if not self.timed_index:
            self.timed_index, self.timed_since_s = index, self._host_context.now.mono_s
        return index

    def read_index(self, done: Callable[[], None], lost: Callable[[], None] | None = None) -> None:
        leader = self._raft.leader
        assert self.is_leader and leader is not None, "only a leader reads"
        self.reads.add(leader, self._raft.last_index, done, lost)

    after_commit = read_index

    def after_erasure(self, seq: int, done: Callable[[list[str]], None]) -> None:
        self._erasure.after_erasure(seq, done)

    def hold_flow_acks(self, on: bool) -> None:
        self._holding_flow_acks = on
        if not on:
            held, self._held_flow_acks = self._held_flow_acks, {}
            for gateway, mark in held.items():
                self.on_flow_probe(gateway, mark)

    def on_flow_probe(self, gateway: Address, mark: int) -> None:
        receipt = partial(self.send_to_gateway, gateway, FlowAck(mark))
        if not self.is_leader:
            receipt()
        elif self._holding_flow_acks:
            self._held_flow_acks[gateway] = mark  # a later receipt stands for the earlier ones
        else:
            self.after_commit(receipt, receipt)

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

    def schedule_tick(self, at_s: float) -> None:
        self.tick_s = min(self.tick_s, at_s)

    def announce_claim(self, claim: LeaderClaim) -> None:
        assert self.is_leader, "only a leader claims traffic"
        self.claim = replace(claim, term=self._raft.term)

    def withdraw_claim(self) -> None:
        self.claim = None

    def raft_group_view(self) -> RaftGroupView:
        node_name, reconfigurer = self._host_context.transport.node_name, self.reconfigurer
        leader, peers = self._raft.leader, self._raft.members.peers
        return RaftGroupView(
            self.address.mailbox,
            node_name(self.leader_node) if self.leader_node else "",
            reconfigurer.leader_since_ns if reconfigurer else 0,
            [self._view_of(peer, peers[peer]) for peer in (leader.progress if leader else ())],
            [node_name(node) for node in self.assignment.peers],
            reconfigurer.pending_step if reconfigurer else None,
        )

    def step_down(self, node: str | None = None) -> bool:
        return self.reconfigurer is not None and self.reconfigurer.start_transfer(node)

    def set_electable(self, electable: bool) -> None:
        self._raft.set_electable(electable, self.now.mono_s)

    def open_child(self, assignment: Assignment) -> None:
        assert assignment.raft_group.startswith(f"{self.address.mailbox}/")
        self._children[assignment.raft_group] = None
        self._host_context.deferred.append(lambda: self._host_context.open_child(assignment))

    def close_child(self, group: str) -> None:
        if group in self._children:
            del self._children[group]
            self._host_context.deferred.append(lambda: self._host_context.close_child(group))

    def close(self) -> None:
        self._host_context.link_watches.remove_for_gateways(self.address.mailbox)
        for address in list(self._watched):
            self.unwatch_link(address)
        for group in list(self._children):
            self.close_child(group)
        self._host_context.announcer.set_claim(self.address.mailbox, None)

    def _view_of(self, peer: int, node: str) -> PeerView:
        raft, now_s = self._raft, self.now.mono_s
        assert raft.leader is not None
        progress = raft.leader.progress[peer]
        active = raft.leader.is_active(peer, now_s)
        pulse_s = self._detector.last_heartbeat_s(peer) if active else None
        # A peer that has been sent all that is committed is at most a window behind.
        current = (
            active
            and progress.state is ProgressState.REPLICATE
            and progress.intact_at_index is None
            and (raft.leader.sent_all.get(peer, False) or progress.next_index > raft.commit_index)
        )
        return PeerView(
            node,
            self._host_context.transport.node_name(node),
            voter=peer in raft.members.voters,
            current=current,
            offline=not active,
            last_contact_ago_s=now_s - max(progress.last_response_s, pulse_s or -inf),
            lag=max(0, raft.commit_index - progress.match_index),
        )
