"""A stream's side of its consumers: which exist, what they read, and what their acks remove."""

from functools import partial

from pyroaring import BitMap64

from jetray.protocol.letters import Address
from jetray.protocol.roster import RosterHeld
from jetray.protocol.traffic import Request
from jetray.replica.machine import Port
from jetray.store.run import RunHead
from jetray.stream.advisories import advise
from jetray.stream.bitmaps import pack, unpack
from jetray.stream.contents import Contents
from jetray.stream.expiry import Expiry
from jetray.stream.feed_guests import Guests
from jetray.stream.feed_holds import Holds
from jetray.stream.feed_letters import (
    Changed,
    Deleted,
    DeleteDeadLetters,
    Done,
    Errand,
    Progress,
    ReadDeadLetters,
    Remove,
    Retire,
    decode_to_stream,
)
from jetray.stream.feed_limits import BODY_MESSAGES
from jetray.stream.feed_readers import Readers
from jetray.stream.feed_registry import (
    Acked,
    Advance,
    Drop,
    NewEpoch,
    Put,
    Registry,
    decode_change,
)
from jetray.stream.feed_requests import FeedRequests
from jetray.stream.feed_roster import RosterReports
from jetray.stream.feed_writer import FeedWriter
from jetray.stream.limits import Limits
from jetray.stream.replays import serve_dead_letters


class _Leading:
    def __init__(self, port: Port, contents: Contents, registry: Registry, limits: Limits) -> None:
        self.writer = FeedWriter(port, contents, registry)
        self.requests = FeedRequests(port, contents, self.writer, limits.default_max_consumers)
        self.holds = Holds(port, contents, registry, self.writer, self.requests)
        self.roster = RosterReports(port, contents, registry)


class Feed:
    def __init__(self, port: Port, contents: Contents, expiry: Expiry, limits: Limits) -> None:
        self.registry = Registry(contents)
        self._port = port
        self._contents = contents
        self._limits = limits
        self._readers = Readers(port, contents, expiry, self.registry)
        self._guests = Guests(port, contents, self._retire)
        self._leading: _Leading | None = None

    @property
    def consumer_count(self) -> int:
        return len(self.registry.members)

    @property
    def writer(self) -> FeedWriter:
        assert self._leading is not None
        return self._leading.writer

    @property
    def holds(self) -> Holds:
        assert self._leading is not None
        return self._leading.holds

    def restore(self, state: bytes) -> None:
        self.registry.load(state)
        self._port.set_prompt(bool(self.registry.members))
        self._end_sessions()
        for member in self.registry.members.values():
            if member.put.host:
                self._guests.put(member.put, start=False)

    def image(self) -> bytes:
        return self.registry.save()

    def apply(self, data: bytes) -> None:
        change, registry = decode_change(data), self.registry
        if not isinstance(change, Put | Drop):
            registry.apply(change)
            if isinstance(change, NewEpoch):
                self._end_sessions()
                if self._leading is not None:
                    self._leading.roster.start_over()
            return
        group, changes = change.group, registry.changes
        old = registry.members[group].put if group in registry.members else None
        if old is None and isinstance(change, Drop):
            return  # a forced recovery has lost its creation
        registry.apply(change)
        self._port.set_prompt(bool(registry.members))
        self._readers.end(group)
        if isinstance(change, Put):
            self._port.tell(self._beside(group), Changed())
            if change.host:
                self._guests.put(change, start=old is None and self._leading is not None)
            if old is None:
                self._advise(change, "CREATED", "create")
        elif old is not None:
            self._port.tell(self._beside(group), Deleted())
            self._guests.drop(group)
            self._advise(old, "DELETED", "delete")
        if self._leading is not None and registry.changes != changes:
            self._leading.roster.changed(group)

    def configured(self) -> None:
        self._end_sessions(None if self.registry.configured() else self._readers.outdated())

    def added(self, head: RunHead) -> None:
        self._readers.added(head.subjects)
        if self.registry.retention == "interest":
            self.registry.release(BitMap64(head.seqs))

    def removed(self, seqs: BitMap64) -> None:
        self._readers.removed(seqs)

    def lead(self) -> None:
        self._leading = _Leading(self._port, self._contents, self.registry, self._limits)
        if self._port.epoch != self.registry.epoch:
            self._leading.writer.propose(NewEpoch(self._port.epoch))
        self._guests.look_soon()

    def follow(self) -> None:
        assert self._leading is not None
        self._leading.writer.resign()
        self._leading = None

    def request(self, gateway: Address, request: Request) -> None:
        assert self._leading is not None
        self._leading.requests.take(gateway, request)

    def receive(self, sender: Address, data: bytes) -> None:
        letter = decode_to_stream(data)
        if isinstance(letter, Errand):
            self._take(letter, may_pass_on=sender == letter.consumer)
        elif isinstance(letter, ReadDeadLetters | DeleteDeadLetters):
            if self._leading is not None:
                parts = self._port, self._contents, self._leading.writer
                self._port.read(partial(serve_dead_letters, *parts, sender, letter))
        elif not isinstance(letter, RosterHeld):
            self._readers.receive(sender, letter)
        elif self._leading is not None:
            self._leading.roster.held(letter.version)

    def tick(self) -> None:
        self._guests.tick()

    def flush(self) -> None:
        self._readers.flush()
        if self._leading is not None:
            self._leading.writer.flush()
            if not self._contents.spec.staged:
                self._leading.roster.flush()

    def _beside(self, group: str) -> Address:
        return Address(self._port.address.node, group)

    def _end_sessions(self, groups: list[str] | None = None) -> None:
        for group in self.registry.members if groups is None else groups:
            self._readers.end(group)
            self._port.tell(self._beside(group), Changed())

    def _retire(self, consumer: Address) -> None:
        threshold_ns = self.registry.members[consumer.box].put.config.inactive_threshold
        self._take(Errand(consumer, 0, Retire(threshold_ns)), may_pass_on=True)

    def _take(self, errand: Errand, may_pass_on: bool) -> None:
        port, task, group = self._port, errand.task, errand.consumer.box
        if self._leading is None:
            if may_pass_on and port.leader not in (None, port.address.node):
                port.tell(Address(port.leader or "", port.address.box), errand)
            return
        writer, member = self._leading.writer, self.registry.members.get(group)
        done = partial(self._report, errand)
        if member is None:
            port.read(done)
        elif isinstance(task, Remove | Progress) and task.epoch != port.epoch:
            return  # the consumer will hear of the new epoch, and ask again
        elif isinstance(task, Remove):
            parts = list(self._contents.slices(unpack(task.seqs))) or [BitMap64()]
            for part in parts:
                writer.propose(Acked(pack(part)), done if part is parts[-1] else None)
        elif isinstance(task, Progress):
            advance = Advance(group, task.version, task.cursor, task.unfinished, BODY_MESSAGES)
            writer.propose(advance, done)
        else:
            put = writer.puts.get(member.put.config.name)
            if put and put.group == group and task == Retire(put.config.inactive_threshold):
                writer.drop(put.config.name)
            port.read(done)

    def _report(self, errand: Errand) -> None:
        if errand.consumer.box in self.registry.members:
            self._port.tell(errand.consumer, Done(errand.number, self._readers.position))
        else:
            self._port.tell(errand.consumer, Deleted())

    def _advise(self, put: Put, event: str, action: str) -> None:
        if self._leading is not None:
            stream, name = self._contents.config.name, put.config.name
            advise(
                self._port,
                self._contents.spec.account,
                f"$JS.EVENT.ADVISORY.CONSUMER.{event}.{stream}.{name}",
                "advisory.v1.consumer_action",
                {"stream": stream, "consumer": name, "action": action},
            )
