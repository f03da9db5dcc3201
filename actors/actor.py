"""Every actor but the node actor. It starts as a spare, and becomes what its node needs.

Starting a process takes a second, and giving a running one a job takes a letter. So one class
serves as the gateway, meta, stream and consumer actor, and a spare can stand in for any of them.
"""

import asyncio
import errno
import logging
import os
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from importlib import import_module
from time import monotonic

from jetray.actors import control
from jetray.actors.control import Control
from jetray.actors.life import Life
from jetray.actors.limits import ATTACH_RETRY_MAX_S, ATTACH_RETRY_S, TICK_S
from jetray.actors.reloading import reconcile
from jetray.actors.replicas import Replicas
from jetray.actors.spec import ActorSpec
from jetray.actors.status import ActorStatus
from jetray.actors.syncer import Syncer
from jetray.gateway.account_tokens import SigningKey
from jetray.gateway.api.dispatch import Dispatch
from jetray.gateway.desk import Desk
from jetray.gateway.gateway import Gateway
from jetray.gateway.settings import Settings
from jetray.link.directory import ActorKind, ActorRecord, Endpoint, Update
from jetray.link.post import LinkPost
from jetray.meta.catalog import Catalog, decode_update
from jetray.meta.letters import Trouble
from jetray.protocol.cluster_api import CLUSTER_NAME
from jetray.protocol.histogram import Histogram
from jetray.protocol.letters import Address, Channel, Letter

_log = logging.getLogger(__name__)
_CONTROL = Channel.CONTROL


class Actor:
    def __init__(
        self, spec: ActorSpec, syncer: Syncer, became: Callable[[ActorKind], None] = lambda _: None
    ) -> None:
        self.spec = spec
        self.life = Life(self)
        node = spec.node
        address = Address(spec.node_id, spec.id)
        self.post = LinkPost(address, node.credentials, self.life, node.config.link)
        self.replicas = Replicas(node, self.post, self.life, syncer, self._report)
        self.gateway: Gateway | None = None
        self._role: Replicas | Gateway = self.replicas
        self._catalog = Catalog()
        self._logins = control.Admit(node.config.admission, node.logins_revision)
        self._applied_revision = 0  # of the logins, by the gateway
        self.api: Dispatch | None = None
        self._url = ""
        self._monitor_url = ""
        self._became = became
        self._node_actor: Address | None = None
        self._stopping = False
        self._loop_delay = Histogram()

    @property
    def kind(self) -> ActorKind:
        return "gateway" if self.gateway else self.replicas.kind

    async def run(self) -> None:
        """Returns when told to stop. Cancelling it is a crash."""
        node = self.spec.node
        try:
            await self.post.listen(node.link_host, 0, str(node.actor_socket(self.spec.id)))
            self.life.spawn(self._attach())
            self.life.spawn(self._watch_replicas())
            await self.life.wait()
        finally:
            self.life.end()
            self.post.close()
            self.replicas.close()
            if self.gateway is not None:
                await self.gateway.close()

    def deliver(self, letter: Letter) -> None:
        if letter.channel is _CONTROL:
            self._obey(control.read(letter), letter.sender)
        elif self.gateway is None or letter.channel is not Channel.PULSE:
            self._role.deliver(letter)

    def link_changed(self, actor: Address, up: bool) -> None:
        if actor == self._node_actor and not up:
            self._node_actor = None
            self.life.spawn(self._attach())
        self._role.link_changed(actor, up)

    def directory_changed(self) -> None:
        self._role.directory_changed()

    def flush(self) -> None:
        if self.gateway is None:
            self.replicas.flush()

    async def _attach(self) -> None:
        """Report to the node actor, or to the next one. Until then, go on with what is known."""
        endpoint, pause_s = Endpoint(path=str(self.spec.node.node_socket)), ATTACH_RETRY_S
        while True:
            with suppress(OSError):
                actor = await self.post.meet(endpoint)
                if actor.node != self.spec.node_id:
                    _log.warning("ending, since another node has taken this one's place")
                    self.life.end()
                    return
                if self.post.is_up(actor):
                    break
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, ATTACH_RETRY_MAX_S)
        self._node_actor = actor
        record = ActorRecord(self.spec.id, self.kind, os.getpid(), self.post.endpoint, self._url)
        self._report(control.Here(record, self.replicas.holdings, self.replicas.machines.row))

    async def _watch_replicas(self) -> None:
        told: tuple[Address | None, dict[str, Trouble]] = (None, {})
        while True:
            due_s = monotonic() + TICK_S
            await asyncio.sleep(TICK_S)
            self._loop_delay.observe(max(0, monotonic() - due_s))
            troubles = self.replicas.troubles()
            if told != (self._node_actor, troubles):
                for group, trouble in troubles.items():
                    if trouble.problem not in ("", told[1].get(group, Trouble(0)).problem):
                        _log.error("the replica %s: %s", group, trouble.problem)
                told = self._node_actor, troubles
                self._report(control.Troubles(troubles))

    def _report(self, message: Control) -> None:
        if self._node_actor is not None:
            control.tell(self.post, message, self._node_actor)

    def _obey(self, message: Control, sender: Address) -> None:
        kind = self.kind
        match message:
            case Update():
                self.post.update(message)
            case control.Forget(node):
                self.post.forget(node)
            case control.CatalogNews(update):
                self._catalog.apply(decode_update(update))
            case control.Ask(number):
                control.tell(self.post, control.Answer(number, self._status()), sender)
            case control.HasLogins():
                reconcile(self.post, self._logins, message, sender)
            case control.Admit():
                self._take_logins(message, sender)
            case _ if self._stopping or sender != self._node_actor:
                pass  # what it asked for is asked again when this actor reports
            case control.Serve() if self.gateway is None:
                self._serve()
            case control.Open():
                self.replicas.open(message)
            case control.Assign(assignment):
                self.replicas.assign(assignment)
            case control.Close(group):
                self.replicas.remove(group)
            case control.Stop(gently):
                self._stopping = True
                self.life.spawn(self._stop(gently))
        if self.kind != kind:
            self._became(self.kind)

    def _serve(self) -> None:
        node = self.spec.node
        settings = Settings(
            name=node.name,
            host=node.client_host,
            port=node.client_port,
            advertise=node.advertise,
            cluster=CLUSTER_NAME,
            admission=self._logins.admission,
            limits=node.config.gateway,
            account_tokens=SigningKey(node.credentials.secret),
        )
        self._role = self.gateway = Gateway(self.post.actor, self.post, settings, self._dispatch)
        self._applied_revision = self._logins.revision
        self.life.spawn(self._listen(self.gateway))

    def _dispatch(self, desk: Desk) -> Dispatch:
        self.api = Dispatch(desk, self._catalog, self.spec.node.data)
        return self.api

    async def _listen(self, gateway: Gateway) -> None:
        node = self.spec.node
        family = socket.AF_INET6 if ":" in node.client_host else socket.AF_INET
        await gateway.start(await self._bind(family))
        async with AsyncExitStack() as serving:
            if offset := node.config.monitor_port_offset:
                await self._monitor(serving, family, node.client_port + offset)
            self._url = gateway.url
            self._report(control.Listening(self._url))
            await asyncio.Future()  # until this actor ends

    async def _bind(self, family: socket.AddressFamily) -> socket.socket:
        """The port may be held by a gateway that is dying, or that its node has not heard from."""
        node, told = self.spec.node, False
        address, shared = (node.client_host, node.client_port), node.config.actors.gateways > 1
        while True:
            try:
                return socket.create_server(address, family=family, reuse_port=shared)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            if not told:
                _log.warning("this gateway waits for port %d, which is in use", node.client_port)
                told = True
            await asyncio.sleep(ATTACH_RETRY_S)

    async def _monitor(
        self, serving: AsyncExitStack, family: socket.AddressFamily, port: int
    ) -> None:
        """Of a node's gateways, the first to bind the port serves it."""
        assert self.api is not None
        try:
            sock = socket.create_server((self.spec.node.client_host, port), family=family)
        except (OSError, OverflowError) as error:
            _log.warning("this gateway serves no monitoring on port %d: %s", port, error)
            return
        serving.enter_context(sock)
        # Its libraries are slow to import, and no other actor needs them.
        http = await asyncio.to_thread(import_module, "jetray.gateway.monitor.http")
        monitor = http.Monitor(self.api.readings)
        serving.push_async_callback(monitor.close)
        self._monitor_url = await monitor.serve(sock)

    def _take_logins(self, logins: control.Admit, sender: Address) -> None:
        """From any node actor, since this node's may be down."""
        if logins.revision < self._logins.revision:
            control.tell(self.post, self._logins, sender)
        elif logins.revision > self._logins.revision:
            self._logins = logins
            if self.gateway is not None:
                self.life.spawn(self._reload(self.gateway))

    async def _reload(self, gateway: Gateway) -> None:
        logins = self._logins
        try:
            await gateway.reload(logins.admission)
            self._applied_revision = logins.revision
        except ValueError as error:
            _log.error("the gateway takes the new users, but keeps its old certificates: %s", error)
            gateway.reload_users(logins.admission)

    async def _stop(self, gently: bool) -> None:
        limits = self.spec.node.config.actors
        if gently and self.gateway is not None:
            await self.gateway.lame_duck(limits.lame_duck_grace_s, limits.lame_duck_spread_s)
        elif gently:
            await self.replicas.hand_over()
        self.replicas.shut_down()
        await self.post.drain()
        self.life.end()

    def _status(self) -> ActorStatus:
        gateway = self.gateway.status() if self.gateway and self._url else None
        host = self.replicas.host
        timings = {"loop_delay": self._loop_delay, **host.timings}
        status = ActorStatus(self.spec.id, self.kind, os.getpid(), host.status(), gateway, timings)
        status.monitor_url, status.logins_revision = self._monitor_url, self._applied_revision
        return status
