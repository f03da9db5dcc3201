"""The other gateways: the exchange of subscription interest, and the forwarding of messages.

A message makes one hop, from the gateway that it entered to each gateway with a subscriber for it.
The first gateway also picks a queue group's member, or at least the member's gateway. Interest
travels as absolute weights, so a repeated update does no harm. Messages are gathered until the
loop turn ends.
"""

import logging
from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Final

from msgspec import Struct, msgpack

from jetray.gateway import limits
from jetray.gateway.cluster import wire
from jetray.gateway.cluster.inbound import InboundQueue
from jetray.gateway.cluster.leader_sinks import LeaderSinks
from jetray.gateway.limits import HELLO_TICKS, PEER_STALL_TICKS, TURN_SUBSCRIPTIONS
from jetray.gateway.routing.accounts import Interest
from jetray.gateway.routing.flow_window import FlowWindow
from jetray.gateway.routing.flush_queue import Buffer, FlushQueue
from jetray.gateway.routing.router import FORWARDED
from jetray.gateway.routing.sinks import PEER, RoutedBatch, Sink, Stallable, Subscriber
from jetray.gateway.routing.spans import append_messages, merge_spans
from jetray.gateway.runtime import GatewayTransport, Scheduler
from jetray.protocol.framing import MessageBatch, Span
from jetray.wire.envelope import Address, Channel, Envelope
from jetray.wire.gateway import FlowAck, FlowProbe
from jetray.wire.pending_requests import PendingRequests

_log: Final = logging.getLogger(__name__)
_GATEWAY: Final = Channel.GATEWAY
_encode: Final = msgpack.Encoder().encode
_decode: Final = msgpack.Decoder(wire.PeerMessage).decode


class _ForwardBuffer(Buffer):
    """The messages that have been gathered for one other gateway."""

    def __init__(self, peers: "PeerGateways", address: Address, window: FlowWindow) -> None:
        self._peers, self._address, self._window = peers, address, window
        self._account = ""
        self._size_bytes = 0
        # The columns of a `ForwardedMessages`.
        self._batch = MessageBatch([], [], [], [])
        self._keys: list[bytes] = []  # empty for messages that are routed by their subjects
        self._spans: list[Span] = []
        self._clients: list[int] = []

    def add(self, routed: RoutedBatch, spans: list[Span]) -> None:
        """Take each message of the spans once, and charge the window."""
        keyed = routed.keys is not routed.batch.subjects
        if self._spans and (self._account != routed.account or bool(self._keys) != keyed):
            self.flush()
        if not self._spans:
            self._account = routed.account
            self._peers.forwards.add(self)
        client = routed.origin.id if routed.origin is not None else 0
        offset, size_bytes = len(self._batch.subjects), 0
        parts, placed = merge_spans(spans)
        for start, stop, queue in placed:
            self._spans.append((offset + start, offset + stop, queue))
            self._clients.append(client)
        for part in parts:
            size_bytes += append_messages(self._batch, routed.batch, part.start, part.stop)
            if keyed:
                self._keys += routed.keys[part]
        count = len(self._batch.subjects) - offset
        self._size_bytes += size_bytes
        if self._size_bytes >= self._peers.leaders.envelope_bytes:
            self.flush()
        self._window.on_sent(size_bytes, count)

    def flush(self) -> None:
        if not self._spans:
            return
        batch = self._batch
        data = _encode(
            wire.ForwardedMessages(
                self._account,
                self._spans,
                self._keys or None,
                batch.subjects,
                batch.replies,
                batch.headers,
                batch.payloads,
                self._clients,
            )
        )
        self._batch, self._size_bytes = MessageBatch([], [], [], []), 0
        self._keys, self._spans, self._clients = [], [], []
        # A client that answers one of these messages must find the inbox already advertised.
        self._peers.flush_interest()
        self._peers.send(self._address, data)


class PeerGateway(Sink):
    """The sink to one other gateway, and the sync of interest with it in both directions."""

    def __init__(self, peers: "PeerGateways", address: Address) -> None:
        super().__init__(PEER)
        self.address = address
        self.url = ""
        self.up = True  # as far as is known
        self.synced = False  # all of its interest has arrived
        self.unresponsive = False  # it let a barrier time out, and has been silent since
        self.quiet_ticks = 0
        self.window = self.flow = FlowWindow(peers.leaders.windows, self._send_probe)
        self._peers = peers
        self._messages = _ForwardBuffer(peers, address, self.flow)
        self._interest: dict[Interest, tuple[Subscriber, int]] = {}  # the peer's, with its weight
        self._syncing = False  # it has begun a full sync since its link last broke
        self._stale: dict[Interest, None] = {}  # the peer's, that its full sync has not listed yet
        self._unsent: list[Interest] = []  # ours, for the rest of a full sync to the peer

    def send(self, message: wire.PeerMessage) -> None:
        """Send a struct, behind all routed messages."""
        self._messages.flush()
        self._peers.send(self.address, _encode(message))

    def deliver(self, routed: RoutedBatch, spans: list[Span]) -> None:
        origin = routed.origin
        if origin is not None and origin.subscriptions.has_unadvertised:
            origin.subscriptions.advertise()
        self._messages.add(routed, spans)

    def send_hello(self) -> None:
        self.up = True
        self.send(wire.PeerHello(is_reply=False))

    def start_full_sync(self) -> None:
        """Send the peer all of this gateway's interest, over as many loop turns as that takes."""
        self._unsent = list(self._peers.accounts.interest)
        self._send_some(self._unsent, first=True)

    def on_interest_update(self, update: wire.InterestUpdate) -> None:
        if update.first:
            self._stale, self._syncing = dict.fromkeys(self._interest), True
        for interest, weight in update.weights:
            self._stale.pop(interest, None)
            self._set_weight(interest, weight)
        if update.last and self._syncing:
            self.synced, self._syncing = True, False
            self._drop_some(self._stale)

    def on_lost(self) -> None:
        """Release the publishers that wait for the peer, and drop all of its interest."""
        self.up = self.synced = self._syncing = False
        self._unsent, self._stale = [], dict.fromkeys(self._interest)
        self.flow.reset()
        self._drop_some(self._stale)

    def _send_probe(self, mark: int) -> None:
        self.send(FlowProbe(mark))

    def _send_some(self, unsent: list[Interest], first: bool = False) -> None:
        """Send one loop turn's worth of a full sync, unless a newer sync has replaced it."""
        if unsent is not self._unsent or not self.up:
            return
        weights = self._peers.accounts.weights(unsent[-TURN_SUBSCRIPTIONS:])
        del unsent[-TURN_SUBSCRIPTIONS:]
        self.send(wire.InterestUpdate(weights, first, last=not unsent))
        if unsent:
            self._peers.scheduler.call_soon(self._send_some, unsent)

    def _drop_some(self, stale: dict[Interest, None]) -> None:
        """Remove one loop turn's worth of stale interest, unless a newer sync has begun."""
        if stale is not self._stale:
            return
        for _ in range(min(len(stale), TURN_SUBSCRIPTIONS)):
            self._set_weight(stale.popitem()[0], 0)
        if stale:
            self._peers.scheduler.call_soon(self._drop_some, stale)

    def _set_weight(self, interest: Interest, weight: int) -> None:
        """Put the peer into the sublist `weight` times for this interest. 0 removes it."""
        account, subject, queue = interest
        sublist, known = self._peers.accounts.sublist(account), self._interest.pop(interest, None)
        subscriber, before = known or (Subscriber(self, subject, queue, queue), 0)
        for _ in range(before, weight):
            sublist.add(subscriber)
        for _ in range(weight, before):
            sublist.remove(subscriber)
        if weight:
            self._interest[interest] = subscriber, weight
        else:
            self._peers.leaders.pull_inboxes.on_unsubscribed(subscriber)


class _RemotePublisher(Struct, frozen=True, gc=False):
    """A client of another gateway."""

    peer: PeerGateway
    client: int

    def stall(self, subscriber: int, seconds: float) -> None:
        self.peer.send(wire.StallPublisher(self.client, subscriber, seconds))


class _RemoteOrigins:
    """The clients of another gateway whose messages came in one envelope."""

    def __init__(self, peer: PeerGateway, sent: wire.ForwardedMessages) -> None:
        self._peer, self._sent = peer, sent

    def publisher_of(self, position: int) -> Stallable | None:
        client = self._sent.clients[bisect_right(self._sent.spans, position, key=itemgetter(0)) - 1]
        return _RemotePublisher(self._peer, client) if client else None


class _PendingBarrier:
    def __init__(self, awaited: list[PeerGateway], done: Callable[[], object]) -> None:
        self._awaited, self._done = awaited, done

    def stop_awaiting(self, peer: PeerGateway) -> bool:
        """Returns whether no other peer is awaited."""
        if peer in self._awaited:
            self._awaited.remove(peer)
        return not self._awaited

    def finish(self) -> None:
        """End the wait. A peer that is still awaited counts as unresponsive."""
        for peer in self._awaited:
            peer.unresponsive = True
        self._done()


class PeerGateways:
    """Keeps a `PeerGateway` for each gateway in the directory, and handles what they send."""

    def __init__(
        self,
        address: Address,
        transport: GatewayTransport,
        scheduler: Scheduler,
        leaders: LeaderSinks,
        inbound: InboundQueue,
        on_urls_changed: Callable[[], None],
        on_stall: Callable[[Address, wire.StallPublisher], None],
    ) -> None:
        self.address, self.transport, self.scheduler = address, transport, scheduler
        self.accounts, self.leaders, self.inbound = leaders.accounts, leaders, inbound
        self.on_urls_changed, self.on_stall = on_urls_changed, on_stall
        self.forwards = FlushQueue(transport.schedule_flush)
        self._url = ""
        self._peers: dict[Address, PeerGateway] = {}
        self._changed_interest: dict[Interest, None] = {}
        self._barriers: PendingRequests[_PendingBarrier] = PendingRequests(
            scheduler.call_later, _PendingBarrier.finish
        )
        self.accounts.interest_listeners.append(self._on_interest_changed)

    def urls(self) -> list[str]:
        return [peer.url for peer in self._peers.values() if peer.url]

    def synced_count(self) -> int:
        """Return how many peers have completed a full sync of their interest."""
        return sum(peer.synced for peer in self._peers.values())

    def send(self, to: Address, data: bytes) -> None:
        self.transport.send(Envelope(to, self.address, _GATEWAY, data))

    def advertise_url(self, url: str) -> None:
        self._url = url
        self._broadcast(wire.ClientUrl(url))

    def barrier(
        self,
        done: Callable[[], object],
        timeout_s: float,
        raft_group: str = "",
        revision: int | None = None,
    ) -> bool:
        """Call `done` when the peers have applied all that was sent to them, or time is up.

        With `raft_group`, they also wait for its claim to reach `revision`. If there is no peer to
        wait for, this returns False and never calls `done`. A peer that lets a barrier time out is
        not waited for again until it sends something, so it is sent the barrier all the same.
        """
        self.forwards.flush()
        self.flush_interest()
        awaited = [peer for peer in self._peers.values() if peer.up and not peer.unresponsive]
        id_ = self._barriers.add(_PendingBarrier(awaited, done), timeout_s) if awaited else 0
        self._broadcast(wire.Barrier(id_, raft_group, revision))
        return bool(awaited)

    def flush_interest(self) -> None:
        """Send the peers the weight of each interest that has changed since the last flush."""
        if self._changed_interest:
            changed, self._changed_interest = self._changed_interest, {}
            self._broadcast(wire.InterestUpdate(self.accounts.weights(changed)))

    def on_directory_changed(self) -> None:
        listed = [each for each in self.transport.gateways() if each != self.address]
        for address in [each for each in self._peers if each not in listed]:
            self._on_lost(self._peers.pop(address))
        for address in listed:
            if address not in self._peers:
                self._peers[address] = PeerGateway(self, address)
                self._peers[address].send_hello()

    def on_link_changed(self, actor: Address, up: bool) -> None:
        peer = self._peers.get(actor)
        if peer is not None and not up:
            self._on_lost(peer)
        elif peer is not None and not peer.up:
            peer.send_hello()

    def tick(self) -> None:
        """Drop a peer whose window has been full for too long, and greet any that is not synced."""
        for peer in self._peers.values():
            peer.quiet_ticks += 1
            stalled_ticks = peer.flow.tick()
            if stalled_ticks >= PEER_STALL_TICKS:
                name = self.transport.node_name(peer.address.node)
                _log.warning("The gateway of %s has stalled: its clients miss messages", name)
                self._on_lost(peer)
            elif not stalled_ticks and not peer.synced and peer.quiet_ticks % HELLO_TICKS == 0:
                peer.send(wire.PeerHello(is_reply=False))

    def close(self) -> None:
        for peer in self._peers.values():
            peer.up = False
        self._peers.clear()
        for barrier in self._barriers.pop_all():
            barrier.finish()

    def on_envelope(self, envelope: Envelope) -> None:
        """Handle an envelope from a peer. One that is not in the directory yet is ignored."""
        peer = self._peers.get(envelope.sender)
        if peer is None:
            return
        peer.unresponsive, peer.quiet_ticks = False, 0
        if not peer.up:
            peer.send_hello()
        message: wire.PeerMessage = _decode(envelope.data)
        if isinstance(message, wire.ForwardedMessages):
            sent = message
            batch = MessageBatch(sent.subjects, sent.replies, sent.headers, sent.payloads)
            keys, origins = sent.to or sent.subjects, _RemoteOrigins(peer, sent)
            routed = RoutedBatch(sent.account, batch, keys, None, origins)
            self.inbound.route(routed, FORWARDED, [*sent.spans])
        elif isinstance(message, wire.InterestUpdate):
            peer.on_interest_update(message)
        elif isinstance(message, FlowProbe):
            self.inbound.call_in_order(partial(peer.send, FlowAck(message.mark)))
        elif isinstance(message, FlowAck):
            peer.flow.on_ack(message.mark)
        elif isinstance(message, wire.StallPublisher):
            self.on_stall(peer.address, message)
        elif isinstance(message, wire.Barrier):
            self._on_barrier(peer, message)
        elif isinstance(message, wire.BarrierAck):
            if (barrier := self._barriers.get(message.id)) and barrier.stop_awaiting(peer):
                self._barriers.pop(message.id)
                barrier.finish()
        elif isinstance(message, wire.PeerHello):
            if not message.is_reply:
                peer.send(wire.PeerHello(is_reply=True))
            peer.send(wire.ClientUrl(self._url))
            peer.start_full_sync()
        else:
            self._set_url(peer, message.url)

    def _on_barrier(self, peer: PeerGateway, barrier: wire.Barrier) -> None:
        ack, table = wire.BarrierAck(barrier.id), self.leaders.leader_table
        if not barrier.raft_group:
            return peer.send(ack)
        reached = partial(table.has_revision, barrier.raft_group, barrier.revision)
        wait_s = limits.PEER_CLAIM_WAIT_S
        table.wait_until(barrier.raft_group, reached, wait_s, lambda _: peer.send(ack))

    def _on_lost(self, peer: PeerGateway) -> None:
        peer.on_lost()
        for barrier in self._barriers.pop_all(lambda each: each.stop_awaiting(peer)):
            barrier.finish()
        self._set_url(peer, "")

    def _set_url(self, peer: PeerGateway, url: str) -> None:
        if url != peer.url:
            peer.url = url
            self.on_urls_changed()

    def _on_interest_changed(self, interest: Interest) -> None:
        if self._peers:
            if not self._changed_interest:
                self.scheduler.call_soon(self.flush_interest)
            self._changed_interest[interest] = None

    def _broadcast(self, message: wire.PeerMessage) -> None:
        data = _encode(message)
        for peer in self._peers.values():
            if peer.up:
                self.send(peer.address, data)
