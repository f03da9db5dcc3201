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
from jetray.gateway.accounts import Accounts, Wish
from jetray.gateway.index import PEER, Parcel
from jetray.gateway.inflow import Inflow
from jetray.gateway.leaders import Leaders
from jetray.gateway.peer_letters import (
    Ask,
    Done,
    Forwarded,
    Hello,
    PeerLetter,
    Presence,
    Stall,
    Wishes,
)
from jetray.gateway.pull_inboxes import Subscriber
from jetray.gateway.router import FORWARDED
from jetray.gateway.spans import cut, merge, select
from jetray.gateway.stalls import RemotePublisher
from jetray.gateway.window import Window
from jetray.protocol.framing import Batch, Span
from jetray.protocol.letters import Address, Channel, Letter, Post
from jetray.protocol.traffic import Probe, Receipt

_log = logging.getLogger(__name__)
_encode = msgpack.Encoder().encode
_decode = msgpack.Decoder(PeerLetter).decode


class Peer:
    """The outlet to another gateway."""

    kind = PEER

    def __init__(self, peers: "Peers", address: Address, window_bytes: int) -> None:
        self.address = address
        self.url = ""
        self.up = True  # as far as is known
        self.known = False  # its wishes have been heard in full
        self.hearing = False  # it has begun a full account since its link last broke
        self.late = False  # it let an `Ask` time out, and has been silent since
        self.quiet_ticks = 0
        self.flow = Window(window_bytes, self._probe, peers.full)
        self.window: Window | None = self.flow
        self.untold: list[Wish] = []  # the rest of a full account that it is being given
        self.unheard: set[Wish] = set()  # not yet mentioned in the full account that it gives
        self.wishes: dict[Wish, tuple[Subscriber, int]] = {}
        self._peers = peers

    def send(self, message: PeerLetter) -> int:
        return self._peers.send(self.address, _encode(message))

    def take(self, parcel: Parcel, spans: list[Span]) -> None:
        # Whoever answers one of these must already know of the inbox.
        if parcel.origin is not None:
            parcel.origin.subscriptions.share()
        self._peers.tell_changes()
        parts, placed = merge(spans)
        batch = select(parcel.batch, parts)
        to = None if parcel.keys is parcel.batch.subjects else cut(parcel.keys, parts)
        columns = batch.subjects, batch.replies, batch.headers, batch.payloads
        client = parcel.origin.id if parcel.origin is not None else 0
        size_bytes = self.send(Forwarded(parcel.account, placed, to, *columns, client))
        self.flow.spend(size_bytes, len(batch.subjects))

    def set_share(self, accounts: Accounts, wish: Wish, share: int) -> None:
        account, subject, queue = wish
        index, known = accounts.index(account), self.wishes.pop(wish, None)
        taker, held = known or (Subscriber(self, subject, queue, queue), 0)
        while held < share:
            index.add(taker)
            held += 1
        while held > share:
            index.remove(taker)
            held -= 1
        if share:
            self.wishes[wish] = taker, share
        else:
            self._peers.pull_inboxes.ended(taker)

    def _probe(self, mark: int) -> None:
        self.send(Probe(mark))


class Peers:
    def __init__(
        self,
        address: Address,
        post: Post,
        accounts: Accounts,
        leaders: Leaders,
        inflow: Inflow,
        full: set[Window],
        limits: fixed.Limits,
        urls_changed: Callable[[], None],
        stall: Callable[[Address, Stall], None],
    ) -> None:
        self.full = full
        self.pull_inboxes = leaders.pull_inboxes
        self._address = address
        self._post = post
        self._accounts = accounts
        self._routes = leaders.routes
        self._inflow = inflow
        self._limits = limits
        self._urls_changed = urls_changed
        self._stall = stall
        self._url = ""
        self._peers: dict[Address, Peer] = {}
        self._changed: dict[Wish, None] = {}
        self._asked: dict[int, tuple[set[Peer], asyncio.Future[None], asyncio.TimerHandle]] = {}
        self._ids = count(1)
        accounts.listeners.append(self._wish_changed)

    def urls(self) -> list[str]:
        return [peer.url for peer in self._peers.values() if peer.url]

    def known(self) -> int:
        return sum(peer.known for peer in self._peers.values())

    def send(self, to: Address, data: bytes) -> int:
        self._post.send(Letter(to, self._address, Channel.GATEWAY, data))
        return len(data)

    def advertise(self, url: str) -> None:
        self._url = url
        self._tell_all(Presence(url))

    def ask(
        self, timeout_s: float, group: str = "", revision: int | None = None
    ) -> asyncio.Future[None] | None:
        """Done when the others have heard all that we have said, and have the group's route.

        None if there is nobody to wait for. One that is silent is waited for only once.
        """
        self.tell_changes()
        id_ = next(self._ids)
        self._tell_all(Ask(id_, group, revision))
        awaited = {peer for peer in self._peers.values() if peer.up and not peer.late}
        if not awaited:
            return None
        loop = asyncio.get_running_loop()
        future: asyncio.Future[None] = loop.create_future()
        self._asked[id_] = awaited, future, loop.call_later(timeout_s, self._give_up, id_)
        return future

    def tell_changes(self) -> None:
        if self._changed:
            changed, self._changed = self._changed, {}
            self._tell_all(Wishes([(wish, self._share(wish)) for wish in changed]))

    def directory_changed(self) -> None:
        listed = [each for each in self._post.gateways() if each != self._address]
        for address in self._peers.keys() - listed:
            self._lose(self._peers.pop(address))
        for address in listed:
            if address not in self._peers:
                self._peers[address] = Peer(self, address, self._limits.window_bytes)
                self._greet(self._peers[address])

    def link_changed(self, actor: Address, up: bool) -> None:
        peer = self._peers.get(actor)
        if peer is not None and not up:
            self._lose(peer)
        elif peer is not None and not peer.up:
            self._greet(peer)

    def tick(self) -> None:
        for peer in self._peers.values():
            peer.quiet_ticks += 1
            if peer.flow in self.full:
                peer.flow.stalled_ticks += 1
                if peer.flow.stalled_ticks >= fixed.PEER_STALL_TICKS:
                    name = self._post.name_of(peer.address.node)
                    _log.warning("The gateway of %s has stalled: its clients miss messages", name)
                    self._lose(peer)
            elif not peer.known and peer.quiet_ticks % fixed.GREET_TICKS == 0:
                peer.send(Hello(answer=False))

    def close(self) -> None:
        for peer in self._peers.values():
            peer.up = False
        self._peers.clear()
        for id_ in list(self._asked):
            self._give_up(id_)

    def deliver(self, letter: Letter) -> None:
        """A gateway that the directory has yet to list is ignored, and greeted once it does."""
        peer = self._peers.get(letter.sender)
        if peer is None:
            return
        peer.late, peer.quiet_ticks = False, 0
        if not peer.up:
            self._greet(peer)
        match _decode(letter.data):
            case Forwarded(account, spans, to, subjects, replies, headers, payloads, client):
                batch = Batch(subjects, replies, headers, payloads)
                publisher = RemotePublisher(peer.send, client) if client else None
                parcel = Parcel(account, batch, to or subjects, None, publisher)
                self._inflow.route(parcel, FORWARDED, [*spans])
            case Stall() as stall:
                self._stall(peer.address, stall)
            case Wishes() as wishes:
                self._hear(peer, wishes)
            case Ask(id_, group, revision) if group:
                reached = self._routes.reaches(group, revision, fixed.PEER_ROUTE_WAIT_S)
                reached.add_done_callback(lambda _: peer.send(Done(id_)))
            case Ask(id_):
                peer.send(Done(id_))
            case Done(id_):
                self._answered(id_, peer)
            case Probe(mark):
                self._inflow.after(lambda: peer.send(Receipt(mark)))
            case Receipt(mark):
                peer.flow.receive(mark)
            case Hello(answer):
                if not answer:
                    peer.send(Hello(answer=True))
                peer.send(Presence(self._url))
                peer.untold = list(self._accounts.wishes)
                self._tell_some(peer, peer.untold, first=True)
            case Presence(url) if url != peer.url:
                peer.url = url
                self._urls_changed()

    def _greet(self, peer: Peer) -> None:
        peer.up = True
        peer.send(Hello(answer=False))

    def _lose(self, peer: Peer) -> None:
        peer.up = peer.known = peer.hearing = False
        peer.untold = []
        peer.flow.reset()
        peer.unheard = set(peer.wishes)
        self._drop_some(peer, peer.unheard)
        for id_ in list(self._asked):
            self._answered(id_, peer)
        if peer.url:
            peer.url = ""
            self._urls_changed()

    def _share(self, wish: Wish) -> int:
        """A queue group's members each get a share; plain subscribers need one copy in all."""
        subscriptions = self._accounts.wishes.get(wish, 0)
        return subscriptions if wish[2] else min(subscriptions, 1)

    def _wish_changed(self, wish: Wish) -> None:
        if self._peers:
            if not self._changed:
                asyncio.get_running_loop().call_soon(self.tell_changes)
            self._changed[wish] = None

    def _tell_all(self, message: PeerLetter) -> None:
        data = _encode(message)
        for peer in self._peers.values():
            if peer.up:
                self.send(peer.address, data)

    def _tell_some(self, peer: Peer, untold: list[Wish], first: bool = False) -> None:
        if untold is not peer.untold or not peer.up:
            return
        shares = [(wish, self._share(wish)) for wish in untold[-fixed.TURN_SUBSCRIPTIONS :]]
        del untold[-fixed.TURN_SUBSCRIPTIONS :]
        peer.send(Wishes(shares, first, last=not untold))
        if untold:
            asyncio.get_running_loop().call_soon(self._tell_some, peer, untold)

    def _hear(self, peer: Peer, wishes: Wishes) -> None:
        if wishes.first:
            peer.unheard, peer.hearing = set(peer.wishes), True
        for wish, share in wishes.shares:
            peer.unheard.discard(wish)
            peer.set_share(self._accounts, wish, share)
        if wishes.last and peer.hearing:
            peer.known, peer.hearing = True, False
            self._drop_some(peer, peer.unheard)

    def _drop_some(self, peer: Peer, unheard: set[Wish]) -> None:
        if unheard is not peer.unheard:
            return
        for _ in range(min(len(unheard), fixed.TURN_SUBSCRIPTIONS)):
            peer.set_share(self._accounts, unheard.pop(), 0)
        if unheard:
            asyncio.get_running_loop().call_soon(self._drop_some, peer, unheard)

    def _answered(self, id_: int, peer: Peer) -> None:
        if id_ in self._asked:
            awaited, _, _ = self._asked[id_]
            awaited.discard(peer)
            if not awaited:
                self._give_up(id_)

    def _give_up(self, id_: int) -> None:
        awaited, future, timer = self._asked.pop(id_)
        timer.cancel()
        for peer in awaited:
            peer.late = True
        if not future.done():
            future.set_result(None)
