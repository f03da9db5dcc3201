"""The state machine of one stream, as the replica driver sees it.

Replicated state changes only in `apply` and `restore`. All that only a leader keeps is in
`StreamLeader`, which is dropped when the leadership ends.
"""

from collections.abc import Iterator, Mapping
from itertools import compress

from jetray.protocol.headers import no_responders
from jetray.raft.entry import Entry, EntryKind
from jetray.replica.assignment import Assignment, FailureReport, MembershipReport
from jetray.replica.leader_advisories import LeaderAdvisories
from jetray.replica.machine import ReplicaContext, Snapshot, StateMachine
from jetray.store.errors import UnknownFormat
from jetray.store.format.run import decode_head
from jetray.stream.api import direct_gets
from jetray.stream.consumers.stream_consumers import StreamConsumers
from jetray.stream.context import StreamContext
from jetray.stream.leader import StreamLeader
from jetray.stream.limits import Limits
from jetray.stream.publish.batch_usage import BatchUsage
from jetray.stream.state import entries
from jetray.wire.consumer_feed import decode_outputs, is_outputs
from jetray.wire.envelope import Address
from jetray.wire.gateway import ApiRequest, ApiResponse, Gets, Publishes, ToMachine
from jetray.wire.sources import decode_source_wire, is_source_wire
from jetray.wire.stream_spec import decode_spec

_DEFAULTS = Limits()


class Stream(StateMachine):
    """Applies a stream's log to its state, and passes client traffic to its leader part."""

    def __init__(
        self,
        replica: ReplicaContext,
        assignment: Assignment,
        limits: Limits = _DEFAULTS,
        usage: BatchUsage | None = None,
    ) -> None:
        """Streams that are given the same `usage` share the per-node batch limits."""
        spec = decode_spec(assignment.spec)
        self._stream = stream = StreamContext(replica, spec, limits)
        self.state, self.contents, self.expiry = stream.state, stream.contents, stream.expiry
        self.consumers = StreamConsumers(stream)
        self._direct_gets = direct_gets.DirectGets(stream)
        self._local_reads = False  # as of the last config that has applied
        self._replica = replica
        self._assignment = assignment
        self._usage = usage or BatchUsage()
        self._leader: StreamLeader | None = None
        self._command_in_open_write = False  # a command has applied since an open write began
        self._advisories = LeaderAdvisories(
            replica, limits.quorum_lost_s, spec.account, stream=spec.config.name
        )

    def restore(self, state: bytes, parts: Mapping[str, bytes]) -> Iterator[None]:
        yield from self.state.load(state, parts)
        self._local_reads = self.contents.config.local_reads
        self.consumers.on_restored()

    def snapshot(self) -> Snapshot:
        open_runs = self.state.open_runs
        if open_runs and self._command_in_open_write:
            return Snapshot(0, b"")  # no one index describes this state, until the write ends
        if self._replica.disk_full:  # then a checkpoint must be small, and free what it can
            self.contents.index.saved.forget()
        index = open_runs[0][0] - 1 if open_runs else self._replica.applied_index
        return Snapshot(index, *self.state.save())

    def apply(self, entry: Entry) -> None:
        if entry.kind == EntryKind.MESSAGES:
            if not self.state.open_runs:
                self._command_in_open_write = False
            if self._leader is not None:
                self._leader.writer.on_committed(entry.index)
            self.state.apply_run(entry.index, decode_head(entry.data))
        elif entry.kind == EntryKind.COMMAND:
            self._command_in_open_write = True
            self._apply_command(entry.data[:1], entry.data[1:])
        elif entry.kind == EntryKind.NOOP:
            self.state.void_open_write()
            self._advisories.on_new_term()
        added, removed = self.state.pop_changes()
        for head in added:
            self.consumers.sessions.on_added(head.subjects)
        if added and self.consumers.sessions.any_due:
            self.contents.messages.cache_last_run(entry.data)
        for seqs in removed:
            self.expiry.on_removed(seqs)
            self.consumers.sessions.on_removed(seqs)

    def on_assignment(self, assignment: Assignment) -> None:
        self._assignment = assignment
        if self._leader is not None:
            self._leader.assign(assignment)

    def has_expiring_data(self) -> bool:
        config = self.contents.config
        return bool(config.max_age or config.allow_msg_ttl or config.allow_msg_schedules)

    def has_sessions(self) -> bool:
        if self.consumers.ephemerals.any_running or not self._stream.reads.is_idle:
            return True
        return self._leader is not None and self._leader.has_open_work

    def on_leader_start(self) -> None:
        consumers = self.consumers.on_leader_start()
        self._leader = StreamLeader(self._stream, consumers, self._usage, self._direct_gets)
        self._leader.assign(self._assignment)
        self._advisories.on_leader_start()

    def on_leader_stop(self) -> None:
        leader, self._leader = self._leader, None
        assert leader is not None
        for gateway, message in leader.resign():
            self.on_gateway_message(gateway, message)
        self._direct_gets.cancel_long_reads()
        self.consumers.on_leader_stop()
        self._advisories.on_leader_stop()

    def on_gateway_message(self, gateway: Address, message: ToMachine) -> None:
        if isinstance(message, Publishes):
            if self._leader is not None:
                self._leader.serve(gateway, message)
            else:
                headers = list(map(no_responders, compress(message.subjects, message.replies)))
                self._stream.answer_publishes(gateway, message.replies, b"", headers)
        elif isinstance(message, (Gets, ApiRequest)):
            is_get = isinstance(message, Gets) or message.action == direct_gets.ACTION
            if is_get and self._local_reads and self._replica.is_current:
                self._direct_gets.serve(gateway, message)
            elif self._leader is not None:
                self._leader.serve(gateway, message)
            else:
                self._replica.send_to_gateway(gateway, ApiResponse(message.id, None))

    def on_machine_message(self, sender: Address, data: bytes) -> None:
        if is_outputs(data):
            if self._leader is not None:
                self._leader.outputs.receive(sender, decode_outputs(data))
        elif not is_source_wire(data):
            self.consumers.receive(sender, data)
        elif self._leader is not None:
            self._leader.receive(sender, decode_source_wire(data))

    def on_report(self, sender: Address, report: MembershipReport | FailureReport) -> None:
        """Do nothing: only meta is sent reports."""

    def on_link_changed(self, address: Address, up: bool) -> None:
        """Do nothing: a consumer notices a broken link itself, and opens a new session."""

    def tick(self) -> None:
        if self._leader is not None:
            self._leader.tick()
        self._stream.reads.tick()
        self._advisories.tick()
        index, is_on_file = self.contents.index, self.contents.config.storage == "file"
        if index.needs_step and index.step(may_save=is_on_file and not self._replica.disk_full):
            self._replica.checkpoint_when_idle()
        self.consumers.ephemerals.tick()

    def flush(self) -> None:
        if self._leader is not None:
            self._leader.flush()
        if self.contents.index.needs_step:
            self._replica.schedule_tick(self._replica.now.mono_s)
        self.consumers.flush()
        self._replica.set_eager_commit(self._local_reads or self.consumers.sessions.any_open)

    def _apply_command(self, prefix: bytes, data: bytes) -> None:
        if prefix == entries.CONSUMERS_PREFIX:
            self.consumers.apply(entries.decode_registry(data))
        elif prefix == entries.STREAM_PREFIX:
            command, retention = entries.decode_command(data), self.state.registry.retention
            self.state.apply_command(command)
            if isinstance(command, entries.ClockChange):
                self.expiry.on_clock_change(command)
            elif isinstance(command, entries.Configure):
                self.expiry.reset()
                self._local_reads = self.contents.config.local_reads
                self._replica.announce_commit()
                self.consumers.on_configured(retention != self.state.registry.retention)
        else:
            raise UnknownFormat(f"a stream's command has format {prefix.hex()}")
