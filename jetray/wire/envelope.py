"""How the parts of a cluster address one another.

Everything that travels between actors is a letter from one box to another. Letters between two
actors on one lane arrive in order, at most once. Any of them may be lost when a link breaks.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Protocol

from msgspec import Struct, field

META_GROUP = "meta"
NODE_MAILBOX = "node"


class Address(Struct, frozen=True, order=True, array_like=True, gc=False, cache_hash=True):
    """A box on a node.

    A box is an actor's id, `NODE_BOX` for the node actor, or a group's id for that group's replica
    on the node. The box `a/b` is in whichever actor holds the box `a`.
    """

    node: str
    mailbox: str = field(name="box")


class Channel(IntEnum):
    """Says which module's structs a letter's data holds."""

    RAFT = 1  # raft.messages
    TRANSFER = 2  # replica: snapshots and repair
    HEARTBEAT = 3  # replica: the merged heartbeats of two actors
    CLIENT = 4  # protocol.traffic: between gateways and replicas
    MACHINE = 5  # defined by the receiver: a state machine, a node actor or a gateway's API
    REPORT = 6  # replica.assignment: Report or Broken, to meta
    GATEWAY = 7  # between gateways
    CONTROL = 8  # between node actors, and between a node actor and its other actors


class Envelope(Struct, array_like=True, gc=False):
    to: Address
    sender: Address
    channel: Channel
    data: bytes  # MessagePack


class Transport(Protocol):
    """What a shell gives the cores in place of sockets."""

    def send(self, envelope: Envelope, urgent: bool = False) -> None:
        """Queue a letter, or drop it if its box is unknown. Never delivers within the call.

        Urgent letters have a lane of their own, so they never wait behind data.
        """

    def send_queued(self) -> None:
        """Start what is queued on its way now, and not at the end of the loop turn."""

    def locate(self, address: Address) -> Address | None:
        """The actor that holds a box, as far as this node knows."""

    def nodes_of(self, mailbox: str) -> Sequence[str]:
        """The nodes known to have this box."""

    def gateways(self) -> Sequence[Address]:
        """Every known gateway."""

    def node_name(self, node: str) -> str:
        """A node's name as users see it."""
