"""Holds what a gateway has for a leader that is moving, and sends it to the next leader.

The old leader's claim stays in the `LeaderTable` meanwhile, so no client is told that there are no
responders. The leader's flow window bounds what is held, since its probes are held too.
"""

import logging
from collections.abc import Callable

from jetray.gateway.cluster.leader_table import LeaderTable
from jetray.gateway.limits import HOLD_MAX_S
from jetray.gateway.runtime import GatewayTransport, Scheduler
from jetray.wire.envelope import Address
from jetray.wire.gateway import FlowProbe, LeaderClaims, ToReplica

_log = logging.getLogger(__name__)


class _Hold:
    """The messages for one Raft group, and the leader that has asked to be sent none."""

    def __init__(self, actor: Address, term: int, until_s: float) -> None:
        self.actor, self.term, self.until_s = actor, term, until_s
        self.messages: list[ToReplica] = []
        self.withdrawn = False  # that leader's claim, which takes effect when the hold ends


class HeldTraffic:
    """Holds a Raft group's traffic until it has a leader of a later term, or the old one stays."""

    def __init__(
        self,
        table: LeaderTable,
        transport: GatewayTransport,
        scheduler: Scheduler,
        send: Callable[[Address, ToReplica], None],
    ) -> None:
        self.holds: dict[str, _Hold] = {}  # by Raft group
        self.on_released: Callable[[str], None] = lambda _: None  # called before any is sent
        self._table, self._transport, self._scheduler = table, transport, scheduler
        self._send = send

    def hold(self, raft_group: str, actor: Address) -> bool:
        """Begin to hold a Raft group's traffic. False unless `actor` is known to lead it."""
        claim = self._table.get(raft_group)
        if claim is None or self._table.actor(raft_group) != actor or raft_group in self.holds:
            return False
        self.holds[raft_group] = _Hold(actor, claim.term, self._scheduler.time() + HOLD_MAX_S)
        return True

    def update_claims(self, actor: Address, update: LeaderClaims) -> None:
        """Pass an actor's claims to the table, except for its withdrawal of one that is held."""
        if not self.holds:
            self._table.update(actor, update)
            return
        own = {group: hold for group, hold in self.holds.items() if hold.actor == actor}
        for group in own.keys() & update.withdrawn:
            own[group].withdrawn = True
        for group in own.keys() & [claim.raft_group for claim in update.claimed]:
            own[group].withdrawn = False
        withdrawn = [group for group in update.withdrawn if group not in own]
        self._table.update(actor, LeaderClaims(update.claimed, withdrawn, update.complete))
        self.release_due()

    def release_due(self) -> None:
        """End each hold whose next leader is in the directory, or whose time is over."""
        table = self._table
        for group, hold in list(self.holds.items()):
            claim, leader = table.get(group), table.leader(group)
            is_located = leader is not None and self._transport.locate(leader) == table.actor(group)
            has_moved = claim is not None and claim.term > hold.term and is_located
            if has_moved or self._scheduler.time() >= hold.until_s:
                self.release(group, hold.actor)

    def release(self, raft_group: str, actor: Address) -> None:
        """End the hold that `actor` asked for, and send what was held to whoever leads now."""
        hold = self.holds.get(raft_group)
        if hold is None or hold.actor != actor:
            return
        if hold.withdrawn:
            self._table.update(actor, LeaderClaims([], [raft_group]))
        del self.holds[raft_group]
        self.on_released(raft_group)
        claim, leader = self._table.get(raft_group), self._table.leader(raft_group)
        if claim is None or leader is None:
            if hold.messages:
                _log.warning("%s has no leader after a move, so its traffic is lost", raft_group)
            return
        for message in hold.messages:
            if claim.term == hold.term or not isinstance(message, FlowProbe):  # of an old window
                self._send(leader, message)

    def drop_actor(self, actor: Address) -> None:
        """End the holds of an actor that cannot be reached, and whose claims have been dropped."""
        for group in list(self.holds):
            self.release(group, actor)
