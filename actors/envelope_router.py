"""Passes what an actor's transport reports to the actor's gateway and its replicas.

It is apart from `Actor` so that every step from a socket to a replica is compiled.
"""

from collections.abc import Callable

from jetray.actors.replica.runner import ReplicaRunner
from jetray.gateway.gateway import Gateway
from jetray.link.transport import TransportListener
from jetray.wire.envelope import Address, Channel, Envelope


class EnvelopeRouter(TransportListener):
    """The listener of an `Actor`'s transport. Only the actor sets its public fields."""

    replicas: ReplicaRunner

    def __init__(
        self,
        mailbox: str,
        on_control: Callable[[Envelope], None],
        on_link_lost: Callable[[Address], None],
    ) -> None:
        self.gateway: Gateway | None = None
        self.gateway_has_hosted = False  # it has been given a replica since it became a gateway
        self._mailbox = mailbox
        self._on_control, self._on_link_lost = on_control, on_link_lost

    def deliver(self, envelope: Envelope) -> None:
        """Pass an envelope to the actor's control handler, replicas or gateway.

        A gateway that hosted replicas in an earlier role may still be sent their envelopes and
        heartbeats, and drops them.
        """
        if envelope.channel is Channel.CONTROL:
            self._on_control(envelope)
        elif self.gateway is None:
            self.replicas.deliver(envelope)  # which drops an envelope for a mailbox that it lacks
        elif envelope.to.mailbox == self._mailbox and envelope.channel is not Channel.HEARTBEAT:
            self.gateway.deliver(envelope)
        elif self.gateway_has_hosted:
            self.replicas.deliver(envelope)

    def on_link_changed(self, actor: Address, up: bool) -> None:
        if not up:
            self._on_link_lost(actor)
        self.replicas.on_link_changed(actor, up)
        if self.gateway is not None:
            self.gateway.on_link_changed(actor, up)

    def on_directory_changed(self) -> None:
        self.replicas.on_directory_changed()
        if self.gateway is not None:
            self.gateway.on_directory_changed()

    def flush(self) -> None:
        if self.gateway is None or self.gateway_has_hosted:
            self.replicas.flush()
        if self.gateway is not None:
            self.gateway.flush()
