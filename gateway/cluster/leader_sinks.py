"""The sinks that carry publishes, acks and pulls to the leaders of streams and consumers.

A leader's subscribers are in the sublist exactly while its claim holds the name. Nothing sent to a
leader overtakes a message that was routed earlier. The messages of all connections are gathered
until the loop turn ends, so that a leader gets one envelope of each kind.
"""

from collections.abc import Callable
from itertools import chain
from operator import attrgetter

from msgspec import msgpack

from jetray.gateway.cluster.leader_table import LeaderTable
from jetray.gateway.cluster.pull_inboxes import PullInboxes, find_subscriber
from jetray.gateway.limits import ENVELOPE_TARGET_BYTES, REPROBE_TICKS
from jetray.gateway.routing.accounts import Accounts
from jetray.gateway.routing.flow_window import FlowWindow, FlowWindows
from jetray.gateway.routing.router import PULL_PREFIX
from jetray.gateway.routing.sinks import ACKS, PULLS, STREAM, Origin, RoutedBatch, Subscriber
from jetray.gateway.routing.spans import concatenate, gather
from jetray.protocol.framing import MessageBatch, Span
from jetray.wire import gateway as wire
from jetray.wire.envelope import Address, Channel, Envelope, Transport
from jetray.wire.gateway import ACK_NEXT, LeaderClaim, ToReplica

_ACK_PREFIX = b"$JS.ACK."
_encode = msgpack.Encoder().encode
_kind = attrgetter("kind")


class LeaderSinks:
    """Keeps sinks and a flow window for each leader in the `LeaderTable`."""

    def __init__(
        self,
        address: Address,
        transport: Transport,
        accounts: Accounts,
        windows: FlowWindows,
        schedule_flush: Callable[[], None],
    ) -> None:
        self.leader_table = LeaderTable(self._on_claim_changed)
        self.pull_inboxes = PullInboxes(accounts, self.leader_table, self.send)
        self.unsent: dict[_LeaderSink, None] = {}  # the sinks that have buffered messages
        self.accounts, self.windows, self.schedule_flush = accounts, windows, schedule_flush
        self._address, self._transport = address, transport
        self._leaders: dict[str, _LeaderLink] = {}  # by Raft group
        self._leader_windows: set[FlowWindow] = set()

    def flush(self) -> None:
        """Send what the sinks have buffered."""
        unsent = sorted(self.unsent, key=_kind)
        self.unsent.clear()
        for sink in unsent:
            sink.flush()

    def send(self, to: Address, message: ToReplica) -> None:
        """Send a struct to a replica, behind all routed messages."""
        if self.unsent:
            self.flush()
        self._transport.send(Envelope(to, self._address, Channel.CLIENT, _encode(message)))

    def on_flow_ack(self, sender: Address, mark: int) -> None:
        leader = self._leaders.get(sender.mailbox)
        if leader is not None and leader.address == sender:
            leader.window.on_ack(mark)

    def return_undelivered(self, routed: RoutedBatch, unmatched: list[range]) -> None:
        """Return to a consumer those of its deliveries that reached no subscriber."""
        replies = routed.batch.replies
        positions = [at for at in chain(*unmatched) if replies[at].startswith(_ACK_PREFIX)]
        if not positions:
            return
        _, _, stream, name, _ = replies[positions[0]].decode().split(".", 4)
        claim = self.leader_table.consumer(routed.account, stream, name)
        if claim is not None and (to := self.leader_table.leader(claim.raft_group)):
            inboxes = list(dict.fromkeys(routed.keys[at] for at in positions))
            self.send(to, wire.Undelivered(inboxes, [replies[at] for at in positions]))

    def tick(self) -> None:
        """Probe again each leader whose window stays full.

        A replica that restarts within its actor loses a probe without breaking a link.
        """
        for window in self.windows.full & self._leader_windows:
            if window.tick() % REPROBE_TICKS == 0:
                window.send_probe()

    def _on_claim_changed(self, old: LeaderClaim | None, new: LeaderClaim | None) -> None:
        """Take the old leader's subscribers out of the sublist, and put the new one's in."""
        if old is not None:
            self.flush()
            leader = self._leaders.pop(old.raft_group)
            for subscriber in leader.subscribers:
                leader.sublist.remove(subscriber)
            self._leader_windows.remove(leader.window)
            leader.window.reset()
            self.pull_inboxes.drop_consumer(old.raft_group)
        if new is not None:
            to = self.leader_table.leader(new.raft_group)
            assert to is not None
            leader = self._leaders[new.raft_group] = _LeaderLink(self, new, to)
            self._leader_windows.add(leader.window)
            for subscriber in leader.subscribers:
                leader.sublist.add(subscriber)


class _LeaderLink:
    """One leader's address, flow window and subscribers."""

    def __init__(self, leaders: LeaderSinks, claim: LeaderClaim, address: Address) -> None:
        self.leaders, self.address = leaders, address
        self.sublist = leaders.accounts.sublist(claim.account)
        self.window = FlowWindow(leaders.windows, self._send_probe)
        self.subscribers: list[Subscriber] = []
        if claim.kind == "stream":
            publishes = _PublishSink(self)
            self.subscribers = [Subscriber(publishes, subject) for subject in claim.subjects]
        elif claim.kind == "consumer":
            names, pulls = f"{claim.stream}.{claim.consumer}".encode(), _PullSink(self)
            acks = _AckSink(self, pulls)
            self.subscribers = [
                Subscriber(acks, b"$JS.ACK.%b.>" % names),
                Subscriber(acks, b"$JS.FC.%b.>" % names),
                Subscriber(pulls, PULL_PREFIX + names),
            ]

    def send(self, message: ToReplica) -> None:
        self.leaders.send(self.address, message)

    def _send_probe(self, mark: int) -> None:
        self.leaders.send(self.address, wire.FlowProbe(mark))


class _LeaderSink:
    """Buffers messages until `flush`, so that one loop turn makes one envelope."""

    kind: int

    def __init__(self, leader: _LeaderLink) -> None:
        self.window = leader.window
        self._leader = leader
        self._unsent = leader.leaders.unsent
        self._batches: list[MessageBatch] = []
        self._size_bytes = 0

    def deliver(self, routed: RoutedBatch, spans: list[Span]) -> None:
        self._add_batch(gather(routed.batch, spans))

    def _add_batch(self, batch: MessageBatch) -> None:
        self._batches.append(batch)
        columns = chain(batch.subjects, batch.replies, batch.headers, batch.payloads)
        self._on_buffered(sum(map(len, columns)), len(batch.subjects))

    def _on_buffered(self, size_bytes: int, messages: int) -> None:
        leaders = self._leader.leaders
        if not self._unsent:
            leaders.schedule_flush()
        self._size_bytes = size_bytes + (self._size_bytes if self in self._unsent else 0)
        self._unsent[self] = None
        if self._size_bytes >= ENVELOPE_TARGET_BYTES:
            leaders.flush()
        self.window.on_sent(size_bytes, messages)

    def flush(self) -> None:
        batch, self._batches = concatenate(self._batches), []
        self._leader.send(self._to_wire(batch))

    def _to_wire(self, batch: MessageBatch) -> ToReplica:
        raise NotImplementedError


class _PublishSink(_LeaderSink):
    kind = STREAM

    def _to_wire(self, batch: MessageBatch) -> ToReplica:
        return wire.Publishes(batch.subjects, batch.replies, batch.headers, batch.payloads)


class _AckSink(_LeaderSink):
    kind = ACKS

    def __init__(self, leader: _LeaderLink, pulls: "_PullSink") -> None:
        super().__init__(leader)
        self._pulls = pulls

    def deliver(self, routed: RoutedBatch, spans: list[Span]) -> None:
        batch = gather(routed.batch, spans)
        if any(batch.replies) and routed.origin and ACK_NEXT in b"".join(batch.payloads):
            self._add_with_pulls(batch, routed.origin)
        else:
            self._add_batch(batch)

    def _add_with_pulls(self, batch: MessageBatch, client: Origin) -> None:
        """Split each `+NXT` into an ack with no reply subject, and an ordinary pull."""
        rows = list(zip(batch.replies, batch.payloads, strict=True))
        replies = [b"" if payload.startswith(ACK_NEXT) else reply for reply, payload in rows]
        self._add_batch(MessageBatch(batch.subjects, replies, batch.headers, batch.payloads))
        for reply, payload in rows:
            if reply and payload.startswith(ACK_NEXT):
                self._pulls.add(client, reply, payload.removeprefix(ACK_NEXT))

    def _to_wire(self, batch: MessageBatch) -> ToReplica:
        return wire.Acks(batch.subjects, batch.replies, batch.payloads)


class _PullSink(_LeaderSink):
    kind = PULLS

    def __init__(self, leader: _LeaderLink) -> None:
        super().__init__(leader)
        self._pulls = wire.Pulls([], [], [], [])
        self._inboxes = leader.leaders.pull_inboxes
        self._raft_group = leader.address.mailbox

    def deliver(self, routed: RoutedBatch, spans: list[Span]) -> None:
        client, batch = routed.origin, routed.batch
        assert client is not None
        for start, stop, _ in spans:
            for at in range(start, stop):
                if reply := batch.replies[at]:
                    self.add(client, reply, batch.payloads[at])

    def add(self, client: Origin, inbox: bytes, body: bytes) -> None:
        """Buffer one pull, unless its inbox has no subscriber."""
        own, pulls = client.subscriptions.find(inbox), self._pulls
        subscriber = own or find_subscriber(self._leader.sublist, inbox)
        if subscriber is None:
            return
        literal = inbox == subscriber.subject
        if literal and not subscriber.pull_consumers:  # `bind`, inlined for a new inbox
            subscriber.pull_consumers = (self._raft_group,)
        elif not literal or self._raft_group not in subscriber.pull_consumers:
            self._inboxes.bind(self._raft_group, inbox, subscriber)
        pulls.clients.append(client.id)
        pulls.subscriptions.append(own.id if own else 0)
        pulls.replies.append(inbox)
        pulls.payloads.append(body)
        self._on_buffered(len(inbox) + len(body), 1)

    def flush(self) -> None:
        pulls, self._pulls = self._pulls, wire.Pulls([], [], [], [])
        self._leader.send(pulls)
        self._inboxes.prune_if_many(self._leader.address)
