# cython: annotation_typing=False
"""Who takes the messages on a subject: a tree of filters, one token to a level.

A match also says which other subjects would match alike, so a batch is routed run by run. That is
why subjects that never repeat, such as inboxes and acks, are cheap without being cached.
"""

from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from jetray.gateway.limits import CACHED_SUBJECTS
from jetray.gateway.routing.flow_window import FlowWindow
from jetray.protocol.framing import MessageBatch, Span

if TYPE_CHECKING:
    from jetray.gateway.client.connection import Connection
    from jetray.gateway.client.stalls import RemotePublisher

# The kinds of outlet, as bits. Within one read they are served in this order, so a pull sees the
# acks before it, and an API call all that came before it.
STREAM, ACKS, PULLS, CLIENT, PEER, API = 1, 2, 4, 8, 16, 32

# What one message costs to hand over, in copies for a plain subscriber.
_COST = {PULLS: 16, API: 512}
_QUEUE_COST = 8


class RoutedBatch(Struct, gc=False):
    """A batch on its way through the gateway."""

    account: str
    batch: MessageBatch
    keys: list[bytes]  # what it is routed by; mostly the very list of its subjects
    origin: "Connection | None" = None
    remote_origin: "RemotePublisher | None" = None


class Sink(Protocol):
    """Where messages leave the gateway."""

    kind: int
    window: FlowWindow | None

    def deliver(self, routed: RoutedBatch, spans: list[Span]) -> None:
        """Spans come in the order of their runs, but those of one run may overlap."""


class Subscriber:
    """An outlet's wish for the messages that pass one filter."""

    __slots__ = (
        "delivered",
        "denied_nodes",
        "kind",
        "max_messages",
        "queue",
        "sid",
        "sink",
        "subject",
    )

    def __init__(self, sink: Sink, subject: bytes, queue: bytes = b"", sid: bytes = b"") -> None:
        self.sink = sink
        self.kind = sink.kind
        self.subject = subject
        self.queue = queue
        self.sid = sid
        self.delivered = 0
        self.max_messages = 0  # it ends once it has taken this many; 0 for never
        self.denied_nodes: frozenset[SublistNode] | None = (
            None  # it takes nothing that matches one of these
        )

    def on_max_messages(self) -> None:
        """It has reached its limit."""
        raise NotImplementedError


class _NullSink:
    kind = 0
    window: FlowWindow | None = None

    def deliver(self, routed: RoutedBatch, spans: list[Span]) -> None:
        raise AssertionError("no message may reach an outlet of no kind")


class Boundary(Subscriber):
    """It takes nothing, but no run mixes subjects that pass its filter with others."""

    __slots__ = ("flags",)

    def __init__(self, subject: bytes, meaning: int = 0) -> None:
        super().__init__(_NullSink(), subject)
        self.flags = meaning


class SublistNode:
    __slots__ = ("any_tail", "any_token", "cost", "literals", "plain", "queues")

    def __init__(self) -> None:
        self.literals: dict[bytes, SublistNode] = {}
        self.any_token: SublistNode | None = None
        self.any_tail: SublistNode | None = None
        self.plain: dict[Subscriber, None] = {}
        self.queues: dict[
            bytes, list[Subscriber]
        ] = {}  # a member appears once for each share it gets
        self.cost = 0

    def _child(self, token: bytes) -> "SublistNode | None":
        if token == b"*":
            return self.any_token
        return self.any_tail if token == b">" else self.literals.get(token)

    def _set_child(self, token: bytes, child: "SublistNode | None") -> None:
        if token == b"*":
            self.any_token = child
        elif token == b">":
            self.any_tail = child
        elif child is None:
            del self.literals[token]
        else:
            self.literals[token] = child

    def _is_empty(self) -> bool:
        leaf = self.any_token is None and self.any_tail is None and not self.literals
        return leaf and not self.plain and not self.queues


# The nodes that match; and any subject made of this prefix and this many more tokens has the same.
Match = tuple[list[SublistNode], bytes, int]


class Sublist:
    def __init__(self) -> None:
        self.root = SublistNode()
        # It may name nodes that have been emptied and dropped, but never lacks one with takers.
        self.cache: dict[bytes, Match] = {}

    def add(self, subscriber: Subscriber) -> SublistNode:
        node, subject, queue = self.root, subscriber.subject, subscriber.queue
        for token in subject.split(b"."):
            child = node._child(token)
            if child is None:
                child = SublistNode()
                node._set_child(token, child)
            node = child
            if token == b"*" or token == b">":
                self.cache.clear()
        self.cache.pop(subject, None)
        if not queue:
            node.plain[subscriber] = None
            node.cost += _COST.get(subscriber.kind, 1)
        elif queue in node.queues:
            node.queues[queue].append(subscriber)
        else:
            node.queues[queue] = [subscriber]
            node.cost += _QUEUE_COST
        return node

    def remove(self, subscriber: Subscriber) -> None:
        node, tokens, queue = self.root, subscriber.subject.split(b"."), subscriber.queue
        parents = []
        for token in tokens:
            parents.append(node)
            child = node._child(token)
            assert child is not None
            node = child
        if not queue:
            del node.plain[subscriber]
            node.cost -= _COST.get(subscriber.kind, 1)
        else:
            node.queues[queue].remove(subscriber)
            if not node.queues[queue]:
                del node.queues[queue]
                node.cost -= _QUEUE_COST
        while parents and node._is_empty():
            node = parents.pop()
            node._set_child(tokens.pop(), None)

    def find(self, filter_: bytes) -> SublistNode | None:
        """The node of just this filter."""
        node = self.root
        for token in filter_.split(b"."):
            child = node._child(token)
            if child is None:
                return None
            node = child
        return node

    def match(self, subject: bytes) -> Match:
        match = self.cache.get(subject)
        if match is not None:
            return match
        tokens = subject.split(b".")
        if not all(tokens):
            return [], subject, 0
        found: list[SublistNode] = []
        level = [self.root]
        size = 0
        deciding_size = deciding_depth = 0  # up to the last token whose text could matter
        for depth, token in enumerate(tokens, 1):
            size += len(token) + 1
            below = []
            for node in level:
                if node.any_tail is not None:
                    found.append(node.any_tail)
                if node.literals:
                    deciding_size, deciding_depth = size, depth
                    if token in node.literals:
                        below.append(node.literals[token])
                if node.any_token is not None:
                    below.append(node.any_token)
            level = below
            if not level:
                break
        found += level
        if deciding_depth < len(tokens):
            return found, subject[:deciding_size], len(tokens) - deciding_depth
        match = found, subject, 0
        if level and not subject.startswith(b"_INBOX"):
            if len(self.cache) >= CACHED_SUBJECTS:
                self.cache.clear()
            self.cache[subject] = match
        return match
