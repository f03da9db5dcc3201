"""Tells every gateway which Raft groups this actor leads.

A gateway that may have missed a change is sent the complete list, so changes are never applied over
a gap.
"""

from math import inf

from msgspec import msgpack

from jetray.wire.envelope import Address, Channel, Envelope, Transport
from jetray.wire.gateway import LeaderClaim, LeaderClaims


class LeaderAnnouncer:
    """Holds this actor's leader claims, and sends the gateways each change."""

    def __init__(self, actor: Address, transport: Transport, retry_s: float) -> None:
        self.deadline_s = inf
        self._actor = actor
        self._transport = transport
        self._retry_s = retry_s
        self._claims: dict[str, LeaderClaim] = {}
        self._changed: dict[str, None] = {}
        self._up_to_date: set[Address] = set()  # gateways that need only the changes
        self._down: set[Address] = set()

    def reachable_gateways(self) -> list[Address]:
        """Return the gateways whose links are not known to be down, this node's first."""
        gateways = [each for each in self._transport.gateways() if each not in self._down]
        return sorted(gateways, key=lambda each: each.node != self._actor.node)

    def set_claim(self, group: str, claim: LeaderClaim | None) -> None:
        """Set a Raft group's claim, or withdraw it with None."""
        known = self._claims.get(group)
        if known is claim or known == claim:
            return
        if claim is None:
            del self._claims[group]
        else:
            self._claims[group] = claim
        self._changed[group] = None
        self.deadline_s = -inf

    def on_link_changed(self, actor: Address, up: bool, now_s: float) -> None:
        if up:
            if actor in self._down:
                self._down.remove(actor)
                self._up_to_date.discard(actor)
                self.deadline_s = -inf
        elif actor in self._transport.gateways():
            self._down.add(actor)
            self._up_to_date.discard(actor)
            self.deadline_s = min(self.deadline_s, now_s + self._retry_s)

    def on_directory_changed(self) -> None:
        gateways = set(self._transport.gateways())
        self._up_to_date &= gateways
        self._down &= gateways
        if self._claims and self._up_to_date != gateways:
            self.deadline_s = -inf

    def flush(self) -> None:
        """Send each gateway the changes or the complete list. Call at `deadline_s`."""
        self.deadline_s = inf
        claims, changed, self._changed = self._claims, self._changed, {}
        changes = LeaderClaims(
            [claims[group] for group in changed if group in claims],
            [group for group in changed if group not in claims],
        )
        for gateway in self._transport.gateways():
            if gateway not in self._up_to_date:
                self._up_to_date.add(gateway)
                self._send(gateway, LeaderClaims(list(claims.values()), [], complete=True))
            elif changed:
                self._send(gateway, changes)

    def _send(self, gateway: Address, claims: LeaderClaims) -> None:
        self._transport.send(Envelope(gateway, self._actor, Channel.CLIENT, msgpack.encode(claims)))
