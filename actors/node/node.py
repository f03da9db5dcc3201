"""The node actor: one per data directory. It keeps the catalog, and runs the node's other actors.

No NATS message passes through it. If it dies the other actors carry on, and register with the next
node actor.
"""

import asyncio
import logging
import os
import secrets
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path

from msgspec import json, msgpack
from msgspec.structs import replace

from jetray import version
from jetray.actors import control, limits, logs
from jetray.actors.auth_reload import AuthReloader
from jetray.actors.control import Control, ControlResponse, StatusRequest
from jetray.actors.data_dir import identity
from jetray.actors.data_dir.bootstrap import LOOPBACK
from jetray.actors.data_dir.catalog_store import CatalogStore
from jetray.actors.data_dir.identity import NodeIdentity
from jetray.actors.node.actor_pool import ActorHandle, ActorPool
from jetray.actors.node.context import NodeContext
from jetray.actors.node.discovery import Discovery
from jetray.actors.node.disk_space import DiskSpace
from jetray.actors.node.reconciler import ReplicaReconciler
from jetray.actors.resources import host_reporter
from jetray.actors.resources.budget import NodeBudget
from jetray.actors.rpc import RpcClient
from jetray.actors.spec import Launcher, NodeSpec
from jetray.actors.status import ActorStatus, ClusterStatus, NodeStatus, summarize
from jetray.actors.task_scope import TaskScope
from jetray.files import DirectoryLocked, lock_directory, make_private_directory
from jetray.link.directory import ActorRecord, DirectoryUpdate, Endpoint, NodeRecord
from jetray.link.transport import LinkTransport
from jetray.meta import wire
from jetray.meta.catalog import catalog
from jetray.wire.envelope import META_GROUP, NODE_MAILBOX, Address, Channel, Envelope
from jetray.wire.gateway import ApiRequest, ApiResponse, ToGateway, ToReplica

_log = logging.getLogger(__name__)


async def run_node(
    spec: NodeSpec,
    launcher: Launcher,
    started: Callable[["Node"], None] = lambda _: None,
    known_version: str = "",
) -> bool:
    """Lock the data directory and run a node actor. Returns whether it should be restarted.

    Cancelling this coroutine acts as a crash. A `known_version` saves reading jetray's source.
    """
    data = Path(spec.data_dir)
    async with AsyncExitStack() as stack:
        for directory in data, data / "replicas", Path(spec.run_dir):
            make_private_directory(directory)
        stack.callback(os.close, await _lock(data))
        own = identity.load_or_create(data, spec.credentials.cluster)
        own = replace(own, incarnation=own.incarnation + 1)
        _try_to_save(data, own)
        thread = stack.enter_context(ThreadPoolExecutor(1, "jetray-node"))
        node = Node(spec, own, launcher, thread, known_version or version.running())
        started(node)
        await node.run()
    return node.restart


def _try_to_save(data: Path, own: NodeIdentity) -> None:
    try:
        identity.save(data, own)
    except OSError as error:  # a full disk must still serve reads and deletes
        _log.error("cannot write to %s: %s", data, error)


async def _lock(data: Path) -> int:
    for _ in range(int(limits.LOCK_WAIT_S / limits.LOCK_RETRY_S)):
        with suppress(DirectoryLocked):
            return lock_directory(data)
        await asyncio.sleep(limits.LOCK_RETRY_S)
    return lock_directory(data)


class Node:
    """Joins the node's catalog, actor pool, reconciler and discovery, and reports to meta."""

    def __init__(
        self,
        spec: NodeSpec,
        own: NodeIdentity,
        launcher: Launcher,
        thread: Executor,
        own_version: str,
    ) -> None:
        self.spec = spec
        self.id = own.id
        self._identity = own
        self.scope = TaskScope(self)
        address = Address(own.id, "N" + secrets.token_hex(5))
        self.transport = LinkTransport(address, spec.credentials, self.scope, spec.config.link)
        in_thread = partial(asyncio.get_running_loop().run_in_executor, thread)
        self._context = context = NodeContext(own.id, spec, self.transport, self.scope, in_thread)
        self._store = store = CatalogStore(own.id, Path(spec.data_dir), own.joined)
        self.catalog = store.catalog
        endpoint = Endpoint(spec.link_host, spec.link_port)
        self._record = NodeRecord(own.id, spec.name, own.incarnation, spec.tags, endpoint)
        # A port on loopback lasts one run, and may be anyone's in the next.
        contact = msgpack.encode(Endpoint() if spec.link_host == LOOPBACK else endpoint)
        self._info = catalog.NodeInfo(own.id, spec.name, spec.tags, spec.zone, contact)
        self._auth = AuthReloader(spec, self.transport, self._on_auth_changed)
        self._discovery = Discovery(context, self._record, self._linked_actors, self._auth.announce)
        self.pool = ActorPool(context, launcher, self._discovery)
        self._reconciler = ReplicaReconciler(
            context, store, self.pool, self._discovery, self._schedule_heartbeat
        )
        self._budget = NodeBudget(spec, context.send, self._linked_actors)
        self._rpc = RpcClient(self.transport)
        self._hosts = host_reporter.HostReporter(own.id, spec, self._rpc, self._discovery.peers)
        self._version = own_version
        self._meta_actors: list[Address | None] = []
        self._heartbeat_due = False
        self._disk = DiskSpace(Path(spec.data_dir), spec.config.replica.store)
        self._cleared_revision = -1
        self._started = False
        self._auth_synced = False
        self._stopping = False
        self.restart = False

    async def run(self) -> None:
        spec = self.spec
        try:
            spec.node_socket.unlink(missing_ok=True)
            await self.transport.listen(spec.link_host, spec.link_port, str(spec.node_socket))
            self.scope.spawn(self._start_and_tick())
            await self.scope.wait()
        finally:
            self.scope.end()
            self.transport.close()

    def stop(self, graceful: bool) -> None:
        """Begin to stop the node's actors, and then this one."""
        if not self._stopping:
            self._stopping = True
            self.scope.spawn(self._stop(graceful))

    @property
    def ready(self) -> bool:
        """Whether meta lists this node, its gateways listen, and all its replicas run."""
        return (
            self._started
            and not self._stopping
            and self.id in self.catalog.nodes
            and not self.pool.vacancies("gateway")
            and all(gateway.record.url for gateway in self.pool.of_kind("gateway"))
            and self._reconciler.all_open
        )

    # Events from the transport.

    def deliver(self, envelope: Envelope) -> None:
        if envelope.channel == Channel.CONTROL:
            self._on_control(control.decode(envelope), envelope.sender)
        elif envelope.channel == Channel.MACHINE:
            update = wire.decode_to_node(envelope.data)
            if not self._store.accept(update) and update.revision > self._store.accepted_revision:
                self._schedule_heartbeat()  # which tells meta what this node has missed
        elif envelope.channel == Channel.CLIENT:
            message = msgpack.decode(envelope.data, type=ToReplica | ToGateway)
            if isinstance(message, ApiRequest):
                self.scope.spawn(self._handle_client_status(message, envelope))
            elif isinstance(message, ApiResponse):
                self._rpc.on_response(message.id, message.body)

    def on_link_changed(self, actor: Address, up: bool) -> None:
        self._discovery.on_link_changed(actor, up)
        if up:
            self._heartbeat_due |= actor in self._meta_actors
            return
        self._rpc.on_link_down(actor)
        self._auth.on_link_down(actor)
        if unlinked := self.pool.on_link_down(actor):
            self.scope.spawn(self._reap_if_dead(unlinked))

    def on_directory_changed(self) -> None:
        meta_actors = [self.transport.locate(address) for address in self._meta_replicas()]
        if meta_actors != self._meta_actors:
            self._meta_actors = meta_actors
            self._schedule_heartbeat()

    def flush(self) -> None:
        """End a loop turn: give out roles and replicas, and tell other nodes what has changed."""
        if not self._started:
            return
        if not self._stopping:
            while self._auth_synced and (gateway := self.pool.assign_spare("gateway")):
                self._send_gateway_state(gateway.address)
                self._context.send(control.BecomeGateway(), gateway.address)
            self.pool.scale(self.pool.vacancies("gateway") + self._reconciler.reconcile())
        self._discovery.publish()
        if self._heartbeat_due and not self._stopping:
            self._heartbeat_due = False
            self._send_heartbeat()

    def _on_control(self, message: Control, sender: Address) -> None:
        actor = self.pool.actors.get(sender.mailbox)
        match message:
            case DirectoryUpdate():
                self._discovery.on_update(message, sender)
            case control.NodeList(nodes):
                self._discovery.add_nodes(nodes)
            case StatusRequest(host=True):
                self.scope.spawn(self._handle_host_request(message, sender))
            case StatusRequest():
                self.scope.spawn(self._handle_status_request(message, sender))
            case control.MetaRequest():
                self.scope.spawn(self._handle_meta_request(message, sender))
            case control.ReloadRequest(id_):
                self._context.send(ControlResponse(id_, self._auth.handle_reload(message)), sender)
            case control.AuthRevision() | control.AuthUpdate():
                self._auth.on_message(message, sender)
            case ControlResponse(id_, result):
                self._rpc.on_response(id_, result)
            case control.Stop(graceful, restart):
                self.restart = restart
                self.stop(graceful)
            case control.Register() if sender.node == self.id:
                self._on_register(sender, message)
            case control.GatewayListening(url) if actor:
                self.pool.update_record(actor, url=url)
            case control.ReplicaOpened(group) if actor:
                self._reconciler.on_replica_opened(actor, group)
            case control.ReplicaPersisted(group, peer):
                self._store.mark_started(group, peer)
            case control.HealthReport() if actor:
                self.pool.on_health_report(actor, message)
            case control.UsageReport() if actor:
                self._budget.on_report(sender, message)
            case control.ReplicaClosed(group) if actor:
                self._reconciler.on_replica_closed(actor, group)
            case control.ReplicaStays(group) if actor:
                self._reconciler.on_replica_stays(actor, group)

    # Starting and stopping.

    async def _start_and_tick(self) -> None:
        """Take over any surviving actors, publish this node, and then do the periodic checks."""
        founders = self.spec.founders
        if self.id in founders:
            # With its catalog lost, it must not found a rival to a meta group that it has left.
            meta = self.spec.replica_directory(META_GROUP, founders.index(self.id) + 1)
            if not self._store.lost or meta.exists():
                self._store.accept(catalog.founding_update(founders))
        self._discovery.on_catalog_changed(self.catalog)
        self.scope.spawn(self._store.run(self._context.in_thread, self._on_catalog_applied))
        await self.pool.wait_for_survivors()
        own = ActorRecord(
            self.transport.actor.mailbox, "node", os.getpid(), self.transport.endpoint
        )
        self._discovery.set_actor(own.id, own)
        self._discovery.set_mailbox(NODE_MAILBOX, own.id)
        self._started = True
        self.scope.spawn(self._sync_auth())
        _log.info("node %s has started, with %d actors", self.spec.name, len(self.pool.actors))
        while True:
            self._tick()
            await asyncio.sleep(min(limits.TICK_S, wire.NODE_HEARTBEAT_S))

    def _tick(self) -> None:
        self._disk.check()
        self._budget.tick()
        self._reconciler.tick()
        logs.rotate(Path(self.spec.data_dir))
        self._discovery.dial_missing()
        # A gateway whose node actor is down would learn of a reload from no one else.
        linked, gateways = {self.id, *self._discovery.peers}, self.transport.gateways()
        self._auth.announce(*(each for each in gateways if each.node not in linked))
        self._schedule_heartbeat()

    async def _stop(self, graceful: bool) -> None:
        _log.info("node %s is stopping", self.spec.name)
        await self.pool.stop_all(graceful)
        await self.transport.drain()
        self.scope.end()

    # The node's other actors.

    def _on_register(self, address: Address, message: control.Register) -> None:
        actor = self.pool.register(address, message)
        self._discovery.send_directory(address)
        self._budget.tell(address)
        self._reconciler.on_register(actor, message.replicas)
        if actor.kind == "gateway":
            self._send_gateway_state(address)
            # It may register so late that another gateway has been started in its place.
            gateways = sorted(self.pool.of_kind("gateway"), key=lambda each: not each.record.url)
            for surplus in gateways[self.pool.budget("gateway") :]:
                self.pool.stop(surplus, graceful=False)
        if self._stopping or actor.stopping:
            self.pool.stop(actor, graceful=False)

    async def _reap_if_dead(self, actor: ActorHandle) -> None:
        if await self.pool.has_died(actor):
            self.pool.reap(actor)
            self._reconciler.on_actor_died(actor)
            self.transport.schedule_flush()

    def _linked_actors(self) -> list[Address]:
        return [actor.address for actor in self.pool.actors.values() if actor.linked]

    def _own_gateways(self) -> list[Address]:
        return [gateway.address for gateway in self.pool.of_kind("gateway")]

    def _send_gateway_state(self, gateway: Address) -> None:
        """Send a gateway the auth config and the whole catalog."""
        self._context.send(self._auth.current, gateway)
        if self.catalog.revision >= 0:
            self._send_catalog(self.catalog.full_update(), gateway)

    def _send_catalog(self, update: catalog.CatalogUpdate, *gateways: Address) -> None:
        self._context.send(control.CatalogChanged(catalog.encode_catalog_update(update)), *gateways)

    # The auth config.

    async def _sync_auth(self) -> None:
        """Let gateways start once this node has any reload that it missed while it was down."""
        peers = self._discovery.peers.values()
        with suppress(TimeoutError):
            async with asyncio.timeout(limits.AUTH_SYNC_WAIT_S):
                while self._discovery.searching or not self._auth.is_level_with(peers):
                    await asyncio.sleep(limits.LOCK_RETRY_S)
        self._auth_synced = True
        self.transport.schedule_flush()

    def _on_auth_changed(self) -> None:
        self._context.send(self._auth.current, *self._own_gateways())
        others = [each for each in self.transport.gateways() if each.node != self.id]
        self._auth.announce(*self._discovery.peers.values(), *others)

    # Meta.

    def _meta_replicas(self) -> list[Address]:
        return [Address(node, META_GROUP) for node in self.transport.nodes_of(META_GROUP)]

    async def _handle_meta_request(self, request: control.MetaRequest, sender: Address) -> None:
        """Pass an operator's request to meta, so that it needs no gateway or login."""
        result = await self._rpc.request_meta(self._meta_replicas(), request.action, request.body)
        self._context.send(ControlResponse(request.id, result), sender)

    def _schedule_heartbeat(self) -> None:
        self._heartbeat_due = True
        self.transport.schedule_flush()

    def _send_heartbeat(self) -> None:
        """Send this node's info, catalog revision and load to every meta replica."""
        if self._store.durable:
            self._cleared_revision = self._reconciler.cleared_revision
        load = wire.NodeLoad(
            self._disk.full,
            self.pool.at_capacity,
            self.pool.unhealthy_replicas(),
            self._budget.limits,
            self._budget.used,
            self._budget.stream_bytes,
        )
        revision = self._store.accepted_revision
        data = msgpack.encode(
            wire.NodeHeartbeat(self._info, revision, self._cleared_revision, load)
        )
        sender = Address(self.id, NODE_MAILBOX)
        for replica in self._meta_replicas():
            self.transport.send(Envelope(replica, sender, Channel.MACHINE, data))

    def _on_catalog_applied(self, update: catalog.CatalogUpdate, groups: list[str]) -> None:
        self._send_catalog(update, *self._own_gateways())
        self._reconciler.mark_dirty(groups)
        if not self._identity.joined:
            self._identity = replace(self._identity, joined=True)
            self._context.in_thread(_try_to_save, Path(self.spec.data_dir), self._identity)
        if update.nodes:
            self._discovery.on_catalog_changed(self.catalog)
        self.transport.schedule_flush()

    # Status.

    async def status(self) -> NodeStatus:
        """Ask each of the node's actors for its status, and return them with the node's own."""
        actors = await asyncio.gather(*map(self._actor_status, self.pool.actors.values()))
        return replace(
            self._known_status(self._record),
            auth_revision=self._auth.current.revision,
            up=True,
            version=self._version,
            ready=self.ready,
            spares_ready=self.pool.spares_ready,
            at_capacity=self.pool.at_capacity,
            limits=self._budget.limits,
            used=self._budget.used,
            full=self._budget.full,
            url=next((gateway.record.url for gateway in self.pool.of_kind("gateway")), ""),
            actors=[ActorStatus(self.transport.actor.mailbox, "node", os.getpid()), *actors],
        )

    async def cluster_status(self) -> ClusterStatus:
        """Ask every known node for its status, and join the answers with the catalog."""
        records = self.transport.directory.nodes | {self.id: self._record}
        nodes = await asyncio.gather(*map(self._node_status, records.values()))
        return summarize(self.catalog, nodes)

    async def _actor_status(self, actor: ActorHandle) -> ActorStatus:
        record, timeout_s = actor.record, limits.STATUS_TIMEOUT_S
        status = await self._rpc.request(actor.address, StatusRequest, ActorStatus, timeout_s)
        return status or ActorStatus(record.id, record.kind, record.pid, unresponsive=True)

    async def _node_status(self, node: NodeRecord) -> NodeStatus:
        if node.id == self.id:
            return await self.status()
        peer, timeout_s = self._discovery.peers.get(node.id), 2 * limits.STATUS_TIMEOUT_S
        status = await self._rpc.request(peer, StatusRequest, NodeStatus, timeout_s)
        return status or self._known_status(node)

    def _known_status(self, node: NodeRecord) -> NodeStatus:
        """Return what can be said of a node without asking it."""
        listed = self.catalog.nodes.get(node.id)
        host, state = node.endpoint.host, listed.state if listed else None
        return NodeStatus(node.id, node.name, host, node.tags, state, incarnation=node.incarnation)

    async def _handle_status_request(self, request: StatusRequest, sender: Address) -> None:
        status = await self.cluster_status() if request.cluster else await self.status()
        self._context.send(ControlResponse(request.id, status), sender)

    async def _handle_host_request(self, request: StatusRequest, sender: Address) -> None:
        reports = await self._hosts.report(request.cluster)
        self._context.send(ControlResponse(request.id, reports), sender)

    async def _handle_client_status(self, request: ApiRequest, envelope: Envelope) -> None:
        """Answer a gateway that asks for the cluster's status, or its hosts', for a client."""
        wants_hosts = request.action == host_reporter.ACTION
        answer = await (self._hosts.report(cluster=True) if wants_hosts else self.cluster_status())
        data = msgpack.encode(ApiResponse(request.id, json.encode(answer)))
        self.transport.send(Envelope(envelope.sender, envelope.to, Channel.CLIENT, data))
