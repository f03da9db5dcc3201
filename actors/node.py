"""The node actor: one per data directory. It keeps the catalog, and runs the node's other actors.

No message passes through it. If it dies they carry on, and the next one takes them over.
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

from jetray.actors import control, identity, logs
from jetray.actors.asking import Asking
from jetray.actors.control import Control
from jetray.actors.files import Locked, lock_directory, make_private_directory
from jetray.actors.keeper import Keeper
from jetray.actors.layout import LOOPBACK
from jetray.actors.life import Life
from jetray.actors.limits import (
    ADOPT_S,
    LOCK_RETRY_S,
    LOCK_WAIT_S,
    LOGINS_WAIT_S,
    STATUS_S,
    STOP_S,
    TICK_S,
)
from jetray.actors.machines import TALLY_FILE
from jetray.actors.mesh import Mesh
from jetray.actors.records import Records
from jetray.actors.relay import Relay
from jetray.actors.reloading import Reloading
from jetray.actors.spec import Launcher, NodeSpec
from jetray.actors.staff import Member, Staff
from jetray.actors.status import ActorStatus, ClusterStatus, NodeStatus, summarize
from jetray.link import directory
from jetray.link.directory import ActorRecord, Endpoint, NodeRecord
from jetray.link.post import LinkPost
from jetray.meta import letters
from jetray.meta.catalog import NodeInfo, Update, encode_update, founding_update
from jetray.protocol import traffic
from jetray.protocol.letters import META_GROUP, NODE_BOX, Address, Channel, Letter

_log = logging.getLogger(__name__)


async def run_node(
    spec: NodeSpec, launcher: Launcher, started: Callable[["Node"], None] = lambda _: None
) -> bool:
    """Runs until told to stop, and says whether to start again. Cancelling it is a crash."""
    data = Path(spec.data)
    async with AsyncExitStack() as stack:
        for directory_path in data, data / "replicas", Path(spec.run):
            make_private_directory(directory_path)
        stack.callback(os.close, await _lock(data))
        own = identity.establish(data, spec.credentials.cluster)
        own = replace(own, life=own.life + 1)
        _try_to_save(data, own)
        node = Node(spec, own, launcher, stack.enter_context(ThreadPoolExecutor(1, "jetray-node")))
        started(node)
        await node.run()
    return node.again


def _try_to_save(data: Path, own: identity.Identity) -> None:
    try:
        identity.save(data, own)
    except OSError as error:  # a full disk must still serve reads and deletes
        _log.error("cannot write to %s: %s", data, error)


async def _lock(data: Path) -> int:
    for _ in range(int(LOCK_WAIT_S / LOCK_RETRY_S)):
        with suppress(Locked):
            return lock_directory(data)
        await asyncio.sleep(LOCK_RETRY_S)
    return lock_directory(data)


class Node:
    def __init__(
        self, spec: NodeSpec, own: identity.Identity, launcher: Launcher, thread: ThreadPoolExecutor
    ) -> None:
        self.spec = spec
        self.id = own.id
        self._identity = own
        self.life = life = Life(self)
        address = Address(own.id, "N" + secrets.token_hex(5))
        self.post = post = LinkPost(address, spec.credentials, life, spec.config.link)
        self.records = Records(own.id, Path(spec.data), own.joined)
        self.catalog = self.records.catalog
        endpoint = Endpoint(spec.link_host, spec.link_port)
        self._record = NodeRecord(own.id, spec.name, own.life, spec.tags, endpoint)
        # A port on loopback lasts one run, and may be anyone's in the next.
        contact = msgpack.encode(Endpoint() if spec.link_host == LOOPBACK else endpoint)
        self._info = NodeInfo(own.id, spec.name, spec.tags, spec.zone, contact)
        self._off_loop = partial(asyncio.get_running_loop().run_in_executor, thread)
        self._reloading = Reloading(spec, post, self._spread_logins)
        self._mesh = mesh = Mesh(
            post, life, self._record, spec.seeds, self._attached, self._reloading.announce
        )
        self.staff = Staff(spec, post, launcher, mesh.set_actor)
        self._keeper = Keeper(
            spec, post, life, self.records, self.staff, self._off_loop, mesh.set_box, self._greet
        )
        self._asking = Asking(post)
        self._relay = Relay(post)
        self._metas: list[Address | None] = []
        self._hello_due = False
        self._full = False
        self._cleared = -1
        self._staff_changed = asyncio.Event()
        self._working = False
        self._logins_compared = False
        self._stopping = False
        self.again = False

    async def run(self) -> None:
        spec = self.spec
        try:
            spec.node_socket.unlink(missing_ok=True)
            await self.post.listen(spec.link_host, spec.link_port, str(spec.node_socket))
            self.life.spawn(self._work())
            await self.life.wait()
        finally:
            self.life.end()
            self.post.close()

    def stop(self, gently: bool) -> None:
        if not self._stopping:
            self._stopping = True
            self.life.spawn(self._stop(gently))

    @property
    def ready(self) -> bool:
        gateways = self.staff.of("gateway")
        return (
            self._working
            and not self._stopping
            and self.id in self.catalog.nodes
            and not self.staff.vacancies("gateway")
            and all(member.record.url for member in gateways)
            and self._keeper.settled
        )

    # Events.

    def deliver(self, letter: Letter) -> None:
        if letter.channel == Channel.CONTROL:
            self._handle(control.read(letter), letter.sender)
        elif letter.channel == Channel.MACHINE:
            update = letters.decode_to_node(letter.data)
            if not self.records.accept(update) and update.revision > self.records.accepted:
                self._greet()
        elif letter.channel == Channel.TRAFFIC:
            message = msgpack.decode(letter.data, type=traffic.ToReplica | traffic.ToGateway)
            if isinstance(message, traffic.Request):
                self.life.spawn(self._answer_client(message, letter))
            elif isinstance(message, traffic.Response):
                self._relay.answered(message)

    def link_changed(self, actor: Address, up: bool) -> None:
        self._mesh.link_changed(actor, up)
        if up:
            self._hello_due |= actor in self._metas
            return
        self._asking.link_lost(actor)
        self._reloading.compared.discard(actor)
        member = self.staff.members.get(actor.box)
        if member is not None and member.attached:
            member.attached = False
            self.life.spawn(self._look_for(member))

    def directory_changed(self) -> None:
        metas = [self.post.locate(address) for address in self._meta_boxes()]
        if metas != self._metas:
            self._metas = metas
            self._greet()

    def flush(self) -> None:
        if not self._working:
            return
        if not self._stopping:
            while self._logins_compared and (gateway := self.staff.hire("gateway")):
                self._brief_gateway(gateway)
                control.tell(self.post, control.Serve(), gateway.address)
            self.staff.recruit(self.staff.vacancies("gateway") + self._keeper.step())
        self._mesh.publish()
        if self._hello_due and not self._stopping:
            self._hello_due = False
            self._say_hello()

    def _handle(self, message: Control, sender: Address) -> None:
        member = self.staff.members.get(sender.box)
        match message:
            case directory.Update():
                self._mesh.hear(message, sender)
            case control.Known(nodes):
                self._mesh.learn(nodes)
            case control.Ask():
                self.life.spawn(self._answer(message, sender))
            case control.AskMeta():
                self.life.spawn(self._ask_meta(message, sender))
            case control.Reload(number):
                answer = self._reloading.take(message)
                control.tell(self.post, control.Answer(number, answer), sender)
            case control.HasLogins() | control.Admit():
                self._reloading.hear(message, sender)
            case control.Answer():
                self._asking.answered(message)
            case control.Stop(gently, again):
                self.again = again
                self.stop(gently)
            case control.Here() if sender.node == self.id:
                self._welcome(sender, message)
            case control.Listening(url) if member:
                self.staff.change(member, url=url)
            case control.Opened(group) if member:
                self._keeper.opened(member, group)
            case control.Ready(group, peer):
                self.records.mark_started(group, peer)
            case control.Troubles(groups) if member:
                member.troubles = groups
            case control.Closed(group) if member:
                self._keeper.closed(member, group)

    # Its actors.

    async def _work(self) -> None:
        founders = self.spec.founders
        if self.id in founders:
            # With its catalog lost, it must not found a rival to a meta group that it has left.
            meta = self.spec.replica_directory(META_GROUP, founders.index(self.id) + 1)
            if not self.records.lost or meta.exists():
                self.records.accept(founding_update(founders))
        self._read_nodes()
        self.life.spawn(self.records.keep(self._off_loop, self._applied))
        await self._adopt()
        if not self.staff.members:
            Path(self.spec.run, TALLY_FILE).unlink(missing_ok=True)
        actor = self.post.actor.box
        self._mesh.set_actor(actor, ActorRecord(actor, "node", os.getpid(), self.post.endpoint))
        self._mesh.set_box(NODE_BOX, actor)
        self._working = True
        self.life.spawn(self._compare_logins())
        _log.info("node %s has started, with %d actors", self.spec.name, len(self.staff.members))
        while True:
            reserve_bytes = self.spec.config.replica.store.reserve_bytes
            try:
                self._full = shutil.disk_usage(self.spec.data).free < reserve_bytes
            except OSError:  # a failed disk has no room either
                self._full = True
            logs.rotate(Path(self.spec.data))
            self._mesh.seek()
            # A gateway whose node actor is down hears of a reload from no one else.
            linked, gateways = {self.id, *self._mesh.peers}, self.post.gateways()
            self._reloading.announce(*(each for each in gateways if each.node not in linked))
            self._greet()
            await asyncio.sleep(min(TICK_S, letters.HELLO_S))

    async def _adopt(self) -> None:
        """Wait for the actors that outlived the last node actor to say what they hold."""

        async def wait_for(path: Path) -> None:
            if await self._is_alive(path):
                while path.stem not in self.staff.members:
                    await self._staff_change()

        paths = set(Path(self.spec.run).glob("*.sock")) - {self.spec.node_socket}
        with suppress(TimeoutError):
            async with asyncio.timeout(ADOPT_S):
                await asyncio.gather(*map(wait_for, paths))

    async def _is_alive(self, path: Path) -> bool:
        try:
            return (await self.post.meet(Endpoint(path=str(path)))).node == self.id
        except TimeoutError:
            return True  # paused or busy, and still holding its locks
        except OSError:
            path.unlink(missing_ok=True)
            return False

    async def _look_for(self, member: Member) -> None:
        while not member.attached:
            if not await self._is_alive(self.spec.actor_socket(member.address.box)):
                if self.staff.members.get(member.address.box) is member:
                    self._keeper.vacate(member)
                    self.staff.bury(member)
                    self._staff_changed.set()
                    self.post.wake()
                return
            await asyncio.sleep(LOCK_RETRY_S)

    async def _staff_change(self) -> None:
        self._staff_changed.clear()
        await self._staff_changed.wait()

    def _welcome(self, address: Address, here: control.Here) -> None:
        member = self.staff.attach(address, here)
        self._mesh.brief(address)
        self._keeper.adopt(member, here.replicas)
        if member.kind == "gateway":
            self._brief_gateway(member)
            # It may report so late that another has been hired in its place.
            gateways = sorted(self.staff.of("gateway"), key=lambda each: not each.record.url)
            for surplus in gateways[self.staff.budget("gateway") :]:
                self.staff.dismiss(surplus, gently=False)
        if self._stopping or member.leaving:
            self.staff.dismiss(member, gently=False)
        self._staff_changed.set()

    def _attached(self) -> list[Address]:
        return [member.address for member in self.staff.members.values() if member.attached]

    def _brief_gateway(self, member: Member) -> None:
        control.tell(self.post, self._reloading.logins, member.address)
        if self.catalog.revision >= 0:
            news = control.CatalogNews(encode_update(self.catalog.whole()))
            control.tell(self.post, news, member.address)

    async def _stop(self, gently: bool) -> None:
        """Clients go first, while the replicas can still answer them; then leaderships."""
        _log.info("node %s is stopping", self.spec.name)
        limits = self.spec.config.actors
        timeout_s = STOP_S + gently * (limits.lame_duck_grace_s + limits.lame_duck_spread_s)
        for kinds in [{"gateway"}, {"consumer"}, {"stream", "meta", "spare"}]:
            members = self.staff.members
            for member in [each for each in members.values() if each.kind in kinds]:
                self.staff.dismiss(member, gently)
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    while any(member.kind in kinds for member in members.values()):
                        await self._staff_change()
        await self.post.drain()
        self.life.end()

    # Logins.

    async def _compare_logins(self) -> None:
        """Let gateways start once this node has any reload that it missed while it was down."""
        mesh = self._mesh
        with suppress(TimeoutError):
            async with asyncio.timeout(LOGINS_WAIT_S):
                while mesh.searching or not self._reloading.compared.issuperset(
                    mesh.peers.values()
                ):
                    await asyncio.sleep(LOCK_RETRY_S)
        self._logins_compared = True
        self.post.wake()

    def _spread_logins(self) -> None:
        own = [member.address for member in self.staff.of("gateway")]
        control.tell(self.post, self._reloading.logins, *own)
        others = [each for each in self.post.gateways() if each.node != self.id]
        self._reloading.announce(*self._mesh.peers.values(), *others)

    # Meta.

    def _meta_boxes(self) -> list[Address]:
        return [Address(node, META_GROUP) for node in self.post.nodes_of(META_GROUP)]

    async def _ask_meta(self, ask: control.AskMeta, sender: Address) -> None:
        answer = await self._relay.request(self._meta_boxes(), ask.action, ask.body)
        control.tell(self.post, control.Answer(ask.id, answer), sender)

    def _greet(self) -> None:
        self._hello_due = True
        self.post.wake()

    def _say_hello(self) -> None:
        if self.records.durable:
            self._cleared = self._keeper.cleared
        members = self.staff.members.values()
        troubles = {group: each for member in members for group, each in member.troubles.items()}
        load = letters.Load(self._full, self.staff.spent, troubles)
        data = msgpack.encode(letters.Hello(self._info, self.records.accepted, self._cleared, load))
        for address in self._meta_boxes():
            self.post.send(Letter(address, Address(self.id, NODE_BOX), Channel.MACHINE, data))

    def _applied(self, update: Update, groups: list[str]) -> None:
        gateways = [member.address for member in self.staff.of("gateway")]
        control.tell(self.post, control.CatalogNews(encode_update(update)), *gateways)
        self._keeper.changed(groups)
        if not self._identity.joined:
            self._identity = replace(self._identity, joined=True)
            self._off_loop(_try_to_save, Path(self.spec.data), self._identity)
        if update.nodes:
            self._read_nodes()
        self.post.wake()

    def _read_nodes(self) -> None:
        nodes = self.catalog.nodes
        self._mesh.removed = {node for node, record in nodes.items() if record.state == "removed"}
        self._mesh.learn(
            NodeRecord(
                info.id, info.name, 0, info.tags, msgpack.decode(info.contact, type=Endpoint)
            )
            for info in (record.info for record in nodes.values())
        )

    # Status.

    async def status(self) -> NodeStatus:
        async def ask(member: Member) -> ActorStatus:
            record = member.record
            status = await self._asking.ask(member.address, ActorStatus, STATUS_S)
            return status or ActorStatus(record.id, record.kind, record.pid, silent=True)

        actors = await asyncio.gather(*map(ask, self.staff.members.values()))
        return replace(
            self._known_status(self._record),
            logins_revision=self._reloading.logins.revision,
            up=True,
            ready=self.ready,
            warm=self.staff.warm,
            spent=self.staff.spent,
            url=next((member.record.url for member in self.staff.of("gateway")), ""),
            actors=[ActorStatus(self.post.actor.box, "node", os.getpid()), *actors],
        )

    async def cluster_status(self) -> ClusterStatus:
        async def ask(record: NodeRecord) -> NodeStatus:
            if record.id == self.id:
                return await self.status()
            peer = self._mesh.peers.get(record.id)
            status = await self._asking.ask(peer, NodeStatus, 2 * STATUS_S) if peer else None
            return status or self._known_status(record)

        records = self.post.directory.nodes | {self.id: self._record}
        nodes = await asyncio.gather(*map(ask, records.values()))
        return summarize(self.catalog, nodes)

    def _known_status(self, record: NodeRecord) -> NodeStatus:
        listed = self.catalog.nodes.get(record.id)
        state = listed.state if listed else None
        host = record.endpoint.host
        return NodeStatus(record.id, record.name, host, record.tags, state, life=record.life)

    async def _answer(self, ask: control.Ask, sender: Address) -> None:
        status = await self.cluster_status() if ask.cluster else await self.status()
        control.tell(self.post, control.Answer(ask.id, status), sender)

    async def _answer_client(self, request: traffic.Request, letter: Letter) -> None:
        response = traffic.Response(request.id, json.encode(await self.cluster_status()))
        self.post.send(Letter(letter.sender, letter.to, Channel.TRAFFIC, msgpack.encode(response)))
