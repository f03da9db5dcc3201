"""What the parts of a consumer's leader share, for as long as it leads.

The leader works on a state of its own, which runs ahead of the committed one by the steps it has
recorded. Nothing in the outbox leaves before every step recorded so far has committed.
"""

from collections import deque
from collections.abc import Iterator, Mapping

from jetray.consumer.limits import ENTRIES_IN_FLIGHT, LAZY_STEPS, UNSENT_BYTES
from jetray.consumer.outbox import Outbox, Receipts
from jetray.consumer.state import State
from jetray.consumer.steps import SetClockOffset, Step, Turn, encode
from jetray.protocol.api_json import encode_event
from jetray.protocol.consumer_api import ConsumerConfig
from jetray.protocol.letters import Address
from jetray.protocol.roster import ConsumerSpec
from jetray.replica.machine import Port
from jetray.stream.feed_letters import Terms

_NO_TERMS = Terms(ConsumerConfig(), 0, 1, "limits", 0, 0)


class Tenure:
    def __init__(self, port: Port, spec: ConsumerSpec, committed: State) -> None:
        self.port = port
        self.spec = spec
        self.committed = committed
        self.state = committed.copy()
        self.terms = _NO_TERMS
        self.config = _NO_TERMS.config
        self.outbox = Outbox(spec.account)
        self.receipts = Receipts()  # those whose entries have committed
        self._steps: list[Step] = []
        self._entry_due = False
        self._in_flight: deque[tuple[int, Outbox]] = deque()
        self._began_s = port.now.mono_s
        self._began_ns = max(port.now.wall_ns + committed.clock_offset_ns, committed.clock_ns)
        self._clock_step = port.clock_step

    @property
    def settled(self) -> bool:
        """Whether the stream has given its terms yet."""
        return self.terms is not _NO_TERMS

    @property
    def congested(self) -> bool:
        return self.outbox.size_bytes >= UNSENT_BYTES

    @property
    def clock_ns(self) -> int:
        return self._began_ns + round((self.port.now.mono_s - self._began_s) * 1e9)

    def mono_s(self, clock_ns: int) -> float:
        """A time at which the consumer's clock has surely reached this reading."""
        return self._began_s + (clock_ns - self._began_ns + 1000) / 1e9

    def record(self, step: Step, lazy: bool = False) -> None:
        """A lazy step is one that may be lost: it waits for an entry that is made anyway."""
        self.state.apply(step)
        self._steps.append(step)
        self._entry_due |= not lazy or len(self._steps) > LAZY_STEPS

    def record_position(self) -> None:
        """See that no later leader works from an older view of the stream."""
        self._entry_due = True

    def advise(self, event: str, kind: str, fields: Mapping[str, object]) -> None:
        """`event` is such as `ADVISORY.CONSUMER.PAUSE`, and `kind` such as `advisory.v1.nak`."""
        port, spec = self.port, self.spec
        fields = {"stream": spec.stream, "consumer": spec.name, **fields}
        for gateway in port.gateways()[:1]:
            subject = f"$JS.EVENT.{event}.{spec.stream}.{spec.name}".encode()
            payload = encode_event(kind, fields, port.now.wall_ns, port.random)
            self.outbox.publish(gateway, subject, payload)

    def flush(self) -> None:
        outbox, in_flight = self.outbox, self._in_flight
        if self.port.clock_step is not self._clock_step:
            # Or the next leader would take the step for time that has passed, and end every wait.
            self._clock_step = self.port.clock_step
            self.record(SetClockOffset(self.clock_ns - self.port.now.wall_ns))
        if self._entry_due:
            # Steps that nobody waits for are not worth a second entry in flight.
            if len(in_flight) >= (ENTRIES_IN_FLIGHT if outbox else 1):
                return
            index = self.port.propose(encode(Turn(self.state.position, self._steps)))
            in_flight.append((index, outbox))
            self._steps, self._entry_due = [], False
        elif not outbox:
            return
        elif in_flight:
            in_flight[-1][1].absorb(outbox)
        else:
            self._send(outbox)
        self.outbox = Outbox(self.spec.account)

    def applied(self, index: int) -> None:
        while self._in_flight and self._in_flight[0][0] <= index:
            self._send(self._in_flight.popleft()[1])

    def unserved(self) -> Iterator[tuple[Address, bytes]]:
        """The inboxes whose messages are still here."""
        for _, outbox in (*self._in_flight, (0, self.outbox)):
            yield from outbox.inboxes()

    def _send(self, outbox: Outbox) -> None:
        outbox.send(self.port)
        self.receipts.absorb(outbox.receipts)
