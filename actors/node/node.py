"""The node actor: one per data directory. It keeps the catalog, and runs the node's other actors.

No NATS message passes through it. If it dies the other actors carry on, and register with the next
node actor.
"""

import asyncio
import logging
import os
import secrets
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path

from msgspec import json, msgpack
from msgspec.structs import replace

from jetray.actors import control, logs
from jetray.actors.auth_reload import AuthReloader
from jetray.actors.control import Control
from jetray.actors.data_dir import identity
from jetray.actors.data_dir.bootstrap import LOOPBACK
from jetray.actors.data_dir.catalog_store import CatalogStore
from jetray.actors.files import DirectoryLocked, lock_directory, make_private_directory
from jetray.actors.limits import (
    AUTH_SYNC_WAIT_S,
    LOCK_RETRY_S,
    LOCK_WAIT_S,
    REGISTER_WAIT_S,
    STATUS_TIMEOUT_S,
    STOP_TIMEOUT_S,
    TICK_S,
)
from jetray.actors.node.actor_pool import ActorHandle, ActorPool
from jetray.actors.node.discovery import Discovery
from jetray.actors.node.meta_proxy import MetaProxy
from jetray.actors.node.reconciler import ReplicaReconciler
from jetray.actors.replica.state_machines import BATCH_USAGE_FILE
from jetray.actors.rpc import ControlRpc
from jetray.actors.spec import Launcher, NodeSpec
from jetray.actors.status import ActorStatus, ClusterStatus, NodeStatus, summarize
from jetray.actors.task_scope import TaskScope
from jetray.link import directory
from jetray.link.directory import ActorRecord, Endpoint, NodeRecord
from jetray.link.transport import LinkTransport
from jetray.meta import wire
from jetray.meta.catalog.catalog import (
    CatalogUpdate,
    NodeInfo,
    encode_catalog_update,
    founding_update,
)
from jetray.wire import gateway
from jetray.wire.envelope import META_GROUP, NODE_MAILBOX, Address, Channel, Envelope

_log = logging.getLogger(__name__)


async def run_node(
    spec: NodeSpec, launcher: Launcher, started: Callable[["Node"], None] = lambda _: None
) -> bool:
    """Lock the data directory and run a node actor. Returns whether it should be restarted.

    Cancelling this coroutine acts as a crash.
    """
    data = Path(spec.data_dir)
    async with AsyncExitStack() as stack:
        for directory_path in data, data / "replicas", Path(spec.run_dir):
            make_private_directory(directory_path)
        stack.callback(os.close, await _lock(data))
        own = identity.load_or_create(data, spec.credentials.cluster)
        own = replace(own, incarnation=own.incarnation + 1)
        _try_to_save(data, own)
        node = Node(spec, own, launcher, stack.enter_context(ThreadPoolExecutor(1, "jetray-node")))
        started(node)
        await node.run()
    return node.restart


def _try_to_save(data: Path, own: identity.NodeIdentity) -> None:
    try:
        identity.save(data, own)
    except OSError as error:  # a full disk must still serve reads and deletes
        _log.error("cannot write to %s: %s", data, error)


async def _lock(data: Path) -> int:
    for _ in range(int(LOCK_WAIT_S / LOCK_RETRY_S)):
        with suppress(DirectoryLocked):
            return lock_directory(data)
        await asyncio.sleep(LOCK_RETRY_S)
    return lock_directory(data)


class Node:
    """Joins the node's catalog, actor pool, reconciler and discovery, and reports to meta."""

    def __init__(
        self,
        spec: NodeSpec,
        own: identity.NodeIdentity,
        launcher: Launcher,
        thread: ThreadPoolExecutor,
    ) -> None:
        self.spec = spec
        self.id = own.id
        self._identity = own
        self.scope = life = TaskScope(self)
        address = Address(own.id, "N" + secrets.token_hex(5))
        self.transport = transport = LinkTransport(
            address, spec.credentials, life, spec.config.link
        )
        self.catalog_store = CatalogStore(own.id, Path(spec.data_dir), own.joined)
        self.catalog = self.catalog_store.catalog
        endpoint = Endpoint(spec.link_host, spec.link_port)
        self._record = NodeRecord(own.id, spec.name, own.incarnation, spec.tags, endpoint)
        # A port on loopback lasts one run, and may be anyone's in the next.
        contact = msgpack.encode(Endpoint() if spec.link_host == LOOPBACK else endpoint)
        self._info = NodeInfo(own.id, spec.name, spec.tags, spec.zone, contact)
        self._in_thread = partial(asyncio.get_running_loop().run_in_executor, thread)
        self._auth = AuthReloader(spec, transport, self._on_auth_changed)
        self._discovery = discovery = Discovery(
            transport, life, self._record, spec.seeds, self._linked_actors, self._auth.announce
        )
        self.pool = ActorPool(spec, transport, launcher, discovery.set_actor)
        self._reconciler = ReplicaReconciler(
            spec,
            transport,
            life,
            self.catalog_store,
            self.pool,
            self._in_thread,
            discovery.set_box,
            self._schedule_hello,
        )
        self._rpc = ControlRpc(transport)
        self._meta_proxy = MetaProxy(transport)
        self._meta_actors: list[Address | None] = []
        self._hello_due = False
        self._disk_full = False
        self._cleared_revision = -1
        self._pool_changed = asyncio.Event()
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
        if not self._stopping:
            self._stopping = True
            self.scope.spawn(self._stop(graceful))

    @property
    def ready(self) -> bool:
        """Whether meta lists this node, its gateways listen, and all its replicas run."""
        gateways = self.pool.of_kind("gateway")
        return (
            self._started
            and not self._stopping
            and self.id in self.catalog.nodes
            and not self.pool.vacancies("gateway")
            and all(handle.record.url for handle in gateways)
            and self._reconciler.all_open
        )

    # Events.

    def deliver(self, envelope: Envelope) -> None:
        if envelope.channel == Channel.CONTROL:
            self._on_control(control.decode(envelope), envelope.sender)
        elif envelope.channel == Channel.MACHINE:
            update = wire.decode_to_node(envelope.data)
            if (
                not self.catalog_store.accept(update)
                and update.revision > self.catalog_store.accepted_revision
            ):
                self._schedule_hello()
        elif envelope.channel == Channel.CLIENT:
            message = msgpack.decode(envelope.data, type=gateway.ToReplica | gateway.ToGateway)
            if isinstance(message, gateway.ApiRequest):
                self.scope.spawn(self._handle_client_status(message, envelope))
            elif isinstance(message, gateway.ApiResponse):
                self._meta_proxy.on_response(message)

    def on_link_changed(self, actor: Address, up: bool) -> None:
        self._discovery.link_changed(actor, up)
        if up:
            self._hello_due |= actor in self._meta_actors
            return
        self._rpc.on_link_down(actor)
        self._auth.compared.discard(actor)
        handle = self.pool.actors.get(actor.mailbox)
        if handle is not None and handle.linked:
            handle.linked = False
            self.scope.spawn(self._check_alive(handle))

    def on_directory_changed(self) -> None:
        metas = [self.transport.locate(address) for address in self._meta_boxes()]
        if metas != self._meta_actors:
            self._meta_actors = metas
            self._schedule_hello()

    def flush(self) -> None:
        if not self._started:
            return
        if not self._stopping:
            while self._auth_synced and (gateway := self.pool.assign_spare("gateway")):
                self._send_gateway_state(gateway)
                control.send(self.transport, control.BecomeGateway(), gateway.address)
            self.pool.scale(self.pool.vacancies("gateway") + self._reconciler.reconcile())
        self._discovery.publish()
        if self._hello_due and not self._stopping:
            self._hello_due = False
            self._send_hello()

    def _on_control(self, message: Control, sender: Address) -> None:
        handle = self.pool.actors.get(sender.mailbox)
        match message:
            case directory.DirectoryUpdate():
                self._discovery.on_update(message, sender)
            case control.NodeList(nodes):
                self._discovery.add_nodes(nodes)
            case control.StatusRequest():
                self.scope.spawn(self._handle_status_request(message, sender))
            case control.MetaRequest():
                self.scope.spawn(self._handle_meta_request(message, sender))
            case control.ReloadRequest(number):
                answer = self._auth.handle_reload(message)
                control.send(self.transport, control.ControlResponse(number, answer), sender)
            case control.AuthRevision() | control.AuthUpdate():
                self._auth.on_message(message, sender)
            case control.ControlResponse():
                self._rpc.on_response(message)
            case control.Stop(graceful, again):
                self.restart = again
                self.stop(graceful)
            case control.Register() if sender.node == self.id:
                self._on_register(sender, message)
            case control.GatewayListening(url) if handle:
                self.pool.update_record(handle, url=url)
            case control.ReplicaOpened(group) if handle:
                self._reconciler.on_replica_opened(handle, group)
            case control.ReplicaReady(group, peer):
                self.catalog_store.mark_started(group, peer)
            case control.HealthReport(groups) if handle:
                handle.health = groups
            case control.ReplicaClosed(group) if handle:
                self._reconciler.on_replica_closed(handle, group)

    # Its actors.

    async def _start_and_tick(self) -> None:
        """Take over any surviving actors, publish this node, and then do the periodic checks."""
        founders = self.spec.founders
        if self.id in founders:
            # With its catalog lost, it must not found a rival to a meta group that it has left.
            meta = self.spec.replica_directory(META_GROUP, founders.index(self.id) + 1)
            if not self.catalog_store.lost or meta.exists():
                self.catalog_store.accept(founding_update(founders))
        self._discover_catalog_nodes()
        self.scope.spawn(self.catalog_store.run(self._in_thread, self._on_catalog_applied))
        await self._wait_for_survivors()
        if not self.pool.actors:
            Path(self.spec.run_dir, BATCH_USAGE_FILE).unlink(missing_ok=True)
        actor = self.transport.actor.mailbox
        self._discovery.set_actor(
            actor, ActorRecord(actor, "node", os.getpid(), self.transport.endpoint)
        )
        self._discovery.set_box(NODE_MAILBOX, actor)
        self._started = True
        self.scope.spawn(self._sync_auth())
        _log.info("node %s has started, with %d actors", self.spec.name, len(self.pool.actors))
        while True:
            reserve_bytes = self.spec.config.replica.store.reserve_bytes
            try:
                self._disk_full = shutil.disk_usage(self.spec.data_dir).free < reserve_bytes
            except OSError:  # a failed disk has no room either
                self._disk_full = True
            logs.rotate(Path(self.spec.data_dir))
            self._discovery.dial_missing()
            # A gateway whose node actor is down hears of a reload from no one else.
            linked, gateways = {self.id, *self._discovery.peers}, self.transport.gateways()
            self._auth.announce(*(each for each in gateways if each.node not in linked))
            self._schedule_hello()
            await asyncio.sleep(min(TICK_S, wire.NODE_HEARTBEAT_S))

    async def _wait_for_survivors(self) -> None:
        """Wait for the actors that outlived the last node actor to register what they host."""

        async def wait_for(path: Path) -> None:
            if await self._is_alive(path):
                while path.stem not in self.pool.actors:
                    await self._wait_for_pool_change()

        paths = set(Path(self.spec.run_dir).glob("*.sock")) - {self.spec.node_socket}
        with suppress(TimeoutError):
            async with asyncio.timeout(REGISTER_WAIT_S):
                await asyncio.gather(*map(wait_for, paths))

    async def _is_alive(self, path: Path) -> bool:
        """Whether an actor of this node listens at a socket. A dead actor's socket is removed."""
        try:
            return (await self.transport.connect(Endpoint(path=str(path)))).node == self.id
        except TimeoutError:
            return True  # paused or busy, and still holding its locks
        except OSError:
            path.unlink(missing_ok=True)
            return False

    async def _check_alive(self, handle: ActorHandle) -> None:
        """Probe an actor whose link broke, until it registers again or is found to be dead."""
        while not handle.linked:
            if not await self._is_alive(self.spec.actor_socket(handle.address.mailbox)):
                if self.pool.actors.get(handle.address.mailbox) is handle:
                    self._reconciler.unplace_all(handle)
                    self.pool.reap(handle)
                    self._pool_changed.set()
                    self.transport.schedule_flush()
                return
            await asyncio.sleep(LOCK_RETRY_S)

    async def _wait_for_pool_change(self) -> None:
        self._pool_changed.clear()
        await self._pool_changed.wait()

    def _on_register(self, address: Address, here: control.Register) -> None:
        handle = self.pool.register(address, here)
        self._discovery.send_directory(address)
        self._reconciler.on_register(handle, here.replicas)
        if handle.kind == "gateway":
            self._send_gateway_state(handle)
            # It may report so late that another has been hired in its place.
            gateways = sorted(self.pool.of_kind("gateway"), key=lambda each: not each.record.url)
            for surplus in gateways[self.pool.budget("gateway") :]:
                self.pool.stop(surplus, graceful=False)
        if self._stopping or handle.stopping:
            self.pool.stop(handle, graceful=False)
        self._pool_changed.set()

    def _linked_actors(self) -> list[Address]:
        return [handle.address for handle in self.pool.actors.values() if handle.linked]

    def _send_gateway_state(self, handle: ActorHandle) -> None:
        control.send(self.transport, self._auth.current, handle.address)
        if self.catalog.revision >= 0:
            news = control.CatalogChanged(encode_catalog_update(self.catalog.full_update()))
            control.send(self.transport, news, handle.address)

    async def _stop(self, graceful: bool) -> None:
        """Stop the actors: gateways first, while the replicas can still answer their clients."""
        _log.info("node %s is stopping", self.spec.name)
        limits = self.spec.config.actors
        timeout_s = STOP_TIMEOUT_S + graceful * (
            limits.lame_duck_grace_s + limits.lame_duck_spread_s
        )
        for kinds in [{"gateway"}, {"consumer"}, {"stream", "meta", "spare"}]:
            handles = self.pool.actors
            for handle in [each for each in handles.values() if each.kind in kinds]:
                self.pool.stop(handle, graceful)
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    while any(handle.kind in kinds for handle in handles.values()):
                        await self._wait_for_pool_change()
        await self.transport.drain()
        self.scope.end()

    # Logins.

    async def _sync_auth(self) -> None:
        """Let gateways start once this node has any reload that it missed while it was down."""
        discovery = self._discovery
        with suppress(TimeoutError):
            async with asyncio.timeout(AUTH_SYNC_WAIT_S):
                while discovery.searching or not self._auth.compared.issuperset(
                    discovery.peers.values()
                ):
                    await asyncio.sleep(LOCK_RETRY_S)
        self._auth_synced = True
        self.transport.schedule_flush()

    def _on_auth_changed(self) -> None:
        own = [handle.address for handle in self.pool.of_kind("gateway")]
        control.send(self.transport, self._auth.current, *own)
        others = [each for each in self.transport.gateways() if each.node != self.id]
        self._auth.announce(*self._discovery.peers.values(), *others)

    # Meta.

    def _meta_boxes(self) -> list[Address]:
        return [Address(node, META_GROUP) for node in self.transport.nodes_of(META_GROUP)]

    async def _handle_meta_request(self, ask: control.MetaRequest, sender: Address) -> None:
        answer = await self._meta_proxy.request(self._meta_boxes(), ask.action, ask.body)
        control.send(self.transport, control.ControlResponse(ask.id, answer), sender)

    def _schedule_hello(self) -> None:
        self._hello_due = True
        self.transport.schedule_flush()

    def _send_hello(self) -> None:
        """Send this node's info, catalog revision and load to every meta replica."""
        if self.catalog_store.durable:
            self._cleared_revision = self._reconciler.cleared_revision
        handles = self.pool.actors.values()
        troubles = {group: each for handle in handles for group, each in handle.health.items()}
        load = wire.NodeLoad(self._disk_full, self.pool.at_capacity, troubles)
        data = msgpack.encode(
            wire.NodeHeartbeat(
                self._info, self.catalog_store.accepted_revision, self._cleared_revision, load
            )
        )
        for address in self._meta_boxes():
            self.transport.send(
                Envelope(address, Address(self.id, NODE_MAILBOX), Channel.MACHINE, data)
            )

    def _on_catalog_applied(self, update: CatalogUpdate, groups: list[str]) -> None:
        gateways = [handle.address for handle in self.pool.of_kind("gateway")]
        control.send(
            self.transport, control.CatalogChanged(encode_catalog_update(update)), *gateways
        )
        self._reconciler.mark_dirty(groups)
        if not self._identity.joined:
            self._identity = replace(self._identity, joined=True)
            self._in_thread(_try_to_save, Path(self.spec.data_dir), self._identity)
        if update.nodes:
            self._discover_catalog_nodes()
        self.transport.schedule_flush()

    def _discover_catalog_nodes(self) -> None:
        nodes = self.catalog.nodes
        self._discovery.removed = {
            node for node, record in nodes.items() if record.state == "removed"
        }
        self._discovery.add_nodes(
            NodeRecord(
                info.id, info.name, 0, info.tags, msgpack.decode(info.contact, type=Endpoint)
            )
            for info in (record.info for record in nodes.values())
        )

    # Status.

    async def status(self) -> NodeStatus:
        async def ask(handle: ActorHandle) -> ActorStatus:
            record = handle.record
            status = await self._rpc.request_status(handle.address, ActorStatus, STATUS_TIMEOUT_S)
            return status or ActorStatus(record.id, record.kind, record.pid, unresponsive=True)

        actors = await asyncio.gather(*map(ask, self.pool.actors.values()))
        return replace(
            self._known_status(self._record),
            auth_revision=self._auth.current.revision,
            up=True,
            ready=self.ready,
            spares_ready=self.pool.spares_ready,
            at_capacity=self.pool.at_capacity,
            url=next((handle.record.url for handle in self.pool.of_kind("gateway")), ""),
            actors=[ActorStatus(self.transport.actor.mailbox, "node", os.getpid()), *actors],
        )

    async def cluster_status(self) -> ClusterStatus:
        async def ask(record: NodeRecord) -> NodeStatus:
            if record.id == self.id:
                return await self.status()
            peer = self._discovery.peers.get(record.id)
            status = (
                await self._rpc.request_status(peer, NodeStatus, 2 * STATUS_TIMEOUT_S)
                if peer
                else None
            )
            return status or self._known_status(record)

        records = self.transport.directory.nodes | {self.id: self._record}
        nodes = await asyncio.gather(*map(ask, records.values()))
        return summarize(self.catalog, nodes)

    def _known_status(self, record: NodeRecord) -> NodeStatus:
        """Return what can be said of a node without asking it."""
        listed = self.catalog.nodes.get(record.id)
        state = listed.state if listed else None
        host = record.endpoint.host
        return NodeStatus(
            record.id, record.name, host, record.tags, state, incarnation=record.incarnation
        )

    async def _handle_status_request(self, ask: control.StatusRequest, sender: Address) -> None:
        status = await self.cluster_status() if ask.cluster else await self.status()
        control.send(self.transport, control.ControlResponse(ask.id, status), sender)

    async def _handle_client_status(self, request: gateway.ApiRequest, envelope: Envelope) -> None:
        response = gateway.ApiResponse(request.id, json.encode(await self.cluster_status()))
        self.transport.send(
            Envelope(envelope.sender, envelope.to, Channel.CLIENT, msgpack.encode(response))
        )
