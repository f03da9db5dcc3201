"""Every actor but the node actor. It starts as a spare, and becomes what its node needs.

Starting a process takes a second, while giving a running one a role takes one control message. So
one class serves as the gateway, meta, stream and consumer actor, and a spare can become any of
them. Whatever its kind, an actor can host any replica, and it keeps working while its node actor is
down.
"""

import asyncio
import errno
import logging
import os
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from importlib import import_module
from random import Random
from time import monotonic, time_ns

from jetray.actors import control
from jetray.actors.auth_reload import exchange_auth
from jetray.actors.control import Control
from jetray.actors.envelope_router import EnvelopeRouter
from jetray.actors.limits import REGISTER_RETRY_MAX_S, REGISTER_RETRY_S, TICK_S
from jetray.actors.mover import ReplicaMover
from jetray.actors.replica.disk import DiskPool
from jetray.actors.replica.file_cache import FileCache
from jetray.actors.replica.runner import ReplicaRunner
from jetray.actors.replica.syncer import Syncer
from jetray.actors.resources.garbage import Sweeper
from jetray.actors.resources.meter import UsageMeter
from jetray.actors.spec import ActorSpec
from jetray.actors.status import ActorStatus
from jetray.actors.task_scope import OnFailure, TaskScope
from jetray.gateway.api.context import ApiContext
from jetray.gateway.auth.account_tokens import SigningKey
from jetray.gateway.gateway import Gateway
from jetray.gateway.listener import TcpListener
from jetray.gateway.monitor.system import SystemRequests
from jetray.gateway.runtime import Runtime
from jetray.gateway.settings import GatewaySettings
from jetray.link.directory import ActorKind, ActorRecord, DirectoryUpdate, Endpoint
from jetray.link.transport import LinkTransport
from jetray.meta.catalog.catalog import Catalog, decode_catalog_update
from jetray.meta.wire import UnhealthyReplica
from jetray.protocol.api.cluster_api import CLUSTER_NAME
from jetray.replica.hosting.context import HostContext
from jetray.replica.hosting.heartbeats import Heartbeats
from jetray.wire.envelope import Address, Envelope
from jetray.wire.histogram import Histogram, observe

_log = logging.getLogger(__name__)

_SHARED_BY_REPLICAS = (HostContext, Heartbeats, DiskPool, FileCache, ReplicaRunner, LinkTransport)


class Actor:
    """One process of a node: a gateway, a host of replicas, or a spare.

    It registers with the node actor, and follows its control messages. Its `EnvelopeRouter` passes
    every other envelope to the gateway or to the replicas.
    """

    def __init__(
        self,
        spec: ActorSpec,
        syncer: Syncer,
        on_kind_changed: Callable[[ActorKind], None] = lambda _: None,
        on_failure: OnFailure | None = None,
    ) -> None:
        self.spec = spec
        self._router = router = EnvelopeRouter(spec.id, self._on_control, self._on_link_lost)
        self.scope = TaskScope(router, on_failure)
        node = spec.node
        address = Address(spec.node_id, spec.id)
        self.transport = LinkTransport(address, node.credentials, self.scope, node.config.link)
        self.transport.flush_on_traffic = False  # the replicas ask for each flush that they need
        self.replicas = ReplicaRunner(node, self.transport, self.scope, syncer, self._send_to_node)
        router.replicas = self.replicas
        self._meter = UsageMeter(
            node.config.resources,
            self.replicas,
            self.scope,
            self.transport.schedule_flush,
            self._send_to_node,
        )
        self.sweeper = Sweeper(self.scope, _SHARED_BY_REPLICAS)
        self.replicas.host.on_discard = self.sweeper.discard
        self._mover = ReplicaMover(self.transport, self.replicas)
        self._listener: TcpListener | None = None
        self._catalog = Catalog()
        self._auth = control.AuthUpdate(node.config.auth, node.auth_revision)
        self.api: SystemRequests | None = None
        self._applied_auth_revision = 0  # the revision that the gateway has applied
        self._url = ""
        self._monitor_url = ""
        self._assigned_kind: ActorKind = "spare"  # as of the last replica that it was given
        self._on_kind_changed = on_kind_changed
        self._node_actor: Address | None = None
        self._registrations = 0
        self._stopping = False
        self._loop_delay = Histogram()

    @property
    def gateway(self) -> Gateway | None:
        return self._router.gateway

    @property
    def kind(self) -> ActorKind:
        if self.gateway is not None:
            return "gateway"
        return self._assigned_kind if self.replicas.hosted else "spare"

    async def run(self) -> None:
        """Serve until told to stop. Cancelling this coroutine acts as a crash."""
        node = self.spec.node
        try:
            await self.transport.listen(node.link_host, 0, str(node.actor_socket(self.spec.id)))
            self.scope.spawn(self._register())
            self.scope.spawn(self._report_health())
            await self.scope.wait()
        finally:
            self.scope.end()
            self.transport.close()
            self.replicas.close()
            self._stop_listening()
            if self.gateway is not None:
                await self.gateway.close()

    def _on_link_lost(self, actor: Address) -> None:
        self._mover.rpc.on_link_down(actor)
        if actor == self._node_actor:
            self._node_actor = None
            self._registrations += 1
            self.scope.spawn(self._register())

    async def _register(self) -> None:
        """Link to the node actor, or to its successor, and tell it what this actor holds."""
        endpoint, pause_s = Endpoint(path=str(self.spec.node.node_socket)), REGISTER_RETRY_S
        transport = self.transport
        while True:
            with suppress(OSError):
                actor = await transport.connect(endpoint)
                if actor.node != self.spec.node_id:
                    _log.warning("stopping: the node actor's socket now belongs to another node")
                    self.scope.end()
                    return
                if transport.is_up(actor):
                    break
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, REGISTER_RETRY_MAX_S)
        self._node_actor = actor
        record = ActorRecord(self.spec.id, self.kind, os.getpid(), transport.endpoint, self._url)
        usage_row = self.replicas.state_machines.usage_row
        self._send_to_node(control.Register(record, self.replicas.hosted, usage_row))
        self._send_to_node(self._meter.usage)

    async def _report_health(self) -> None:
        """Each tick, measure the loop's delay, and report any change in the replicas' health."""
        reported_to: Address | None = None
        reported: dict[str, UnhealthyReplica] = {}
        while True:
            due_s = monotonic() + TICK_S
            await asyncio.sleep(TICK_S)
            observe(self._loop_delay, max(0, monotonic() - due_s))
            self.replicas.check_descriptors()
            health = self.replicas.health()
            if (reported_to, reported) != (self._node_actor, health):
                for group, replica in health.items():
                    if replica.problem not in (
                        "",
                        reported.get(group, UnhealthyReplica(0)).problem,
                    ):
                        _log.error("the replica %s is unhealthy: %s", group, replica.problem)
                reported_to, reported = self._node_actor, health
                self._send_to_node(control.HealthReport(health))

    def _send_to_node(self, message: Control) -> None:
        if self._node_actor is not None:
            control.send(self.transport, message, self._node_actor)

    def _on_control(self, envelope: Envelope) -> None:
        message, sender, kind = control.decode(envelope), envelope.sender, self.kind
        self.transport.schedule_flush()
        match message:
            case DirectoryUpdate():
                self.transport.update_directory(message)
                self._mover.on_mailboxes_changed(message.mailboxes)
            case control.ForgetNode(node):
                self.transport.remove_node(node)
            case control.CatalogChanged(update):
                self._catalog.apply(decode_catalog_update(update))
            case control.StatusRequest(id_):
                control.send(self.transport, control.ControlResponse(id_, self._status()), sender)
            case control.AuthRevision():
                exchange_auth(self.transport, self._auth, message, sender)
            case control.AuthUpdate():
                self._on_auth_update(message, sender)
            case control.AbsenceRequest(id_, group):
                self._answer(sender, id_, self._mover.grant_absence(group, sender))
            case control.HoldRequest(id_, group):
                gateway = self.gateway
                self._answer(
                    sender, id_, gateway is not None and gateway.hold_traffic(group, sender)
                )
            case control.ResumeTraffic(group) if self.gateway is not None:
                self.gateway.resume_traffic(group, sender)
            case control.ControlResponse(id_, result):
                self._mover.rpc.on_response(id_, result)
            case _ if self._stopping or sender != self._node_actor:
                pass  # the node actor sends the rest again once this actor has registered with it
            case control.BecomeGateway() if self.gateway is None:
                self._become_gateway()
            case control.OpenReplica():
                self._assigned_kind = message.actor_kind
                self._router.gateway_has_hosted = self.gateway is not None
                self.replicas.open(message)
                self._meter.measure_soon()
            case control.Budget():
                self._meter.on_budget(message)
            case control.UpdateAssignment(assignment):
                self.replicas.assign(assignment)
            case control.CloseReplica(group):
                self.replicas.remove(group)
                self._meter.measure_soon()
            case control.MoveReplica():
                self.scope.spawn(self._move(message, self._registrations))
            case control.Stop(graceful):
                self._stopping = True
                self.scope.spawn(self._stop(graceful))
        if self.kind != kind:
            self._on_kind_changed(self.kind)

    def _answer(self, asker: Address, id_: int, granted: bool) -> None:
        result = control.GRANTED if granted else ""
        control.send(self.transport, control.ControlResponse(id_, result), asker)

    async def _move(self, request: control.MoveReplica, registrations: int) -> None:
        """Give up a replica, unless the node actor has lost track of its request by then."""

        def is_wanted() -> bool:
            return registrations == self._registrations and not self._stopping

        if not await self._mover.close(request, is_wanted):
            if is_wanted():
                self._send_to_node(control.ReplicaStays(request.group))
        elif self.kind == "spare":
            self._on_kind_changed(self.kind)

    def _become_gateway(self) -> None:
        node, self.transport.flush_on_traffic = self.spec.node, True
        settings = GatewaySettings(
            name=node.name,
            host=node.client_host,
            advertise=node.advertise,
            cluster=CLUSTER_NAME,
            auth=self._auth.auth,
            limits=node.config.gateway,
            account_tokens=SigningKey(node.credentials.secret),
        )
        transport, runtime = self.transport, Runtime(asyncio.get_running_loop(), Random(), time_ns)
        self._router.gateway = gateway = Gateway(
            transport.actor, transport, runtime, settings, self._catalog, self._create_api
        )
        self._applied_auth_revision = self._auth.revision
        self.scope.spawn(self._run_gateway(gateway))

    def _create_api(self, context: ApiContext) -> SystemRequests:
        self.api = SystemRequests(
            context, self.spec.node.data_dir, lambda: self._meter.budget.limits
        )
        return self.api

    async def _run_gateway(self, gateway: Gateway) -> None:
        node = self.spec.node
        listener = TcpListener(await self._bind(), gateway.auth, gateway.accept)
        self._listener = listener
        gateway.start(listener.port)
        await listener.listen()
        async with AsyncExitStack() as serving:
            if offset := node.config.monitor_port_offset:
                await self._serve_monitoring(serving, node.client_port + offset)
            self._url = gateway.url
            self._send_to_node(control.GatewayListening(self._url))
            await asyncio.Future()  # until this actor ends

    def _stop_listening(self) -> None:
        if self._listener is not None:
            self._listener.close()

    async def _bind(self) -> socket.socket:
        """Bind the client port, waiting while it is in use.

        The port may be held by a gateway that is dying, or that has not yet registered with the
        node actor.
        """
        node, logged = self.spec.node, False
        shared = node.config.actors.gateways > 1
        while True:
            try:
                return _listening_socket(node.client_host, node.client_port, shared)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            if not logged:
                _log.warning("port %d is in use; this gateway is waiting for it", node.client_port)
                logged = True
            await asyncio.sleep(REGISTER_RETRY_S)

    async def _serve_monitoring(self, serving: AsyncExitStack, port: int) -> None:
        """Serve the monitoring page, unless another gateway of this node has bound its port."""
        assert self.api is not None
        try:
            sock = _listening_socket(self.spec.node.client_host, port)
        except (OSError, OverflowError) as error:
            _log.warning("this gateway cannot serve monitoring on port %d: %s", port, error)
            return
        serving.enter_context(sock)
        # Its libraries are slow to import, and no other actor needs them.
        http = await asyncio.to_thread(import_module, "jetray.gateway.monitor.http")
        monitor = http.HttpMonitor(self.api.stats)
        serving.push_async_callback(monitor.close)
        self._monitor_url = await monitor.serve(sock)

    def _on_auth_update(self, update: control.AuthUpdate, sender: Address) -> None:
        """Apply a newer auth config, or answer an older one with ours.

        It is accepted from any node actor, since this node's may be down.
        """
        if update.revision < self._auth.revision:
            control.send(self.transport, self._auth, sender)
        elif update.revision > self._auth.revision:
            self._auth = update
            if self.gateway is not None:
                self.scope.spawn(self._reload_gateway(self.gateway))

    async def _reload_gateway(self, gateway: Gateway) -> None:
        update = self._auth
        try:
            gateway.auth.configure(update.auth)
            if self._listener is not None:
                await self._listener.listen()
            self._applied_auth_revision = update.revision
        except ValueError as error:
            _log.error("cannot reload the certificates, so only the users were reloaded: %s", error)
            gateway.auth.configure_users(update.auth)

    async def _stop(self, graceful: bool) -> None:
        limits = self.spec.node.config.actors
        if graceful and self.gateway is not None:
            self._stop_listening()
            await self.gateway.lame_duck(limits.lame_duck_grace_s, limits.lame_duck_spread_s)
        if graceful:
            await self.replicas.transfer_leaderships()
        self.replicas.shut_down()
        await self.transport.drain()
        self.scope.end()

    def _status(self) -> ActorStatus:
        gateway = self.gateway.status() if self.gateway and self._url else None
        host = self.replicas.host
        timings = {"loop_delay": self._loop_delay, **host.timings}
        return ActorStatus(
            self.spec.id,
            self.kind,
            os.getpid(),
            host.status(),
            gateway,
            timings,
            monitor_url=self._monitor_url,
            auth_revision=self._applied_auth_revision,
        )


def _listening_socket(host: str, port: int, shared: bool = False) -> socket.socket:
    """Listen on a TCP port. As in nats-server, `::` takes IPv4 connections too."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server(
        (host, port), family=family, reuse_port=shared, dualstack_ipv6=host == "::"
    )
