"""The outlets to the leaders of streams and consumers. They come and go with their routes."""

from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING

from msgspec import msgpack

from jetray.gateway.cluster.leader_table import LeaderTable
from jetray.gateway.cluster.pull_inboxes import PullInboxes, find_subscriber
from jetray.gateway.limits import REPROBE_TICKS, Limits
from jetray.gateway.routing.accounts import Accounts
from jetray.gateway.routing.flow_window import FlowWindow
from jetray.gateway.routing.router import PULL_PREFIX
from jetray.gateway.routing.spans import concatenate, gather
from jetray.gateway.routing.sublist import ACKS, PULLS, STREAM, RoutedBatch, Sink, Subscriber
from jetray.protocol.framing import MessageBatch, Span
from jetray.wire.envelope import Address, Channel, Envelope, Transport
from jetray.wire.gateway import (
    ACK_NEXT,
    Acks,
    FlowProbe,
    LeaderClaim,
    Publishes,
    Pulls,
    ToReplica,
    Undelivered,
)

if TYPE_CHECKING:
    from jetray.gateway.client.connection import Connection

_ACK_PREFIX = b"$JS.ACK."
_encode = msgpack.Encoder().encode
_kind = attrgetter("kind")


class LeaderSinks:
    def __init__(
        self,
        address: Address,
        transport: Transport,
        accounts: Accounts,
        full: set[FlowWindow],
        limits: Limits,
    ) -> None:
        self.leader_table = LeaderTable(self._on_claim_changed)
        self.pull_inboxes = PullInboxes(accounts, self.leader_table, self.send)
        self.unsent: dict[_LeaderSink, None] = {}
        self._address = address
        self._transport = transport
        self._accounts = accounts
        self._full = full
        self._limits = limits
        self._leaders: dict[str, _LeaderLink] = {}
        self._by_window: dict[FlowWindow, _LeaderLink] = {}

    def flush(self) -> None:
        """Whoever routes messages calls this before it gives way."""
        unsent = sorted(self.unsent, key=_kind)
        self.unsent.clear()
        for sink in unsent:
            sink.flush()

    def send(self, to: Address, message: ToReplica) -> int:
        """It goes behind all that has been routed. Returns the letter's size."""
        if self.unsent:
            self.flush()
        data = _encode(message)
        self._transport.send(Envelope(to, self._address, Channel.CLIENT, data))
        return len(data)

    def on_flow_ack(self, sender: Address, mark: int) -> None:
        leader = self._leaders.get(sender.mailbox)
        if leader is not None and leader.address == sender:
            leader.window.on_ack(mark)

    def return_undelivered(self, routed: RoutedBatch, missed: list[range]) -> None:
        """Give a consumer back those of its deliveries that nobody took."""
        replies = routed.batch.replies
        places = [at for at in chain(*missed) if replies[at].startswith(_ACK_PREFIX)]
        if not places:
            return
        _, _, stream, name, _ = replies[places[0]].decode().split(".", 4)
        claim = self.leader_table.consumer(routed.account, stream, name)
        if claim is not None and (to := self.leader_table.leader(claim.raft_group)):
            inboxes = list(dict.fromkeys(routed.keys[at] for at in places))
            self.send(to, Undelivered(inboxes, [replies[at] for at in places]))

    def tick(self) -> None:
        """A replica that restarts within its actor loses a probe without breaking a link."""
        for window in self._full & self._by_window.keys():
            window.stalled_ticks += 1
            if window.stalled_ticks % REPROBE_TICKS == 0:
                window.send_probe()

    def _on_claim_changed(self, old: LeaderClaim | None, new: LeaderClaim | None) -> None:
        if old is not None:
            leader = self._leaders.pop(old.raft_group)
            for subscriber in leader.subscribers:
                self._accounts.sublist(old.account).remove(subscriber)
            del self._by_window[leader.window]
            leader.window.reset()
            self.pull_inboxes.drop_consumer(old.raft_group)
        if new is not None:
            to = self.leader_table.leader(new.raft_group)
            assert to is not None
            leader = _LeaderLink(self, new, to, self._limits.window_bytes, self._full)
            self._leaders[new.raft_group] = self._by_window[leader.window] = leader
            for subscriber in leader.subscribers:
                self._accounts.sublist(new.account).add(subscriber)


class _LeaderLink:
    def __init__(
        self,
        leaders: LeaderSinks,
        claim: LeaderClaim,
        address: Address,
        window_bytes: int,
        full: set[FlowWindow],
    ) -> None:
        self.leaders = leaders
        self.address = address
        self.window = FlowWindow(window_bytes, self._send_probe, full)
        self.subscribers: list[Subscriber] = []
        if claim.kind == "stream":
            publishes: Sink = _PublishSink(self)
            self.subscribers = [Subscriber(publishes, subject) for subject in claim.subjects]
        elif claim.kind == "consumer":
            names, pulls = f"{claim.stream}.{claim.consumer}".encode(), _PullSink(self)
            acks = _AckSink(self, pulls)
            self.subscribers = [
                Subscriber(acks, b"$JS.ACK.%b.>" % names),
                Subscriber(acks, b"$JS.FC.%b.>" % names),
                Subscriber(pulls, PULL_PREFIX + names),
            ]

    def send(self, message: ToReplica, messages: int) -> None:
        self.window.on_sent(self.leaders.send(self.address, message), messages)

    def _send_probe(self, mark: int) -> None:
        self.leaders.send(self.address, FlowProbe(mark))


class _LeaderSink:
    """Gathers what it takes into one letter, however the client's other operations cut it up."""

    kind: int

    def __init__(self, leader: _LeaderLink) -> None:
        self.window: FlowWindow | None = leader.window
        self._leader = leader
        self._unsent = leader.leaders.unsent
        self._batches: list[MessageBatch] = []

    def deliver(self, routed: RoutedBatch, spans: list[Span]) -> None:
        self._batches.append(gather(routed.batch, spans))
        self._unsent[self] = None

    def flush(self) -> None:
        batch = concatenate(self._batches)
        self._batches = []
        self._leader.send(self._to_wire(batch), len(batch.subjects))

    def _to_wire(self, batch: MessageBatch) -> ToReplica:
        raise NotImplementedError


class _PublishSink(_LeaderSink):
    kind = STREAM

    def _to_wire(self, batch: MessageBatch) -> ToReplica:
        return Publishes(batch.subjects, batch.replies, batch.headers, batch.payloads)


class _AckSink(_LeaderSink):
    kind = ACKS

    def __init__(self, leader: _LeaderLink, pulls: "_PullSink") -> None:
        super().__init__(leader)
        self._pulls = pulls

    def deliver(self, routed: RoutedBatch, spans: list[Span]) -> None:
        batch = gather(routed.batch, spans)
        if any(batch.replies) and ACK_NEXT in b"".join(batch.payloads):
            batch = self._split_off_pulls(batch, routed.origin)
        self._batches.append(batch)
        self._unsent[self] = None

    def _split_off_pulls(self, batch: MessageBatch, client: "Connection | None") -> MessageBatch:
        """Make each `+NXT` an ack with no reply subject, and a pull like any other."""
        replies = list(batch.replies)
        for at, payload in enumerate(batch.payloads):
            if client is not None and replies[at] and payload.startswith(ACK_NEXT):
                self._pulls.add(client, replies[at], payload.removeprefix(ACK_NEXT))
                replies[at] = b""
        return MessageBatch(batch.subjects, replies, batch.headers, batch.payloads)

    def _to_wire(self, batch: MessageBatch) -> ToReplica:
        return Acks(batch.subjects, batch.replies, batch.payloads)


class _PullSink(_LeaderSink):
    kind = PULLS

    def __init__(self, leader: _LeaderLink) -> None:
        super().__init__(leader)
        self._pulls = Pulls([], [], [], [])
        self._inboxes = leader.leaders.pull_inboxes
        self._raft_group = leader.address.mailbox

    def deliver(self, routed: RoutedBatch, spans: list[Span]) -> None:
        client, batch = routed.origin, routed.batch
        assert client is not None
        for start, stop, _ in spans:
            for at in range(start, stop):
                if reply := batch.replies[at]:
                    self.add(client, reply, batch.payloads[at])

    def add(self, client: "Connection", inbox: bytes, body: bytes) -> None:
        """Take one pull, unless its messages would reach nobody."""
        own, pulls = client.subscriptions.find(inbox), self._pulls
        subscriber = own or find_subscriber(client.subscriptions.sublist, inbox)
        if subscriber is None:
            return
        literal = inbox == subscriber.subject
        if literal and not subscriber.pull_consumers:  # what `tie` would do, for a new inbox
            subscriber.pull_consumers = (self._raft_group,)
        elif not literal or self._raft_group not in subscriber.pull_consumers:
            self._inboxes.bind(self._raft_group, inbox, subscriber)
        pulls.clients.append(client.id)
        pulls.subscriptions.append(own.id if own else 0)
        pulls.replies.append(inbox)
        pulls.payloads.append(body)
        self._unsent[self] = None

    def flush(self) -> None:
        pulls, self._pulls = self._pulls, Pulls([], [], [], [])
        self._leader.send(pulls, len(pulls.clients))
        self._inboxes.prune_if_many(self._leader.address)
