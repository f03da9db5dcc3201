"""The state machine of one stream: its state, its consumers' feed, and its leader's part."""

from collections.abc import Mapping
from itertools import compress
from math import inf

from pyroaring import BitMap64

from jetray.protocol.letters import Address
from jetray.protocol.stream_api import decode_spec
from jetray.protocol.traffic import Publishes, Replies, Request, Response, ToMachine
from jetray.raft.entry import Entry, Kind
from jetray.replica.assignment import Assignment, Broken, Report
from jetray.replica.machine import Image, PeerView, Port
from jetray.store.damage import UnknownFormat
from jetray.store.run import decode_head
from jetray.stream import entries
from jetray.stream.advisories import advise
from jetray.stream.contents import Contents
from jetray.stream.copy_letters import decode_copy_letter, is_copy_letter
from jetray.stream.expiry import Expiry
from jetray.stream.feed import Feed
from jetray.stream.leader import Leader
from jetray.stream.limits import Limits
from jetray.stream.requests import no_responders
from jetray.stream.state import State
from jetray.stream.tally import Tally

_DEFAULTS = Limits()


class Stream:
    def __init__(
        self,
        port: Port,
        assignment: Assignment,
        limits: Limits = _DEFAULTS,
        tally: Tally | None = None,
    ) -> None:
        """Streams that are given one `tally` share the limits that are per node."""
        self._port = port
        self._assignment = assignment
        self._limits = limits
        self._tally = tally or Tally()
        self.contents = Contents(port.messages, decode_spec(assignment.spec), limits.slice_size)
        self.state = State(self.contents, limits)
        self.expiry = Expiry(port, self.state)
        self.feed = Feed(port, self.contents, self.expiry, limits)
        self.state.on_added = self.feed.added
        self.contents.on_removed = self._removed
        self.contents.expired = self.expiry.seqs
        self._leader: Leader | None = None
        self._entangled = False  # the feed has changed since an open write began
        self._quorum_check_s = inf
        self._peers: list[PeerView] = []

    def restore(self, state: bytes, parts: Mapping[str, bytes]) -> None:
        self.feed.restore(self.state.load(state, parts))

    def image(self) -> Image:
        open_runs = self.state.open_runs
        if open_runs and self._entangled:
            return Image(0, b"")  # no one index describes this state, until the write ends
        index = open_runs[0][0] - 1 if open_runs else self._port.applied
        return Image(index, *self.state.save(self.feed.image()))

    def apply(self, entry: Entry) -> None:
        if entry.kind == Kind.MESSAGES:
            if not self.state.open_runs:
                self._entangled = False
            if self._leader is not None:
                self._leader.writer.committed(entry.index)
            self.state.apply_run(entry.index, decode_head(entry.data))
        elif entry.kind == Kind.COMMAND:
            self._entangled = True
            self._apply_command(entry.data[:1], entry.data[1:])
        elif entry.kind == Kind.LEADER:
            self.state.open_runs.clear()
            self._quorum_check_s = inf

    def assign(self, assignment: Assignment) -> None:
        self._assignment = assignment
        if self._leader is not None:
            self._leader.adopt(assignment)

    def expires(self) -> bool:
        config = self.contents.config
        return bool(config.max_age or config.allow_msg_ttl or config.allow_msg_schedules)

    def lead(self) -> None:
        self._leader = Leader(
            self._port, self.state, self.expiry, self.feed, self._limits, self._tally
        )
        self.feed.lead()
        self._leader.adopt(self._assignment)
        view = self._port.view()
        self._peers = view.others
        if view.others:
            self._advise("LEADER_ELECTED", {"leader": view.leader}, view.others)

    def follow(self) -> None:
        leader, self._leader = self._leader, None
        assert leader is not None
        for gateway, message in leader.resign():
            self.serve(gateway, message)
        self.feed.follow()
        self._quorum_check_s = self._port.now.mono_s + self._limits.quorum_lost_s
        self._port.wake(self._quorum_check_s)

    def serve(self, gateway: Address, message: ToMachine) -> None:
        if not isinstance(message, Publishes | Request):
            return
        if self._leader is not None:
            self._leader.serve(gateway, message)
        elif isinstance(message, Request):
            self._port.answer(gateway, Response(message.id, None))
        elif not self.contents.config.no_ack and (to := list(filter(None, message.replies))):
            headers = list(map(no_responders, compress(message.subjects, message.replies)))
            account = self.contents.spec.account
            self._port.answer(gateway, Replies(account, to, [b""] * len(to), headers))

    def receive(self, sender: Address, data: bytes) -> None:
        if not is_copy_letter(data):
            self.feed.receive(sender, data)
        elif self._leader is not None:
            self._leader.receive(sender, decode_copy_letter(data))

    def report(self, sender: Address, report: Report | Broken) -> None:
        """Only meta is sent these."""

    def link_changed(self, address: Address, up: bool) -> None:
        """A stream watches nobody: it is its consumers that notice, and begin again."""

    def tick(self) -> None:
        if self._leader is not None:
            self._leader.tick()
        if self._quorum_check_s <= self._port.now.mono_s:
            self._quorum_check_s = inf
            if self._port.leader is None:
                self._advise("QUORUM_LOST", {}, self._peers)
        self._port.wake(self._quorum_check_s)
        discarded = self.contents.discarded
        if discarded and not discarded[-1].dismantle():
            discarded.pop()
        self.feed.tick()

    def flush(self) -> None:
        if self._leader is not None:
            self._leader.flush()
        if self.contents.discarded:
            self._port.wake(self._port.now.mono_s)
        self.feed.flush()

    def _removed(self, seqs: BitMap64) -> None:
        if self.state.repeats:
            self.state.end_schedules(seqs)
        self.expiry.removed(seqs)
        self.feed.removed(seqs)

    def _apply_command(self, owner: bytes, data: bytes) -> None:
        if owner == entries.FEED:
            self.feed.apply(data)
        elif owner == entries.OWN:
            command = entries.decode_command(data)
            self.state.apply_command(command)
            if isinstance(command, entries.ClockChange):
                self.expiry.clock_changed(command)
            elif isinstance(command, entries.Configure):
                self.expiry.reset()
                self.feed.configured()
        else:
            raise UnknownFormat(f"a stream's command has format {owner.hex()}")

    def _advise(self, event: str, fields: Mapping[str, object], peers: list[PeerView]) -> None:
        name, elected = self.contents.config.name, event == "LEADER_ELECTED"
        replicas = [
            {"name": peer.name, "current": elected and peer.current, "active": 0} for peer in peers
        ]
        advise(
            self._port,
            self.contents.spec.account,
            f"$JS.EVENT.ADVISORY.STREAM.{event}.{name}",
            f"advisory.v1.stream_{event.lower()}",
            {"stream": name, **fields, "replicas": replicas},
        )
