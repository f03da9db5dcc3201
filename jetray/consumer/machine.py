"""The state machine of one consumer.

A follower only applies steps: it has no timers, and no dealings with the stream. Everything else
belongs to the `Leader`, and goes with it.
"""

from collections.abc import Mapping
from math import inf

from msgspec import msgpack

from jetray.consumer import statuses, steps
from jetray.consumer.farewells import Farewells
from jetray.consumer.leader import Leader
from jetray.consumer.limits import LONGEST_RETRY_S, Limits
from jetray.consumer.state import State
from jetray.consumer.tenure import Tenure
from jetray.protocol.letters import Address
from jetray.protocol.roster import ConsumerSpec
from jetray.protocol.traffic import Pulls, Request, Response, ToMachine
from jetray.raft.entry import Entry, Kind
from jetray.replica.assignment import Assignment, Broken, Report
from jetray.replica.machine import Image, PeerView, Port
from jetray.stream.advisories import advise
from jetray.stream.feed_letters import AskReady, Bequest, Deleted, Ready, decode_to_consumer

_DEFAULTS = Limits()


class Consumer:
    def __init__(self, port: Port, assignment: Assignment, limits: Limits = _DEFAULTS) -> None:
        self.spec = msgpack.decode(assignment.spec, type=ConsumerSpec)
        self.state = State()
        self._port = port
        self._limits = limits
        self._beside = Address(port.address.node, self.spec.stream_group)
        self._leader: Leader | None = None
        self._deleted = False
        self._farewells = Farewells(port, self.spec.account)
        self._ask_ready_s = inf  # while this replica declines to lead
        self._quorum_check_s = inf
        self._peers: list[PeerView] = []

    def restore(self, state: bytes, parts: Mapping[str, bytes]) -> None:
        self.state = steps.decode(state, State)

    def image(self) -> Image:
        return Image(self._port.applied, steps.encode(self.state))

    def apply(self, entry: Entry) -> None:
        if entry.kind == Kind.LEADER:
            self._quorum_check_s = inf
            self._farewells.pass_on()
        elif entry.kind == Kind.COMMAND:
            turn = steps.decode(entry.data, steps.Turn)
            self.state.position = turn.position
            for step in turn.steps:
                self.state.apply(step)
            if self._leader is not None:
                self._leader.tenure.applied(entry.index)

    def assign(self, assignment: Assignment) -> None:
        """Only the peers change."""

    def expires(self) -> bool:
        return False

    def lead(self) -> None:
        if self._deleted:
            return
        port = self._port
        port.watch(self._beside)
        tenure = Tenure(port, self.spec, self.state)
        self._leader = Leader(tenure, self._beside, self._limits, self._give_way)
        view = port.view()
        self._peers = view.others
        if view.others:
            self._advise("LEADER_ELECTED", {"leader": view.leader})

    def follow(self) -> None:
        self._deleted |= self._port.removed
        self._resign()
        if self._peers and not self._deleted:
            self._quorum_check_s = self._port.now.mono_s + self._limits.quorum_lost_s
            self._port.wake(self._quorum_check_s)

    def serve(self, gateway: Address, message: ToMachine) -> None:
        if self._leader is not None and self._leader.tenure.settled:
            self._leader.serve(gateway, message)
        elif isinstance(message, Request):
            self._port.answer(gateway, Response(message.id, None))
        elif isinstance(message, Pulls):
            self._farewells.add((gateway, reply) for reply in message.replies)
            if self._deleted:
                self._farewells.send(statuses.DELETED)
            self._farewells.pass_on()

    def receive(self, sender: Address, data: bytes) -> None:
        letter = decode_to_consumer(data)
        if isinstance(letter, Deleted):
            self._deleted, self._ask_ready_s = True, inf
            self._resign()
            self._port.withdraw()
        elif isinstance(letter, Bequest):
            self._farewells.add(letter.inboxes)
        elif isinstance(letter, Ready):
            self._ask_ready_s = inf
            self._port.set_eligible(True)
        elif self._leader is not None:
            self._leader.receive(sender, letter)

    def report(self, sender: Address, report: Report | Broken) -> None:
        """Only meta is sent these."""

    def link_changed(self, address: Address, up: bool) -> None:
        if self._leader is not None:
            self._leader.link_changed(address, up)

    def tick(self) -> None:
        port, now_s = self._port, self._port.now.mono_s
        if now_s >= self._ask_ready_s:
            self._ask_ready_s = now_s + LONGEST_RETRY_S
            port.tell(self._beside, AskReady(self.state.position))
        if now_s >= self._quorum_check_s:
            self._quorum_check_s = inf
            if port.leader is None:
                self._advise("QUORUM_LOST", {})
        if now_s >= self._farewells.due_s:
            self._farewells.send(statuses.LEADERSHIP_CHANGE)
        port.wake(min(self._ask_ready_s, self._quorum_check_s, self._farewells.due_s))

    def flush(self) -> None:
        if self._leader is not None:
            self._leader.flush()
            if self._leader.tenure.settled:
                self._farewells.hasten()

    def _resign(self) -> None:
        leader, self._leader = self._leader, None
        if leader is not None:
            self._farewells.add(leader.resign())
            self._port.unwatch(self._beside)
        if self._deleted:
            self._farewells.send(statuses.DELETED)

    def _give_way(self) -> None:
        """Hand over, and stand for election no more until the stream replica here is fit."""
        if self._port.step_down():
            self._port.set_eligible(False)
            self._ask_ready_s = self._port.now.mono_s + LONGEST_RETRY_S
            self._port.wake(self._ask_ready_s)

    def _advise(self, event: str, fields: Mapping[str, object]) -> None:
        spec, elected = self.spec, event == "LEADER_ELECTED"
        replicas = [
            {"name": peer.name, "current": elected and peer.current, "active": 0}
            for peer in self._peers
        ]
        advise(
            self._port,
            spec.account,
            f"$JS.EVENT.ADVISORY.CONSUMER.{event}.{spec.stream}.{spec.name}",
            f"advisory.v1.consumer_{event.lower()}",
            {"stream": spec.stream, "consumer": spec.name, **fields, "replicas": replicas},
        )
