"""Ephemeral ordered consumers, which run inside a stream's actor and end with it.

Only the leader that creates one starts it. A replica that is named as the host of one that it does
not run has restarted, and has it deleted; so does a leader that no longer hears from the host.
"""

from collections.abc import Callable
from math import inf

from msgspec import msgpack

from jetray.replica.assignment import Assignment
from jetray.replica.machine import ReplicaContext
from jetray.stream.consumers.limits import EPHEMERAL_CHECK_S
from jetray.stream.consumers.placement_reports import spec_of
from jetray.stream.consumers.registry import PutConsumer
from jetray.stream.state.contents import MessageSet
from jetray.wire.envelope import Address


class EphemeralConsumers:
    """Starts and stops the consumers in this actor, and finds those that have lost their host."""

    def __init__(
        self, replica: ReplicaContext, contents: MessageSet, retire: Callable[[Address], None]
    ) -> None:
        self._replica = replica
        self._contents = contents
        self._delete_inactive = retire
        self._running: set[str] = set()
        self._not_running: dict[str, PutConsumer] = {}
        self._check_s = inf

    def put(self, put: PutConsumer, start: bool) -> None:
        replica = self._replica
        if start:
            self._running.add(put.raft_group)
            spec = msgpack.encode(spec_of(put, self._contents, replica.address.mailbox))
            peers = {put.host: 1}
            replica.open_child(
                Assignment(put.raft_group, "consumer", 1, peers, peers, spec, True, True)
            )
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
        replica = self._replica
        if replica.now.mono_s >= self._check_s:
            self._check_s = inf
            silent_s = {replica.address.node: inf}
            if replica.is_leader:
                view = replica.raft_group_view()
                led_s = (replica.now.wall_ns - view.leader_since_ns) / 1e9
                silent_s |= {
                    peer.node: min(peer.last_contact_ago_s, led_s) if peer.offline else 0.0
                    for peer in view.followers
                }
            ours = [
                put
                for put in self._not_running.values()
                if replica.is_leader or put.host in silent_s
            ]
            for put in ours:
                if silent_s.get(put.host, inf) > put.config.inactive_threshold / 1e9:
                    self._delete_inactive(Address(put.host, put.raft_group))
            if ours:
                self.schedule_check()
        replica.schedule_tick(self._check_s)
