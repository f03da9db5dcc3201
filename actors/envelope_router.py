"""Passes what an actor's transport reports to the actor's gateway, or else to its replicas.

It is apart from `Actor` so that every step from a socket to a replica is compiled.
"""

from collections.abc import Callable

from jetray.actors.replica.runner import ReplicaRunner
from jetray.gateway.gateway import Gateway
from jetray.link.transport import TransportListener
from jetray.wire.envelope import Address, Channel, Envelope


class EnvelopeRouter(TransportListener):
    """The listener of an `Actor`'s transport. Only the actor sets `replicas` and `gateway`."""

    replicas: ReplicaRunner

    def __init__(
        self,
        mailbox: str,
        on_control: Callable[[Envelope], None],
        on_link_lost: Callable[[Address], None],
    ) -> None:
        self.gateway: Gateway | None = None
        self._mailbox = mailbox
        self._on_control, self._on_link_lost = on_control, on_link_lost

    def deliver(self, envelope: Envelope) -> None:
        """Pass an envelope to the actor's control handler, replicas or gateway.

        A gateway that once hosted replicas may still be sent their envelopes and heartbeats, and
        drops them. It holds no mailbox but its own id.
        """
        if envelope.channel is Channel.CONTROL:
            self._on_control(envelope)
        elif self.gateway is None:
            self.replicas.deliver(envelope)  # which drops an envelope for a mailbox that it lacks
        elif envelope.to.mailbox == self._mailbox and envelope.channel is not Channel.HEARTBEAT:
            self.gateway.deliver(envelope)

    def on_link_changed(self, actor: Address, up: bool) -> None:
        if not up:
            self._on_link_lost(actor)
        (self.gateway or self.replicas).on_link_changed(actor, up)

    def on_directory_changed(self) -> None:
        (self.gateway or self.replicas).on_directory_changed()

    def flush(self) -> None:
        (self.gateway or self.replicas).flush()
