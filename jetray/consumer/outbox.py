"""What a consumer's leader sends to gateways once an entry has committed.

Messages for one inbox keep their order, and are packed into as few envelopes as that allows.
"""

from collections.abc import Callable, Hashable, Iterator

from msgspec import Struct

from jetray.consumer.limits import RUN_MESSAGES
from jetray.protocol.headers import extend
from jetray.replica.machine import ReplicaContext
from jetray.wire.envelope import Address
from jetray.wire.gateway import Deliveries, MultiDeliveries, Replies

_Packet = Deliveries | MultiDeliveries  # the deliveries and statuses of one envelope


def with_size_header(block: bytes, payload: bytes) -> bytes:
    """Return the headers that stand for a whole message under `headers_only`."""
    return extend(block, [(b"Nats-Msg-Size", b"%d" % len(payload))])


class DeliveryBatch(Struct, gc=False):
    """Messages in columns, with their ack subjects and headers, as a client will get them."""

    seqs: list[int]
    times: list[int]
    subjects: list[bytes]
    replies: list[bytes]
    headers: list[bytes]
    payloads: list[bytes]
    fresh: bool  # these are first deliveries
    continued: bool = False  # the next message can be delivered as soon as it has been fetched

    def add_header(self, name: bytes, value: bytes, start: int, stop: int) -> None:
        for at in range(start, stop):
            self.headers[at] = extend(self.headers[at], [(name, value)])

    def drop_payloads(self, start: int = 0) -> None:
        """Replace the payloads from `start` on with a size header, for `headers_only`."""
        for at in range(start, len(self.payloads)):
            self.headers[at] = with_size_header(self.headers[at], self.payloads[at])
            self.payloads[at] = b""

    def truncate(self, count: int) -> None:
        for column in (self.seqs, self.subjects, self.replies, self.headers, self.payloads):
            del column[count:]

    def sizes(self, start: int, stop: int) -> Iterator[int]:
        """Yield the size of each message, as `max_bytes` and flow control count it."""
        columns = self.subjects, self.replies, self.headers, self.payloads
        return map(sum, zip(*(map(len, column[start:stop]) for column in columns), strict=True))


class Confirmations:
    """Replies to acks, and callbacks, that wait for every earlier ack to have taken effect.

    They wait in the `Outbox` until the consumer's entry has committed, and then in the
    `AckForwarder` until the stream has committed what the acks mean for it.
    """

    def __init__(self) -> None:
        self._replies: dict[Address, list[bytes]] = {}  # each gets an empty message
        self._answers: dict[Address, list[tuple[bytes, bytes]]] = {}  # subjects and payloads
        self._callbacks: list[Callable[[], None]] = []

    def is_empty(self) -> bool:
        return not self._replies and not self._callbacks and not self._answers

    def add(self, gateway: Address, replies: list[bytes]) -> None:
        """Add the reply subjects of acks. An empty one means that its client wants no reply."""
        if any(replies):
            self._replies.setdefault(gateway, []).extend(filter(None, replies))

    def add_answer(self, gateway: Address, reply: bytes, payload: bytes) -> None:
        """Add a reply that has a payload, as that to a commit does."""
        self._answers.setdefault(gateway, []).append((reply, payload))

    def add_callback(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)

    def merge(self, other: "Confirmations") -> None:
        for gateway, replies in other._replies.items():
            self._replies.setdefault(gateway, []).extend(replies)
        for gateway, answers in other._answers.items():
            self._answers.setdefault(gateway, []).extend(answers)
        self._callbacks += other._callbacks

    def send(self, replica: ReplicaContext, account: str) -> None:
        for gateway, replies in self._replies.items():
            replica.send_to_gateway(gateway, Replies(account, replies, [b""] * len(replies)))
        for gateway, answers in self._answers.items():
            subjects, payloads = [each[0] for each in answers], [each[1] for each in answers]
            replica.send_to_gateway(gateway, Replies(account, subjects, payloads))
        for callback in self._callbacks:
            callback()


class Outbox:
    """The deliveries, statuses, advisories and confirmations that wait for one entry."""

    def __init__(self, account: str) -> None:
        self.confirmations = Confirmations()
        self.payload_bytes = 0
        self._account = account
        self._packets: list[tuple[Address, _Packet | Replies]] = []
        self._open: dict[Address, MultiDeliveries] = {}  # each gateway's last, if it can take more
        self._last_of_pull: dict[Hashable, _Packet] = {}
        self._advisories: Replies | None = None

    @property
    def has_packets(self) -> bool:
        """Whether it holds anything but confirmations."""
        return bool(self._packets)

    def is_empty(self) -> bool:
        return not self._packets and self.confirmations.is_empty()

    def add_deliveries(
        self, gateway: Address, to: bytes, batch: DeliveryBatch, part: range, pull: Hashable = None
    ) -> None:
        """Add part of a batch for the inbox `to`. Name the `pull` if `end_pull` may follow."""
        packet: _Packet
        if len(part) >= RUN_MESSAGES:
            columns = batch.subjects, batch.replies, batch.headers, batch.payloads
            run = [column[part.start : part.stop] for column in columns]
            packet = Deliveries(self._account, to, *run)
            self._open.pop(gateway, None)
            self._packets.append((gateway, packet))
        else:
            packet = self._open.get(gateway) or self._open_packet(gateway)
            for at in part:
                packet.to.append(to)
                packet.subjects.append(batch.subjects[at])
                packet.replies.append(batch.replies[at])
                packet.headers.append(batch.headers[at])
                packet.payloads.append(batch.payloads[at])
        if pull is not None:
            self._last_of_pull[pull] = packet

    def count_payloads(self, size_bytes: int) -> None:
        """Count deliveries towards the outbox's bound: once for a batch, and not for each pull."""
        self.payload_bytes += size_bytes

    def add_status(self, gateway: Address, to: bytes, header: bytes, reply: bytes = b"") -> None:
        _append_status(self._open.get(gateway) or self._open_packet(gateway), to, header, reply)

    def end_pull(self, pull: Hashable, gateway: Address, to: bytes, header: bytes) -> None:
        """Add the status that ends a pull, in one envelope with its last messages if they are here.

        A gateway writes one envelope to a client at once. nats.js stalls if the two come apart.
        """
        if packet := self._last_of_pull.pop(pull, None):
            _append_status(packet, to, header, b"")
        else:
            self.add_status(gateway, to, header)

    def add_advisory(self, gateway: Address, subject: bytes, payload: bytes) -> None:
        if self._advisories is None:
            self._advisories = Replies(self._account, [], [])
            self._packets.append((gateway, self._advisories))
        self._advisories.subjects.append(subject)
        self._advisories.payloads.append(payload)

    def merge(self, other: "Outbox") -> None:
        self._packets += other._packets
        self.confirmations.merge(other.confirmations)

    def inboxes(self) -> Iterator[tuple[Address, bytes]]:
        for gateway, packet in self._packets:
            if isinstance(packet, Deliveries):
                yield gateway, packet.to
            elif isinstance(packet, MultiDeliveries):
                yield from ((gateway, to) for to in packet.to)

    def send(self, replica: ReplicaContext) -> None:
        """Send everything but the confirmations."""
        for gateway, packet in self._packets:
            replica.send_to_gateway(gateway, packet)

    def _open_packet(self, gateway: Address) -> MultiDeliveries:
        packet = self._open[gateway] = MultiDeliveries(self._account, [], [], [], [], [])
        self._packets.append((gateway, packet))
        return packet


def _append_status(packet: _Packet, to: bytes, header: bytes, reply: bytes) -> None:
    if isinstance(packet, MultiDeliveries):
        packet.to.append(to)
    packet.subjects.append(to)
    packet.replies.append(reply)
    packet.headers.append(header)
    packet.payloads.append(b"")
