"""Sends `409 Leadership Change` to the pulls that an old leader has left unanswered.

Clients pull again at once, and some wait a long time if nobody answers. So the new leader sends the
status, after it has announced itself. Only if no leader appears does the replica that holds the
list send it.
"""

from collections.abc import Iterable
from math import inf

from jetray.consumer.limits import ORPHANED_PULL_WAIT_S
from jetray.consumer.outbox import Outbox
from jetray.replica.machine import ReplicaContext
from jetray.wire.consumer_feed import OrphanedPulls
from jetray.wire.envelope import Address

Inbox = tuple[Address, bytes]  # a gateway, and a reply subject

_NEXT_TURN_S = 1e-6


class OrphanedPullNotifier:
    """Holds the inboxes of orphaned pulls until a leader can serve their clients again."""

    def __init__(self, replica: ReplicaContext, account: str) -> None:
        self.due_s = inf
        self._replica = replica
        self._account = account
        self._inboxes: list[Inbox] = []

    def add(self, inboxes: Iterable[Inbox]) -> None:
        self._inboxes += inboxes
        self._schedule(self._replica.now.mono_s + ORPHANED_PULL_WAIT_S)

    def forward_to_leader(self) -> None:
        """Send the inboxes to the leader, if it is known and is another replica."""
        replica, leader = self._replica, self._replica.leader_node
        if self._inboxes and leader is not None and leader != replica.address.node:
            address = Address(leader, replica.address.mailbox)
            replica.send_to_machine(address, OrphanedPulls(self._inboxes))
            self._inboxes, self.due_s = [], inf

    def send_next_turn(self) -> None:
        """Send the statuses in the next loop turn, after this leader's claim has gone out."""
        self._schedule(self._replica.now.mono_s + _NEXT_TURN_S)

    def send(self, status: bytes) -> None:
        """Send `status` to every inbox now."""
        outbox = Outbox(self._account)
        for gateway, inbox in self._inboxes:
            outbox.add_status(gateway, inbox, status)
        outbox.send(self._replica)
        self._inboxes, self.due_s = [], inf

    def _schedule(self, at_s: float) -> None:
        if self._inboxes:
            self.due_s = min(self.due_s, at_s)
            self._replica.schedule_tick(self.due_s)
