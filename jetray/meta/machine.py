"""The state machine of the meta group. Its replicated state is the catalog, and nothing else."""

from collections.abc import Mapping

from msgspec import json

from jetray.meta.catalog import (
    FORMAT,
    Catalog,
    Update,
    decode_update,
    encode_update,
    founding_update,
)
from jetray.meta.courier import Courier
from jetray.meta.leader import Leader
from jetray.meta.letters import Hello, decode_to_meta
from jetray.meta.limits import Limits
from jetray.meta.presence import Presence
from jetray.meta.rescue import rescue, rescued
from jetray.protocol.errors import ApiError
from jetray.protocol.letters import META_GROUP, NODE_BOX, Address
from jetray.protocol.traffic import Request, Response, Route, ToMachine
from jetray.raft.entry import Entry, Kind
from jetray.replica.assignment import Assignment, Broken, Report
from jetray.replica.machine import Image, Port
from jetray.store.damage import UnknownFormat

_DEFAULTS = Limits()


class Meta:
    def __init__(self, port: Port, assignment: Assignment, limits: Limits = _DEFAULTS) -> None:
        self.catalog = Catalog()
        self.catalog.apply(founding_update(list(assignment.founders)))
        self._port = port
        self._assignment = assignment
        self._limits = limits
        self._presence = Presence(port, limits)
        self._courier = Courier(port, self.catalog)
        self._leader: Leader | None = None

    def restore(self, state: bytes, parts: Mapping[str, bytes]) -> None:
        self.catalog.apply(_read(state))

    def image(self) -> Image:
        return Image(self._port.applied, encode_update(self.catalog.whole()))

    def apply(self, entry: Entry) -> None:
        if entry.kind == Kind.COMMAND:
            update = _read(entry.data)
            # A salvaged log has gaps. The catalog stays as it was before the first, until a rescue.
            if self.catalog.apply(update) is not None:
                self._courier.committed(update, len(entry.data))

    def assign(self, assignment: Assignment) -> None:
        self._assignment = assignment

    def expires(self) -> bool:
        return False

    def lead(self) -> None:
        start = self.catalog
        if update := rescued(self.catalog, self._assignment):
            self._port.propose(encode_update(update))
            start = Catalog()
            start.apply(update)
        self._leader = Leader(self._port, start, self._presence, self._limits)
        self._port.announce(Route(META_GROUP, "meta"))
        for node, hello in self._presence.hellos.items():
            if self._presence.online(node):
                self._greet(self._leader, hello)

    def follow(self) -> None:
        leader, self._leader = self._leader, None
        assert leader is not None
        leader.resign()
        self._courier.stop()

    def serve(self, gateway: Address, message: ToMachine) -> None:
        if not isinstance(message, Request):
            return
        if message.action == "META.RECOVER":
            self._port.answer(gateway, Response(message.id, self._rescue(message)))
        elif self._leader is None:
            self._port.answer(gateway, Response(message.id, None))
        else:
            self._leader.request(gateway, message)

    def receive(self, sender: Address, data: bytes) -> None:
        letter = decode_to_meta(data)
        if isinstance(letter, Hello):
            if letter.node.id not in self._presence.hellos:
                self._port.watch(Address(letter.node.id, NODE_BOX))
            self._presence.heard(letter)
            if self._leader is not None:
                self._greet(self._leader, letter)
        elif self._leader is not None:
            self._leader.roster(sender, letter)

    def report(self, sender: Address, report: Report | Broken) -> None:
        if self._leader is None:
            return
        if isinstance(report, Report):
            self._leader.reconciler.reported(report)
        else:
            self._leader.reconciler.broke(report)

    def link_changed(self, address: Address, up: bool) -> None:
        self._presence.link_changed(address.node, up)

    def tick(self) -> None:
        """All timed work is in `flush`, which follows."""

    def flush(self) -> None:
        if self._leader is not None:
            self._leader.flush()

    def _rescue(self, request: Request) -> bytes:
        try:
            return json.encode(rescue(self._port, self.catalog, self._presence, request.body))
        except ApiError as error:
            return json.encode({"error": error.body})

    def _greet(self, leader: Leader, hello: Hello) -> None:
        leader.hello(hello)
        self._courier.catch_up(hello.node.id, hello.revision)


def _read(data: bytes) -> Update:
    update = decode_update(data)
    if update.format != FORMAT:
        raise UnknownFormat(f"meta's catalog has format {update.format}")
    return update
