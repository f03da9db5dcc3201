"""The two ends of routing: where a batch comes from, and the sinks that its messages go to.

Routing knows clients, leaders, other gateways and the API only through the protocols here.
"""

from collections.abc import Iterable
from typing import Protocol

from msgspec import Struct

from jetray.gateway.routing.flow_window import FlowWindow
from jetray.protocol.framing import MessageBatch, Span

# The kinds of sink, as bits. Within one read they are served in this order, so a pull sees the
# acks before it, and an API call sees all that came before it.
STREAM, ACKS, PULLS, CLIENT, PEER, API = 1, 2, 4, 8, 16, 32


class Stallable(Protocol):
    """A publisher, on this gateway or another, that a slow subscriber can pause."""

    def stall(self, subscriber: int, seconds: float) -> None:
        """Pause for this long, replacing any earlier stall for this subscriber."""


class OriginSubscriptions(Protocol):
    """The subscriptions of the client that published a batch."""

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


class RoutedBatch(Struct, gc=False):
    """A batch on its way through the gateway."""

    account: str
    batch: MessageBatch
    keys: list[bytes]  # what it is routed by: the list `batch.subjects`, or a delivery's inboxes
    origin: Origin | None = None
    remote_origin: Stallable | None = None  # if a client of another gateway published it


class Sink(Protocol):
    """Where messages leave routing: a client, a leader, another gateway, or the API."""

    kind: int

    @property
    def window(self) -> FlowWindow | None:
        """The window that publishers wait for while it is full, if the sink has one."""

    def deliver(self, routed: RoutedBatch, spans: list[Span]) -> None:
        """Send on the messages in the spans.

        Spans come in the order of their runs, but those of one run may overlap.
        """


class Subscriber:
    """One subject filter, and the sink that gets its messages."""

    __slots__ = (
        *("delivered", "denied_nodes", "id", "kind", "max_messages", "pull_consumers"),
        *("queue", "sid", "sink", "subject"),
    )

    def __init__(
        self, sink: Sink, subject: bytes, queue: bytes = b"", sid: bytes = b"", id_: int = 0
    ) -> None:
        self.sink = sink
        self.kind = sink.kind  # 0 once it has ended, while it may still be in the sublist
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


class _NullSink:
    kind, window = 0, None

    def deliver(self, routed: RoutedBatch, spans: list[Span]) -> None:
        raise AssertionError("a message was routed to the null sink")


class Boundary(Subscriber):
    """A filter that receives nothing, and only ends runs.

    No run mixes subjects that match the filter with subjects that do not.
    """

    __slots__ = ("flags",)

    def __init__(self, subject: bytes, flags: int = 0) -> None:
        super().__init__(_NullSink(), subject)
        self.flags = flags
