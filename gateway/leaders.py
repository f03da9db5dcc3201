"""The outlets to the leaders of streams and consumers. They come and go with their routes."""

import asyncio
from operator import attrgetter
from typing import TYPE_CHECKING

from msgspec import msgpack

from jetray.gateway.accounts import Accounts
from jetray.gateway.index import ACKS, PULLS, STREAM, Outlet, Parcel, Taker
from jetray.gateway.limits import PULLED_GROUPS, REPROBE_TICKS, Limits
from jetray.gateway.router import PULL_PREFIX
from jetray.gateway.routes import RouteTable
from jetray.gateway.spans import gather, joined
from jetray.gateway.window import Window
from jetray.protocol.framing import Batch, Span
from jetray.protocol.letters import Address, Channel, Letter, Post
from jetray.protocol.traffic import Acks, Departed, Probe, Publishes, Pulls, Route, ToReplica

if TYPE_CHECKING:
    from jetray.gateway.connection import Connection

_encode = msgpack.Encoder().encode
_kind = attrgetter("kind")


class Leaders:
    def __init__(
        self, address: Address, post: Post, accounts: Accounts, full: set[Window], limits: Limits
    ) -> None:
        self.routes = RouteTable(self._renamed)
        self.unsent: dict[_ToLeader, None] = {}
        self._address = address
        self._post = post
        self._accounts = accounts
        self._full = full
        self._limits = limits
        self._leaders: dict[str, _Leader] = {}
        self._by_window: dict[Window, _Leader] = {}
        self._departed: dict[str, Departed] = {}

    def flush(self) -> None:
        """Whoever routes messages calls this before it gives way."""
        unsent = sorted(self.unsent, key=_kind)
        self.unsent.clear()
        for outlet in unsent:
            outlet.flush()

    def send(self, to: Address, message: ToReplica) -> int:
        """It goes behind all that has been routed. Returns the letter's size."""
        if self.unsent:
            self.flush()
        data = _encode(message)
        self._post.send(Letter(to, self._address, Channel.TRAFFIC, data))
        return len(data)

    def receipt(self, sender: Address, mark: int) -> None:
        leader = self._leaders.get(sender.box)
        if leader is not None and leader.address == sender:
            leader.window.receive(mark)

    def note_pull(self, client: "Connection", group: str) -> None:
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
        if group not in self._departed:
            self._departed[group] = Departed([], [])
        return self._departed[group]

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
    """Gathers what it takes into one letter, however the client's other operations cut it up."""

    kind: int

    def __init__(self, leader: _Leader) -> None:
        self.window: Window | None = leader.window
        self._leader = leader
        self._unsent = leader.leaders.unsent
        self._batches: list[Batch] = []

    def take(self, parcel: Parcel, spans: list[Span]) -> None:
        self._batches.append(gather(parcel.batch, spans))
        self._unsent[self] = None

    def flush(self) -> None:
        batch = joined(self._batches)
        self._batches = []
        self._leader.send(self._letter(batch), len(batch.subjects))

    def _letter(self, batch: Batch) -> ToReplica:
        raise NotImplementedError


class _Publishes(_ToLeader):
    kind = STREAM

    def _letter(self, batch: Batch) -> ToReplica:
        return Publishes(batch.subjects, batch.replies, batch.headers, batch.payloads)


class _Acks(_ToLeader):
    kind = ACKS

    def _letter(self, batch: Batch) -> ToReplica:
        return Acks(batch.subjects, batch.replies, batch.payloads)


class _Pulls(_ToLeader):
    kind = PULLS

    def __init__(self, leader: _Leader) -> None:
        super().__init__(leader)
        self._pulls = Pulls([], [], [], [])

    def take(self, parcel: Parcel, spans: list[Span]) -> None:
        client, batch, pulls = parcel.origin, parcel.batch, self._pulls
        assert client is not None
        leaders, group = self._leader.leaders, self._leader.address.box
        for start, stop, _ in spans:
            for at in range(start, stop):
                if not (reply := batch.replies[at]):
                    continue
                subscription = client.subscriptions.matching(reply)
                if subscription is None:
                    if not client.subscriptions.anyone_takes(reply):
                        continue  # its messages would use up a delivery, and reach nobody
                elif group not in subscription.pulled:
                    subscription.pulled = (*filter(leaders.routes.get, subscription.pulled), group)
                pulls.clients.append(client.id)
                pulls.subscriptions.append(subscription.id if subscription else 0)
                pulls.replies.append(reply)
                pulls.payloads.append(batch.payloads[at])
                self._unsent[self] = None
        if group not in client.pulled:
            leaders.note_pull(client, group)

    def flush(self) -> None:
        pulls, self._pulls = self._pulls, Pulls([], [], [], [])
        self._leader.send(pulls, len(pulls.clients))
