"""The state machine of one stream, as the replica driver sees it.

Replicated state changes only in `apply` and `restore`. All that only a leader keeps is in
`StreamLeader`, which is dropped when the leadership ends.
"""

from collections.abc import Mapping
from itertools import compress
from math import inf

from pyroaring import BitMap64

from jetray.protocol.headers import no_responders
from jetray.raft.entry import Entry, EntryKind
from jetray.replica.advisories import send_advisory
from jetray.replica.assignment import Assignment, FailureReport, MembershipReport
from jetray.replica.machine import PeerView, ReplicaContext, Snapshot
from jetray.store.errors import UnknownFormat
from jetray.store.format.run import decode_head
from jetray.stream.consumers.stream_consumers import StreamConsumers
from jetray.stream.leader import StreamLeader
from jetray.stream.limits import Limits
from jetray.stream.publish.batch_usage import BatchUsage
from jetray.stream.state import entries
from jetray.stream.state.contents import MessageSet
from jetray.stream.state.expiry import Expiry
from jetray.stream.state.state import StreamState
from jetray.wire.envelope import Address
from jetray.wire.gateway import ApiRequest, ApiResponse, Publishes, Replies, ToMachine
from jetray.wire.sources import decode_source_wire, is_source_wire
from jetray.wire.stream_spec import decode_spec

_DEFAULTS = Limits()


class Stream:
    """Applies a stream's log to its state, and passes client traffic to its leader part."""

    def __init__(
        self,
        replica: ReplicaContext,
        assignment: Assignment,
        limits: Limits = _DEFAULTS,
        usage: BatchUsage | None = None,
    ) -> None:
        """Streams that are given the same `usage` share the per-node batch limits."""
        self._replica = replica
        self._assignment = assignment
        self._limits = limits
        self._usage = usage or BatchUsage()
        self.contents = MessageSet(
            replica.messages, decode_spec(assignment.spec), limits.slice_size
        )
        self.state = StreamState(self.contents, limits)
        self.expiry = Expiry(replica, self.state)
        self.consumers = StreamConsumers(replica, self.contents, self.expiry, limits)
        self.state.on_added = self.consumers.on_added
        self.contents.on_removed = self._on_removed
        self.contents.expired = self.expiry.seqs
        self._leader: StreamLeader | None = None
        self._command_in_open_write = False  # the feed has changed since an open write began
        self._quorum_check_s = inf
        self._peers: list[PeerView] = []

    def restore(self, state: bytes, parts: Mapping[str, bytes]) -> None:
        self.consumers.restore(self.state.load(state, parts))

    def snapshot(self) -> Snapshot:
        open_runs = self.state.open_runs
        if open_runs and self._command_in_open_write:
            return Snapshot(0, b"")  # no one index describes this state, until the write ends
        index = open_runs[0][0] - 1 if open_runs else self._replica.applied_index
        return Snapshot(index, *self.state.save(self.consumers.snapshot()))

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
            self.state.open_runs.clear()
            self._quorum_check_s = inf

    def on_assignment(self, assignment: Assignment) -> None:
        self._assignment = assignment
        if self._leader is not None:
            self._leader.assign(assignment)

    def has_expiring_data(self) -> bool:
        config = self.contents.config
        return bool(config.max_age or config.allow_msg_ttl or config.allow_msg_schedules)

    def on_leader_start(self) -> None:
        self._leader = StreamLeader(
            self._replica, self.state, self.expiry, self.consumers, self._limits, self._usage
        )
        self.consumers.lead()
        self._leader.assign(self._assignment)
        view = self._replica.raft_group_view()
        self._peers = view.followers
        if view.followers:
            self._advise("LEADER_ELECTED", {"leader": view.leader}, view.followers)

    def on_leader_stop(self) -> None:
        leader, self._leader = self._leader, None
        assert leader is not None
        for gateway, message in leader.resign():
            self.on_gateway_message(gateway, message)
        self.consumers.follow()
        self._quorum_check_s = self._replica.now.mono_s + self._limits.quorum_lost_s
        self._replica.schedule_tick(self._quorum_check_s)

    def on_gateway_message(self, gateway: Address, message: ToMachine) -> None:
        if not isinstance(message, Publishes | ApiRequest):
            return
        if self._leader is not None:
            self._leader.serve(gateway, message)
        elif isinstance(message, ApiRequest):
            self._replica.send_to_gateway(gateway, ApiResponse(message.id, None))
        elif not self.contents.config.no_ack and (to := list(filter(None, message.replies))):
            headers = list(map(no_responders, compress(message.subjects, message.replies)))
            account = self.contents.spec.account
            self._replica.send_to_gateway(gateway, Replies(account, to, [b""] * len(to), headers))

    def on_machine_message(self, sender: Address, data: bytes) -> None:
        if not is_source_wire(data):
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
        if self._quorum_check_s <= self._replica.now.mono_s:
            self._quorum_check_s = inf
            if self._replica.leader_node is None:
                self._advise("QUORUM_LOST", {}, self._peers)
        self._replica.schedule_tick(self._quorum_check_s)
        discarded = self.contents.discarded
        if discarded and not discarded[-1].free_some():
            discarded.pop()
        self.consumers.tick()

    def flush(self) -> None:
        if self._leader is not None:
            self._leader.flush()
        if self.contents.discarded:
            self._replica.schedule_tick(self._replica.now.mono_s)
        self.consumers.flush()

    def _on_removed(self, seqs: BitMap64) -> None:
        """Pass a removal on to each part that tracks live messages."""
        if self.state.repeats:
            self.state.end_schedules(seqs)
        self.expiry.on_removed(seqs)
        self.consumers.on_removed(seqs)

    def _apply_command(self, owner: bytes, data: bytes) -> None:
        if owner == entries.CONSUMERS_PREFIX:
            self.consumers.apply(data)
        elif owner == entries.STREAM_PREFIX:
            command = entries.decode_command(data)
            self.state.apply_command(command)
            if isinstance(command, entries.ClockChange):
                self.expiry.on_clock_change(command)
            elif isinstance(command, entries.Configure):
                self.expiry.reset()
                self.consumers.on_configured()
        else:
            raise UnknownFormat(f"a stream's command has format {owner.hex()}")

    def _advise(self, event: str, fields: Mapping[str, object], peers: list[PeerView]) -> None:
        name, elected = self.contents.config.name, event == "LEADER_ELECTED"
        replicas = [
            {"name": peer.name, "current": elected and peer.current, "active": 0} for peer in peers
        ]
        send_advisory(
            self._replica,
            self.contents.spec.account,
            f"$JS.EVENT.ADVISORY.STREAM.{event}.{name}",
            f"advisory.v1.stream_{event.lower()}",
            {"stream": name, **fields, "replicas": replicas},
        )
