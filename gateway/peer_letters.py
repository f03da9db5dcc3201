"""What gateways send one another, on `Channel.GATEWAY`."""

from msgspec import Struct

from jetray.gateway.accounts import Wish
from jetray.protocol.framing import Span
from jetray.protocol.traffic import Probe, Receipt


class _PeerLetter(Struct, array_like=True, gc=False):
    pass


class Hello(_PeerLetter, tag="Hello"):
    """Asks for all of the receiver's wishes and, unless it is an answer, for a `Hello` back."""

    answer: bool


class Presence(_PeerLetter, tag="Presence"):
    url: str  # where clients reach the sender; empty once it is a lame duck


class Wishes(_PeerLetter, tag="Wishes"):
    """The present shares of these wishes, where 0 ends one.

    A full account runs from a `first` letter to a `last`. What it never mentions has ended.
    """

    shares: list[tuple[Wish, int]]
    first: bool = False
    last: bool = False


class Forwarded(_PeerLetter, tag="Forwarded"):
    """Messages for the receiver's own clients.

    In place of a sid, each span names the queue group that is to get it, or nothing for plain
    subscribers. `to`, if given, is what the messages are routed by.
    """

    account: str
    spans: list[Span]
    to: list[bytes] | None
    subjects: list[bytes]
    replies: list[bytes]
    headers: list[bytes]
    payloads: list[bytes]
    client: int = 0  # the sender's connection that published them, if one did


class Stall(_PeerLetter, tag="Stall"):
    """Read nothing from a client for this long, since the sender's subscriber is behind."""

    client: int
    subscriber: int
    seconds: float  # 0 ends the stall


class Ask(_PeerLetter, tag="Ask"):
    """Asks for `Done` once earlier letters are in force, and a group's route if one is named."""

    id: int
    group: str = ""
    revision: int | None = None  # as for `RouteTable.reaches`


class Done(_PeerLetter, tag="Done"):
    id: int


PeerLetter = Hello | Presence | Wishes | Forwarded | Stall | Ask | Done | Probe | Receipt
