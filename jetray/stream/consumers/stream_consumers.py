"""A stream's side of its consumers, wired together.

The registry is replicated, sessions are served by every replica, and only the leader proposes.
"""

from functools import partial

from pyroaring import BitMap64

from jetray.replica.advisories import send_advisory
from jetray.replica.machine import ReplicaContext
from jetray.store.format.run import RunHead
from jetray.stream.consumers.dead_letters import serve_dead_letters
from jetray.stream.consumers.ephemerals import EphemeralConsumers
from jetray.stream.consumers.limits import BODY_MESSAGES
from jetray.stream.consumers.placement_reports import PlacementReporter
from jetray.stream.consumers.proposer import RegistryProposer
from jetray.stream.consumers.registry import (
    AdvanceConsumer,
    ConsumerRegistry,
    DropConsumer,
    NewEpoch,
    PutConsumer,
    RemoveAckedMessages,
    decode_registry_command,
)
from jetray.stream.consumers.requests import RegistryRequests
from jetray.stream.consumers.sessions import ConsumerSessions
from jetray.stream.consumers.source_consumers import SourceConsumers
from jetray.stream.limits import Limits
from jetray.stream.state.contents import MessageSet
from jetray.stream.state.expiry import Expiry
from jetray.wire.bitmaps import pack, unpack
from jetray.wire.consumer_feed import (
    ConsumerDeleted,
    DeleteDeadLetters,
    DeleteInactive,
    InterestProgress,
    LeaderReply,
    LeaderRequest,
    ReadDeadLetters,
    RemoveAcked,
    SessionEnded,
    decode_to_stream,
)
from jetray.wire.envelope import Address
from jetray.wire.gateway import ApiRequest
from jetray.wire.placement import PlacementAck


class _LeaderParts:
    """The parts that exist only while this replica leads."""

    def __init__(
        self,
        replica: ReplicaContext,
        contents: MessageSet,
        registry: ConsumerRegistry,
        limits: Limits,
    ) -> None:
        self.proposer = RegistryProposer(replica, contents, registry)
        self.requests = RegistryRequests(
            replica, contents, self.proposer, limits.default_max_consumers
        )
        self.source_consumers = SourceConsumers(
            replica, contents, registry, self.proposer, self.requests
        )
        self.placement = PlacementReporter(replica, contents, registry)


class StreamConsumers:
    """Applies registry commands, and hands each consumer's envelope to a session or the leader."""

    def __init__(
        self, replica: ReplicaContext, contents: MessageSet, expiry: Expiry, limits: Limits
    ) -> None:
        self.registry = ConsumerRegistry(contents)
        self._replica = replica
        self._contents = contents
        self._limits = limits
        self._sessions = ConsumerSessions(replica, contents, expiry, self.registry)
        self._ephemerals = EphemeralConsumers(replica, contents, self._delete_inactive)
        self._leading: _LeaderParts | None = None

    @property
    def consumer_count(self) -> int:
        return len(self.registry.consumers)

    @property
    def proposer(self) -> RegistryProposer:
        assert self._leading is not None
        return self._leading.proposer

    @property
    def source_consumers(self) -> SourceConsumers:
        assert self._leading is not None
        return self._leading.source_consumers

    def restore(self, state: bytes) -> None:
        self.registry.load(state)
        self._replica.set_eager_commit(bool(self.registry.consumers))
        self._end_sessions()
        for member in self.registry.consumers.values():
            if member.put.host:
                self._ephemerals.put(member.put, start=False)

    def snapshot(self) -> bytes:
        return self.registry.save()

    def apply(self, data: bytes) -> None:
        change, registry = decode_registry_command(data), self.registry
        if not isinstance(change, PutConsumer | DropConsumer):
            registry.apply(change)
            if isinstance(change, NewEpoch):
                self._end_sessions()
                if self._leading is not None:
                    self._leading.placement.resend_all()
            return
        raft_group, changes = change.raft_group, registry.changes
        old = registry.consumers[raft_group].put if raft_group in registry.consumers else None
        if old is None and isinstance(change, DropConsumer):
            return  # a forced recovery has lost its creation
        registry.apply(change)
        self._replica.set_eager_commit(bool(registry.consumers))
        self._sessions.end(raft_group)
        if isinstance(change, PutConsumer):
            self._replica.send_to_machine(self._local_address(raft_group), SessionEnded())
            if change.host:
                self._ephemerals.put(change, start=old is None and self._leading is not None)
            if old is None:
                self._advise(change, "CREATED", "create")
        elif old is not None:
            self._replica.send_to_machine(self._local_address(raft_group), ConsumerDeleted())
            self._ephemerals.drop(raft_group)
            self._advise(old, "DELETED", "delete")
        if self._leading is not None and registry.changes != changes:
            self._leading.placement.on_changed(raft_group)

    def on_configured(self) -> None:
        self._end_sessions(None if self.registry.on_configured() else self._sessions.outdated())

    def on_added(self, head: RunHead) -> None:
        self._sessions.on_added(head.subjects)
        if self.registry.retention == "interest":
            self.registry.remove_unneeded(BitMap64(head.seqs))

    def on_removed(self, seqs: BitMap64) -> None:
        self._sessions.on_removed(seqs)

    def lead(self) -> None:
        self._leading = _LeaderParts(self._replica, self._contents, self.registry, self._limits)
        if self._replica.epoch != self.registry.epoch:
            self._leading.proposer.propose(NewEpoch(self._replica.epoch))
        self._ephemerals.schedule_check()

    def follow(self) -> None:
        assert self._leading is not None
        self._leading.proposer.resign()
        self._leading = None

    def request(self, gateway: Address, request: ApiRequest) -> None:
        assert self._leading is not None
        self._leading.requests.handle(gateway, request)

    def receive(self, sender: Address, data: bytes) -> None:
        envelope = decode_to_stream(data)
        if isinstance(envelope, LeaderRequest):
            self._handle_leader_request(envelope, may_pass_on=sender == envelope.consumer)
        elif isinstance(envelope, ReadDeadLetters | DeleteDeadLetters):
            if self._leading is not None:
                parts = self._replica, self._contents, self._leading.proposer
                self._replica.read_index(partial(serve_dead_letters, *parts, sender, envelope))
        elif not isinstance(envelope, PlacementAck):
            self._sessions.receive(sender, envelope)
        elif self._leading is not None:
            self._leading.placement.on_acknowledged(envelope.version)

    def tick(self) -> None:
        self._ephemerals.tick()

    def flush(self) -> None:
        self._sessions.flush()
        if self._leading is not None:
            self._leading.proposer.flush()
            if not self._contents.spec.staged:
                self._leading.placement.flush()

    def _local_address(self, raft_group: str) -> Address:
        """Return the address of a consumer's replica on this node."""
        return Address(self._replica.address.node, raft_group)

    def _end_sessions(self, groups: list[str] | None = None) -> None:
        for raft_group in self.registry.consumers if groups is None else groups:
            self._sessions.end(raft_group)
            self._replica.send_to_machine(self._local_address(raft_group), SessionEnded())

    def _delete_inactive(self, consumer: Address) -> None:
        threshold_ns = self.registry.consumers[consumer.mailbox].put.config.inactive_threshold
        self._handle_leader_request(
            LeaderRequest(consumer, 0, DeleteInactive(threshold_ns)), may_pass_on=True
        )

    def _handle_leader_request(self, request: LeaderRequest, may_pass_on: bool) -> None:
        """Carry out a consumer's request if this replica leads, or else forward it once."""
        replica, task, raft_group = self._replica, request.task, request.consumer.mailbox
        if self._leading is None:
            if may_pass_on and replica.leader_node not in (None, replica.address.node):
                replica.send_to_machine(
                    Address(replica.leader_node or "", replica.address.mailbox), request
                )
            return
        writer, member = self._leading.proposer, self.registry.consumers.get(raft_group)
        done = partial(self._send_reply, request)
        if member is None:
            replica.read_index(done)
        elif isinstance(task, RemoveAcked | InterestProgress) and task.epoch != replica.epoch:
            return  # the consumer will hear of the new epoch, and ask again
        elif isinstance(task, RemoveAcked):
            parts = list(self._contents.slices(unpack(task.seqs))) or [BitMap64()]
            for part in parts:
                writer.propose(RemoveAckedMessages(pack(part)), done if part is parts[-1] else None)
        elif isinstance(task, InterestProgress):
            advance = AdvanceConsumer(
                raft_group, task.version, task.cursor, task.unfinished, BODY_MESSAGES
            )
            writer.propose(advance, done)
        else:
            put = writer.proposed.get(member.put.config.name)
            if (
                put
                and put.raft_group == raft_group
                and task == DeleteInactive(put.config.inactive_threshold)
            ):
                writer.propose_drop(put.config.name)
            replica.read_index(done)

    def _send_reply(self, request: LeaderRequest) -> None:
        if request.consumer.mailbox in self.registry.consumers:
            self._replica.send_to_machine(
                request.consumer, LeaderReply(request.request_id, self._sessions.position)
            )
        else:
            self._replica.send_to_machine(request.consumer, ConsumerDeleted())

    def _advise(self, put: PutConsumer, event: str, action: str) -> None:
        if self._leading is not None:
            stream, name = self._contents.config.name, put.config.name
            send_advisory(
                self._replica,
                self._contents.spec.account,
                f"$JS.EVENT.ADVISORY.CONSUMER.{event}.{stream}.{name}",
                "advisory.v1.consumer_action",
                {"stream": stream, "consumer": name, "action": action},
            )
