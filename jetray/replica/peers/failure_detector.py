"""Raft's failure detector: where a replica's peers are, and whether their actors are alive.

It only hastens or delays elections and retries. Raft's safety never rests on it.
"""

from collections.abc import Callable

from jetray.raft.members import Members
from jetray.raft.peer import RaftPeer
from jetray.replica.hosting.context import HostContext
from jetray.replica.peers.group_time import GroupTime
from jetray.wire.envelope import Address


class FailureDetector:
    """Turns the directory and the actors' heartbeats into reachability for one Raft peer."""

    def __init__(
        self,
        host_context: HostContext,
        group: str,
        raft: RaftPeer,
        time_changed: Callable[[], None],
    ) -> None:
        self.stale = True  # the pulses or the directory have changed
        self.time = GroupTime(host_context, group, raft, time_changed)
        self._host_context = host_context
        self._group = group
        self._raft = raft
        self._addresses: dict[int, Address] = {}
        self._actors: dict[int, Address | None] = {}
        self._seen: tuple[int, int | None] = (-1, None)
        self._members: Members | None = None

    def record_address(self, peer: int, address: Address) -> None:
        """Record a sender's address, since a peer may write before this replica's log names it."""
        self._addresses[peer] = address

    def address(self, peer: int) -> Address:
        address = self._addresses.get(peer)
        if address is None:
            node = self._raft.members.peers[peer]
            address = self._addresses[peer] = Address(node, self._group)
        return address

    def last_heartbeat_s(self, peer: int) -> float | None:
        actor = self._actors.get(peer)
        return None if actor is None else self._host_context.heartbeats.last_heartbeat_s(actor)

    def refresh(self, now_s: float) -> None:
        """Tell Raft who is alive, if that may have changed: a leader's peers, or its leader."""
        raft, host_context, group = self._raft, self._host_context, self._group
        seen = (raft.term, raft.leader_id)
        if not self.stale and seen == self._seen and raft.members is self._members:
            return
        self.stale, self._seen, self._members = False, seen, raft.members
        for peer in raft.members.peers:
            self.address(peer)
        leader, leader_id = raft.leader, raft.leader_id
        peers = list(leader.progress) if leader else [] if leader_id is None else [leader_id]
        actors = self._actors = {
            peer: host_context.transport.locate(self.address(peer)) for peer in peers
        }
        found = [actor for actor in actors.values() if actor is not None]
        host_context.heartbeats.track(group, found, raft.term if leader else None, now_s)
        for peer, actor in actors.items():
            dead = actor is not None and not host_context.heartbeats.is_alive(actor)
            if dead or actor is None:
                host_context.unlocated[group] = None
            if leader:
                # A peer that is not in the directory yet is tried, and judged by its answers.
                leader.set_reachable(peer, not dead, now_s)
            elif dead:
                raft.suspect_leader(now_s)
            else:
                leader_alive = actor is not None and host_context.heartbeats.leads(
                    actor, group, raft.term
                )
                raft.set_leader_alive(leader_alive, now_s)
        self.update_time()

    def update_time(self) -> None:
        self.time.update(self._actors)

    def close(self) -> None:
        self._host_context.heartbeats.track(self._group, (), None, self._host_context.now.mono_s)
        self._host_context.heartbeats.clear_group_offset(self._group, self._host_context.now.mono_s)
        self._host_context.unlocated.pop(self._group, None)
