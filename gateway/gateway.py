"""A gateway: client sockets on one side, letters on the other, and nothing durable between."""

import asyncio
import socket
from functools import partial

from msgspec import msgpack
from msgspec.structs import asdict, replace

from jetray.gateway.access import Admission, Remote
from jetray.gateway.accounts import Accounts
from jetray.gateway.clients import Clients
from jetray.gateway.desk import Desk
from jetray.gateway.index import Parcel
from jetray.gateway.inflow import Inflow
from jetray.gateway.leaders import Leaders
from jetray.gateway.limits import LISTEN_BACKLOG, TICK_S
from jetray.gateway.peer_letters import Stall
from jetray.gateway.peers import Peers
from jetray.gateway.reception import ApiFactory, Reception
from jetray.gateway.remotes import Remotes
from jetray.gateway.router import DELIVERED, REPLIED
from jetray.gateway.settings import GatewayStatus, Settings
from jetray.gateway.watches import Watches
from jetray.gateway.window import Window
from jetray.protocol import bytewise
from jetray.protocol.framing import Batch
from jetray.protocol.letters import Address, Channel, Letter, Post
from jetray.protocol.traffic import (
    Deliveries,
    Forward,
    InboxesInUse,
    Receipt,
    Replies,
    Response,
    Routes,
    Scattered,
    ToGateway,
)

_decode = msgpack.Decoder(ToGateway).decode


class Gateway:
    def __init__(self, address: Address, post: Post, settings: Settings, api: ApiFactory) -> None:
        self.port = settings.port
        self.url = ""  # as clients are told it: host:port
        self._post = post
        self._settings = settings
        self._full: set[Window] = set()
        self._accounts = accounts = Accounts()
        self._leaders = leaders = Leaders(address, post, accounts, self._full, settings.limits)
        self._inflow = inflow = Inflow(accounts, leaders)
        self.routes = leaders.routes
        self._watches = Watches(accounts, leaders.send)
        self._remotes = Remotes(address, post, self._find_remote)
        self._peers = Peers(
            address,
            post,
            accounts,
            leaders,
            inflow,
            self._full,
            settings.limits,
            self._urls_changed,
            self._stall,
        )
        self._clients = Clients(address, settings, accounts, leaders, self._peers)
        self.desk = Desk(address, post, self._clients, inflow)
        self._api = api(self.desk)
        self._reception = Reception(self.desk, self._api)
        self._socket: socket.socket | None = None
        self._server: asyncio.Server | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._listed: set[Address] = set()  # actors with claims that the directory has had

    async def start(self, sock: socket.socket | None = None) -> None:
        """Serve clients, on `sock` if one is given. Raises `OSError` if the port is taken."""
        settings = self._settings
        if sock is None:
            family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
            sock = socket.create_server((settings.host, settings.port), family=family)
        self.port = sock.getsockname()[1]
        host, port = _advertised(settings.advertise or settings.host, self.port)
        self.url = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self._clients.listening(host, port, self.url)
        self._socket = sock
        await self._listen(sock)
        self._peers.advertise(self.url)
        self.directory_changed()
        self._tick()

    async def reload(self, admission: Admission) -> None:
        """Clients that may no longer connect are closed. On `ValueError`, nothing has changed."""
        self._clients.configure(admission)
        self._settings = replace(self._settings, admission=admission)
        if self._socket is not None:
            await self._listen(self._socket)

    def reload_users(self, admission: Admission) -> None:
        """`reload`, but TLS stays as it is. For a gateway that cannot use the new certificates."""
        self._clients.configure_users(admission)

    async def lame_duck(self, grace_s: float, spread_s: float) -> None:
        """Take no more clients, and send away the present ones. Returns early once all are gone."""
        self._stop_listening()
        self._peers.advertise("")
        await self._clients.send_away(grace_s, spread_s)

    async def close(self) -> None:
        self._stop_listening()
        if self._timer is not None:
            self._timer.cancel()
        self._peers.close()
        self._inflow.close()
        self._clients.passwords.close()
        for connection in list(self._clients.connections.values()):
            connection.abort()
        await self._reception.close()
        await self._remotes.close()

    def status(self) -> GatewayStatus:
        clients = self._clients
        stalled = sum(each.stalls.active for each in clients.connections.values())
        return GatewayStatus(
            url=self.url,
            connections=len(clients.connections),
            subscriptions=self._accounts.subscriptions,
            paused_connections=sum(window.waiting for window in self._full) + stalled,
            peers=self._peers.known(),
            routes=len(self.routes.all()),
            lame_duck=clients.lame_duck,
            compiled=bytewise.COMPILED,
            **asdict(clients.totals),
        )

    def deliver(self, letter: Letter) -> None:
        if letter.channel == Channel.TRAFFIC:
            self._traffic(letter.sender, _decode(letter.data))
        elif letter.channel == Channel.GATEWAY:
            self._peers.deliver(letter)
        else:
            self._api.deliver(letter)

    def link_changed(self, actor: Address, up: bool) -> None:
        if not up:
            self._forget(actor)
        self._peers.link_changed(actor, up)

    def directory_changed(self) -> None:
        self._peers.directory_changed()
        listed = {actor for actor in self.routes.actors() if self._post.locate(actor) is not None}
        for actor in self._listed.intersection(self.routes.actors()) - listed:
            self._forget(actor)
        self._listed = listed

    def _traffic(self, sender: Address, message: ToGateway) -> None:
        if isinstance(message, Replies):
            absent = [b""] * len(message.subjects)
            replies, headers = message.replies or absent, message.headers or absent
            batch = Batch(message.subjects, replies, headers, message.payloads)
            self._inflow.route(Parcel(message.account, batch, batch.subjects), REPLIED)
        elif isinstance(message, Deliveries):
            inboxes = [message.to] * len(message.subjects)
            self._inflow.route(Parcel(message.account, _batch(message), inboxes), DELIVERED)
        elif isinstance(message, Scattered):
            self._inflow.route(Parcel(message.account, _batch(message), message.to), DELIVERED)
        elif isinstance(message, Response):
            self._inflow.after(partial(self.desk.answered, message))
        elif isinstance(message, Receipt):
            self._leaders.receipt(sender, message.mark)
        elif isinstance(message, InboxesInUse):
            self._leaders.pull_inboxes.keep_only(sender, message)
        elif isinstance(message, Forward) and message.remote:
            self._remotes.take(sender, message)
        elif isinstance(message, Forward):
            route = self.routes.stream(message.account, message.stream)
            if route and (to := self.routes.leader(route.group)):
                self._post.send(Letter(to, sender, Channel.MACHINE, message.data))
        elif isinstance(message, Routes):
            for group in message.withdrawn:
                self._watches.forget(Address(sender.node, group))
            self.routes.update(sender, message)
            if self._post.locate(sender) is not None:
                self._listed.add(sender)
        else:
            self._watches.set(sender, self._post.locate(sender), message)

    def _find_remote(self, account: str, name: str) -> Remote | None:
        return self._clients.logins.account(account).remotes.get(name)

    def _forget(self, actor: Address) -> None:
        self.routes.drop(actor)
        self._watches.forget_actor(actor)
        self.desk.link_broke(actor)

    def _stall(self, gateway: Address, stall: Stall) -> None:
        if publisher := self._clients.connections.get(stall.client):
            publisher.stalls.stall((gateway, stall.subscriber), stall.seconds)

    def _urls_changed(self) -> None:
        self._clients.urls_changed()

    async def _listen(self, sock: socket.socket) -> None:
        """A server keeps one TLS context for life, so a reload gives the socket a new server."""
        tls = self._settings.admission.tls
        server = await asyncio.get_running_loop().create_server(
            self._clients.connect,
            sock=sock.dup(),
            backlog=LISTEN_BACKLOG,
            ssl=self._clients.tls if tls.handshake_first else None,
            ssl_handshake_timeout=tls.timeout_s if tls.handshake_first else None,
        )
        if self._server is not None:
            self._server.close()
        self._server = server
        if self._socket is None:
            server.close()

    def _stop_listening(self) -> None:
        for listener in (self._server, self._socket):
            if listener is not None:
                listener.close()
        self._server = self._socket = None

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(TICK_S, self._tick)
        self._clients.tick()
        self._leaders.tick()
        self._peers.tick()


def _batch(message: Deliveries | Scattered) -> Batch:
    return Batch(message.subjects, message.replies, message.headers, message.payloads)


def _advertised(address: str, port: int) -> tuple[str, int]:
    """Reads a host, `host:port`, an IPv6 address, or `[address]:port`."""
    host, _, given = address.rpartition(":")
    if host and given.isdigit() and (":" not in host or host.endswith("]")):
        return host.strip("[]"), int(given)
    return address.strip("[]"), port
