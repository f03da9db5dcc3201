"""What the parts of a consumer's leader share during one term.

The leader works on a speculative state, which is ahead of the committed one by the commands that it
has proposed. Nothing in the outbox is sent before every command proposed so far has committed.
"""

from collections import deque
from collections.abc import Iterator, Mapping

from jetray.consumer.limits import ENTRIES_IN_FLIGHT, LAZY_COMMANDS, UNSENT_BYTES
from jetray.consumer.outbox import Confirmations, Outbox
from jetray.consumer.state.commands import Command, CommandBatch, SetClockOffset, encode
from jetray.consumer.state.delivery_state import DeliveryState
from jetray.protocol.api.api_json import encode_event
from jetray.protocol.api.consumer_api import ConsumerConfig
from jetray.replica.machine import ReplicaContext
from jetray.wire.consumer_feed import ConsumerDefinition
from jetray.wire.envelope import Address
from jetray.wire.placement import ConsumerSpec

_NO_DEFINITION = ConsumerDefinition(ConsumerConfig(), 0, 1, "limits", 0, 0)


class LeaderContext:
    """Holds the leader's speculative state, and batches its commands into Raft entries.

    Other parts read `state`, and change it only through `propose`.
    """

    def __init__(
        self, replica: ReplicaContext, spec: ConsumerSpec, committed: DeliveryState
    ) -> None:
        self.replica = replica
        self.spec = spec
        self.committed = committed
        self.state = committed.copy()
        self.definition = _NO_DEFINITION
        self.config = _NO_DEFINITION.config
        self.outbox = Outbox(spec.account)
        self.confirmations = Confirmations()  # those whose entries have committed
        self._commands: list[Command] = []
        self._entry_due = False
        self._in_flight: deque[tuple[int, Outbox]] = deque()
        self._began_s = replica.now.mono_s
        self._began_ns = max(replica.now.wall_ns + committed.clock_offset_ns, committed.clock_ns)
        self._clock_step = replica.clock_step

    @property
    def configured(self) -> bool:
        """Whether the consumer's definition has come from the stream yet."""
        return self.definition is not _NO_DEFINITION

    @property
    def congested(self) -> bool:
        """Whether the outbox is too full for more deliveries."""
        return self.outbox.size_bytes >= UNSENT_BYTES

    @property
    def clock_ns(self) -> int:
        """The consumer's own clock, which starts at the wall clock and never jumps."""
        return self._began_ns + round((self.replica.now.mono_s - self._began_s) * 1e9)

    def to_mono_s(self, clock_ns: int) -> float:
        """Return a monotonic time by which the consumer's clock has surely reached `clock_ns`."""
        return self._began_s + (clock_ns - self._began_ns + 1000) / 1e9

    def propose(self, command: Command, lazy: bool = False) -> None:
        """Apply a command to the speculative state, and add it to the next entry.

        A `lazy` command is one that may be lost. It waits for an entry that is needed anyway.
        """
        self.state.apply(command)
        self._commands.append(command)
        self._entry_due |= not lazy or len(self._commands) > LAZY_COMMANDS

    def propose_position(self) -> None:
        """Force an entry, so that no later leader works from an older position in the stream."""
        self._entry_due = True

    def advise(self, event: str, kind: str, fields: Mapping[str, object]) -> None:
        """Add an advisory to the outbox.

        `event` is such as `ADVISORY.CONSUMER.PAUSE`, and `kind` such as `advisory.v1.nak`.
        """
        replica, spec = self.replica, self.spec
        fields = {"stream": spec.stream, "consumer": spec.name, **fields}
        for gateway in replica.gateways()[:1]:
            subject = f"$JS.EVENT.{event}.{spec.stream}.{spec.name}".encode()
            payload = encode_event(kind, fields, replica.now.wall_ns, replica.random)
            self.outbox.add_advisory(gateway, subject, payload)

    def flush(self) -> None:
        """Propose the batched commands as one entry, and hold the outbox until that commits."""
        outbox, in_flight = self.outbox, self._in_flight
        if self.replica.clock_step is not self._clock_step:
            # Or the next leader would take the step for time that has passed, and end every wait.
            self._clock_step = self.replica.clock_step
            self.propose(SetClockOffset(self.clock_ns - self.replica.now.wall_ns))
        if self._entry_due:
            # Steps that nobody waits for are not worth a second entry in flight.
            if len(in_flight) >= (ENTRIES_IN_FLIGHT if outbox else 1):
                return
            index = self.replica.propose(
                encode(CommandBatch(self.state.stream_position, self._commands))
            )
            in_flight.append((index, outbox))
            self._commands, self._entry_due = [], False
        elif not outbox:
            return
        elif in_flight:
            in_flight[-1][1].merge(outbox)
        else:
            self._send(outbox)
        self.outbox = Outbox(self.spec.account)

    def on_applied(self, index: int) -> None:
        """Send the outboxes that were waiting for the entries up to `index`."""
        while self._in_flight and self._in_flight[0][0] <= index:
            self._send(self._in_flight.popleft()[1])

    def unsent_inboxes(self) -> Iterator[tuple[Address, bytes]]:
        """Yield the gateway and the inbox of each delivery or status that is still unsent."""
        for _, outbox in (*self._in_flight, (0, self.outbox)):
            yield from outbox.inboxes()

    def _send(self, outbox: Outbox) -> None:
        outbox.send(self.replica)
        self.confirmations.merge(outbox.confirmations)
