"""The outlets to the leaders of streams and consumers. They come and go with their routes."""

import asyncio
from typing import TYPE_CHECKING

from msgspec import msgpack

from jetray.gateway.accounts import Accounts
from jetray.gateway.index import ACKS, PULLS, STREAM, Outlet, Parcel, Taker
from jetray.gateway.limits import PULLED_GROUPS, REPROBE_TICKS, Limits
from jetray.gateway.router import PULL_PREFIX
from jetray.gateway.routes import RouteTable
from jetray.gateway.spans import gather
from jetray.gateway.window import Window
from jetray.protocol.framing import Span
from jetray.protocol.letters import Address, Channel, Letter, Post
from jetray.protocol.traffic import Acks, Departed, Probe, Publishes, Pulls, Route, ToReplica

if TYPE_CHECKING:
    from jetray.gateway.connection import Connection

_encode = msgpack.Encoder().encode


class Leaders:
    def __init__(
        self, address: Address, post: Post, accounts: Accounts, full: set[Window], limits: Limits
    ) -> None:
        self.routes = RouteTable(self._renamed)
        self._address = address
        self._post = post
        self._accounts = accounts
        self._full = full
        self._limits = limits
        self._leaders: dict[str, _Leader] = {}
        self._by_window: dict[Window, _Leader] = {}
        self._departed: dict[str, Departed] = {}

    def send(self, to: Address, message: ToReplica) -> int:
        """Returns the letter's size."""
        data = _encode(message)
        self._post.send(Letter(to, self._address, Channel.TRAFFIC, data))
        return len(data)

    def receipt(self, sender: Address, mark: int) -> None:
        leader = self._leaders.get(sender.box)
        if leader is not None and leader.address == sender:
            leader.window.receive(mark)

    def note_pull(self, client: "Connection", group: str) -> None:
        if group not in client.pulled:
            if len(client.pulled) % PULLED_GROUPS == PULLED_GROUPS - 1:
                client.pulled.intersection_update(self._leaders)
            client.pulled.add(group)

    def client_left(self, client: int, groups: set[str]) -> None:
        for group in groups:
            self._departures(group).clients.append(client)

    def subscription_ended(self, subscription: int, groups: tuple[str, ...]) -> None:
        for group in groups:
            self._departures(group).subscriptions.append(subscription)

    def tick(self) -> None:
        """A replica that restarts within its actor loses a probe without breaking a link."""
        for window in self._full & self._by_window.keys():
            window.stalled_ticks += 1
            if window.stalled_ticks % REPROBE_TICKS == 0:
                window.probe()

    def _departures(self, group: str) -> Departed:
        if not self._departed:
            asyncio.get_running_loop().call_soon(self._send_departures)
        return self._departed.setdefault(group, Departed([], []))

    def _send_departures(self) -> None:
        departed, self._departed = self._departed, {}
        for group, departures in departed.items():
            if to := self.routes.leader(group):
                self.send(to, departures)

    def _renamed(self, old: Route | None, new: Route | None) -> None:
        if old is not None:
            leader = self._leaders.pop(old.group)
            for taker in leader.takers:
                self._accounts.index(old.account).remove(taker)
            del self._by_window[leader.window]
            leader.window.reset()
        if new is not None:
            to = self.routes.leader(new.group)
            assert to is not None
            leader = _Leader(self, new, to, self._limits.window_bytes, self._full)
            self._leaders[new.group] = self._by_window[leader.window] = leader
            for taker in leader.takers:
                self._accounts.index(new.account).add(taker)


class _Leader:
    def __init__(
        self, leaders: Leaders, route: Route, address: Address, window_bytes: int, full: set[Window]
    ) -> None:
        self.leaders = leaders
        self.address = address
        self.window = Window(window_bytes, self._probe, full)
        self.takers: list[Taker] = []
        if route.kind == "stream":
            publishes: Outlet = _Publishes(self)
            self.takers = [Taker(publishes, subject) for subject in route.subjects]
        elif route.kind == "consumer":
            names, acks = f"{route.stream}.{route.consumer}".encode(), _Acks(self)
            self.takers = [
                Taker(acks, b"$JS.ACK.%b.>" % names),
                Taker(acks, b"$JS.FC.%b.>" % names),
                Taker(_Pulls(self), PULL_PREFIX + names),
            ]

    def send(self, message: ToReplica, messages: int) -> None:
        self.window.spend(self.leaders.send(self.address, message), messages)

    def _probe(self, mark: int) -> None:
        self.leaders.send(self.address, Probe(mark))


class _ToLeader:
    def __init__(self, leader: _Leader) -> None:
        self.window: Window | None = leader.window
        self._leader = leader


class _Publishes(_ToLeader):
    kind = STREAM

    def take(self, parcel: Parcel, spans: list[Span]) -> None:
        batch = gather(parcel.batch, spans)
        message = Publishes(batch.subjects, batch.replies, batch.headers, batch.payloads)
        self._leader.send(message, len(batch.subjects))


class _Acks(_ToLeader):
    kind = ACKS

    def take(self, parcel: Parcel, spans: list[Span]) -> None:
        batch = gather(parcel.batch, spans)
        self._leader.send(Acks(batch.subjects, batch.replies, batch.payloads), len(batch.subjects))


class _Pulls(_ToLeader):
    kind = PULLS

    def take(self, parcel: Parcel, spans: list[Span]) -> None:
        client, batch, group = parcel.origin, gather(parcel.batch, spans), self._leader.address.box
        assert client is not None
        replies = [reply for reply in batch.replies if reply]
        if not replies:
            return
        bodies = [body for reply, body in zip(batch.replies, batch.payloads, strict=True) if reply]
        ids: list[int] = []
        for subscription, count in client.subscriptions.matching(replies):
            ids += [subscription.id if subscription else 0] * count
            if subscription and group not in subscription.pulled:
                routes = self._leader.leaders.routes
                subscription.pulled = (*filter(routes.get, subscription.pulled), group)
        self._leader.leaders.note_pull(client, group)
        self._leader.send(Pulls([client.id] * len(ids), ids, replies, bodies), len(ids))
