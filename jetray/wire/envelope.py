"""Addresses, the envelope that carries every struct between actors, and the transport.

Envelopes between two actors on one lane arrive in order, at most once. Any of them may be lost when
a link breaks.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Protocol

from msgspec import Struct, field

META_GROUP = "meta"
NODE_MAILBOX = "node"


class Address(Struct, frozen=True, order=True, array_like=True, gc=False, cache_hash=True):
    """A mailbox on a node.

    A mailbox is an actor's id, `NODE_MAILBOX` for the node actor, or a Raft group's id for that
    group's replica on the node. The mailbox `a/b` is in whichever actor holds the mailbox `a`.
    """

    node: str
    mailbox: str = field(name="box")


class Channel(IntEnum):
    """Says which module's structs an envelope's data holds."""

    RAFT = 1  # raft.messages
    TRANSFER = 2  # replica.transfer.wire: snapshots, repair and erasure
    HEARTBEAT = 3  # replica.hosting.heartbeats: between two actors
    CLIENT = 4  # wire.gateway: between gateways and replicas
    MACHINE = 5  # defined by the receiver: a state machine, a node actor or a gateway's API
    REPORT = 6  # replica.assignment: a `Report`, to meta
    GATEWAY = 7  # between gateways
    CONTROL = 8  # between node actors, and between a node actor and its other actors


class Envelope(Struct, array_like=True, gc=False):
    """One encoded struct, on its way from one mailbox to another."""

    to: Address
    sender: Address
    channel: Channel
    data: bytes  # MessagePack


class Transport(Protocol):
    """Carries envelopes between actors. The cores are given one in place of sockets."""

    def send(self, envelope: Envelope, urgent: bool = False) -> None:
        """Queue an envelope. Never delivers within the call.

        If its mailbox is unknown, it is held briefly, and dropped unless the mailbox appears.
        Urgent envelopes have a lane of their own, so they never wait behind data.
        """

    def send_queued(self) -> None:
        """Send the queued envelopes now, and not at the end of the loop turn."""

    def locate(self, address: Address) -> Address | None:
        """Return the actor that holds a mailbox, as far as this node knows."""

    def nodes_of(self, mailbox: str) -> Sequence[str]:
        """Return the nodes that are known to have this mailbox."""

    def gateways(self) -> Sequence[Address]:
        """Return every known gateway."""

    def node_name(self, node: str) -> str:
        """Return a node's name as users see it, given its id."""
