"""The other gateways: the exchange of subscription interest, and the forwarding of messages.

A message makes one hop, from the gateway that it entered to each gateway with a subscriber for it.
The first gateway also picks a queue group's member, or at least the member's gateway. Interest
travels as absolute weights, so a repeated update does no harm.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from msgspec import Struct, msgpack

from jetray.gateway import limits
from jetray.gateway.cluster import wire
from jetray.gateway.cluster.inbound import InboundQueue
from jetray.gateway.cluster.leader_sinks import LeaderSinks
from jetray.gateway.limits import HELLO_TICKS, PEER_STALL_TICKS, TURN_SUBSCRIPTIONS
from jetray.gateway.routing.accounts import Accounts, Interest
from jetray.gateway.routing.flow_window import FlowWindow, FlowWindows
from jetray.gateway.routing.router import FORWARDED
from jetray.gateway.routing.sinks import PEER, RoutedBatch, Subscriber
from jetray.gateway.routing.spans import merge_spans, select, select_column
from jetray.protocol.framing import MessageBatch, Span
from jetray.wire.envelope import Address, Channel, Envelope, Transport
from jetray.wire.gateway import FlowAck, FlowProbe
from jetray.wire.pending_requests import PendingRequests

_log = logging.getLogger(__name__)
_encode = msgpack.Encoder().encode
_decode = msgpack.Decoder(wire.PeerMessage).decode


class PeerGateway:
    """The sink to one other gateway, and the sync of interest with it in both directions."""

    kind = PEER

    def __init__(self, peers: "PeerGateways", address: Address) -> None:
        self.address = address
        self.url = ""
        self.up = True  # as far as is known
        self.synced = False  # all of its interest has arrived
        self.unresponsive = False  # it let a barrier time out, and has been silent since
        self.quiet_ticks = 0
        self.window = FlowWindow(peers.windows, lambda mark: self.send(FlowProbe(mark)))
        self._peers = peers
        self._interest: dict[Interest, tuple[Subscriber, int]] = {}  # the peer's, with its weight
        self._syncing = False  # it has begun a full sync since its link last broke
        self._stale: set[Interest] = set()  # the peer's, that its full sync has not listed yet
        self._unsent: list[Interest] = []  # ours, for the rest of a full sync to the peer

    def send(self, message: wire.PeerMessage) -> int:
        """Send a struct, and return its size in bytes."""
        return self._peers.send(self.address, _encode(message))

    def deliver(self, routed: RoutedBatch, spans: list[Span]) -> None:
        # A client that answers one of these messages must find the inbox already advertised.
        if routed.origin is not None:
            routed.origin.subscriptions.advertise()
        self._peers.flush_interest()
        parts, placed = merge_spans(spans)
        batch = select(routed.batch, parts)
        to = None if routed.keys is routed.batch.subjects else select_column(routed.keys, parts)
        columns = batch.subjects, batch.replies, batch.headers, batch.payloads
        client = routed.origin.id if routed.origin is not None else 0
        size_bytes = self.send(wire.ForwardedMessages(routed.account, placed, to, *columns, client))
        self.window.on_sent(size_bytes, len(batch.subjects))

    def send_hello(self) -> None:
        self.up = True
        self.send(wire.PeerHello(is_reply=False))

    def start_full_sync(self) -> None:
        """Send the peer all of this gateway's interest, over as many loop turns as that takes."""
        self._unsent = list(self._peers.accounts.interest)
        self._send_some(self._unsent, first=True)

    def on_interest_update(self, update: wire.InterestUpdate) -> None:
        if update.first:
            self._stale, self._syncing = set(self._interest), True
        for interest, weight in update.weights:
            self._stale.discard(interest)
            self._set_weight(interest, weight)
        if update.last and self._syncing:
            self.synced, self._syncing = True, False
            self._drop_some(self._stale)

    def on_lost(self) -> None:
        """Release the publishers that wait for the peer, and drop all of its interest."""
        self.up = self.synced = self._syncing = False
        self._unsent, self._stale = [], set(self._interest)
        self.window.reset()
        self._drop_some(self._stale)

    def _send_some(self, unsent: list[Interest], first: bool = False) -> None:
        """Send one loop turn's worth of a full sync, unless a newer sync has replaced it."""
        if unsent is not self._unsent or not self.up:
            return
        weights = self._peers.accounts.weights(unsent[-TURN_SUBSCRIPTIONS:])
        del unsent[-TURN_SUBSCRIPTIONS:]
        self.send(wire.InterestUpdate(weights, first, last=not unsent))
        if unsent:
            asyncio.get_running_loop().call_soon(self._send_some, unsent)

    def _drop_some(self, stale: set[Interest]) -> None:
        """Remove one loop turn's worth of stale interest, unless a newer sync has begun."""
        if stale is not self._stale:
            return
        for _ in range(min(len(stale), TURN_SUBSCRIPTIONS)):
            self._set_weight(stale.pop(), 0)
        if stale:
            asyncio.get_running_loop().call_soon(self._drop_some, stale)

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


class _PendingBarrier(Struct):
    awaited: set[PeerGateway]
    future: asyncio.Future[None]

    def stop_awaiting(self, peer: PeerGateway) -> bool:
        """Returns whether no other peer is awaited."""
        self.awaited.discard(peer)
        return not self.awaited

    def finish(self) -> None:
        """End the wait. A peer that is still awaited counts as unresponsive."""
        for peer in self.awaited:
            peer.unresponsive = True
        if not self.future.done():
            self.future.set_result(None)


@dataclass(eq=False)
class PeerGateways:
    """Keeps a `PeerGateway` for each gateway in the directory, and handles what they send."""

    address: Address
    transport: Transport
    accounts: Accounts
    leaders: LeaderSinks
    inbound: InboundQueue
    windows: FlowWindows
    on_urls_changed: Callable[[], None]
    on_stall: Callable[[Address, wire.StallPublisher], None]

    def __post_init__(self) -> None:
        self._url = ""
        self._peers: dict[Address, PeerGateway] = {}
        self._changed_interest: dict[Interest, None] = {}
        self._loop = asyncio.get_running_loop()
        self._barriers = PendingRequests(self._loop.call_later, _PendingBarrier.finish)
        self.accounts.interest_listeners.append(self._on_interest_changed)

    def urls(self) -> list[str]:
        return [peer.url for peer in self._peers.values() if peer.url]

    def synced_count(self) -> int:
        """Return how many peers have completed a full sync of their interest."""
        return sum(peer.synced for peer in self._peers.values())

    def send(self, to: Address, data: bytes) -> int:
        self.transport.send(Envelope(to, self.address, Channel.GATEWAY, data))
        return len(data)

    def advertise_url(self, url: str) -> None:
        self._url = url
        self._broadcast(wire.ClientUrl(url))

    def barrier(
        self, timeout_s: float, raft_group: str = "", revision: int | None = None
    ) -> asyncio.Future[None] | None:
        """Return a future that is done when the peers have applied all that was sent to them.

        With `raft_group`, they also wait for its claim to reach `revision`. Returns None if there
        is no peer to wait for. A peer that lets a barrier time out is not waited for again until
        it sends something, so it is sent the barrier all the same.
        """
        self.flush_interest()
        awaited = {peer for peer in self._peers.values() if peer.up and not peer.unresponsive}
        future = self._loop.create_future() if awaited else None
        id_ = self._barriers.add(_PendingBarrier(awaited, future), timeout_s) if future else 0
        self._broadcast(wire.Barrier(id_, raft_group, revision))
        return future

    def flush_interest(self) -> None:
        """Send the peers the weight of each interest that has changed since the last flush."""
        if self._changed_interest:
            changed, self._changed_interest = self._changed_interest, {}
            self._broadcast(wire.InterestUpdate(self.accounts.weights(changed)))

    def on_directory_changed(self) -> None:
        listed = [each for each in self.transport.gateways() if each != self.address]
        for address in self._peers.keys() - listed:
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
            stalled_ticks = peer.window.tick()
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
        match _decode(envelope.data):
            case wire.ForwardedMessages() as sent:
                batch = MessageBatch(sent.subjects, sent.replies, sent.headers, sent.payloads)
                publisher = _RemotePublisher(peer, sent.client) if sent.client else None
                routed = RoutedBatch(sent.account, batch, sent.to or sent.subjects, None, publisher)
                self.inbound.route(routed, FORWARDED, [*sent.spans])
            case wire.StallPublisher() as stall:
                self.on_stall(peer.address, stall)
            case wire.InterestUpdate() as update:
                peer.on_interest_update(update)
            case wire.Barrier(id_, raft_group, revision) if raft_group:
                table = self.leaders.leader_table
                reached = table.wait_for_revision(raft_group, revision, limits.PEER_CLAIM_WAIT_S)
                reached.add_done_callback(lambda _: peer.send(wire.BarrierAck(id_)))
            case wire.Barrier(id_):
                peer.send(wire.BarrierAck(id_))
            case wire.BarrierAck(id_):
                if (barrier := self._barriers.get(id_)) and barrier.stop_awaiting(peer):
                    self._barriers.pop(id_)
                    barrier.finish()
            case FlowProbe(mark):
                self.inbound.call_in_order(partial(peer.send, FlowAck(mark)))
            case FlowAck(mark):
                peer.window.on_ack(mark)
            case wire.PeerHello(is_reply):
                if not is_reply:
                    peer.send(wire.PeerHello(is_reply=True))
                peer.send(wire.ClientUrl(self._url))
                peer.start_full_sync()
            case wire.ClientUrl(url):
                self._set_url(peer, url)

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
                self._loop.call_soon(self.flush_interest)
            self._changed_interest[interest] = None

    def _broadcast(self, message: wire.PeerMessage) -> None:
        data = _encode(message)
        for peer in self._peers.values():
            if peer.up:
                self.send(peer.address, data)
