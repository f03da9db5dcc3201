"""What a leader will send once an entry has committed, gathered into few letters."""

from collections.abc import Callable, Iterator

from msgspec import Struct

from jetray.consumer.limits import RUN_MESSAGES
from jetray.consumer.waiting import Pull
from jetray.protocol.headers import extend
from jetray.protocol.letters import Address
from jetray.protocol.traffic import Deliveries, Replies, Scattered
from jetray.replica.machine import Port

Carrier = Deliveries | Scattered


class Lot(Struct, gc=False):
    """Messages as a client will get them."""

    seqs: list[int]
    times: list[int]
    subjects: list[bytes]
    replies: list[bytes]
    headers: list[bytes]
    payloads: list[bytes]
    fresh: bool  # these are first deliveries
    continued: bool = False  # the next message can be delivered as soon as it has been read

    def drop_payloads(self, start: int = 0) -> None:
        for at in range(start, len(self.payloads)):
            size = [(b"Nats-Msg-Size", b"%d" % len(self.payloads[at]))]
            self.headers[at], self.payloads[at] = extend(self.headers[at], size), b""

    def cut(self, count: int) -> None:
        for column in (self.seqs, self.subjects, self.replies, self.headers, self.payloads):
            del column[count:]

    def sizes(self, start: int, stop: int) -> Iterator[int]:
        columns = self.subjects, self.replies, self.headers, self.payloads
        return map(sum, zip(*(map(len, column[start:stop]) for column in columns), strict=True))


class Receipts:
    """Answers that also wait until the stream has acted on the acks before them."""

    def __init__(self) -> None:
        self.replies: dict[Address, list[bytes]] = {}  # each gets an empty message
        self.calls: list[Callable[[], None]] = []

    def __bool__(self) -> bool:
        return bool(self.replies or self.calls)

    def add(self, gateway: Address, replies: list[bytes]) -> None:
        self.replies.setdefault(gateway, []).extend(replies)

    def absorb(self, other: "Receipts") -> None:
        for gateway, replies in other.replies.items():
            self.add(gateway, replies)
        self.calls += other.calls

    def send(self, port: Port, account: str) -> None:
        for gateway, replies in self.replies.items():
            port.answer(gateway, Replies(account, replies, [b""] * len(replies)))
        for call in self.calls:
            call()


class Outbox:
    """Messages for one inbox keep their order."""

    def __init__(self, account: str) -> None:
        self.letters: list[tuple[Address, Carrier | Replies]] = []
        self.receipts = Receipts()
        self.size_bytes = 0
        self.last_letters: dict[Pull, Carrier] = {}  # of the pulls that a status may yet end
        self._account = account
        self._open: dict[Address, Scattered] = {}
        self._events: Replies | None = None

    def __bool__(self) -> bool:
        return bool(self.letters or self.receipts)

    def deliver(self, gateway: Address, to: bytes, lot: Lot, start: int, stop: int) -> Carrier:
        """Add some of a lot's messages for one inbox, and return the letter that holds them."""
        if stop - start >= RUN_MESSAGES:
            part = slice(start, stop)
            columns = lot.subjects[part], lot.replies[part], lot.headers[part], lot.payloads[part]
            run = Deliveries(self._account, to, *columns)
            self._open.pop(gateway, None)
            self.letters.append((gateway, run))
            return run
        letter = self._open.get(gateway) or self._begin(gateway)
        for at in range(start, stop):
            letter.to.append(to)
            letter.subjects.append(lot.subjects[at])
            letter.replies.append(lot.replies[at])
            letter.headers.append(lot.headers[at])
            letter.payloads.append(lot.payloads[at])
        return letter

    def status(self, gateway: Address, to: bytes, header: bytes, reply: bytes = b"") -> None:
        _add_status(self._open.get(gateway) or self._begin(gateway), to, header, reply)

    def end_pull(self, pull: Pull, header: bytes) -> None:
        """Add the status that ends a pull, to the letter of its last messages if that is here.

        A gateway writes one letter to a client at once. nats.js stalls if the two come apart.
        """
        if letter := self.last_letters.pop(pull, None):
            _add_status(letter, pull.reply, header, b"")
        else:
            self.status(pull.gateway, pull.reply, header)

    def publish(self, gateway: Address, subject: bytes, payload: bytes) -> None:
        if self._events is None:
            self._events = Replies(self._account, [], [])
            self.letters.append((gateway, self._events))
        self._events.subjects.append(subject)
        self._events.payloads.append(payload)

    def absorb(self, other: "Outbox") -> None:
        self.letters += other.letters
        self.receipts.absorb(other.receipts)

    def inboxes(self) -> Iterator[tuple[Address, bytes]]:
        for gateway, letter in self.letters:
            if isinstance(letter, Deliveries):
                yield gateway, letter.to
            elif isinstance(letter, Scattered):
                yield from ((gateway, to) for to in letter.to)

    def send(self, port: Port) -> None:
        """All but the receipts."""
        for gateway, letter in self.letters:
            port.answer(gateway, letter)

    def _begin(self, gateway: Address) -> Scattered:
        letter = self._open[gateway] = Scattered(self._account, [], [], [], [], [])
        self.letters.append((gateway, letter))
        return letter


def _add_status(letter: Carrier, to: bytes, header: bytes, reply: bytes) -> None:
    if isinstance(letter, Scattered):
        letter.to.append(to)
    letter.subjects.append(to)
    letter.replies.append(reply)
    letter.headers.append(header)
    letter.payloads.append(b"")
