"""Ephemeral ordered consumers, which run inside a stream's actor and end with it.

Only the leader that creates one starts it. A replica that is named as the host of one that it does
not run has restarted, and has it deleted; so does a leader that no longer hears from the host.
"""

from collections.abc import Callable
from math import inf

from msgspec import msgpack

from jetray.replica.assignment import Assignment
from jetray.stream.consumers.placement_reports import consumer_spec
from jetray.stream.context import StreamContext
from jetray.stream.limits import EPHEMERAL_CHECK_S
from jetray.stream.state.entries import PutConsumer
from jetray.wire.consumer_feed import DeleteInactive, LeaderRequest
from jetray.wire.envelope import Address


class EphemeralConsumers:
    """Starts and stops the consumers in this actor, and finds those that have lost their host."""

    def __init__(self, stream: StreamContext, to_leader: Callable[[LeaderRequest], None]) -> None:
        self._stream, self._replica, self._to_leader = stream, stream.replica, to_leader
        self._running: set[str] = set()
        self._not_running: dict[str, PutConsumer] = {}
        self._check_s = inf

    @property
    def any_running(self) -> bool:
        return bool(self._running)

    def put(self, put: PutConsumer, start: bool) -> None:
        """Start a new consumer in this actor, or else watch for the loss of its host."""
        if start:
            self._running.add(put.raft_group)
            spec, peers = msgpack.encode(consumer_spec(self._stream, put)), {put.host: 1}
            child = Assignment(put.raft_group, "consumer", 1, peers, peers, spec, True, True)
            self._replica.open_child(child)
        elif put.raft_group not in self._running:
            self._not_running[put.raft_group] = put
            self.schedule_check()

    def drop(self, raft_group: str) -> None:
        self._not_running.pop(raft_group, None)
        self._running.discard(raft_group)
        self._replica.close_child(raft_group)

    def schedule_check(self) -> None:
        if self._not_running:
            self._check_s = min(self._check_s, self._replica.now.mono_s + EPHEMERAL_CHECK_S)
            self._replica.schedule_tick(self._check_s)

    def tick(self) -> None:
        if self._replica.now.mono_s >= self._check_s:
            self._check_s = inf
            self._delete_lost()
        self._replica.schedule_tick(self._check_s)

    def _delete_lost(self) -> None:
        """Ask for the deletion of each consumer whose host has restarted, or is silent too long."""
        replica = self._replica
        silent_s = {replica.address.node: inf}
        if replica.is_leader:
            view = replica.raft_group_view()
            led_s = (replica.now.wall_ns - view.leader_since_ns) / 1e9
            for peer in view.followers:
                silent_s[peer.node] = min(peer.last_contact_ago_s, led_s) if peer.offline else 0.0
        for put in list(self._not_running.values()):
            if replica.is_leader or put.host in silent_s:
                task = DeleteInactive(put.config.inactive_threshold)
                if silent_s.get(put.host, inf) > task.inactive_threshold / 1e9:
                    self._to_leader(LeaderRequest(Address(put.host, put.raft_group), 0, task))
                self.schedule_check()
