"""What gateways send one another, on `Channel.GATEWAY`."""

from msgspec import Struct, field

from jetray.gateway.routing.accounts import Interest
from jetray.protocol.framing import Span
from jetray.wire.gateway import FlowAck, FlowProbe


class _PeerStruct(Struct, array_like=True, gc=False):
    pass


class PeerHello(_PeerStruct, tag="Hello"):
    """Asks for all of the receiver's wishes and, unless it is an answer, for a `PeerHello` back."""

    is_reply: bool = field(name="answer")


class ClientUrl(_PeerStruct, tag="Presence"):
    url: str  # where clients reach the sender; empty once it is a lame duck


class InterestUpdate(_PeerStruct, tag="Wishes"):
    """The present shares of these wishes, where 0 ends one.

    A full account runs from a `first` letter to a `last`. What it never mentions has ended.
    """

    weights: list[tuple[Interest, int]] = field(name="shares")
    first: bool = False
    last: bool = False


class ForwardedMessages(_PeerStruct, tag="Forwarded"):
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


class StallPublisher(_PeerStruct, tag="Stall"):
    """Read nothing from a client for this long, since the sender's subscriber is behind."""

    client: int
    subscriber: int
    seconds: float  # 0 ends the stall


class Barrier(_PeerStruct, tag="Ask"):
    """Asks for `BarrierAck` once earlier letters are in force, and a group's route if one is named."""

    id: int
    raft_group: str = field(name="group", default="")
    revision: int | None = None  # as for `RouteTable.reaches`


class BarrierAck(_PeerStruct, tag="Done"):
    id: int


PeerMessage = (
    PeerHello
    | ClientUrl
    | InterestUpdate
    | ForwardedMessages
    | StallPublisher
    | Barrier
    | BarrierAck
    | FlowProbe
    | FlowAck
)
