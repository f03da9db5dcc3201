"""Raft's failure detector: where a replica's peers are, and whether their actors are alive.

It only hastens or delays elections and retries. Raft's safety never rests on it.
"""

from collections.abc import Callable

from jetray.raft.members import Members
from jetray.replica.local_peer import LocalPeer
from jetray.replica.peers.group_time import GroupTime
from jetray.wire.envelope import Address


class FailureDetector:
    """Turns the directory and the actors' heartbeats into reachability for one Raft peer."""

    def __init__(self, local: LocalPeer, on_time_changed: Callable[[], None]) -> None:
        self.time = GroupTime(local, on_time_changed)
        self.any_node_full = False  # this one, or that of a live peer which it leads or follows
        self._local = local
        self._raft = local.raft
        self._heartbeats = local.host_context.heartbeats
        self._actors: dict[int, Address | None] = {}  # of a leader's peers, or a follower's leader
        self._stale = True
        self._seen: tuple[int, int | None] = (-1, None)  # the term and leader at the last refresh
        self._members: Members | None = None

    def invalidate(self) -> None:
        """Have the next `refresh` look again: heartbeats or the directory may have changed."""
        self._stale = True

    def last_heartbeat_s(self, peer: int) -> float | None:
        actor = self._actors.get(peer)
        return None if actor is None else self._heartbeats.last_heartbeat_s(actor)

    def refresh(self, now_s: float) -> None:
        """Tell Raft who is alive, if that may have changed: a leader's peers, or its leader."""
        raft = self._raft
        seen = (raft.term, raft.leader_id)
        if not self._stale and seen == self._seen and raft.members is self._members:
            return
        self._stale, self._seen, self._members = False, seen, raft.members
        local, heartbeats, group = self._local, self._heartbeats, self._local.raft_group
        for peer in raft.members.peers:
            local.address_of(peer)  # so that it is known even after the peer's removal
        leader, leader_id, locate = raft.leader, raft.leader_id, local.host_context.transport.locate
        peers = list(leader.progress) if leader else [] if leader_id is None else [leader_id]
        self._actors = {peer: locate(local.address_of(peer)) for peer in peers}
        found = [actor for actor in self._actors.values() if actor is not None]
        heartbeats.track(group, found, raft.term if leader else None, now_s)
        in_memory = local.assignment.in_memory
        self.any_node_full = heartbeats.full.of(in_memory) or any(
            heartbeats.is_full(actor, in_memory) for actor in found
        )
        for peer, actor in self._actors.items():
            dead = actor is not None and not heartbeats.is_alive(actor)
            if dead or actor is None:
                local.host_context.unlocated[group] = None
            if leader:
                # A peer that is not in the directory yet is tried, and judged by its answers.
                leader.set_reachable(peer, not dead, now_s)
            elif dead:
                raft.suspect_leader(now_s)
            else:
                leads = actor is not None and heartbeats.leads(actor, group, raft.term)
                raft.set_leader_alive(leads, now_s)
        self.update_time()

    def update_time(self) -> None:
        self.time.update(self._actors)

    def close(self) -> None:
        group, now_s = self._local.raft_group, self._local.now_s
        self._heartbeats.track(group, (), None, now_s)
        self._heartbeats.clear_group_offset(group, now_s)
        self._local.host_context.unlocated.pop(group, None)
