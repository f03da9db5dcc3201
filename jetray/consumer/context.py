"""What the parts of a consumer's leader share during one term.

The leader works on a speculative state, which is ahead of the committed one by the commands that it
has proposed. Nothing in the outbox is sent before every command proposed so far has committed.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from math import inf

from jetray.consumer.limits import (
    ACK_DELAY_S,
    BULK_MESSAGES,
    ENTRIES_IN_FLIGHT,
    LAZY_COMMANDS,
    UNLOGGED_DELIVERIES,
    UNSENT_BYTES,
    Limits,
)
from jetray.consumer.outbox import Confirmations, Outbox
from jetray.consumer.state.commands import (
    Ack,
    Command,
    CommandBatch,
    DeleteValues,
    Deliver,
    SetClockOffset,
    encode,
)
from jetray.consumer.state.delivery_state import DeliveryState
from jetray.consumer.state.interest_reports import InterestReports
from jetray.consumer.state.record_store import RecordStore
from jetray.consumer.state.records import RecordDraft
from jetray.consumer.state.transitions import apply
from jetray.protocol.api.api_json import encode_advisory
from jetray.protocol.api.consumer_api import ConsumerConfig
from jetray.raft.entry import EntryKind
from jetray.replica.machine import ReplicaContext
from jetray.roaring import BitMap64
from jetray.store.format.run import encode_run
from jetray.wire.consumer_feed import ConsumerDefinition, LogPosition
from jetray.wire.envelope import Address
from jetray.wire.placement import ConsumerSpec

_NO_DEFINITION = ConsumerDefinition(ConsumerConfig(), 0, 1, "limits", 0, 0)


class LeaderContext:
    """Holds the leader's speculative state, and batches its commands into Raft entries.

    Only this class writes its fields. Other parts read `state` and change it through `propose`,
    and they add to `outbox` and `records` through their methods.
    """

    def __init__(
        self,
        replica: ReplicaContext,
        spec: ConsumerSpec,
        committed: DeliveryState,
        record_store: RecordStore,
        limits: Limits,
    ) -> None:
        self.replica = replica
        self.spec = spec
        self.limits = limits
        self.ack_prefix = f"$JS.ACK.{spec.stream}.{spec.name}.".encode()
        self.local_stream = Address(replica.address.node, spec.stream_group)
        self.committed = committed
        self.state = committed.copy()
        self.stream_position = committed.stream_position  # as far as this leader has read
        self.configured = False  # whether the definition has come from the stream yet
        self.definition = _NO_DEFINITION
        self.config = _NO_DEFINITION.config
        self.outbox = Outbox(spec.account)
        self.record_store = record_store
        self.records = RecordDraft(replica.messages.last_seq + 1)  # for the next entry
        self._records_in_flight: deque[tuple[int, RecordDraft]] = deque()  # each with its index
        self.interest_reports = InterestReports()
        self._commands: list[Command] = []
        self._delivered: Deliver | None = None  # the last command from `propose_delivered`
        self._proposed_seq = committed.consumer_seq  # of the last delivery in a proposed entry
        self._entry_due_s = inf  # by when they must be proposed
        self._in_flight: deque[tuple[int, CommandBatch, Outbox]] = deque()  # each with its index
        self._committed_confirmations: list[Confirmations] = []
        self._began_s = replica.now.mono_s
        self._began_ns = max(replica.now.wall_ns + committed.clock_offset_ns, committed.clock_ns)
        self._clock_step = replica.clock_step

    @property
    def now_s(self) -> float:
        return self.replica.now.mono_s

    @property
    def congested(self) -> bool:
        """Whether the outbox is too full for more deliveries."""
        return self.outbox.payload_bytes >= UNSENT_BYTES

    @property
    def in_stream_actor(self) -> bool:
        """Whether the consumer is a child group of its stream."""
        return self.replica.address.mailbox.startswith(f"{self.spec.stream_group}/")

    @property
    def may_deliver_unlogged(self) -> bool:
        """Whether a delivery that is sent now would overtake nothing, and needs no entry yet."""
        if self._in_flight or self._entry_due_s != inf or not self.outbox.is_empty():
            return False
        return self.state.consumer_seq - self._proposed_seq < UNLOGGED_DELIVERIES

    @property
    def clock_ns(self) -> int:
        """The consumer's own clock, which starts at the wall clock and never jumps."""
        return self._began_ns + round((self.replica.now.mono_s - self._began_s) * 1e9)

    def to_mono_s(self, clock_ns: int) -> float:
        """Return a monotonic time by which the consumer's clock has surely reached `clock_ns`."""
        return self._began_s + (clock_ns - self._began_ns + 1000) / 1e9

    def schedule_next_turn(self) -> None:
        """Have the leader flushed again at once, for work that must wait for another loop turn."""
        self.replica.schedule_tick(self.replica.now.mono_s)

    def configure(self, definition: ConsumerDefinition) -> None:
        self.definition, self.config, self.configured = definition, definition.config, True

    def advance_position(self, position: LogPosition) -> None:
        """Record how far the stream's log has been read. The next entry replicates that."""
        self.stream_position = position

    def propose(self, command: Command, lazy: bool = False) -> None:
        """Apply a command to the speculative state, and add it to the next entry.

        A `lazy` command is one that may be lost. It waits for an entry that is needed anyway.
        """
        apply(self.state, command)
        self._commands.append(command)
        if not lazy or len(self._commands) > LAZY_COMMANDS:
            self._entry_due_s = -inf

    def propose_ack(self, ack: Ack) -> None:
        """Propose an ack. Unless anything waits for it, it may share the next delivery's entry.

        An interest stream waits for it, and so does the next message of a key. See `flush` for
        a WorkQueue.
        """
        self.propose(ack, lazy=self.definition.retention != "interest" and not self.state.is_group)
        self._entry_due_s = min(self._entry_due_s, self.now_s + ACK_DELAY_S)

    def propose_soon(self, command: Command) -> None:
        """Propose a command that nothing waits for. It gets an entry of its own if none comes."""
        self.propose(command, lazy=True)
        self._entry_due_s = min(self._entry_due_s, self.now_s + ACK_DELAY_S)

    def uncommitted_records(self) -> list[RecordDraft]:
        """Return the records that have not applied, newest first."""
        return [self.records, *[each[1] for each in reversed(self._records_in_flight)]]

    def propose_delivered(self, seqs: BitMap64) -> None:
        """Lazily propose deliveries that need no ack. Those that follow one another are merged."""
        deliver, last = Deliver(seqs, self.clock_ns, False), self._delivered
        apply(self.state, deliver)
        if self._commands and last is not None and self._commands[-1] is last:
            last.seqs |= seqs
            last.at_ns = deliver.at_ns
        else:
            self._delivered = Deliver(seqs.copy(), deliver.at_ns, False)
            self._commands.append(self._delivered)

    def propose_position(self) -> None:
        """Force an entry, so that no later leader works from an older position in the stream."""
        self._entry_due_s = -inf

    def advise(
        self, event: str, kind: str, fields: Mapping[str, object], family: str = "advisory"
    ) -> None:
        """Add an advisory or a metric to the outbox.

        Its subject is `$JS.EVENT.<FAMILY>.CONSUMER.<event>`, and its type `<family>.v1.<kind>`.
        """
        replica, spec = self.replica, self.spec
        fields = {"stream": spec.stream, "consumer": spec.name, **fields}
        for gateway in replica.gateways()[:1]:
            named = f"CONSUMER.{event}.{spec.stream}.{spec.name}"
            message = encode_advisory(
                named, kind, fields, replica.now.wall_ns, replica.random, family
            )
            self.outbox.add_advisory(gateway, *message)

    def flush(self, is_removing: bool) -> None:
        """Propose the batched commands as one entry, and hold the outbox until that commits.

        While an entry awaits its commit, commands go on gathering instead, unless they are many.
        While a WorkQueue `is_removing` earlier messages, acks alone call for no entry yet, since
        their own messages cannot be removed before that has ended.
        """
        outbox, in_flight = self.outbox, self._in_flight
        if self.replica.clock_step is not self._clock_step:
            # Or the next leader would take the jump for time that has passed, and end every wait.
            self._clock_step = self.replica.clock_step
            self.propose(SetClockOffset(self.clock_ns - self.replica.now.wall_ns))
        if self._entry_due_s != inf:
            acks_awaited = bool(self.state.unremoved) or not outbox.confirmations.is_empty()
            awaited = outbox.has_packets or (acks_awaited and not is_removing)
            is_bulk = self.state.consumer_seq - self._proposed_seq >= BULK_MESSAGES
            if len(in_flight) >= (ENTRIES_IN_FLIGHT if is_bulk else 1):
                return
            if not (awaited or self.now_s >= self._entry_due_s or self.replica.is_stepping_down):
                self.replica.schedule_tick(self._entry_due_s)
                return
            entry = CommandBatch(self.stream_position, self._commands)
            in_flight.append((self._propose_entry(entry), entry, outbox))
            self._commands, self._entry_due_s = [], inf
            self._proposed_seq = self.state.consumer_seq
        elif outbox.is_empty():
            return
        elif in_flight:
            in_flight[-1][2].merge(outbox)
        else:
            self._send(outbox)
        if outbox.payload_bytes >= UNSENT_BYTES:
            self.schedule_next_turn()  # deliveries had stopped because the outbox was full
        self.outbox = Outbox(self.spec.account)

    def on_committed(self, index: int) -> CommandBatch | None:
        """Send the outbox that waits for an entry. Return the entry, if this leader proposed it."""
        if not self._in_flight or self._in_flight[0][0] != index:
            return None
        _, entry, outbox = self._in_flight.popleft()
        if self._records_in_flight and self._records_in_flight[0][0] == index:
            self._records_in_flight.popleft()
        self._send(outbox)
        if not self._in_flight:
            self.replica.send_queued()
        self.interest_reports.on_committed(entry)
        return entry

    def pop_confirmations(self) -> list[Confirmations]:
        """Hand over the confirmations whose entries have committed, for the `AckForwarder`."""
        confirmations, self._committed_confirmations = self._committed_confirmations, []
        return confirmations

    def unsent_inboxes(self) -> Iterator[tuple[Address, bytes]]:
        """Yield the gateway and the inbox of each delivery or status that is still unsent."""
        for outbox in [*(each[2] for each in self._in_flight), self.outbox]:
            yield from outbox.inboxes()

    def _propose_entry(self, entry: CommandBatch) -> int:
        """Propose the commands, with the draft's records if there are any. Return the index."""
        draft = self.records
        if not draft.count:
            return self.replica.propose(encode(entry))
        if deleted := draft.deleted_ids():
            entry.commands.append(DeleteValues(deleted))
        run = draft.to_run(self.replica.now.wall_ns, encode(entry))
        if run.subjects:
            index = self.replica.propose(encode_run(run), EntryKind.MESSAGES)
        else:
            index = self.replica.propose(run.metadata)  # which even a full disk takes
        self._records_in_flight.append((index, draft))
        self.records = RecordDraft(draft.first_seq + len(run.subjects))
        return index

    def _send(self, outbox: Outbox) -> None:
        outbox.send(self.replica)
        if not outbox.confirmations.is_empty():
            self._committed_confirmations.append(outbox.confirmations)
