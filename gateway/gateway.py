"""A gateway: client sockets on one side, letters on the other, and nothing durable between."""

import asyncio
import socket
from functools import partial

from msgspec import msgpack
from msgspec.structs import asdict, replace

from jetray.gateway.api.context import ApiContext
from jetray.gateway.api.ingress import ApiFactory, ApiIngress
from jetray.gateway.auth.config import AuthConfig, RemoteServer
from jetray.gateway.client.registry import ClientRegistry
from jetray.gateway.cluster.inbound import InboundQueue
from jetray.gateway.cluster.leader_sinks import LeaderSinks
from jetray.gateway.cluster.peers import PeerGateways
from jetray.gateway.cluster.push_interest import PushInterestTracker
from jetray.gateway.cluster.wire import StallPublisher
from jetray.gateway.limits import LISTEN_BACKLOG, TICK_S
from jetray.gateway.remote.sources import RemoteSources
from jetray.gateway.routing.accounts import Accounts
from jetray.gateway.routing.flow_window import FlowWindow
from jetray.gateway.routing.router import DELIVERED, REPLIED
from jetray.gateway.routing.sublist import RoutedBatch
from jetray.gateway.settings import GatewaySettings, GatewayStatus
from jetray.protocol import speedups
from jetray.protocol.framing import MessageBatch
from jetray.wire.envelope import Address, Channel, Envelope, Transport
from jetray.wire.gateway import (
    ApiResponse,
    Deliveries,
    FlowAck,
    ForwardToStream,
    InboxesInUse,
    LeaderClaims,
    MultiDeliveries,
    Replies,
    ToGateway,
)

_decode = msgpack.Decoder(ToGateway).decode


class Gateway:
    def __init__(
        self, address: Address, transport: Transport, settings: GatewaySettings, api: ApiFactory
    ) -> None:
        self.port = settings.port
        self.url = ""  # as clients are told it: host:port
        self._transport = transport
        self._settings = settings
        self._full: set[FlowWindow] = set()
        self._accounts = accounts = Accounts()
        self._leaders = leaders = LeaderSinks(
            address, transport, accounts, self._full, settings.limits
        )
        self._inbound = inbound = InboundQueue(accounts, leaders)
        self.leader_table = leaders.leader_table
        self._push_interest = PushInterestTracker(accounts, leaders.send)
        self._remote_sources = RemoteSources(address, transport, self._find_remote)
        self._peers = PeerGateways(
            address,
            transport,
            accounts,
            leaders,
            inbound,
            self._full,
            settings.limits,
            self._urls_changed,
            self._on_stall,
        )
        self._clients = ClientRegistry(address, settings, accounts, leaders, self._peers)
        self.desk = ApiContext(address, transport, self._clients, inbound)
        self._api = api(self.desk)
        self._reception = ApiIngress(self.desk, self._api)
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
        host, port = _parse_advertised(settings.advertise or settings.host, self.port)
        self.url = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self._clients.listening(host, port, self.url)
        self._socket = sock
        await self._listen(sock)
        self._peers.advertise_url(self.url)
        self.on_directory_changed()
        self._tick()

    async def reload(self, auth_config: AuthConfig) -> None:
        """Clients that may no longer connect are closed. On `ValueError`, nothing has changed."""
        self._clients.configure(auth_config)
        self._settings = replace(self._settings, auth=auth_config)
        if self._socket is not None:
            await self._listen(self._socket)

    def reload_users(self, auth_config: AuthConfig) -> None:
        """`reload`, but TLS stays as it is. For a gateway that cannot use the new certificates."""
        self._clients.configure_users(auth_config)

    async def lame_duck(self, grace_s: float, spread_s: float) -> None:
        """Take no more clients, and send away the present ones. Returns early once all are gone."""
        self._stop_listening()
        self._peers.advertise_url("")
        await self._clients.drain(grace_s, spread_s)

    async def close(self) -> None:
        self._stop_listening()
        if self._timer is not None:
            self._timer.cancel()
        self._peers.close()
        self._inbound.close()
        self._clients.passwords.close()
        for connection in list(self._clients.connections.values()):
            connection.abort()
        await self._reception.close()
        await self._remote_sources.close()

    def status(self) -> GatewayStatus:
        clients = self._clients
        stalled = sum(each.stalls.active for each in clients.connections.values())
        return GatewayStatus(
            url=self.url,
            connections=len(clients.connections),
            subscriptions=self._accounts.subscription_count,
            paused_connections=sum(window.waiter_count for window in self._full) + stalled,
            peers=self._peers.synced_count(),
            routes=len(self.leader_table.all()),
            lame_duck=clients.lame_duck,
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

    def on_link_changed(self, actor: Address, up: bool) -> None:
        if not up:
            self._drop_actor(actor)
        self._peers.on_link_changed(actor, up)

    def on_directory_changed(self) -> None:
        self._peers.on_directory_changed()
        listed = {
            actor
            for actor in self.leader_table.actors()
            if self._transport.locate(actor) is not None
        }
        for actor in self._listed.intersection(self.leader_table.actors()) - listed:
            self._drop_actor(actor)
        self._listed = listed

    def _on_replica_message(self, sender: Address, message: ToGateway) -> None:
        if isinstance(message, Replies):
            absent = [b""] * len(message.subjects)
            replies, headers = message.replies or absent, message.headers or absent
            batch = MessageBatch(message.subjects, replies, headers, message.payloads)
            self._inbound.route(RoutedBatch(message.account, batch, batch.subjects), REPLIED)
        elif isinstance(message, Deliveries):
            inboxes = [message.to] * len(message.subjects)
            self._inbound.route(RoutedBatch(message.account, _batch(message), inboxes), DELIVERED)
        elif isinstance(message, MultiDeliveries):
            self._inbound.route(
                RoutedBatch(message.account, _batch(message), message.to), DELIVERED
            )
        elif isinstance(message, ApiResponse):
            self._inbound.call_in_order(partial(self.desk.on_response, message))
        elif isinstance(message, FlowAck):
            self._leaders.on_flow_ack(sender, message.mark)
        elif isinstance(message, InboxesInUse):
            self._leaders.pull_inboxes.on_inboxes_in_use(sender, message)
        elif isinstance(message, ForwardToStream) and message.remote:
            self._remote_sources.on_request(sender, message)
        elif isinstance(message, ForwardToStream):
            claim = self.leader_table.stream(message.account, message.stream)
            if claim and (to := self.leader_table.leader(claim.raft_group)):
                self._transport.send(Envelope(to, sender, Channel.MACHINE, message.data))
        elif isinstance(message, LeaderClaims):
            for group in message.withdrawn:
                self._push_interest.drop_consumer(Address(sender.node, group))
            self.leader_table.update(sender, message)
            if self._transport.locate(sender) is not None:
                self._listed.add(sender)
        else:
            self._push_interest.on_watch(sender, self._transport.locate(sender), message)

    def _find_remote(self, account: str, name: str) -> RemoteServer | None:
        return self._clients.authenticator.account(account).remotes.get(name)

    def _drop_actor(self, actor: Address) -> None:
        self.leader_table.drop_actor(actor)
        self._push_interest.drop_actor(actor)
        self.desk.on_link_lost(actor)

    def _on_stall(self, gateway: Address, stall: StallPublisher) -> None:
        if publisher := self._clients.connections.get(stall.client):
            publisher.stalls.stall((gateway, stall.subscriber), stall.seconds)

    def _urls_changed(self) -> None:
        self._clients.urls_changed()

    async def _listen(self, sock: socket.socket) -> None:
        """A server keeps one TLS context for life, so a reload gives the socket a new server."""
        tls = self._settings.auth.tls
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


def _batch(message: Deliveries | MultiDeliveries) -> MessageBatch:
    return MessageBatch(message.subjects, message.replies, message.headers, message.payloads)


def _parse_advertised(address: str, port: int) -> tuple[str, int]:
    """Reads a host, `host:port`, an IPv6 address, or `[address]:port`."""
    host, _, given = address.rpartition(":")
    if host and given.isdigit() and (":" not in host or host.endswith("]")):
        return host.strip("[]"), int(given)
    return address.strip("[]"), port
