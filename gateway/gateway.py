"""The gateway: wires its parts together, listens for clients, and dispatches arriving envelopes.

A gateway keeps nothing durable, so it can be replaced at any moment.
"""

import asyncio
import socket
from collections.abc import Callable
from functools import partial

from msgspec import msgpack
from msgspec.structs import asdict

from jetray.gateway.api.call_table import effects_of
from jetray.gateway.api.context import ApiContext
from jetray.gateway.api.ingress import ApiFactory, ApiIngress
from jetray.gateway.auth.config import AuthConfig
from jetray.gateway.auth.live import LiveAuth
from jetray.gateway.client.connection import Connection
from jetray.gateway.client.info import GatewayInfo
from jetray.gateway.client.registry import ClientRegistry
from jetray.gateway.client.session import Session
from jetray.gateway.cluster.inbound import InboundQueue
from jetray.gateway.cluster.leader_sinks import LeaderSinks
from jetray.gateway.cluster.peers import PeerGateways
from jetray.gateway.cluster.push_interest import PushInterestTracker
from jetray.gateway.cluster.wire import StallPublisher
from jetray.gateway.limits import LISTEN_BACKLOG, TICK_S
from jetray.gateway.remote.sources import RemoteSources
from jetray.gateway.routing.accounts import Accounts
from jetray.gateway.routing.flow_window import FlowWindows
from jetray.gateway.routing.router import DELIVERED, REPLIED
from jetray.gateway.routing.sinks import RoutedBatch
from jetray.gateway.settings import GatewaySettings, GatewayStatus
from jetray.meta.catalog.catalog import Catalog
from jetray.protocol import speedups
from jetray.protocol.framing import MessageBatch
from jetray.wire import gateway as wire
from jetray.wire.envelope import Address, Channel, Envelope, Transport

_decode = msgpack.Decoder(wire.ToGateway).decode


class Gateway:
    """Serves NATS clients on one port, and carries their messages to and from the cluster."""

    def __init__(
        self,
        address: Address,
        transport: Transport,
        settings: GatewaySettings,
        catalog: Catalog,
        api: ApiFactory,
        schedule_flush: Callable[[], None],
    ) -> None:
        self.port = settings.port
        self._transport, self._settings = transport, settings

        # Auth and routing.
        self._auth = auth = LiveAuth(settings.auth, settings.account_tokens)
        self._accounts = accounts = Accounts()
        self._windows = windows = FlowWindows(settings.limits.window_bytes)

        # The rest of the cluster, and other servers.
        self._leaders = leaders = LeaderSinks(address, transport, accounts, windows, schedule_flush)
        self.leader_table = leaders.leader_table
        self._inbound = inbound = InboundQueue(accounts, leaders)
        self._push_interest = PushInterestTracker(accounts, leaders.send)
        callbacks = self._update_info, self._on_stall
        peers = PeerGateways(address, transport, accounts, leaders, inbound, windows, *callbacks)
        self._peers = peers
        self._remote_sources = RemoteSources(address, transport, auth)

        # Clients.
        self._info = info = GatewayInfo(address, settings, auth)
        self.clients = clients = ClientRegistry(settings.limits, auth)
        new_session = partial(Session, auth, accounts, leaders, clients.totals, effects_of)
        self.new_connection = partial(Connection, clients, auth, info, peers, windows, new_session)

        # The API.
        forward = partial(self._on_replica_message, address)
        context = ApiContext(
            address,
            transport,
            catalog,
            auth,
            info,
            clients,
            accounts,
            leaders,
            peers,
            inbound,
            forward,
        )
        self._replicas = context.replicas
        self._api = api(context)
        self._api_ingress = ApiIngress(context, self._api)

        self._socket: socket.socket | None = None
        self._server: asyncio.Server | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._listed: set[Address] = set()  # actors that have claims, and are in the directory

    @property
    def url(self) -> str:
        """The host:port at which clients are told to reach this gateway."""
        return self._info.url

    async def start(self, sock: socket.socket | None = None) -> None:
        """Serve clients, on `sock` if one is given. Raises `OSError` if the port is taken."""
        settings = self._settings
        if sock is None:
            family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
            sock = socket.create_server((settings.host, settings.port), family=family)
        self.port = sock.getsockname()[1]
        self._info.set_address(*_parse_advertised(settings.advertise or settings.host, self.port))
        self._socket = sock
        await self._listen(sock)
        self._peers.advertise_url(self.url)
        self.on_directory_changed()
        self._tick()

    async def reload(self, config: AuthConfig) -> None:
        """Load new users and certificates, and close the clients that may no longer connect.

        On `ValueError`, nothing has changed.
        """
        self._auth.configure(config)
        if self._socket is not None:
            await self._listen(self._socket)

    def reload_users(self, config: AuthConfig) -> None:
        """Load new users and keep the old certificates, since the new ones cannot be used."""
        self._auth.configure_users(config)

    async def lame_duck(self, grace_s: float, spread_s: float) -> None:
        """Accept no more clients, tell the present ones to leave, and close those that stay."""
        self._stop_listening()
        self._peers.advertise_url("")
        self._update_info(lame_duck=True)
        await self.clients.drain(grace_s, spread_s)

    async def close(self) -> None:
        self._stop_listening()
        if self._timer is not None:
            self._timer.cancel()
        self._peers.close()
        self._inbound.close()
        self._auth.passwords.close()
        for connection in list(self.clients.connections.values()):
            connection.abort()
        await self._api_ingress.close()
        await self._remote_sources.close()

    def status(self) -> GatewayStatus:
        clients = self.clients
        stalled = sum(each.stalls.active for each in clients.sessions())
        return GatewayStatus(
            url=self.url,
            connections=len(clients.connections),
            subscriptions=self._accounts.subscription_count,
            paused_connections=sum(len(each.waiters) for each in self._windows.full) + stalled,
            peers=self._peers.synced_count(),
            routes=len(self.leader_table.all()),
            lame_duck=self._info.server.ldm,
            compiled=speedups.COMPILED,
            **asdict(clients.totals),
        )

    def deliver(self, envelope: Envelope) -> None:
        if envelope.channel == Channel.CLIENT:
            self._on_replica_message(envelope.sender, _decode(envelope.data))
        elif envelope.channel == Channel.GATEWAY:
            self._peers.on_envelope(envelope)
        else:
            self._api.deliver(envelope)

    def flush(self) -> None:
        """End a loop turn: send each leader the messages that were gathered for it."""
        if self._leaders.unsent:
            self._leaders.flush()

    def on_link_changed(self, actor: Address, up: bool) -> None:
        if not up:
            self._drop_actor(actor)
        self._peers.on_link_changed(actor, up)

    def on_directory_changed(self) -> None:
        self._peers.on_directory_changed()
        actors = self.leader_table.actors()
        listed = {actor for actor in actors if self._transport.locate(actor) is not None}
        for actor in self._listed.intersection(actors) - listed:
            self._drop_actor(actor)
        self._listed = listed

    def _on_replica_message(self, sender: Address, message: wire.ToGateway) -> None:
        if isinstance(message, wire.Replies):
            absent = [b""] * len(message.subjects)
            replies, headers = message.replies or absent, message.headers or absent
            batch = MessageBatch(message.subjects, replies, headers, message.payloads)
            self._inbound.route(RoutedBatch(message.account, batch, batch.subjects), REPLIED)
        elif isinstance(message, wire.Deliveries):
            self._route_deliveries(message, [message.to] * len(message.subjects))
        elif isinstance(message, wire.MultiDeliveries):
            self._route_deliveries(message, message.to)
        elif isinstance(message, wire.ApiResponse):
            self._inbound.call_in_order(partial(self._replicas.on_response, message))
        elif isinstance(message, wire.FlowAck):
            self._leaders.on_flow_ack(sender, message.mark)
        elif isinstance(message, wire.InboxesInUse):
            self._leaders.pull_inboxes.on_inboxes_in_use(sender, message)
        elif isinstance(message, wire.ForwardToStream) and message.remote:
            self._remote_sources.on_request(sender, message)
        elif isinstance(message, wire.ForwardToStream):
            claim = self.leader_table.stream(message.account, message.stream)
            if claim and (to := self.leader_table.leader(claim.raft_group)):
                self._transport.send(Envelope(to, sender, Channel.MACHINE, message.data))
        elif isinstance(message, wire.LeaderClaims):
            for raft_group in message.withdrawn:
                self._push_interest.drop_consumer(Address(sender.node, raft_group))
            self.leader_table.update(sender, message)
            if self._transport.locate(sender) is not None:
                self._listed.add(sender)
        elif isinstance(message, wire.WatchPushInterest):
            self._push_interest.on_watch(sender, self._transport.locate(sender), message)

    def _route_deliveries(
        self, sent: wire.Deliveries | wire.MultiDeliveries, to: list[bytes]
    ) -> None:
        batch = MessageBatch(sent.subjects, sent.replies, sent.headers, sent.payloads)
        self._inbound.route(RoutedBatch(sent.account, batch, to), DELIVERED)

    def _drop_actor(self, actor: Address) -> None:
        """Forget the claims, watches and requests of an actor that cannot be reached."""
        self.leader_table.drop_actor(actor)
        self._push_interest.drop_actor(actor)
        self._replicas.on_link_lost(actor)

    def _on_stall(self, gateway: Address, stall: StallPublisher) -> None:
        if publisher := self.clients.session(stall.client):
            publisher.stalls.stall((gateway, stall.subscriber), stall.seconds)

    def _update_info(self, lame_duck: bool = False) -> None:
        self._info.set_cluster(self._peers.urls(), lame_duck)
        self.clients.broadcast_info()

    async def _listen(self, sock: socket.socket) -> None:
        """Give the socket a new server, as a reload must: a server keeps one TLS context."""
        tls = self._auth.tls
        server = await asyncio.get_running_loop().create_server(
            self.new_connection,
            sock=sock.dup(),
            backlog=LISTEN_BACKLOG,
            ssl=self._auth.tls_context if tls.handshake_first else None,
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
        self.clients.tick()
        self._leaders.tick()
        self._peers.tick()


def _parse_advertised(address: str, port: int) -> tuple[str, int]:
    """Parse a host, `host:port`, an IPv6 address, or `[address]:port`."""
    host, _, given = address.rpartition(":")
    if host and given.isdigit() and (":" not in host or host.endswith("]")):
        return host.strip("[]"), int(given)
    return address.strip("[]"), port
