"""This node's peer of one Raft group, as the driver and each of its parts see it.

Everything that the peer sends to the other peers leaves through here, and everything that it
receives from them is checked here first.
"""

from msgspec import msgpack

from jetray.raft.hard_state import HardState
from jetray.raft.members import Members, Membership, MembershipHistory
from jetray.raft.messages import AppendEntries, Heartbeat, PeerMessage, TimeoutNow
from jetray.raft.peer import RaftPeer
from jetray.replica.assignment import Assignment
from jetray.replica.hosting.context import HostContext
from jetray.store.store import Store
from jetray.wire.envelope import Address, Channel


def initial_membership(assignment: Assignment) -> Membership:
    """Return the membership of a Raft group whose log has no membership entry yet."""
    voters = {peer: node for node, peer in assignment.initial_peers.items()}
    return Membership(0, 0, Members(voters))


class LocalPeer:
    """Holds a replica's Raft state, its open store, its assignment and its peers' addresses."""

    def __init__(
        self, host_context: HostContext, assignment: Assignment, hard_state: HardState, store: Store
    ) -> None:
        self.host_context = host = host_context
        self.limits = host.limits
        self.store = store
        self.raft_group = assignment.raft_group
        self.address = Address(host.node, assignment.raft_group)
        self._addresses: dict[int, Address] = {}
        index, membership = 0, initial_membership(assignment)
        if checkpoint := store.checkpoint:
            index = checkpoint.index
            membership = msgpack.decode(checkpoint.members, type=Membership)
        history = MembershipHistory(membership)
        history.extend(store.membership_entries())
        in_memory, limits = assignment.in_memory, host.limits.raft
        self.raft = RaftPeer(
            hard_state, store, history, index, in_memory, host.random, limits, self.now_s
        )
        self.set_assignment(assignment)

    @property
    def now_s(self) -> float:
        return self.host_context.now.mono_s

    def set_assignment(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.raft.set_abandoned_peers(assignment.abandoned_peers)

    def schedule_flush(self) -> None:
        """Have the host call `Driver.flush` at the end of this loop turn."""
        self.host_context.dirty[self.raft_group] = None

    def accept(self, message: PeerMessage, sender: Address) -> bool:
        """Whether a message is for this peer, and not from one that a forced recovery cut off.

        The sender's address is recorded, since a peer may write before this log names it.
        """
        own_id, recovery = self.raft.id, self.assignment.recovery
        if message.target != own_id:
            return False
        if recovery and recovery.survivor == own_id and message.source < recovery.first_new_peer:
            return False
        self._addresses[message.source] = sender
        return True

    def address_of(self, peer: int) -> Address:
        """Return a peer's address. Once asked for, it stays known after the peer is removed."""
        address = self._addresses.get(peer)
        if address is None:
            node = self.raft.members.peers[peer]
            address = self._addresses[peer] = Address(node, self.raft_group)
        return address

    def send_outbox(self) -> None:
        """Send Raft's messages. Call only while its hard state is on disk."""
        outbox, host = self.raft.outbox, self.host_context
        for message in outbox:
            # These must follow the entries that were sent before them. The rest are urgent.
            in_order = isinstance(message, (AppendEntries, TimeoutNow)) or (
                isinstance(message, Heartbeat) and not message.wants_response
            )
            to = self.address_of(message.target)
            host.send(self.address, to, Channel.RAFT, message, not in_order)
        outbox.clear()

    def send_transfer(self, message: PeerMessage) -> None:
        to = self.address_of(message.target)
        self.host_context.send(self.address, to, Channel.TRANSFER, message)
