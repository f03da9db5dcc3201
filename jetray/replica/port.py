"""The driver's side of `machine.Port`: what one state machine may ask for, and what it holds."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from random import Random

from msgspec import Struct
from msgspec.structs import replace

from jetray.protocol.letters import Address, Channel
from jetray.protocol.traffic import Receipt, Route, ToGateway
from jetray.raft.entry import Kind
from jetray.raft.peer import Peer
from jetray.raft.progress import Mode
from jetray.replica.assignment import Assignment
from jetray.replica.erasure import Erasure
from jetray.replica.machine import ClockStep, GroupView, Now, PeerView
from jetray.replica.reads import Reads
from jetray.replica.site import Site
from jetray.replica.steering import Steering
from jetray.replica.ties import Ties
from jetray.store.messages import Messages
from jetray.store.store import Store


class DriverPort:
    def __init__(
        self,
        site: Site,
        assignment: Assignment,
        raft: Peer,
        store: Store,
        ties: Ties,
        erasure: Erasure,
    ) -> None:
        self.assignment = assignment
        self.address = Address(site.node, assignment.group)
        self.random: Random = site.random
        self.messages: Messages = store.messages
        self.applied = raft.commit
        self.leading = False
        self.removed = False
        self.steering: Steering | None = None
        self.reads = Reads()
        self.route: Route | None = None
        self.wake_s = inf
        self.timed_index = 0  # one entry at a time is timed until it applies
        self.timed_since_s = 0.0
        self._site = site
        self._raft = raft
        self._store = store
        self._ties = ties
        self._erasure = erasure
        self._time = ties.time
        self._holding = False
        self._held: dict[Address, int] = {}
        self._watched: dict[Address, None] = {}
        self._children: dict[str, None] = {}

    @property
    def now(self) -> Now:
        return self._site.now if self._time.is_own else self._time.now()

    @property
    def time_known(self) -> bool:
        return self._time.known

    @property
    def clock_step(self) -> ClockStep | None:
        return self._time.step

    @property
    def clock_hold_s(self) -> float:
        return self._site.limits.clock_hold_s

    @property
    def leader(self) -> str | None:
        peer = self._raft.leader_id
        return None if peer is None else self._ties.address(peer).node

    @property
    def epoch(self) -> int:
        return self._raft.ballot.epoch

    @property
    def whole(self) -> bool:
        return self._raft.ballot.whole

    @property
    def full(self) -> bool:
        return self._store.full

    def propose(self, data: bytes, kind: Kind = Kind.COMMAND) -> int:
        assert self.leading, "only a leader proposes"
        index = self._raft.propose(kind, data)
        if not self.timed_index:
            self.timed_index, self.timed_since_s = index, self._site.now.mono_s
        return index

    def read(self, done: Callable[[], None], lost: Callable[[], None] | None = None) -> None:
        leader = self._raft.leader
        assert self.leading and leader is not None, "only a leader reads"
        self.reads.add(leader, self._raft.last_index, done, lost)

    def await_erasure(self, seq: int, done: Callable[[list[str]], None]) -> None:
        self._erasure.wait(seq, done)

    def hold_receipts(self, on: bool) -> None:
        self._holding = on
        if not on:
            held, self._held = self._held, {}
            for gateway, mark in held.items():
                self.probed(gateway, mark)

    def probed(self, gateway: Address, mark: int) -> None:
        receipt = partial(self.answer, gateway, Receipt(mark))
        if not self.leading:
            receipt()
        elif self._holding:
            self._held[gateway] = mark  # a later receipt stands for the earlier ones
        else:
            self.read(receipt, receipt)

    def tell(self, to: Address, message: Struct) -> None:
        self._site.send(self.address, to, Channel.MACHINE, message)

    def answer(self, gateway: Address, message: ToGateway) -> None:
        self._site.send(self.address, gateway, Channel.TRAFFIC, message)

    def push(self) -> None:
        self._site.push()

    def nodes_of(self, group: str) -> Sequence[str]:
        return self._site.post.nodes_of(group)

    def gateways(self) -> Sequence[Address]:
        return self._site.claims.reachable()

    def watch(self, address: Address) -> None:
        self._watched[address] = None
        self._site.watches.add(self.address.box, address)

    def watch_gateways(self) -> None:
        self._site.watches.add_for_gateways(self.address.box)

    def unwatch(self, address: Address) -> None:
        if address in self._watched:
            del self._watched[address]
            self._site.watches.remove(self.address.box, address)

    def set_prompt(self, prompt: bool) -> None:
        self._raft.prompt = prompt

    def wake(self, at_s: float) -> None:
        self.wake_s = min(self.wake_s, at_s)

    def announce(self, route: Route) -> None:
        assert self.leading, "only a leader claims traffic"
        self.route = replace(route, term=self._raft.term)

    def withdraw(self) -> None:
        self.route = None

    def view(self) -> GroupView:
        name_of, steering = self._site.post.name_of, self.steering
        leader, peers = self._raft.leader, self._raft.members.peers
        return GroupView(
            self.address.box,
            name_of(self.leader) if self.leader else "",
            steering.since_ns if steering else 0,
            [self._view_of(peer, peers[peer]) for peer in (leader.progress if leader else ())],
            [name_of(node) for node in self.assignment.peers],
            steering.step if steering else None,
        )

    def step_down(self, node: str | None = None) -> bool:
        return self.steering is not None and self.steering.hand_over(node)

    def set_eligible(self, eligible: bool) -> None:
        self._raft.set_eligible(eligible, self.now.mono_s)

    def spawn(self, assignment: Assignment) -> None:
        assert assignment.group.startswith(f"{self.address.box}/")
        self._children[assignment.group] = None
        self._site.deferred.append(lambda: self._site.spawn(assignment))

    def despawn(self, group: str) -> None:
        if group in self._children:
            del self._children[group]
            self._site.deferred.append(lambda: self._site.despawn(group))

    def close(self) -> None:
        self._site.watches.remove_for_gateways(self.address.box)
        for address in list(self._watched):
            self.unwatch(address)
        for group in list(self._children):
            self.despawn(group)
        self._site.claims.set(self.address.box, None)

    def _view_of(self, peer: int, node: str) -> PeerView:
        raft, now_s = self._raft, self.now.mono_s
        assert raft.leader is not None
        progress = raft.leader.progress[peer]
        active = raft.leader.active(peer, now_s)
        pulse_s = self._ties.heard_s(peer) if active else None
        # A peer that has been sent all that is committed is at most a window behind.
        current = (
            active
            and progress.mode is Mode.STREAM
            and progress.whole_at is None
            and (progress.abreast or progress.next_index > raft.commit)
        )
        return PeerView(
            node,
            self._site.post.name_of(node),
            voter=peer in raft.members.voters,
            current=current,
            offline=not active,
            silent_s=now_s - max(progress.heard_s, pulse_s or -inf),
            lag=max(0, raft.commit - progress.durable),
        )
