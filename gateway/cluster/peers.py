"""The other gateways: what their clients want, and what ours want of theirs.

A message makes one hop, from the gateway that it entered to those with a subscriber for it. That
gateway also picks the queue group's member, or at least its gateway. Wishes travel as absolute
numbers, so it does no harm to hear one twice.
"""

import asyncio
import logging
from collections.abc import Callable
from itertools import count

from msgspec import msgpack

from jetray.gateway import limits as fixed
from jetray.gateway.client.stalls import RemotePublisher
from jetray.gateway.cluster.inbound import InboundQueue
from jetray.gateway.cluster.leader_sinks import LeaderSinks
from jetray.gateway.cluster.pull_inboxes import InboxSubscriber
from jetray.gateway.cluster.wire import (
    Barrier,
    BarrierAck,
    ClientUrl,
    ForwardedMessages,
    InterestUpdate,
    PeerHello,
    PeerMessage,
    StallPublisher,
)
from jetray.gateway.routing.accounts import Accounts, Interest
from jetray.gateway.routing.flow_window import FlowWindow
from jetray.gateway.routing.router import FORWARDED
from jetray.gateway.routing.spans import merge_spans, select, select_column
from jetray.gateway.routing.sublist import PEER, RoutedBatch
from jetray.protocol.framing import MessageBatch, Span
from jetray.wire.envelope import Address, Channel, Envelope, Transport
from jetray.wire.gateway import FlowAck, FlowProbe

_log = logging.getLogger(__name__)
_encode = msgpack.Encoder().encode
_decode = msgpack.Decoder(PeerMessage).decode


class PeerGateway:
    """The outlet to another gateway."""

    kind = PEER

    def __init__(self, peers: "PeerGateways", address: Address, window_bytes: int) -> None:
        self.address = address
        self.url = ""
        self.up = True  # as far as is known
        self.synced = False  # its wishes have been heard in full
        self.syncing = False  # it has begun a full account since its link last broke
        self.unresponsive = False  # it let an `Ask` time out, and has been silent since
        self.quiet_ticks = 0
        self.flow = FlowWindow(window_bytes, self._send_probe, peers.full)
        self.window: FlowWindow | None = self.flow
        self.unsent_interest: list[
            Interest
        ] = []  # the rest of a full account that it is being given
        self.stale_interest: set[Interest] = (
            set()
        )  # not yet mentioned in the full account that it gives
        self.interest: dict[Interest, tuple[InboxSubscriber, int]] = {}
        self._peers = peers

    def send(self, message: PeerMessage) -> int:
        return self._peers.send(self.address, _encode(message))

    def deliver(self, routed: RoutedBatch, spans: list[Span]) -> None:
        # Whoever answers one of these must already know of the inbox.
        if routed.origin is not None:
            routed.origin.subscriptions.advertise()
        self._peers.flush_interest()
        parts, placed = merge_spans(spans)
        batch = select(routed.batch, parts)
        to = None if routed.keys is routed.batch.subjects else select_column(routed.keys, parts)
        columns = batch.subjects, batch.replies, batch.headers, batch.payloads
        client = routed.origin.id if routed.origin is not None else 0
        size_bytes = self.send(ForwardedMessages(routed.account, placed, to, *columns, client))
        self.flow.on_sent(size_bytes, len(batch.subjects))

    def set_weight(self, accounts: Accounts, interest: Interest, weight: int) -> None:
        account, subject, queue = interest
        sublist, known = accounts.sublist(account), self.interest.pop(interest, None)
        subscriber, held = known or (InboxSubscriber(self, subject, queue, queue), 0)
        while held < weight:
            sublist.add(subscriber)
            held += 1
        while held > weight:
            sublist.remove(subscriber)
            held -= 1
        if weight:
            self.interest[interest] = subscriber, weight
        else:
            self._peers.pull_inboxes.on_unsubscribed(subscriber)

    def _send_probe(self, mark: int) -> None:
        self.send(FlowProbe(mark))


class PeerGateways:
    def __init__(
        self,
        address: Address,
        transport: Transport,
        accounts: Accounts,
        leaders: LeaderSinks,
        inbound: InboundQueue,
        full: set[FlowWindow],
        limits: fixed.Limits,
        urls_changed: Callable[[], None],
        stall: Callable[[Address, StallPublisher], None],
    ) -> None:
        self.full = full
        self.pull_inboxes = leaders.pull_inboxes
        self._address = address
        self._transport = transport
        self._accounts = accounts
        self._leader_table = leaders.leader_table
        self._inbound = inbound
        self._limits = limits
        self._urls_changed = urls_changed
        self._stall = stall
        self._url = ""
        self._peers: dict[Address, PeerGateway] = {}
        self._changed_interest: dict[Interest, None] = {}
        self._barriers: dict[
            int, tuple[set[PeerGateway], asyncio.Future[None], asyncio.TimerHandle]
        ] = {}
        self._ids = count(1)
        accounts.interest_listeners.append(self._on_interest_changed)

    def urls(self) -> list[str]:
        return [peer.url for peer in self._peers.values() if peer.url]

    def synced_count(self) -> int:
        return sum(peer.synced for peer in self._peers.values())

    def send(self, to: Address, data: bytes) -> int:
        self._transport.send(Envelope(to, self._address, Channel.GATEWAY, data))
        return len(data)

    def advertise_url(self, url: str) -> None:
        self._url = url
        self._broadcast(ClientUrl(url))

    def barrier(
        self, timeout_s: float, raft_group: str = "", revision: int | None = None
    ) -> asyncio.Future[None] | None:
        """Done when the others have heard all that we have said, and have the group's route.

        None if there is nobody to wait for. One that is silent is waited for only once.
        """
        self.flush_interest()
        id_ = next(self._ids)
        self._broadcast(Barrier(id_, raft_group, revision))
        awaited = {peer for peer in self._peers.values() if peer.up and not peer.unresponsive}
        if not awaited:
            return None
        loop = asyncio.get_running_loop()
        future: asyncio.Future[None] = loop.create_future()
        self._barriers[id_] = awaited, future, loop.call_later(timeout_s, self._end_barrier, id_)
        return future

    def flush_interest(self) -> None:
        if self._changed_interest:
            changed, self._changed_interest = self._changed_interest, {}
            self._broadcast(
                InterestUpdate([(interest, self._weight(interest)) for interest in changed])
            )

    def on_directory_changed(self) -> None:
        listed = [each for each in self._transport.gateways() if each != self._address]
        for address in self._peers.keys() - listed:
            self._on_lost(self._peers.pop(address))
        for address in listed:
            if address not in self._peers:
                self._peers[address] = PeerGateway(self, address, self._limits.window_bytes)
                self._send_hello(self._peers[address])

    def on_link_changed(self, actor: Address, up: bool) -> None:
        peer = self._peers.get(actor)
        if peer is not None and not up:
            self._on_lost(peer)
        elif peer is not None and not peer.up:
            self._send_hello(peer)

    def tick(self) -> None:
        for peer in self._peers.values():
            peer.quiet_ticks += 1
            if peer.flow in self.full:
                peer.flow.stalled_ticks += 1
                if peer.flow.stalled_ticks >= fixed.PEER_STALL_TICKS:
                    name = self._transport.node_name(peer.address.node)
                    _log.warning("The gateway of %s has stalled: its clients miss messages", name)
                    self._on_lost(peer)
            elif not peer.synced and peer.quiet_ticks % fixed.HELLO_TICKS == 0:
                peer.send(PeerHello(is_reply=False))

    def close(self) -> None:
        for peer in self._peers.values():
            peer.up = False
        self._peers.clear()
        for id_ in list(self._barriers):
            self._end_barrier(id_)

    def on_envelope(self, envelope: Envelope) -> None:
        """A gateway that the directory has yet to list is ignored, and greeted once it does."""
        peer = self._peers.get(envelope.sender)
        if peer is None:
            return
        peer.unresponsive, peer.quiet_ticks = False, 0
        if not peer.up:
            self._send_hello(peer)
        match _decode(envelope.data):
            case ForwardedMessages(
                account, spans, to, subjects, replies, headers, payloads, client
            ):
                batch = MessageBatch(subjects, replies, headers, payloads)
                publisher = RemotePublisher(peer.send, client) if client else None
                routed = RoutedBatch(account, batch, to or subjects, None, publisher)
                self._inbound.route(routed, FORWARDED, [*spans])
            case StallPublisher() as stall:
                self._stall(peer.address, stall)
            case InterestUpdate() as wishes:
                self._on_interest_update(peer, wishes)
            case Barrier(id_, raft_group, revision) if raft_group:
                reached = self._leader_table.wait_for_revision(
                    raft_group, revision, fixed.PEER_CLAIM_WAIT_S
                )
                reached.add_done_callback(lambda _: peer.send(BarrierAck(id_)))
            case Barrier(id_):
                peer.send(BarrierAck(id_))
            case BarrierAck(id_):
                self._on_barrier_ack(id_, peer)
            case FlowProbe(mark):
                self._inbound.call_in_order(lambda: peer.send(FlowAck(mark)))
            case FlowAck(mark):
                peer.flow.on_ack(mark)
            case PeerHello(answer):
                if not answer:
                    peer.send(PeerHello(is_reply=True))
                peer.send(ClientUrl(self._url))
                peer.unsent_interest = list(self._accounts.interest)
                self._send_full_interest(peer, peer.unsent_interest, first=True)
            case ClientUrl(url) if url != peer.url:
                peer.url = url
                self._urls_changed()

    def _send_hello(self, peer: PeerGateway) -> None:
        peer.up = True
        peer.send(PeerHello(is_reply=False))

    def _on_lost(self, peer: PeerGateway) -> None:
        peer.up = peer.synced = peer.syncing = False
        peer.unsent_interest = []
        peer.flow.reset()
        peer.stale_interest = set(peer.interest)
        self._drop_stale_interest(peer, peer.stale_interest)
        for id_ in list(self._barriers):
            self._on_barrier_ack(id_, peer)
        if peer.url:
            peer.url = ""
            self._urls_changed()

    def _weight(self, interest: Interest) -> int:
        """A queue group's members each get a share; plain subscribers need one copy in all."""
        subscriptions = self._accounts.interest.get(interest, 0)
        return subscriptions if interest[2] else min(subscriptions, 1)

    def _on_interest_changed(self, interest: Interest) -> None:
        if self._peers:
            if not self._changed_interest:
                asyncio.get_running_loop().call_soon(self.flush_interest)
            self._changed_interest[interest] = None

    def _broadcast(self, message: PeerMessage) -> None:
        data = _encode(message)
        for peer in self._peers.values():
            if peer.up:
                self.send(peer.address, data)

    def _send_full_interest(
        self, peer: PeerGateway, untold: list[Interest], first: bool = False
    ) -> None:
        if untold is not peer.unsent_interest or not peer.up:
            return
        weights = [
            (interest, self._weight(interest)) for interest in untold[-fixed.TURN_SUBSCRIPTIONS :]
        ]
        del untold[-fixed.TURN_SUBSCRIPTIONS :]
        peer.send(InterestUpdate(weights, first, last=not untold))
        if untold:
            asyncio.get_running_loop().call_soon(self._send_full_interest, peer, untold)

    def _on_interest_update(self, peer: PeerGateway, wishes: InterestUpdate) -> None:
        if wishes.first:
            peer.stale_interest, peer.syncing = set(peer.interest), True
        for interest, weight in wishes.weights:
            peer.stale_interest.discard(interest)
            peer.set_weight(self._accounts, interest, weight)
        if wishes.last and peer.syncing:
            peer.synced, peer.syncing = True, False
            self._drop_stale_interest(peer, peer.stale_interest)

    def _drop_stale_interest(self, peer: PeerGateway, unheard: set[Interest]) -> None:
        if unheard is not peer.stale_interest:
            return
        for _ in range(min(len(unheard), fixed.TURN_SUBSCRIPTIONS)):
            peer.set_weight(self._accounts, unheard.pop(), 0)
        if unheard:
            asyncio.get_running_loop().call_soon(self._drop_stale_interest, peer, unheard)

    def _on_barrier_ack(self, id_: int, peer: PeerGateway) -> None:
        if id_ in self._barriers:
            awaited, _, _ = self._barriers[id_]
            awaited.discard(peer)
            if not awaited:
                self._end_barrier(id_)

    def _end_barrier(self, id_: int) -> None:
        awaited, future, timer = self._barriers.pop(id_)
        timer.cancel()
        for peer in awaited:
            peer.unresponsive = True
        if not future.done():
            future.set_result(None)
