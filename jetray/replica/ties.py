"""Where a replica's peers are, and whether their actors are alive: Raft's failure detector."""

from collections.abc import Callable

from jetray.protocol.letters import Address
from jetray.raft.members import Members
from jetray.raft.peer import Peer
from jetray.replica.group_time import GroupTime
from jetray.replica.site import Site


class Ties:
    def __init__(
        self, site: Site, group: str, raft: Peer, time_changed: Callable[[], None]
    ) -> None:
        self.stale = True  # the pulses or the directory have changed
        self.time = GroupTime(site, group, raft, time_changed)
        self._site = site
        self._group = group
        self._raft = raft
        self._addresses: dict[int, Address] = {}
        self._actors: dict[int, Address | None] = {}
        self._seen: tuple[int, int | None] = (-1, None)
        self._members: Members | None = None

    def learn(self, peer: int, address: Address) -> None:
        """A peer may write before this replica's log has named it."""
        self._addresses[peer] = address

    def address(self, peer: int) -> Address:
        address = self._addresses.get(peer)
        if address is None:
            node = self._raft.members.peers[peer]
            address = self._addresses[peer] = Address(node, self._group)
        return address

    def heard_s(self, peer: int) -> float | None:
        actor = self._actors.get(peer)
        return None if actor is None else self._site.pulses.heard_s(actor)

    def refresh(self, now_s: float) -> None:
        """A leader depends on all its peers, a follower on its leader."""
        raft, site, group = self._raft, self._site, self._group
        seen = (raft.term, raft.leader_id)
        if not self.stale and seen == self._seen and raft.members is self._members:
            return
        self.stale, self._seen, self._members = False, seen, raft.members
        for peer in raft.members.peers:
            self.address(peer)
        leader, leader_id = raft.leader, raft.leader_id
        peers = list(leader.progress) if leader else [] if leader_id is None else [leader_id]
        actors = self._actors = {peer: site.post.locate(self.address(peer)) for peer in peers}
        found = [actor for actor in actors.values() if actor is not None]
        site.pulses.tie(group, found, raft.term if leader else None, now_s)
        for peer, actor in actors.items():
            dead = actor is not None and not site.pulses.alive(actor)
            if dead or actor is None:
                site.unlocated[group] = None
            if leader:
                # A peer that is not in the directory yet is tried, and judged by its answers.
                leader.set_reachable(peer, not dead, now_s)
            elif dead:
                raft.lose_leader(now_s)
            else:
                vouched = actor is not None and site.pulses.leads(actor, group, raft.term)
                raft.set_vouched(vouched, now_s)
        self.update_time()

    def update_time(self) -> None:
        self.time.update(self._actors)

    def close(self) -> None:
        self._site.pulses.tie(self._group, (), None, self._site.now.mono_s)
        self._site.pulses.drop_time(self._group, self._site.now.mono_s)
        self._site.unlocated.pop(self._group, None)
