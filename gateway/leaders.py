"""The outlets to the leaders of streams and consumers. They come and go with their routes."""

from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING

from msgspec import msgpack

from jetray.gateway.accounts import Accounts
from jetray.gateway.index import ACKS, PULLS, STREAM, Outlet, Parcel, Taker
from jetray.gateway.limits import REPROBE_TICKS, Limits
from jetray.gateway.pull_inboxes import PullInboxes, subscriber_of
from jetray.gateway.router import PULL_PREFIX
from jetray.gateway.routes import RouteTable
from jetray.gateway.spans import gather, joined
from jetray.gateway.window import Window
from jetray.protocol.framing import Batch, Span
from jetray.protocol.letters import Address, Channel, Letter, Post
from jetray.protocol.traffic import (
    NEXT,
    Acks,
    Probe,
    Publishes,
    Pulls,
    Route,
    ToReplica,
    Undelivered,
)

if TYPE_CHECKING:
    from jetray.gateway.connection import Connection

_ACK_PREFIX = b"$JS.ACK."
_encode = msgpack.Encoder().encode
_kind = attrgetter("kind")


class Leaders:
    def __init__(
        self, address: Address, post: Post, accounts: Accounts, full: set[Window], limits: Limits
    ) -> None:
        self.routes = RouteTable(self._renamed)
        self.pull_inboxes = PullInboxes(accounts, self.routes, self.send)
        self.unsent: dict[_ToLeader, None] = {}
        self._address = address
        self._post = post
        self._accounts = accounts
        self._full = full
        self._limits = limits
        self._leaders: dict[str, _Leader] = {}
        self._by_window: dict[Window, _Leader] = {}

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

    def undelivered(self, parcel: Parcel, missed: list[range]) -> None:
        """Give a consumer back those of its deliveries that nobody took."""
        replies = parcel.batch.replies
        places = [at for at in chain(*missed) if replies[at].startswith(_ACK_PREFIX)]
        if not places:
            return
        _, _, stream, name, _ = replies[places[0]].decode().split(".", 4)
        route = self.routes.consumer(parcel.account, stream, name)
        if route is not None and (to := self.routes.leader(route.group)):
            inboxes = list(dict.fromkeys(parcel.keys[at] for at in places))
            self.send(to, Undelivered(inboxes, [replies[at] for at in places]))

    def tick(self) -> None:
        """A replica that restarts within its actor loses a probe without breaking a link."""
        for window in self._full & self._by_window.keys():
            window.stalled_ticks += 1
            if window.stalled_ticks % REPROBE_TICKS == 0:
                window.probe()

    def _renamed(self, old: Route | None, new: Route | None) -> None:
        if old is not None:
            leader = self._leaders.pop(old.group)
            for taker in leader.takers:
                self._accounts.index(old.account).remove(taker)
            del self._by_window[leader.window]
            leader.window.reset()
            self.pull_inboxes.forget(old.group)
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
            names, pulls = f"{route.stream}.{route.consumer}".encode(), _Pulls(self)
            acks = _Acks(self, pulls)
            self.takers = [
                Taker(acks, b"$JS.ACK.%b.>" % names),
                Taker(acks, b"$JS.FC.%b.>" % names),
                Taker(pulls, PULL_PREFIX + names),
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

    def __init__(self, leader: _Leader, pulls: "_Pulls") -> None:
        super().__init__(leader)
        self._pulls = pulls

    def take(self, parcel: Parcel, spans: list[Span]) -> None:
        batch = gather(parcel.batch, spans)
        if any(batch.replies) and NEXT in b"".join(batch.payloads):
            batch = self._without_pulls(batch, parcel.origin)
        self._batches.append(batch)
        self._unsent[self] = None

    def _without_pulls(self, batch: Batch, client: "Connection | None") -> Batch:
        """Make each `+NXT` an ack with no reply subject, and a pull like any other."""
        replies = list(batch.replies)
        for at, payload in enumerate(batch.payloads):
            if client is not None and replies[at] and payload.startswith(NEXT):
                self._pulls.add(client, replies[at], payload.removeprefix(NEXT))
                replies[at] = b""
        return Batch(batch.subjects, replies, batch.headers, batch.payloads)

    def _letter(self, batch: Batch) -> ToReplica:
        return Acks(batch.subjects, batch.replies, batch.payloads)


class _Pulls(_ToLeader):
    kind = PULLS

    def __init__(self, leader: _Leader) -> None:
        super().__init__(leader)
        self._pulls = Pulls([], [], [], [])
        self._inboxes = leader.leaders.pull_inboxes
        self._group = leader.address.box

    def take(self, parcel: Parcel, spans: list[Span]) -> None:
        client, batch = parcel.origin, parcel.batch
        assert client is not None
        for start, stop, _ in spans:
            for at in range(start, stop):
                if reply := batch.replies[at]:
                    self.add(client, reply, batch.payloads[at])

    def add(self, client: "Connection", inbox: bytes, body: bytes) -> None:
        """Take one pull, unless its messages would reach nobody."""
        own, pulls = client.subscriptions.matching(inbox), self._pulls
        subscriber = own or subscriber_of(client.subscriptions.index, inbox)
        if subscriber is None:
            return
        literal = inbox == subscriber.subject
        if literal and not subscriber.pulled:  # what `tie` would do, for a new inbox
            subscriber.pulled = (self._group,)
        elif not literal or self._group not in subscriber.pulled:
            self._inboxes.tie(self._group, inbox, subscriber)
        pulls.clients.append(client.id)
        pulls.subscriptions.append(own.id if own else 0)
        pulls.replies.append(inbox)
        pulls.payloads.append(body)
        self._unsent[self] = None

    def flush(self) -> None:
        pulls, self._pulls = self._pulls, Pulls([], [], [], [])
        self._leader.send(pulls, len(pulls.clients))
        self._inboxes.ask_if_many(self._leader.address)
