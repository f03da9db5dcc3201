"""What gateways send one another, on `Channel.GATEWAY`.

Tags and the order of fields are the wire format. The class names are not.
"""

from msgspec import Struct, field

from jetray.gateway.routing.accounts import Interest
from jetray.protocol.framing import Span
from jetray.wire.gateway import FlowAck, FlowProbe


class _PeerStruct(Struct, array_like=True, gc=False):
    pass


class PeerHello(_PeerStruct, tag="Hello"):
    """Asks for all of the receiver's interest and, unless `is_reply`, for a `PeerHello` back."""

    is_reply: bool = field(name="answer")


class ClientUrl(_PeerStruct, tag="Presence"):
    """Announces the URL at which clients reach the sender."""

    url: str  # where clients reach the sender; empty once it is a lame duck


class InterestUpdate(_PeerStruct, tag="Wishes"):
    """The sender's current weight for each listed interest, like NATS's `RS+`. 0 is `RS-`.

    A full sync runs from an update marked `first` to one marked `last`. Any interest that the sync
    does not list has ended.
    """

    weights: list[tuple[Interest, int]] = field(name="shares")
    first: bool = False
    last: bool = False


class ForwardedMessages(_PeerStruct, tag="Forwarded"):
    """Messages for the receiver's own clients.

    In place of a sid, each span names the queue group that is to get it, or nothing for plain
    subscribers. Spans are in the order of their starts. `to`, if given, is what the messages are
    routed by.
    """

    account: str
    spans: list[Span]
    to: list[bytes] | None
    subjects: list[bytes]
    replies: list[bytes]
    headers: list[bytes]
    payloads: list[bytes]
    clients: list[int]  # for each span, the sender's connection that published it, or 0


class StallPublisher(_PeerStruct, tag="Stall"):
    """Asks the receiver to stop reading a client, since a subscriber of the sender is behind."""

    client: int
    subscriber: int
    seconds: float  # 0 ends the stall


class Barrier(_PeerStruct, tag="Ask"):
    """Asks for a `BarrierAck` once all that was sent earlier has taken effect.

    If it names a Raft group, the receiver also waits for that group's claim to reach `revision`.
    """

    id: int
    raft_group: str = field(name="group", default="")
    revision: int | None = None  # as for `LeaderTable.has_revision`


class BarrierAck(_PeerStruct, tag="Done"):
    """The answer to a `Barrier`."""

    id: int


_Messages = ForwardedMessages | StallPublisher
PeerMessage = (
    PeerHello | ClientUrl | InterestUpdate | _Messages | Barrier | BarrierAck | FlowProbe | FlowAck
)
