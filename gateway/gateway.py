"""The gateway: wires its parts together, takes in clients, and dispatches arriving envelopes.

A gateway keeps nothing durable, so it can be replaced at any moment. It opens no socket: listeners
give it their clients' streams.
"""

import asyncio
from dataclasses import asdict
from functools import partial
from typing import Final

from msgspec import msgpack

from jetray.compiled import in_use
from jetray.gateway.api.call_table import effects_of
from jetray.gateway.api.context import ApiContext
from jetray.gateway.api.ingress import ApiFactory, ApiIngress
from jetray.gateway.auth.authenticator import AccountResolver, Authenticator
from jetray.gateway.auth.live import LiveAuth
from jetray.gateway.client.byte_stream import ByteStream
from jetray.gateway.client.connection import Connection
from jetray.gateway.client.context import ClientContext, TrafficTotals
from jetray.gateway.client.info import GatewayInfo
from jetray.gateway.client.registry import ClientRegistry
from jetray.gateway.cluster.inbound import InboundQueue
from jetray.gateway.cluster.leader_sinks import LeaderSinks
from jetray.gateway.cluster.peers import PeerGateways
from jetray.gateway.cluster.push_interest import PushInterestTracker
from jetray.gateway.cluster.wire import StallPublisher
from jetray.gateway.limits import TICK_S
from jetray.gateway.remote.sources import RemoteSources
from jetray.gateway.routing.accounts import Accounts
from jetray.gateway.routing.flow_window import FlowWindows
from jetray.gateway.routing.flush_queue import FlushQueue
from jetray.gateway.routing.router import DELIVERED, REPLIED
from jetray.gateway.routing.sinks import RoutedBatch
from jetray.gateway.runtime import GatewayTransport, Runtime
from jetray.gateway.settings import GatewaySettings, GatewayStatus
from jetray.meta.catalog.catalog import Catalog
from jetray.protocol.framing import ClientCodec, Codec, MessageBatch
from jetray.wire import gateway as wire
from jetray.wire.envelope import Address, Channel, Envelope
from jetray.wire.pending_requests import Timer

_CLIENT: Final = Channel.CLIENT
_GATEWAY: Final = Channel.GATEWAY
_decode_to_gateway = msgpack.Decoder(wire.ToGateway).decode


class Gateway:
    """Serves NATS clients, and carries their messages to and from the cluster."""

    def __init__(
        self,
        address: Address,
        transport: GatewayTransport,
        runtime: Runtime,
        settings: GatewaySettings,
        catalog: Catalog,
        api: ApiFactory,
        authenticator: Authenticator | None = None,
        resolver: AccountResolver | None = None,
    ) -> None:
        """By default, users and accounts are those of `settings.auth`, which `auth` can reload."""
        self._transport, self._settings = transport, settings
        self._scheduler = scheduler = runtime.scheduler
        self._timer: Timer | None = None
        self._compiled = in_use()
        self._listed: set[Address] = set()  # actors that have claims, and are in the directory
        limits = settings.limits

        # Auth and routing.
        self.auth = auth = LiveAuth(settings.auth, settings.account_tokens, runtime.random)
        authenticator, resolver = authenticator or auth, resolver or auth
        self._accounts = accounts = Accounts()
        self._windows = windows = FlowWindows(limits.window_bytes)

        # The rest of the cluster, and other servers.
        self._leaders = leaders = LeaderSinks(
            address, transport, scheduler, accounts, windows, limits.envelope_bytes, catalog
        )
        self.leader_table = leaders.leader_table
        self._inbound = inbound = InboundQueue(accounts, leaders, runtime)
        self._push_interest = PushInterestTracker(accounts, leaders.send)
        self._peers = peers = PeerGateways(
            address, transport, scheduler, leaders, inbound, self._update_info, self._on_stall
        )
        self._remote_sources = RemoteSources(address, transport, auth)

        # Clients.
        self._info = info = GatewayInfo(address, settings, authenticator, resolver)
        self._writers = FlushQueue(transport.schedule_flush)
        self._client_context = ClientContext(
            runtime,
            limits,
            authenticator,
            resolver,
            effects_of,
            info,
            TrafficTotals(),
            accounts,
            windows,
            leaders,
            peers,
            self._writers,
        )
        self.clients = clients = ClientRegistry(self._client_context)

        # The API.
        context = ApiContext(
            address,
            transport,
            catalog,
            runtime,
            auth,
            resolver,
            info,
            clients,
            accounts,
            leaders,
            peers,
            inbound,
            partial(self._on_replica_message, address),
        )
        self._replicas = context.replicas
        self._api = api(context)
        self._api_ingress = ApiIngress(context, self._api)
        self._gets = self._api_ingress.gets

    @property
    def url(self) -> str:
        """The host:port at which clients are told to reach this gateway."""
        return self._info.url

    def start(self, port: int) -> None:
        """Join the other gateways. `port` is the one that a listener accepts clients at."""
        settings = self._settings
        self._info.set_address(*_parse_advertised(settings.advertise or settings.host, port))
        self._peers.advertise_url(self.url)
        self.on_directory_changed()
        self._tick()

    def accept(self, stream: ByteStream, codec: Codec | None = None) -> Connection:
        """Take in a client, by default one that speaks the NATS client protocol."""
        limits = self._settings.limits
        codec = codec or ClientCodec(limits.max_control_line, limits.max_payload)
        connection = Connection(self._client_context, self.clients, stream, codec)
        connection.start()
        return connection

    async def lame_duck(self, grace_s: float, spread_s: float) -> None:
        """Tell the clients to leave, wait `grace_s` for that, and close the rest over `spread_s`.

        The listeners must have been closed.
        """
        self._peers.advertise_url("")
        self._update_info(lame_duck=True)
        connections, end_s = self.clients.connections, self._scheduler.time() + grace_s
        while connections and (left_s := end_s - self._scheduler.time()) > 0:
            await asyncio.sleep(min(TICK_S, left_s))
        staying = list(connections.values())
        steps = max(1, min(len(staying), int(spread_s / TICK_S)))
        for step in range(steps):
            await asyncio.sleep(TICK_S if step else 0)
            for connection in staying[step::steps]:
                connection.close()

    async def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._peers.close()
        self._inbound.close()
        self.auth.passwords.close()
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
            compiled=self._compiled,
            **asdict(clients.totals),
        )

    def deliver(self, envelope: Envelope) -> None:
        if envelope.channel is _CLIENT:
            self._on_replica_message(envelope.sender, _decode_to_gateway(envelope.data))
        elif envelope.channel is _GATEWAY:
            self._peers.on_envelope(envelope)
        else:
            self._api.deliver(envelope)

    def flush(self) -> None:
        """End a loop turn: send each leader, gateway and client what was gathered for it."""
        self._leaders.flush()
        if self._peers.forwards.buffers:
            self._peers.forwards.flush()
        if self._writers.buffers:
            self._writers.flush()

    def on_link_changed(self, actor: Address, up: bool) -> None:
        if up:
            self._replicas.on_link_up(actor)
        else:
            self._drop_actor(actor)
        self._peers.on_link_changed(actor, up)

    def on_directory_changed(self) -> None:
        self._peers.on_directory_changed()
        actors = self.leader_table.actors()
        listed = {actor for actor in actors if self._transport.locate(actor) is not None}
        for actor in actors:
            if actor in self._listed and actor not in listed:
                self._drop_actor(actor)
        self._listed = listed
        self._leaders.held.release_due()

    def hold_traffic(self, raft_group: str, actor: Address) -> bool:
        """Send a leader that wants to move nothing more. False if it has a request to answer."""
        self._leaders.flush()
        is_awaited = self._replicas.is_waiting_for(raft_group)
        return not is_awaited and self._leaders.held.hold(raft_group, actor)

    def resume_traffic(self, raft_group: str, actor: Address) -> None:
        self._leaders.held.release(raft_group, actor)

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
        elif isinstance(message, wire.GetResults):
            self._gets.on_results(message)
        elif isinstance(message, wire.ApiResponse) and message.id < 0:
            self._gets.on_response(message)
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
            self._leaders.held.update_claims(sender, message)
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
        self._leaders.held.drop_actor(actor)
        self._push_interest.drop_actor(actor)
        self._replicas.on_link_lost(actor)
        self._gets.on_link_lost(actor)

    def _on_stall(self, gateway: Address, stall: StallPublisher) -> None:
        if publisher := self.clients.session(stall.client):
            publisher.stalls.stall((gateway, stall.subscriber), stall.seconds)

    def _update_info(self, lame_duck: bool = False) -> None:
        self._info.set_cluster(self._peers.urls(), lame_duck)
        self.clients.broadcast_info()

    def _tick(self) -> None:
        self._timer = self._scheduler.call_later(TICK_S, self._tick)
        self.clients.tick()
        self._leaders.tick()
        self._peers.tick()
        self._gets.tick()


def _parse_advertised(address: str, port: int) -> tuple[str, int]:
    """Parse a host, `host:port`, an IPv6 address, or `[address]:port`."""
    host, _, given = address.rpartition(":")
    if host and given.isdigit() and (":" not in host or host.endswith("]")):
        return host.strip("[]"), int(given)
    return address.strip("[]"), port
