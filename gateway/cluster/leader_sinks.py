"""The sinks that carry publishes, acks and pulls to the leaders of streams and consumers.

A leader's subscribers are in the sublist exactly while its claim holds the name. Nothing sent to a
leader overtakes a message that was routed earlier. The messages of all connections are gathered
until the loop turn ends, so that a leader gets one envelope of each kind.
"""

from itertools import chain
from typing import Final

from msgspec import msgpack
from msgspec.structs import replace

from jetray.gateway.cluster.commits import CommitBinder
from jetray.gateway.cluster.held_traffic import HeldTraffic
from jetray.gateway.cluster.leader_table import LeaderTable
from jetray.gateway.cluster.output_routes import OutputRoutes
from jetray.gateway.cluster.pull_inboxes import PullInboxes, find_subscriber
from jetray.gateway.limits import REPROBE_TICKS
from jetray.gateway.routing.accounts import Accounts
from jetray.gateway.routing.flow_window import FlowWindow, FlowWindows
from jetray.gateway.routing.flush_queue import Buffer, FlushQueue
from jetray.gateway.routing.router import PULL_PREFIX
from jetray.gateway.routing.sinks import ACKS, PULLS, STREAM, Origin, RoutedBatch, Sink, Subscriber
from jetray.gateway.routing.spans import append_messages, disjoint, size_of
from jetray.gateway.runtime import GatewayTransport, Scheduler
from jetray.meta.catalog.catalog import Catalog
from jetray.protocol.api.commit_api import COMMIT
from jetray.protocol.framing import MessageBatch, Span
from jetray.wire import gateway as wire
from jetray.wire.envelope import Address, Channel, Envelope
from jetray.wire.gateway import ACK_NEXT, LeaderClaim, ToReplica

_ACK_PREFIX: Final = b"$JS.ACK."
_CLIENT: Final = Channel.CLIENT
_encode: Final = msgpack.Encoder().encode


class LeaderSinks:
    """Keeps sinks and a flow window for each leader in the `LeaderTable`."""

    def __init__(
        self,
        address: Address,
        transport: GatewayTransport,
        scheduler: Scheduler,
        accounts: Accounts,
        windows: FlowWindows,
        envelope_bytes: int,
        catalog: Catalog,
    ) -> None:
        self.leader_table = LeaderTable(scheduler, self._on_claim_changed)
        self.held = HeldTraffic(self.leader_table, transport, scheduler, self.send_gathered)
        self.pull_inboxes = PullInboxes(accounts, self.leader_table, scheduler, self.send)
        self.output_routes = OutputRoutes(catalog, self.leader_table, accounts)
        self.writes = FlushQueue(transport.schedule_flush)  # publishes and acks
        self.reads = FlushQueue(transport.schedule_flush)  # pulls and gets, which must see those
        self.accounts, self.windows, self.envelope_bytes = accounts, windows, envelope_bytes
        self._address, self._transport = address, transport
        self._leaders: dict[str, _LeaderLink] = {}  # by Raft group
        self._leader_windows: set[FlowWindow] = set()

    def flush(self) -> None:
        """Send all that has been gathered."""
        if self.writes.buffers:
            self.writes.flush()
        if self.reads.buffers:
            self.reads.flush()

    def send(self, to: Address, message: ToReplica) -> None:
        """Send a struct to a replica, behind all routed messages."""
        self.flush()
        self.send_gathered(to, message)

    def send_gathered(self, to: Address, message: ToReplica) -> None:
        """Send what a buffer has gathered, and leave the other buffers as they are."""
        holds = self.held.holds
        if holds and to.mailbox in holds:
            holds[to.mailbox].messages.append(message)
        else:
            self._transport.send(Envelope(to, self._address, _CLIENT, _encode(message)))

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
        """End overdue holds, and probe again each leader whose window stays full.

        A replica that restarts within its actor loses a probe without breaking a link.
        """
        self.held.release_due()
        for window in list(self.windows.full):
            if window in self._leader_windows and window.tick() % REPROBE_TICKS == 0:
                window.send_probe()

    def _on_claim_changed(self, old: LeaderClaim | None, new: LeaderClaim | None) -> None:
        """Take the old leader's subscribers out of the sublist, and put the new one's in."""
        for claim in (old, new):
            if claim is not None and claim.targets:
                self.output_routes.on_targets_changed(claim.account)
        if old is not None and new is not None and self._only_targets_differ(old, new):
            return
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

    def _only_targets_differ(self, old: LeaderClaim, new: LeaderClaim) -> bool:
        if old.targets == new.targets or replace(old, targets=new.targets) != new:
            return False
        return self._leaders[old.raft_group].address == self.leader_table.leader(new.raft_group)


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
            names, pulls = f"{claim.stream}.{claim.consumer}".encode(), _PullBuffer(self)
            binder = CommitBinder(claim, leaders.output_routes) if claim.has_state else None
            acks = _AckSink(self, pulls, binder)
            self.subscribers = [
                Subscriber(acks, b"$JS.ACK.%b.>" % names),
                Subscriber(acks, b"$JS.FC.%b.>" % names),
                Subscriber(_PullSink(self, pulls), PULL_PREFIX + names),
            ]

    def _send_probe(self, mark: int) -> None:
        self.leaders.send(self.address, wire.FlowProbe(mark))


class _MessageBuffer(Buffer):
    """The publishes or the acks that have been gathered for one leader."""

    def __init__(self, leader: _LeaderLink, kind: int) -> None:
        self._leaders, self._to, self._window = leader.leaders, leader.address, leader.window
        self._kind = kind
        self._size_bytes = 0  # only while it is empty, since no subject is
        self._unsent = MessageBatch([], [], [], [])

    def add(self, batch: MessageBatch, start: int, stop: int) -> None:
        """Take some messages, and charge the window. The message that fills an envelope ends it."""
        room_bytes = self._leaders.envelope_bytes - self._size_bytes
        if stop - start > 1 and size_of(batch, start, stop) >= room_bytes:
            middle = (start + stop) // 2
            self.add(batch, start, middle)
            self.add(batch, middle, stop)
            return
        if not self._size_bytes:
            self._leaders.writes.add(self)
        size_bytes = append_messages(self._unsent, batch, start, stop)
        self._size_bytes += size_bytes
        if size_bytes >= room_bytes:
            self.flush()
        self._window.on_sent(size_bytes, stop - start)

    def flush(self) -> None:
        if not self._size_bytes:
            return
        batch, self._unsent, self._size_bytes = self._unsent, MessageBatch([], [], [], []), 0
        message: ToReplica
        if self._kind == STREAM:
            message = wire.Publishes(batch.subjects, batch.replies, batch.headers, batch.payloads)
        else:
            message = wire.Acks(batch.subjects, batch.replies, batch.payloads)
        self._leaders.send_gathered(self._to, message)


class _PullBuffer(Buffer):
    """The pulls that have been gathered for one consumer's leader."""

    def __init__(self, leader: _LeaderLink) -> None:
        self._leaders, self._to, self._window = leader.leaders, leader.address, leader.window
        self._sublist = leader.sublist
        self._raft_group = leader.address.mailbox
        self._size_bytes = 0
        self._pulls = wire.Pulls([], [], [], [])

    def add(self, client: Origin, inbox: bytes, body: bytes) -> None:
        """Take one pull and charge the window, unless its inbox has no subscriber."""
        own, pulls, leaders = client.subscriptions.find(inbox), self._pulls, self._leaders
        subscriber = own or find_subscriber(self._sublist, inbox)
        if subscriber is None:
            return
        literal = inbox == subscriber.subject
        if literal and not subscriber.pull_consumers:  # `bind`, inlined for a new inbox
            subscriber.pull_consumers = (self._raft_group,)
        elif not literal or self._raft_group not in subscriber.pull_consumers:
            leaders.pull_inboxes.bind(self._raft_group, inbox, subscriber)
        if not pulls.clients:
            leaders.reads.add(self)
        pulls.clients.append(client.id)
        pulls.subscriptions.append(own.id if own else 0)
        pulls.replies.append(inbox)
        pulls.payloads.append(body)
        size_bytes = len(inbox) + len(body)
        self._size_bytes += size_bytes
        if self._size_bytes >= leaders.envelope_bytes:
            leaders.flush()
        self._window.on_sent(size_bytes, 1)

    def flush(self) -> None:
        pulls, self._pulls, self._size_bytes = self._pulls, wire.Pulls([], [], [], []), 0
        self._leaders.send_gathered(self._to, pulls)
        self._leaders.pull_inboxes.prune_if_many(self._to)


class _PublishSink(Sink):
    def __init__(self, leader: _LeaderLink) -> None:
        super().__init__(STREAM, leader.window)
        self._publishes = _MessageBuffer(leader, STREAM)

    def deliver(self, routed: RoutedBatch, spans: list[Span]) -> None:
        for start, stop, _ in spans if len(spans) == 1 else disjoint(spans):
            self._publishes.add(routed.batch, start, stop)


class _AckSink(Sink):
    def __init__(self, leader: _LeaderLink, pulls: _PullBuffer, binder: CommitBinder | None):
        super().__init__(ACKS, leader.window)
        self._binder = binder
        self._acks = _MessageBuffer(leader, ACKS)
        self._pulls = pulls

    def deliver(self, routed: RoutedBatch, spans: list[Span]) -> None:
        batch, client = routed.batch, routed.origin
        for start, stop, _ in spans if len(spans) == 1 else disjoint(spans):
            if self._binder is not None:
                for at in range(start, stop):
                    self._add_bound(self._binder, client, batch, at)
            elif client is not None and ACK_NEXT in b"".join(batch.payloads[start:stop]):
                for at in range(start, stop):
                    self._add_with_pull(client, batch, at)
            else:
                self._acks.add(batch, start, stop)

    def _add_bound(
        self, binder: CommitBinder, client: Origin | None, batch: MessageBatch, at: int
    ) -> None:
        """Take one ack for a group with state, and rewrite it if it is a commit."""
        if batch.payloads[at].startswith(COMMIT):
            bound = binder.bind(client, batch.payloads[at])
            commit = MessageBatch([batch.subjects[at]], [batch.replies[at]], [b""], [bound])
            self._acks.add(commit, 0, 1)
        elif client is not None:
            self._add_with_pull(client, batch, at)
        else:
            self._acks.add(batch, at, at + 1)

    def _add_with_pull(self, client: Origin, batch: MessageBatch, at: int) -> None:
        """Take one ack. A `+NXT` becomes an ack with no reply subject, and an ordinary pull."""
        reply, payload = batch.replies[at], batch.payloads[at]
        if reply and payload.startswith(ACK_NEXT):
            self._acks.add(MessageBatch([batch.subjects[at]], [b""], [b""], [payload]), 0, 1)
            self._pulls.add(client, reply, payload.removeprefix(ACK_NEXT))
        else:
            self._acks.add(batch, at, at + 1)


class _PullSink(Sink):
    def __init__(self, leader: _LeaderLink, pulls: _PullBuffer) -> None:
        super().__init__(PULLS, leader.window)
        self._pulls = pulls

    def deliver(self, routed: RoutedBatch, spans: list[Span]) -> None:
        client, batch = routed.origin, routed.batch
        assert client is not None
        for start, stop, _ in spans:
            for at in range(start, stop):
                if reply := batch.replies[at]:
                    self._pulls.add(client, reply, batch.payloads[at])
