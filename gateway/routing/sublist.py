"""The subject trie: which subscribers match a subject.

A match also says which other subjects must match in the same way, so a batch is routed a *run* of
such subjects at a time. That makes subjects that never repeat, such as inboxes and acks, cheap
without a cache.
"""

from jetray.gateway.limits import CACHED_SUBJECTS, QUEUE_COST
from jetray.gateway.routing.sinks import Subscriber


class SublistNode:
    """The subscribers of one filter, and the nodes of the filters that are one token longer."""

    __slots__ = ("any_tail", "any_token", "cost", "literals", "plain", "queues")

    def __init__(self) -> None:
        self.literals: dict[bytes, SublistNode] = {}
        self.any_token: SublistNode | None = None
        self.any_tail: SublistNode | None = None
        self.plain: dict[Subscriber, None] = {}
        self.queues: dict[bytes, list[Subscriber]] = {}  # a member is listed `weight` times
        self.cost = 0  # of delivering one message to all of its subscribers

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


# The nodes that match, a prefix and a count. Every subject that is the prefix plus that many tokens
# matches the same nodes.
Match = tuple[list[SublistNode], bytes, int]


class Sublist:
    """One account's subscribers, by filter."""

    def __init__(self) -> None:
        self.root = SublistNode()
        # A match may list nodes that are now empty, but never lacks one that has subscribers.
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
            node.cost += subscriber.cost
        elif queue in node.queues:
            node.queues[queue].append(subscriber)
        else:
            node.queues[queue] = [subscriber]
            node.cost += QUEUE_COST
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
            node.cost -= subscriber.cost
        else:
            node.queues[queue].remove(subscriber)
            if not node.queues[queue]:
                del node.queues[queue]
                node.cost -= QUEUE_COST
        while parents and node._is_empty():
            node = parents.pop()
            node._set_child(tokens.pop(), None)

    def find(self, filter_: bytes) -> SublistNode | None:
        """Return the node of exactly this filter, if there is one."""
        node = self.root
        for token in filter_.split(b"."):
            child = node._child(token)
            if child is None:
                return None
            node = child
        return node

    def match(self, subject: bytes) -> Match:
        """Return the nodes whose filters match the subject, and the shape of its run."""
        match = self.cache.get(subject)
        if match is not None:
            return match
        tokens = subject.split(b".")
        for token in tokens:
            if len(token) == 0:
                return [], subject, 0
        found: list[SublistNode] = []
        deciding_depth = 0  # of the last token whose text could matter
        matches_every_token = False
        forks: list[tuple[SublistNode, int]] = []  # wildcards beside a literal, yet to be followed
        node: SublistNode | None = self.root
        depth = 0
        while node is not None:
            below: SublistNode | None = None
            if depth == len(tokens):
                found.append(node)
                matches_every_token = True
            else:
                if node.any_tail is not None:
                    found.append(node.any_tail)
                if node.literals:
                    below = node.literals.get(tokens[depth])
                    deciding_depth = max(deciding_depth, depth + 1)
                if below is None:
                    below = node.any_token
                elif node.any_token is not None:
                    forks.append((node.any_token, depth + 1))
            node, depth = below, depth + 1
            if node is None and forks:
                node, depth = forks.pop()
        if deciding_depth < len(tokens):
            size = deciding_depth
            for depth in range(deciding_depth):
                size += len(tokens[depth])
            return found, subject[:size], len(tokens) - deciding_depth
        match = found, subject, 0
        if matches_every_token and not subject.startswith(b"_INBOX"):
            if len(self.cache) >= CACHED_SUBJECTS:
                self.cache.clear()
            self.cache[subject] = match
        return match
