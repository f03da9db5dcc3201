"""A stream's side of its consumers, on every replica: it reacts to the registry, and routes.

The registry is replicated state, sessions are served by every replica, and only the leader
proposes. Whenever a consumer's definition changes, its session here ends and it is told so.
"""

from collections.abc import Iterable
from functools import partial

from jetray.stream.consumers.ephemerals import EphemeralConsumers
from jetray.stream.consumers.leader import RegistryLeader
from jetray.stream.consumers.sessions import ConsumerSessions
from jetray.stream.context import StreamContext
from jetray.stream.state.entries import (
    DropConsumer,
    NewEpoch,
    PutConsumer,
    RegistryCommand,
    RemoveAckedMessages,
)
from jetray.wire import consumer_feed as feed
from jetray.wire.envelope import Address
from jetray.wire.placement import PlacementAck


class StreamConsumers:
    """Applies registry commands, and hands what consumers send to their sessions or the leader."""

    def __init__(self, stream: StreamContext) -> None:
        self._stream, self._replica, self._registry = stream, stream.replica, stream.registry
        self.sessions = ConsumerSessions(stream)
        self.ephemerals = EphemeralConsumers(stream, self._route_request)
        self._leader: RegistryLeader | None = None

    @property
    def consumer_count(self) -> int:
        return len(self._registry.consumers)

    def on_restored(self) -> None:
        self._end_sessions(self._registry.consumers)
        for consumer in self._registry.consumers.values():
            if consumer.put.host:
                self.ephemerals.put(consumer.put, start=False)

    def on_configured(self, retention_changed: bool) -> None:
        consumers = self._registry.consumers
        self._end_sessions(consumers if retention_changed else self.sessions.outdated())

    def on_leader_start(self) -> RegistryLeader:
        self._leader = RegistryLeader(self._stream)
        self.ephemerals.schedule_check()
        return self._leader

    def on_leader_stop(self) -> None:
        assert self._leader is not None
        self._leader.proposer.resign()
        self._leader = None

    def apply(self, command: RegistryCommand) -> None:
        if isinstance(command, (PutConsumer, DropConsumer)):
            self._apply_definition(command)
            return
        if self._leader is not None and isinstance(command, RemoveAckedMessages):
            self._leader.proposer.finish_before_applying()
        self._registry.apply(command)
        if isinstance(command, NewEpoch):
            self._end_sessions(self._registry.consumers)
            if self._leader is not None:
                self._leader.placement.resend_all()

    def receive(self, sender: Address, data: bytes) -> None:
        request, leader = feed.decode_to_stream(data), self._leader
        if isinstance(request, feed.LeaderRequest):
            task, is_local = request.task, request.consumer.node == self._replica.address.node
            if is_local and isinstance(task, feed.RemoveAcked):
                self.sessions.on_acked(request.consumer.mailbox, task)
            self._route_request(request, may_forward=sender == request.consumer)
        elif isinstance(request, (feed.ReadDeadLetters, feed.DeleteDeadLetters)):
            if leader is not None:
                self._replica.read_index(partial(leader.handle_dead_letters, sender, request))
        elif not isinstance(request, PlacementAck):
            self.sessions.receive(sender, request)
        elif leader is not None:
            leader.placement.on_acknowledged(request.version)

    def flush(self) -> None:
        self.sessions.flush()
        if self._leader is not None:
            self._leader.flush()

    def _apply_definition(self, command: PutConsumer | DropConsumer) -> None:
        """Create, update or delete a consumer, tell it and meta, and send an advisory."""
        registry, raft_group, leader = self._registry, command.raft_group, self._leader
        old, changes = registry.consumers.get(raft_group), registry.changes
        if old is None and isinstance(command, DropConsumer):
            return  # a forced recovery has lost its creation
        registry.apply(command)
        self._replica.announce_commit()  # the consumer may lead on any replica's node
        if isinstance(command, PutConsumer):
            self._end_sessions([raft_group])
            if command.host:
                self.ephemerals.put(command, start=old is None and leader is not None)
            if old is None:
                self._send_advisory(command, "CREATED", "create")
        elif old is not None:
            self._end_sessions([raft_group], deleted=True)
            self.ephemerals.drop(raft_group)
            self._send_advisory(old.put, "DELETED", "delete")
        if leader is not None and registry.changes != changes:
            leader.placement.on_changed(raft_group)

    def _end_sessions(self, raft_groups: Iterable[str], deleted: bool = False) -> None:
        """End these consumers' sessions, and tell their replicas on this node."""
        notice = feed.ConsumerDeleted() if deleted else feed.SessionEnded()
        for raft_group in raft_groups:
            self.sessions.end(raft_group)
            self._replica.send_to_machine(Address(self._replica.address.node, raft_group), notice)

    def _route_request(self, request: feed.LeaderRequest, may_forward: bool = True) -> None:
        """Carry out a consumer's request if this replica leads, or else forward it."""
        own, leader_node = self._replica.address, self._replica.leader_node
        if self._leader is not None:
            self._leader.handle_request(request)
        elif may_forward and leader_node is not None and leader_node != own.node:
            self._replica.send_to_machine(Address(leader_node, own.mailbox), request)

    def _send_advisory(self, put: PutConsumer, event: str, action: str) -> None:
        if self._leader is not None:
            subject = f"CONSUMER.{event}.{self._stream.contents.config.name}.{put.config.name}"
            fields = {"consumer": put.config.name, "action": action}
            self._stream.send_advisory(subject, "consumer_action", fields)
