"""The two ends of routing: where a batch comes from, and the sinks that its messages go to.

Routing knows clients, leaders, other gateways and the API only as the origins and sinks here.
"""

from collections.abc import Iterable
from typing import Final, Protocol

from jetray.gateway.limits import CALL_COST, GET_COST, PULL_COST
from jetray.gateway.routing.flow_window import FlowWindow
from jetray.protocol.framing import Codec, MessageBatch, Span

# The kinds of sink, as bits. Within one read they are served in this order, so a pull sees the
# acks before it, and an API call sees all that came before it.
STREAM: Final = 1
ACKS: Final = 2
PULLS: Final = 4
CLIENT: Final = 8
PEER: Final = 16
GETS: Final = 32
API: Final = 64

_COSTS: Final = {PULLS: PULL_COST, GETS: GET_COST, API: CALL_COST}


class Stallable(Protocol):
    """A publisher, on this gateway or another, that a slow subscriber can pause."""

    def stall(self, subscriber: int, seconds: float) -> None:
        """Pause for this long, replacing any earlier stall for this subscriber."""


class OriginSubscriptions(Protocol):
    """The subscriptions of the client that published a batch."""

    @property
    def has_unadvertised(self) -> bool: ...

    def advertise(self) -> None:
        """Make all of them known to the other gateways, so that any reply finds its inbox."""

    def find(self, subject: bytes) -> "Subscriber | None":
        """Return one of them that would receive the subject."""


class Origin(Protocol):
    """The client of this gateway that published a batch."""

    id: int

    @property
    def stalls(self) -> Stallable: ...
    @property
    def subscriptions(self) -> OriginSubscriptions: ...

    @property
    def has_storage_limit(self) -> bool:
        """Whether the user's account limits the bytes of its file streams."""

    def may_publish(self, subject: bytes) -> bool:
        """Whether the user's rules allow a subject. Replying to a request does not count."""

    def mapped(self, subject: bytes) -> bytes | None:
        """Return a subject as the account's mappings rename it, or None if they drop it."""


class RemoteOrigins(Protocol):
    """The clients of another gateway that published a batch."""

    def publisher_of(self, position: int) -> Stallable | None:
        """Return the client that published one of the messages, if a client did."""


class RoutedBatch:
    """A batch on its way through the gateway."""

    def __init__(
        self,
        account: str,
        batch: MessageBatch,
        keys: list[bytes],
        origin: Origin | None = None,
        remote_origins: RemoteOrigins | None = None,
    ) -> None:
        self.account = account
        self.batch = batch
        self.keys = keys  # what it is routed by: the list `batch.subjects`, or a delivery's inboxes
        self.origin = origin
        self.remote_origins = remote_origins
        self.cost = 0  # of routing it in this loop turn, in copies for a plain subscriber
        # The spans that were last encoded for a client, by which codec, and the result.
        self.encoded: tuple[list[Span], Codec, bytes | bytearray] | None = None


class Sink:
    """Where messages leave routing: a client, a leader, another gateway, or the API."""

    def __init__(self, kind: int, window: FlowWindow | None = None) -> None:
        self.kind = kind
        self.window = window  # publishers wait while it is full

    def deliver(self, routed: RoutedBatch, spans: list[Span]) -> None:
        """Send on the messages in the spans, and leave the spans as they are.

        Spans come in the order of their runs, but those of one run may overlap.
        """
        raise NotImplementedError


class Subscriber:
    """One subject filter, and the sink that gets its messages."""

    __slots__ = (
        *("cost", "delivered", "denied_nodes", "id", "kind", "max_messages", "pull_consumers"),
        *("queue", "sid", "sink", "subject"),
    )

    def __init__(
        self, sink: Sink, subject: bytes, queue: bytes = b"", sid: bytes = b"", id_: int = 0
    ) -> None:
        self.sink = sink
        self.kind = sink.kind  # 0 once it has ended, while it may still be in the sublist
        self.cost = _COSTS.get(sink.kind, 1)  # of one message, in copies for a client
        self.subject = subject
        self.queue = queue
        self.sid = sid
        self.id = id_  # of a client's subscription: unique within the gateway
        self.delivered = 0
        self.max_messages = 0  # it ends after this many deliveries; 0 for never
        self.denied_nodes: frozenset[object] | None = None  # it gets nothing that matches these
        self.pull_consumers: tuple[str, ...] = ()  # those with a pull whose inbox is bound to it

    def receives(self, nodes: Iterable[object]) -> bool:
        """Whether a client gets a message through it, given all sublist nodes that match."""
        denied = self.denied_nodes
        return self.kind & (CLIENT | PEER) != 0 and (not denied or denied.isdisjoint(nodes))

    def on_max_messages(self) -> None:
        """End the subscription. Only a client's subscription sets `max_messages`."""
        raise NotImplementedError


class Boundary(Subscriber):
    """A filter that receives nothing, and only ends runs.

    No run mixes subjects that match the filter with subjects that do not.
    """

    __slots__ = ("flags",)

    def __init__(self, subject: bytes, flags: int = 0) -> None:
        super().__init__(Sink(0), subject)
        self.flags = flags
