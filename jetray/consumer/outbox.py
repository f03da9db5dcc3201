"""What a consumer's leader sends to gateways once an entry has committed.

Messages for one inbox keep their order, and are packed into as few envelopes as that allows.
"""

from collections.abc import Callable, Iterator

from msgspec import Struct

from jetray.consumer.delivery.waiting import WaitingPull
from jetray.consumer.limits import RUN_MESSAGES
from jetray.protocol.headers import extend
from jetray.replica.machine import ReplicaContext
from jetray.wire.envelope import Address
from jetray.wire.gateway import Deliveries, MultiDeliveries, Replies

DeliveryStruct = Deliveries | MultiDeliveries


class DeliveryBatch(Struct, gc=False):
    """Messages in columns, with their ack subjects and headers, as a client will get them."""

    seqs: list[int]
    times: list[int]
    subjects: list[bytes]
    replies: list[bytes]
    headers: list[bytes]
    payloads: list[bytes]
    fresh: bool  # these are first deliveries
    continued: bool = False  # the next message can be delivered as soon as it has been read

    def drop_payloads(self, start: int = 0) -> None:
        """Replace the payloads from `start` on with a size header, for `headers_only`."""
        for at in range(start, len(self.payloads)):
            size = [(b"Nats-Msg-Size", b"%d" % len(self.payloads[at]))]
            self.headers[at], self.payloads[at] = extend(self.headers[at], size), b""

    def truncate(self, count: int) -> None:
        for column in (self.seqs, self.subjects, self.replies, self.headers, self.payloads):
            del column[count:]

    def sizes(self, start: int, stop: int) -> Iterator[int]:
        """Yield the size of each message, as `max_bytes` and flow control count it."""
        columns = self.subjects, self.replies, self.headers, self.payloads
        return map(sum, zip(*(map(len, column[start:stop]) for column in columns), strict=True))


class Confirmations:
    """Replies and callbacks that also wait for the stream to act on the acks before them."""

    def __init__(self) -> None:
        self.replies: dict[Address, list[bytes]] = {}  # each gets an empty message
        self.callbacks: list[Callable[[], None]] = []

    def __bool__(self) -> bool:
        return bool(self.replies or self.callbacks)

    def add(self, gateway: Address, replies: list[bytes]) -> None:
        self.replies.setdefault(gateway, []).extend(replies)

    def merge(self, other: "Confirmations") -> None:
        for gateway, replies in other.replies.items():
            self.add(gateway, replies)
        self.callbacks += other.callbacks

    def send(self, replica: ReplicaContext, account: str) -> None:
        for gateway, replies in self.replies.items():
            replica.send_to_gateway(gateway, Replies(account, replies, [b""] * len(replies)))
        for call in self.callbacks:
            call()


class Outbox:
    """The deliveries, statuses, advisories and confirmations that wait for one entry."""

    def __init__(self, account: str) -> None:
        self.envelopes: list[tuple[Address, DeliveryStruct | Replies]] = []
        self.confirmations = Confirmations()
        self.size_bytes = 0
        self.last_letters: dict[
            WaitingPull, DeliveryStruct
        ] = {}  # of the pulls that a status may yet end
        self._account = account
        self._open: dict[Address, MultiDeliveries] = {}
        self._advisories: Replies | None = None

    def __bool__(self) -> bool:
        return bool(self.envelopes or self.confirmations)

    def add_deliveries(
        self, gateway: Address, to: bytes, batch: DeliveryBatch, start: int, stop: int
    ) -> DeliveryStruct:
        """Add a slice of the batch for the inbox `to`."""
        if stop - start >= RUN_MESSAGES:
            part = slice(start, stop)
            columns = (
                batch.subjects[part],
                batch.replies[part],
                batch.headers[part],
                batch.payloads[part],
            )
            run = Deliveries(self._account, to, *columns)
            self._open.pop(gateway, None)
            self.envelopes.append((gateway, run))
            return run
        envelope = self._open.get(gateway) or self._begin(gateway)
        for at in range(start, stop):
            envelope.to.append(to)
            envelope.subjects.append(batch.subjects[at])
            envelope.replies.append(batch.replies[at])
            envelope.headers.append(batch.headers[at])
            envelope.payloads.append(batch.payloads[at])
        return envelope

    def add_status(self, gateway: Address, to: bytes, header: bytes, reply: bytes = b"") -> None:
        _append_status(self._open.get(gateway) or self._begin(gateway), to, header, reply)

    def end_pull(self, pull: WaitingPull, header: bytes) -> None:
        """Add the status that ends a pull, in one envelope with its last messages if they are here.

        A gateway writes one envelope to a client at once. nats.js stalls if the two come apart.
        """
        if envelope := self.last_letters.pop(pull, None):
            _append_status(envelope, pull.reply, header, b"")
        else:
            self.add_status(pull.gateway, pull.reply, header)

    def add_advisory(self, gateway: Address, subject: bytes, payload: bytes) -> None:
        if self._advisories is None:
            self._advisories = Replies(self._account, [], [])
            self.envelopes.append((gateway, self._advisories))
        self._advisories.subjects.append(subject)
        self._advisories.payloads.append(payload)

    def merge(self, other: "Outbox") -> None:
        self.envelopes += other.envelopes
        self.confirmations.merge(other.confirmations)

    def inboxes(self) -> Iterator[tuple[Address, bytes]]:
        for gateway, envelope in self.envelopes:
            if isinstance(envelope, Deliveries):
                yield gateway, envelope.to
            elif isinstance(envelope, MultiDeliveries):
                yield from ((gateway, to) for to in envelope.to)

    def send(self, replica: ReplicaContext) -> None:
        """Send everything but the confirmations."""
        for gateway, envelope in self.envelopes:
            replica.send_to_gateway(gateway, envelope)

    def _begin(self, gateway: Address) -> MultiDeliveries:
        envelope = self._open[gateway] = MultiDeliveries(self._account, [], [], [], [], [])
        self.envelopes.append((gateway, envelope))
        return envelope


def _append_status(envelope: DeliveryStruct, to: bytes, header: bytes, reply: bytes) -> None:
    if isinstance(envelope, MultiDeliveries):
        envelope.to.append(to)
    envelope.subjects.append(to)
    envelope.replies.append(reply)
    envelope.headers.append(header)
    envelope.payloads.append(b"")
